"""What mlx5 has logged of its eswitches' flow tables. The driver shows a leaked one nowhere else."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import cache

from light import regex

_EVENTS = r"Flow (group|table) \d+ wasn't destroyed|E-Switch: Enable: mode"
_LINE = regex(rf"^mlx5_core (\S+): .*?(?:{_EVENTS})")
_PREFIX = regex(r"(?m)^<\d+>(?:\[[^\]]*\])* ?")
_READ_ALL, _BUFFER_SIZE = 3, 10
_RECORD_SIZE = 8192
_JOURNAL_SECONDS = 10


class Leaks:
    """Follows the log. An eswitch makes all its tables anew when it is enabled, which ends what went before."""

    def __init__(self) -> None:
        self._after_group: set[str] = set()
        self.functions: set[str] = set()

    def follow(self, lines: Iterable[str]) -> None:
        for pci, leaked in (found.groups() for found in map(_LINE.match, lines) if found):
            if leaked == "group":
                self._after_group.add(pci)
                continue
            if leaked is None:
                self.functions.discard(pci)
            elif pci in self._after_group:  # the slow path's table is held by rules in one of its groups
                self.functions.add(pci)
            self._after_group.discard(pci)


def read_leaked_tables() -> tuple[str, ...]:
    """The PCI functions that have leaked a table since their eswitch was last enabled. Raises OSError."""
    leaks, log = _opened()
    leaks.follow(_whole_buffer() if log is None else (text for _, text in _records(log)))
    return tuple(sorted(leaks.functions))


@cache
def _opened() -> tuple[Leaks, int | None]:
    """The log stays open, so that the service reads each line once, and remembers what the kernel has dropped."""
    try:
        leaks, log = Leaks(), os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:  # only a privileged container has the device
        return Leaks(), None
    records = list(_records(log))
    if records and records[0][0]:
        leaks.follow(_journal())
    leaks.follow(text for _, text in records)
    return leaks, log


def _records(log: int) -> Iterator[tuple[int, str]]:
    """The sequence number and text of each line that has not been read yet."""
    while True:
        try:
            head, _, text = os.read(log, _RECORD_SIZE).decode(errors="replace").partition(";")
        except BrokenPipeError:  # lines were overwritten, and the next read gives the oldest that is left
            continue
        except BlockingIOError:
            return
        yield int(head.split(",")[1]), text


def _whole_buffer() -> list[str]:
    """Through syslog(2), which needs CAP_SYSLOG and no device."""
    import ctypes

    klogctl = ctypes.CDLL(None, use_errno=True).klogctl
    buffer = ctypes.create_string_buffer(2 * max(klogctl(_BUFFER_SIZE, None, 0), 1))  # the prefixes add to it
    if (length := klogctl(_READ_ALL, buffer, len(buffer))) < 0:
        raise OSError(ctypes.get_errno(), "there is no /dev/kmsg, and no CAP_SYSLOG in its place", "the kernel's log")
    return _PREFIX.sub("", buffer.raw[:length].decode(errors="replace")).splitlines()


def _journal() -> list[str]:
    """This boot's lines that the kernel's buffer has lost. A host need not keep them."""
    import subprocess

    command = ("journalctl", "--dmesg", "--boot", "--quiet", "--output=cat", f"--grep={_EVENTS}")
    with contextlib.suppress(FileNotFoundError, subprocess.TimeoutExpired):
        done = subprocess.run(command, capture_output=True, timeout=_JOURNAL_SECONDS, check=False)
        return done.stdout.decode(errors="replace").splitlines()
    return []
