"""Runs other programs for their output. None of them can hang inhw or fill its memory."""

from __future__ import annotations

import os
import select
import shlex
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from ovs_flows import appctl
from ovs_flows.errors import OvsError

MAX_OUTPUT = 64 << 20


class Command(NamedTuple):
    member: str  # the file in the bundle that its output is added to
    arguments: tuple[str, ...]

    def __str__(self) -> str:
        return shlex.join(self.arguments)


class Output(NamedTuple):
    text: str = ""
    failure: str | None = None
    timed_out: bool = False


def run_all(commands: Sequence[Command], timeout: float) -> dict[Command, Output]:
    """Programs run side by side, and each program's commands in turn."""
    by_program = defaultdict(list)
    for command in commands:
        by_program[command.arguments[0]].append(command)
    outputs: dict[Command, Output] = {}
    with ThreadPoolExecutor(len(by_program) or 1) as pool:
        for done in pool.map(lambda group: _run_in_turn(group, timeout), by_program.values()):
            outputs |= done
    return {command: outputs[command] for command in commands}


def _run_in_turn(commands: Sequence[Command], timeout: float) -> dict[Command, Output]:
    """Whatever hangs one command will hang the rest, so they are not tried."""
    outputs, hung = {}, None
    for command in commands:
        outputs[command] = Output(failure=f"not run, since `{hung}` hung") if hung else run(command.arguments, timeout)
        if outputs[command].timed_out:
            hung = command
    return outputs


def _path() -> str:
    """cron and sudo can leave sbin off it."""
    return f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


def is_installed(program: str) -> bool:
    return shutil.which(program, path=_path()) is not None


def _ask_vswitchd(arguments: Sequence[str], timeout: float) -> Output:
    """What ovs-appctl does, for a host whose Open vSwitch has its tools in a container."""
    parts, size, deadline = [], 0, time.monotonic() + timeout
    try:
        for part in appctl.stream(*arguments, timeout=timeout):
            parts.append(part)
            if (size := size + len(part)) > MAX_OUTPUT:
                return Output("".join(parts), f"cut off after {MAX_OUTPUT >> 20} MiB")
    except OvsError as error:
        late = time.monotonic() >= deadline
        return Output("".join(parts), f"did not finish in {timeout:g} s" if late else str(error), late)
    return Output("".join(parts))


def run(arguments: Sequence[str], timeout: float) -> Output:
    if arguments[0] == "ovs-appctl":
        return _ask_vswitchd(arguments[1:], timeout)
    environment = os.environ | {"LC_ALL": "C", "PATH": _path()}
    try:
        process = subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
        )
    except OSError as error:
        return Output(failure=f"could not run {arguments[0]}: {error.strerror}")
    assert process.stdout is not None
    deadline = time.monotonic() + timeout
    with process.stdout:
        data = _read(process.stdout.fileno(), deadline)
        if len(data) <= MAX_OUTPUT:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        status = process.returncode
        # mstconfig must get the chance to release its lock in the card.
        for stop in (process.terminate, process.kill) if status is None else ():
            stop()
            # One that waits for a kernel lock doesn't die until it gets it.
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
    text = data[:MAX_OUTPUT].decode(errors="backslashreplace")
    if len(data) > MAX_OUTPUT:
        return Output(text, f"cut off after {MAX_OUTPUT >> 20} MiB")
    if status is None:
        return Output(text, f"did not finish in {timeout:g} s", timed_out=True)
    last_line = text.strip().rpartition("\n")[2][:200]
    return Output(text, f"exit status {status}: {last_line}" if status else None)


def _read(descriptor: int, deadline: float) -> bytearray:
    data = bytearray()
    while len(data) <= MAX_OUTPUT and (left := deadline - time.monotonic()) > 0:
        if not select.select([descriptor], [], [], left)[0] or not (chunk := os.read(descriptor, 1 << 16)):
            break
        data += chunk
    return data
