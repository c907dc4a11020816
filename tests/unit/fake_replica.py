"""Stands in for the private Open vSwitch: a classifier that matches on the fields of every rule that it examines.

A rule's actions are written in the datapath's syntax, and `recirc(N)` leads through conntrack to table N.
"""

import re
from dataclasses import replace

from offload_checks.analysis.acceptance import STRICT
from offload_checks.dumps.datapath import parse_flow
from offload_checks.model.packet_fields import (
    covers,
    exact,
    from_datapath,
    from_openflow,
    in_port_of,
    overlaid,
    value_of,
)
from offload_checks.predict.prediction import Question, ask
from offload_checks.predict.ways import completed
from ovs_flows.rules import parse_rule
from ovs_flows.sandbox import Refused
from tests.unit import doctor_hosts as hosts
from tests.unit.test_causes import HEALTHY

BRIDGE = "br-acme"
NUMBERS = {"pf0vf0": 1, "pf0vf1": 2, "vxlan0": 3, "to-ex": 4}
_PORTS = (
    *(hosts.port(name) for name in ("pf0vf0", "pf0vf1")),
    hosts.port("vxlan0", "vxlan", remote_ip=hosts.PEER, key="5001"),
    hosts.port("to-ex", "patch"),
)
SWITCH = replace(
    HEALTHY.host.switch,
    bridges=(
        hosts.Bridge(
            BRIDGE,
            tuple(replace(each, interfaces=(replace(*each.interfaces, ofport=NUMBERS[each.name]),)) for each in _PORTS),
        ),
    ),
)


def _text(headers, masks=None):
    def term(name, mask):
        value = value_of(headers, name) & mask
        if name == "nw_frag":
            return f"nw_frag={('no', 'first', '', 'later')[value]}"
        return f"{name}={value}" if name == "nw_tos" else f"{name}={value:#x}/{mask:#x}"

    return ",".join(term(name, bits.mask) for name, bits in (masks or headers).items())


class FakeReplica:
    bridge = BRIDGE

    def __init__(self, rules):
        self.options, self.ports, self.traces = {}, {}, 0
        self._rules = [rule for line in rules.splitlines() if (rule := parse_rule(line, BRIDGE))]

    def device_of(self, interface):
        return {"vxlan0": "vxlan_sys_4789"}.get(interface, interface)

    def change(self, text, _protocol):
        """A line that begins with a minus removes its rule."""
        rules = [(line.startswith("-"), parse_rule(line.lstrip("-"), BRIDGE)) for line in text.splitlines() if line]
        added, removed = ([rule for minus, rule in rules if minus == wanted] for wanted in (False, True))
        self._rules = [rule for rule in self._rules if rule not in removed] + added
        return added, removed

    def trace(self, *arguments):
        self.traces += 1
        if len(arguments) > 1:
            return self._stage(from_openflow(arguments[1]), NUMBERS.get(in_port_of(arguments[1]), "ANY"))
        device = re.search(r"in_port\((.*?)\)", arguments[0])[1]
        if not (port := next((NUMBERS[name] for name in NUMBERS if self.device_of(name) == device), None)):
            raise Refused("no OpenFlow port for datapath port")
        return self._stage(from_datapath(arguments[0], {}), port)

    def _stage(self, packet, port):
        table = value_of(packet, "recirc_id")
        masks = {name: exact(name, 0) for name in ("recirc_id", "dl_type", "nw_frag")}
        masks |= {name: packet[name] for name in ("tun_id", "tun_src", "tun_dst") if value_of(packet, name)}
        hit, actions = "No match.", "drop"
        for rule in sorted((rule for rule in self._rules if rule.table == table), key=lambda rule: -rule.priority):
            if in_port_of(rule.match) in (None, str(port)):
                masks = overlaid(masks, match := from_openflow(rule.match))
                if covers(match, completed({name: exact(name, 0) for name in match} | packet)):
                    hit, actions = f"{rule.match}, priority {rule.priority}".removeprefix(", "), rule.actions
                    break
        text = f'Flow: in_port={port},{_text(packet)}\n\nbridge("{BRIDGE}")\n{table:2}. {hit}\n\n'
        text += f"Megaflow: in_port={port},{_text(packet, masks)}\nDatapath actions: {actions}\n"
        for zone, chain in re.findall(r"zone=(\d+)\S*?\),recirc\((\d+)\)", actions):
            after = {"recirc_id": int(chain), "ct_zone": int(zone), "ct_state": 0x21}
            text += self._stage(packet | {name: exact(name, value) for name, value in after.items()}, port)
        return text


def live(in_port, actions, match="ipv4(frag=no)", packets=100, chain=0, marker="offloaded:yes, dp:tc"):
    head = f"recirc_id({chain}),in_port({in_port}),eth_type(0x0800),{match}"
    return parse_flow(f"{head}, packets:{packets}, bytes:0, used:0.1s, {marker}, actions:{actions}")


def predicted(today, flows=(), sample=HEALTHY, policy=STRICT, **question):
    sample = replace(hosts.host(sample, switch=SWITCH), flows=list(flows))
    return ask(FakeReplica(today), sample, SWITCH, Question(BRIDGE, **{"most_flows": 99} | question), policy)
