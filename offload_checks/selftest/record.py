"""What a run borrowed, written before anything is touched and removed once all of it is back."""

from dataclasses import dataclass
from pathlib import Path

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
class Loan:
    vf: str  # PCI address
    driver: str | None
    netdev: Device
    representor: Device
    bridge: str | None = None  # where the representor's port came from
    ofport: int | None = None


@dataclass(frozen=True)
class Record:
    boot_id: str
    loans: tuple[Loan, ...]
    version: int = VERSION


def save(record: Record) -> None:
    state_file.write(PATH, record, "inhw borrows no VF that it can't record.", indented=False)


def load() -> Record | None:
    return state_file.read(PATH, Record, VERSION, "Delete it, then run `inhw selftest --clean` and `inhw apply`.")


def clear() -> None:
    PATH.unlink(missing_ok=True)
