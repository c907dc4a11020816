"""What a comparison keeps of a bundle or a dump: sums, and never the flows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from offload_checks.analysis.accounting import HOST_ROLES, UNATTRIBUTED, Paths
from offload_checks.analysis.assessment import Report
from offload_checks.analysis.kinds import Kind, Members, carries_traffic, sort_into_kinds
from offload_checks.analysis.recirculation import Pipelines
from offload_checks.analysis.summary import cpu_packets, groups
from offload_checks.causes.ports import Ports
from offload_checks.doctor import Examination
from offload_checks.model.components import versions_of
from offload_checks.model.flows import Cause, Verdict
from offload_checks.model.host import HostState


class Share(NamedTuple):
    packets: Paths = Paths()
    missed: int = 0  # those on the CPU for a cause that is a finding


class CauseLoad(NamedTuple):
    id: str
    evidence: str
    fix: str
    flows: int = 0
    packets: int | None = None
    rate: float | None = None


class HostFinding(NamedTuple):
    id: str
    subject: str
    evidence: str
    fix: str
    serious: bool  # `inhw check` reports it


@dataclass(frozen=True)
class Snapshot:
    versions: dict[str, str]
    total: Share
    ports: dict[str, Share]
    causes: dict[str, CauseLoad]  # those that are findings, the busiest first
    kinds: dict[Kind, Members]
    ports_by: Literal["host", "name", "number"]  # what told the kinds' ports apart
    unread: int  # flows that have no kind
    has_traffic: bool
    gaps: tuple[str, ...]  # each reason why it may hide a fault
    host: HostState | None = None  # this and the next are None for a dump
    findings: dict[str, HostFinding] | None = None


def of_report(report: Report, examination: Examination, gaps: Sequence[str]) -> Snapshot:
    host = report.sample.host
    ports = {
        name: Share(port.packets, sum(count for cause, count in port.unexpected.items() if cause != UNATTRIBUTED))
        for name, port in report.ports.items()
    }
    counted = (ports[name] for name, port in report.ports.items() if port.role in (*HOST_ROLES, "uplink"))
    total = Share(report.packets, min(sum(share.missed for share in counted), report.packets.software))
    causes = _causes(report.verdicts)
    findings = (
        *(HostFinding(each.id, each.subject, each.evidence, each.fix, False) for each in examination.findings[::-1]),
        *(HostFinding(each.id, each.subject, each.evidence, each.fix, True) for each in report.notices[::-1]),
    )
    kinds = sort_into_kinds(report.verdicts, Ports(host))
    extent = _unread(report.verdicts, kinds), _has_traffic(report.verdicts), tuple(gaps)
    by_id = {each.id: each for each in findings}
    return Snapshot(versions_of(host), total, ports, causes, kinds, "host", *extent, host, by_id)


def of_dump(verdicts: Sequence[Verdict], flowless: Iterable[Cause], ovs: str | None, gaps: Sequence[str]) -> Snapshot:
    """A dump has no port counters, so its ratios are those of the packets that its flows have counted."""
    shares = _shares(verdicts)
    total = Share(
        sum((each.packets for each in shares.values()), Paths()), sum(each.missed for each in shares.values())
    )
    # A datapath port's number changes when OVS restarts.
    named = {port: share for port, share in shares.items() if port and not port.isdigit()}
    causes = _causes(verdicts)
    for cause in flowless:
        if not cause.expected:
            causes.setdefault(cause.id, CauseLoad(cause.id, cause.evidence, cause.fix))
    kinds = sort_into_kinds(verdicts, Ports(None))
    extent = _unread(verdicts, kinds), _has_traffic(verdicts), tuple(gaps)
    return Snapshot({"ovs": ovs} if ovs else {}, total, named, causes, kinds, "name" if named else "number", *extent)


def _shares(verdicts: Sequence[Verdict]) -> dict[str | None, Share]:
    entered: Counter[str | None] = Counter()
    on_cpu, missed = entered.copy(), entered.copy()
    for verdict in verdicts:
        if not verdict.flow.chain and (verdict.cause or verdict.flow.place == "hardware"):
            entered[verdict.flow.in_port] += verdict.flow.packets or 0
    caused = [verdict for verdict in verdicts if verdict.cause]
    for verdict, own in zip(caused, Pipelines(caused).counted_once(cpu_packets)):
        on_cpu[verdict.flow.in_port] += round(own or 0)
        if verdict.cause and not verdict.cause.expected:
            missed[verdict.flow.in_port] += round(own or 0)
    return {
        port: Share(Paths(max(entered[port] - on_cpu[port], 0), on_cpu[port]), missed[port])
        for port in entered | on_cpu
    }


def _causes(verdicts: Sequence[Verdict]) -> dict[str, CauseLoad]:
    causes: dict[str, CauseLoad] = {}
    for group in (each for each in groups(verdicts) if not each.expected):
        load = causes.get(group.id) or CauseLoad(group.id, group.evidence, group.fix)
        causes[group.id] = load._replace(
            flows=load.flows + group.flows,
            packets=load.packets if group.packets is None else (load.packets or 0) + group.packets,
            rate=load.rate if group.rate is None else (load.rate or 0) + group.rate,
        )
    return causes


def _unread(verdicts: Sequence[Verdict], kinds: dict[Kind, Members]) -> int:
    return sum(verdict.flow.count for verdict in verdicts) - sum(members.flows for members in kinds.values())


def _has_traffic(verdicts: Sequence[Verdict]) -> bool:
    return any(carries_traffic(each.flow) and not (each.cause and each.cause.expected) for each in verdicts)
