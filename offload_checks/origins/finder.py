"""Turns flows on the CPU, or a chassis's whole rule set, into origins."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest

from offload_checks.analysis.summary import ranked
from offload_checks.model.features import Feature, features_of, sample_points
from offload_checks.model.flows import Flow, Verdict
from offload_checks.model.origins import RULE, STALE, Origin, Origins, OvnObject
from offload_checks.origins import ovn_objects, ovn_rules
from offload_checks.origins.ovn_objects import MOST_OBJECTS, Databases, Suspect
from offload_checks.origins.search import Lead, Tables, follow
from ovs_flows import chassis
from ovs_flows.chassis import Access
from ovs_flows.errors import OvsError
from ovs_flows.model import Switch
from ovs_flows.remote import Database, Query, references
from ovs_flows.rules import Rule

Wanted = list[tuple[Flow, tuple[Feature, ...]]]

MOST_FLOWS = 50
MOST_SURVEYED = 50  # objects, for each setting
_SEARCH_SECONDS, _SURVEY_SECONDS = 10, 60
_LONGEST_ACTIONS = 300
_REMEMBERED_SECONDS, _RETRY_SECONDS = 600, 60
# One fix covers all of the objects that have one of these settings, or helps only once it is applied to all.
_TOGETHER = ("ovn-gateway-mtu-match", "ovn-acl-ct-translation", "ovn-nat-zones")
# Most objects of their kind may have these, and few suffer from them, so a survey names them together.
_COMMON = ("ovn-lb-hash", "ovn-stateless-nat")
_WITHOUT_OBJECTS = (STALE, "ovn-drop-sample", "ovn-ct-inv")
# The settings that can be behind each kind of failed conntrack lookup. Two of them leave no flow that matches +new.
_LOOKUPS = {
    "uncommitted lookup": ("ovn-router-uncommitted", "ovn-lb-snat", "ovn-nat-zones"),
    "missed lookup": ("ovn-lb-snat", "ovn-nat-zones"),
    "second lookup": ("ovn-snat-twice",),
}
_ML2_EGRESS_TABLE = 94


def wanted_flows(verdicts: Iterable[Verdict]) -> Wanted:
    """The busiest flows of each kind of fault, so that a large fault does not hide a small one."""
    kinds: defaultdict[object, Wanted] = defaultdict(list)
    for verdict in ranked(each for each in verdicts if each.cause and not each.cause.expected):
        flow, cause = verdict.flow, verdict.cause
        if cause and flow.ufid and not flow.orphaned and (features := features_of(flow, cause.id)):
            kinds[tuple(each.name for each in features)].append((flow, features))
    return list(islice(filter(None, chain.from_iterable(zip_longest(*kinds.values()))), MOST_FLOWS))


class Finder:
    """Remembers what OVN's databases said, so that a service asks them once for each rule and not at each scan."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._objects: dict[Suspect, tuple[OvnObject, ...]] = {}
        self._gaps: dict[str, str] = {}
        self._version: str | None = None
        self._expires = 0.0

    def behind(self, wanted: Wanted, switch: Switch) -> Origins:
        tables, gaps = Tables(switch, _SEARCH_SECONDS), {}
        leads: list[tuple[str, Lead]] = []
        try:
            for lead in follow(tables, wanted):
                leads += _by_setting(tables, lead)
        except OvsError as error:
            gaps["openflow"] = str(error)
        ovn = chassis.integration_bridge(switch)
        found = _grouped(leads)
        points = {point for flow, _ in wanted for point in sample_points(flow)}
        found, named = self._named(found, Databases(switch, self._access), ovn.name if ovn else None, points)
        looked_at = tuple(flow.ufid or "" for flow, _ in wanted)
        return Origins(tuple(found), self._version if named else None, gaps | self._gaps if named else gaps, looked_at)

    def survey(self, switch: Switch) -> Origins:
        """The settings that have rules on this chassis, and the few that only the databases show."""
        tables, ovn = Tables(switch, _SURVEY_SECONDS), chassis.integration_bridge(switch)
        suspects: defaultdict[str, dict[object, Rule]] = defaultdict(dict)
        try:
            if ovn is None:
                return Origins(tuple(_ml2_flooding(tables)))
            groups = tables.hashing_groups(ovn.name)
            for setting, rule in ovn_rules.survey(tables.stream(ovn.name, ovn_rules.SURVEYED), groups):
                if len(suspects[setting]) <= MOST_SURVEYED:
                    suspects[setting].setdefault(ovn_rules.identity(setting, rule), rule)
        except OvsError as error:
            return Origins(gaps={"openflow": str(error)})
        found = [each for name, rules in suspects.items() for each in _split(name, [*rules.values()], name in _COMMON)]
        databases = Databases(switch, self._access)
        found, _ = self._named(found, databases, ovn.name, ())
        localnets = databases.southbound(lambda south: _flooding_localnets(south, chassis.localnet_ports(ovn)))
        found += (Origin("ovn-unknown-mac", objects=(each,)) for each in localnets or ())
        if labelled := databases.northbound(ovn_objects.labelled_acls):
            found.append(Origin("ovn-acl-label", (), tuple(labelled[:MOST_OBJECTS]), len(labelled) > MOST_OBJECTS))
        return Origins(tuple(found), databases.version, databases.gaps)

    def _named(
        self, origins: list[Origin], databases: Databases, bridge: str | None, points: Iterable[int]
    ) -> tuple[list[Origin], bool]:
        """With their objects, and whether any rule was OVN's."""

        def suspects(origin: Origin) -> list[Suspect]:
            rules = () if origin.setting in _WITHOUT_OBJECTS else origin.rules
            return [(origin.setting, rule) for rule in rules if rule.bridge == bridge]

        if time.monotonic() >= self._expires:
            self._objects, self._gaps = {}, {}
        every = list(dict.fromkeys(chain.from_iterable(map(suspects, origins))))
        if unknown := [each for each in every if each not in self._objects]:
            fresh = not self._objects
            databases.gaps |= self._gaps
            self._objects.update(zip(unknown, databases.objects(unknown, set(points))))
            self._gaps, self._version = dict(databases.gaps), databases.version or self._version
            if fresh or "southbound" in self._gaps:
                seconds = _RETRY_SECONDS if "southbound" in self._gaps else _REMEMBERED_SECONDS
                self._expires = time.monotonic() + seconds if fresh else min(self._expires, time.monotonic() + seconds)
        named = []
        for origin in origins:
            objects = _distinct(each for suspect in suspects(origin) for each in self._objects[suspect])
            rules = tuple(replace(rule, actions=_shortened(rule.actions)) for rule in origin.rules)
            named.append(replace(origin, rules=rules, objects=objects))
        return _merged(named), bool(every)


