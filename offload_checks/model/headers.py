"""The addresses, protocol and ports that a flow matches, as numbers, so that two matches can be compared."""

from __future__ import annotations

import socket
from functools import lru_cache
from typing import NamedTuple

from light import regex
from ovs_flows.datapath import number

_HEADER = regex(r"(?<![a-z_])(eth|eth_type|ipv[46]|tcp|udp|sctp)\(([^()]*)\)")
_FIELD = regex(r"(?<![a-z_])(src|dst|proto)=([^,]+)")
_SET = regex(r"set\((eth|ipv[46]|tcp|udp|sctp)\(([^()]*)\)")
_NAT = regex(r"[(,]nat(?:\((src|dst)|[(,)])")
_LAYERS = {"eth": "mac", "ipv4": "ip", "ipv6": "ip", "tcp": "port", "udp": "port", "sctp": "port"}
_MAC = regex(r"[0-9a-f]{2}(?::[0-9a-f]{2}){5}")
_WIDTHS = {"eth": 48, "ipv4": 32, "ipv6": 128}
_CACHED = 1 << 14


class Bits(NamedTuple):
    value: int
    mask: int

    def overlaps(self, other: Bits) -> bool:
        return not (self.value ^ other.value) & self.mask & other.mask

    def within(self, other: Bits) -> bool:
        return self.mask & other.mask == other.mask and self.overlaps(other)


Headers = dict[str, Bits]  # by eth_type, proto, mac.src, mac.dst, ip.src, ip.dst, port.src and port.dst


def mac_number(text: str) -> int | None:
    return int(text.replace(":", ""), 16) if _MAC.fullmatch(text) else None


def _value(header: str, text: str) -> int | None:
    if header not in _WIDTHS:
        return number(text)
    if header == "eth":
        return mac_number(text)
    try:
        return int.from_bytes(socket.inet_pton(socket.AF_INET if header == "ipv4" else socket.AF_INET6, text), "big")
    except (OSError, ValueError):
        return None


@lru_cache(_CACHED)
def _bits(header: str, text: str) -> Bits | None:
    """None for a wildcard, and for a value that the text leaves out."""
    written, slash, mask_text = text.partition("/")
    value = _value(header, written)
    mask = _value(header, mask_text) if slash else (1 << _WIDTHS.get(header, 16)) - 1
    return Bits(value & mask, mask) if value is not None and mask else None


@lru_cache(_CACHED)
def headers(match: str | None) -> Headers:
    """Those of the packet inside any tunnel or VLAN tag."""
    found: dict[str, Bits | None] = {}
    for header, arguments in _HEADER.findall(match or ""):
        if header == "eth_type":
            found[header] = _bits(header, arguments)
            continue
        for name, text in _FIELD.findall(arguments):
            key, kind = (name, name) if name == "proto" else (f"{_LAYERS[header]}.{name}", header)
            found[key] = _bits(kind, text)
    return {key: bits for key, bits in found.items() if bits}


@lru_cache(_CACHED)
def rewritten(actions: str | None, surely: bool = False) -> frozenset[str]:
    """The fields that these actions may change. A bare `nat` does so only for some connections, so not `surely`."""
    text = actions or ""
    sets = ((_LAYERS[header], _FIELD.findall(arguments)) for header, arguments in _SET.findall(text))
    fields = {f"{layer}.{name}" for layer, found in sets for name, _ in found}
    for side in _NAT.findall(text):
        sides = [side] if side else [] if surely else ["src", "dst"]
        fields.update(f"{layer}.{each}" for layer in ("ip", "port") for each in sides)
    return frozenset(fields | ({"eth_type"} if "_mpls(" in text or "_vlan" in text else set()))
