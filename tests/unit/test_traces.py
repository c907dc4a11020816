"""From what `ofproto/trace` prints to the flows that OVS would install, and from a flow back to a packet."""

import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offload_checks.dumps.trace import read_trace
from offload_checks.model.commits import commits
from offload_checks.model.flows import named_outputs
from offload_checks.model.headers import Bits
from offload_checks.model.packet_fields import covers, exact, from_datapath, from_openflow, overlaid, to_datapath
from offload_checks.predict.ways import completed

TRACE = (Path(__file__).with_name("dumps") / "trace.txt").read_text()
OPTIONS = {0: (0x102, 0x80, 4)}
V4 = "eth_type(0x0800),ipv4"


@pytest.mark.parametrize(
    ("megaflow", "match"),
    [
        (
            "tcp,nw_dst=10.0.0.0/8,nw_frag=no,tp_dst=0x10/0xfff0",
            f"{V4}(dst=10.0.0.0/255.0.0.0,proto=6,frag=no),tcp(dst=16/0xfff0)",
        ),
        ("ip,nw_tos=32,nw_ttl=64,nw_frag=later", f"{V4}(tos=0x20/0xfc,ttl=64,frag=later)"),
        ("ip,nw_tos=32,nw_ecn=1", f"{V4}(tos=0x21)"),
        ("pkt_mark=0/0x1,ct_state=-new+est+trk,ct_zone=7", "skb_mark(0/0x1),ct_state(-new+est+trk),ct_zone(0x7)"),
        ("ct_state=est|trk", "ct_state(-new+est-rel-rpl-inv+trk-snat-dnat)"),
        ("ct_nw_dst=10.0.0.1,ip", "ct_tuple4(dst=10.0.0.1),eth_type(0x0800)"),
        ("arp,arp_op=1", "eth_type(0x0806),arp(op=1)"),
        ("mpls,mpls_label=3", "eth_type(0x8847),mpls(label=3)"),
        ("icmp6,icmp_type=0x87/0xff,nd_target=::1", "eth_type(0x86dd),ipv6(proto=58),icmpv6(type=135),nd(target=::1)"),
        (
            "ipv6,ipv6_src=2001:db8::/32,ipv6_label=0x00005",
            "eth_type(0x86dd),ipv6(src=2001:db8::/ffff:ffff::,label=0x5)",
        ),
        ("ip,dl_vlan=5", "eth_type(0x8100),vlan(vid=5,pcp=0/0x0),encap(eth_type(0x0800))"),
        ("ip,vlan_tci=0x1000/0x1f00", "eth_type(0x8100),vlan(vid=0/0xf00,pcp=0/0x0),encap(eth_type(0x0800))"),
        ("ip,vlan_tci=0x0000/0x1fff,reg3=5,unheard_of=9", "eth_type(0x0800)"),
        ("packet_type=(1,0x800),ip", "packet_type(ns=1,id=0x800),eth_type(0x0800)"),
    ],
)
def test_a_megaflow_in_the_datapaths_syntax(megaflow, match):
    headers = from_openflow(megaflow)
    assert to_datapath(headers, headers, "p0", {}) == f"in_port(p0),{match}"


def test_a_tunnel_both_ways():
    headers = from_openflow("tun_id=0x7,tun_dst=10.0.0.1,tun_tos=12,tun_flags=-df+key,tun_metadata0=0x34/0xff")
    tunnel = "tunnel(tun_id=0x7,dst=10.0.0.1,tos=0x12,flags(-df+key),geneve({class=0x102,type=0x80,len=4,0x34/0xff}))"
    assert to_datapath(headers, headers, "g", OPTIONS) == f"{tunnel},in_port(g)"
    assert from_datapath(tunnel, OPTIONS) == headers | {"vlan_tci": exact("vlan_tci", 0)}


def test_a_tag_that_no_rule_looks_at_is_not_matched():
    match = to_datapath(from_openflow("ip"), from_openflow("ip,dl_vlan=5"), "p0", {})
    assert match == "in_port(p0),eth_type(0x8100),encap(eth_type(0x0800))"


@given(
    st.sampled_from(["tcp", "udp6", "sctp", "tcp,dl_vlan=7,dl_vlan_pcp=2"]),
    st.dictionaries(
        st.sampled_from(["dl_src", "dl_dst", "tp_src", "tp_dst", "nw_ttl", "nw_tos", "ct_label", "ct_state"]),
        st.tuples(st.integers(0, 2**128), st.integers(0, 2**128)),
    ),
)
def test_the_packet_that_is_traced_for_a_flow_matches_it(kind, drawn):
    fields = {name: Bits(value, mask & exact(name, 0).mask) for name, (value, mask) in drawn.items()}
    match = overlaid(from_openflow(kind), fields)
    packet = completed(match)
    assert covers(match, from_datapath(to_datapath(packet, packet, "p0", {}), {}))


@given(st.text(alphabet="=,/:.()x019af+-| ", max_size=12), st.sampled_from(["nw_dst", "ipv6_src", "dl_src", "dl_vlan"]))
def test_a_damaged_field_is_never_an_error(value, name):
    headers = from_openflow(f"tcp,tun_dst=10.0.0.1,tun_metadata1={value},ct_state={value},{name}={value}")
    assert "in_port(p0)" in to_datapath(headers, headers, "p0", {})


@pytest.mark.parametrize("width", [None, 60, 72])
def test_each_stage_of_a_trace_is_a_flow(width):
    lines = TRACE.splitlines()
    lines = [part for line in lines for part in textwrap.wrap(line, width) or [""]] if width else lines
    first, second = read_trace(lines)
    assert (first.bridges, [rule.priority for rule in first.rules]) == (["br0"], [10])
    flows = [each.flow({"12": "p0"}) for each in (first, second)]
    assert [flow.chain for flow in flows] == [0, *flows[0].next_chains]
    assert "ct_state(+new+trk-dnat)" in flows[1].match
    assert flows[1].actions == "ct(commit,zone=3,mark=0x1/0xffffffff),p0"


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ("mark=0x2/0x2,label=0x1", "ct_mark=0x2/0x2,ct_label=0x1"),
        ("nat(src)", ""),
        ("nat(src=10.0.0.1-10.0.0.9:80-90,random)", "nw_src=10.0.0.1,tp_src=80,ct_state=+snat"),
        ("nat(dst=2001:db8::80)", "ipv6_dst=2001:db8::80,ct_state=+dnat"),
        ("nat(dst=[2001:db8::1]:80)", "ipv6_dst=2001:db8::1,tp_dst=80,ct_state=+dnat"),
    ],
)
def test_what_a_commit_leaves_with_its_connection(options, fields):
    assert list(commits(f"ct(commit,zone=4,{options}),p0")) == [(4, from_openflow(fields))]


def test_the_slow_path_replaces_the_actions():
    text = "Megaflow: arp,in_port=1\nDatapath actions: 2\nThis flow is handled by the userspace slow path because it:\n"
    [stage] = read_trace(f"{text}  - Uses action(s) not supported by datapath.".splitlines())
    assert stage.flow({}).actions == "userspace(slow_path(action))"


def test_outputs_are_named_wherever_they_stand():
    actions = "meter(1),1,trunc(2),check_pkt_len(size=2,gt(1,2),le(2)),clone(1),recirc(2)"
    named = "meter(1),a,trunc(2),check_pkt_len(size=2,gt(a,b),le(b)),clone(a),recirc(2)"
    assert named_outputs(actions, {"1": "a", "2": "b"}) == named
