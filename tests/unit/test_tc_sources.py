"""One filter gives one flow, whether it is read over netlink, from tc's text or from tc's JSON."""

import json
import socket
import struct

import pytest

from offload_checks.causes.messages import recognise
from offload_checks.dumps.limits import BadDump
from offload_checks.dumps.saved import read_dump
from offload_checks.tc.describe import Describer
from switchdev.netlink import attribute as attr
from tests.unit.tc_messages import COOKIE, action, flower, length_check, other, parameters, pedit, redirect, u32

PIPE, JUMP, GOTO = 3, 1 << 28, 2 << 28
LOOPBACK = socket.if_indextoname(1)
IPV4, IPV6, FULL = b"\x08\x00", b"\x86\xdd", b"\xff" * 16
ip = socket.inet_aton


def ip6(text):
    return socket.inet_pton(socket.AF_INET6, text)


def u16(value):
    return struct.pack("=H", value)


def control(verdict, **operand):
    return {"control_action": {"type": verdict, **operand}}


def pasted(text):
    (flow,) = read_dump(f"# tc filter show dev p0 ingress\n{text}\n".encode(), recognise).filters
    return flow


def as_text(keys, *actions, protocol="ip"):
    listed = "".join(f"\n\taction order {order}: {each}" for order, each in enumerate(actions, 1))
    return pasted(f"filter protocol {protocol} pref 2 flower chain 7 handle 0x1\n  {keys}\n  in_hw{listed}")


def as_json(keys, *actions, protocol="ip"):
    options = {"handle": 1, "keys": keys, "in_hw": True, "actions": actions}
    document = [{"protocol": protocol, "pref": 2, "kind": "flower", "chain": 7, "options": options}]
    return pasted(json.dumps(document).replace("second_control_action", "control_action"))


def over_netlink(keys, *actions, protocol=IPV4):
    message = flower(*actions, keys=keys, chain=7)
    message = message[:16] + u32(2 << 16 | int.from_bytes(protocol, "little")) + message[20:]
    return Describer().decode(message).on("p0")


OUTPUT = (
    redirect(),
    f"mirred (Egress Redirect to device {LOOPBACK}) stolen",
    {"kind": "mirred", "direction": "egress", "to_dev": LOOPBACK, **control("stolen")},
)
# The match, and its keys over netlink, in text and in JSON.
KEYS = [
    (
        "eth(dst=01:00:00:00:00:00/ff:00:00:00:00:00),eth_type(0x0800),"
        "ipv4(dst=10.1.0.0/255.255.0.0,proto=17,tos=0/0x3,frag=no),udp(src=256/0xff00,dst=53)",
        {4: b"\1" + bytes(5), 5: b"\xff" + bytes(5), 8: IPV4, 9: b"\x11", 12: ip("10.1.0.0"), 13: ip("255.255.0.0")}
        | {73: b"\0", 74: b"\3", 20: b"\1\0", 37: b"\xff\0", 21: b"\0\x35", 38: FULL[:2], 48: (1).to_bytes(4, "big")},
        "dst_mac 01:00:00:00:00:00/8 eth_type ipv4 ip_proto udp ip_tos 0/0x3 dst_ip 10.1.0.0/16 dst_port 53 "
        "src_port 256/0xff00 ip_flags nofrag",
        {"dst_mac": "01:00:00:00:00:00/8", "eth_type": "ipv4", "ip_proto": "udp", "ip_tos": 0, "ip_tos_mask": "0x3"}
        | {"dst_ip": "10.1.0.0/16", "dst_port": 53, "src_port": 256, "src_port_mask": "ff00"}
        | {"ip_flags": {"frag": False}},
    ),
    (
        "eth_type(0x86dd),ipv6(src=2001:db8::/ffff:ffff::,proto=58,hlimit=255),icmpv6(type=134/0xfe)",
        {8: IPV6, 9: b":", 14: ip6("2001:db8::"), 15: ip6("ffff:ffff::"), 75: b"\xff", 55: b"\x86", 56: b"\xfe"},
        "eth_type ipv6 ip_proto icmpv6 ip_ttl 0xff/ff src_ip 2001:db8::/32 icmp_type 134/254",
        {"eth_type": "ipv6", "ip_proto": "icmpv6", "ip_ttl": 255, "src_ip": "2001:db8::/32", "icmp_type": "134/254"},
    ),
    (
        "tunnel(tun_id=0x2a,ipv6_dst=2001:db8::1,ttl=64,tp_dst=4789,vxlan(gbp(...)),flags(+df-csum)),"
        "eth_type(0x0800),ipv4(proto=47,frag=later)",
        {
            26: (42).to_bytes(4, "big"),
            33: ip6("2001:db8::1"),
            82: b"@",
            45: (4789).to_bytes(2, "big"),
            84: attr(2, b""),
            8: IPV4,
        }
        | {
            9: b"/",
            110: (8).to_bytes(4, "big"),
            111: (12).to_bytes(4, "big"),
            47: (1).to_bytes(4, "big"),
            48: (3).to_bytes(4, "big"),
        },
        "eth_type ipv4 ip_proto 0x2f enc_dst_ip 2001:db8::1 enc_key_id 42 enc_dst_port 4789 enc_ttl 64 "
        "vxlan_opts 1/255 ip_flags frag/nofirstfrag enc_flags notuncsum/tundf",
        {"eth_type": "ipv4", "ip_proto": "2f", "enc_dst_ip": "2001:db8::1", "enc_key_id": 42, "enc_dst_port": 4789}
        | {"enc_ttl": 64, "vxlan_opt_key": [{"gbp": 1}], "ip_flags": {"frag": True, "firstfrag": False}}
        | {"enc_flags": {"tuncsum": False, "tundf": True}},
    ),
    (
        "ct_state(-new+est+trk),ct_zone(0xa),ct_mark(0x10/0x11),ct_label(0x2/0x3),"
        "eth_type(0x0800),ipv4(proto=6),tcp_flags(0x2/0x12)",
        {91: u16(10), 92: u16(11), 93: u16(10), 95: u32(16), 96: u32(17), 97: b"\2" + bytes(15), 98: b"\3" + bytes(15)}
        | {8: IPV4, 9: b"\6", 71: b"\0\2", 72: b"\0\x12"},
        f"eth_type ipv4 ip_proto tcp tcp_flags 0x2/12 ct_state +trk-new+est ct_zone 10 ct_mark 16/0x11 "
        f"ct_label {'02':0<32}/{'03':0<32}",
        {"eth_type": "ipv4", "ip_proto": "tcp", "tcp_flags": "0x2/12", "ct_state": "+trk-new+est", "ct_zone": 10}
        | {"ct_mark": 16, "ct_mark_mask": "0x11", "ct_label": f"{'02':0<32}/{'03':0<32}"},
    ),
]


