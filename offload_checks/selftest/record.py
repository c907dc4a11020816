"""The VFs as a run found them. It is written before anything is touched, and removed once they are restored."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import msgspec

from store import state_file

# Not under /run: the bridge is in OVS's database, which outlives a boot.
PATH = Path("/var/lib/inhw/selftest.json")
VERSION = 1


@dataclass(frozen=True)
class Device:
    """A netdev as it was found."""

    name: str
    up: bool
    mtu: int
    ipv6: bool


@dataclass(frozen=True)
class SavedVf:
    vf: str  # PCI address
    driver: str | None
    netdev: Device
    representor: Device
    bridge: str | None = None  # where the representor's port came from
    ofport: int | None = None


class Record(msgspec.Struct, frozen=True, rename={"saved_vfs": "loans"}):  # the key on disk
    boot_id: str
    saved_vfs: tuple[SavedVf, ...]
    version: int = VERSION


def save(record: Record) -> None:
    state_file.write(PATH, record, "inhw changes no VF unless it can record how to restore it.", indented=False)


def load() -> Record | None:
    return state_file.read(PATH, Record, VERSION, "Delete it, then run `inhw selftest --clean` and `inhw apply`.")


def clear() -> None:
    PATH.unlink(missing_ok=True)
