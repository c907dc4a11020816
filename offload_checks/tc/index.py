"""Finds and takes rows of whole columns at a time. A dict of 200,000 tuples costs more than the kernel's dump."""

from __future__ import annotations

import struct
from array import array
from itertools import count, repeat
from typing import NamedTuple

from offload_checks.tc import native


class Keys(NamedTuple):
    """Columns of one length, whose values together name a row. The first two have 64 bits, and the third has 32."""

    first: array[int]
    second: array[int]
    third: array[int]

    def packed(self) -> bytes:
        if [(len(each), each.itemsize) for each in self] != [(len(self.third), size) for size in (8, 8, 4)]:
            raise ValueError("the columns do not make keys")
        return struct.pack("PPPN", *map(native.address, self), len(self.third))


class Index:
    """The columns must not change while it is in use."""

    def __init__(self, keys: Keys) -> None:
        self._keys, self._library = keys, native.library()
        if self._library:
            self._places = array("I", [0]) * (2 << len(keys.third).bit_length())
            self.distinct: int = self._library.inhw_index(*self._table())
        else:
            self._rows = dict(zip(zip(*keys), count(1)))
            self.distinct = len(self._rows)

    def find(self, wanted: Keys) -> array[int]:
        """The last row with each key, counted from 1, or 0 if there is none."""
        if not self._library:
            return array("I", map(self._rows.get, zip(*wanted), repeat(0)))
        found = array("I", [0]) * len(wanted.third)
        self._library.inhw_find(*self._table(), wanted.packed(), native.address(found))
        return found

    def _table(self) -> tuple[int, int, bytes]:
        return native.address(self._places), len(self._places), self._keys.packed()


def gathered(column: array[int], rows: array[int]) -> array[int]:
    """`rows` has 32 bits."""
    if not (library := native.library()):
        return array(column.typecode, map(column.__getitem__, rows))
    taken, at = array(column.typecode, [0]) * len(rows), native.address
    if rows.itemsize != 4 or not library.inhw_gather(
        at(column), len(column), column.itemsize, at(rows), len(rows), at(taken)
    ):
        raise IndexError("the column lacks a row")
    return taken
