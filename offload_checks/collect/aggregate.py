"""Adds up filters that share a verdict into one flow, so that many filters cost little more than their dump.

Those with the most traffic stay single, because reports list them. So does each `in_hw` filter with software packets.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field
from itertools import accumulate, compress, repeat
from operator import gt, mul, sub

from msgspec.structs import asdict, replace

from light import record
from offload_checks.model.flows import Aggregate, Flow
from offload_checks.model.rates import INSTALL_ALLOWANCE, by_identity, growth
from offload_checks.model.sample import Hook, Sample
from offload_checks.tc.index import Index, Keys, gathered
from offload_checks.tc.table import Columns, Table, all_keys, end_to_end, is_zero, keys_of, largest
from ovs_flows.model import DATAPATH

# No report lists more without --all.
BUSIEST_HEALTHY, BUSIEST_FAULTY = 20, 50
IN_OVS = Hook(DATAPATH, 0)  # stands for the hook of the flows in the Open vSwitch datapath


@record
class AggregatedSample(Sample):
    """Its flows may include aggregates. It is never stored."""

    tables: dict[Hook, list[Table]] = field(default_factory=dict)  # every flow, for the next scan to compare with
    recalled: Sequence[Flow] = ()  # the single flows of this sample, as the one before had them in its tables

    def baseline(self, before: Sample) -> Iterable[Flow]:
        return (*self.recalled, *before.flows)


class Earlier:
    """The tables that one hook had in the sample before."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._index = Index(all_keys([table.keys for table in tables]))
        self._packets = end_to_end("Q", [array("Q", [0]), *(table.packets() for table in tables)])

    def packets(self, table: Table) -> array[int]:
        """What each row had counted then, or 0."""
        return gathered(self._packets, self._index.find(table.keys))

    def flows(self, wanted: Sequence[Flow]) -> Iterator[Flow]:
        starts = [1, *(1 + end for end in accumulate(map(len, self._tables)))]
        for row in filter(None, self._index.find(keys_of(wanted))):
            at = bisect_right(starts, row) - 1
            yield self._tables[at].flow(row - starts[at])


class History:
    """What flows had counted by the sample before, whether it had them single or in an aggregate."""

    def __init__(self, previous: Sample | None) -> None:
        self.recalled: list[Flow] = []
        self._tables = previous.tables if isinstance(previous, AggregatedSample) else {}
        self._flows = by_identity(previous.flows if previous else ())
        self._indexed: dict[Hook, Earlier | None] = {}

    def of(self, flow: Flow) -> Flow | None:
        """A flow that was in an aggregate must have been recalled."""
        return self._flows.get((flow.ufid, flow.handle))

    def load(self, flow: Flow) -> tuple[int, int]:
        """For ranking flows by their packets on the CPU."""
        return growth(self.of(flow), flow)[1], flow.software_packets or 0

    def recall(self, hook: Hook, flows: Iterable[Flow]) -> None:
        if not self._tables.get(hook):
            return
        wanted = [flow for flow in flows if flow.ufid and (flow.handle or hook == IN_OVS) and self.of(flow) is None]
        for flow in earlier.flows(wanted) if wanted and (earlier := self.earlier(hook)) else ():
            self._flows[flow.ufid, flow.handle] = flow
            self.recalled.append(flow)

    def earlier(self, hook: Hook) -> Earlier | None:
        if hook not in self._indexed:
            tables = self._tables.get(hook) or ([self._told_by_ovs()] if hook == IN_OVS else [])
            self._indexed[hook] = Earlier(tables) if any(tables) else None
        return self._indexed[hook]

    def _told_by_ovs(self) -> Table:
        """The datapath's flows, of a sample that had them as text."""
        flows = [flow for flow in self._flows.values() if flow.layer == "ovs" and flow.ufid]
        packets = array("Q", (flow.packets or 0 for flow in flows))
        return datapath_table(keys_of(flows), packets, array("Q", (flow.bytes or 0 for flow in flows)))


def datapath_table(keys: Keys, packets: array[int], size: array[int]) -> Table:
    narrow, wide = array("I", [0]) * len(packets), array("Q", [0]) * len(packets)
    return Table(Flow(place="software", layer="ovs"), Columns(*keys, narrow, narrow, packets, wide, size))


def by_software_packets(table: Table) -> Iterator[tuple[bool, Table]]:
    """Split off, under True, the `in_hw` filters that have more software packets than their installation explains."""
    software = table.columns.software
    if table.like.place != "hardware" or is_zero(software) or max(software) <= INSTALL_ALLOWANCE:
        return iter([(False, table)])
    return table.split(map(gt, software, repeat(INSTALL_ALLOWANCE)))


def aggregated(table: Table, earlier: Earlier | None) -> Iterator[Flow]:
    """The rows must share their verdict, and none may be leaking. `earlier` has them in the sample before."""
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
    grown: Sequence[int] = packets
    single = set(largest(kept, packets))
    if earlier and not is_zero(before := earlier.packets(table)):
        grown = list(map(sub, packets, before))
        single.update(largest(kept, grown))
        # A counter that fell has wrapped or started again, which only a single flow's bytes can tell apart.
        single.update(compress(rows, map(gt, repeat(0), grown)) if min(grown) < 0 else ())
    if len(table) - len(single) < 2:
        yield from table.flows()
        return
    yield from map(table.flow, sorted(single))

    def rest(column: Sequence[int]) -> int:
        if isinstance(column, array) and is_zero(column):
            return 0
        return sum(column) - sum(column[row] for row in single)

    total = replace(
        table.like,
        packets=rest(packets),
        hardware_packets=None if table.like.layer == "ovs" else rest(columns.hardware),
        bytes=rest(columns.size),
        chain=columns.chain[0],
        count=len(table) - len(single),
    )
    if table.like.place == "hardware" and not is_zero(columns.software):
        # The growth is counted as hardware traffic, so leave out filters for which the NIC has counted no packet.
        grown = list(map(mul, grown, map(bool, columns.hardware)))
    yield Aggregate(**asdict(total), grown=rest(grown))
