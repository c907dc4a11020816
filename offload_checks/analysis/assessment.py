"""Turns samples into the report that `check`, `top` and the metrics show. Nothing here touches the host."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from offload_checks.analysis.accounting import (
    UNATTRIBUTED,
    FlowTally,
    Paths,
    PortTraffic,
    account,
    host_packets,
    tally_flows,
)
from offload_checks.analysis.summary import has_finding
from offload_checks.causes.diagnosis import diagnose
from offload_checks.causes.host_rules import flow_limit
from offload_checks.doctor import examine
from offload_checks.doctor.table import CHECKS
from offload_checks.model.flows import Verdict
from offload_checks.model.rates import periods, with_rates
from offload_checks.model.sample import Sample

# Ports are not all read in the same instant, and a flow's first packets always take the slow path.
# So packets that nothing explains are a finding only above both of these.
_FLOOR_RATE = 100
_FLOOR_SHARE = 0.25
# An orphaned filter is already reported as a flow.
_HOST_CHECKS = [check for check in CHECKS if check.severity == "error" and check.id != "orphaned-filters"]


@dataclass(frozen=True)
class Notice:
    """A finding that no single flow shows."""

    id: str
    subject: str
    evidence: str
    fix: str


@dataclass(frozen=True)
class Report:
    sample: Sample  # the later one
    seconds: float | None  # None: there was one sample, and every figure is a total
    verdicts: list[Verdict]
    tallies: dict[str, FlowTally]  # rates, unless `seconds` is None
    ports: dict[str, PortTraffic]
    notices: tuple[Notice, ...]
    failures: dict[str, str]  # by source, from either sample

    @property
    def packets(self) -> Paths:
        return host_packets(self.ports)

    @property
    def has_finding(self) -> bool:
        return bool(self.notices) or has_finding(self.verdicts)


def assess(before: Sample | None, after: Sample) -> Report:
    if before is not None and after.clock <= before.clock:
        before = None
    flows, seconds, failures = after.flows, None, after.host.failures
    if before is not None:
        seconds = after.clock - before.clock
        complete = not {"tc", "datapath_flows"} & before.host.failures.keys()
        flows = list(with_rates(after.baseline(before), flows, periods(before, after), complete))
        failures = before.host.failures | failures
    verdicts = diagnose(flows, after.host, list(after.messages or ()))
    tallies = tally_flows(verdicts, rates=before is not None)
    ports = account(before.counters if before else None, after.counters, tallies)
    findings = examine(before, after, checks=_HOST_CHECKS).findings
    notices = [Notice(each.id, each.subject, each.evidence, each.fix) for each in findings]
    notices += (Notice(clue.id, "ovs", clue.evidence, clue.cause().fix) for clue in flow_limit(after.host.upcalls))
    if seconds is not None:
        notices += _port_notices(ports, seconds, flows_known=not failures)
    return Report(after, seconds, verdicts, tallies, ports, tuple(notices), failures)


def rests_on_fresh_counters(before: Sample | None, report: Report) -> bool:
    """Whether the verdict could be wrong if traffic changed since the driver last refreshed its flow counters."""
    offloaded = [verdict for verdict in report.verdicts if verdict.flow.place == "hardware"]
    if before is None or report.seconds is None:
        # A young filter's first packets took the CPU, and look like a leak until the NIC's share is counted.
        return any(verdict.cause and verdict.flow.software_packets for verdict in offloaded)
    # Only flow counters tell a rule that drops packets from a slow path that does.
    by_ports_alone = account(before.counters, report.sample.counters, {})
    return any(
        _is_unaccounted(by_ports_alone[name], report.seconds)
        for name in by_ports_alone.keys() & {verdict.flow.in_port for verdict in offloaded}
    )


def _floor(port: PortTraffic, seconds: float) -> float:
    return max(_FLOOR_RATE * seconds, _FLOOR_SHARE * port.packets.total)


def _is_unaccounted(port: PortTraffic, seconds: float) -> bool:
    return port.role == "representor" and port.packets.unaccounted - port.dropped >= _floor(port, seconds)


def _port_notices(ports: Mapping[str, PortTraffic], seconds: float, flows_known: bool) -> Iterator[Notice]:
    for name, port in ports.items():
        total = port.packets.total
        if port.dropped:
            yield Notice(
                "slow-path-drops",
                name,
                f"{port.dropped} of {total} packets were dropped on the way to the CPU",
                "The slow path is overloaded. Get this port's busiest software flow offloaded.",
            )
        if port.role != "representor":
            continue
        if _is_unaccounted(port, seconds):
            yield Notice(
                "unaccounted-traffic",
                name,
                f"{port.packets.unaccounted} of {total} packets neither reached the CPU nor show as forwarded",
                "An overloaded slow path drops packets uncounted. Get this port's busiest software flow offloaded.",
            )
        if flows_known and port.causes.get(UNATTRIBUTED, 0) >= _floor(port, seconds):
            yield Notice(
                "unattributed-software",
                name,
                f"{port.causes[UNATTRIBUTED]} of {total} packets reached the CPU through no flow that was seen",
                "Check again. If it stays, flows are short-lived or the port is on no bridge: run `inhw doctor`.",
            )
