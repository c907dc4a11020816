"""Keyed, one-to-one stand-ins for MAC and IP addresses.

Two addresses that share their first N bits get stand-ins that share their first N bits, so subnets and
masked matches still line up. What says how a packet is treated (multicast, broadcast, link-local) is kept.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_MAC = r"[0-9a-f]{2}(?::[0-9a-f]{2}){5}"
_IPV6 = rf"(?:[0-9a-f]{{0,4}}:){{2,8}}(?:{_IPV4}|[0-9a-f]{{0,4}})"
_ADDRESS = re.compile(
    rf"(?<![0-9a-z])(?:"
    rf"(?P<mac>{_MAC})(?!:?[0-9a-f])(?:/(?P<mac_mask>{_MAC}))?"
    rf"|(?P<v6>{_IPV6})(?![0-9a-z])(?:/(?P<v6_mask>{_IPV6}|\d{{1,3}}))?"
    rf"|(?P<v4>{_IPV4})(?!\d)(?:/(?P<v4_mask>{_IPV4}|\d{{1,2}}))?"
    rf")",
    re.IGNORECASE,
)
# All but the last octet of the MACs that IEEE 802.1, Cisco, and IPv4's and IPv6's own protocols send to.
_PROTOCOL_GROUPS = (0x0180C20000, 0x01000CCCCC, 0x01005E0000, 0x3333000000, 0x3333000100)
_UNICAST_OCTETS = tuple(octet for octet in range(1, 224) if octet not in (127, 169))


Rest = Callable[[str], str]


def is_mask(value: int) -> bool:
    """Whether its bits that are set stand in one run."""
    return not value & (value + (value & -value))


def without_addresses(text: str) -> str:
    return _substitute(text, lambda _: " ", str)


def _substitute(text: str, stand_in: Callable[[re.Match[str]], str], rest: Rest) -> str:
    parts, done, position = [], 0, 0
    while found := _ADDRESS.search(text, position):
        if found["v6"] and not _ipv6_in(found["v6"]):
            # Not IPv6 after all (a time, a PCI address), but another kind of address may follow its first colon.
            position = text.index(":", found.start()) + 1
            continue
        parts += [rest(text[done : found.start()]), stand_in(found)]
        done = position = found.end()
    return "".join([*parts, rest(text[done:])])


def _ipv6_in(text: str) -> str:
    """Punctuation can add a colon at either end: "peer:2001:db8::1: no route"."""
    for core in (text, text.removesuffix(":"), text.removeprefix(":"), text.strip(":")):
        with suppress(ValueError):
            IPv6Address(core)
            return core
    return ""


class Addresses:
    def __init__(self, key: bytes) -> None:
        self._key = key
        # One cycle through them all, so that no unicast address keeps its first octet or lands in a special range.
        order = sorted(_UNICAST_OCTETS, key=lambda octet: self.digest(f"octet {octet}"))
        self._first_octet = dict(zip(order, [*order[1:], order[0]]))

    def digest(self, text: str) -> bytes:
        return hashlib.blake2b(text.encode(errors="replace"), key=self._key).digest()

    def replace(self, text: str, rest: Rest = str) -> str:
        """`rest` rewrites all that is no address."""
        return _substitute(text, lambda found: self._stand_in(found, rest), rest)

    def digits(self, text: str) -> str:
        """Other digits in the same places, for a number or bytes that may spell an address. A mask stays."""
        if not re.search("[1-9a-eA-E]", text):
            return text
        alphabet = "123456789" if text.isdecimal() else "0123456789abcdef"
        stream = hashlib.shake_256(self._key + text.lower().encode()).digest(len(text))
        return "".join(alphabet[new % len(alphabet)] if old.isalnum() else old for old, new in zip(text, stream))

    def mac(self, value: int) -> int:
        if value in (0, 2**48 - 1) or value >> 8 in _PROTOCOL_GROUPS:
            return value
        if value >> 24 == 0x01005E:
            return self._scramble(value, 48, keep=25)
        if value >> 32 == 0x3333:
            return self._scramble(value, 48, keep=24)
        # The first octet holds the group and local bits.
        return self._scramble(value, 48, keep=8)

    def ipv4(self, value: int) -> int:
        first = value >> 24
        if first in self._first_octet:
            return self._first_octet[first] << 24 | self._scramble(value, 32, keep=8) & 0xFFFFFF
        if first in (0, 127) or (first >= 240 and is_mask(value)) or value >> 8 == 0xE00000:
            return value
        return self._scramble(value, 32, keep=16 if value >> 16 == 0xA9FE else 8)

    def ipv6(self, value: int) -> int:
        if value < 2**24 or (value >> 120 == 0xFF and value & (2**112 - 1) < 2**24):
            return value
        if value >> 32 == 0xFFFF:
            return 0xFFFF << 32 | self.ipv4(value & 0xFFFFFFFF)
        if value >> 24 == 0xFF02 << 88 | 0x1FF:  # solicited-node
            return self._scramble(value, 128, keep=104)
        if value >> 120 == 0xFF:
            return self._scramble(value, 128, keep=16)
        return self._scramble(value, 128, keep=64 if value >> 64 == 0xFE80 << 48 else 8)

    def _scramble(self, value: int, width: int, keep: int) -> int:
        """Flip each bit after the first `keep` by a keyed function of the bits before it."""
        flips = 1  # the first always, so that no address stands in for itself
        for position in range(keep + 1, width):
            flips = flips << 1 | self.digest(f"{width} {position} {value >> width - position}")[0] & 1
        return value ^ flips

    def _stand_in(self, found: re.Match[str], rest: Rest) -> str:
        if found["mac"]:
            value = self.mac(int(found["mac"].replace(":", ""), 16))
            if mask := found["mac_mask"]:
                value &= int(mask.replace(":", ""), 16)
            return value.to_bytes(6, "big").hex(":") + (f"/{mask}" if mask else "")
        if found["v4"]:
            return self._ip(IPv4Address(found["v4"]), found["v4_mask"], rest)
        before, core, after = found["v6"].partition(_ipv6_in(found["v6"]))
        return before + self._ip(IPv6Address(core), found["v6_mask"], rest) + after

    def _ip(self, address: IPv4Address | IPv6Address, mask: str | None, rest: Rest) -> str:
        family, width = type(address), address.max_prefixlen
        value = self.ipv4(int(address)) if address.version == 4 else self.ipv6(int(address))
        if mask is None:
            return str(family(value))
        try:
            bits = int(family(mask)) if not mask.isdigit() else 2**width - 2 ** max(width - int(mask), 0)
        except ValueError:
            return f"{family(value)}/{self.replace(mask, rest)}"
        holes = ~bits & (2**width - 1)
        if holes & (holes + 1) and int(address) & holes:
            return f"{family(value)}/{self.replace(mask, rest)}"  # a second address, not a mask
        # A network stays a network; an interface's address keeps its host bits.
        return f"{family(value if int(address) & holes else value & bits)}/{mask}"
