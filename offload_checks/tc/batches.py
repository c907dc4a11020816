"""Decodes filters in Python, thousands of messages at a time. native.c does the same."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from operator import sub

from offload_checks.tc.layout import HANDLE_AT, INFO_AT, Span, layout_of
from offload_checks.tc.table import Columns, Rows, is_zero, paired

_NOT = bytes.maketrans(b"\0\1", b"\1\0")


def rows_of(lists: Iterable[list[bytes]]) -> Iterator[Rows]:
    """Of the flower filters that have a handle and a UFID. Each list has messages of one length. Raises Damaged."""
    for messages in lists:
        for batch in _batches(messages):
            layout = batch.layout
            if layout.cookie is not None:
                columns = batch.columns(layout.cookie)
                if not all(handles := columns.handle):
                    columns = Columns(*(array(each.typecode, compress(each, handles)) for each in columns))
                yield Rows(columns, layout.in_hw, layout.skip_hw)


class _Batch:
    """Messages of one length end to end, so that a strided slice is one field of all of them."""

    def __init__(self, messages: Sequence[bytes]) -> None:
        self.layout = layout_of(messages[0])
        self._count = len(messages)
        self._words = array("I", b"".join(messages))
        self._stride = len(self._words) // self._count

    def strangers(self) -> bytes | None:
        """A byte for each message, which is 1 for some of those whose layout is not the first one's."""
        for word in self.layout.branches:
            column = self._word(4 * word).tobytes()
            if column != column[:4] * self._count:
                lane = next(lane for at in range(4) if (lane := column[at::4]).strip(lane[:1]))
                return lane.translate(b"\1" * lane[0] + b"\0" + b"\1" * (255 - lane[0]))
        return None

    def columns(self, cookie: int) -> Columns:
        layout, zero = self.layout, self._wide(None)
        # A packet may skip some actions, so take the largest count, for each path on its own.
        software = hardware = size = zero
        for spans in layout.counters:
            its_size, packets, in_hardware = map(self._wide, spans)
            software = _larger(software, _software(packets, in_hardware, its_size))
            hardware, size = _larger(hardware, in_hardware), _larger(size, its_size)
        return Columns(
            self._wide((cookie, cookie + 8)),
            self._wide((cookie + 8, cookie + 16)),
            self._word(HANDLE_AT),
            self._word(INFO_AT),
            self._word(layout.chain[0]) if layout.chain else array("I", [0]) * self._count,
            *(column[:] for column in (software, hardware, size)),
        )

    def _word(self, offset: int) -> array[int]:
        return self._words[offset // 4 :: self._stride]

    def _wide(self, span: Span | None) -> array[int]:
        """Netlink aligns 64-bit values to 32 bits only, so they are put together from their halves."""
        if span is None:
            return array("Q", [0]) * self._count
        start, end = span
        if end - start == 8:
            return paired(self._word(start), self._word(start + 4))
        halves = self._word(start), array("I", [0]) * self._count
        return paired(*halves if sys.byteorder == "little" else reversed(halves))


def _batches(messages: list[bytes]) -> Iterator[_Batch]:
    """Part messages of one length until each batch has one layout."""
    pending = [messages]
    while pending:
        messages = pending.pop()
        batch = _Batch(messages)
        if (strangers := batch.strangers()) is None:
            yield batch
        else:
            pending += (list(compress(messages, chosen)) for chosen in (strangers, strangers.translate(_NOT)))


def _larger(one: array[int], other: array[int]) -> array[int]:
    if is_zero(one) or one == other:
        return other
    return one if is_zero(other) else array("Q", [a if a > b else b for a, b in zip(one, other)])


def _software(packets: array[int], hardware: array[int], sizes: array[int]) -> array[int]:
    if is_zero(hardware):
        return packets
    if packets == hardware:
        return array("Q", [0]) * len(packets)
    try:
        return array("Q", map(sub, packets, hardware))
    except OverflowError:
        return array("Q", map(_after_wrap, map(sub, packets, hardware), sizes))


def _after_wrap(difference: int, size: int) -> int:
    """A total can be below its hardware part: it wrapped at 32 bits first, or was read just before an update."""
    if difference >= 0:
        return difference
    wrapped = difference % (1 << 32)
    return wrapped if size >> 32 and wrapped < 1 << 31 else 0
