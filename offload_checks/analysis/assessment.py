"""Turns samples into the report that `check`, `top` and the metrics show. Nothing here touches the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from shlex import quote

from light import record
from offload_checks.analysis.acceptance import STRICT, Policy, waive_flows, waive_unattributed
from offload_checks.analysis.accounting import (
    UNATTRIBUTED,
    FlowTally,
    Paths,
    PortTraffic,
    account,
    host_packets,
    tally_flows,
)
from offload_checks.analysis.blame import Culprit, blame
from offload_checks.analysis.connections import excuse_connections
from offload_checks.analysis.summary import has_finding
from offload_checks.causes.diagnosis import diagnose
from offload_checks.causes.host_rules import flow_limit
from offload_checks.doctor import examine
from offload_checks.doctor.table import CHECKS
from offload_checks.model.flows import Flow, Verdict
from offload_checks.model.origins import Origins
from offload_checks.model.rates import INSTALL_ALLOWANCE, periods, with_rates
from offload_checks.model.sample import Sample

# Ports are not all read in the same instant, and a flow's first packets always take the slow path.
# So packets that nothing explains are a finding only above both of these.
_FLOOR_RATE = 100
_FLOOR_SHARE = 0.25
# Far fewer will do where no flow could have carried them. That is known only if none can have expired unseen.
_FEWEST_STRAYS, _STRAY_SHARE = 5, 0.75
_FLOW_IDLE_SECONDS = 10
# An orphaned filter is already reported as a flow.
_HOST_CHECKS = [check for check in CHECKS if check.severity == "error" and check.id != "orphaned-filters"]


@record
class Notice:
    """A finding that no single flow shows."""

    id: str
    subject: str
    evidence: str
    fix: str


@record
class Report:
    sample: Sample  # the later one
    seconds: float | None  # None: there was one sample, and every figure is a total
    verdicts: list[Verdict]
    tallies: dict[str, FlowTally]  # rates, unless `seconds` is None
    ports: dict[str, PortTraffic]
    notices: tuple[Notice, ...]
    failures: dict[str, str]  # by source, from either sample
    connection_rate: float | None = None  # opened a second; None with one sample, or when no flow uses conntrack
    policy: Policy = STRICT
    accepted: dict[Notice, str] = field(default_factory=dict)  # with the config's reason; these are not in `notices`
    culprits: Sequence[Culprit] = ()

    @property
    def packets(self) -> Paths:
        return host_packets(self.ports)

    @property
    def has_finding(self) -> bool:
        return bool(self.notices) or has_finding(self.verdicts)


def assess(before: Sample | None, after: Sample, policy: Policy = STRICT) -> Report:
    if before is not None and after.clock <= before.clock:
        before = None
    flows, seconds, failures = after.flows, None, after.host.failures
    if before is not None:
        seconds = after.clock - before.clock
        complete = not {"tc", "datapath_flows"} & before.host.failures.keys()
        flows = list(with_rates(after.baseline(before), flows, periods(before, after), complete))
        failures = before.host.failures | failures
    verdicts = diagnose(flows, after.host, list(after.messages or ()))
    born = _born(before, after)
    unsettled = [index for index in born if _has_unrated_packets(flows[index])]
    census = before.census if before else None
    verdicts, connection_rate = excuse_connections(verdicts, census, after.census, seconds, unsettled)
    verdicts = waive_flows(verdicts, policy, after.counters.ports, rates=before is not None)
    tallies = tally_flows(verdicts, rates=before is not None)
    ports = waive_unattributed(account(before.counters if before else None, after.counters, tallies), policy, seconds)
    findings = examine(before, after, checks=_HOST_CHECKS).findings
    notices = [Notice(each.id, each.subject, each.evidence, each.fix) for each in findings]
    notices += (Notice(clue.id, "ovs", clue.evidence, clue.cause().fix) for clue in flow_limit(after.host.upcalls))
    accepted = {each: reason for each in notices if (reason := policy.reason(each.id, each.subject))}
    notices = [each for each in notices if each not in accepted]
    if seconds is not None:
        notices += _loss_notices(ports, seconds)
        notices += () if failures else _stray_notices(ports, seconds, flows, {flows[at].in_port for at in born})
    report = Report(
        after, seconds, verdicts, tallies, ports, tuple(notices), failures, connection_rate, policy, accepted
    )
    return with_origins(report, after.origins) if after.origins else report


def with_origins(report: Report, origins: Origins) -> Report:
    """Origins are sought for a report's faults, so on a live host they come after it."""
    verdicts, culprits = blame(report.verdicts, origins, report.sample.host.switch)
    return replace(report, sample=replace(report.sample, origins=origins), verdicts=verdicts, culprits=culprits)


def _born(before: Sample | None, after: Sample) -> list[int]:
    """The positions of the flows that the earlier sample lacks."""
    if before is None:
        return []
    known = {(flow.ufid, flow.handle) for flow in after.baseline(before)}
    return [at for at, flow in enumerate(after.flows) if flow.count == 1 and (flow.ufid, flow.handle) not in known]


def _has_unrated_packets(flow: Flow) -> bool:
    return flow.place == "hardware" and flow.software_rate == 0 and (flow.software_packets or 0) > INSTALL_ALLOWANCE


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


def _loss_notices(ports: Mapping[str, PortTraffic], seconds: float) -> Iterator[Notice]:
    for name, port in ports.items():
        total = port.packets.total
        if port.dropped:
            yield Notice(
                "slow-path-drops",
                name,
                f"{port.dropped} of {total} packets were dropped on the way to the CPU",
                "The slow path is overloaded. Get this port's busiest software flow offloaded.",
            )
        if _is_unaccounted(port, seconds):
            yield Notice(
                "unaccounted-traffic",
                name,
                f"{port.packets.unaccounted} of {total} packets neither reached the CPU nor show as forwarded",
                "An overloaded slow path drops packets uncounted. Get this port's busiest software flow offloaded.",
            )


def _stray_notices(
    ports: Mapping[str, PortTraffic], seconds: float, flows: Sequence[Flow], with_new_flows: set[str | None]
) -> Iterator[Notice]:
    ever_counted: Counter[str | None] = Counter()
    for flow in flows:
        ever_counted[flow.in_port] += flow.software_packets or 0
    for name, port in ports.items():
        strays, total = port.unexpected.get(UNATTRIBUTED, 0), port.packets.total
        if port.role != "representor" or not strays:
            continue
        # A packet that reaches OVS either hits a flow or makes one.
        all_flows_seen = seconds <= _FLOW_IDLE_SECONDS and name not in with_new_flows
        bypassed = all_flows_seen and strays - ever_counted[name] >= max(_FEWEST_STRAYS, _STRAY_SHARE * total)
        if bypassed or strays >= _floor(port, seconds):
            yield Notice(
                "unattributed-software",
                name,
                f"{strays} of {total} packets reached the CPU through no flow that was seen",
                ("" if bypassed else "Check again, since flows may be short-lived. ")
                + "Look for a filter that is not OVS's and takes them first, with "
                f"`tc -s filter show dev {quote(name)} ingress`, or with `inhw doctor` for a port on no bridge.",
            )