@pytest.mark.parametrize(("match", "netlink", "text", "record"), KEYS)
def test_keys(match, netlink, text, record):
    expected = f"recirc_id(0x7),in_port(p0),{match}"
    assert over_netlink(netlink, OUTPUT[0])["match"] == expected
    assert as_text(text, OUTPUT[1]).match == expected
    assert as_json(record, OUTPUT[2]) == as_text(text, OUTPUT[1])


def test_two_tags():
    netlink = {23: u16(5), 25: b"\x81\x00", 77: u16(6), 8: b"\x08\x06", 61: b"\1"}
    record = {"vlan_id": 5, "vlan_ethtype": "802.1Q", "cvlan_id": 6, "cvlan_ethtype": "arp", "arp_op": "request"}
    text = as_text(" ".join(f"{name} {value}" for name, value in record.items()), OUTPUT[1], protocol="802.1ad")
    assert text == as_json(record, OUTPUT[2], protocol="802.1ad")
    assert text.match == over_netlink(netlink, OUTPUT[0], protocol=b"\x88\xa8")["match"]
    assert text.match.endswith(
        "(0x88a8),vlan(vid=5),encap(eth_type(0x8100),vlan(vid=6),encap(eth_type(0x0806),arp(op=1)))"
    )


def rewrite(*edits):
    names = {1: "eth", 2: "ipv4", 3: "ipv6", 4: "tcp", 5: "udp"}
    keys = [{"htype": names[kind], "offset": at, "val": value, "mask": kept} for kind, at, kept, value in edits]
    lines = "".join("\n\t key #0  at {htype}+{offset}: val {val} mask {mask}".format(**key) for key in keys)
    return pedit(*edits), f" pedit action pipe keys {len(keys)}{lines}", {"kind": "pedit", "keys": keys}


