"""Uses of a conntrack zone that keep every packet of a connection on the CPU. Only a whole pipeline shows them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from light import regex
from offload_checks.causes.table import Clue
from offload_checks.model.flows import Cause, Flow
from offload_checks.model.rates import leaks
from offload_checks.model.shape import GRE, TCP, UDP, Shape
from offload_checks.model.stages import Stage, Stages, later_stages, on_cpu, stage_of
from ovs_flows.datapath import number, terms

_STATE = regex(r"ct_state\([^()]*\)")
_FEWEST_PACKETS = 100  # fewer may be the first packets of connections that the other direction commits
# What a flow is given when its own text shows no more than that conntrack is involved.
_GUESSES = frozenset({"ct-handshake", "ct-entry-missing", "ct-state-new", "unknown"})


class Lookup(NamedTuple):
    """One ct action."""

    zone: int | None  # None where the text leaves it out
    commits: bool
    translates: bool


@lru_cache(4096)
def _lookups(actions: str | None) -> tuple[Lookup, ...]:
    if not actions or "ct" not in actions:
        return ()
    calls = (dict(terms(term.arguments)) for term in Shape("", actions, later_stage=True).actions if term.name == "ct")
    return tuple(
        Lookup(number(each.get("zone", "0")), "commit" in each or "force_commit" in each, "nat" in each)
        for each in calls
    )


@lru_cache(256)
def _state_is_new(state: str) -> bool:
    flags = Shape(state, "", later_stage=True).ct_state
    return "+new" in flags or ({"+trk", "-est"} <= flags and not {"-new", "+rel", "+inv"} & flags)


def _is_new(flow: Flow) -> bool:
    state = _STATE.search(flow.match or "")
    return state is not None and _state_is_new(state[0])


def _commits(flows: Iterable[Flow]) -> set[int | None]:
    return {each.zone for flow in flows for each in _lookups(flow.actions) if each.commits}


def _has(zones: set[int | None], zone: int | None) -> bool:
    return bool(zones) if zone is None else not zones.isdisjoint({zone, None})


def _named(zone: int | None) -> str:
    return "its zone" if zone is None else f"zone {zone}"


def uncommitted(zone: int | None) -> Clue:
    evidence = f"packets leave ct as +new and are forwarded, but no stage commits them to {_named(zone)}"
    return Clue("ct-never-committed", evidence, "likely")


def blame_zones(stages: Stages, causes: list[Cause | None]) -> None:
    """Replace the guesses that a pipeline can better."""
    zones = _Zones(stages)
    for index, flow in enumerate(stages.flows):
        if flow.chain and flow.is_read and _may_be_stuck(flow, causes[index]):
            for at, clue in zones.never_committed(index) if _is_new(flow) else zones.missed(index):
                if _may_be_stuck(stages.flows[at], causes[at]):
                    causes[at] = clue.cause()
        if (
            flow.is_read
            and causes[index]
            and _may_be_stuck(flow, causes[index])
            and (found := zones.untranslated(flow))
        ):
            causes[index] = found.cause()


def _may_be_stuck(flow: Flow, cause: Cause | None) -> bool:
    if cause is None:
        return flow.place == "hardware" and leaks(flow) is None and not flow.userspace
    return cause.id in _GUESSES and (flow.place == "hardware" or cause.id == "ct-state-new")


class _Zones:
    def __init__(self, stages: Stages) -> None:
        self._stages, self._flows = stages, stages.flows
        self._blamed: set[Stage] = set()
        # A stage has many flows, and these are the same for each.
        self._zone_before = cache(self._find_zone_before)
        self._committed_in = cache(self._find_committed_in)
        self._forwards = cache(self._find_forwards)
        self._is_mostly_new = cache(self._find_is_mostly_new)
        self._missed_before = cache(self._find_missed_before)
        self._translations = cache(self._find_translations)

    def _feeders(self, stage: Stage) -> list[Flow]:
        return [self._flows[at] for at in self._stages.feeders(stage)]

    def _members(self, stage: Stage) -> list[Flow]:
        return [self._flows[at] for at in self._stages.members(stage)]

    def never_committed(self, index: int) -> Iterator[tuple[int, Clue]]:
        """The flow that matches new connections, and those that look them up for it."""
        flow, stages = self._flows[index], self._stages
        if (flow.packets or 0) < _FEWEST_PACKETS or stages.protocol(flow) not in (None, TCP, UDP, GRE):
            return
        stage, after = stage_of(flow), list(stages.reach(later_stages(flow)))
        zone = self._zone_before(stage)
        commits = _commits([flow]).union(
            *(self._committed_in(each, False) for each in after),
            *(self._committed_in(each, True) for each in stages.reach([stage], backwards=True)),
        )
        if _has(commits, zone) or not (flow.outputs or any(map(self._forwards, after))):
            return
        # A stage that the dump lacks may commit it, and so may the replies.
        unseen = not all(map(stages.members, after)) or _has(self._committed_anywhere, zone)
        if unseen and not self._is_mostly_new(stage):
            return
        yield index, uncommitted(zone)
        if stage not in self._blamed and self._is_mostly_new(stage):
            self._blamed.add(stage)
            yield from ((at, uncommitted(zone)) for at in stages.feeders(stage))

    def missed(self, index: int) -> Iterator[tuple[int, Clue]]:
        """A lookup that fails in the NIC after an earlier one has found the connection there.

        In one zone, software reuses what the first lookup found, while the NIC looks up the translated packet anew.
        """
        flow = self._flows[index]
        lookup = next(iter(_lookups(flow.actions)), None)
        if not leaks(flow) or lookup is None or lookup.commits or lookup.zone is None:
            return
        first = self._translations(stage_of(flow)).get(lookup.zone)
        # The first packets of a connection miss both lookups.
        if first is not None and 2 * on_cpu(first) < on_cpu(flow):
            evidence = (
                f"ct(zone={lookup.zone}) again, after an earlier stage's ct(zone={lookup.zone},nat) ran in the NIC"
            )
            yield index, Clue("ct-zone-twice", evidence, "likely")
        elif (flow.software_packets or 0) >= _FEWEST_PACKETS and self._misses_more(flow):
            evidence = f"ct(zone={lookup.zone}) finds no entry for connections that the stage before found in the NIC"
            yield index, Clue("ct-entry-missing", evidence, "likely")

    def untranslated(self, flow: Flow) -> Clue | None:
        """mlx5 in Linux 6.12 keeps a translated connection only in the table that a ct with nat looks in."""
        lookup = next(iter(_lookups(flow.actions)), None)
        if not leaks(flow) or lookup is None or lookup.commits or lookup.translates or lookup.zone is None:
            return None
        later = (each for stage in self._stages.reach(later_stages(flow)) for each in self._members(stage))
        if not any(
            re.search(rf"ct\(commit,zone={lookup.zone},[^()]*nat\((?:src|dst)=", each.actions or "") for each in later
        ):
            return None
        evidence = f"ct(zone={lookup.zone}) without nat finds no entry for a connection that a later stage translates"
        return Clue("ct-zone-twice", evidence, "likely")

    def _find_translations(self, stage: Stage) -> dict[int | None, Flow]:
        """Of the earlier flows that translate in each zone, the one with the fewest packets on the CPU."""
        earlier = (flow for each in self._stages.reach([stage], backwards=True) for flow in self._feeders(each))
        used = sorted((flow for flow in earlier if flow.hardware_packets), key=on_cpu, reverse=True)
        return {lookup.zone: flow for flow in used for lookup in _lookups(flow.actions) if lookup.translates}

    def _misses_more(self, flow: Flow) -> bool:
        """Both now and in all, since the stages are not read at one instant, nor installed at one."""
        before = self._missed_before(stage_of(flow))
        return before is not None and 2 * before[0] < on_cpu(flow) and 2 * before[1] < (flow.software_packets or 0)

    def _find_missed_before(self, stage: Stage) -> tuple[float, int] | None:
        """The rate and count on the CPU of the lookups that lead to the stage, if every way there has one."""
        feeders = self._feeders(stage)
        if not (feeders and all(_lookups(flow.actions) and flow.hardware_packets for flow in feeders)):
            return None
        return sum(map(on_cpu, feeders)), sum(flow.software_packets or 0 for flow in feeders)

    def _find_zone_before(self, stage: Stage) -> int | None:
        zones = {lookups[-1].zone if (lookups := _lookups(flow.actions)) else None for flow in self._feeders(stage)}
        return zones.pop() if len(zones) == 1 else None

    def _find_committed_in(self, stage: Stage, on_the_way_in: bool) -> set[int | None]:
        return _commits(self._feeders(stage) if on_the_way_in else self._members(stage))

    def _find_forwards(self, stage: Stage) -> bool:
        members = self._members(stage)
        return not members or any(not flow.is_read or flow.outputs for flow in members)

    def _find_is_mostly_new(self, stage: Stage) -> bool:
        members = self._members(stage)
        new = sum(flow.packets or 0 for flow in members if _is_new(flow))
        return 2 * new > sum(flow.packets or 0 for flow in members)

    @cached_property
    def _committed_anywhere(self) -> set[int | None]:
        return _commits(self._flows)
