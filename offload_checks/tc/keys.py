"""A flower filter's keys, as the match of the datapath flow that Open vSwitch made it from.

The numbers are those of TCA_FLOWER_KEY_* in linux/pkt_cls.h. The kernel leaves out a key whose mask is zero.
"""

from collections.abc import Mapping

from offload_checks.tc.fields import (
    Spelling,
    address,
    decimal,
    hexadecimal,
    joined,
    mac,
    masked,
    native_decimal,
    native_hexadecimal,
    term,
    tunnel_options,
)
from switchdev.netlink import number

Keys = Mapping[int, bytes]
Field = tuple[str, Spelling, int, int | None]  # the name, and the attributes of the value and of its mask

ETH_DST = 4
# Keys whose values no diagnosis reads: those that `model.shape.skeleton` takes out.
ADDRESSES = frozenset({6, 10, 12, 14, 16, 18, 19, 20, 21, 23, 26, 27, 29, 31, 33, 41, 42, 57, 59, 63, 65, 77})

_ETH_TYPE, _VLAN_ETH_TYPE, _FLAGS, _ENC_OPTS, _CT_STATE, _MPLS_OPTS, _ENC_FLAGS = 8, 25, 47, 84, 91, 99, 110
_IPV6 = b"\x86\xdd"
_FRAGMENT, _FIRST = 1, 2
_CT_FLAGS = {"new": 1, "est": 2, "rel": 4, "rpl": 32, "inv": 16, "trk": 8}
_TUNNEL_FLAGS = {"df": 8, "csum": 4, "oam": 16}

_TUNNEL: tuple[Field, ...] = (
    ("tun_id", hexadecimal, 26, None),
    ("src", address, 27, 28),
    ("dst", address, 29, 30),
    ("ipv6_src", address, 31, 32),
    ("ipv6_dst", address, 33, 34),
    ("tos", hexadecimal, 80, 81),
    ("ttl", decimal, 82, 83),
    ("tp_dst", decimal, 45, 46),
)
_CONNTRACK: tuple[Field, ...] = (
    ("ct_zone", native_hexadecimal, 93, 94),
    ("ct_mark", native_hexadecimal, 95, 96),
    ("ct_label", native_hexadecimal, 97, 98),
)
_ETH: tuple[Field, ...] = (("src", mac, 6, 7), ("dst", mac, ETH_DST, 5))
_VLAN: tuple[Field, ...] = (("vid", native_decimal, 23, None), ("pcp", decimal, 24, None))
_INNER_VLAN: tuple[Field, ...] = (("vid", native_decimal, 77, None), ("pcp", decimal, 78, None))
_IP: dict[str, tuple[Field, ...]] = {
    name: (
        ("src", address, source, source + 1),
        ("dst", address, source + 2, source + 3),
        ("proto", decimal, 9, None),
        (tos, hexadecimal, 73, 74),
        (ttl, decimal, 75, 76),
    )
    for name, source, tos, ttl in (("ipv4", 10, "tos", "ttl"), ("ipv6", 14, "tclass", "hlimit"))
}
_OTHERS: dict[str, tuple[Field, ...]] = {
    "mpls": (
        ("label", native_decimal, 70, None),
        ("tc", decimal, 69, None),
        ("ttl", decimal, 67, None),
        ("bos", decimal, 68, None),
    ),
    "arp": (
        ("sip", address, 57, 58),
        ("tip", address, 59, 60),
        ("op", decimal, 61, 62),
        ("sha", mac, 63, 64),
        ("tha", mac, 65, 66),
    ),
    "tcp": (("src", decimal, 18, 35), ("dst", decimal, 19, 36)),
    "udp": (("src", decimal, 20, 37), ("dst", decimal, 21, 38)),
    "sctp": (("src", decimal, 41, 39), ("dst", decimal, 42, 40)),
    "icmp": (("type", decimal, 51, 52), ("code", decimal, 49, 50)),
    "icmpv6": (("type", decimal, 55, 56), ("code", decimal, 53, 54)),
}
_TCP_FLAGS: Field = ("tcp_flags", hexadecimal, 71, 72)


def match_text(keys: Keys, protocol: bytes) -> str:
    """`protocol` is the filter's own: the outermost Ethernet type."""
    options = tunnel_options(keys.get(_ENC_OPTS, b""))
    tunnel_flags = _signed(_TUNNEL_FLAGS, *(int.from_bytes(keys.get(_ENC_FLAGS + at, b"")) for at in (0, 1)))
    ct_state = _signed(_CT_FLAGS, *(number(keys.get(_CT_STATE + at, b"")) for at in (0, 1)))
    return joined(
        term("tunnel", *_fields(keys, _TUNNEL), options, term("flags", tunnel_flags)),
        term("ct_state", ct_state),
        *(term(field[0], _value(keys, field)) for field in _CONNTRACK),
        term("eth", *_fields(keys, _ETH)),
        _tagged(keys, protocol),
    )


def _tagged(keys: Keys, protocol: bytes) -> str:
    """All that follows the MACs. What is behind a VLAN tag goes inside `encap`."""
    innermost = keys.get(_ETH_TYPE, b"")
    name = "ipv6" if innermost == _IPV6 else "ipv4"
    text = joined(
        _eth_type(innermost),
        term(name, *_fields(keys, _IP[name]), _fragment(keys)),
        "mpls(...)" * (_MPLS_OPTS in keys),
        *(term(other, *_fields(keys, fields)) for other, fields in _OTHERS.items()),
        term("tcp_flags", _value(keys, _TCP_FLAGS)),
    )
    for tag, kind in ((_INNER_VLAN, keys.get(_VLAN_ETH_TYPE, b"")), (_VLAN, protocol)):
        if vlan := term("vlan", *_fields(keys, tag)):
            text = joined(_eth_type(kind), vlan, f"encap({text})")
    return text


def _eth_type(value: bytes) -> str:
    return value.hex() and f"eth_type(0x{value.hex()})"


def _fragment(keys: Keys) -> str:
    value, mask = (int.from_bytes(keys.get(_FLAGS + at, b"")) for at in (0, 1))
    if not mask & _FRAGMENT:
        return ""
    if not value & _FRAGMENT:
        return "frag=no"
    return "frag=yes" if not mask & _FIRST else "frag=first" if value & _FIRST else "frag=later"


def _signed(bits: Mapping[str, int], value: int, mask: int) -> str:
    return "".join("-+"[bool(value & bit)] + name for name, bit in bits.items() if mask & bit)


def _value(keys: Keys, field: Field) -> str:
    _, spell, value, mask = field
    return masked(spell, keys[value], keys.get(mask) if mask else None) if value in keys else ""


def _fields(keys: Keys, fields: tuple[Field, ...]) -> list[str]:
    return [f"{field[0]}={_value(keys, field)}" for field in fields if field[2] in keys]
