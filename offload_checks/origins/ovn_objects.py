"""From OpenFlow rules to OVN's objects.

A rule's cookie starts the UUID of a logical flow, whose stage-hint starts that of a northbound row. The southbound
database alone gives most names. Each step is one transaction for all of the rules.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

from light import record, regex
from offload_checks.model.origins import OvnObject
from offload_checks.model.owners import OWNER_KEYS
from offload_checks.origins import ovn_rules
from ovs_flows import ovn
from ovs_flows.chassis import Access
from ovs_flows.database import Row, members
from ovs_flows.errors import OvsError
from ovs_flows.model import Switch
from ovs_flows.remote import Condition, Database, Guesses, Query, pairs, references, text_of, uuid_of
from ovs_flows.rules import Rule

T = TypeVar("T")
Suspect = tuple[str, Rule]  # a setting, and one of its rules

SWITCH, ROUTER = "Logical_Switch", "Logical_Router"
SWITCH_PORT, ROUTER_PORT = "Logical_Switch_Port", "Logical_Router_Port"
POLICY, ROUTE = "Logical_Router_Policy", "Logical_Router_Static_Route"
MOST_OBJECTS = 10  # for one rule

_COLUMNS = (
    *("_uuid", "name", "external_ids", "direction", "priority", "match"),
    *("type", "external_ip", "logical_ip", "ip_prefix", "nexthop"),
)
_FLOW_COLUMNS = ("_uuid", "match", "actions", "external_ids", "logical_datapath")
# The first pattern that fits a logical flow's stage and actions says which table its stage-hint points into.
_HINTED = (
    (r"\w+_acl\w* ", "ACL"),
    (r"\w+_qos\w* ", "QoS"),
    (r"\w+_lb\w* |.*ct_lb", "Load_Balancer"),
    (r"lr_in_policy\w* ", POLICY),
    (r"lr_in_ip_routing\w* ", ROUTE),
    (r"lr_\w+nat\w* ", "NAT"),
    (r"lr_", ROUTER_PORT),
    (r"ls_", SWITCH_PORT),
)
_PORT = r'\b{} == "((?:[^"\\]|\\.)*)"'
_ACL_MATCH = regex(r"(?:reg\d+\[[\d.]+\] == \d+ && )+\((.*)\)(?: && reg\d+\[[\d.]+\] == \d+)*", re.S)
_PROTOCOL = regex(r"\b(tcp|udp|sctp)6?\b")
_BACKENDS = regex(r"backends=([^;)]+)")
_FIRST_INGRESS_TABLE, _MOST_STAGES = 8, 33  # the first is the same in every release, and the schema allows the second
_ROUTE_PREFIX = regex(r"ip[46]\.(?:dst|src) == ([0-9a-f:.]+/[0-9]+)")


@record
class _Link:
    """What the southbound database says of one rule."""

    datapath: OvnObject | None = None
    objects: tuple[OvnObject, ...] = ()
    match: str = ""
    backends: str = ""


class Databases:
    """One look at OVN. A database that fails is noted in `gaps`, and what was learned until then stands."""

    def __init__(self, switch: Switch, access: Access) -> None:
        self._switch, self._access = switch, access
        self.gaps: dict[str, str] = {}
        self.version: str | None = None

    def southbound(self, read: Callable[[Database], T]) -> T | None:
        def with_version(database: Database) -> T:
            for row in database.rows("SB_Global", ["options"]):
                self.version = pairs(row, "options").get("northd_internal_version", "").partition("-")[0] or None
            return read(database)

        return self._read("southbound", ovn.open_southbound, with_version)

    def northbound(self, read: Callable[[Database], T]) -> T | None:
        return self._read("northbound", ovn.open_northbound, read)

    def _read(self, name: str, opener: Callable[[Switch, Access], Database], read: Callable[[Database], T]) -> T | None:
        if name in self.gaps:
            return None
        try:
            with closing(opener(self._switch, self._access)) as database:
                return read(database)
        except OvsError as error:
            self.gaps[name] = str(error)
        except (LookupError, TypeError, ValueError) as error:
            self.gaps[name] = f"its answer does not follow OVN's schema ({error!r})"
        return None

    def objects(self, suspects: Sequence[Suspect], points: Collection[int] = ()) -> list[tuple[OvnObject, ...]]:
        """For each suspect. `points` are the observation points that sampled flows carry."""
        if not suspects:
            return []
        links = self.southbound(lambda database: _links(database, suspects)) or [_Link()] * len(suspects)
        links = [_with_logged_name(link, *suspect) for link, suspect in zip(links, suspects)]
        full = self.northbound(lambda database: _completed(database, suspects, links, points))
        return full or [link.objects for link in links]


def _owners(row: Row) -> dict[str, str]:
    return {key: value for key, value in pairs(row, "external_ids").items() if key in OWNER_KEYS}


def described(table: str, row: Row, parent: OvnObject | None = None) -> OvnObject:
    columns = {"NAT": ("type", "external_ip", "logical_ip"), ROUTE: ("ip_prefix", "nexthop")}
    words = (text_of(row, column) for column in columns.get(table, ("direction", "priority", "match")))
    return OvnObject(table, uuid_of(row), text_of(row, "name"), " ".join(filter(None, words)), _owners(row), parent)


def datapath(row: Row) -> OvnObject:
    ids = pairs(row, "external_ids")
    is_router = "logical-router" in ids or text_of(row, "type") == "logical-router"
    uuid = ids.get("logical-router") or ids.get("logical-switch") or next(iter(references(row, "nb_uuid")), "")
    owner = {f"neutron:{'router' if is_router else 'network'}_name": ids["name2"]} if "name2" in ids else {}
    return OvnObject(ROUTER if is_router else SWITCH, uuid, ids.get("name", ""), external_ids=owner)


DATAPATH_COLUMNS = ("_uuid", "external_ids", "type", "nb_uuid")


def _cookie(rule: Rule) -> str:
    return f"{rule.cookie:08x}"


def _links(south: Database, suspects: Sequence[Suspect]) -> list[_Link]:
    keys = list({key for _, rule in suspects if (key := ovn_rules.datapath_key(rule))})
    bindings = south.select(Query("Datapath_Binding", DATAPATH_COLUMNS, [("tunnel_key", "==", key)]) for key in keys)
    datapaths = {key: rows[0] for key, rows in zip(keys, bindings) if rows}
    flows = _logical_flows(south, [rule for _, rule in suspects if rule.cookie])
    links = []
    for setting, rule in suspects:
        binding = datapaths.get(ovn_rules.datapath_key(rule) or 0)
        own = [] if binding is None else [uuid_of(binding)]
        # Cookies can collide. A flow that names one datapath must name the rule's.
        fitting = (
            row for row in flows[_cookie(rule), rule.priority] if references(row, "logical_datapath") in ([], own)
        )
        links.append(_link(setting, datapath(binding) if binding else None, next(fitting, None)))
    return _with_bindings(south, suspects, links, datapaths)


def _logical_flows(south: Database, rules: Iterable[Rule]) -> defaultdict[tuple[str, int], list[Row]]:
    """A rule has its logical flow's priority, so only the UUIDs of the flows of that priority are listed."""
    by_priority = defaultdict(list)
    for rule in rules:
        by_priority[rule.priority].append(rule)
    found = defaultdict(list)
    for priority, alike in by_priority.items():
        where = "priority", "==", priority
        guesses = _flow_guesses(south, alike, where)
        for row in south.by_prefix("Logical_Flow", _FLOW_COLUMNS, map(_cookie, alike), where, guesses=guesses):
            found[uuid_of(row)[:8], priority].append(row)
    return found


