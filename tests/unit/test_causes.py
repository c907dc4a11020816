"""Each cause, from the flow or the host that shows it; and what must never be blamed."""

from dataclasses import replace
from pathlib import Path

import pytest

from offload_checks.analysis.summary import groups, has_finding
from offload_checks.causes import manual
from offload_checks.causes.diagnosis import diagnose
from offload_checks.causes.forecast import Forecaster
from offload_checks.causes.host_rules import flow_limit
from offload_checks.causes.messages import recognise
from offload_checks.causes.table import CAUSES
from offload_checks.collect.sources.conntrack import count_connections, parse_entry
from offload_checks.model.flows import Flow
from offload_checks.model.host import Connections, Conntrack, Upcalls
from switchdev.model import Eswitch, Route, Vf
from tests.unit import doctor_hosts as hosts

IP = "eth_type(0x0800),ipv4(frag=no)"
ACTIONS = dict.fromkeys((f"NET_ACT_{name}" for name in ("CT", "PEDIT", "CSUM", "VLAN", "POLICE", "SKBEDIT")), "m")
HEALTHY = hosts.kernel(hosts.healthy(), options=hosts.OPTIONS | ACTIONS)
OLD_KERNEL = hosts.kernel(HEALTHY, release="6.1.0-40")
TAGGED = f"eth_type(0x8100),vlan(vid=5,pcp=0),encap({IP})"
LENGTH_CHECK = "check_pkt_len(size=99,gt(pf0vf1),le(drop))"
TO_CONTROLLER = "userspace(pid=1,controller(reason=1,dont_send=0))"
GRE = f"set(tunnel(tun_id=0x7,dst={hosts.PEER},ttl=64,flags(key))),gre_sys"
VXLAN = f"set(tunnel(tun_id=0x7,dst={hosts.PEER},ttl=64,tp_dst=4789,flags(csum|key))),vxlan_sys_4789"
DECAP = "tunnel(tun_id=0x7,src=10.0.0.2,dst=10.0.0.1,tp_dst=4789,flags(+key))," + IP
WILDCARDS = (
    "dp_hash(0/0),skb_priority(0/0),skb_mark(0),ct_state(0/0),packet_type(ns=0,id=0),key32(00 00/00 00),"
    "ct_tuple6(src=::1/::,dst=::/::,proto=6/0,tp_src=0/0,tp_dst=0/0),"
    "eth(src=52:54:00:00:00:01,dst=ff:ff:ff:ff:ff:ff/00:00:00:00:00:00),eth_type(0x8100),vlan(vid=5,pcp=0/0x0),"
    "encap(eth_type(0x86dd),ipv6(src=::/::,label=0x5/0,proto=58,frag=no),icmpv6(type=135/0),nd(target=::/::))"
)


def proto(number, more=""):
    return f"eth_type(0x0800),ipv4(proto={number},frag=no),{more}"


def ovs(actions="pf0vf1", match=IP, **fields):
    fields = {"in_port": "pf0vf0", "place": "software", "layer": "ovs", "packets": 100} | fields
    return Flow(match=match, actions=actions, **fields)


def tc(actions="pf0vf1", match=IP, **fields):
    return ovs(actions, match, layer="tc", **fields)


def leaking(actions="pf0vf1", match=IP, **fields):
    return tc(actions, match, place="hardware", **{"hardware_packets": 0} | fields)


def offloaded(actions="pf0vf1", match=IP, **fields):
    return leaking(actions, match, **{"hardware_packets": 100} | fields)


def cause(flow, sample=None, messages=(), version=None):
    return diagnose([flow], sample and sample.host, messages, version)[0].cause


def ids(*flows, sample=None):
    return [verdict.cause and verdict.cause.id for verdict in diagnose(flows, sample and sample.host)]


def eswitch(*modes):
    return hosts.nic(HEALTHY, eswitch=Eswitch(*modes))


def connections(sample=HEALTHY, **protocols):
    return hosts.host(sample, conntrack=Conntrack(protocols))


def card(device_id, steering, sample=HEALTHY):
    return hosts.nic(sample, vendor_id=0x15B3, device_id=device_id, params={"flow_steering_mode": steering})


def two_pfs(lag_state="disabled", **changes):
    vfs = (Vf(0, "0000:03:01.2", representor="pf1vf0"),)
    sample = hosts.nic(hosts.link(HEALTHY, "pf1vf0"), lag_state=lag_state, **changes)
    return hosts.nic(sample, hosts.PF1, eswitch=Eswitch("switchdev"), vfs=vfs, lag_state=lag_state, **changes)


