"""What the jobs have found, as one value that a scrape reads without waiting for any of them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, Literal, NamedTuple, TypeVar, Union

from agent.bringup.restraints import Restraint
from agent.daemon.digest import FlowCounts, FlowRates, PortCause
from agent.daemon.traffic import PortTotals
from offload_checks.analysis.accounting import PortTraffic
from offload_checks.model.host import HostState
from offload_checks.model.sample import Source
from store.leases import Ledger

STALE_AFTER_READS = 3
# Keeps a short interval from calling data stale during one slow read.
GRACE_SECONDS = 10.0

T = TypeVar("T")
Waiting = Union[Restraint, Literal["backed-off", "failed", "pending", "repair-off", "config-changed"]]


def expiry(now: float, interval: float) -> float:
    return now + STALE_AFTER_READS * interval + GRACE_SECONDS


@dataclass(frozen=True)
class Expiring(Generic[T]):
    value: T | None = None
    expires: float = 0

    def get(self, now: float) -> T | None:
        return self.value if now <= self.expires else None

    def renewed(self, value: T | None, expires: float) -> Expiring[T]:
        """A failed read, None, leaves the last value to run out its time."""
        return self if value is None else Expiring(value, expires)

    def until(self, latest: float) -> Expiring[T]:
        return Expiring(self.value, min(self.expires, latest))


@dataclass(frozen=True)
class SourceHealth:
    last: Source | None  # None until the first read ends
    succeeded: float  # when, or when the first read began
    expires: float

    @property
    def ok(self) -> bool:
        return self.last is not None and self.last.ok


def after_read(old: SourceHealth | None, read: Source | None, now: float, interval: float) -> SourceHealth:
    if old is None or (read is not None and read.ok):
        return SourceHealth(read, now, expiry(now, interval))
    return replace(old, last=read or old.last)


class Drift(NamedTuple):
    kind: str
    target: str
    state: Waiting


class DoctorFinding(NamedTuple):
    id: str
    severity: str
    subject: str


@dataclass(frozen=True)
class Scans:
    count: int = 0
    cpu_seconds: float = 0
    interval: float = 0
    stretched: bool = False


@dataclass(frozen=True)
class VmMetrics:
    ok: bool
    ledger: Ledger | None = None
    free: dict[str, int] = field(default_factory=dict)  # by PF


@dataclass(frozen=True)
class State:
    interval: float
    nics: tuple[str, ...] | None = None  # the config's devices; None without a config
    former_names: dict[str, str] = field(default_factory=dict)
    reloaded: bool = True
    sources: dict[str, SourceHealth] = field(default_factory=dict)
    # The last inventory and database that could be read: an OVS restart must not make ports vanish.
    host: HostState = field(default_factory=HostState)
    host_read: dict[str, float] = field(default_factory=dict)  # when the read of each part of it began
    versions: dict[str, str] = field(default_factory=dict)  # the last that could be read, by component
    recorded: bool = True  # whether the flight recorder works
    totals: dict[str, PortTotals] = field(default_factory=dict)
    traffic: Expiring[dict[str, PortTraffic]] = field(default_factory=Expiring)  # in the last interval
    causes: dict[PortCause, int] = field(default_factory=dict)
    flows: Expiring[FlowCounts] = field(default_factory=Expiring)
    rates: Expiring[FlowRates] = field(default_factory=Expiring)
    findings: Expiring[tuple[DoctorFinding, ...]] = field(default_factory=Expiring)
    drift: Expiring[tuple[Drift, ...]] = field(default_factory=Expiring)
    repairs_done: int = 0
    repairs_failed: int = 0
    scans: Scans = field(default_factory=Scans)
    vms: VmMetrics | None = None  # None on a host without a pool

    def with_reads(self, reads: Mapping[str, Source | None], now: float, interval: float) -> State:
        """None stands for a read that has yet to end."""
        read = {name: after_read(self.sources.get(name), each, now, interval) for name, each in reads.items()}
        return replace(self, sources=self.sources | read)

    def with_look(self, source: str, read: Source, now: float) -> State:
        """For a source that scans need too. While it fails, what they found runs out as if they kept the interval."""
        state = self.with_reads({source: read}, now, self.interval)
        if read.ok or not self.scans.stretched:
            return state
        end = state.sources[source].expires
        return replace(
            state, flows=self.flows.until(end), rates=self.rates.until(end), findings=self.findings.until(end)
        )

    def with_host(self, host: HostState, began: float) -> State:
        """A long scan may end after a quicker look that began later, which then knows better."""
        parts = {
            name: part
            for name in ("inventory", "switch", "datapath_ports")
            if (part := getattr(host, name)) is not None and began >= self.host_read.get(name, began)
        }
        return replace(self, host=replace(self.host, **parts), host_read=self.host_read | dict.fromkeys(parts, began))

    def problems(self, now: float) -> list[str]:
        """The sources that the service can't read, or has not read lately. A fallback is not among these problems."""
        lines = []
        for name, source in sorted(self.sources.items()):
            if source.last is not None and source.last.error is not None:
                lines.append(f"{name}: {source.last.error}")
            elif now > source.expires:
                lines.append(f"{name}: stale, not read for {now - source.succeeded:.0f} s")
            elif source.last is None:
                lines.append(f"{name}: not read yet")
        return lines


class SharedState:
    """Holds the present state. Readers take it as it is; writers take turns."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._lock = threading.Lock()

    def change(self, change: Callable[[State], State]) -> None:
        with self._lock:
            self.state = change(self.state)
