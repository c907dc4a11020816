"""Decides a feature's row from its traffic and from two samples around it. Nothing here touches the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from offload_checks.causes.diagnosis import diagnose
from offload_checks.model.flows import Cause, Flow
from offload_checks.model.rates import Identity, by_identity, counted_since, periods, with_rates
from offload_checks.model.sample import Sample
from offload_checks.selftest.echo import Traffic
from offload_checks.selftest.features import TUNNEL_KEY, Feature

# "skipped" was not asked for. "untested" was, and could not be done.
Result = Literal["pass", "fail", "untested", "skipped"]
_NEEDED_SOURCES = ("tc", "datapath", "datapath_flows")
_REPORT = "Run it again, and if it stays, send this result with `inhw bundle` to the card's vendor."

# Hosts pop the tags of packets from the wire, so a card that can't pop one from a VF is still a healthy one.
_POP_FROM_VF = "vlan-pop-steering"
_PUSH_ONLY = (
    "only the push is proved. With software steering this card pops tags only on packets from the wire, "
    "which is where a host's come from."
)


@dataclass(frozen=True)
class Row:
    """Packets are counted in both directions together."""

    feature: str
    result: Result
    sent: int = 0
    delivered: int = 0
    hardware: int = 0
    software: int = 0
    cause: Cause | None = None
    reason: str | None = None  # why it was not tested, or what a pass leaves out
    flows: tuple[Flow, ...] = ()
    final: bool = True  # False if another round may go better, as while a connection is on its way to the NIC


class Ports(NamedTuple):
    """The representors' names."""

    sender: str
    receiver: str


def direction(flow: Flow, feature: Feature, ports: Ports) -> Literal["there", "back"] | None:
    """None for any other flow, including those that carry the peer's own test."""
    if flow.orphaned:
        return None
    if flow.in_port == ports.sender:
        return "there" if flow.matches("ipv4.dst", feature.receiver) else None
    returning = flow.matches("tunnel.tun_id", hex(TUNNEL_KEY)) if feature.is_tunnel else flow.in_port == ports.receiver
    return "back" if returning and flow.matches("ipv4.src", feature.receiver) else None


def judge(
    feature: Feature, ports: Ports, traffic: Traffic, before: Sample, after: Sample, messages: Sequence[str]
) -> Row:
    failures = before.host.failures | after.host.failures
    if blind := [failures[source] for source in _NEEDED_SOURCES if source in failures]:
        return Row(feature.name, "untested", reason=blind[0])
    earlier = by_identity(flow for flow in before.flows if direction(flow, feature, ports))
    flows = [flow for flow in after.flows if direction(flow, feature, ports)]
    hardware: Counter[tuple[str | None, int]] = Counter()
    software = hardware.copy()
    leaking = []
    for flow in flows:
        counted = counted_since(earlier.get((flow.ufid, flow.handle)), flow)
        packets, in_hardware = counted or (flow.packets or 0, flow.hardware_packets or 0)
        if packets:
            stage = direction(flow, feature, ports), flow.chain
            hardware[stage] += in_hardware
            software[stage] += max(packets - in_hardware, 0)
            leaking += [flow] * (packets > in_hardware)
    row = Row(feature.name, "fail", traffic.sent + traffic.answered, 2 * traffic.answered, flows=tuple(flows))
    for way, sent in (("there", traffic.sent), ("back", traffic.answered)):
        stages = [stage for stage in hardware if stage[0] == way]
        # A packet is in hardware only if every stage is. A NIC's counters lag, so they may hold earlier packets too.
        whole = len(stages) >= 1 + feature.is_tracked
        on_cpu = min(sent, max((software[stage] for stage in stages), default=0))
        in_nic = min(sent - on_cpu, *(hardware[stage] for stage in stages)) if whole else 0
        row = replace(row, hardware=row.hardware + in_nic, software=row.software + on_cpu)
    if traffic.fault:
        return replace(row, cause=Cause("packets-wrong", traffic.fault, _REPORT, "certain"))
    causes = _causes(before, after, messages) if leaking else {}
    wanted = row.sent
    if feature.name == "vlan" and leaking and all(_is_excused(flow, ports, causes) for flow in leaking):
        row, wanted, leaking = replace(row, reason=_PUSH_ONLY), traffic.sent, []
    if leaking:
        refused = any(flow.place == "software" and not flow.chain for flow in leaking)
        leaking.sort(key=lambda flow: (flow.chain, flow.in_port != ports.sender))
        return replace(row, cause=_main_cause(leaking, causes), final=refused)
    if traffic.answered < traffic.sent:
        evidence = f"{traffic.sent - traffic.answered} of {traffic.sent} packets got no answer"
        return replace(row, cause=Cause("packets-lost", evidence, _REPORT, "certain"), final=False)
    if not row.sent or row.hardware < wanted:
        reason = f"every packet arrived, but the flows' counters show only {row.hardware} of {wanted}"
        return replace(row, result="untested", reason=reason, final=False)
    return replace(row, result="pass")


def _causes(before: Sample, after: Sample, messages: Sequence[str]) -> dict[Identity, Cause | None]:
    # The host's other flows are evidence too: they show whether anything at all is offloaded.
    flows = list(with_rates(before.flows, after.flows, periods(before, after), complete=True))
    return {(each.flow.ufid, each.flow.handle): each.cause for each in diagnose(flows, after.host, messages)}


def _is_excused(flow: Flow, ports: Ports, known: Mapping[Identity, Cause | None]) -> bool:
    cause = known[flow.ufid, flow.handle]
    return flow.in_port == ports.receiver and cause is not None and cause.id == _POP_FROM_VF


def _main_cause(leaking: list[Flow], known: Mapping[Identity, Cause | None]) -> Cause:
    causes = [cause for flow in leaking if (cause := known[flow.ufid, flow.handle])]
    unknown = Cause("unknown", "its flows are in_hw, yet count packets in software", _REPORT, "unknown")
    return min(causes, key=lambda cause: cause.id in ("unknown", "earlier-stage"), default=unknown)
