"""What the service has recorded: fallbacks, and changes of version. Times are seconds since the epoch."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from store import lock, state_file

DIRECTORY = Path("/var/lib/inhw/history")  # it holds the bundles too
VERSION = 1
_FILE, _LOCK = "history.json", "history.lock"
_LOCK_SECONDS = 0.5  # `inhw history` holds it for an instant

Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
# "interrupted": the service stopped while it went on, so its end is not known.
Course = Literal["ongoing", "ended", "interrupted"]


@dataclass(frozen=True)
class Peak:
    """A cause between two scans."""

    rate: float  # packets a second
    port: str  # the busiest
    evidence: str | None = None  # None where no flow stands for the packets
    fix: str | None = None


@dataclass(frozen=True)
class Fallback:
    cause: str
    start: Time  # the last scan before it
    last_seen: Time
    peak: Peak
    state: Course = "ongoing"
    bundle: str | None = None  # a file's name, kept when the file is deleted
    no_bundle: str | None = None  # why none was saved


@dataclass(frozen=True)
class VersionChange:
    time: Time
    component: str
    before: str
    after: str


@dataclass(frozen=True)
class History:
    since: Time
    version: int = VERSION
    fallbacks: tuple[Fallback, ...] = ()  # oldest first, like `changes`
    changes: tuple[VersionChange, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)  # the last that were seen, by component
    last_attempt: Time | None = None  # at a bundle; stored so that restarts don't get round the limit


def load() -> History | None:
    return state_file.read(DIRECTORY / _FILE, History, VERSION, "Move it away, and the service starts a new one.")


def exists() -> bool:
    return (DIRECTORY / _FILE).exists()


def save(history: History) -> None:
    state_file.write(DIRECTORY / _FILE, history, "The history is kept in memory until it can be written.", False)


@contextmanager
def recording() -> Iterator[Callable[[str], None]]:
    """Be the one process that records. Yields a function that tells readers what is wrong, even on a full disk."""
    busy = "another `inhw run` records the history, so this one does not."
    with lock.exclusive(lock.PATH.with_name(_LOCK), _LOCK_SECONDS, lambda _holder: busy) as descriptor:

        def tell(trouble: str) -> None:
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, trouble.encode(errors="backslashreplace"), 0)

        tell("")
        yield tell


def recorder_trouble() -> str | None:
    """None if nothing records, and empty if all is well."""
    return lock.contents_if_held(lock.PATH.with_name(_LOCK))
