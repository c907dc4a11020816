"""From a datapath flow to the OpenFlow rules that keep it on the CPU."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from light import record
from offload_checks.collect.sources.vswitchd import Vswitchd
from offload_checks.model.features import Feature, controller_cookies
from offload_checks.model.flows import Flow
from ovs_flows import chassis, openflow
from ovs_flows.errors import OvsUnavailable
from ovs_flows.model import Switch
from ovs_flows.rules import Rule, Trace, group_ids, parse_rule, parse_trace

_MOST_RULES = 20_000  # that are kept of one dump
_MOST_GROUP_DUMPS = 10  # of one group each, before all are dumped at once


@record
class Lead:
    """One flow's reason to be on the CPU. Without rules, the flow has outlived them."""

    flow: Flow
    feature: Feature
    rules: tuple[Rule, ...]
    hit: bool = True
    traced: bool = True


class Tables:
    """The OpenFlow tables of the host's bridges. Each dump is made once, and all share one deadline."""

    def __init__(self, switch: Switch, timeout: float) -> None:
        self.switch = switch
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._dumps: dict[tuple[str, str, str], list[Rule]] = {}
        self._groups: dict[tuple[str, ...], dict[int, str]] = {}
        self.overflowed = False

    def _left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OvsUnavailable(f"ovs-vswitchd did not list its OpenFlow rules in {self._timeout:g} s.")
        return left

    def trace(self, flow: Flow) -> Trace | None:
        """None before OVS 3.4, and for a flow that has expired or that OVS has not yet revalidated."""
        return parse_trace(Vswitchd(self._left()).openflow_rules(flow.ufid)) if flow.ufid else None

    def stream(self, bridge: str, pattern: str = "", match: str = "") -> Iterator[Rule]:
        """The rules that are at least as narrow as `match`, and whose line holds the pattern."""
        lines = openflow.stream("dump-flows", bridge, *filter(None, [match]), timeout=self._left())
        return filter(None, (parse_rule(line, bridge) for line in filter(re.compile(pattern).search, lines)))

    def rules(self, bridge: str, pattern: str = "", match: str = "") -> list[Rule]:
        if (key := (bridge, pattern, match)) not in self._dumps:
            self._dumps[key] = list(islice(self.stream(*key), _MOST_RULES))
            self.overflowed |= len(self._dumps[key]) == _MOST_RULES
        return self._dumps[key]

    def hashing_groups(self, bridge: str, only: Sequence[int] | None = None) -> dict[int, str]:
        """The select groups that use dp_hash, which is the default. A bridge can have one for each VIP of a cloud."""
        if only is None or len(self._groups) > _MOST_GROUP_DUMPS:
            return self._dump_groups(bridge)
        return {group: line for group in only if (line := self._dump_groups(bridge, str(group)).get(group))}

    def _dump_groups(self, *which: str) -> dict[int, str]:
        if which not in self._groups:
            lines = filter(_uses_dp_hash, openflow.stream("dump-groups", *which, timeout=self._left()))
            self._groups[which] = {group_ids(line)[0]: line[:400] for line in lines}
        return self._groups[which]


def _uses_dp_hash(group: str) -> bool:
    return "type=select" in group and "selection_method=hash" not in group


def _reachable(switch: Switch, port: str | None) -> list[str]:
    """The bridges that a packet from this port can pass. A tunnel's flows name a device that no bridge lists."""
    if port not in switch.interface:
        return list(switch.bridge)
    found = [switch.interface[port][0].name]
    for name in found:
        patches = (each for port in switch.bridge[name].ports for each in port.interfaces if each.type == "patch")
        peers = (switch.interface.get(each.options.get("peer", "")) for each in patches)
        found += dict.fromkeys(peer[0].name for peer in peers if peer and peer[0].name not in found)
    return found


