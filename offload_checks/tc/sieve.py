"""Sorts the flows of a full dump into kinds, so that only one message of each kind need be decoded.

A stencil covers the bytes in which the flows of a kind may differ, such as addresses and counters. It covers no
attribute's header, so a message that agrees with an example in all other bytes has that example's layout too.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from array import array
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from offload_checks.tc import native
from offload_checks.tc.index import Keys
from offload_checks.tc.layout import LAYOUTS_PER_LENGTH, UFID_SIZE, Span, picker
from switchdev.netlink import FIRST_FAMILY_TYPE, HEADER, Damaged, number

K = TypeVar("K", bound=Hashable)

MOST_EXAMPLES = 1 << 14  # half of native.c's places
_ROW = struct.Struct("=16s16s4sI")  # the cookie, packets and bytes, the handle and the kind
_LENGTH = struct.Struct("=I")
_ROWS_AT_ONCE = 256


class Stencil(NamedTuple):
    """Places in a message without its header. An offset of 0 stands for a value that the message lacks."""

    length: int
    varying: tuple[Span, ...]  # in order
    cookie: int
    handle: int = 0
    counters: int = 0  # packets and then bytes, of 64 bits each


class Sifted(NamedTuple):
    keys: Keys  # the cookie's halves and the handle
    packets: array[int]
    size: array[int]
    kinds: array[int]  # positions in `Sieve.kinds`


class Sieve(Generic[K]):
    """A `datagrams.Reader` that gives all its rows at the end. What it has learnt serves the next dump too."""

    def __init__(self, learn: Callable[[bytes], tuple[Stencil, K] | None]) -> None:
        """`learn` decodes a message of a kind that is new, and returns None for one that is to be left out."""
        self._learn, self._examples = learn, _examples()
        self._numbers: dict[K, int] = {}
        self._rows = bytearray()
        self.kinds: list[K | None] = [None]  # so that 0 is no kind's number

    def add(self, datagram: bytes) -> bytes:
        start, size = 0, len(datagram)
        while True:
            start = self._examples.sift(datagram, start, self._rows)
            length = number(datagram[start : start + 4])
            if length < HEADER.size or length % 4 or start + length > size:
                raise Damaged(f"message of {length} bytes")
            if number(datagram[start + 4 : start + 6]) >= FIRST_FAMILY_TYPE:
                self.add_message(datagram[start + HEADER.size : start + length])
            if start + length == size:
                return datagram[start:]
            start += length

    def add_message(self, message: bytes) -> None:
        if self._examples.recognise(message, self._rows) or not (lesson := self._learn(message)):
            return
        stencil, kind = lesson
        if (
            max(stencil.cookie + UFID_SIZE, stencil.handle + 4, stencil.counters + 16) > len(message)
            or len(message) % 4
        ):
            raise Damaged("cut-off flow")
        if kind not in self._numbers:
            self._numbers[kind] = len(self.kinds)
            self.kinds.append(kind)
        if self._examples.count >= MOST_EXAMPLES:
            self._examples = _examples()
        self._examples.teach(stencil, message, self._numbers[kind])
        self._rows += _row(stencil, message, self._numbers[kind])

    def is_full(self) -> bool:
        return False

    def drain(self) -> list[Sifted]:
        rows, self._rows = self._rows, bytearray()
        wide, narrow = array("Q", rows), array("I", rows)
        return [Sifted(Keys(wide[::5], wide[1::5], narrow[8::10]), wide[2::5], wide[3::5], narrow[9::10])]


def _row(stencil: Stencil, message: bytes, kind: int) -> bytes:
    _, _, cookie, handle, counters = stencil
    counted, named = (
        message[counters : counters + 16] if counters else b"",
        message[handle : handle + 4] if handle else b"",
    )
    return _ROW.pack(message[cookie : cookie + UFID_SIZE], counted, named, kind)


def _kept(stencil: Stencil) -> list[Span]:
    starts, ends = zip((0, 0), *stencil.varying, (stencil.length, 0))
    return [(start, end) for start, end in zip(ends, starts[1:]) if start < end]


class _InPython:
    def __init__(self) -> None:
        self.count = 0
        self._by_length: dict[int, dict[Stencil, tuple[struct.Struct, dict[tuple[bytes, ...], int]]]] = {}

    def teach(self, stencil: Stencil, message: bytes, kind: int) -> None:
        known = self._by_length.setdefault(stencil.length, {})
        if stencil not in known:
            if len(known) >= LAYOUTS_PER_LENGTH:
                del known[next(iter(known))]
            known[stencil] = picker(_kept(stencil)), {}
        rest, kinds = known[stencil]
        kinds[rest.unpack_from(message)] = kind
        self.count += 1

    def recognise(self, message: bytes, rows: bytearray) -> bool:
        for stencil, (rest, kinds) in self._by_length.get(len(message), {}).items():
            if kind := kinds.get(rest.unpack_from(message)):
                rows += _row(stencil, message, kind)
                return True
        return False

    def sift(self, datagram: bytes, start: int, rows: bytearray) -> int:
        """Add a row for each message. Return where it stopped: at the last, or at one that it does not know."""
        size, length_at = len(datagram), _LENGTH.unpack_from
        while start + HEADER.size <= size:
            end: int = start + length_at(datagram, start)[0]
            if end >= size or not self.recognise(datagram[start + HEADER.size : end], rows):
                break
            start = end
        return start


class _InC:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.count, self._library = 0, library
        self._memory = mmap.mmap(-1, library.inhw_sieve_size(), mmap.MAP_PRIVATE)
        self._sieve = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._out, self._written = array("Q", bytes(_ROW.size * _ROWS_AT_ONCE)), array("Q", [0])
        # The library points into these.
        self._stencils: dict[Stencil, bytes] = {}
        self._messages: list[bytes] = []

    def teach(self, stencil: Stencil, message: bytes, kind: int) -> None:
        if stencil not in self._stencils:
            keep = bytearray(stencil.length)
            for start, end in _kept(stencil):
                keep[start:end] = b"\xff" * (end - start)
            self._stencils[stencil] = struct.pack("=4I", stencil.length, *stencil[2:]) + keep
        self._messages.append(message)
        self._library.inhw_teach(self._sieve, self._stencils[stencil], message, kind)
        self.count += 1

    def recognise(self, message: bytes, rows: bytearray) -> bool:
        alone = (
            HEADER.pack(HEADER.size + len(message), 0, 0, 0, 0) + message + b"\0"
        )  # the byte keeps it from being last
        return self.sift(alone, 0, rows) > 0

    def sift(self, datagram: bytes, start: int, rows: bytearray) -> int:
        out, written = native.address(self._out), native.address(self._written)
        stop: int = self._library.inhw_sift(self._sieve, datagram, len(datagram), start, out, _ROWS_AT_ONCE, written)
        rows += self._out[: self._written[0] * _ROW.size // 8]
        return stop


def _examples() -> _InPython | _InC:
    library = native.library()
    return _InC(library) if library else _InPython()
