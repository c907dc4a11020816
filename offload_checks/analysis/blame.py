"""Joins a sample's origins to its verdicts: which rule or setting keeps how much traffic on the CPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from light import record
from offload_checks.analysis.accounting import HOST_ROLES, PortTraffic, host_packets
from offload_checks.analysis.summary import count
from offload_checks.causes.advice import Advice, advise
from offload_checks.causes.ovn_settings import MANAGEMENT_PORT
from offload_checks.model.features import FEATURES, features_of, zones_of
from offload_checks.model.flows import Cause, Flow, Verdict
from offload_checks.model.origins import RULE, Origin, Origins
from ovs_flows import chassis
from ovs_flows.model import Switch

_MOST_HINTS = 6
_SMALLEST_SHARE = 0.01


@record
class Culprit:
    origin: Origin
    advice: Advice
    causes: tuple[str, ...]
    certain: bool
    flows: int
    packets: dict[str, float]  # on the CPU by input port, each counted once; a second's, unless there was one sample
    nearby: tuple[str, ...]  # the logical ports and zones of its flows, where no database named it

    @property
    def load(self) -> float:
        return sum(self.packets.values())

    def share(self, ports: Mapping[str, PortTraffic], seconds: float | None) -> float | None:
        """Of the packets that the host's offload ratio counts. Totals of ports and of flows cover different times."""
        total = host_packets(ports).total
        if seconds is None or not total:
            return None
        own = sum(
            min(rate * seconds, ports[name].packets.software)
            for name, rate in self.packets.items()
            if name in ports and ports[name].role in HOST_ROLES
        )
        inbound = sum(
            rate for name, rate in self.packets.items() if name not in ports or ports[name].role not in HOST_ROLES
        )
        room = host_packets(ports).software - sum(p.packets.software for p in ports.values() if p.role in HOST_ROLES)
        return (own + min(inbound * seconds, room)) / total


def blame(verdicts: list[Verdict], origins: Origins, switch: Switch | None) -> tuple[list[Verdict], list[Culprit]]:
    """The verdicts, with each cause's evidence and fix sharpened, and the culprits with the heaviest first."""
    if not origins.found and not (switch and MANAGEMENT_PORT in switch.interface):
        return verdicts, []
    faults = {at: each.cause for at, each in enumerate(verdicts) if each.cause and not each.cause.expected}
    pipeline = _Pipeline({at: verdicts[at].flow for at in faults})
    members, leading = _members(pipeline.flows, faults, origins)
    culprits, sharpened = [], list(verdicts)
    for origin, own in members:
        followers = pipeline.after(own)
        first = max(own, key=lambda at: (leading.get(at) is origin, _load(pipeline.flows[at])))
        advice = advise(origin, origins, faults[first].fix)
        packets: defaultdict[str, float] = defaultdict(float)
        for at in own - followers or own:
            packets[pipeline.flows[at].in_port or ""] += _load(pipeline.flows[at])
        led = {at for at in own if leading.get(at) is origin}
        causes = tuple(dict.fromkeys(faults[at].id for at in [first, *sorted(led)]))
        refused = any(FEATURES[name].always for name in origin.features if name in FEATURES)
        certain = origin.traced or not origin.hit
        certain &= refused or faults[first].confidence == "certain" or not origin.rules
        nearby = _nearby((pipeline.flows[at] for at in sorted(own)), switch) if advice.lookup else ()
        flows = sum(pipeline.flows[at].count for at in own)
        culprits.append(Culprit(origin, advice, causes, certain, flows, dict(packets), nearby))
        if origin.setting != RULE or origin.objects or advice.fix != faults[first].fix:
            for at in led | {at for at in pipeline.after(led) if at not in leading and faults[at].id in causes}:
                cause = replace(faults[at], evidence=f"{faults[at].evidence}, from {advice.subject}", fix=advice.fix)
                sharpened[at] = Verdict(verdicts[at].flow, cause)
    return sharpened, sorted(culprits, key=lambda each: (-each.load, -each.flows))


