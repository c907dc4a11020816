"""What keys and actions share: a strict reading of attributes, and Open vSwitch's spelling of flags and numbers."""

from __future__ import annotations

import struct
from collections.abc import Container, Iterator, Sequence
from typing import Any

from switchdev.netlink import spans


class Unreadable(Exception):
    """The flows must be asked of Open vSwitch, mostly because one holds something that is not spelled here."""


def listed(data: bytes) -> Iterator[tuple[int, bytes]]:
    return ((kind, data[start:end]) for kind, start, end in spans(data, 0, len(data)))


def known(data: bytes, kinds: Container[int], what: str) -> dict[int, bytes]:
    """The attributes, in their order. None may be unknown, or come twice."""
    found = {}
    for kind, value in listed(data):
        if kind not in kinds or kind in found:
            raise Unreadable(f"attribute {kind} of {what}")
        found[kind] = value
    return found


def unpacked(layout: str, data: bytes | None) -> tuple[Any, ...]:
    if data is None or len(data) != struct.calcsize(layout):
        raise Unreadable(f"a value of {len(data or b'')} bytes in place of {struct.calcsize(layout)}")
    return struct.unpack(layout, data)


def u32(data: bytes | None) -> int:
    return int(unpacked("=I", data)[0])


def u16(data: bytes | None) -> int:
    return int(unpacked("=H", data)[0])


def flags(names: Sequence[str], value: int, mask: int | None = None, separator: str = "|") -> str:
    """`names` are by bit. Flags that are all matched are listed without signs."""
    full = (1 << len(names)) - 1
    if value & ~full:
        raise Unreadable(f"the flags {value:#x}")
    if mask is None or mask & full == full:
        return separator.join(name for bit, name in enumerate(names) if value >> bit & 1) or "0"
    return "".join("-+"[value >> bit & 1] + name for bit, name in enumerate(names) if mask >> bit & 1) or "0/0"


def vlan_tag(tci: int, mask: int = 0xFFFF) -> str:
    vid = f"vid={tci & 0xFFF}" + ("" if mask & 0xFFF == 0xFFF else f"/{mask & 0xFFF:#x}")
    pcp = f"pcp={tci >> 13}" + ("" if mask >> 13 == 7 else f"/{mask >> 13:#x}")
    return f"{vid},{pcp}" + ("" if tci & 0x1000 else ",cfi=0")


def mpls_label(entry: int, mask: int | None = None) -> str:
    def parts(word: int) -> tuple[int, int, int, int]:
        return word >> 12, word >> 9 & 7, word & 0xFF, word >> 8 & 1

    if mask is None:
        return "label={},tc={},ttl={},bos={}".format(*parts(entry))
    return "label={0}/{4:#x},tc={1}/{5:x},ttl={2}/{6:#x},bos={3}/{7:x}".format(*parts(entry), *parts(mask))
