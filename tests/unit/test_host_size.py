"""A small host's flows get their text from OVS, and a large host's from tc. The verdicts must not depend on that."""

from __future__ import annotations

import random
import socket
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from offload_checks.analysis.assessment import assess
from offload_checks.analysis.summary import by_place, groups
from offload_checks.causes.diagnosis import diagnose
from offload_checks.collect import scan
from offload_checks.doctor import examine
from offload_checks.model.flows import Flow, NotRead, ufid_from_cookie
from offload_checks.model.sample import Counters, PortCounters
from offload_checks.tc import describe
from offload_checks.tc.layout import TCMSG
from switchdev import netlink
from switchdev.model import Route
from switchdev.netlink import attribute as attr
from tests.unit import doctor_hosts as make
from tests.unit.doctor_hosts import PEER
from tests.unit.tc_messages import DONE, IN_HW, NOT_IN_HW, action, datagram, flower, other, parameters, u32

VXLAN, LOST_PEER, SILENT_PEER = "vxlan_sys_4789", "203.0.113.5", "198.51.100.9"
HEALTHY = make.ports(make.healthy(), make.port("any-peer", "vxlan", remote_ip="flow"))
# With one VXLAN peer and no GRE, a scan has no standing reason to read healthy filters.
PLAIN = make.host(make.healthy(), datapath_ports=HEALTHY.host.datapath_ports[:-1])
INDEXES = {link.name: link.index for link in HEALTHY.host.inventory.links}
ROUTES = HEALTHY.host.routes | {LOST_PEER: Route(LOST_PEER, None), SILENT_PEER: Route(SILENT_PEER, "p0")}
IPV4 = "eth(src=00:00:00:00:00:00/00:00:00:00:00:00),eth_type(0x0800),ipv4(proto={},ttl=0/0,frag={})"
# What OVS prints for a match, wildcards included, and the filter's keys.
MATCHES = {
    "any": (IPV4.format("0/0", "no"), {48: (1).to_bytes(4, "big")}),
    "fragment": (IPV4.format("0/0", "later"), {47: (1).to_bytes(4, "big"), 48: (3).to_bytes(4, "big")}),
    "sctp": (IPV4.format(132, "no") + ",sctp(src=0/0,dst=0/0)", {9: b"\x84", 48: (1).to_bytes(4, "big")}),
    "ping": (IPV4.format(1, "no") + ",icmp(type=8,code=0/0)", {9: b"\1", 51: b"\x08", 48: (1).to_bytes(4, "big")}),
}


@dataclass(frozen=True)
class Kind:
    port: str
    output: str  # a port, or "ct" for conntrack and then the next stage
    in_hw: bool = True
    software: int = 0  # of each 1,000 packets, when it is in_hw
    match: str = "any"
    peer: str | None = None
    checksum: bool = False  # in the filter, though OVS neither asked for it nor prints it
    chain: int = 0

    def message(self, number, packets, terse):
        hardware = packets - packets * self.software // 1000 if self.in_hw else 0
        counters = {"packets": packets, "hardware": hardware, "size": 64 * packets, "cookie": u32(number) * 4}
        keys, first = {8: b"\x08\x00", **MATCHES[self.match][1]}, []
        if self.port.endswith(("sys", "4789")):
            keys[26] = (7).to_bytes(4, "big")
        if self.peer:
            header = {2: parameters(3, 1), 7: (7).to_bytes(4, "big"), 4: socket.inet_aton(self.peer)}
            first = [other("tunnel_key", *header.items(), (10, bytes([not self.checksum])))]
        if self.output == "ct":
            first, last = [other("ct")], action("gact", options=attr(2, parameters(2 << 28 | 1)), **counters)
        else:
            direction = 3 if self.output == "br-acme" else 1
            last = action(options=attr(2, parameters(4, direction, INDEXES[self.output])), **counters)
        if terse:
            keys, first, last = {}, [], action(**counters)
        flags = IN_HW if self.in_hw else NOT_IN_HW
        return flower(*first, last, handle=number, chain=self.chain, flags=flags, keys=keys)

    def in_ovs(self, number):
        tunnel = "tunnel(tun_id=0x7,ttl=0/0,flags(+key))," * self.port.endswith(("sys", "4789"))
        match = f"{tunnel}recirc_id({self.chain}),in_port({self.port}),{MATCHES[self.match][0]}"
        encap = f"set(tunnel(tun_id=0x7,dst={self.peer},flags(key)))," if self.peer else ""
        actions = encap + ("ct,recirc(0x1)" if self.output == "ct" else self.output)
        return Flow(ufid_from_cookie(u32(number) * 4), self.port, layer="tc", match=match, actions=actions)


