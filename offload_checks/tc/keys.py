"""A flower filter's keys, as the match of the datapath flow that Open vSwitch made it from.

The numbers are those of TCA_FLOWER_KEY_* in linux/pkt_cls.h. The kernel leaves out a key whose mask is zero.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Literal

from offload_checks.tc.fields import (
    Attributes,
    Field,
    address,
    decimal,
    hexadecimal,
    joined,
    mac,
    native_decimal,
    native_hexadecimal,
    term,
    tunnel_options,
)

Flags = Mapping[str, bool]  # those that are matched, each with the state that it must have

ETH_DST = 4
# Keys whose values no diagnosis reads: those that `model.shape.skeleton` takes out.
ADDRESSES = frozenset({6, 10, 12, 14, 16, 18, 19, 20, 21, 23, 26, 27, 29, 31, 33, 41, 42, 57, 59, 63, 65, 77})

ETH_TYPE, VLAN_ETH_TYPE, TUNNEL_OPTIONS, MPLS_STACK = 8, 25, 84, 99
_IPV6 = b"\x86\xdd"
_FRAGMENT_FLAGS = {"frag": 1, "firstfrag": 2}
_CT_FLAGS = {"new": 1, "est": 2, "rel": 4, "rpl": 32, "inv": 16, "trk": 8}
_TUNNEL_FLAGS = {"df": 8, "csum": 4, "oam": 16}
_FLAGS = {47: _FRAGMENT_FLAGS, 91: _CT_FLAGS, 110: _TUNNEL_FLAGS}  # by attribute; the next one holds the mask

_TUNNEL = (
    Field("tun_id", "enc_key_id", hexadecimal, 4, 26),
    Field("src", "enc_src_ip", address, 4, 27, 28),
    Field("dst", "enc_dst_ip", address, 4, 29, 30),
    Field("ipv6_src", "enc_src_ip", address, 16, 31, 32),
    Field("ipv6_dst", "enc_dst_ip", address, 16, 33, 34),
    Field("tos", "enc_tos", hexadecimal, 1, 80, 81),
    Field("ttl", "enc_ttl", decimal, 1, 82, 83),
    Field("tp_dst", "enc_dst_port", decimal, 2, 45, 46),
)
_CONNTRACK = (
    Field("ct_zone", "ct_zone", native_hexadecimal, 2, 93, 94),
    Field("ct_mark", "ct_mark", native_hexadecimal, 4, 95, 96),
    Field("ct_label", "ct_label", native_hexadecimal, 16, 97, 98),
)
_ETH = Field("src", "src_mac", mac, 6, 6, 7), Field("dst", "dst_mac", mac, 6, ETH_DST, 5)
_VLAN = Field("vid", "vlan_id", native_decimal, 2, 23), Field("pcp", "vlan_prio", decimal, 1, 24)
_INNER_VLAN = Field("vid", "cvlan_id", native_decimal, 2, 77), Field("pcp", "cvlan_prio", decimal, 1, 78)
_IP = {
    name: (
        Field("src", "src_ip", address, size, source, source + 1),
        Field("dst", "dst_ip", address, size, source + 2, source + 3),
        Field("proto", "ip_proto", decimal, 1, 9),
        Field(tos, "ip_tos", hexadecimal, 1, 73, 74),
        Field(ttl, "ip_ttl", decimal, 1, 75, 76),
    )
    for name, size, source, tos, ttl in (("ipv4", 4, 10, "tos", "ttl"), ("ipv6", 16, 14, "tclass", "hlimit"))
}
_MPLS = (
    Field("label", "mpls_label", native_decimal, 4, 70),
    Field("tc", "mpls_tc", decimal, 1, 69),
    Field("ttl", "mpls_ttl", decimal, 1, 67),
    Field("bos", "mpls_bos", decimal, 1, 68),
)
_ARP = (
    Field("sip", "arp_sip", address, 4, 57, 58),
    Field("tip", "arp_tip", address, 4, 59, 60),
    Field("op", "arp_op", decimal, 1, 61, 62),
    Field("sha", "arp_sha", mac, 6, 63, 64),
    Field("tha", "arp_tha", mac, 6, 65, 66),
)
_TCP_FLAGS = Field("tcp_flags", "tcp_flags", hexadecimal, 2, 71, 72)
# tc prints these under the same names for each protocol, and the kernel has attributes of their own for each.
TRANSPORT_FIELDS = {
    "tcp": (Field("src", "src_port", decimal, 2, 18, 35), Field("dst", "dst_port", decimal, 2, 19, 36)),
    "udp": (Field("src", "src_port", decimal, 2, 20, 37), Field("dst", "dst_port", decimal, 2, 21, 38)),
    "sctp": (Field("src", "src_port", decimal, 2, 41, 39), Field("dst", "dst_port", decimal, 2, 42, 40)),
    "icmp": (Field("type", "icmp_type", decimal, 1, 51, 52), Field("code", "icmp_code", decimal, 1, 49, 50)),
    "icmpv6": (Field("type", "icmp_type", decimal, 1, 55, 56), Field("code", "icmp_code", decimal, 1, 53, 54)),
}
FIELDS = (*_TUNNEL, *_CONNTRACK, *_ETH, *_VLAN, *_INNER_VLAN, *_IP["ipv4"], *_IP["ipv6"], *_MPLS, *_ARP, _TCP_FLAGS)


def matched_flags(keys: Attributes) -> Flags:
    flags: dict[str, bool] = {}
    for at, bits in _FLAGS.items():
        order: Literal["little", "big"] = sys.byteorder if bits is _CT_FLAGS else "big"
        value, mask = (int.from_bytes(keys.get(key, b""), order) for key in (at, at + 1))
        flags |= {name: bool(value & bit) for name, bit in bits.items() if mask & bit}
    return flags


def match_text(keys: Attributes, flags: Flags, protocol: bytes) -> str:
    """`protocol` is the filter's own: the outermost Ethernet type."""
    options = tunnel_options(keys.get(TUNNEL_OPTIONS, b""))
    return joined(
        term("tunnel", *_fields(keys, _TUNNEL), options, term("flags", _signed(_TUNNEL_FLAGS, flags))),
        term("ct_state", _signed(_CT_FLAGS, flags)),
        *(term(field.name, field.read(keys)) for field in _CONNTRACK),
        term("eth", *_fields(keys, _ETH)),
        _tagged(keys, flags, protocol),
    )


