"""The process that rolls back an `inhw apply --confirm-within` unless it is confirmed in time.

It keeps nothing that is not in the checkpoint, so systemd can start it again if it is killed.
"""

import math
import os
import signal
import sys
import threading
import time
from dataclasses import replace

from agent.bringup import checkpoint
from agent.bringup.checkpoint import Checkpoint, Phase
from agent.bringup.confirmation import POLL_SECONDS
from agent.bringup.outcome import rollback_lines
from agent.bringup.rollback import roll_back
from agent.bringup.writer import Machine
from agent.console.terminal import show
from agent.daemon.notify import Notifier
from store.lock import change_lock


def watch(pid: int, machine: Machine, stopped: threading.Event) -> None:
    """The `apply` has the change lock until it has taken its steps or has died.

    From then on this holds it, so that no repair and no VM comes to depend on what may be rolled back.
    """

    def if_due(found: Checkpoint) -> Checkpoint:
        if found.pid != pid or found.settled:
            return found
        if found.phase is Phase.WAITING and time.monotonic() < found.deadline:
            return (
                replace(found, phase=Phase.ROLLING_BACK, reason="its timer was stopped") if stopped.is_set() else found
            )
        return replace(found, phase=Phase.ROLLING_BACK)

    with change_lock(math.inf):
        while (found := checkpoint.advance(if_due)) and (found.pid, found.phase) == (pid, Phase.WAITING):
            time.sleep(POLL_SECONDS)
        if found is None or (found.pid, found.phase) != (pid, Phase.ROLLING_BACK):
            return
        try:
            found = roll_back(found, machine)
        except Exception as error:
            # Left pending, it would refuse every later change.
            checkpoint.save(replace(found, phase=Phase.ROLLED_BACK, not_restored=(f"the rollback failed: {error}",)))
            raise
        checkpoint.save(found)
    show(rollback_lines(found))


def main() -> None:
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    Notifier(os.environ).send(READY=1)
    watch(int(sys.argv[1]), Machine(), stopped)


if __name__ == "__main__":
    main()