def _load(flow: Flow) -> float:
    return (flow.software_packets or 0) if flow.software_rate is None else flow.software_rate


def _members(
    flows: Mapping[int, Flow], faults: Mapping[int, Cause], origins: Origins
) -> tuple[list[tuple[Origin, set[int]]], dict[int, Origin]]:
    """Each origin's flows, and for each flow the origin of the cause that it is listed under."""
    found = [*origins.found, Origin("ovn-internal-port")]
    by_flow, by_feature = defaultdict(list), defaultdict(list)
    for number, origin in enumerate(found):
        for name in origin.features:
            by_feature[name].append(number)
            for ufid in origin.ufids:
                by_flow[ufid, name].append(number)
    looked_at = set(origins.looked_at)
    members: defaultdict[int, set[int]] = defaultdict(set)
    leading: dict[int, Origin] = {}
    for at, flow in flows.items():
        cause = faults[at].id
        for feature in () if flow.orphaned else features_of(flow, cause):
            # Only the busiest flows were followed. The others go with them if those all led to one origin.
            sole = by_feature[feature.name] if len(by_feature[feature.name]) == 1 and not feature.ordinary else []
            own = by_flow.get((flow.ufid or "", feature.name))
            for number in own or (sole if feature.is_match or flow.ufid not in looked_at else []):
                members[number].add(at)
                if cause in feature.causes:
                    leading.setdefault(at, found[number])
        if cause == "internal-port" and (
            flow.in_port == MANAGEMENT_PORT or (flow.is_read and flow.sends_to(MANAGEMENT_PORT))
        ):
            members[len(found) - 1].add(at)
            leading.setdefault(at, found[-1])
    return [(found[number], own) for number, own in members.items()], leading


class _Pipeline:
    def __init__(self, flows: Mapping[int, Flow]) -> None:
        self.flows = flows
        self._stages: defaultdict[tuple[str | None, int], list[int]] = defaultdict(list)
        for at, flow in flows.items():
            if flow.chain:
                self._stages[flow.in_port, flow.chain].append(at)

    def after(self, start: Iterable[int]) -> set[int]:
        """The flows of the stages that these recirculate to, directly or not."""
        found: set[int] = set()
        seen: set[tuple[str | None, int]] = set()
        waiting = list(start) if self._stages else []
        while waiting:
            flow = self.flows[waiting.pop()]
            for stage in {(flow.in_port, chain) for chain in flow.next_chains} - seen if flow.is_read else ():
                seen.add(stage)
                found.update(self._stages.get(stage, ()))
                waiting += self._stages.get(stage, ())
        return found


def _nearby(flows: Iterable[Flow], switch: Switch | None) -> tuple[str, ...]:
    bridge = chassis.integration_bridge(switch)
    if switch is None or bridge is None:
        return ()
    zones = chassis.zone_names(bridge)

    def hints(flow: Flow) -> Iterator[str]:
        for device in (flow.in_port or "", *(output.port for output in (flow.outputs if flow.is_read else ()))):
            if port := chassis.logical_port(switch, device):
                yield f"{device} is logical port {port}"
        yield from (f"zone {zone} is {zones[zone]}" for zone in zones_of(flow) if zone in zones)

    found: dict[str, None] = {}
    for flow in flows:
        found |= dict.fromkeys(hints(flow))
        if len(found) >= _MOST_HINTS:
            break
    return tuple(found)[:_MOST_HINTS]


def headline(culprit: Culprit, ports: Mapping[str, PortTraffic], seconds: float | None) -> str:
    share, load = culprit.share(ports, seconds), culprit.load
    if share is not None and share >= _SMALLEST_SHARE:
        amount = f"{share:.0%} of this host's packets"
    elif seconds is not None and load:
        amount = f"{load:,.{int(load < 10)}f} packets a second"
    else:
        amount = count(culprit.flows, "flow")
    subject = culprit.advice.subject
    subject = subject if subject.startswith("ovn-") else subject[0].upper() + subject[1:]
    return f"{subject} {'keeps' if culprit.certain else 'probably keeps'} {amount} on the CPU."