class Host:
    """The kernel and ovs-vswitchd of a host whose filters count 1,000 packets from one sample to the next."""

    skipped_lines = 0

    def __init__(self, monkeypatch, filters, state=HEALTHY.host):
        self.filters, self.state, self.packets, self.asked_ovs = dict(enumerate(filters, 1)), state, 0, False
        counters = {VXLAN: PortCounters("tunnel", tx_dropped=10**9)}
        readers = {
            "Vswitchd": self,
            "read_switch": state.switch,
            "read_qdiscs": (state.qdiscs, INDEXES),
            "read_counters": Counters(0, counters),
            "read_cpus": (),
            "read_kernel": state.kernel,
            "read_leaked_tables": (),
            "read_udp_tunnel_ports": state.udp_tunnel_ports,
            "read_conntrack": None,
        }
        for name, value in readers.items():
            monkeypatch.setattr(scan, name, lambda *_, value=value, **__: value)
        monkeypatch.setattr(scan, "routes_to", lambda peers: {peer: ROUTES[peer] for peer in peers})
        monkeypatch.setattr(scan.appctl, "vswitchd_pid", lambda: 1)
        monkeypatch.setattr(netlink, "datagrams", self.ask)
        monkeypatch.setattr(describe, "_port_name", {index: name for name, index in INDEXES.items()}.get)

    def ask(self, protocol, _kind, payload, dump=True, capacity=None):
        if protocol == netlink.GENERIC:
            raise FileNotFoundError("this kernel has no Open vSwitch datapath")
        _, index, handle, *_ = TCMSG.unpack_from(payload)
        terse = dump and len(payload) > TCMSG.size
        there = [number for number, kind in self.filters.items() if INDEXES[kind.port] == index] if dump else [handle]
        messages = [self.filters[number].message(number, self.packets, terse) for number in there]
        return [*(datagram(messages[at : at + 50]) for at in range(0, len(messages), 50)), DONE]

    def ports(self):
        return self.state.datapath_ports

    def version(self):
        return ""

    def upcalls(self):
        return self.state.upcalls

    def dump(self, types, _expected):
        self.asked_ovs |= types == "tc"
        return (kind.in_ovs(number) for number, kind in self.filters.items() if types == "tc")

    def samples(self, **options):
        taken = [None]
        for self.packets in (1000, 2000):
            sample = scan.take_sample(taken[-1], dated=False, read_inventory=lambda: self.state.inventory, **options)
            clock = self.packets / 1000
            taken.append(replace(sample, clock=clock, counters=replace(sample.counters, clock=clock)))
        return taken[1:]

    def check(self):
        report = assess(*self.samples())
        causes = Counter()
        for group in groups(report.verdicts):
            causes[group.id, group.confidence, group.expected, group.fix] += group.flows
        return causes, by_place(report.verdicts), [each.id for each in report.notices], report.failures

    def doctor(self):
        return examine(*self.samples(tunnels=True))


def random_kind(chance):
    port = chance.choice(["pf0vf0", "pf0vf0", "pf0vf1", VXLAN, "gre_sys"])
    outputs = ["pf0vf0", "pf0vf1", "pf0vf1", "tap-payroll", "br-acme", "ct"]
    output = chance.choice(outputs + [VXLAN, VXLAN, "gre_sys"] * port.startswith("pf"))
    return Kind(
        port,
        output,
        in_hw=chance.random() < (0.7 if port.startswith("pf") else 0.3),
        software=chance.choice([0, 0, 3, 400]),
        match=chance.choice(["any"] * 4 + [*MATCHES]),
        peer={VXLAN: chance.choice([*ROUTES]), "gre_sys": PEER}.get(output),
        checksum=output == "gre_sys" and chance.random() < 0.5,
    )