CONNECTX_5, CONNECTX_6_DX = 0x1017, 0x101D
FROM_TEXT = [
    (ovs("2,userspace(pid=1,controller(reason=1))"), "controller-action", "userspace(controller"),
    (ovs("userspace(pid=1,sFlow(vid=0),actions),2"), "unsupported-action", "sFlow"),
    (ovs(f"sample(sample=100.0%,actions(meter(2),{TO_CONTROLLER})),2"), "controller-action", "behind a meter"),
    (ovs(f"clone(meter(2),{TO_CONTROLLER}),2"), "controller-action", "behind a meter"),
    (ovs("sample(sample=100.0%,actions(push_vlan(vid=1),2)),3"), "unsupported-action", "stands for clone"),
    (
        ovs("sample(sample=100.0%,actions(userspace(pid=1,flow_sample(probability=9)))),3"),
        "unsupported-action",
        "flow_s",
    ),
    (ovs("check_pkt_len(size=9,gt(trunc(64),2),le(2))"), "unsupported-action", "trunc"),
    (ovs("clone(push_vlan(vid=1,pcp=0),2),3"), "unsupported-action", "clone"),
    (ovs("pop_eth,2"), "unsupported-action", "pop_eth"),
    (ovs("warp(9),2"), "unsupported-action", "warp"),
    (ovs("hash(l4(0)),recirc(0x1)"), "dp-hash", "hash(l4(0))"),
    (ovs(match=f"dp_hash(0/0xf),{IP}"), "dp-hash", "dp_hash(0/0xf)"),
    (ovs(match=f"skb_mark(0/0x1),{IP}"), "unsupported-match", "skb_mark(0/0x1)"),
    (ovs(match=f"skb_priority(0x2),{IP}"), "unsupported-match", "skb_priority"),
    (ovs(match=f"ct_state(0x21/0xa1),{IP}"), "unsupported-match", "ct_state(-dnat)"),
    (ovs(match=f"ct_state(+trk+snat),{IP}"), "unsupported-match", "ct_state(+snat)"),
    (ovs(match=f"ct_tuple4(src=10.0.0.1,proto=0/0),{IP}"), "unsupported-match", "ct_tuple4(src="),
    (ovs(match="eth_type(0x86dd),ipv6(label=0x5,frag=no)"), "unsupported-match", "label"),
    (ovs(match="packet_type(ns=1,id=0x800),ipv4(frag=no)"), "unsupported-match", "packet_type"),
    (ovs(match="eth_type(0x8847),mpls(lse0=0x1,lse1=0x2)"), "unsupported-match", "mpls"),
    (ovs(match="eth(),eth_type(0/0xffff)"), "unsupported-match", "802.3"),
    (ovs("set(sctp(dst=9)),2"), "unsupported-rewrite", "set(sctp("),
    (ovs("set(ipv6(label=0x1/0xfffff)),2"), "unsupported-rewrite", "label"),
    (ovs(match="eth_type(0x86dd),ipv6(frag=later)"), "ipv6-fragment", "frag=later"),
    (ovs("set(ipv4(ttl=9)),2", "eth_type(0x0800),ipv4(proto=17,frag=first)"), "fragment-rewrite", "frag=first"),
    (ovs("set(ipv4(ttl=9)),2", proto(50)), "rewrite-protocol", "proto=50"),
    (ovs(",".join(map(str, range(17)))), "too-many-actions", "17 actions"),
    (ovs("ct(commit,helper=ftp),2"), "ct-helper", "helper=ftp"),
    (ovs(match=f"eth_type(0x8100),vlan(vid=16/0xff0),encap({IP})"), "vlan-mask", "0xff0"),
    (ovs("set(tunnel(dst=10.0.0.2,tp_src=9,tp_dst=4789)),2"), "tunnel-option", "tp_src"),
    (ovs("mirror0,ct,recirc(0x1)", DECAP), "tunnel-mirror-recirc", "mirror0"),
    (ovs(userspace=True), "userspace-datapath", "userspace"),
    (tc("tap1a2b"), "port-off-eswitch", "tap1a2b"),
    (tc(in_port="vnet0"), "port-off-eswitch", "input vnet0"),
    (tc("pf0vf0"), "hairpin", "pf0vf0"),
    (tc("set(mpls(label=4)),2", "eth_type(0x8847)"), "mpls", "set(mpls"),
    (tc("2,2", "eth_type(0x8847),mpls((bad key length 0)"), "duplicate-output", "2"),
    (ovs(match=f"eth_type(0x8100),vlan(vid=6/0x6,pcp=0/0x0),encap({IP})"), "vlan-mask", "equals its value"),
    (tc("pf0vf1,pf0vf1"), "duplicate-output", "pf0vf1"),
    (tc("ingress(mgmt)"), "internal-port", "mgmt"),
    (tc("br0,pf0vf1", f"eth(dst=52:54:00:00:00:01),{IP}"), "unicast-flood", "br0"),
    (tc("set(tunnel(dst=10.0.0.2,flags(csum))),4"), "gre-checksum", "csum"),
    (tc(match=DECAP.replace("+key", "-df-csum+key")), "tunnel-flags", "-df-csum"),
    (tc(match=DECAP, in_port="genev_sys_6082"), "tunnel-port-unregistered", "6082"),
    (tc("set(tunnel(dst=10.0.0.2)),stt_sys_7471"), "tunnel-type", "stt"),
    (tc(match="tunnel(dst=10.0.0.1,tos=0x1),eth_type(0x0800),ipv4(tos=0/0x3)"), "tunnel-match", "ECT(1)"),
    (tc(match="eth_type(0x0800),ipv4(frag=later)"), "fragment-match", "frag=later"),
    (tc(match=proto(132, "sctp(src=0/0,dst=9)")), "sctp-match", "sctp(dst="),
    (tc("pop_mpls(eth_type=0x800),2"), "mpls", "pop_mpls"),
    (tc("set(ipv4(tos=0x2/0x3)),2"), "nic-rewrite", "ECN"),
    (tc("set(ipv4(dst=1.0.1.0/255.0.255.0)),2"), "nic-rewrite", "scattered"),
    (tc("set(ipv4(src=10.0.0.1)),2", proto(47)), "nic-rewrite", "proto=47"),
    (tc("set(ipv6(hlimit=9)),2", "eth_type(0x86dd),ipv6(proto=58)"), "nic-rewrite", "icmpv6"),
    (tc("set(tcp(dst=80)),ct,recirc(0x1)"), "rewrite-before-ct", "set(tcp("),
    (tc("set(eth(src=52:54:00:00:00:01)),drop"), "nic-action", "drop"),
    (tc("check_pkt_len(size=9,gt(check_pkt_len(size=99,gt(2),le(3))),le(2))"), "nic-action", "check_pkt_len"),
    (tc("set(udp(dst=1)),2,set(udp(dst=2)),3"), "nic-rewrite", "udp(dst=...) is set twice"),
    (tc("set(ipv6(dst=1::1/f0f::)),2"), "nic-rewrite", "scattered"),
    (tc("pop_vlan,push_vlan(vid=6,pcp=3),2", TAGGED), "vlan-action", "priority"),
    (tc("pop_vlan,push_vlan(vid=6,pcp=0),2", TAGGED.replace("8100", "88a8")), "vlan-action", "802.1ad"),
    (tc("push_vlan(vid=6),2,pop_vlan,3,push_vlan(vid=7),4"), "vlan-action", "3 pushes"),
    (tc("meter(1),2"), "meter", "ConnectX-6 Dx"),
    (tc(LENGTH_CHECK), "length-check", "check_pkt_len"),
    (tc(match=proto(1, "icmp(type=8)")), "nic-match", "icmp(type=8)"),
    (tc(match=f"ct_state(+new+trk),{IP}"), "ct-state-new", "6.3"),
    (tc(f"{VXLAN},vxlan_sys_4789"), "duplicate-output", "vxlan_sys_4789"),
    (tc(match="tunnel(dst=10.0.0.1,geneve({class=0x1,type=0,len=8,0x1}))"), "tunnel-match", "geneve"),
    (tc(match=f"ct_state(0x24/0x24),{IP}"), "ct-state", "+rel"),
    (tc(skip_hw=True, handle=1), "tc-policy", "skip_hw"),
    (offloaded(orphaned=True), "orphaned-filter", "pf0vf0"),
    (leaking(VXLAN), "tunnel-neighbour", "tunnel"),
    (leaking("ct,recirc(0x1)", proto(1), hardware_packets=None), "ct-protocol", "icmp"),
    (leaking(match=f"ct_state(+new+trk),{IP}"), "ct-handshake", "+new"),
    (leaking("ct,recirc(0x1)"), "ct-entry-missing", "ct"),
    (ovs("set(arp(op=2/0xff)),2", "eth_type(0x0806),arp(op=1/0xff)"), "arp", "set(arp("),
    (tc(match="eth_type(0x0806),arp(op=1/0xff)", in_port="vnet0"), "arp", "ARP"),
    (ovs(match="eth_type(0x86dd),ipv6(proto=58),icmpv6(type=136),nd(target=::1)"), "neighbour-discovery", "nd("),
    (ovs("drop", "eth_type(0x8809)"), "link-control", "LACP"),
    (ovs("userspace(pid=1,slow_path(bfd))", DECAP), "link-control", "BFD"),
    (tc("br0,2", f"eth(dst=01:00:00:00:00:00/01:00:00:00:00:00),{IP}"), "flood", "multicast"),
]
FROM_HOST = [
    (ovs("sample(x),2"), hosts.switch(HEALTHY, other_config={}), "offload-off", "hw-offload"),
    (tc(), hosts.switch(HEALTHY, other_config={"hw-offload": "true", "tc-policy": "skip_hw"}), "tc-policy", "skip_hw"),
    (ovs(match=DECAP, in_port="gre_sys"), hosts.host(HEALTHY, qdiscs={}), "missing-qdisc", "gre_sys"),
    (tc("p1"), HEALTHY, "legacy-mode", hosts.PF1),
    (tc("p1"), hosts.nic(HEALTHY, hosts.PF1, eswitch=Eswitch("switchdev")), "other-uplink", "p1"),
    (tc("p1"), hosts.nic(HEALTHY, hosts.PF1, eswitch=Eswitch("switchdev"), switch_id="1"), "port-off-eswitch", "p1"),
    (tc("4", in_port="2"), HEALTHY, "port-off-eswitch", "tap-payroll is a tap"),
    (tc("mgmt-acme"), HEALTHY, "port-off-eswitch", "without an eswitch"),
    (tc(match=DECAP, in_port="gre_sys"), hosts.inventory(HEALTHY, tc_offload={"p0": "off"}), "tc-offload-off", "p0"),
    (tc(), hosts.nic(HEALTHY, tc_offload="unsupported"), "driver-without-offload", "mlx5_core"),
    (tc(VXLAN), eswitch("switchdev", "none", "none"), "encap-off", "encap-mode"),
    (tc(match=proto(6, "tcp(dst=80)")), eswitch("switchdev", "network"), "inline-mode", "tcp.dst"),
    (tc(VXLAN.replace("4789", "8472")), HEALTHY, "tunnel-port-unregistered", "8472"),
    (tc(VXLAN), hosts.route(HEALTHY, device=None), "tunnel-route", hosts.PEER),
    (tc(GRE), hosts.ports(HEALTHY, hosts.port("gre1", "gre", remote_ip=hosts.PEER, seq="true")), "gre-checksum", "seq"),
    (tc("ct,recirc(0x1)"), hosts.kernel(HEALTHY, options={"MLX5_CLS_ACT": "y"}), "ct-unavailable", "MLX5_TC_CT"),
    (ovs("ct,recirc(0x1)"), hosts.kernel(HEALTHY, options={}), "recirc-unsupported", "NET_TC_SKB_EXT"),
    (ovs("meter(1),2"), hosts.switch(HEALTHY, version="2.17.9"), "ovs-too-old", "meter"),
    (leaking(VXLAN), hosts.route(HEALTHY, neighbour="failed"), "tunnel-neighbour", "failed"),
    (leaking("ct,2", proto(17)), HEALTHY, "ct-one-way-udp", "commits no connection"),
    (leaking("ct(commit),2"), connections(OLD_KERNEL, udp=Connections(5, 2, 5, 5, 2)), "ct-one-way-udp", "3 udp"),
    (leaking("ct(commit),2", proto(17)), connections(udp=Connections(3, 0, 3, 3)), "ct-entry-missing", "0 of 3"),
    (leaking("ct,recirc(0x1)"), connections(OLD_KERNEL, udp=Connections(3, 2, 2, 2, 2)), "ct-entry-missing", "2 of 3"),
    (leaking("pf1vf0", DECAP, in_port="vxlan_sys_4789"), two_pfs(), "other-uplink", "through p0"),
    (tc("pf0vf1,pf1vf0", DECAP, in_port="vxlan_sys_4789"), two_pfs(), "other-uplink", "pf1vf0"),
    (tc("p0", DECAP, in_port="vxlan_sys_4789"), HEALTHY, "hairpin", "p0"),
    (tc("pop_vlan,p0", TAGGED), card(CONNECTX_5, "smfs"), "vlan-pop-steering", "ConnectX-5"),
    (ovs("push_mpls(label=1),2"), HEALTHY, "kernel-module", "CONFIG_NET_ACT_MPLS"),
    (ovs(), hosts.kernel(HEALTHY, options={"NET_ACT_MIRRED": "y"}), "kernel-module", "cls_flower"),
    (ovs("pop_vlan,2"), hosts.kernel(HEALTHY, tc_modules=("act_ct",)), "kernel-module", "act_vlan, which did not"),
    (ovs("meter(1),2"), HEALTHY, "meter", "no police action"),
    (tc("ct_clear,2"), hosts.kernel(HEALTHY, options={"MLX5_CLS_ACT": "y"}), "ct-unavailable", "ct_clear"),
    (tc(f"{VXLAN},ct(zone=1),recirc(0x1)"), HEALTHY, "mirror-limit", "the tunnel"),
    (tc(VXLAN, in_port="p0"), HEALTHY, "hairpin", "the tunnel"),
    (tc(f"{VXLAN},pf0vf0"), HEALTHY, "hairpin", "pf0vf0"),
    (tc("set(udp(dst=9)),p0,pf0vf1"), HEALTHY, "mirror-limit", "both"),
    (leaking("ct,2", proto(6)), connections(tcp=Connections(9, 4, 0, 5)), "ct-handshake", "5 tcp"),
    (tc("br-acme"), HEALTHY, "internal-port", "br-acme"),
    (tc("br-acme", in_port="p0"), HEALTHY, "host-traffic", "p0"),
]
OVS_LOG = "2026-01-01T00:00:00.000Z|00009|netdev_offload_tc(handler3)|DBG|"
FROM_MESSAGES = [
    (tc(match="eth_type(0x0800),ipv4(ttl=9)"), "mlx5_core: Matching on TTL is not supported", "nic-match"),
    (ovs("pop_vlan,2"), "netlink_extack: msg=Failed to load TC action module", "kernel-module"),
    (tc("push_vlan(vid=5),2"), "netlink_extack: msg=mlx5_core: firmware vlan actions is not supported", "vlan-action"),
    (
        tc("2,pop_vlan,3"),
        "[ 9.1] mlx5_core 0:3:0.0: current firmware doesn't support split rule for it",
        "mirror-limit",
    ),
    (tc("recirc(0x1)"), "mlx5_core: Goto lower numbered chain isn't supported", "chain-limit"),
    (tc(), "mlx5_core: A reason from next year", "driver-refusal"),
    (tc(), "mlx5_cmd_check:772:(pid 9): SET_FLOW_TABLE_ENTRY(0x936) op_mod(0x0) failed", "driver-refusal"),
    (ovs(), OVS_LOG + "failed to offload flow: Invalid argument: pf0vf0", "tc-add-failed"),
    (ovs("ct,recirc(0x1)"), OVS_LOG + "flow_put: recirc_id sharing not supported", "recirc-unsupported"),
    (ovs(VXLAN), OVS_LOG + "received NAK error=95 - mlx5_core: Unsupported tunnel", "tunnel-type"),
]