# Each action's text, and the action over netlink, in text and in JSON.
ACTIONS = {
    "set(tcp(src=8080))": rewrite((4, 0, "0000ffff", "1f900000")),
    "set(udp(dst=53))": rewrite((5, 0, "ffff0000", "00000035")),
    "set(eth(src=02:00:00:00:00:09))": rewrite((1, 4, "ffff0000", "00000200"), (1, 8, "00000000", "00000009")),
    "set(ipv4(tos=0x1/0x3,ttl=63))": rewrite((2, 0, "fffcffff", "00010000"), (2, 8, "00ffffff", "3f000000")),
    "push_vlan(vid=5,pcp=3)": (
        other("vlan", (2, parameters(PIPE, 2)), (3, u16(5)), (6, b"\3")),
        "vlan  push id 5 protocol 802.1Q priority 3 pipe",
        {"kind": "vlan", "vlan_action": "push", "id": 5, "protocol": "802.1Q", "priority": 3},
    ),
    "pop_vlan": (other("vlan", (2, parameters(PIPE, 1))), "vlan  pop pipe", {"kind": "vlan", "vlan_action": "pop"}),
    "push_mpls(label=9,eth_type=0x8847)": (
        other("mpls", (2, parameters(PIPE, 2)), (4, b"\x88\x47"), (5, u32(9))),
        "mpls  push protocol mpls_uc label 9 ttl 64 pipe",
        {"kind": "mpls", "mpls_action": "push", "protocol": "mpls_uc", "label": 9, "ttl": 64},
    ),
    "ct(commit,zone=7,mark=0x1/0x1,helper=ftp,nat(src=192.0.2.3))": (
        other("ct", (3, u16(25)), (4, u16(7)), (5, u32(1)), (6, u32(1)), (9, ip("192.0.2.3")), (16, b"ftp\0")),
        "ct commit mark 1/0x1 zone 7 helper ipv4-tcp-ftp nat src addr 192.0.2.3-192.0.2.9 pipe",
        {"kind": "ct", "action": "commit", "mark": 1, "mark_mask": "0x1", "zone": 7, "helper": "ipv4-tcp-ftp"}
        | {"nat": "src addr 192.0.2.3-192.0.2.9"},
    ),
    "ct(nat)": (other("ct", (3, u16(8)), (4, u16(0))), "ct zone 0 nat pipe", {"kind": "ct", "zone": 0, "nat": ""}),
    "ct_clear": (other("ct", (3, u16(4))), "ct clear pipe", {"kind": "ct", "action": "clear"}),
    "set(tunnel(tun_id=0,ipv6_dst=2001:db8::2,tos=0x4,geneve(...),flags(df|key)))": (
        other(
            "tunnel_key",
            *{2: parameters(PIPE, 1), 7: bytes(4), 5: bytes(16), 6: ip6("2001:db8::2"), 9: bytes(2)}.items(),
            *{10: b"\1", 11: attr(1, b""), 12: b"\4", 14: b""}.items(),
        ),
        "tunnel_key  set src_ip :: dst_ip 2001:db8::2 key_id 0 dst_port 0 geneve_opts 0102:80:00010002 "
        "nocsum nofrag tos 0x4 pipe",
        {"kind": "tunnel_key", "mode": "set", "src_ip": "::", "dst_ip": "2001:db8::2", "key_id": 0, "dst_port": 0}
        | {"geneve_opts": [{"class": 258}], "flag": "nocsum", "nofrag": True, "tos": 4},
    ),
    f"ingress({LOOPBACK})": (
        action(options=attr(2, parameters(4, 3, 1))),
        f"mirred (Ingress Redirect to device {LOOPBACK}) stolen",
        {"kind": "mirred", "direction": "ingress", "to_dev": LOOPBACK},
    ),
    "recirc(0x2a)": (
        other("gact", (2, parameters(GOTO | 42))),
        "gact action goto chain 42\n\t random type none pass val 0",
        {"kind": "gact", **control("goto", chain=42)},
    ),
    "meter(...)": (
        other("police", (1, bytes(56))),
        " police 0x10000000 rate 1Mbit burst 1Kb mtu 64Kb action drop/pipe overhead 0b",
        {"kind": "police", **control("drop")},
    ),
}


@pytest.mark.parametrize("expected", ACTIONS)
def test_actions(expected):
    netlink, text, record = ACTIONS[expected]
    found = over_netlink({}, netlink)["actions"], as_text("", text).actions, as_json({}, record).actions
    assert found == (expected,) * 3


CHECK = f" police 0x1 rate 0bit burst 0b mtu 1400b action pipe/jump 2 overhead 0b\n\tcookie {COOKIE.hex()}"


def test_a_length_check_of_which_json_lacks_only_the_size():
    expected = f"check_pkt_len(size=1400,gt(drop),le({LOOPBACK}))"
    drop = other("gact", (2, parameters(2)))
    assert over_netlink({}, length_check(JUMP | 2), drop, OUTPUT[0])["actions"] == expected
    assert as_text("", CHECK, "gact action drop", OUTPUT[1]).actions == expected
    check = {"kind": "police", **control("pipe"), "second_control_action": {"type": "jump", "jump": 2}, "cookie": "5a"}
    assert as_json({}, check, {"kind": "gact", **control("drop")}, OUTPUT[2]).actions == expected.replace("1400", "...")


def test_length_checks_without_end_are_refused():
    with pytest.raises(BadDump, match="nest"):
        as_text("", *[CHECK.replace("jump 2", "pass")] * 2000)


def test_a_value_that_was_blanked_out_still_counts_as_matched():
    flow = as_text("dst_mac xx:xx eth_type ipv4 ip_proto sctp dst_ip 10.x.x.x/8 dst_port 99999", OUTPUT[1])
    assert flow.match.endswith("eth(dst=xx:xx),eth_type(0x0800),ipv4(dst=10.x.x.x/8,proto=132),sctp(dst=99999)")
