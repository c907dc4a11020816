"""A copy of the host's bridges in a sandbox, where rules can be changed and packets traced. The host is only read."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ovs_flows import appctl, database, openflow, replica_database
from ovs_flows.database import DATABASE, members
from ovs_flows.errors import OvsError, OvsUnavailable
from ovs_flows.replica_database import COLUMNS, PROTOCOLS, Tables
from ovs_flows.rules import Rule, parse_rule
from ovs_flows.sandbox import TIMEOUT, Refused, Sandbox, sandbox

_OLDEST, _NEWEST = PROTOCOLS[0], PROTOCOLS[-1]
_INTERNAL_TABLE, _HIGHEST_PRIORITY = 254, 0xFFFF
_LACP_SECONDS = 60
_FEATURE = re.compile(r"^(\w+) \((.+)\) : \[run time\]:(\w+),", re.M)
_PORT = re.compile(r"^\s+port (\d+): (\S+)", re.M)
_INTERFACE = re.compile(r"^\s+(\S+) [0-9]+/([0-9]+):", re.M)
_OPTION = re.compile(r"^\s*(0x[0-9a-f]+|0)\s+(0x[0-9a-f]+|0)\s+([0-9]+)\s+tun_metadata([0-9]+)", re.M)
_PORT_FLAGS = re.compile(r"^ (\w+)\(.*\n\s+config:\s+(.*NO_.*)", re.M)
_LEARNT = re.compile(r"^\s*(\w+)\s+([0-9]+)\s+([0-9a-f:]{17})", re.M)
# OpenFlow 1.0 allows these actions whatever a rule matches. Later versions refuse them, or give them another meaning.
_LENIENT = re.compile(r"\b(?:mod_(?:vlan|nw|tp)_|strip_vlan|dec_ttl|dec_mpls_ttl|enqueue|fin_timeout|pop_mpls)")
_AFTER_1_0 = re.compile(r"\b(?:push_vlan|meter:|goto_table|write_actions|write_metadata|clear_actions|encap|decap)")
_UNSUITED = "none of the usable flow formats"
_BY_COOKIE = re.compile(r"cookie=\w+/")


class GeneveOption(NamedTuple):
    option_class: int
    type: int
    length: int


class Replica:
    """`options` has the Geneve option of each tun_metadata field, and `ports` the name of each datapath port."""

    def __init__(self, box: Sandbox, tables: Tables, bridge: str) -> None:
        self._box, self.bridge = box, bridge
        self._rows = {row["name"]: row for row in replica_database.kernel_bridges(tables)}
        self._rules: list[Rule] = []
        self.options: dict[int, GeneveOption] = {}
        self._configure(tables)
        self.ports: dict[str, str] = dict(_PORT.findall(box.call("dpctl/show")))
        self._numbers: dict[str, str] = dict(_INTERFACE.findall(box.call("dpif/show")))
        # The chosen bridge comes last, so that its options count.
        for name in sorted(self._rows, key=lambda name: name == bridge):
            self._copy_openflow(name)
        self._await_lacp(tables)
        for name in self._rows:
            self._copy_addresses(name, tables)
        # Nothing ages from here on, and a recirculation id outlives the trace that made it.
        box.call("time/stop")

    def device_of(self, interface: str) -> str:
        """All tunnels of a kind share one port of the datapath."""
        return self.ports.get(self._numbers.get(interface, ""), interface)

    def trace(self, *arguments: str) -> str:
        return self._box.call("ofproto/trace", *arguments)

    def change(self, text: str, protocol: str | None = None) -> tuple[list[Rule], list[Rule]]:
        """Do what `ovs-ofctl add-flows` would, and give the rules that came and those that went. Raises Refused."""
        if _BY_COOKIE.search(text) and not any(rule.cookie for rule in self._rules):
            self._copy_cookies()
        before = self._dump()
        allowed = self._protocols(self.bridge)
        try:
            self._box.ofctl(protocol or allowed[0], "add-flows", self.bridge, "-", stdin=text)
        except Refused as error:
            if protocol or _UNSUITED not in str(error):
                raise
            self._box.ofctl(allowed[-1], "add-flows", self.bridge, "-", stdin=text)
        after = self._dump()
        return [rule for rule in after if rule not in before], [rule for rule in before if rule not in after]

    def _dump(self) -> dict[Rule, None]:
        return dict.fromkeys(_rules([self._box.call("bridge/dump-flows", self.bridge)], self.bridge))

    def _protocols(self, bridge: str) -> Sequence[str]:
        return sorted(members(self._rows[bridge]["protocols"])) or PROTOCOLS

    def _configure(self, tables: Tables) -> None:
        self._box.transact(replica_database.insertions(tables))
        done = {"op": "wait", "table": DATABASE, "where": [], "columns": ["cur_cfg"], "until": "=="}
        self._box.transact([done | {"rows": [{"cur_cfg": 1}], "timeout": TIMEOUT * 1000}])
        self._copy_features()
        for row in replica_database.working_interfaces(tables):
            if row["link_state"] == "down" and row["type"] in ("", "system"):
                self._box.call("netdev-dummy/set-admin-state", row["name"], "down")

    def _copy_features(self) -> None:
        """Translation depends on what the datapath can do. Above all, the kernel's leaves tunnels to the kernel."""
        lines = appctl.call("dpif/show-dp-features", self.bridge).splitlines()
        live = {title: value for title, _, value in (line.partition(": ") for line in lines)}
        for name, title, ours in _FEATURE.findall(self._box.call("dpif/set-dp-features", self.bridge)):
            theirs = {"No": "false", "Yes": "true"}.get(live.get(title, ""), live.get(title, ours))
            if name == "tnl_push_pop" or theirs != ours:
                self._box.call("dpif/set-dp-features", self.bridge, name, "false" if name == "tnl_push_pop" else theirs)

    def _copy_openflow(self, bridge: str) -> None:
        def read(command: str, *arguments: str) -> str:
            return "".join(openflow.stream(command, bridge, *arguments, timeout=TIMEOUT))

        box, protocols = self._box, self._protocols(bridge)
        for *option, field in _OPTION.findall(read("dump-tlv-map")):
            self.options[int(field)] = each = GeneveOption(*(int(part, 0) for part in option))
            mapping = f"{{class={each.option_class},type={each.type},len={each.length}}}->tun_metadata{field}"
            box.ofctl(_NEWEST, "add-tlv-map", bridge, mapping)
        if _OLDEST in protocols:  # no later version has NO_FLOOD
            for port, flags in _PORT_FLAGS.findall(read("dump-ports-desc", "-O", _OLDEST)):
                for flag in re.findall(r"NO_(?:FLOOD|FWD|RECV\b)", flags):
                    word = {"NO_FWD": "no-forward", "NO_RECV": "no-receive"}.get(flag, "no-flood")
                    box.ofctl(_OLDEST, "mod-port", bridge, bridge if port == "LOCAL" else port, word)
        # Read in this order, a rule can't name a group or a meter that came after those were read.
        rules = list(_rules(appctl.stream("bridge/dump-flows", bridge, timeout=TIMEOUT), bridge))
        if protocols[-1] >= "OpenFlow13":
            for meter in re.findall(r"^meter=.*(?:\ntype=.*)*", read("dump-meters"), re.M):
                box.ofctl(_NEWEST, "add-meter", bridge, meter.replace("\n", " "))
        if groups := re.findall(r"group_id=.*", read("dump-groups")):
            box.ofctl(_NEWEST, "add-groups", bridge, "-", stdin="\n".join(groups))
        self._add(bridge, rules)
        if bridge == self.bridge:
            self._rules = rules

    def _add(self, bridge: str, rules: Iterable[Rule]) -> None:
        lines: dict[str, list[str]] = {_OLDEST: [], _NEWEST: []}
        for rule in rules:
            lenient = _LENIENT.search(rule.actions) and not _AFTER_1_0.search(rule.actions)
            lines[_OLDEST if lenient else _NEWEST].append(str(replace(rule, actions=rule.actions or "drop")))
        for protocol, options in ((_OLDEST, ()), (_NEWEST, ("--bundle",))):
            if lines[protocol]:
                text = "\n".join(lines[protocol])
                self._box.ofctl(protocol, "add-flows", bridge, "-", "--no-names", *options, stdin=text)

    def _copy_cookies(self) -> None:
        """Before OVS 3.4, only ovs-ofctl shows them. It shows the actions of OpenFlow 1.0 in other words."""
        shown = _rules(openflow.stream("dump-flows", self.bridge, timeout=TIMEOUT), self.bridge)
        cookies = {place_of(rule): rule.cookie for rule in shown}
        marked = (replace(rule, cookie=cookies.get(place_of(rule), 0)) for rule in self._rules)
        self._add(self.bridge, (rule for rule in marked if rule.cookie))

    def _copy_addresses(self, bridge: str, tables: Tables) -> None:
        """What NORMAL has learnt. Without it, the copy would flood every packet."""
        names = {str(row["ofport"]): row["name"] for row in replica_database.working_interfaces(tables, bridge)}
        for number, vlan, address in _LEARNT.findall(appctl.call("fdb/show", bridge)):
            if port := bridge if number == "LOCAL" else names.get(number):
                self._box.call("fdb/add", bridge, port, vlan, address)

    def _await_lacp(self, tables: Tables) -> None:
        up = {row["_uuid"][1] for row in replica_database.working_interfaces(tables) if row["link_state"] == "up"}
        deadline = time.monotonic() + _LACP_SECONDS
        for port in filter(replica_database.needs_lacp, tables["Port"]):
            live = [uuid for _, uuid in members(port["interfaces"]) if uuid in up]
            while len(live) > 1 and not _has_negotiated(self._box.call("bond/show", port["name"])):
                if time.monotonic() > deadline:
                    raise OvsUnavailable(f"the copy of bond {port['name']} did not come up in {_LACP_SECONDS} s.")
                time.sleep(0.05)


def place_of(rule: Rule) -> tuple[str, int, int, str]:
    """No two rules have the same."""
    return rule.bridge, rule.table, rule.priority, rule.match


def _has_negotiated(bond: str) -> bool:
    return "lacp_status: negotiated" in bond and ": enabled" in bond


def _rules(runs: Iterable[str], bridge: str) -> Iterator[Rule]:
    """The rules of in-band control and of a lost controller have priorities that no client can give."""
    for line in (line for run in runs for line in run.splitlines()):
        if (rule := parse_rule(line, bridge)) and rule.table != _INTERNAL_TABLE:
            yield rule if rule.priority <= _HIGHEST_PRIORITY else replace(rule, priority=_HIGHEST_PRIORITY)


@contextmanager
def replica(bridge: str) -> Iterator[Replica]:
    """All of the kernel's bridges are copied, since patch ports and shared tunnel devices lead from one to another."""
    tables = dict(zip(COLUMNS, database.read_tables(COLUMNS)))
    with sandbox() as box:
        try:
            copy = Replica(box, tables, bridge)
        except Refused as error:
            reason = " ".join(str(error).split())[:300]
            raise OvsError(f"could not copy the switch: {reason}\nIf it was being changed, try again.") from error
        yield copy