@pytest.mark.parametrize(("flow", "name", "evidence"), FROM_TEXT, ids=[row[1] for row in FROM_TEXT])
def test_causes_in_the_flows_text(flow, name, evidence):
    found = cause(flow)
    assert (found.id, found.expected) == (name, CAUSES[name].expected)
    assert evidence in found.evidence
    assert "eth_type(" not in found.evidence


@pytest.mark.parametrize(("flow", "sample", "name", "evidence"), FROM_HOST, ids=[row[2] for row in FROM_HOST])
def test_causes_in_the_host(flow, sample, name, evidence):
    found = cause(flow, sample)
    assert found.id == name
    assert evidence in found.evidence


@pytest.mark.parametrize(("flow", "line", "name"), FROM_MESSAGES, ids=[row[2] for row in FROM_MESSAGES])
def test_a_message_makes_a_cause_likely(flow, line, name):
    found = cause(flow, messages=[line])
    assert (cause(flow).id, found.id, found.confidence) == ("unknown", name, "likely")
    assert line[-12:] in found.evidence


def test_every_cause_is_tested():
    tested = {row[1] for row in FROM_TEXT} | {row[2] for row in (*FROM_HOST, *FROM_MESSAGES)}
    tested |= {"flower-mismatch", "lag-inactive", "policer-ahead"}  # in test_explain_logs.py
    tested |= {"ct-never-committed", "ct-zone-twice"}  # in test_zone_causes.py
    assert CAUSES.keys() - tested == {"earlier-stage", "flow-limit", "unknown"}  # each has tests of its own here


