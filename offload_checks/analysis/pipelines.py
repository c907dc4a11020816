"""Lines flows up as a packet meets them, from recirc_id 0 to its output.

Many flows share a stage, and no counter says which of them got an earlier flow's packets. So a pipeline takes, at each
stage, the busiest flow whose match agrees with the others.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import field
from functools import cache
from itertools import islice, product

from light import record
from offload_checks.analysis.acceptance import Waived
from offload_checks.analysis.traffic_match import TrafficMatch
from offload_checks.model.flows import Flow, Verdict
from offload_checks.model.headers import Bits, headers, rewritten
from offload_checks.model.stages import Stage, Stages, later_stages, on_cpu, stage_of

_MOST_TRIED = 64  # flows of a stage, besides those that share an address or a port
_MOST_STAGES = 32
_Candidates = tuple[list[int], dict[tuple[str, Bits], list[int]]]


@record
class Pipeline:
    stages: tuple[Verdict, ...]

    @property
    def left_at(self) -> int | None:
        """The position of the stage from which packets are on the CPU. None also if that stage is not among these.

        Handshakes reach the CPU at an early stage that all traffic shares, so a fault goes before them.
        """
        slow = [at for at, each in enumerate(self.stages) if each.cause or each.flow.place == "software"]
        first = next((at for at in slow if not _belongs_on_cpu(self.stages[at])), slow[0] if slow else None)
        return None if first is None or _only_follows(self.stages[first]) else first


@record
class Chosen:
    """The flows that some traffic can take."""

    verdicts: list[Verdict] = field(default_factory=list)
    pipelines: list[Pipeline] = field(default_factory=list)
    unread: int = 0  # healthy flows that it may take too, but whose text is not known


def broken_pipelines(verdicts: Sequence[Verdict], limit: int | None) -> list[Pipeline]:
    """Those of several stages that have a fault, the worst first."""
    faulty = (at for at, verdict in enumerate(verdicts) if _is_faulty(verdict) and not verdict.flow.orphaned)
    seeds = [at for at in faulty if verdicts[at].flow.chain or later_stages(verdicts[at].flow)]
    if not seeds:
        return []
    paths = _Finder(verdicts, wanted=lambda _: True).paths(seeds, keep=lambda path: len(path) > 1)
    return [Pipeline(tuple(verdicts[at] for at in path)) for path in islice(paths, limit)]


def choose(verdicts: Sequence[Verdict], ports: Collection[str] | None, match: TrafficMatch | None) -> Chosen:
    """The pipelines that come from or lead to one of the ports, and can carry the traffic."""
    flows = [verdict.flow for verdict in verdicts]
    stages = Stages(flows)

    def touches(flow: Flow) -> bool:
        return ports is None or flow.in_port in ports or (flow.is_read and any(map(flow.sends_to, ports)))

    def may_pass(path: Iterable[int]) -> bool:
        return match is None or match.may_pass([headers(flows[at].match) for at in path])

    unread = {
        at
        for at, flow in enumerate(flows)
        if not (flow.match or verdicts[at].cause) and (match is not None or not touches(flow))
    }
    touching = {at for at, flow in enumerate(flows) if at not in unread and touches(flow)}
    ends = list({stage_of(flows[at]) for at in touching if flows[at].chain}) if ports is not None else []
    on_the_way = touching.union(*map(stages.feeders, stages.reach(ends, backwards=True)))
    wanted = {at for at in on_the_way if may_pass([at])}
    # After a translation the traffic has other addresses, so there a flow's own match can't rule it out.
    translated = {stage for at in wanted for stage in later_stages(flows[at]) if rewritten(flows[at].actions)}
    seeds = wanted | on_the_way & set().union(*map(stages.members, stages.reach(list(translated))))
    finder = _Finder(verdicts, wanted.__contains__)
    paths = list(finder.paths(sorted(seeds), keep=lambda path: not touching.isdisjoint(path) and may_pass(path)))
    return Chosen(
        [verdicts[at] for at in sorted(set().union(*paths))],
        [Pipeline(tuple(verdicts[at] for at in path)) for path in paths],
        sum(flows[at].count for at in unread),
    )


def _belongs_on_cpu(verdict: Verdict) -> bool:
    return verdict.cause is not None and verdict.cause.expected and not isinstance(verdict.cause, Waived)


def _only_follows(verdict: Verdict) -> bool:
    return verdict.cause is not None and verdict.cause.id == "earlier-stage"


def _is_faulty(verdict: Verdict) -> bool:
    return verdict.cause is not None and not verdict.cause.expected


def _agrees(path: Sequence[Flow], untranslated: bool) -> bool:
    """Whether one packet can match them all, and with `untranslated` one whose connection has no NAT."""
    known: dict[str, Bits] = {}
    for flow in path:
        for name, bits in headers(flow.match).items():
            if name in known and not bits.overlaps(known[name]):
                return False
            known[name] = bits
        for name in rewritten(flow.actions, untranslated):
            known.pop(name, None)
    return True


class _Finder:
    def __init__(self, verdicts: Sequence[Verdict], wanted: Callable[[int], bool]) -> None:
        self._verdicts, self._wanted = verdicts, wanted
        self._flows = [verdict.flow for verdict in verdicts]
        self._stages = Stages(self._flows)
        self._candidates = cache(self._rank)

    def paths(self, seeds: Iterable[int], keep: Callable[[list[int]], bool]) -> Iterator[list[int]]:
        """A path through each seed that no earlier path has. Faults come first, and then the busiest."""
        covered: set[int] = set()
        for seed in sorted(seeds, key=self._urgency, reverse=True):
            if seed not in covered and keep(path := self._through(seed)):
                covered.update(path)
                yield path

    def _urgency(self, index: int) -> tuple[bool, bool, float]:
        verdict = self._verdicts[index]
        faulty = _is_faulty(verdict)
        return faulty and not _only_follows(verdict), faulty, self._traffic(index, faulty)

    def _traffic(self, index: int, in_software: bool) -> float:
        flow = self._flows[index]
        return on_cpu(flow) if in_software else (flow.packets if flow.rate is None else flow.rate) or 0

    def _through(self, seed: int) -> list[int]:
        path = [seed]
        if self._flows[seed].orphaned:
            return path
        while self._flows[path[0]].chain and (found := self._next(path, stage_of(self._flows[path[0]]), True)):
            path = found
        while (following := later_stages(self._flows[path[-1]])) and (found := self._next(path, following[-1], False)):
            path = found
        return path

    def _next(self, path: list[int], stage: Stage, backwards: bool) -> list[int] | None:
        """The path with one more flow at that end."""
        end = path[0] if backwards else path[-1]
        verdict = self._verdicts[end]
        # A stage with a fault of its own is fed from the NIC, and only what comes after it is on the CPU too.
        beside_cpu = _only_follows(verdict) if backwards else _is_faulty(verdict)
        ranked, by_field = self._candidates(stage, backwards, beside_cpu)
        # In a crowded stage, the rarest value that two flows share tells best that they belong together.
        alike = min(filter(None, map(by_field.get, headers(verdict.flow.match).items())), key=len, default=[])
        flows, tried = [self._flows[at] for at in path], alike[:_MOST_TRIED] + ranked[:_MOST_TRIED]
        # OVN passes nearly every packet through `nat`, and translates few.
        for untranslated, index in product((True, False), tried) if len(path) < _MOST_STAGES else ():
            flow = self._flows[index]
            if index not in path and _agrees([flow, *flows] if backwards else [*flows, flow], untranslated):
                return [index, *path] if backwards else [*path, index]
        return None

    def _rank(self, stage: Stage, backwards: bool, beside_cpu: bool) -> _Candidates:
        """The likeliest first, and in a large stage also by each value that they match."""

        def key(index: int) -> tuple[bool, bool, float]:
            faulty = _is_faulty(self._verdicts[index])
            return self._wanted(index), faulty == beside_cpu, self._traffic(index, faulty)

        flows = self._stages.feeders(stage) if backwards else self._stages.members(stage)
        ranked = sorted(flows, key=key, reverse=True)
        by_field = defaultdict(list)
        for index in ranked if len(ranked) > _MOST_TRIED else ():
            for each in headers(self._flows[index].match).items():
                by_field[each].append(index)
        return ranked, by_field