def _shortened(actions: str) -> str:
    return actions if len(actions) <= _LONGEST_ACTIONS else f"{actions[:_LONGEST_ACTIONS]}..."


def _key(each: OvnObject) -> tuple[str, str]:
    return each.table, each.uuid or each.name or each.detail


def _distinct(objects: Iterable[OvnObject]) -> tuple[OvnObject, ...]:
    return tuple({_key(each): each for each in objects}.values())


def _by_setting(tables: Tables, lead: Lead) -> Iterator[tuple[str, Lead]]:
    """A flow's rules may come from several settings."""
    ovn = chassis.integration_bridge(tables.switch)
    rules: defaultdict[str, list[Rule]] = defaultdict(list)
    for rule in lead.rules:
        if ovn is None or rule.bridge != ovn.name:
            rules[RULE] += [] if lead.feature.name in (*_LOOKUPS, "unknown MAC") else [rule]
        elif lead.feature.name in _LOOKUPS:
            for setting, guilty in _uncommitted(tables, rule):
                rules[setting] += [guilty] if setting in _LOOKUPS[lead.feature.name] else []
        else:
            groups = tables.hashing_groups(rule.bridge, rule.groups) if lead.feature.name == "hash" else {}
            rules[ovn_rules.setting_of(lead.feature.name, rule, groups)].append(rule)
    yield from ((setting, replace(lead, rules=tuple(each))) for setting, each in rules.items() if each)
    if not lead.rules:
        yield STALE, lead


