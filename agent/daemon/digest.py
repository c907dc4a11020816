"""What the service keeps of a scan: a few sums, never the flows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from offload_checks.analysis.acceptance import STRICT, Policy
from offload_checks.analysis.accounting import HOST_ROLES, FlowTally
from offload_checks.analysis.assessment import Report
from offload_checks.analysis.summary import by_place
from offload_checks.model.flows import Cause, count_by_key

# Without any one of these, a count of flows would be short, or orphans would go unseen.
FLOW_SOURCES = frozenset({"inventory", "ovsdb", "datapath", "tc", "datapath_flows"})


class PortCause(NamedTuple):
    port: str
    cause: str
    expected: bool


@dataclass(frozen=True)
class FlowCounts:
    places: dict[str, int]
    orphaned: int
    causes: dict[tuple[str, bool], int]  # by id and whether it is expected
    policy: Policy = STRICT  # by which they were judged


@dataclass(frozen=True)
class FlowRates:
    """Packets a second between two whole scans."""

    software: dict[PortCause, float] = field(default_factory=dict)
    unaccounted: dict[str, float] = field(default_factory=dict)
    tallies: dict[str, FlowTally] = field(default_factory=dict)
    examples: dict[str, Cause] = field(default_factory=dict)  # of each cause's busiest flow that is a finding
    connections: float | None = None  # opened a second


def count_flows(report: Report) -> FlowCounts | None:
    """None when the scan could not see every flow."""
    if FLOW_SOURCES & report.sample.host.failures.keys():
        return None
    return FlowCounts(
        by_place(report.verdicts),
        sum(
            each.flow.count for each in report.verdicts if each.flow.orphaned and each.cause and not each.cause.expected
        ),
        count_by_key(((each.cause.id, each.cause.expected), each.flow) for each in report.verdicts if each.cause),
        report.policy,
    )


def software_packets(report: Report) -> dict[PortCause, int]:
    """The packets that the CPU switched between the report's two samples."""
    if report.seconds is None:
        return {}
    return {
        PortCause(name, cause, expected): count
        for name, port in report.ports.items()
        for expected, causes in ((False, port.unexpected), (True, port.expected))
        for cause, count in causes.items()
    }


def flow_rates(report: Report, packets: dict[PortCause, int]) -> FlowRates | None:
    """None unless both samples saw every flow."""
    seconds = report.seconds
    if seconds is None or (FLOW_SOURCES | {"counters"}) & report.failures.keys():
        return None
    busiest: dict[str, tuple[float, Cause]] = {}
    for verdict in report.verdicts:
        cause, rate = verdict.cause, verdict.flow.software_rate
        if cause and rate and not cause.expected and (cause.id not in busiest or rate > busiest[cause.id][0]):
            busiest[cause.id] = rate, cause
    return FlowRates(
        {key: count / seconds for key, count in packets.items()},
        {name: port.packets.unaccounted / seconds for name, port in report.ports.items() if port.role in HOST_ROLES},
        report.tallies,
        {name: cause for name, (_, cause) in busiest.items()},
        report.connection_rate,
    )
