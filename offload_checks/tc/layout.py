"""Finds where the values sit in one RTM_NEWTFILTER message.

Walking attributes is slow in Python, and a dump's messages come in a handful of layouts. So one message of each
is walked, and the rest are only compared with it in the places that the walk depended on.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator

from switchdev.netlink import Damaged, number, spans

TCMSG = struct.Struct("=B3xiIII")  # family, ifindex, handle, parent, priority and protocol
HANDLE_AT, INFO_AT = 8, 16
TCA_KIND, TCA_OPTIONS, TCA_CHAIN = 1, 2, 11
FLOWER_ACT, _FLOWER_FLAGS = 3, 22
ACT_KIND, ACT_OPTIONS, ACT_STATS, ACT_COOKIE = 1, 2, 4, 6
UFID_SIZE = 16
LAYOUTS_PER_LENGTH = 16  # bounds a search, so that a dump of ever new layouts still takes linear time

_SKIP_HW, _IN_HW = 1, 4
_BASIC, _BASIC_HW, _PKT64 = 1, 7, 8

Span = tuple[int, int]  # start and end

_known: dict[int, tuple[Layout, ...]] = {}


def layout_of(message: bytes) -> Layout:
    """The message's length is a multiple of four. Raises Damaged."""
    known = _known.get(len(message), ())
    for layout in known:
        if layout.picker.unpack_from(message) == layout.signature:
            return layout
    layout = Layout(message)
    _known[len(message)] = (layout, *known)[:LAYOUTS_PER_LENGTH]
    return layout


def picker(wanted: Iterable[Span]) -> struct.Struct:
    """Unpacks the bytes of these spans, joined where they touch."""
    merged: list[Span] = []
    for start, end in sorted(wanted):
        if merged and merged[-1][1] == start:
            merged[-1] = (merged[-1][0], end)
        else:
            merged.append((start, end))
    gaps = (start - before for (start, _), (_, before) in zip(merged, [(0, 0), *merged]))
    return struct.Struct("".join(f"{gap}x{end - start}s" for gap, (start, end) in zip(gaps, merged)))


class Layout:
    def __init__(self, message: bytes) -> None:
        if len(message) < TCMSG.size:
            raise Damaged("cut-off filter")
        self._message = message
        self._branched_on: set[Span] = set()
        self._flags = 0
        self.chain: Span | None = None
        self.cookie: int | None = None  # None: not a flower filter that OVS made
        self.counters: list[tuple[Span | None, Span | None, Span | None]] = []  # bytes, packets, hardware packets
        self._filter()
        # NOT_IN_HW is set at birth and never cleared, so only IN_HW tells.
        self.in_hw = bool(self._flags & _IN_HW)
        self.skip_hw = bool(self._flags & _SKIP_HW)
        # The 32-bit words that the walk depended on, by number.
        self.branches = sorted({word for start, end in self._branched_on for word in range(start // 4, (end + 3) // 4)})
        self.picker = picker((4 * word, 4 * word + 4) for word in self.branches)
        self.signature = self.picker.unpack_from(message)

    def _filter(self) -> None:
        top = self._nest(TCMSG.size, len(self._message))
        if self._constant(top.get(TCA_KIND)) != b"flower\0" or TCA_OPTIONS not in top:
            return
        if TCA_CHAIN in top:
            self.chain = _field(*top[TCA_CHAIN], 4)
        options = self._nest(*top[TCA_OPTIONS])
        self._flags = number(self._constant(_field(*options[_FLOWER_FLAGS], 4))) if _FLOWER_FLAGS in options else 0
        if FLOWER_ACT in options:
            for _, start, end in self._each(*options[FLOWER_ACT]):
                self._action(self._nest(start, end))

    def _action(self, action: dict[int, Span]) -> None:
        kind = self._constant(action.get(ACT_KIND))
        start, end = action.get(ACT_COOKIE, (0, 0))
        has_ufid = end - start == UFID_SIZE
        if has_ufid and self.cookie is None:
            self.cookie = start
        # A police action without a cookie is a meter, whose counters all its flows share.
        if ACT_STATS in action and (has_ufid or kind != b"police\0"):
            self._statistics(*action[ACT_STATS])

    def _statistics(self, start: int, end: int) -> None:
        size = None
        packets: dict[int, Span] = {}
        previous = 0
        for kind, first, last in self._each(start, end):
            if kind in (_BASIC, _BASIC_HW):
                packets[kind] = _field(first + 8, last, 4)
                previous = kind
                if kind == _BASIC:
                    size = _field(first, last, 8)
            elif kind == _PKT64 and previous:
                # It widens whichever counter came before it, perhaps with padding between.
                packets[previous] = _field(first, last, 8)
        self.counters.append((size, packets.get(_BASIC), packets.get(_BASIC_HW)))

    def _each(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        for kind, first, last in spans(self._message, start, end):
            self._branched_on.add((first - 4, first))
            yield kind, first, last

    def _nest(self, start: int, end: int) -> dict[int, Span]:
        return {kind: (first, last) for kind, first, last in self._each(start, end)}

    def _constant(self, span: Span | None) -> bytes:
        if span is None:
            return b""
        self._branched_on.add(span)
        return self._message[span[0] : span[1]]


def _field(start: int, end: int, size: int) -> Span:
    if start + size > end:
        raise Damaged("cut-off value")
    return start, start + size
