"""Finds out how old the NIC's flow counters are.

tc does not ask the NIC. It gets a copy that the driver refreshes now and then, so the growth between two dumps is
that of a whole number of refreshes, whatever time lay between them. The driver stamps each counter that has grown
with the time of the refresh, and a filter that is read in full shows that as its last use.
"""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Iterable, Iterator, Sequence

from offload_checks.model.flows import Flow
from offload_checks.model.rates import INSTALL_ALLOWANCE, REFRESH_SECONDS
from offload_checks.model.sample import Hook, Reading, Refresh
from offload_checks.tc.actions import decode_actions
from offload_checks.tc.batches import rows_of
from offload_checks.tc.dump import read_filter, read_filters
from offload_checks.tc.flower import HookFilters
from offload_checks.tc.layout import FLOWER_ACT, TCA_OPTIONS, TCMSG
from offload_checks.tc.table import Table, largest
from switchdev.netlink import attributes, explained

# Adding or deleting a rule restarts mlx5's timer without a refresh, which can double the wait for the next.
LONGEST_REFRESH_SECONDS = 2.1 * REFRESH_SECONDS
_SHORTEST_REFRESH_SECONDS = 0.95 * REFRESH_SECONDS
_POLL_SECONDS = 0.05
_CANDIDATES = 8  # filters of each sort
# OVS ends every filter with one of these, and both keep their times in the same attribute.
_LAST_ACTIONS, _TIMES = ("mirred", "gact"), 1
_LAST_USE = struct.Struct("=8xQ")  # within tcf_t, as an age in clock ticks


def read_dated(hook: Hook) -> tuple[HookFilters, Reading]:
    """The hook's filters, and when their counters were current. Raises HostError."""
    for _ in range(2):
        start = time.monotonic()
        filters = read_filters(hook)
        tables = filters.tables
        end = time.monotonic()
        middle = (start + end) / 2
        refresh, dumped = _latest_refresh(hook, tables)
        if refresh is None or refresh.packets == dumped:
            return filters, Reading(hook, middle, refresh)
        # A refresh came after the dump. The next is a while off, so a quick dump is safe from it.
        if end - start > REFRESH_SECONDS / 2:
            break
    return filters, Reading(hook, middle)


def await_refreshes(readings: Iterable[Reading]) -> None:
    """Wait until the counters that were growing at these readings have been refreshed again. Raises HostError."""
    pending = [(reading.hook, reading.refresh) for reading in readings if reading.refresh]
    while pending := [each for each in pending if _is_latest(*each)]:
        time.sleep(max(_POLL_SECONDS, min(last.clock for _, last in pending) + REFRESH_SECONDS - time.monotonic()))


def _is_latest(hook: Hook, last: Refresh) -> bool:
    if time.monotonic() > last.clock + LONGEST_REFRESH_SECONDS:
        return False
    now = _look_at(hook, last.chain, last.priority, last.handle)
    return now is not None and now.packets == last.packets


def _latest_refresh(hook: Hook, tables: Sequence[Table]) -> tuple[Refresh | None, int | None]:
    """With the packets that its filter has in `tables`. None where no filter is in use, and so none is behind."""
    latest, dumped = None, None
    for flow in _candidates(tables):
        seen = _look_at(hook, flow.chain, flow.priority or 0, flow.handle or 0)
        if seen is None or time.monotonic() - seen.clock > LONGEST_REFRESH_SECONDS:
            continue
        # A last use that follows a refresh too closely to be the next one is a software packet's.
        if latest is None or seen.clock - latest.clock >= _SHORTEST_REFRESH_SECONDS:
            latest, dumped = seen, flow.hardware_packets
        if time.monotonic() - latest.clock < _SHORTEST_REFRESH_SECONDS:
            break
    return latest, dumped


def _candidates(tables: Sequence[Table]) -> list[Flow]:
    """A few filters that may be in use. Software packets set the last use too, so those that had any come later.

    Last come those that have yet to be counted, whose last use is their birth.
    """
    flows = [table.flow(row) for table in tables if table.like.place == "hardware" for row in _rows(table)]

    def has_software(flow: Flow) -> bool:
        return (flow.software_packets or 0) > INSTALL_ALLOWANCE

    return sorted(
        (flow for flow in flows if flow.hardware_packets or not has_software(flow)),
        key=lambda flow: (not flow.hardware_packets, has_software(flow), -(flow.hardware_packets or 0)),
    )


def _rows(table: Table) -> set[int]:
    """Those that have counted the most may all have ended, so some others are taken from all over the table."""
    rows = range(len(table))
    busiest = largest(_CANDIDATES, table.columns.hardware)
    return {*busiest, *rows[:: -max(len(rows) // _CANDIDATES, 1)]}


def _look_at(hook: Hook, chain: int, priority: int, handle: int) -> Refresh | None:
    with explained(f"{hook.port}: could not read a filter"):
        message = read_filter(hook, chain, priority, handle)
        now = time.monotonic()
        if message is None or (ticks := min(_ages(message), default=None)) is None:
            return None
        packets = sum(sum(rows.columns.hardware) for rows in rows_of([[message]]))
    return Refresh(now - ticks / os.sysconf("SC_CLK_TCK"), chain, priority, handle, packets)


def _ages(message: bytes) -> Iterator[int]:
    options = attributes(attributes(message, TCMSG.size).get(TCA_OPTIONS, b""))
    for action in decode_actions(options.get(FLOWER_ACT, b""), str):
        if action.kind in _LAST_ACTIONS and len(times := action.options.get(_TIMES, b"")) >= _LAST_USE.size:
            yield _LAST_USE.unpack_from(times)[0]
