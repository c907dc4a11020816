"""Takes the datagrams of a filter dump apart, and notices when the dump has lost its place.

Between two datagrams the kernel remembers only how many classifiers (a priority of a chain) it has passed. If an
earlier one goes meanwhile, it carries on in the wrong one and leaves out the rest of this, without any error.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from offload_checks.tc.layout import INFO_AT, TCA_CHAIN, TCMSG
from switchdev import netlink
from switchdev.netlink import HEADER, Damaged

_LEAST_ROOM = 1024  # bytes; a datagram with less to spare may have been cut short by its next message
_BATCH = 32  # datagrams
_NEW_FILTER = struct.pack("=H", 44)
_MATCHALL = b"matchall\0"
_CLASSIFIER = slice(HEADER.size + INFO_AT, HEADER.size + TCMSG.size + 20)  # in flower's messages, up to the chain's end


T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")


class Reader(Protocol[T_co]):
    """Gathers the filters of several datagrams. Raises Damaged."""

    def add(self, datagram: bytes) -> bytes:
        """Return the last message, with its header."""

    def is_full(self) -> bool: ...
    def drain(self) -> Iterable[T_co]: ...


class Dump:
    """A classifier that happens to end with a full datagram looks `torn` too, but not at another `capacity`."""

    def __init__(self, datagrams: Iterable[bytes], capacity: int) -> None:
        self._datagrams, self._capacity = datagrams, capacity
        self.torn = False
        self.matchall_priorities: set[int] = set()  # of a terse dump, which leaves out their filters

    def through(self, reader: Reader[T]) -> Iterator[T]:
        """Raises OSError."""
        last, room = b"", self._capacity
        for datagram in self._datagrams:
            if room < max(_LEAST_ROOM, 2 * len(last)) and not _same_classifier(last, datagram):
                self.torn = True
            last, room = reader.add(datagram), self._capacity - len(datagram)
            # The kernel ends the datagram where it can't put a matchall filter tersely, and goes on behind that.
            if _MATCHALL in last and _is_filter(last):
                self.matchall_priorities.add(TCMSG.unpack_from(last, HEADER.size)[-1] >> 16)
            # An error, or the end of the dump, can only come last.
            done = not _is_filter(last) and netlink.split(last)[1]
            if done or reader.is_full():
                yield from reader.drain()
            if done:
                return


class Sorter:
    """A Reader that gives messages without their headers, in lists of one length."""

    def __init__(self) -> None:
        self._by_length: defaultdict[int, list[bytes]] = defaultdict(list)
        self._datagrams = 0

    def add(self, datagram: bytes) -> bytes:
        size, by_length = len(datagram), self._by_length
        if size % 4 or size < HEADER.size:
            raise Damaged(f"datagram of {size} bytes")
        words = memoryview(datagram).cast("I")
        start = end = length = 0
        while end < size:  # the only Python that runs for every filter, so it checks nothing that can wait
            start = end
            length = words[start >> 2] or 1
            end += length
            by_length[length].append(datagram[start + 16 : end])
        if end != size:
            raise Damaged("cut-off message")
        if not _is_filter(last := datagram[start:]):
            by_length[length].pop()
        self._datagrams += 1
        return last

    def is_full(self) -> bool:
        return self._datagrams >= _BATCH

    def drain(self) -> list[list[bytes]]:
        by_length, self._by_length, self._datagrams = self._by_length, defaultdict(list), 0
        if any(length % 4 or length < HEADER.size for length in by_length):
            raise Damaged("message of an impossible length")
        return [messages for messages in by_length.values() if messages]


def _is_filter(message: bytes) -> bool:
    return message.startswith(_NEW_FILTER, 4)


def _same_classifier(one: bytes, other: bytes) -> bool:
    """Of the messages that each starts with."""
    return one[_CLASSIFIER] == other[_CLASSIFIER] or _classifier(one) == _classifier(other)


def _classifier(message: bytes) -> tuple[bytes | None, bytes]:
    body = message[HEADER.size : netlink.number(message[:4])]
    return netlink.attributes(body, TCMSG.size).get(TCA_CHAIN), body[INFO_AT : TCMSG.size]
