"""Filters in columns.

An object for each of 200,000 filters costs more than the kernel's dump of them. Whatever must touch every row
is therefore done on whole arrays, or with iterators that run in C.
"""

import heapq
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
from offload_checks.tc.index import Keys, gathered

COOKIE = struct.Struct("=QQ")
# ARP, LACP and LLDP belong on the CPU, and a terse dump keeps the protocol: enough to excuse them.
_CONTROL_MATCHES = {socket.htons(kind): f"eth_type({kind:#06x})" for kind in (0x0806, 0x8809, 0x88CC)}

_BLOCK = 64  # rows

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

    @property
    def keys(self) -> Keys:
        """What tells a flow from all others: its cookie and its handle."""
        return Keys(self.columns.cookie_head, self.columns.cookie_tail, self.columns.handle)

    def packets(self) -> "array[int]":
        software, hardware = self.columns.software, self.columns.hardware
        if is_zero(software):
            return hardware
        return software if is_zero(hardware) else array("Q", map(add, software, hardware))

    def flow(self, row: int) -> Flow:
        head, tail, handle, info, chain, software, hardware, size = [column[row] for column in self.columns]
        ufid = ufid_from_cookie(COOKIE.pack(head, tail))
        if self.like.layer == "ovs":  # no filter, and so without a handle or the NIC's counters
            return replace(self.like, ufid=ufid, packets=software, bytes=size)
        return replace(
            self.like,
            ufid=ufid,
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
        wanted = array("I", rows)
        return Table(self.like, Columns(*(gathered(each, wanted) for each in self.columns)))

    def split(self, keys: Iterable[K]) -> Iterator[tuple[K, "Table"]]:
        """Group the rows, given a key for each."""
        if isinstance(keys, array) and keys and keys.tobytes() == keys[:1].tobytes() * len(keys):
            yield keys[0], self
            return
        groups = grouped(keys, range(len(self)))
        for key, rows in groups.items():
            yield key, self if len(groups) == 1 else self.take(rows)


def keys_of(flows: Sequence[Flow]) -> Keys:
    """As a table has them. Each flow must have a UFID."""
    cookies = array("Q", b"".join(cookie_from_ufid(flow.ufid or "") for flow in flows))
    return Keys(cookies[::2], cookies[1::2], array("I", (flow.handle or 0 for flow in flows)))


def end_to_end(typecode: str, columns: Iterable["array[int]"]) -> "array[int]":
    return array(typecode, b"".join(columns))


def all_keys(keys: Sequence[Keys]) -> Keys:
    return (
        keys[0]
        if len(keys) == 1
        else Keys(*(end_to_end(code, (each[at] for each in keys)) for at, code in enumerate("QQI")))
    )


def grouped(keys: Iterable[K], values: Iterable[V]) -> dict[K, list[V]]:
    groups: defaultdict[K, list[V]] = defaultdict(list)
    for key, value in zip(keys, values):
        groups[key].append(value)
    return groups


def largest(count: int, column: Sequence[int]) -> list[int]:
    """The rows with the largest values. They lie in the blocks with the largest, which `max` finds far sooner."""
    if isinstance(column, array) and is_zero(column):
        return list(range(min(count, len(column))))
    starts = heapq.nlargest(count, range(0, len(column), _BLOCK), key=lambda start: max(column[start : start + _BLOCK]))
    rows = (row for start in sorted(starts) for row in range(start, min(start + _BLOCK, len(column))))
    return heapq.nlargest(count, rows, key=column.__getitem__)


def is_zero(column: "array[int]") -> bool:
    return column.tobytes() == bytes(len(column) * column.itemsize)


def paired(first: "array[int]", second: "array[int]") -> "array[int]":
    """A 64-bit column from two of 32 bits, in memory's order."""
    halves = first * 2
    halves[::2], halves[1::2] = first, second
    return array("Q", halves.tobytes())