def test_every_message_in_the_table_is_recognised_as_its_own_cause():
    for name, entry in CAUSES.items():
        assert all(recognise(f"prefix: {phrase} suffix").cause == name for phrase in entry.messages), name


def test_a_message_is_not_pinned_on_a_flow_that_could_not_provoke_it():
    lines = [
        "mlx5_core: Unsupported tunnel",
        "mlx5_core: Unsupported key",
        "mlx5_core: can't forward from a VF to itself",
        "Cannot find specified filter chain",
        OVS_LOG + "unsupported put action type: 2",
        OVS_LOG + "failed to offload flow: Invalid argument: pf0vf7",
    ]
    assert {cause(flow, messages=lines).id for flow in (tc(), ovs())} == {"unknown"}


def test_a_message_confirms_what_a_name_suggests():
    line = "mlx5_core: devices are not on same switch HW, can't offload forwarding"
    assert [cause(tc("vnet1"), messages=lines).confidence for lines in ([], [line])] == ["likely", "certain"]


@pytest.mark.parametrize(
    ("flow", "sample"),
    [
        (ovs(match=WILDCARDS), None),
        (ovs(match=DECAP.replace("+key", "-df-csum+key")), None),
        (ovs("meter(1),2"), None),
        (tc("meter(1),pf0vf1"), card(CONNECTX_6_DX, "smfs")),
        (tc(LENGTH_CHECK), card(CONNECTX_6_DX, "smfs")),
        (tc("pop_vlan,p0", TAGGED), card(CONNECTX_6_DX, "smfs")),
        (tc("pop_vlan,p0", TAGGED), card(CONNECTX_5, "dmfs")),
        (tc("pop_vlan,pf0vf0", TAGGED, in_port="p0"), card(CONNECTX_5, "smfs")),
        (tc("pop_vlan,push_vlan(vid=6,pcp=0),p0", TAGGED), card(CONNECTX_5, "smfs")),
        (tc("pf1vf0"), two_pfs()),
        (tc("pf1vf0", in_port="p0"), two_pfs("active")),
        (tc("p1"), two_pfs(params={"esw_multiport": True})),
        (tc("set(eth(src=00:00:00:00:00:01/ff:00:00:00:00:ff)),2"), None),
        (tc("set(udp(dst=1)),pf0vf1,ct,set(udp(dst=2)),p0"), HEALTHY),
        (ovs("push_mpls(label=1),2"), hosts.kernel(HEALTHY, tc_modules=("act_mpls",))),
        (ovs("ct,recirc(0x1)"), HEALTHY),
        (tc(VXLAN), HEALTHY),
        (tc(f"{VXLAN},{VXLAN.replace('0x7', '0x8')}", DECAP, in_port="vxlan_sys_4789"), None),
        (tc("set(ipv4(tos=0x20/0xfc,dst=10.0.0.0/255.255.0.0)),2", proto(6)), None),
        (tc(match=f"ct_state(-rel-inv+new+trk),{IP}"), HEALTHY),
        (tc("set(tcp(dst=80)),ct,recirc(0x1)"), HEALTHY),
        (tc(), eswitch("switchdev", "link")),
        (tc(actions=None, match=None), HEALTHY),
        (tc(handle=1), hosts.switch(HEALTHY, other_config={"hw-offload": "true", "tc-policy": "skip_hw"})),
        (leaking(VXLAN), HEALTHY),
    ],
)
def test_where_nothing_shows_the_cause_it_is_not_guessed(flow, sample):
    found = cause(flow, sample)
    assert (found.id, found.confidence, found.expected) == ("unknown", "unknown", False)
    assert "`" in found.fix


