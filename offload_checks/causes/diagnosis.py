"""Gives each flow its cause. Live checks, saved dumps and bundles all come through here."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from offload_checks.causes import chains, judge, leak_rules, zone_rules
from offload_checks.causes.messages import DRIVER_NAME, recognise
from offload_checks.causes.ports import Ports
from offload_checks.causes.subject import Subject
from offload_checks.causes.table import CAUSES, Clue
from offload_checks.model.flows import Cause, Flow, Verdict
from offload_checks.model.host import HostState
from offload_checks.model.rates import leaks
from offload_checks.model.shape import Shape
from offload_checks.model.stages import Stages
from ovs_flows.version import parse_ovs_version
from switchdev.drivers import all_drivers

_MOST_MESSAGES = 100


class Judge:
    """Remembers the cause of each shape of flow."""

    def __init__(self, stages: Stages, host: HostState, lines: Sequence[str], ovs_version: str | None) -> None:
        flows, self.stages, self.host = stages.flows, stages, host
        self.ports = Ports(host)
        self.version = parse_ovs_version(ovs_version or (host.switch.version if host.switch else None))
        drivers = {nic.driver or "" for nic in (host.inventory.nics if host.inventory else ()) if nic.eswitch}
        self.drivers = drivers or {name for line in lines for name in DRIVER_NAME.findall(line)}
        recognised = dict.fromkeys(recognise(line, drivers) for line in dict.fromkeys(lines))
        in_tc = [flow for flow in flows if flow.layer == "tc" and not flow.orphaned]
        self.survey = judge.Survey(
            messages=[message for message in recognised if message][:_MOST_MESSAGES],
            any_in_tc=bool(in_tc),
            any_in_hardware=any(flow.place == "hardware" for flow in flows),
            tc_recirculates=any(flow.chain or (flow.is_read and flow.recirculates) for flow in in_tc),
            devices={flow.in_port for flow in flows if flow.in_port} if lines else (),
        )
        self.known: dict[tuple[object, ...], Cause | None] = {}

    def cause(self, flow: Flow) -> Cause | None:
        if flow.orphaned:
            evidence = f"a filter on {flow.in_port or f'block {flow.block}'}"
            return Clue("orphaned-filter", evidence, case="egress" if flow.egress else "").cause()
        leaking = None
        if flow.place == "hardware":
            leaking = leaks(flow)
            # Without counters that tell, only conntrack can show in the text that packets reach the CPU.
            may_show = leaking is None and flow.packets != 0 and not flow.userspace
            if not leaking and not (may_show and flow.is_read and flow.uses_conntrack):
                return None
        peers = self._peers(flow)
        skip_hw = None if flow.handle is None and (flow.count == 1 or flow.layer == "ovs") else flow.skip_hw
        carries = self.stages.protocol(flow) if leaking else None
        streams = bool(leaking) and leak_rules.streams(flow, self.host)
        match, actions = flow.outline
        key = (
            match,
            actions,
            flow.in_port,
            flow.place,
            flow.layer,
            not flow.chain,
            skip_hw,
            peers,
            leaking,
            flow.userspace,
            carries,
            streams,
        )
        if key not in self.known:
            subject = self.subject(flow, skip_hw, carries, streams)
            self.known[key] = self.hedged(subject, self._judge(flow, subject, leaking))
        return self.known[key]

    def _peers(self, flow: Flow) -> tuple[str, ...]:
        return tuple(flow.peers) if self.host.routes and flow.is_read else ()

    def subject(
        self, flow: Flow, skip_hw: bool | None = None, carries: int | None = None, streams: bool = False
    ) -> Subject:
        shape, source = Shape(*flow.outline, later_stage=bool(flow.chain)), self.ports[flow.in_port]
        known = self._peers(flow), self.ports, self.host, self.version
        return Subject(shape, source, flow.layer, skip_hw, *known, carries, streams)

    def hedged(self, subject: Subject, cause: Cause | None) -> Cause | None:
        """One driver's refusal is only likely on another. A dump that names no driver is judged by the rules' own."""
        if cause and cause.confidence == "certain" and (entry := CAUSES[cause.id]).section == "nic":
            covered = {name for name, driver in all_drivers().items() if driver.follows_flow_rules}
            if not entry.any_driver and ({subject.nic.driver} if subject.nic else self.drivers) - covered:
                return replace(cause, confidence="likely")
        return cause

    def _judge(self, flow: Flow, subject: Subject, leaking: bool | None) -> Cause | None:
        if flow.place == "hardware":
            return judge.in_hardware(subject, leaking)
        if flow.userspace:
            return judge.in_userspace(subject)
        if flow.place == "software":
            return judge.in_software(subject, self.survey)
        return judge.unplaced(subject)


def diagnose(
    flows: Sequence[Flow], host: HostState | None, messages: Sequence[str] = (), ovs_version: str | None = None
) -> list[Verdict]:
    """Give a verdict for each flow, in order. `messages` are raw lines of a log or of the extack tracepoint."""
    stages = Stages(flows)
    causes = list(map(Judge(stages, host or HostState(), messages, ovs_version).cause, flows))
    if staged := any(flow.chain for flow in flows):
        zone_rules.blame_zones(stages, causes)
    if staged and any(causes):
        chains.follow(stages, causes)
        causes = [_at_stage(flow, cause) if cause and flow.chain else cause for flow, cause in zip(flows, causes)]
    return list(map(Verdict, flows, causes))


def _at_stage(flow: Flow, cause: Cause) -> Cause:
    return replace(cause, evidence=f"stage {chains.stage_name(flow.chain)}: {cause.evidence}")
