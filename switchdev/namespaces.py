"""Finding the host's other network namespaces, and working in one."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from switchdev import sysfs
from switchdev.errors import HostError

PROC = Path("/proc")
CLONE_NEWNET = 0x40000000
CURRENT = "/proc/thread-self/ns/net"
libc = ctypes.CDLL(None, use_errno=True)  # os.setns needs Python 3.12

_HANDLE = re.compile(r"net:\[(\d+)\]")
_MOUNT = re.compile(r"^\S+ \S+ \S+ net:\[(\d+)\] (\S+) .* - nsfs ", re.MULTILINE)


@dataclass(frozen=True)
class Namespace:
    inode: int
    name: str  # as in `ip netns`, or else what holds it, such as "of nginx (process 4242)"
    paths: tuple[str, ...]  # each opens it for as long as that holder lives


def check(result: int, doing: str) -> None:
    if result:
        code = ctypes.get_errno()
        raise HostError(f"{doing} a network namespace: {os.strerror(code)}. Run inhw as root on the host itself.", code)


@contextmanager
def returning() -> Iterator[int]:
    """Bring this thread back to its namespace afterwards. Yields that namespace."""
    home = os.open(CURRENT, os.O_RDONLY)
    try:
        yield home
    finally:
        result = libc.setns(home, CLONE_NEWNET)
        os.close(home)
        check(result, "leaving")


@contextmanager
def entered(descriptor: int) -> Iterator[int]:
    """Move this thread in. Sockets and files that it opens there stay there. Yields the namespace that it left."""
    with returning() as home:
        check(libc.setns(descriptor, CLONE_NEWNET), "entering")
        yield home


@contextmanager
def opened(namespace: Namespace) -> Iterator[int | None]:
    """None if it has ended since it was found."""
    for path in namespace.paths:
        try:
            # A container can put anything at its own paths, so nothing is opened before it is known to be this.
            handle = os.open(path, os.O_PATH)
        except OSError:
            continue
        try:
            found = os.fstat(handle)
            if (found.st_dev, found.st_ino) == (os.stat(CURRENT).st_dev, namespace.inode):
                with open(f"/proc/self/fd/{handle}") as file:
                    yield file.fileno()
                return
        finally:
            os.close(handle)
    yield None


def others() -> list[Namespace]:
    """The kernel has no list of them. Each is found through what keeps it alive: a mount, a thread or an open file."""
    processes = [PROC / "self", *(PROC / pid for pid in sysfs.entries(PROC) if pid.isdigit())]
    holders: dict[int, list[tuple[Path, str]]] = {}
    for inode, path, name in (*_mounted(processes), *_held(processes[1:])):
        holders.setdefault(inode, []).append((path, name))
    holders.pop(_inode(PROC / "thread-self/ns/net") or 0, None)
    return [Namespace(inode, found[0][1], tuple(str(path) for path, _ in found)) for inode, found in holders.items()]


def _mounted(processes: list[Path]) -> Iterator[tuple[int, Path, str]]:
    """A container's runtime may mount a namespace where only its own mount namespace shows it."""
    seen = set()
    for process in processes:
        if (mounts := sysfs.link_name(process / "ns/mnt")) in seen:
            continue
        seen.add(mounts)
        for inode, escaped in _MOUNT.findall(sysfs.read(process / "mountinfo") or ""):
            point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped)
            yield int(inode), process / "root" / point.lstrip("/"), point.removeprefix("/run/netns/")


def _held(processes: list[Path]) -> Iterator[tuple[int, Path, str]]:
    for process in processes:
        name = f"of {sysfs.read(process / 'comm')} (process {process.name})"
        threads = (process / "task" / thread / "ns/net" for thread in sysfs.entries(process / "task"))
        files = (process / "fd" / descriptor for descriptor in sysfs.entries(process / "fd"))
        yield from ((inode, path, name) for path in (*threads, *files) if (inode := _inode(path)))


def _inode(path: Path) -> int | None:
    return int(found[1]) if (found := _HANDLE.fullmatch(sysfs.link_name(path) or "")) else None
