"""A filter's keys and actions in OVS's words. The lab holds these against OVS's own text."""

import socket
import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offload_checks.model.shape import skeleton
from offload_checks.tc.describe import Describer
from switchdev.netlink import Damaged
from switchdev.netlink import attribute as attr
from tests.unit.tc_messages import DONE, datagram, flower, length_check, other, parameters, pedit, redirect, u32

PIPE, JUMP, GOTO = 3, 1 << 28, 2 << 28
LOOPBACK = socket.if_indextoname(1)
ip = socket.inet_aton


def outlines(messages):
    sieve = Describer().sieve
    sieve.add(datagram(messages) + DONE)
    return [sieve.kinds[kind] for kind in sieve.drain()[0].kinds]


def decode(*actions, keys=None):
    return Describer().decode(flower(*actions or [redirect()], keys=keys))


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        (
            {8: b"\x08\x00", 9: b"\x11", 12: ip("10.1.0.0"), 13: ip("255.255.0.0"), 21: b"\0\x35", 38: b"\xff\xff"},
            "eth_type(0x0800),ipv4(dst=10.1.0.0/255.255.0.0,proto=17),udp(dst=53)",
        ),
        ({8: b"\x08\x00", 47: (1).to_bytes(4, "big"), 48: (3).to_bytes(4, "big")}, "eth_type(0x0800),ipv4(frag=later)"),
        ({8: b"\x86\xdd", 9: b":", 55: b"\x87", 56: b"\xff"}, "eth_type(0x86dd),ipv6(proto=58),icmpv6(type=135)"),
        ({23: struct.pack("=H", 10), 8: b"\x08\x06"}, "eth_type(0x0800),vlan(vid=10),encap(eth_type(0x0806))"),
        (
            {
                26: (5).to_bytes(4, "big"),
                45: (4789).to_bytes(2, "big"),
                110: (8).to_bytes(4, "big"),
                111: (12).to_bytes(4, "big"),
            },
            "tunnel(tun_id=0x5,tp_dst=4789,flags(+df-csum))",
        ),
        (
            {91: struct.pack("=H", 24), 92: struct.pack("=H", 25), 95: u32(1), 96: u32(1)},
            "ct_state(-new+inv+trk),ct_mark(0x1/0x1)",
        ),
    ],
)
def test_keys(keys, text):
    assert decode(keys=keys).match == text


@pytest.mark.parametrize(
    ("actions", "text"),
    [
        ([other("vlan", (2, parameters(PIPE, 1))), redirect(port=2**31)], f"pop_vlan,if{2**31}"),
        (
            [other("ct", (3, struct.pack("=H", 25)), (4, struct.pack("=H", 7)), (9, ip("192.0.2.3")))],
            "ct(commit,zone=7,nat(src=192.0.2.3))",
        ),
        ([other("ct"), other("gact", (2, parameters(GOTO | 0x2A)))], "ct,recirc(0x2a)"),
        (
            [pedit((1, 0, "00000000", "02000000"), (1, 4, "0000ffff", "00090000"), (2, 0, "fffcffff", "00010000"))],
            "set(eth(dst=02:00:00:00:00:09)),set(ipv4(tos=0x1/0x3))",
        ),
        (
            [
                other(
                    "tunnel_key",
                    (2, parameters(PIPE, 1)),
                    (7, (5).to_bytes(4, "big")),
                    (4, ip("192.0.2.9")),
                    (10, b"\0"),
                )
            ],
            "set(tunnel(tun_id=0x5,dst=192.0.2.9,flags(csum|key)))",
        ),
        (
            [length_check(JUMP | 2), other("gact", (2, parameters(2))), redirect()],
            f"check_pkt_len(size=1400,gt(drop),le({LOOPBACK}))",
        ),
        ([length_check(JUMP | 1, verdict=4), redirect()], f"check_pkt_len(size=1400,gt(drop),le({LOOPBACK}))"),
        (
            [other("ct"), length_check(JUMP | 3), other("vlan", (2, parameters(JUMP | 4, 1))), other("ct"), redirect()],
            f"ct,check_pkt_len(size=1400,gt(pop_vlan),le(ct)),{LOOPBACK}",
        ),
        ([other("police", (1, bytes(56))), other("csum"), other("ife")], "meter(...),ife()"),
    ],
)
def test_actions(actions, text):
    assert decode(*actions).actions == text


macs = st.builds(bytes.__add__, st.sampled_from([b"\x02", b"\x01", b"\xff"]), st.binary(min_size=5, max_size=5))
filters = st.tuples(
    st.fixed_dictionaries({4: macs, 12: st.binary(min_size=4, max_size=4), 9: st.sampled_from([b"\x06", b"\x11"])}),
    st.integers(1, 2),
    st.integers(0, 2**33),
    st.integers(0, 1),
)


@given(st.lists(filters, min_size=2, max_size=30))
def test_a_shared_outline_is_each_filters_own_text_without_its_addresses(listed):
    messages = [
        flower(redirect(port, row, packets=packets, cookie=u32(row) * 4), handle=row, chain=chain, keys=keys)
        for row, (keys, port, packets, chain) in enumerate(listed, 1)
    ]
    exact = map(Describer().decode, messages)
    assert outlines(messages) == [text._replace(match=skeleton(text.match)) for text in exact]


def test_filters_that_differ_in_addresses_and_counters_are_decoded_once(decoder):
    messages = [
        flower(redirect(index=row, packets=row, cookie=u32(row) * 4), handle=row, keys={4: b"\x02\0" + u32(row)})
        for row in range(1, 9)
    ]
    found = outlines(messages)
    assert (len(found), len(set(map(id, found)))) == (8, 1)


def test_every_changed_byte_gives_a_text_or_is_called_damaged(decoder):
    edit = pedit((2, 12, "00000000", "0a000001"))
    whole = flower(length_check(JUMP | 1), edit, redirect(), keys={4: bytes(6), 12: bytes(4), 84: attr(1, b"")})
    described = 0
    for at in range(len(whole)):
        for byte in (0, 5, 255):
            with suppress(Damaged):
                described += len(outlines([whole[:at] + bytes([byte]) + whole[at + 1 :]]))
    assert len(whole) < described < 3 * len(whole)
