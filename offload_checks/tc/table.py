"""Filters in columns.

An object for each of 200,000 filters costs more than the kernel's dump of them. Whatever must touch every row
is therefore done on whole arrays, or with iterators that run in C.
"""

import socket
import struct
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from operator import add
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from offload_checks.model.flows import Flow, cookie_from_ufid, ufid_from_cookie

COOKIE = struct.Struct("=QQ")
# ARP, LACP and LLDP belong on the CPU, and a terse dump keeps the protocol: enough to excuse them.
_CONTROL_MATCHES = {socket.htons(kind): f"eth_type({kind:#06x})" for kind in (0x0806, 0x8809, 0x88CC)}

Cookie = tuple[int, int]
Identity = tuple[int, int, int]  # the cookie and the handle
K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Columns(NamedTuple):
    cookie_head: "array[int]"
    cookie_tail: "array[int]"
    handle: "array[int]"
    info: "array[int]"  # priority and protocol
    chain: "array[int]"
    software: "array[int]"  # packets
    hardware: "array[int]"
    size: "array[int]"  # bytes


class Rows(NamedTuple):
    """What a decoder makes of some messages."""

    columns: Columns
    in_hw: bool
    skip_hw: bool


class Table(Struct, frozen=True):
    like: Flow  # what the rows have in common
    columns: Columns

    def __len__(self) -> int:
        return len(self.columns.handle)

    def cookies(self) -> Iterator[Cookie]:
        return zip(self.columns.cookie_head, self.columns.cookie_tail)

    def identities(self) -> Iterator[Identity]:
        return zip(self.columns.cookie_head, self.columns.cookie_tail, self.columns.handle)

    def packets(self) -> Sequence[int]:
        software, hardware = self.columns.software, self.columns.hardware
        if is_zero(software):
            return hardware
        return software if is_zero(hardware) else list(map(add, software, hardware))

    def flow(self, row: int) -> Flow:
        head, tail, handle, info, chain, software, hardware, size = [column[row] for column in self.columns]
        return replace(
            self.like,
            ufid=ufid_from_cookie(COOKIE.pack(head, tail)),
            packets=software + hardware,
            hardware_packets=hardware,
            bytes=size,
            chain=chain,
            match=self.like.match or _CONTROL_MATCHES.get(info & 0xFFFF),
            handle=handle,
            priority=info >> 16,
        )

    def flows(self) -> Iterator[Flow]:
        return map(self.flow, range(len(self)))

    def having(self, **common: Any) -> "Table":
        return Table(replace(self.like, **common), self.columns)

    def take(self, rows: Sequence[int]) -> "Table":
        return Table(self.like, Columns(*(array(each.typecode, map(each.__getitem__, rows)) for each in self.columns)))

    def split(self, keys: Iterable[K]) -> Iterator[tuple[K, "Table"]]:
        """Group the rows, given a key for each."""
        groups = grouped(keys, range(len(self)))
        for key, rows in groups.items():
            yield key, self if len(groups) == 1 else self.take(rows)


def identity(flow: Flow) -> Identity:
    """Of a flow that came from a table."""
    head, tail = COOKIE.unpack(cookie_from_ufid(flow.ufid or ""))
    return head, tail, flow.handle or 0


def grouped(keys: Iterable[K], values: Iterable[V]) -> dict[K, list[V]]:
    groups: defaultdict[K, list[V]] = defaultdict(list)
    for key, value in zip(keys, values):
        groups[key].append(value)
    return groups


def is_zero(column: "array[int]") -> bool:
    return column.tobytes() == bytes(len(column) * column.itemsize)


def paired(first: "array[int]", second: "array[int]") -> "array[int]":
    """A 64-bit column from two of 32 bits, in memory's order."""
    halves = first * 2
    halves[::2], halves[1::2] = first, second
    return array("Q", halves.tobytes())