@pytest.mark.parametrize(
    "destination",
    ["52:54:00:00:00:01", "00:00:00:00:00:00/01:00:00:00:00:00", "ff:ff:ff:ff:ff:ff/fe:ff:ff:ff:ff:ff"],
)
def test_what_may_be_unicast_is_never_a_flood(destination):
    assert not cause(tc("br0,2,3", f"eth(dst={destination}),{IP}")).expected


def test_a_multicast_stream_to_one_port_is_no_flood():
    assert not cause(tc("vnet0", f"eth(dst=01:00:5e:01:02:03),{IP}")).expected


@pytest.mark.parametrize(
    ("flow", "refusing", "accepting"),
    [
        (ovs(LENGTH_CHECK), "2.17.9", "3.0"),
        (ovs(match=proto(1, "icmp(type=8)")), "2.15", "2.16"),
        (ovs(match=f"ct_state(+rpl+trk),{IP}"), "2.13.0", "2.13.11"),
        (ovs("ct,recirc(0x1)"), "2.9", "2.13"),
        (ovs("set(ipv4(ttl=9)),2", proto(132)), "3.2", "3.3"),
        (ovs(match="eth_type(0x86dd),ipv6(frag=first)"), "2.17.12", "2.17.0"),
        (ovs("ct(helper=ftp),2"), "3.7.1", "2.13"),
        (ovs("set(udp(dst=9)),2", "eth_type(0x0800),ipv4(proto=17,frag=first)"), "3.5", "3.1"),
        (ovs(match="tunnel(dst=10.0.0.1,vxlan(gbp(id=7)))"), "3.1.2", "3.2"),
        (ovs(match="tunnel(dst=10.0.0.1,flags(-oam+key))"), "3.4", "3.5"),
    ],
)
def test_refusals_by_version(flow, refusing, accepting):
    found = [cause(flow, HEALTHY, version=version) for version in (refusing, accepting)]
    assert [each.confidence for each in found] == ["certain", "unknown"]


