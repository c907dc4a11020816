"""Locks between processes. The kernel drops each when its holder dies, so none needs cleaning up after `kill -9`."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Optional

from store.errors import LockBusy, StoreError

PATH = Path("/run/inhw/change.lock")
POLL_SECONDS = 0.02

OnWait = Optional[Callable[[str], None]]


@contextmanager
def change_lock(wait: float, on_wait: OnWait = None) -> Iterator[None]:
    """The lock under which one process at a time changes the host."""
    busy = "{} is changing the host. Try again when it has finished."
    with exclusive(PATH, wait, busy.format, on_wait) as descriptor:
        os.pwrite(descriptor, f"{os.getpid():<16}".encode(), 0)
        yield


@contextmanager
def exclusive(path: Path, wait: float, busy: Callable[[str], str], on_wait: OnWait = None) -> Iterator[int]:
    """Wait up to `wait` seconds for a lock. `busy` words the refusal, and `on_wait` is told once who holds it."""
    deadline = time.monotonic() + wait
    while True:
        try:
            path.parent.mkdir(mode=0o755, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise StoreError(f"{path}: {error.strerror}. inhw needs root and a writable /run.") from error
        try:
            # A lock on a file that its last holder has just removed would exclude nobody.
            if _try(descriptor, fcntl.LOCK_EX) and os.fstat(descriptor).st_nlink:
                yield descriptor
                return
            holder = f"another inhw (process {os.pread(descriptor, 16, 0).decode(errors='replace').strip() or '?'})"
        finally:
            os.close(descriptor)
        if time.monotonic() >= deadline:
            raise LockBusy(busy(holder))
        if on_wait:
            on_wait(holder)
            on_wait = None
        time.sleep(POLL_SECONDS)


def contents_if_held(path: Path) -> str | None:
    try:
        with path.open() as file:
            return None if _try(file.fileno(), fcntl.LOCK_SH) else file.read()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StoreError(f"{path}: {error.strerror}. Run inhw as root.") from error


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