def random_host(chance):
    kinds = [random_kind(chance) for _ in range(chance.randint(3, 9))]
    sample = chance.choice([HEALTHY, PLAIN, PLAIN])
    if sample is PLAIN:
        kinds = [replace(kind, peer=kind.peer and PEER) for kind in kinds if "gre_sys" not in (kind.port, kind.output)]
    kinds += [
        replace(kind, output="pf0vf1", chain=1, in_hw=chance.random() < 0.7) for kind in kinds if kind.output == "ct"
    ]
    sample = make.kernel(sample, out_of_tree=chance.choice([(), (), ("openvswitch",)]))
    sample = chance.choice([sample, make.host(sample, udp_tunnel_ports={})])
    return [kind for kind in kinds for _ in range(chance.choice([1, 2, 2, 110]))], sample.host


@pytest.mark.parametrize("seed", range(60))
def test_a_small_and_a_large_host_get_the_same_verdicts(monkeypatch, seed):
    filters, state = random_host(random.Random(seed))
    small = Host(monkeypatch, filters, state)
    verdicts = small.check(), small.doctor()
    monkeypatch.setattr(scan, "SMALL_HOST", 0)
    large = Host(monkeypatch, filters, state)
    assert (large.check(), large.doctor()) == verdicts
    assert small.asked_ovs and not large.asked_ovs


def findings(examination):
    return {finding.id for finding in examination.findings}


ENCAP, REFUSED_DECAP = Kind("pf0vf0", VXLAN, peer=PEER), Kind(VXLAN, "pf0vf0", in_hw=False)


@pytest.mark.parametrize("count", [scan.SMALL_HOST, scan.SMALL_HOST + 1])
def test_a_refused_decap_is_found_on_either_side_of_the_limit(monkeypatch, count):
    host = Host(monkeypatch, [ENCAP] * (count - 1) + [REFUSED_DECAP], PLAIN.host)
    assert findings(host.doctor()) == set(host.check()[2]) == {"decap-not-offloaded"}


@pytest.mark.parametrize(
    ("kind", "finding"),
    [
        (Kind("pf0vf0", VXLAN, peer=LOST_PEER), "tunnel-no-route"),
        (Kind("pf0vf0", VXLAN, peer=SILENT_PEER, software=3), "tunnel-neighbour-unresolved"),
        (Kind("pf0vf0", "gre_sys", peer=PEER, checksum=True), "gre-checksum-unasked"),
    ],
)
@pytest.mark.parametrize("limit", [0, scan.SMALL_HOST])
def test_a_fault_that_only_a_healthy_filter_shows(monkeypatch, kind, finding, limit):
    monkeypatch.setattr(scan, "SMALL_HOST", limit)
    assert findings(Host(monkeypatch, [kind]).doctor()) == {finding}


def test_a_healthy_tunnel_costs_check_no_full_dump(monkeypatch):
    monkeypatch.setattr(scan, "SMALL_HOST", 0)
    _, sample = Host(monkeypatch, [ENCAP, replace(REFUSED_DECAP, in_hw=True)], PLAIN.host).samples()
    assert [flow.is_read for flow in sample.flows] == [False, False]


def test_a_check_that_needs_actions_which_were_not_read_does_not_pass(monkeypatch):
    """As in a large host's bundle from release 0.1.0."""
    monkeypatch.setattr(scan, "SMALL_HOST", 0)
    monkeypatch.setattr(scan._Scan, "hides_faults", lambda *_: False)
    examination = examine(*Host(monkeypatch, [ENCAP, REFUSED_DECAP]).samples())
    reasons = {each.check: each.reason for each in examination.unchecked}
    assert "not read" in reasons["decap-not-offloaded"] and "not read" in reasons["gre-checksum-unasked"]


@pytest.mark.parametrize("question", ["next_chains", "recirculates", "uses_conntrack", "peers", "outputs"])
def test_only_a_flow_that_was_read_says_what_it_does(question):
    assert not getattr(Flow(actions=""), question)
    with pytest.raises(NotRead):
        getattr(Flow(), question)


def test_a_multicast_flow_without_its_actions_is_not_excused_as_a_flood():
    flow = Flow(place="software", layer="tc", match="eth(dst=01:00:5e:01:02:03),eth_type(0x0800)")
    unread, flood = diagnose([flow, Flow(place="software", layer="tc", match=flow.match, actions="1,2")], None)
    assert (unread.cause.id, flood.cause.id) == ("unknown", "flood")