def _flow_guesses(south: Database, rules: Sequence[Rule], where: Condition) -> Guesses:
    """All of a cloud's ACLs may have one priority. Few log, though, and a server sends equal rows only once."""
    logs = {ovn_rules.logged_name(rule) for rule in rules if ovn_rules.logs(rule)}
    starts = [f'log(name="{name}"' if name else "log(severity" for name in logs]
    actions = (row["actions"] for row in south.rows("Logical_Flow", ["actions"], where)) if logs else ()
    stages = {rule.table - _FIRST_INGRESS_TABLE for rule in rules if not ovn_rules.logs(rule)}
    matches = dict.fromkeys(match for rule in rules for match in _vip_matches(rule))
    guesses: list[list[Condition]] = [[("actions", "==", each)] for each in actions if any(s in each for s in starts)]
    guesses += ([("match", "==", each)] for each in matches)
    guesses += ([("pipeline", "==", "ingress"), ("table_id", "==", at)] for at in stages if 0 <= at < _MOST_STAGES)
    return guesses


def _vip_matches(rule: Rule) -> list[str]:
    """How OVN 25.03 words a load balancer's flow, on a switch and on a gateway router."""
    address, port = ovn_rules.destination(rule).partition("=")[2], rule.value("tp_dst")
    protocol = _PROTOCOL.search(rule.match)
    if not (rule.groups and address and port and protocol):
        return []
    ip, name = "ip6" if ":" in address else "ip4", protocol[1]
    return [
        f"ct.new && {ip}.dst == {address} && {name}.dst == {port}",
        f"ct.new && !ct.rel && {ip} && {ip}.dst == {address} && {name} && {name}.dst == {port}",
    ]