@pytest.mark.parametrize(
    ("flow", "name", "refusing", "accepting"),
    [
        (tc("ct(commit)"), "nic-action", "6.3", "6.4"),
        (tc("set(tcp(dst=80)),ct,recirc(0x1)"), "rewrite-before-ct", "6.3", "6.4"),
        (tc("ct(commit),set(tcp(dst=80)),pf0vf1"), "rewrite-before-ct", "6.3", "6.4"),
        (tc("ct(commit),ct(commit,zone=2),pf0vf1"), "nic-action", "6.3", "6.4"),
        (tc(match=f"ct_state(+new+trk),{IP}"), "ct-state-new", "6.2", "6.3"),
        (tc(match=f"ct_state(-inv+est+trk),{IP}"), "ct-state", "5.10", "5.15"),
        (tc("pf0vf1,set(udp(dst=9)),pf0vf1"), "duplicate-output", "6.1", "6.12"),
        (tc("meter(1),pf0vf1"), "meter", "5.15", "6.0"),
        (tc(LENGTH_CHECK), "length-check", "6.1", "6.2"),
    ],
)
def test_the_age_of_a_driver_is_only_a_likely_cause(flow, name, refusing, accepting):
    old, new = (card(CONNECTX_6_DX, "smfs", hosts.kernel(HEALTHY, release=each)) for each in (refusing, accepting))
    assert (cause(flow, old).id, cause(flow, old).confidence, cause(flow, new).id) == (name, "likely", "unknown")


