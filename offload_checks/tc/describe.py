"""Gives filters their match and actions, without Open vSwitch.

Many filters differ only in their addresses, which no diagnosis reads. They share an outline: a text that has `...`
in place of those, and is decoded once.
"""

from __future__ import annotations

import socket
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import compress
from operator import not_
from typing import NamedTuple

from offload_checks.model.flows import Flow, ufid_from_cookie
from offload_checks.model.sample import Hook
from offload_checks.model.shape import skeleton
from offload_checks.tc import actions, dump, keys
from offload_checks.tc.index import Index, gathered
from offload_checks.tc.layout import (
    ACT_COOKIE,
    ACT_KIND,
    ACT_OPTIONS,
    ACT_STATS,
    FLOWER_ACT,
    HANDLE_AT,
    INFO_AT,
    TCA_CHAIN,
    TCA_OPTIONS,
    TCMSG,
    UFID_SIZE,
    Span,
    layout_of,
)
from offload_checks.tc.sieve import Sieve, Stencil
from offload_checks.tc.table import Table
from switchdev.netlink import attributes, explained, number, spans, text

_DUMPED_PER_FETCHED = 10  # asking for one filter costs about as much as this many in a dump
_ACT_INDEX = 3


class Text(NamedTuple):
    """The match lacks the chain and the port, so that all ports can share it."""

    match: str
    actions: str
    chain: int

    def on(self, port: str) -> dict[str, str]:
        return {"match": keys.located(self.match, self.chain, port), "actions": self.actions}


class Describer:
    """For one scan. Its methods raise HostError."""

    def __init__(self) -> None:
        self._port_name: Callable[[int], str] = cache(_port_name)

    @cached_property
    def sieve(self) -> Sieve[Text]:
        return Sieve(partial(_learn, self._port_name))  # no cycle, which would keep its memory beyond the scan

    def exact(self, hook: Hook, flow: Flow) -> Text | None:
        """None if the filter has gone."""
        with explained(f"{hook.port}: could not read a filter"):
            message = dump.read_filter(hook, flow.chain, flow.priority or 0, flow.handle or 0)
            at = layout_of(message).cookie if message else None
            if message is None or at is None or ufid_from_cookie(message[at : at + UFID_SIZE]) != flow.ufid:
                return None
            return self.decode(message)

    def outlines(self, hook: Hook, wanted: Sequence[Table], on_hook: int) -> list[list[tuple[Text, Table]]]:
        """Each table, parted by outline, and without the filters that have gone."""
        with explained(f"{hook.port}: could not read its filters in full"):
            if sum(map(len, wanted)) * _DUMPED_PER_FETCHED > on_hook:
                (dumped,) = dump.dump_filters(hook, terse=False).through(self.sieve)
            else:
                (dumped,) = self.sieve.drain()
            index, kinds = Index(dumped.keys), array("I", [0]) + dumped.kinds
            parts = (
                table.split(self._complete(hook, table, gathered(kinds, index.find(table.keys)))) for table in wanted
            )
            return [[(text, part) for kind, part in each if (text := self.sieve.kinds[kind])] for each in parts]

    def _complete(self, hook: Hook, table: Table, kinds: array[int]) -> array[int]:
        """Under churn a dump skips filters, so only asking for one shows that it has gone."""
        if all(kinds):
            return kinds
        rows, columns = list(compress(range(len(table)), map(not_, kinds))), table.columns
        for row in rows:
            if message := dump.read_filter(hook, columns.chain[row], columns.info[row] >> 16, columns.handle[row]):
                self.sieve.add_message(message)
        (fetched,) = self.sieve.drain()
        for row, found in zip(rows, Index(fetched.keys).find(table.take(rows).keys)):
            kinds[row] = fetched.kinds[found - 1] if found else 0
        return kinds

    def decode(self, message: bytes) -> Text:
        return _decode(message, self._port_name)


def _learn(port_name: Callable[[int], str], message: bytes) -> tuple[Stencil, Text] | None:
    if (cookie := layout_of(message).cookie) is None:
        return None
    exact, varying = _decode(message, port_name), tuple(sorted(_varying(message)))
    return Stencil(len(message), varying, cookie, HANDLE_AT), exact._replace(match=skeleton(exact.match))


def _decode(message: bytes, port_name: Callable[[int], str]) -> Text:
    top = attributes(message, TCMSG.size)
    options = attributes(top.get(TCA_OPTIONS, b""))
    protocol = socket.ntohs(TCMSG.unpack_from(message)[-1] & 0xFFFF).to_bytes(2, "big")
    return Text(
        keys.match_text(options, keys.matched_flags(options), protocol),
        actions.actions_text(actions.decode_actions(options.get(FLOWER_ACT, b""), port_name)),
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
