"""A change that is rolled back unless it is confirmed, as `apply` and `confirm` see it.

The rollback is not theirs to do. `agent/daemon/rollback_timer.py` does it in a systemd unit of its own, which outlives
the command, its terminal and its login session.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import time
from dataclasses import replace

from agent.bringup import checkpoint
from agent.bringup.checkpoint import UNIT, Checkpoint, Phase
from agent.bringup.observe import Observed
from agent.console import own_python
from agent.console.exits import Exit, Failure
from agent.console.terminal import complain
from ovs_flows.service import UNITS
from switchdev.network import Network

TIMER = "agent.daemon.rollback_timer"
PROPERTIES = (
    "Type=notify",
    "Restart=on-abnormal",
    "StartLimitIntervalSec=0",
    "SyslogIdentifier=inhw-rollback",
    # Stopping it rolls back at once. At a shutdown, that must be while Open vSwitch still runs.
    f"After={' '.join(UNITS)}",
    "TimeoutStopSec=10min",
)
POLL_SECONDS = 0.2
OVERDUE_SECONDS = 60
STDIN = 0


def begin(host: Observed, network: Network, at_risk: Network) -> None:
    """Before the first step, and under the change lock, which the timer then waits for."""
    _start_timer()
    devices = Network(network.devices, namespaces=network.namespaces)
    checkpoint.save(Checkpoint(os.getpid(), host.journal, host.vswitchd_pid, host.offloading, devices, at_risk))


def _start_timer() -> None:
    # It has to find the same inhw and the same Open vSwitch, however this one was installed or started.
    environment = own_python.environment()
    environment |= {name: value for name, value in os.environ.items() if name == "OVS_RUNDIR"}
    command = [
        *("systemd-run", "--quiet", "--collect", f"--unit={UNIT.format(os.getpid())}"),
        "--description=inhw: roll back a change unless it is confirmed",
        *(f"--property={each}" for each in PROPERTIES),
        *(f"--setenv={name}={value}" for name, value in environment.items()),
        *(sys.executable, "-m", TIMER, str(os.getpid())),
    ]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        problem = (" ".join(done.stderr.split()) or f"status {done.returncode}") if done.returncode else None
    except OSError as error:
        problem = error.strerror
    if problem:
        raise Failure(
            Exit.FINDING, f"nothing was changed, since systemd-run could not start the rollback timer: {problem}"
        )


def start_waiting(seconds: int) -> None:
    deadline, reason = time.monotonic() + seconds, f"it was not confirmed within {seconds} s"
    checkpoint.advance(lambda found: replace(found, phase=Phase.WAITING, deadline=deadline, reason=reason))


def confirm() -> Checkpoint | None:
    """Return the checkpoint as it was found. It is confirmed if it was waiting."""
    seen: list[Checkpoint] = []

    def confirmed(found: Checkpoint) -> Checkpoint:
        seen.append(found)
        return replace(found, phase=Phase.CONFIRMED) if found.phase is Phase.WAITING else found

    checkpoint.advance(confirmed)
    return next(iter(seen), None)


def _decline() -> None:
    checkpoint.advance(
        lambda found: (
            replace(found, deadline=time.monotonic(), reason="it was declined")
            if found.phase is Phase.WAITING
            else found
        )
    )


def await_verdict(seconds: int) -> Checkpoint:
    """Ask at the prompt, until the change is confirmed here or elsewhere, or has been rolled back."""
    # A session that ends sends SIGTERM, and its operator may yet log in again to confirm.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # in the background, reading then fails instead of stopping it
    complain(
        f"this is rolled back in {seconds} s. To keep it, type yes or run `inhw confirm`. To undo it now, type no."
    )
    prompt = _Prompt()
    while True:
        try:
            found = checkpoint.load()
            if found is None or found.pid != os.getpid():
                raise Failure(Exit.BLIND, "can't tell what became of the change. See: journalctl -t inhw-rollback")
            if found.settled:
                return found
            if found.phase is Phase.WAITING and time.monotonic() > found.deadline + OVERDUE_SECONDS:
                raise Failure(Exit.FINDING, "the rollback has not begun. See: journalctl -t inhw-rollback")
            if (answer := prompt.answer(POLL_SECONDS)) in ("y", "yes"):
                confirm()
            elif answer in ("n", "no"):
                _decline()
            elif answer is not None:
                complain("type yes or no.")
        except KeyboardInterrupt:
            _decline()


class _Prompt:
    """Standard input, which may end or break without that being an answer."""

    def __init__(self) -> None:
        self._open, self._typed = True, b""

    def answer(self, seconds: float) -> str | None:
        while not self._typed.endswith(b"\n"):
            try:
                if not select.select([STDIN] if self._open else [], [], [], seconds)[0]:
                    return None
                # One at a time, so that what follows the answer is left for the next reader.
                byte = os.read(STDIN, 1)
            except OSError:
                byte = b""
            self._open = bool(byte)
            self._typed += byte or (b"\n" if self._typed else b"")
            if len(self._typed) > 80:  # no answer, and perhaps no end to it either
                self._open, self._typed = False, b""
        line, self._typed = self._typed, b""
        return line.decode(errors="replace").strip().lower()
