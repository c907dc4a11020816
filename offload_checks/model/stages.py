"""How flows lead to one another by recirculation. Flows are named by their position in the list."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Optional

from light import regex
from offload_checks.model.flows import Flow

# Packets keep their input port from stage to stage, and hand-written chains reuse numbers across ports.
Stage = tuple[Optional[str], int]

_PROTOCOL = regex(r"ipv[46]\([^()]*proto=([0-9]{1,3})(?:/0xff)?[,)]")
_LONGEST = 32  # stages; OVS itself gives up far sooner


def stage_of(flow: Flow) -> Stage:
    return flow.in_port, flow.chain


def later_stages(flow: Flow) -> list[Stage]:
    """A scan reads every filter of a port that has a stage on the CPU, so an unread one is in no broken pipeline."""
    return [(flow.in_port, chain) for chain in flow.next_chains] if flow.is_read and flow.recirculates else []


def matched_protocol(flow: Flow) -> int | None:
    found = _PROTOCOL.search(flow.match or "")
    return int(found[1]) if found else None


def on_cpu(flow: Flow) -> float:
    """Its packets in software: their rate if that is known, else their number, else that of all its packets."""
    amounts = flow.software_rate, flow.software_packets, flow.packets
    return next((amount for amount in amounts if amount is not None), 0)


class Stages:
    def __init__(self, flows: Sequence[Flow]) -> None:
        self.flows = flows
        self._protocols: dict[tuple[Stage, bool], int | None] = {}
        self._neighbours: dict[tuple[Stage, bool], set[Stage]] = {}

    @cached_property
    def _members(self) -> dict[Stage, list[int]]:
        members = defaultdict(list)
        for index, flow in enumerate(self.flows):
            if flow.chain and not flow.orphaned:
                members[stage_of(flow)].append(index)
        return members

    @cached_property
    def _feeders(self) -> dict[Stage, list[int]]:
        feeders = defaultdict(list)
        for index, flow in enumerate(self.flows):
            for stage in () if flow.orphaned else dict.fromkeys(later_stages(flow)):
                feeders[stage].append(index)
        return feeders

    def members(self, stage: Stage) -> Sequence[int]:
        """The flows of a stage after the first."""
        return self._members.get(stage, ())

    def feeders(self, stage: Stage) -> Sequence[int]:
        """The flows that recirculate to it."""
        return self._feeders.get(stage, ())

    def reach(self, starts: Sequence[Stage], backwards: bool = False) -> Iterator[Stage]:
        """These stages and all that follow them, or all that lead to them. The nearest come first."""
        seen, level = set(starts), list(starts)
        for _ in range(_LONGEST):
            yield from level
            level = sorted({each for stage in level for each in self._next(stage, backwards)} - seen, key=str)
            if not level:
                return
            seen.update(level)

    def _next(self, stage: Stage, backwards: bool) -> set[Stage]:
        if (stage, backwards) not in self._neighbours:
            earlier = (stage_of(self.flows[at]) for at in self.feeders(stage))
            later = (each for at in self.members(stage) for each in later_stages(self.flows[at]))
            self._neighbours[stage, backwards] = set(earlier if backwards else later)
        return self._neighbours[stage, backwards]

    def protocol(self, flow: Flow) -> int | None:
        """The IP protocol of the flow's packets on the CPU. If it matches none, the stages around it may."""
        found = matched_protocol(flow)
        if found is None and flow.chain:
            found = self._protocol_at(stage_of(flow), backwards=True)
        if found is None and (following := later_stages(flow)):
            found = self._protocol_at(following[0], backwards=False)
        return found

    def _protocol_at(self, start: Stage, backwards: bool) -> int | None:
        """That which all earlier flows match, or that of the later flow with the most packets on the CPU."""
        if (start, backwards) not in self._protocols:
            found = (self._sole(stage) if backwards else self._busiest(stage) for stage in self._line(start, backwards))
            self._protocols[start, backwards] = next((each for each in found if each is not None), None)
        return self._protocols[start, backwards]

    def _line(self, stage: Stage, backwards: bool) -> Iterator[Stage]:
        """As far as there is no doubt which way most packets take."""
        for _ in range(_LONGEST):
            yield stage
            busiest = None if backwards else self._busiest_flow(stage)
            onward = list(self._next(stage, True)) if backwards else later_stages(busiest) if busiest else []
            if len(onward) != 1:
                return
            stage = onward[0]

    def _sole(self, stage: Stage) -> int | None:
        protocols = {matched_protocol(self.flows[at]) for at in self.feeders(stage)}
        return protocols.pop() if len(protocols) == 1 else None

    def _busiest_flow(self, stage: Stage) -> Flow | None:
        return max(filter(on_cpu, map(self.flows.__getitem__, self.members(stage))), key=on_cpu, default=None)

    def _busiest(self, stage: Stage) -> int | None:
        flow = self._busiest_flow(stage)
        return matched_protocol(flow) if flow else None