def _uncommitted(tables: Tables, rule: Rule) -> Iterator[Suspect]:
    if ovn_rules.is_unsnat(rule):
        address = ovn_rules.destination(rule)
        match = f"{'ipv6' if address.startswith('ipv6') else 'ip'},metadata={rule.value('metadata')},{address}"
        balancers = ovn_rules.balancers_behind(rule, tables.rules(rule.bridge, match=match))
        yield from (("ovn-lb-snat", each) for each in balancers)
    elif setting := ovn_rules.conntrack_setting(rule):
        yield setting, rule


def _split(setting: str, rules: Sequence[Rule], together: bool = False, most: int = MOST_SURVEYED) -> list[Origin]:
    """An origin for each object, unless they are named together."""
    distinct = list({ovn_rules.identity(setting, rule): rule for rule in reversed(rules)}.values())[::-1]
    if setting in _WITHOUT_OBJECTS:
        return [Origin(setting, tuple(distinct[:1]))]
    if together or setting in _TOGETHER:
        return [Origin(setting, tuple(distinct[:MOST_OBJECTS]), more=len(distinct) > MOST_OBJECTS)]
    return [Origin(setting, (rule,), more=at + 1 == most < len(distinct)) for at, rule in enumerate(distinct[:most])]


def _grouped(leads: Iterable[tuple[str, Lead]]) -> list[Origin]:
    origins = []
    for setting, lead in leads:
        features, ufids = (lead.feature.name,), (lead.flow.ufid or "",)
        # Any one rule that was merely examined is enough to keep the flow on the CPU.
        for origin in _split(setting, lead.rules, together=not (lead.hit and lead.traced), most=MOST_OBJECTS):
            origins.append(replace(origin, features=features, ufids=ufids, hit=lead.hit, traced=lead.traced))
    return origins


def _merged(origins: Iterable[Origin]) -> list[Origin]:
    """One origin for each setting of each object, however many rules and flows led to it."""
    merged: dict[object, Origin] = {}
    for origin in origins:
        rules = frozenset(ovn_rules.identity(origin.setting, rule) for rule in origin.rules)
        together = origin.setting in (*_TOGETHER, *_WITHOUT_OBJECTS)
        key = origin.setting, together or frozenset(map(_key, origin.objects)) or rules
        old = merged.setdefault(key, origin)
        objects = _distinct((*old.objects, *origin.objects))
        merged[key] = replace(
            old,
            rules=tuple(dict.fromkeys((*old.rules, *origin.rules)))[:MOST_OBJECTS],
            objects=objects[:MOST_OBJECTS],
            more=old.more or origin.more or len(objects) > MOST_OBJECTS,
            features=tuple(dict.fromkeys((*old.features, *origin.features))),
            ufids=tuple(dict.fromkeys((*old.ufids, *origin.ufids))),
            hit=old.hit or origin.hit,
            traced=old.traced or origin.traced,
        )
    return list(merged.values())


def _flooding_localnets(south: Database, names: Sequence[str]) -> list[OvnObject]:
    ports = south.select(Query("Port_Binding", ["datapath"], [("logical_port", "==", name)]) for name in names)
    switches = {uuid for rows in ports for row in rows for uuid in references(row, "datapath")}
    bindings = south.by_uuid("Datapath_Binding", ovn_objects.DATAPATH_COLUMNS, sorted(switches))
    return [each for binding in bindings for each in ovn_objects.unlearning_localnets(south, binding)]


def _ml2_flooding(tables: Tables) -> Iterator[Origin]:
    """Neutron's own OVS agent, without OVN. Its firewall leaves the egress packets that it accepts to NORMAL."""
    if "br-int" in tables.switch.bridge:
        rules = tables.rules("br-int", match=f"table={_ML2_EGRESS_TABLE}")
        if rules and all(rule.actions == "NORMAL" for rule in rules):
            yield Origin("ml2-egress-flood", tuple(rules[:1]))
