"""Gathers the flower filters of one hook in tables."""

from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter

from offload_checks.model.flows import Flow, Place
from offload_checks.model.policer import Policer
from offload_checks.model.sample import Hook
from offload_checks.tc.index import Index, Keys
from offload_checks.tc.table import Rows, Table, all_keys, paired


class HookFilters:
    """Those that have a handle and a UFID, which leaves out placeholders and OVS's probes."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._tables: dict[tuple[bool, bool], Table] = {}
        self.policers: set[Policer] = set()

    def add(self, decoded: Iterable[Rows]) -> None:
        hook = self._hook
        for columns, in_hw, skip_hw in decoded:
            place: Place = "hardware" if in_hw else "software"
            like = Flow(None, hook.port, place, "tc", block=hook.block, egress=hook.egress, skip_hw=skip_hw)
            table = Table(like, columns)
            if (whole := self._tables.setdefault((in_hw, skip_hw), table)) is not table:
                for column, more in zip(whole.columns, columns):
                    column.extend(more)

    @cached_property
    def tables(self) -> list[Table]:
        """The rows of each agree on `place` and `skip_hw`."""
        return _without_repeats([table for table in self._tables.values() if table])

    @property
    def flows(self) -> list[Flow]:
        flows = (flow for table in self.tables for flow in table.flows())
        return sorted(flows, key=attrgetter("chain", "priority", "handle"))


def _without_repeats(tables: list[Table]) -> list[Table]:
    """A dump resumes by position, so under churn it repeats filters."""
    places = [paired(table.columns.chain, table.columns.info) for table in tables]
    keys = all_keys([Keys(place, place, table.columns.handle) for place, table in zip(places, tables)])
    if Index(keys).distinct == sum(map(len, tables)):
        return tables
    taken: set[tuple[int, int, int]] = set()
    kept = []
    for table in tables:
        columns = table.columns
        rows = dict(zip(zip(columns.chain, columns.info, columns.handle), range(len(table))))
        kept.append(table.take([row for place, row in rows.items() if place not in taken]))
        taken.update(rows)
    return [table for table in kept if table]