def _vip_guess(rule: Rule, backends: str) -> list[Condition]:
    address, port = ovn_rules.destination(rule).partition("=")[2], rule.value("tp_dst")
    vip = address if port is None else f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    return [("vips", "includes", ["map", [[vip, backends]]])]


def _row_guess(each: OvnObject) -> Condition:
    return ("match", "==", each.detail) if each.table in ("ACL", "QoS", POLICY) else ("name", "==", each.name)


def _port_named(match: str, *sides: str) -> str:
    return next((found[1] for side in sides if (found := re.search(_PORT.format(side), match))), "")


def _link(setting: str, parent: OvnObject | None, flow: Row | None) -> _Link:
    alone = _Link(parent, (parent,) if parent else ())
    if flow is None or setting in (*ovn_rules.OF_A_ROUTER, "ovn-unknown-mac"):
        return alone
    ids, match = pairs(flow, "external_ids"), flow["match"]
    hint = ids.get("stage-hint", "")
    stage = f"{ids.get('stage-name', '')} {flow['actions']}"
    table = next((table for pattern, table in _HINTED if re.match(pattern, stage)), None)
    if setting.startswith("ovn-gateway-mtu"):
        # The hint of the flow that answers a large packet is the port where it came in, which may have no MTU.
        found = OvnObject(ROUTER_PORT, name=_port_named(match, "outport", "inport"))
    elif setting == "ovn-port-qos":
        found = OvnObject(SWITCH_PORT, hint, _port_named(match, "inport", "outport"))
    elif table == ROUTE and (prefix := _ROUTE_PREFIX.search(match)):
        found = OvnObject(ROUTE, hint, detail=prefix[1])
    elif table and hint:
        own = _ACL_MATCH.fullmatch(match) if table == "ACL" else None
        found = OvnObject(table, hint, detail=own[1] if own else match)
    else:
        return replace(alone, match=match)
    backends = _BACKENDS.search(flow["actions"])
    return _Link(parent, (replace(found, parent=parent),), match, backends[1] if backends else "")


def _with_bindings(
    south: Database, suspects: Sequence[Suspect], links: list[_Link], datapaths: dict[int, Row]
) -> list[_Link]:
    """Ports and load balancers have southbound copies, with their names and owners."""
    objects = [each for link in links for each in link.objects]
    names = list({each.name for each in objects if each.table in (SWITCH_PORT, ROUTER_PORT)})
    copies = south.select(Query("Port_Binding", ["external_ids"], [("logical_port", "==", name)]) for name in names)
    ports = {name: _owners(rows[0]) for name, rows in zip(names, copies) if rows}
    hints = (each.uuid for each in objects if each.table == "Load_Balancer")
    vips = [_vip_guess(rule, link.backends) for (_, rule), link in zip(suspects, links) if link.backends]
    balancers = {uuid_of(row)[:8]: row for row in south.by_prefix("Load_Balancer", _COLUMNS, hints, guesses=vips)}

    def completed(each: OvnObject) -> OvnObject:
        if each.table == "Load_Balancer" and each.uuid in balancers:
            return replace(described(each.table, balancers[each.uuid], each.parent), uuid=each.uuid)
        return replace(each, external_ids=ports.get(each.name, {})) if each.table.endswith("_Port") else each

    done = []
    for (setting, rule), link in zip(suspects, links):
        binding = datapaths.get(ovn_rules.datapath_key(rule) or 0)
        found = tuple(map(completed, link.objects))
        if setting == "ovn-unknown-mac" and binding:
            found = tuple(unlearning_localnets(south, binding))
        done.append(replace(link, objects=found))
    return done


def unlearning_localnets(south: Database, binding: Row) -> Iterable[OvnObject]:
    """The localnet ports of a switch that floods to several ports what it could send to one of these."""
    where = [("datapath", "==", binding["_uuid"]), ("mac", "includes", "unknown")]
    rows = south.rows("Port_Binding", ["logical_port", "type", "options", "external_ids"], *where)
    for row in rows if len(rows) > 1 else ():
        if row["type"] == "localnet" and pairs(row, "options").get("localnet_learn_fdb") != "true":
            yield OvnObject(SWITCH_PORT, "", row["logical_port"], "", _owners(row), datapath(binding))


def _with_logged_name(link: _Link, setting: str, rule: Rule) -> _Link:
    if setting != "ovn-acl-log" or not (name := ovn_rules.logged_name(rule)):
        return link
    acl = next((each for each in link.objects if each.table == "ACL"), OvnObject("ACL", parent=link.datapath))
    return replace(link, objects=(replace(acl, name=name),))


