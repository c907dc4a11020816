"""Gives filters their match and actions, without Open vSwitch.

Many filters differ only in their addresses, which no diagnosis reads. They share an outline: a text that has `...`
in place of those, and is decoded once.
"""

from __future__ import annotations

import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import compress, repeat
from operator import is_
from typing import NamedTuple

from offload_checks.model.flows import Flow, ufid_from_cookie
from offload_checks.model.sample import Hook
from offload_checks.model.shape import skeleton
from offload_checks.tc import actions, dump, keys
from offload_checks.tc.datagrams import Sorter
from offload_checks.tc.layout import (
    ACT_COOKIE,
    ACT_KIND,
    ACT_OPTIONS,
    ACT_STATS,
    FLOWER_ACT,
    INFO_AT,
    LAYOUTS_PER_LENGTH,
    TCA_CHAIN,
    TCA_OPTIONS,
    TCMSG,
    UFID_SIZE,
    Span,
    layout_of,
    picker,
)
from offload_checks.tc.table import COOKIE, Cookie, Table
from switchdev.netlink import attributes, explained, number, spans, text

_DUMPED_PER_FETCHED = 10  # asking for one filter costs about as much as this many in a dump
_MOST_OUTLINES = 4096  # remembered for one layout
_ACT_INDEX = 3


class Text(NamedTuple):
    """The match lacks the chain and the port, so that all ports can share it."""

    match: str
    actions: str
    chain: int

    def on(self, port: str) -> dict[str, str]:
        return {"match": keys.located(self.match, self.chain, port), "actions": self.actions}


class _Outlines(NamedTuple):
    """Those of the messages that have their addresses and counters in the same places."""

    varying: tuple[Span, ...]
    rest: struct.Struct
    cookie: int
    texts: dict[tuple[bytes, ...], Text]


class Describer:
    """For one scan. Its methods raise HostError."""

    def __init__(self) -> None:
        self._port_name: Callable[[int], str] = cache(_port_name)
        self._known: dict[int, list[_Outlines]] = {}  # by message length

    def exact(self, hook: Hook, flow: Flow) -> Text | None:
        """None if the filter has gone."""
        with explained(f"{hook.port}: could not read a filter"):
            message = dump.read_filter(hook, flow.chain, flow.priority or 0, flow.handle or 0)
            at = layout_of(message).cookie if message else None
            if message is None or at is None or ufid_from_cookie(message[at : at + UFID_SIZE]) != flow.ufid:
                return None
            return self.decode(message)

    def outlines(self, hook: Hook, wanted: Sequence[Table], on_hook: int) -> list[list[Text | None]]:
        """For each row of each table. None if the filter has gone."""
        found: dict[Cookie, Text] = {}
        with explained(f"{hook.port}: could not read its filters in full"):
            if sum(map(len, wanted)) * _DUMPED_PER_FETCHED > on_hook:
                for messages in dump.dump_filters(hook, terse=False).through(Sorter()):
                    self.outline(messages, found)
            return [self._complete(hook, table, found) for table in wanted]

    def _complete(self, hook: Hook, table: Table, found: dict[Cookie, Text]) -> list[Text | None]:
        """Under churn a dump skips filters, so only asking for one shows that it has gone."""
        texts, columns = list(map(found.get, table.cookies())), table.columns
        for row in compress(range(len(table)), map(is_, texts, repeat(None))):
            if message := dump.read_filter(hook, columns.chain[row], columns.info[row] >> 16, columns.handle[row]):
                self.outline([message], found)
                texts[row] = found.get((columns.cookie_head[row], columns.cookie_tail[row]))
        return texts

    def outline(self, messages: Sequence[bytes], found: dict[Cookie, Text]) -> None:
        known, cookie_of = self._known, COOKIE.unpack_from
        for message in messages:
            # Every attribute's header is in the rest, so a message with a known rest has that layout too.
            for _, rest, cookie, texts in known.get(len(message), ()):
                if outline := texts.get(rest.unpack_from(message)):
                    found[cookie_of(message, cookie)] = outline
                    break
            else:
                self._learn(message, found)

    def _learn(self, message: bytes, found: dict[Cookie, Text]) -> None:
        if (cookie := layout_of(message).cookie) is None:
            return
        varying, known = tuple(sorted(_varying(message))), self._known.setdefault(len(message), [])
        outlines = next((each for each in known if each.varying == varying), None)
        if outlines is None:
            starts, ends = zip(*varying, (len(message), 0))
            outlines = _Outlines(varying, picker(zip(ends, starts[1:])), cookie, {})
            known.insert(0, outlines)
            del known[LAYOUTS_PER_LENGTH:]
        if len(outlines.texts) >= _MOST_OUTLINES:
            outlines.texts.clear()
        exact = self.decode(message)
        outline = exact._replace(match=skeleton(exact.match))
        found[COOKIE.unpack_from(message, cookie)] = outlines.texts[outlines.rest.unpack_from(message)] = outline

    def decode(self, message: bytes) -> Text:
        top = attributes(message, TCMSG.size)
        options = attributes(top.get(TCA_OPTIONS, b""))
        protocol = socket.ntohs(TCMSG.unpack_from(message)[-1] & 0xFFFF).to_bytes(2, "big")
        return Text(
            keys.match_text(options, keys.matched_flags(options), protocol),
            actions.actions_text(actions.decode_actions(options.get(FLOWER_ACT, b""), self._port_name)),
            number(top.get(TCA_CHAIN, b"")),
        )


def _port_name(index: int) -> str:
    try:
        return socket.if_indextoname(index)
    except (OSError, OverflowError):
        return f"if{index}"


def _varying(message: bytes) -> Iterator[Span]:
    """Where filters of one outline may differ."""
    yield 0, INFO_AT
    options = {kind: span for kind, *span in spans(message, TCMSG.size, len(message))}[TCA_OPTIONS]
    for kind, start, end in spans(message, *options):
        if kind in keys.ADDRESSES:
            yield start, end
        elif kind == keys.ETH_DST and end > start and not message[start] & 1:  # a group address tells a flood
            yield start + 1, end
        elif kind == FLOWER_ACT:
            for _, first, last in spans(message, start, end):
                yield from _varying_in_action(message, first, last)


def _varying_in_action(message: bytes, start: int, end: int) -> Iterator[Span]:
    kind = text(attributes(message[start:end]).get(ACT_KIND, b""))
    for part, first, last in spans(message, start, end):
        if part in (ACT_STATS, ACT_COOKIE, _ACT_INDEX):
            yield first, last
        elif part == ACT_OPTIONS:
            for option, at, limit in spans(message, first, last):
                yield from (span for span in actions.bookkeeping(kind, option, at) if span[1] <= limit)