@pytest.mark.parametrize(
    ("flow", "seen", "unseen"),
    [
        (tc("pf1vf0", in_port="p0"), two_pfs(), two_pfs(None)),
        (tc("pf0vf0"), HEALTHY, hosts.kernel(HEALTHY, release="5.10.0")),
        (tc(LENGTH_CHECK), card(CONNECTX_6_DX, "dmfs"), card(CONNECTX_5, "smfs")),
        (tc("pop_vlan,p0", TAGGED), card(CONNECTX_5, "smfs"), card(0x101B, "smfs")),
        (tc(match=proto(132, "sctp(dst=9)")), HEALTHY, hosts.nic(HEALTHY, driver="nfp")),
        (tc(match=DECAP.replace("+key", "-df-csum+key")), HEALTHY, OLD_KERNEL),
    ],
)
def test_a_cause_is_certain_only_by_what_was_seen(flow, seen, unseen):
    sure, unsure = cause(flow, seen), cause(flow, unseen)
    assert (sure.confidence, unsure.confidence, unsure.id) == ("certain", "likely", sure.id)


def test_unreplied_connections_in_the_nic_are_counted_apart():
    lines = [f"ipv4 2 udp 17 src=a {marks} zone=1" for marks in ("[UNREPLIED] [HW_OFFLOAD]", "[UNREPLIED]", "")]
    assert count_connections(map(parse_entry, lines)) == {"udp": Connections(3, 1, 2, 3, 1)}


def test_the_kernels_echo_of_a_tag_is_not_named_beside_a_real_cause():
    found = cause(ovs("trunc(64),pf0vf1", f"eth_type(0x8100),vlan(vid=5/0x5,pcp=3/0x3),encap({IP})"))
    assert (found.id, found.evidence) == ("unsupported-action", "trunc(...)")


def test_an_output_ahead_of_a_rewrite_does_not_count_as_changed():
    assert cause(tc("pf0vf1,set(udp(dst=9)),p0"), HEALTHY).id == "unknown"


@pytest.mark.parametrize(("uplinks", "foreseen"), [(["p1"], True), (["p1", "p0"], False)])
def test_a_tunnel_is_bound_to_arrive_on_the_wrong_uplink_only_if_its_bridge_has_no_right_one(uplinks, foreseen):
    first, second = HEALTHY.host.inventory.nics
    inventory = replace(HEALTHY.host.inventory, nics=(first, replace(second, eswitch=first.eswitch)))
    switch = replace(HEALTHY.host.switch, bridges=(hosts.Bridge("br-ex", tuple(map(hosts.port, uplinks))),))
    sample = hosts.host(HEALTHY, inventory=inventory, switch=switch, routes={hosts.PEER: Route(hosts.PEER, "br-ex")})
    flow = leaking("pf0vf0", DECAP, in_port="vxlan_sys_4789")
    assert cause(flow, sample).id == "other-uplink"
    assert Forecaster(sample.host).pipeline([flow], None)[0].on_cpu == foreseen


