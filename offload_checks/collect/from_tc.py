"""Turns filters into flows without Open vSwitch's text, which is how a host with many filters is scanned.

To dump even one tc flow, OVS parses every filter again on its main thread, which costs many times the terse dump.
`dpctl/get-flow` is no way round that: for a tc flow, ovs-vswitchd formats the match from stack memory that it has
already given up. So the filters that need a diagnosis are described from tc, and the rest not at all.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from offload_checks.collect.aggregate import History, aggregated, by_software_packets
from offload_checks.model.flows import Flow
from offload_checks.model.rates import growth, leaks
from offload_checks.model.sample import Hook
from offload_checks.tc.describe import Describer, Text
from offload_checks.tc.table import Table
from switchdev.errors import HostError

# Of the flows that need a diagnosis, this many with the most traffic keep their addresses.
# The others get an outline, which is their text with `...` for each address.
EXACT_FILTERS, EXACT_DATAPATH_FLOWS = 200, 2000

_Outlined = list[tuple[Text, Table]]


class _Part(NamedTuple):
    """Filters of one hook that are treated alike."""

    table: Table
    may_aggregate: bool
    needs_diagnosis: bool


class Filters:
    """Collects the flows of one scan. A filter that can't be described stays without text, and `errors` says why."""

    def __init__(self, history: History, aggregate: bool, read_all: bool) -> None:
        self._read_all = read_all
        self._history, self._aggregate, self._describer = history, aggregate, Describer()
        self._flows: list[Flow] = []
        self._outlined: list[tuple[Hook, int]] = []  # where in `_flows` those are that need a diagnosis
        self.errors: list[HostError] = []

    def add(self, hook: Hook, tables: Sequence[Table], in_ovs: Collection[Flow]) -> None:
        """`in_ovs` is this port's flows in the Open vSwitch datapath."""
        parts = [part for table in tables for part in self._parts(hook, table)]
        outlines = self._outlines(hook, parts, in_ovs)
        earlier, first = self._history.earlier(hook), len(self._flows)
        for position, part in enumerate(parts):
            for table in _by_text(hook, outlines[position]) if position in outlines else [part.table]:
                for flow in aggregated(table, earlier) if part.may_aggregate else table.flows():
                    if part.needs_diagnosis and flow.count == 1:
                        self._outlined.append((hook, len(self._flows)))
                    self._flows.append(flow)
        self._history.recall(hook, self._flows[first:])

    def finish(self) -> list[Flow]:
        flows, wanted = self._flows, self._outlined
        if self._aggregate:
            wanted = heapq.nlargest(EXACT_FILTERS, wanted, key=lambda each: self._history.load(flows[each[1]]))
        try:
            for hook, position in wanted:
                if text := self._describer.exact(hook, flows[position]):
                    flows[position] = replace(flows[position], **text.on(hook.port))
        except HostError as error:
            self.errors.append(error)
        return flows

    def _parts(self, hook: Hook, table: Table) -> Iterator[_Part]:
        owned = not table.like.orphaned
        for has_software, part in by_software_packets(table):
            if has_software:
                self._history.recall(hook, part.flows())
                for leaking, each in part.split(map(self._leaks, part.flows())):
                    yield _Part(each, may_aggregate=False, needs_diagnosis=owned and leaking)
            else:
                yield _Part(part, self._aggregate, needs_diagnosis=owned and part.like.place != "hardware")

    def _leaks(self, flow: Flow) -> bool:
        # A flow that is new may still be judged by its totals, should the sample before be incomplete.
        old = self._history.of(flow)
        return bool(growth(old, flow)[1] if old else leaks(flow))

    def _outlines(self, hook: Hook, parts: Sequence[_Part], in_ovs: Collection[Flow]) -> dict[int, _Outlined]:
        """By position, for the parts that need them."""
        outlines: dict[int, _Outlined] = {}

        def describe(positions: list[int]) -> None:
            if wanted := [parts[at].table for at in positions]:
                total = sum(len(part.table) for part in parts)
                outlines.update(zip(positions, self._describer.outlines(hook, wanted, total)))

        try:
            describe([at for at, part in enumerate(parts) if part.needs_diagnosis])
            # The stage that broke a pipeline can be any flow of the port that recirculates, in hardware or not.
            texts = {text for text, _ in chain.from_iterable(outlines.values())}
            on_cpu = chain(in_ovs, (Flow(chain=text.chain, actions=text.actions) for text in texts))
            if self._read_all or any(flow.chain or not flow.is_read or flow.recirculates for flow in on_cpu):
                describe([at for at, part in enumerate(parts) if at not in outlines and not part.table.like.orphaned])
        except HostError as error:
            self.errors.append(error)
        return outlines


def _by_text(hook: Hook, parts: _Outlined) -> Iterator[Table]:
    for text, part in parts:
        # Whether a later stage has seen packets in hardware decides if an earlier one is to blame for it.
        used = part.split(map(bool, part.columns.hardware)) if text.chain else [(True, part)]
        yield from (each.having(**text.on(hook.port)) for _, each in used)


def checksummed_actions(hook: Hook, tables: Sequence[Table]) -> Iterator[tuple[str | None, str]]:
    """The UFID and actions of each filter that asks for a tunnel checksum."""
    for text, part in chain.from_iterable(Describer().outlines(hook, tables, 0)):
        if any("csum" in output.tunnel_flags for output in Flow(actions=text.actions).outputs):
            yield from ((flow.ufid, text.actions) for flow in part.flows())


def outlined(flows: Iterable[Flow], history: History) -> list[Flow]:
    """Flows of the Open vSwitch datapath, whose texts are most of their size, with outlines for all but the busiest."""
    busiest: list[tuple[tuple[int, int], int, Flow]] = []
    shared: dict[str | None, str | None] = {}
    rest = []
    for position, flow in enumerate(flows):
        heapq.heappush(busiest, (history.load(flow), position, flow))
        if len(busiest) > EXACT_DATAPATH_FLOWS:
            idle = heapq.heappop(busiest)[2]
            texts = idle.in_port, idle.outline[0], idle.actions
            port, match, actions = map(shared.setdefault, texts, texts)
            rest.append(replace(idle, in_port=port, match=match, actions=actions))
    return [flow for _, _, flow in sorted(busiest, key=lambda each: each[1])] + rest