def _completed(
    north: Database, suspects: Sequence[Suspect], links: Sequence[_Link], points: Collection[int]
) -> list[tuple[OvnObject, ...]]:
    objects = [each for link in links for each in link.objects]
    parents: dict[str, OvnObject] = {}
    for table in (SWITCH, ROUTER):
        uuids = {link.datapath.uuid for link in links if link.datapath and link.datapath.table == table} - {""}
        parents |= {uuid_of(row): described(table, row) for row in north.by_uuid(table, _COLUMNS, uuids)}
    hinted = defaultdict(list)
    for table in {each.table for each in objects}:
        sought = [each for each in objects if each.table == table and len(each.uuid) == 8]
        guesses = [[guess] for guess in dict.fromkeys(map(_row_guess, sought))]
        for row in north.by_prefix(table, _COLUMNS, (each.uuid for each in sought), guesses=guesses):
            hinted[table, uuid_of(row)[:8]].append(row)
    named = list({(each.table, each.name) for each in objects if each.table.endswith("_Port") and not each.uuid})
    queries = (Query(table, _COLUMNS, [("name", "==", name)]) for table, name in named)
    hinted.update(zip(named, north.select(queries)))
    sampled = _sampled_acls(north, points) if any(setting == "ovn-acl-sample" for setting, _ in suspects) else []

    def rows_of(setting: str, link: _Link, each: OvnObject) -> list[tuple[str, Row]]:
        if setting == "ovn-acl-sample" and each.table != "ACL":
            return [("ACL", row) for row in sampled]
        if each.table == ROUTE and link.datapath:
            return [(ROUTE, row) for row in _routes(north, link.datapath, each.detail)]
        rows = hinted.get((each.table, each.uuid or each.name), [])
        rows.sort(key=lambda row: text_of(row, "match") not in link.match)  # hints can collide too
        return [(each.table, row) for row in rows[:1]]

    found = []
    for (setting, _), link in zip(suspects, links):
        parent = link.datapath and parents.get(link.datapath.uuid, link.datapath)
        full: list[OvnObject] = []
        for each in link.objects or [OvnObject("")]:
            rows = rows_of(setting, link, each)[:MOST_OBJECTS]
            full += [described(table, row, parent) for table, row in rows] or [parents.get(each.uuid, each)]
        found.append(tuple(each for each in full if each.table))
    groups = _port_groups(north, {each.uuid for part in found for each in part if each.table == "ACL"})
    return [tuple(replace(each, parent=groups.get(each.uuid, each.parent)) for each in part) for part in found]


def _sampled_acls(north: Database, points: Collection[int]) -> list[Row]:
    """One logical flow samples for every ACL, so it has no hint."""
    nothing = ["set", []]
    columns = (*_COLUMNS, "sample_new", "sample_est")
    both = north.select(Query("ACL", columns, [(column, "!=", nothing)]) for column in ("sample_est", "sample_new"))
    acls = list({uuid_of(row): row for rows in both for row in rows}.values())
    seen = north.select(Query("Sample", ["_uuid"], [("metadata", "==", point)]) for point in points if point)
    samples = {uuid_of(row) for rows in seen for row in rows}
    return [row for row in acls if samples & {*references(row, "sample_new"), *references(row, "sample_est")}] or acls


def _routes(north: Database, router: OvnObject, prefix: str) -> list[Row]:
    """The flow that chooses among ECMP routes has no hint either."""
    routers = north.by_uuid(ROUTER, ["static_routes"], filter(None, [router.uuid]))
    own = {uuid for row in routers for _, uuid in members(row["static_routes"])}
    spellings = {prefix, prefix.removesuffix("/32").removesuffix("/128")}
    alike = north.select(Query(ROUTE, _COLUMNS, [("ip_prefix", "==", each)]) for each in spellings)
    return [row for rows in alike for row in rows if uuid_of(row) in own]


def _port_groups(north: Database, acls: Iterable[str]) -> dict[str, OvnObject]:
    uuids = [uuid for uuid in acls if len(uuid) > 8]
    holders = north.select(Query("Port_Group", _COLUMNS, [("acls", "includes", ["uuid", uuid])]) for uuid in uuids)
    return {uuid: described("Port_Group", rows[0]) for uuid, rows in zip(uuids, holders) if rows}


def labelled_acls(north: Database) -> list[OvnObject]:
    return [described("ACL", row) for row in north.rows("ACL", _COLUMNS, ("label", "!=", 0))]
