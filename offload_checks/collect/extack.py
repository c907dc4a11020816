"""Collects the kernel's reasons for refusing filters, which OVS never asks for, from a tracepoint.

It uses a trace instance of its own, so other users of tracing see no change. The kernel refuses to
remove an instance while a file in it is open, which is how a running trace is told from a left-over.
"""

from __future__ import annotations

import os
import re
import select
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

from light import regex
from switchdev.errors import HostError

_ROOTS = (Path("/sys/kernel/tracing/instances"), Path("/sys/kernel/debug/tracing/instances"))
_PREFIX = "inhw-extack-"
_EVENT = "events/netlink/netlink_extack/enable"
_BUFFER_KB = "256"
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_DISTINCT_LIMIT = 200
# These OVS threads install flows. A thread whose name the tracer has lost shows as <...>.
_REFUSAL = regex(r"^\s*(?:handler\d+|revalidator\d+|<\.\.\.>)-\d+ .*?: netlink_extack: msg=(.+)$", re.M)


def parse_refusals(text: str) -> list[str]:
    return _REFUSAL.findall(text)


class Trace:
    def __init__(self, pipe: int) -> None:
        self._pipe = pipe
        self._partial = b""
        self.messages: Counter[str] = Counter()

    def listen(self, seconds: float) -> None:
        """Collect for this long, starting with whatever has come since the last call."""
        deadline = time.monotonic() + seconds
        # Under a flood the pipe is never empty.
        hard_deadline = deadline + 1
        while time.monotonic() < hard_deadline:
            if not select.select([self._pipe], [], [], max(deadline - time.monotonic(), 0))[0]:
                return
            with suppress(BlockingIOError):
                lines, _, self._partial = (self._partial + os.read(self._pipe, 1 << 16)).rpartition(b"\n")
                for message in parse_refusals(lines.decode(errors="replace")):
                    if message in self.messages or len(self.messages) < _DISTINCT_LIMIT:
                        self.messages[message] += 1


def sweep() -> None:
    """Remove the instances of runs that were killed."""
    root = _root()
    for instance in root.glob(f"{_PREFIX}*") if root else ():
        with suppress(OSError):
            instance.rmdir()


def _root() -> Path | None:
    return next((root for root in _ROOTS if os.path.isdir(root)), None)


@contextmanager
def tracing() -> Iterator[Trace]:
    """Raises HostError. Call it on the main thread: it turns the signals that end a process into SystemExit."""
    with ExitStack() as undo:
        # Signals wait while the instance is made and while it is removed, so neither stops half-way.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, _end))
        trace = Trace(_start(undo))
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            yield trace
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)


def _end(number: int, _frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def _start(undo: ExitStack) -> int:
    root = _root()
    if root is None:
        raise HostError("cannot trace: tracefs is not mounted. Run: mount -t tracefs tracefs /sys/kernel/tracing")
    instance = root / f"{_PREFIX}{os.getpid()}-{os.urandom(4).hex()}"
    try:
        pipe = _open_instance(instance, undo)
        if not (instance / _EVENT).exists():
            raise HostError("cannot trace: this kernel has no netlink:netlink_extack tracepoint. Leave out --trace.")
        (instance / "buffer_size_kb").write_text(_BUFFER_KB)
        (instance / _EVENT).write_text("1")
    except OSError as error:
        raise HostError(f"cannot trace in {root}: {error.strerror}. Leave out --trace.", error.errno) from error
    return pipe


def _open_instance(instance: Path, undo: ExitStack) -> int:
    undo.callback(_remove, instance)
    for last_try in (False, False, True):
        instance.mkdir(exist_ok=True)
        try:
            pipe = os.open(instance / "trace_pipe", os.O_RDONLY | os.O_NONBLOCK)
            break
        except OSError:
            # Another run's sweep may have come between the two calls.
            if last_try:
                raise
    undo.callback(os.close, pipe)
    return pipe


def _remove(instance: Path) -> None:
    # If someone else has a file open in it, it stays, silent, for the next sweep.
    with suppress(OSError):
        (instance / _EVENT).write_text("0")
    with suppress(OSError):
        instance.rmdir()
