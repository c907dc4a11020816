"""Runs a migration in a process of its own, which neither Ctrl-C, a hangup nor the command's death can break off.

libvirt's client leads a migration, over an ssh that is its child. If either dies as the VM changes hosts, the VM is
left on both. So the command only passes signals on, as bytes on this process's input, whose end also means "cancel".
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass

import msgspec

from agent.console import own_python, streams
from agent.console.exits import Exit, Failure
from agent.vms import migration
from agent.vms.migration import Request, Result
from agent.vms.waiting import POLL_SECONDS, local_libvirt
from libvirt_hooks.connection import Connection
from libvirt_hooks.domain_calls import in_background
from store.errors import LockBusy, StoreError

COMMAND = (sys.executable, "-m", "agent.vms.detached")
STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Order:
    domain: str
    uri: str
    request: Request
    may_prompt: bool = False  # ssh may ask on the terminal


@dataclass(frozen=True)
class _Message:
    """One of these: a line to say, the transfer's progress, the result, or a failure's status with its text."""

    text: str = ""
    progress: tuple[int, int] | None = None
    result: Result | None = None
    status: Exit | None = None


class Interrupts(contextlib.ExitStack):
    """A count and no exception, since a cancel can come too late to matter."""

    count = 0

    def __enter__(self) -> Interrupts:
        for number in STOPPING_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self.callback(signal.signal, number, signal.signal(number, self.add))
        return self

    def add(self, *_: object) -> None:
        self.count += 1


def migrate(
    order: Order, interrupts: Interrupts, say: Callable[[str], None], advance: Callable[[int, int], None]
) -> Result:
    with _start(order) as process:
        listening, told = in_background(lambda: _listen(process, say, advance)), 0
        while not wait([listening], POLL_SECONDS).done:
            if told < interrupts.count and process.stdin:
                told = interrupts.count
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(b".")
    if result := listening.result():
        return result
    raise Failure(
        Exit.FINDING,
        f"the migration's process ended with status {process.returncode}. Run `virsh list` on both hosts.",
    )


def _start(order: Order) -> subprocess.Popen[bytes]:
    # It inherits the mask, and so takes no signal before it can handle one.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING_SIGNALS)
    try:
        return subprocess.Popen(
            [*COMMAND, msgspec.json.encode(order).decode()],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | own_python.environment(),
            cwd="/",
            start_new_session=not order.may_prompt,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _listen(
    process: subprocess.Popen[bytes], say: Callable[[str], None], advance: Callable[[int, int], None]
) -> Result | None:
    for line in process.stdout or ():
        message = msgspec.json.decode(line, type=_Message)
        if message.result:
            return message.result
        if message.status:
            raise Failure(message.status, message.text)
        advance(*message.progress) if message.progress else say(message.text)
    return None


def _work(order: Order) -> _Message:
    def follow_the_command() -> None:
        while os.read(sys.stdin.fileno(), 1):
            interrupts.add()
        orphaned.set()

    def connect(uri: str) -> Connection:
        with _apart_from_the_command():
            return Connection(uri)

    orphaned = threading.Event()
    with Interrupts() as interrupts:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING_SIGNALS)
        in_background(follow_the_command)
        operator = migration.Operator(
            say=lambda text: _send(_Message(text)),
            advance=lambda done, total: _send(_Message(progress=(done, total))),
            interrupts=lambda: interrupts.count,
            has_left=orphaned.is_set,
        )
        try:
            with local_libvirt("migrate") as source:
                result = migration.migrate(source, connect, order.domain, order.uri, order.request, operator)
            return _Message(result=result)
        except Failure as error:
            return _Message(str(error), status=error.status)
        except StoreError as error:
            return _Message(str(error), status=Exit.FINDING if isinstance(error, LockBusy) else Exit.BLIND)


@contextlib.contextmanager
def _apart_from_the_command() -> Iterator[None]:
    """Start ssh in a process group of our own. It has the terminal only until it has logged in."""
    with contextlib.ExitStack() as stack:
        if (group := os.getpgrp()) != os.getpid():
            os.setpgid(0, 0)
            with contextlib.suppress(OSError):  # there is no terminal
                terminal = os.open("/dev/tty", os.O_RDWR)
                stack.callback(os.close, terminal)
                if os.tcgetpgrp(terminal) == group:
                    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
                    os.tcsetpgrp(terminal, os.getpid())
                    stack.callback(_give_back, terminal, group)
        yield


def _give_back(terminal: int, group: int) -> None:
    with contextlib.suppress(OSError):  # it has hung up, or the command has gone
        os.tcsetpgrp(terminal, group)


def _send(message: _Message) -> None:
    sys.stdout.write(msgspec.json.encode(message).decode() + "\n")
    sys.stdout.flush()


if __name__ == "__main__":
    streams.guard()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    _send(_work(msgspec.json.decode(sys.argv[1], type=Order)))