def test_tunnel_flags_without_signs_are_all_matched():
    exact = DECAP.replace("+key", "key")
    assert cause(ovs("pf0vf0", exact, in_port="vxlan_sys_4789"), OLD_KERNEL).id == "tunnel-option"
    assert cause(tc("pf0vf0", exact, in_port="vxlan_sys_4789"), HEALTHY).id == "tunnel-flags"


def test_a_flow_without_a_marker_gets_only_a_cause_that_always_holds():
    unplaced = {"place": "unknown", "layer": None}
    flows = ovs("trunc(9),2", **unplaced), ovs("vnet0", **unplaced), ovs(match=f"skb_priority(0),{IP}", **unplaced)
    assert ids(*flows) == ["unsupported-action", None, None]


def test_the_first_packets_of_an_offloaded_flow_are_no_leak():
    assert ids(offloaded(hardware_packets=95), leaking(software_rate=0.0), offloaded(software_rate=1.0)) == [
        None,
        None,
        "unknown",
    ]


def test_later_stages_name_the_stage_that_broke():
    flows = [
        leaking(chain=3, packets=0, rate=0.0, software_rate=0.0),
        ovs("ct,recirc(0x3)", chain=2),
        ovs("trunc(9),ct,recirc(0x2)", chain=1, ufid="the-culprit"),
        offloaded("ct,recirc(0x1)"),
        offloaded(chain=3, in_port="pf0vf5", hardware_packets=None),
    ]
    assert ids(*flows) == ["earlier-stage", "earlier-stage", "unsupported-action", None, None]
    evidence = diagnose(flows, None)[0].cause.evidence
    assert all(word in evidence for word in ("recirc_id(0x3)", "recirc_id(0x1)", "the-culprit", "trunc"))


def test_a_stage_that_the_nic_also_feeds_is_not_blamed_on_the_broken_one():
    parents = ovs("trunc(9),recirc(0x1)"), offloaded("recirc(0x1)")
    assert ids(*parents, offloaded(chain=1, hardware_packets=None), tc(chain=1))[2:] == [None, "unknown"]


def test_cycles_and_long_chains_end():
    ring = [ovs(f"recirc({chain % 3000 + 1:#x})", chain=chain) for chain in range(1, 3001)]
    assert set(ids(*ring, sample=HEALTHY)) == {"unknown"}
    ring[7] = ovs("trunc(9),recirc(0x9)", chain=8)
    found = ids(*ring, sample=HEALTHY)
    assert (found.pop(7), set(found)) == ("unsupported-action", {"earlier-stage"})


def test_a_dump_shows_missing_recirculation_only_beside_flows_in_tc():
    staged = ovs("ct,recirc(0x1)")
    assert ids(staged)[0] == ids(staged, offloaded("recirc(0x9)"))[0] == "unknown"
    assert ids(staged, offloaded())[0] == "recirc-unsupported"


@pytest.mark.parametrize("flow", [ovs("meter(1),pf0vf1"), tc("meter(1),pf0vf1")])
def test_a_meter_is_likely_where_flows_without_one_are_offloaded(flow):
    assert ids(flow, offloaded()) == ids(flow, offloaded(), sample=card(CONNECTX_6_DX, "smfs")) == ["meter", None]


def test_a_match_on_translation_names_the_setting_of_ovn():
    assert "gateway_mtu" in cause(ovs(match=f"ct_state(0/0x80),{IP}")).fix


def test_the_flow_limit():
    assert list(flow_limit(Upcalls(940, 1000))) == []
    assert "limit is 1000" in next(flow_limit(Upcalls(990, 1000))).evidence


def test_groups_rank_by_software_rate_with_expected_traffic_last():
    flows = [
        tc(match="eth_type(0x0806)", software_rate=900.0),
        ovs("trunc(9),2", software_rate=5.0, packets=10**9),
        tc("vnet0", software_rate=3.0),
        tc("vnet1", software_rate=4.0),
        offloaded(rate=1e6, software_rate=0.0),
    ]
    verdicts = diagnose(flows, None)
    ranking = [(group.id, group.flows, group.rate) for group in groups(verdicts)]
    assert ranking == [("port-off-eswitch", 2, 7), ("unsupported-action", 1, 5), ("arp", 1, 900)]
    assert has_finding(verdicts)
    assert not has_finding([verdicts[0], verdicts[-1]])


def test_the_manual_is_current():
    page = Path(__file__).parents[2] / "docs" / "causes.md"
    assert page.read_text() == manual.render(), "Run: python -m offload_checks.causes.manual > docs/causes.md"
