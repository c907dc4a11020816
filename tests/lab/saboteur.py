"""Runs in the guest: forks an inhw for each order, and makes one of its steps fail or be its last.

An order has `arguments`, and optionally `fail` (a kind of step, whose write reports an error after it has taken
effect), `refuse` (a kind of step, and the firmware command that fails first in it) or `kill_unless` (the steps
already tried: SIGKILL follows the first write that is not among them).
"""

import json
import os
import signal
import subprocess
from pathlib import Path

import pyroute2  # noqa: F401  (once here, instead of in every child)

from agent import cli
from agent.bringup import change
from agent.bringup.writer import Machine
from switchdev.errors import HostError

OUTPUT, HIT = Path("/root/output"), Path("/root/hit")


def sabotaged(order):
    def after(settings):
        for key, value in settings:
            step = f"{key} {value}"
            if key.kind == order.get("fail") and not HIT.read_text():
                HIT.write_text(step)
                raise HostError("injected failure")
            if step not in order.get("kill_unless", [step]):
                HIT.write_text(step)
                os.kill(os.getpid(), signal.SIGKILL)

    class Sabotaged(Machine):
        def write(self, host, key, value):
            kind, command = order.get("refuse", (None, None))
            if key.kind == kind and not HIT.read_text():
                HIT.write_text(f"{key} {value}")
                subprocess.run(["bash", "-c", f"firmware fail {command}"], check=True)
            super().write(host, key, value)
            after([(key, value)])

        def commit(self, host, settings):
            super().commit(host, settings)
            after(settings)

    return Sabotaged


while True:
    order = json.loads(Path("/root/orders").read_text())
    HIT.write_text("")
    if (child := os.fork()) == 0:
        os.dup2(os.open(OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        change.Machine = sabotaged(order)
        status = cli.run(order["arguments"])
        print(end="", flush=True)
        os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    report = {"status": status, "output": json.loads(OUTPUT.read_text() or "null"), "hit": HIT.read_text()}
    Path("/root/reports").write_text(json.dumps(report))
