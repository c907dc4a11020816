"""Adds up filters that share a verdict into one flow, so that many filters cost little more than their dump.

Those with the most traffic stay single, because reports list them. So does each `in_hw` filter with software packets.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, repeat
from operator import gt, mul, sub

from msgspec.structs import asdict, replace

from offload_checks.model.flows import Aggregate, Flow
from offload_checks.model.rates import INSTALL_ALLOWANCE, by_identity
from offload_checks.model.sample import Hook, Sample
from offload_checks.tc.table import Identity, Table, identity, is_zero

# No report lists more without --all.
BUSIEST_HEALTHY, BUSIEST_FAULTY = 20, 50
_BLOCK = 64  # rows


@dataclass(frozen=True)
class AggregatedSample(Sample):
    """Its flows may include aggregates. It is never stored."""

    tables: dict[Hook, list[Table]] = field(default_factory=dict)  # every filter, for the next scan to compare with
    recalled: Sequence[Flow] = ()  # the single flows of this sample, as the one before had them in its tables

    def baseline(self, before: Sample) -> Iterable[Flow]:
        return (*self.recalled, *before.flows)


class History:
    """What flows had counted by the sample before, whether it had them single or in an aggregate."""

    def __init__(self, previous: Sample | None) -> None:
        self.recalled: list[Flow] = []
        self._tables = previous.tables if isinstance(previous, AggregatedSample) else {}
        self._flows = by_identity(previous.flows if previous else ())

    def of(self, flow: Flow) -> Flow | None:
        """A filter that was in an aggregate must have been recalled."""
        return self._flows.get((flow.ufid, flow.handle))

    def recall(self, hook: Hook, flows: Iterable[Flow]) -> None:
        if not (tables := self._tables.get(hook)):
            return
        wanted = {identity(flow) for flow in flows if flow.handle and self.of(flow) is None}
        for table in tables if wanted else ():
            for row in compress(range(len(table)), map(wanted.__contains__, table.identities())):
                flow = table.flow(row)
                self._flows[flow.ufid, flow.handle] = flow
                self.recalled.append(flow)

    def packets(self, hook: Hook) -> dict[Identity, int]:
        packets: dict[Identity, int] = {}
        for table in self._tables.get(hook, ()):
            packets.update(zip(table.identities(), table.packets()))
        return packets


def by_software_packets(table: Table) -> Iterator[tuple[bool, Table]]:
    """Split off, under True, the `in_hw` filters that have more software packets than their installation explains."""
    software = table.columns.software
    if table.like.place != "hardware" or is_zero(software) or max(software) <= INSTALL_ALLOWANCE:
        return iter([(False, table)])
    return table.split(map(gt, software, repeat(INSTALL_ALLOWANCE)))


def _largest(count: int, column: Sequence[int]) -> list[int]:
    """The rows with the largest values. They lie in the blocks with the largest, which `max` finds far sooner."""
    starts = heapq.nlargest(count, range(0, len(column), _BLOCK), key=lambda start: max(column[start : start + _BLOCK]))
    rows = (row for start in sorted(starts) for row in range(start, min(start + _BLOCK, len(column))))
    return heapq.nlargest(count, rows, key=column.__getitem__)


def aggregated(table: Table, earlier: Mapping[Identity, int]) -> Iterator[Flow]:
    """The rows must share their verdict, and none may be leaking. `earlier` has their packets in the sample before."""
    kept = BUSIEST_HEALTHY if table.like.place == "hardware" and not table.like.orphaned else BUSIEST_FAULTY
    if len(table) <= 2 * kept:
        yield from table.flows()
        return
    columns = table.columns
    # A later stage's packets are counted apart from the first stage's.
    if not is_zero(columns.chain) and not all(columns.chain):
        for _, part in table.split(map(bool, columns.chain)):
            yield from aggregated(part, earlier)
        return
    rows, packets = range(len(table)), table.packets()
    growth = list(map(sub, packets, map(earlier.get, table.identities(), repeat(0)))) if earlier else None
    single = set(_largest(kept, packets))
    if growth:
        single.update(_largest(kept, growth))
        # A counter that fell has wrapped or started again, which only a single flow's bytes can tell apart.
        single.update(compress(rows, map(gt, repeat(0), growth)))
    if len(table) - len(single) < 2:
        yield from table.flows()
        return
    yield from map(table.flow, sorted(single))

    def rest(column: Sequence[int]) -> int:
        return sum(column) - sum(column[row] for row in single)

    total = replace(
        table.like,
        packets=rest(packets),
        hardware_packets=rest(columns.hardware),
        bytes=rest(columns.size),
        chain=columns.chain[0],
        count=len(table) - len(single),
    )
    grown = growth or packets
    if table.like.place == "hardware" and not is_zero(columns.software):
        # The growth is counted as hardware traffic, so leave out filters for which the NIC has counted no packet.
        grown = list(map(mul, grown, map(bool, columns.hardware)))
    yield Aggregate(**asdict(total), grown=rest(grown))