def located(match: str, chain: int, port: str | None) -> str:
    """The match with the filter's chain and device, which are keys of a datapath flow and not of a filter."""
    return joined(f"recirc_id({hex(chain) if chain else 0})", term("in_port", port or ""), match)


def _tagged(keys: Attributes, flags: Flags, protocol: bytes) -> str:
    """All that follows the MACs. What is behind a VLAN tag goes inside `encap`."""
    innermost = keys.get(ETH_TYPE, b"")
    name = "ipv6" if innermost == _IPV6 else "ipv4"
    text = joined(
        _eth_type(innermost),
        term(name, *_fields(keys, _IP[name]), _fragment(flags)),
        "mpls(...)" if MPLS_STACK in keys else term("mpls", *_fields(keys, _MPLS)),
        term("arp", *_fields(keys, _ARP)),
        *(term(transport, *_fields(keys, fields)) for transport, fields in TRANSPORT_FIELDS.items()),
        term("tcp_flags", _TCP_FLAGS.read(keys)),
    )
    for tag, kind in ((_INNER_VLAN, keys.get(VLAN_ETH_TYPE, b"")), (_VLAN, protocol)):
        if vlan := term("vlan", *_fields(keys, tag)):
            text = joined(_eth_type(kind), vlan, f"encap({text})")
    return text


def _eth_type(value: bytes) -> str:
    return value.hex() and f"eth_type(0x{value.hex()})"


def _fragment(flags: Flags) -> str:
    if flags.get("frag") or flags.get("firstfrag"):
        return {True: "frag=first", False: "frag=later", None: "frag=yes"}[flags.get("firstfrag")]
    return "frag=no" if "frag" in flags else ""


def _signed(names: Iterable[str], flags: Flags) -> str:
    return "".join("-+"[flags[name]] + name for name in names if name in flags)


def _fields(keys: Attributes, fields: Iterable[Field]) -> list[str]:
    return [f"{field.name}={field.read(keys)}" for field in fields if field.value in keys]
