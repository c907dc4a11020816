"""Values and their masks, spelled as Open vSwitch spells them in a datapath flow."""

from __future__ import annotations

import socket
from collections.abc import Callable, Mapping
from typing import NamedTuple

from switchdev.netlink import Damaged, attributes, number

Attributes = Mapping[int, bytes]
Spelling = Callable[[bytes], str]

_TUNNEL_OPTIONS = {1: "geneve(...)", 2: "vxlan(gbp(...))", 3: "erspan(...)"}


class Verbatim(bytes):
    """A pasted value that is no number or address, such as one that its author has blanked out."""


class Field(NamedTuple):
    name: str  # in a datapath flow
    printed: str  # in what the tc program prints
    spell: Spelling
    size: int
    value: int  # the attribute that holds it
    mask: int | None = None

    def read(self, found: Attributes) -> str:
        if (value := found.get(self.value)) is None:
            return ""
        return value.decode() if isinstance(value, Verbatim) else masked(self.spell, value, found.get(self.mask or -1))


def mac(value: bytes) -> str:
    return value.hex(":")


def address(value: bytes) -> str:
    if len(value) not in (4, 16):
        raise Damaged(f"address of {len(value)} bytes")
    return socket.inet_ntop(socket.AF_INET if len(value) == 4 else socket.AF_INET6, value)


def decimal(value: bytes) -> str:
    """In network byte order, as is `hexadecimal`."""
    return str(int.from_bytes(value, "big"))


def hexadecimal(value: bytes) -> str:
    return _hex(int.from_bytes(value, "big"))


def native_decimal(value: bytes) -> str:
    return str(number(value))


def native_hexadecimal(value: bytes) -> str:
    return _hex(number(value))


def _hex(value: int) -> str:
    return hex(value) if value else "0"


_MASK_SPELLINGS: dict[Spelling, Spelling] = {decimal: hexadecimal, native_decimal: native_hexadecimal}


def masked(spell: Spelling, value: bytes, mask: bytes | None) -> str:
    if mask is None or not mask.strip(b"\xff"):
        return spell(value)
    return f"{spell(value)}/{_MASK_SPELLINGS.get(spell, spell)(mask)}"


def tunnel_options(nested: bytes) -> str:
    return joined(*(_TUNNEL_OPTIONS.get(kind, "") for kind in attributes(nested)))


def term(name: str, *parts: str) -> str:
    """Nothing, when there is no part."""
    inner = joined(*parts)
    return inner and f"{name}({inner})"


def joined(*parts: str) -> str:
    return ",".join(filter(None, parts))
