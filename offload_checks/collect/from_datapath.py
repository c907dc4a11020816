"""Turns the kernel datapath's flows into few values, which is how a host with many of them is scanned.

ovs-vswitchd would format each flow on its main thread, just when that host's CPU is scarcest.
"""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterable

from msgspec.structs import replace

from offload_checks.collect.aggregate import IN_OVS, History, aggregated, datapath_table
from offload_checks.datapath.dump import Datapath
from offload_checks.model.flows import Flow
from offload_checks.model.host import DatapathPort
from offload_checks.tc.table import Table

# These keep their addresses: as many of the busiest flows as any report lists, and the few that it lists for a cause.
_BUSIEST, _OF_EACH_KIND = 50, 5


def read_datapath(ports: Iterable[DatapathPort], history: History, most_exact: int) -> tuple[Table, list[Flow]]:
    """Every flow's counters, for the next scan, and the flows with their text. Raises OSError and Unreadable."""
    datapath = Datapath({port.number: port.name for port in ports})
    (keys, packets, size, kinds), texts = datapath.flows()
    table = datapath_table(keys, packets, size)
    by_kind, earlier = [], history.earlier(IN_OVS)
    for kind, part in table.split(kinds):
        if text := texts[kind]:
            columns = part.columns._replace(chain=array("I", [text.chain]) * len(part))
            by_kind.append(list(aggregated(Table(replace(part.like, **text._asdict()), columns), earlier)))
    flows = [flow for each in by_kind for flow in each]
    history.recall(IN_OVS, flows)

    def busiest(count: int, among: Iterable[Flow]) -> list[Flow]:
        return heapq.nlargest(count, (flow for flow in among if flow.count == 1), key=history.load)

    leaders = (flow for each in by_kind for flow in busiest(_OF_EACH_KIND, each))
    wanted = {flow.ufid for flow in (*busiest(max(_BUSIEST, most_exact // 4), flows), *busiest(most_exact, leaders))}
    exact = {ufid: datapath.exact(ufid) for ufid in wanted if ufid}
    return table, [replace(flow, **text._asdict()) if (text := exact.get(flow.ufid or "")) else flow for flow in flows]
