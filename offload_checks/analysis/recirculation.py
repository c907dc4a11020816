"""A packet is counted by every stage of a pipeline that it passes. This finds the stage where it left the NIC."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from offload_checks.model.flows import Flow, Verdict
from offload_checks.model.stages import Stage


def software_rate(flow: Flow) -> float | None:
    return flow.software_rate


def software_packets(flow: Flow) -> int | None:
    return flow.software_packets


class Pipelines:
    """The stages that some flows form. Flows are named by their position in `verdicts`."""

    def __init__(self, verdicts: Sequence[Verdict]) -> None:
        self._verdicts = verdicts
        self._members: defaultdict[Stage, list[int]] = defaultdict(list)
        self._feeders: defaultdict[Stage, list[int]] = defaultdict(list)
        self._next: dict[int, list[Stage]] = {}
        for index, verdict in enumerate(verdicts):
            if verdict.flow.chain:
                self._members[verdict.flow.in_port, verdict.flow.chain].append(index)
        for index, verdict in enumerate(verdicts if self._members else ()):
            flow = verdict.flow
            if flow.is_read and flow.recirculates and not flow.orphaned:
                stages = [(flow.in_port, chain) for chain in dict.fromkeys(flow.next_chains) if chain != flow.chain]
                self._next[index] = stages
                for stage in stages:
                    self._feeders[stage].append(index)

    def stages(self) -> Iterator[tuple[list[int], list[int]]]:
        """The flows that recirculate to each later stage, and the stage's own. A stage follows those that feed it."""
        return ((self._feeders.get(stage, []), self._members[stage]) for stage in self._order)

    @cached_property
    def _order(self) -> list[Stage]:
        flows = [verdict.flow for verdict in self._verdicts]
        waiting = {stage: sum(bool(flows[i].chain) for i in self._feeders.get(stage, ())) for stage in self._members}
        order = [stage for stage, count in waiting.items() if not count]
        for stage in order:
            for later in (each for index in self._members[stage] for each in self._next.get(index, ())):
                if later in waiting:
                    waiting[later] -= 1
                    if not waiting[later]:
                        order.append(later)
        return order + [stage for stage, count in waiting.items() if count]  # those in or behind a cycle

    def counted_once(self, measure: Callable[[Flow], float | None]) -> list[float | None]:
        """Each flow's packets on the CPU, less those that an earlier stage has counted there."""
        verdicts = self._verdicts
        counted = [measure(verdict.flow) for verdict in verdicts]
        own = list(counted)
        for feeders, members in self.stages():
            inherited = sum(counted[index] or 0 for index in feeders)
            # No counter says which flow of the stage got them. One that has a cause of its own is the last to.
            for part in _followers_first(verdicts, members) if inherited else ():
                total = sum(counted[index] or 0 for index in part)
                for index in part:
                    if amount := counted[index]:
                        own[index] = amount * max(total - inherited, 0) / total
                inherited = max(inherited - total, 0)
        return own


def _followers_first(verdicts: Sequence[Verdict], members: list[int]) -> tuple[list[int], list[int]]:
    parts: tuple[list[int], list[int]] = [], []
    for index in members:
        flow, cause = verdicts[index].flow, verdicts[index].cause
        follows = flow.place == "hardware" or cause is None or cause.expected or cause.id == "earlier-stage"
        parts[not follows].append(index)
    return parts
