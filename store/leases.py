"""The ledger: which VM has which VF, and what is known of each running guest.

A lease is written before its VF is touched and removed after the VF is clean, so a crash leaves nothing unrecorded.
Times are the monotonic clock's, which every process shares until the next boot.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

from store import journal, lease_locks, state_file
from store.errors import StoreError
from store.lock import change_lock

PATH = Path("/var/lib/inhw/leases.json")
VERSION = 1


class Phase(str, Enum):
    RESERVED = "reserved"  # by a hook, for a VM that is on its way here
    IDLE = "idle"  # the VM runs here, without the VF
    PLUGGING = "plugging"  # libvirt may be attaching it
    PLUGGED = "plugged"
    UNDRIVEN = "undriven"  # plugged, but no guest driver has it
    UNPLUGGING = "unplugging"  # the guest was asked, and may answer at any time
    RELEASING = "releasing"

    __str__ = str.__str__


@dataclass(frozen=True)
class Lease:
    vf: str  # PCI address
    domain: str  # UUID
    name: str  # the domain's
    mac: str
    phase: Phase
    since: float
    max_rate: int = 0  # in Mbit/s, as set on the VF; 0 is no limit


@dataclass(frozen=True)
class NicReport:
    """What the service last saw of a pair."""

    steering: str = "tap"
    plugged: bool = False
    reason: str | None = None  # why the guest is not to have a VF
    detail: str = ""

    @property
    def is_on_tap(self) -> bool:
        return self.steering == "tap" and not self.plugged


@dataclass(frozen=True)
class Cooldown:
    """A pair goes without a VF for a while, after one did it no good."""

    reason: str
    detail: str
    until: float


@dataclass(frozen=True)
class Guest:
    """One run of a domain on this host."""

    name: str
    run: int  # libvirt's domain id
    negotiated: tuple[str, ...] = ()  # standbys, by alias, on which the guest has accepted failover
    rests: dict[str, Cooldown] = field(default_factory=dict)  # by MAC
    nics: dict[str, NicReport] = field(default_factory=dict)  # by MAC
    hold: str | None = None  # the hold that `nics` takes into account
    migrating_since: float | None = None  # only for a migration that `inhw migrate` does not count itself
    failover_unknown: bool = False  # nobody heard it negotiate, and its QEMU can't be asked


@dataclass(frozen=True)
class Tally:
    count: int = 0
    seconds: float = 0


@dataclass(frozen=True)
class Ledger:
    version: int = VERSION
    boot_id: str = ""
    drained: bool = False
    drain_is_temporary: bool = False
    leases: tuple[Lease, ...] = ()
    last_leased: str = ""
    guests: dict[str, Guest] = field(default_factory=dict)  # by UUID
    migrations: dict[str, Tally] = field(default_factory=dict)  # outgoing, by result

    def lease_of(self, domain: str, mac: str) -> Lease | None:
        return next((lease for lease in self.leases if (lease.domain, lease.mac) == (domain, mac)), None)

    def holder_of(self, vf: str) -> Lease | None:
        return next((lease for lease in self.leases if lease.vf == vf), None)

    def with_lease(self, lease: Lease) -> Ledger:
        """Add a lease or change its phase. This is the only way in, so no VF and no pair ever has two."""
        known = self.holder_of(lease.vf)
        if known != self.lease_of(lease.domain, lease.mac):
            raise StoreError(
                f"{lease.name}: {lease.mac} can't have VF {lease.vf}: "
                + (f"it is leased to {known.name} ({known.mac})." if known else "it has another one.")
            )
        if known:
            return replace(self, leases=tuple(lease if each is known else each for each in self.leases))
        return replace(self, leases=(*self.leases, lease), last_leased=lease.vf)

    def without_lease(self, vf: str) -> Ledger:
        return replace(self, leases=tuple(lease for lease in self.leases if lease.vf != vf))

    def with_guest(self, domain: str, guest: Guest | None) -> Ledger:
        others = {uuid: each for uuid, each in self.guests.items() if uuid != domain}
        return replace(self, guests=others | {domain: guest} if guest else others)

    def starting_migration(self, domain: str, now: float) -> Ledger:
        guest = self.guests.get(domain)
        if guest is None or guest.migrating_since is not None:
            return self
        return self.with_guest(domain, replace(guest, migrating_since=now))

    def ending_migration(self, domain: str, result: str, now: float) -> Ledger:
        """The hook and the service may each see the end. Only the first counts it."""
        guest = self.guests.get(domain)
        if guest is None or guest.migrating_since is None:
            return self
        counted = self.counting_migration(result, now - guest.migrating_since)
        return counted.with_guest(domain, replace(guest, migrating_since=None))

    def counting_migration(self, result: str, seconds: float) -> Ledger:
        tally = self.migrations.get(result, Tally())
        return replace(self, migrations=self.migrations | {result: Tally(tally.count + 1, tally.seconds + seconds)})

    def in_boot(self, boot_id: str) -> Ledger:
        """No VM outlives a boot. A drain does unless it is temporary, since NIC maintenance often takes one."""
        if boot_id == self.boot_id:
            return self
        return Ledger(boot_id=boot_id, drained=self.drained and not self.drain_is_temporary)

    def draining(self, temporary: bool) -> Ledger:
        """A temporary drain does not shorten one that was meant to last."""
        lasting = self.drained and not self.drain_is_temporary
        return replace(self, drained=True, drain_is_temporary=temporary and not lasting)


def load() -> Ledger:
    return as_written().in_boot(journal.current_boot())


def vm_by_vf() -> dict[str, str]:
    return {lease.vf: lease.name for lease in load().leases}


def as_written() -> Ledger:
    """Perhaps in an earlier boot, whose ports may still be in Open vSwitch's database."""
    advice = "Move it away and restart inhw, which rebuilds it from the running VMs."
    return state_file.read(PATH, Ledger, VERSION, advice) or Ledger()


class LeaseFile:
    """The ledger, while its lock is held."""

    def __init__(self) -> None:
        self.ledger = load()

    def write(self, ledger: Ledger) -> None:
        if ledger != self.ledger:
            state_file.write(PATH, ledger, "inhw leases no VF that it can't record.")
            self.ledger = ledger


@contextmanager
def locked(change_wait: float | None = None) -> Iterator[LeaseFile]:
    """Never call libvirt inside: it may be waiting for a hook, which waits for these locks.

    Whoever takes a free VF gives `change_wait`, the seconds to wait for the change lock, which always comes first.
    `apply` and selftest read the leases under that lock, so from then on the lease keeps them off the VF.
    """
    with nullcontext() if change_wait is None else change_lock(change_wait), lease_locks.ledger_lock():
        yield LeaseFile()
