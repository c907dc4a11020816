"""A datapath flow's keys. The numbers are OVS_KEY_ATTR_* of linux/openvswitch.h. Raises Unreadable."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from offload_checks.datapath.values import Unreadable, flags, known, mpls_label, u32, unpacked, vlan_tag
from offload_checks.tc.fields import Spelling, address, decimal, hexadecimal, joined, mac, masked, native_hexadecimal
from offload_checks.tc.layout import Span
from switchdev.netlink import attributes, spans

ENCAP, IN_PORT, ETHERNET, VLAN, ETH_TYPE, TUNNEL, TCP_FLAGS, RECIRC_ID, MPLS = 1, 3, 4, 5, 6, 16, 18, 20, 21
_IPV6_EXTENSIONS = 32
_FRAGMENTS = ("no", "first", "later")
_TCP_FLAGS = ("fin", "syn", "rst", "psh", "ack", "urg", "ece", "cwr", "ns", "[200]", "[400]", "[800]")


class _Field(NamedTuple):
    name: str
    at: int
    size: int
    spell: Spelling
    varies: bool = False  # `model.shape.skeleton` takes its value out


class _Header(NamedTuple):
    name: str
    size: int
    fields: tuple[_Field, ...]


def _header(name: str, size: int, *fields: tuple[str, int, int, Spelling]) -> _Header:
    varying = ("src", "dst", "sip", "tip", "sha", "tha", "tp_src")
    return _Header(name, size, tuple(_Field(*field, varies=field[0] in varying) for field in fields))


def _fragment(value: bytes) -> str:
    if value[0] >= len(_FRAGMENTS):
        raise Unreadable(f"the fragment type {value[0]}")
    return _FRAGMENTS[value[0]]


def _addresses(size: int) -> list[tuple[str, int, int, Spelling]]:
    return [("src", 0, size, address), ("dst", size, size, address)]


_PORTS = ("src", 0, 2, decimal), ("dst", 2, 2, decimal)
_ICMP = ("type", 0, 1, decimal), ("code", 1, 1, decimal)
_HEADERS = {
    ETHERNET: _header("eth", 12, ("src", 0, 6, mac), ("dst", 6, 6, mac)),
    7: _header(
        "ipv4",
        12,
        *_addresses(4),
        *(("proto", 8, 1, decimal), ("tos", 9, 1, hexadecimal), ("ttl", 10, 1, decimal), ("frag", 11, 1, _fragment)),
    ),
    8: _header(
        "ipv6",
        40,
        *_addresses(16),
        *(("label", 32, 4, hexadecimal), ("proto", 36, 1, decimal), ("tclass", 37, 1, hexadecimal)),
        *(("hlimit", 38, 1, decimal), ("frag", 39, 1, _fragment)),
    ),
    9: _header("tcp", 4, *_PORTS),
    10: _header("udp", 4, *_PORTS),
    11: _header("icmp", 2, *_ICMP),
    12: _header("icmpv6", 2, *_ICMP),
    13: _header(
        "arp",
        24,
        *(("sip", 0, 4, address), ("tip", 4, 4, address), ("op", 8, 2, decimal)),
        *(("sha", 10, 6, mac), ("tha", 16, 6, mac)),
    ),
    14: _header("nd", 28, ("target", 0, 16, address), ("sll", 16, 6, mac), ("tll", 22, 6, mac)),
    17: _header("sctp", 4, *_PORTS),
    26: _header(
        "ct_tuple4",
        16,
        *_addresses(4),
        *(("proto", 12, 1, decimal), ("tp_src", 8, 2, decimal), ("tp_dst", 10, 2, decimal)),
    ),
    27: _header(
        "ct_tuple6",
        40,
        *_addresses(16),
        *(("proto", 36, 1, decimal), ("src_port", 32, 2, decimal), ("dst_port", 34, 2, decimal)),
    ),
}
_NUMBERS = {  # each with its size
    2: ("skb_priority", 4),
    15: ("skb_mark", 4),
    19: ("dp_hash", 4),
    RECIRC_ID: ("recirc_id", 4),
    22: ("ct_state", 4),
    23: ("ct_zone", 2),
    24: ("ct_mark", 4),
    25: ("ct_label", 16),
}
_KEYS = {*_HEADERS, *_NUMBERS, ENCAP, IN_PORT, VLAN, ETH_TYPE, TUNNEL, TCP_FLAGS, MPLS, _IPV6_EXTENSIONS}

_TUNNEL_ID, _GENEVE, _VXLAN, _PAD, _GROUP_POLICY = 0, 8, 11, 14, 1
_TUNNEL_FIELDS = {
    1: _Field("src", 0, 4, address, varies=True),
    2: _Field("dst", 0, 4, address, varies=True),
    3: _Field("tos", 0, 1, hexadecimal),
    4: _Field("ttl", 0, 1, decimal),
    9: _Field("tp_src", 0, 2, decimal, varies=True),
    10: _Field("tp_dst", 0, 2, decimal),
    12: _Field("ipv6_src", 0, 16, address, varies=True),
    13: _Field("ipv6_dst", 0, 16, address, varies=True),
}
_TUNNEL_FLAGS = {7: "oam", 5: "df", 6: "csum", _TUNNEL_ID: "key"}
_TUNNEL_KEYS = {*_TUNNEL_FIELDS, *_TUNNEL_FLAGS, _GENEVE, _VXLAN, _PAD}


def match_text(key: bytes, mask: bytes, ports: Mapping[int, str]) -> str:
    values, masks = known(key, _KEYS, "a key"), attributes(mask)
    terms = [
        f"in_port({in_port(value, masks.get(kind), ports)})"
        if kind == IN_PORT
        else term(kind, value, masks.get(kind, b"" if kind in (ENCAP, TUNNEL) else bytes(len(value))))
        for kind, value in values.items()
    ]
    if ETH_TYPE in masks and ETH_TYPE not in values:  # an 802.2 frame
        terms.append(f"eth_type(0/0x{masks[ETH_TYPE].hex()})")
    return ",".join(terms)


def in_port(value: bytes | None, mask: bytes | None, ports: Mapping[int, str]) -> str:
    if u32(mask) != 0xFFFFFFFF:
        raise Unreadable("an input port that is not matched")
    return ports.get(u32(value)) or str(u32(value))


def term(kind: int, value: bytes, mask: bytes | None, wildcards: bool = True) -> str:
    """Without `wildcards`, the fields whose mask is zero are left out, as in an action."""
    if kind == TUNNEL:
        return f"tunnel({_tunnel(value, mask)})"
    if kind == ENCAP:
        if value and not mask:
            raise Unreadable("what is behind a tag, without its mask")
        return f"encap({match_text(value, mask or b'', {}) if value else ''})"
    if mask is not None and len(mask) != len(value):
        raise Unreadable(f"key {kind}, with a mask of another size")
    if header := _HEADERS.get(kind):
        _require(value, header.size)
        return f"{header.name}({joined(*(_field(field, value, mask, wildcards) for field in header.fields))})"
    if kind in _NUMBERS:
        name, size = _NUMBERS[kind]
        return f"{name}({masked(native_hexadecimal, _require(value, size), mask)})"
    return _odd_term(kind, value, mask if mask and mask.strip(b"\xff") else None)


def _odd_term(kind: int, value: bytes, mask: bytes | None) -> str:
    """The mask is None where it is exact."""
    if kind == MPLS and value:
        entries, masks = (unpacked(f"!{len(value) // 4}I", each) for each in (value, mask or value))
        return f"mpls({','.join(mpls_label(entry, bits if mask else None) for entry, bits in zip(entries, masks))})"
    (number,), (bits,) = unpacked("!H", value), unpacked("!H", mask or b"\xff\xff")
    if kind == ETH_TYPE:
        return f"eth_type({number:#06x}{f'/{bits:#06x}' if mask else ''})"
    if kind == VLAN:
        return f"vlan({vlan_tag(number, bits)})"
    if kind == TCP_FLAGS:
        return f"tcp_flags({flags(_TCP_FLAGS, number, bits)})"
    if kind == _IPV6_EXTENSIONS:  # Open vSwitch has no name for it
        return f"key{kind}({value.hex(' ')}/{(mask or bytes([255, 255])).hex(' ')})"
    raise Unreadable(f"key {kind}")


def _require(value: bytes, size: int) -> bytes:
    unpacked(f"{size}x", value)
    return value


def _field(field: _Field, values: bytes, masks: bytes | None, wildcards: bool = True) -> str:
    name, at, size, spell, _ = field
    value, mask = values[at : at + size], masks[at : at + size] if masks else None
    if mask is not None and not any(mask) and (name == "frag" or not wildcards):
        return ""
    if name == "frag" and mask not in (None, b"\xff"):
        raise Unreadable("a partly matched fragment type")
    if name == "label" and mask and int.from_bytes(mask, "big") & 0xFFFFF == 0xFFFFF:
        mask = None
    return f"{name}={masked(spell, value, mask)}"


def _tunnel(key: bytes, mask: bytes | None) -> str:
    values, masks = known(key, _TUNNEL_KEYS, "a tunnel"), None if mask is None else attributes(mask)
    parts = []
    for kind, value in values.items():
        bits = None if masks is None else _require(masks.get(kind, bytes(len(value))), len(value))
        if field := _TUNNEL_FIELDS.get(kind):
            parts.append(_field(field, _require(value, field.size), bits))
        elif kind == _TUNNEL_ID:
            partly = f"/{hexadecimal(bits)}" if bits and bits.strip(b"\xff") else ""
            parts.append(f"tun_id={unpacked('!Q', value)[0]:#x}{partly}")
        elif kind == _GENEVE:
            parts.append(f"geneve({''.join(_geneve_options(value, bits))})")
        elif kind == _VXLAN:
            parts.append(f"vxlan({_group_policy(value, bits)})")
    bit = {kind: 1 << position for position, kind in enumerate(_TUNNEL_FLAGS)}
    matched = None
    if masks is not None:  # the kernel can't say that the key must be absent
        matched = sum(bit[kind] for kind in bit if kind in (values if kind == _TUNNEL_ID else masks))
    state = flags(list(_TUNNEL_FLAGS.values()), sum(bit[kind] for kind in bit if kind in values), matched)
    return ",".join([*parts, f"flags({state})"])


def _geneve_options(options: bytes, masks: bytes | None) -> Iterator[str]:
    masks = masks or b"\xff" * len(options)
    while options:
        size = 4 * (options[3] & 0x1F) if len(options) >= 4 else 0
        data, data_mask = _require(options[: 4 + size], 4 + size)[4:], masks[4 : 4 + size]
        size_mask = 0xFF if masks[3] & 0x1F == 0x1F else masks[3] & 0x1F
        yield "{{class={},type={},len={}{}}}".format(
            masked(hexadecimal, options[:2], masks[:2]),
            masked(hexadecimal, options[2:3], masks[2:3]),
            masked(decimal, bytes([size]), bytes([size_mask])),
            f",{masked(hexadecimal, data, data_mask)}" if data else "",
        )
        options, masks = options[4 + size :], masks[4 + size :]


def _group_policy(options: bytes, masks: bytes | None) -> str:
    value = u32(known(options, {_GROUP_POLICY}, "VXLAN").get(_GROUP_POLICY)).to_bytes(4, "big")
    mask = None if masks is None else u32(attributes(masks).get(_GROUP_POLICY)).to_bytes(4, "big")
    fields = _Field("id", 2, 2, decimal), _Field("flags", 1, 1, hexadecimal)
    return f"gbp({','.join(_field(field, value, mask) for field in fields)})"


def varying(message: bytes, start: int, end: int) -> Iterator[Span]:
    """Where the keys of flows with one outline may differ."""
    for kind, first, last in spans(message, start, end):
        if kind == ENCAP:
            yield from varying(message, first, last)
        elif kind == TUNNEL:
            for part, at, limit in spans(message, first, last):
                if part == _TUNNEL_ID or (part in _TUNNEL_FIELDS and _TUNNEL_FIELDS[part].varies):
                    yield at, limit
        elif kind in _HEADERS and last - first == _HEADERS[kind].size:
            for name, at, size, _, varies in _HEADERS[kind].fields:
                if (kind, name) == (ETHERNET, "dst"):
                    if not message[first + at] & 1:  # a group address tells a flood
                        yield first + at + 1, first + at + size
                elif varies:
                    yield first + at, first + at + size
