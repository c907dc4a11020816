"""Running totals of each port's traffic, which only ever grow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from offload_checks.analysis.accounting import FlowTally, Paths, PortTraffic, account
from offload_checks.model.sample import Counters

# A representor that comes back within this time goes on counting where it left off.
KEEP_VANISHED_SECONDS = 300.0
_SURGE_FACTOR = 2
_SURGE_FLOOR = 10


@dataclass(frozen=True)
class PortTotals:
    seen: float
    packets: Paths = field(default_factory=Paths)
    bytes: Paths = field(default_factory=Paths)
    out: Paths | None = None
    to_vms: Paths | None = None  # on an uplink


def add_traffic(
    totals: Mapping[str, PortTotals], ports: Mapping[str, PortTraffic], now: float
) -> dict[str, PortTotals]:
    added = {name: port for name, port in totals.items() if now - port.seen < KEEP_VANISHED_SECONDS}
    for name, port in ports.items():
        old = totals.get(name) or PortTotals(now)
        out = old.out if port.out is None else port.out + (old.out or Paths())
        to_vms = port.to_vms + (old.to_vms or Paths()) if port.role == "uplink" else None
        added[name] = PortTotals(now, old.packets + port.packets, old.bytes + port.bytes, out, to_vms)
    return added


def account_between_scans(
    before: Counters, after: Counters, tallies: Mapping[str, FlowTally]
) -> dict[str, PortTraffic]:
    """Account for an interval with the flow rates of an earlier scan, where those still describe the port.

    Once a port's slow path has surged, its old hardware rate would count packets that are now dropped as offloaded.
    """
    seconds = after.clock - before.clock
    ports = account(before, after, tallies)
    outdated = {
        name: replace(tally, hardware=0)
        for name, tally in tallies.items()
        if name in ports
        and tally.hardware
        and ports[name].packets.software > (_SURGE_FACTOR * tally.software + _SURGE_FLOOR) * seconds
        and ports[name].role == "representor"
    }
    return account(before, after, {**tallies, **outdated}) if outdated else ports