def _placed(tables: Tables, rule: Rule, bridges: Sequence[str]) -> Rule:
    """With its bridge, which older releases leave out of a trace."""
    if rule.bridge:
        return rule
    ovn = chassis.integration_bridge(tables.switch)
    if len(bridges) > 1 and ovn and ovn.name in bridges and rule.value("metadata"):
        return replace(rule, bridge=ovn.name)
    for bridge in bridges[:-1]:
        alike = tables.rules(bridge, match=f"table={rule.table},cookie={rule.cookie:#x}/-1")
        if any((each.priority, each.match) == (rule.priority, rule.match) for each in alike):
            return replace(rule, bridge=bridge)
    return replace(rule, bridge=bridges[-1]) if bridges else rule


def _holders(tables: Tables, feature: Feature, bridges: Sequence[str], actions: bool) -> list[Rule]:
    """Every rule that matches on the feature or, with `actions`, acts on it."""
    found: list[Rule] = []
    for bridge in bridges:
        for match in (feature.filters or [""]) if feature.in_match else ():
            found += filter(feature.matches_in, tables.rules(bridge, feature.in_match, match))
        if actions and feature.in_actions and not feature.filters:
            found += (rule for rule in tables.rules(bridge, feature.in_actions) if feature.acts_in(rule))
    return found


def _narrowed(tables: Tables, flow: Flow, feature: Feature, rules: Sequence[Rule]) -> list[Rule]:
    if feature.name == "hash":
        return [rule for rule in rules if tables.hashing_groups(rule.bridge, rule.groups).keys() & rule.groups]
    if feature.name == "controller" and (cookies := controller_cookies(flow)):
        return [rule for rule in rules if rule.cookie in cookies]
    return list(rules)


def _from_trace(tables: Tables, flow: Flow, feature: Feature, trace: Trace) -> Iterator[Lead]:
    bridges = _reachable(tables.switch, flow.in_port)
    hit = [_placed(tables, rule, bridges) for rule in trace.rules if feature.acts_in(rule) or feature.matches_in(rule)]
    if hit := _narrowed(tables, flow, feature, hit):
        yield Lead(flow, feature, tuple(hit))
    if feature.is_match:
        # Removing the rule that was hit would not help while another puts the same field in the flow.
        known = {(rule.table, rule.priority, rule.match) for rule in hit}
        holders = _holders(tables, feature, bridges, actions=False)
        metadata = {None, *(rule.value("metadata") for rule in trace.rules)}
        examined = [
            rule
            for rule in holders
            if trace.examined(rule)
            and (feature.is_metadata or rule.value("metadata") in metadata or "/" in (rule.value("metadata") or ""))
            and (rule.table, rule.priority, rule.match) not in known
        ]
        if examined:
            yield Lead(flow, feature, tuple(examined), hit=False)
        elif hit or tables.overflowed or any(re.search(feature.in_actions, group) for group in trace.groups):
            return
        elif feature.is_metadata or not any(map(trace.examined, holders)):
            yield Lead(flow, feature, ())


def _from_tables(tables: Tables, flow: Flow, feature: Feature) -> Iterator[Lead]:
    """Without a trace, any rule that could be the flow's is a suspect."""
    holders = _holders(tables, feature, _reachable(tables.switch, flow.in_port), actions=True)
    suspects = _narrowed(tables, flow, feature, [rule for rule in holders if rule.packets or feature.matches_in(rule)])
    if suspects:
        yield Lead(flow, feature, tuple(suspects), hit=any(rule.packets for rule in suspects), traced=False)
    elif feature.is_match and not holders:
        yield Lead(flow, feature, ())


def follow(tables: Tables, wanted: Sequence[tuple[Flow, Sequence[Feature]]]) -> Iterator[Lead]:
    traces = [tables.trace(flow) for flow, _ in wanted]
    traced = {each.name for (_, features), trace in zip(wanted, traces) if trace for each in features}
    for (flow, features), trace in zip(wanted, traces):
        for feature in features:
            if trace:
                yield from _from_trace(tables, flow, feature, trace)
            elif feature.name not in traced and not feature.ordinary:
                yield from _from_tables(tables, flow, feature)
