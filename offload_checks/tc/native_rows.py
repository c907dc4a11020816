"""Decodes the filters of a terse dump with native.c. batches.py does the same in Python."""

from __future__ import annotations

import ctypes
import mmap
from array import array
from collections.abc import Iterator

from offload_checks.tc.table import Columns, Rows
from switchdev.netlink import Damaged

_KINDS = ((False, False), (False, True), (True, False), (True, True))  # in_hw and skip_hw
_TYPES = "QQIIIQQQ"  # of the columns
_CAPACITY = 4096  # rows
_MOST_IN_A_DATAGRAM = 512  # a filter with a UFID takes more than 64 bytes


class RowReader:
    """A `datagrams.Reader`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._decode = library.inhw_decode
        # Anonymous memory costs nothing until it is written, and most hooks have few filters.
        self._space = mmap.mmap(-1, len(_KINDS) * len(_TYPES) * _CAPACITY * 8, mmap.MAP_PRIVATE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._space))
        self._rows = array("Q", [0]) * len(_KINDS)

    def add(self, datagram: bytes) -> bytes:
        start = self._decode(datagram, len(datagram), self._address, _CAPACITY, self._rows.buffer_info()[0])
        if start < 0:
            raise Damaged("filter")
        return datagram[start:]

    def is_full(self) -> bool:
        return max(self._rows) > _CAPACITY - _MOST_IN_A_DATAGRAM

    def drain(self) -> Iterator[Rows]:
        for number, (in_hw, skip_hw) in enumerate(_KINDS):
            if rows := self._rows[number]:
                self._rows[number] = 0
                columns = (self._column(number * len(_TYPES) + at, code, rows) for at, code in enumerate(_TYPES))
                yield Rows(Columns(*columns), in_hw, skip_hw)

    def _column(self, number: int, code: str, rows: int) -> array[int]:
        column, start = array(code), number * _CAPACITY * 8
        column.frombytes(self._space[start : start + rows * column.itemsize])
        return column
