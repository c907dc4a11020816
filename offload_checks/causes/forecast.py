"""Says where a flow would run before it is installed, by the rules that explain one afterwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from offload_checks.causes import chains, judge, leak_rules
from offload_checks.causes.diagnosis import Judge
from offload_checks.causes.subject import Subject
from offload_checks.causes.table import CAUSES, Clue
from offload_checks.model.flows import Cause, Flow, Layer, Verdict
from offload_checks.model.host import HostState
from offload_checks.model.stages import Stages

_FOLLOWS_ITS_PARENT = (3, 6, 0)  # from here OVS keeps a stage out of tc unless a filter leads to it
_FEATURES = {
    "decap": "decapsulation",
    "encap": "encapsulation",
    "recirc": "chains",
    "ct": "conntrack",
    "meter": "meters",
    "check_pkt_len": "length checks",
    "rewrite": "header rewrites",
    "vlan-action": "VLAN actions",
    "mirror": "several outputs",
}


class Forecast(NamedTuple):
    """A flow in `hardware` that has a cause is one that the NIC takes, and whose packets cross the CPU all the same."""

    verdict: Verdict
    refusals: frozenset[Clue] = frozenset()  # every reason why it stays out of the NIC
    depends_on: tuple[str, ...] = ()  # what inhw can't read, and could change the answer

    @property
    def on_cpu(self) -> bool:
        return self.verdict.cause is not None


class Forecaster:
    """`today` has the host's flows. They settle some of what depends on the card."""

    def __init__(self, host: HostState | None, today: Sequence[Flow] = (), ovs_version: str | None = None) -> None:
        self._blind = host is None
        self._judge = Judge(Stages(today), host or HostState(), (), ovs_version)
        kinds = {(flow.outline, flow.in_port, flow.place, not flow.chain): flow for flow in today if flow.layer == "tc"}
        self._today = [(flow.place, self._judge.subject(flow)) for flow in kinds.values() if flow.is_read]
        self._known: dict[object, Forecast] = {}

    def _seen(self, place: str) -> Iterator[Subject]:
        return (subject for where, subject in self._today if where == place)

    @cached_property
    def _taken(self) -> set[Clue]:
        """Doubts that a filter in the NIC has answered."""
        clues = (clue for subject in self._seen("hardware") for clue in judge.nic_refusals(subject))
        return {clue for clue in clues if not judge.holds_anywhere(clue)}

    @cached_property
    def _refused(self) -> set[Clue]:
        """Rare reasons that are the only ones for a filter outside it."""
        each = (list(judge.nic_refusals(subject)) for subject in self._seen("software"))
        return {clue for clues in each if all(clue.rare for clue in clues) for clue in clues}

    @cached_property
    def _proved(self) -> frozenset[str]:
        return frozenset().union(*(subject.shape.traits for subject in self._seen("hardware")))

    def pipeline(self, flows: Sequence[Flow], protocol: int | None, overruled: Collection[Clue] = ()) -> list[Forecast]:
        """For the stages that one packet passes. `overruled` has reasons that are known not to hold for it."""
        forecasts = [self._stage(flow, protocol, frozenset(overruled)) for flow in flows]
        if len(forecasts) == 1 or not any(each.on_cpu for each in forecasts):
            return forecasts
        placed = list(self._behind_ovs(each.verdict.flow for each in forecasts))
        causes = [each.verdict.cause for each in forecasts]
        chains.follow(Stages(placed), causes)
        verdicts = map(Verdict, placed, causes)
        return [each._replace(verdict=verdict) for each, verdict in zip(forecasts, verdicts)]

    def _behind_ovs(self, flows: Iterable[Flow]) -> Iterator[Flow]:
        stranded: set[int] = set()
        for flow in flows:
            placed = replace(flow, place="software", layer="ovs") if flow.chain in stranded else flow
            if placed.layer == "ovs" and (self._judge.version or (0,)) >= _FOLLOWS_ITS_PARENT:
                stranded.update(flow.next_chains)
            yield placed

    def _stage(self, flow: Flow, protocol: int | None, overruled: frozenset[Clue]) -> Forecast:
        key = flow.outline, flow.in_port, not flow.chain, tuple(flow.peers), protocol, overruled
        if key not in self._known:
            self._known[key] = self._foresee(flow, protocol, overruled)
        known = self._known[key]
        placed = replace(flow, place=known.verdict.flow.place, layer=known.verdict.flow.layer)
        return known._replace(verdict=Verdict(placed, known.verdict.cause))

    def _foresee(self, flow: Flow, protocol: int | None, overruled: frozenset[Clue]) -> Forecast:
        in_tc = self._judge.subject(replace(flow, layer="tc"))
        in_ovs = dataclasses.replace(in_tc, layer="ovs")
        # A dump can leave a mask in doubt, but a trace shows the true one.
        refused = (clue._replace(rare=False) for clue in judge.tc_refusals(in_ovs, self._judge.survey))
        by_ovs, _ = self._sifted(refused, overruled)
        by_nic, doubts = self._sifted(judge.nic_refusals(in_tc), overruled)
        if refusals := by_ovs + by_nic:
            layer: Layer = "ovs" if by_ovs or in_tc.policy == "skip_sw" else "tc"
            cause = self._cause(in_tc, by_ovs or by_nic)
            sure = any(self._cause_of(in_tc, clue).confidence == "certain" for clue in refusals)
            depends = () if sure else tuple(each.evidence for each in refusals if CAUSES[each.id].section == "nic")
            return Forecast(Verdict(replace(flow, place="software", layer=layer), cause), frozenset(refusals), depends)
        leaks, more = self._sifted(leak_rules.foreseeable(in_tc, protocol), ())
        unproved = [_FEATURES[each] for each in judge.CARD_DEPENDENT if each in in_tc.shape.traits - self._proved]
        verdict = Verdict(replace(flow, place="hardware", layer="tc"), self._cause(in_tc, leaks) if leaks else None)
        support = [f"support for {', '.join(unproved)}"] if unproved else []
        return Forecast(verdict, depends_on=(*support, *(clue.evidence for clue in doubts + more)))

    def _sifted(self, clues: Iterable[Clue], overruled: Collection[Clue]) -> tuple[list[Clue], list[Clue]]:
        """Those that hold, and the rare ones that may."""
        found = [clue for clue in clues if clue not in overruled and clue not in self._taken]
        # Without a host, most of what is likely would be said of any kernel and card.
        holding = [clue for clue in found if judge.holds_anywhere(clue) or not self._blind]
        holding = [clue for clue in holding if not clue.rare or clue in self._refused]
        return holding, [clue for clue in found if clue not in holding]

    def _cause_of(self, subject: Subject, clue: Clue) -> Cause:
        return self._judge.hedged(subject, clue.cause()) or clue.cause()

    def _cause(self, subject: Subject, clues: list[Clue]) -> Cause | None:
        return self._judge.hedged(subject, judge.conclude(subject, judge.surest_first(clues)))


def foresee(stages: Iterable[tuple[Flow, int | None]], ovs_version: str | None) -> Iterator[Verdict]:
    """For the stages of saved traces, each with its packet's protocol. Without a host, none is surely offloaded."""
    pipelines: list[tuple[list[Flow], int | None]] = []
    for flow, protocol in stages:
        if not (flow.chain and pipelines):
            pipelines.append(([], protocol))
        pipelines[-1][0].append(flow)
    forecaster = Forecaster(None, ovs_version=ovs_version)
    for verdict in (each.verdict for flows, protocol in pipelines for each in forecaster.pipeline(flows, protocol)):
        unplaced = Verdict(replace(verdict.flow, place="unknown", layer=None), verdict.cause)
        yield unplaced if verdict.flow.place == "hardware" else verdict
