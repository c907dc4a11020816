"""What a change of rules would do to today's traffic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from offload_checks.model.flows import Cause
from offload_checks.model.packet_fields import Headers, covers, from_openflow, in_port_of, overlaid, overlap, value_of
from offload_checks.model.shape import skeleton
from offload_checks.predict.outcome import Oracle, Outcome
from offload_checks.predict.traffic import Stream
from offload_checks.predict.ways import ESTABLISHED, NEW, STAND_INS, Answers, Step, completed, follow, once_established
from ovs_flows.replica import Replica
from ovs_flows.rules import Rule
from ovs_flows.sandbox import Refused

Move = Literal["leaves", "enters"]

MOST_PROBES = 64  # packets that are traced for one stream
# A rule can't be reached by choosing these. A stream has its own, or the pipeline gives them.
_NOT_CHOSEN = ("recirc_id", "ct_", "dp_hash", "pkt_mark", "skb_priority", "tpid")


@dataclass(frozen=True)
class Effect:
    stream: Stream
    move: Move
    whole: bool  # False: the new rules tell apart packets that its flows do not, and only some of them move
    outcome: Outcome  # of a packet that moves
    cause: Cause  # that it would have, or that it would lose
    rules: tuple[Rule, ...]
    hits: bool  # False: it only gets the mask of those rules


@dataclass(frozen=True)
class Change:
    added: Sequence[Rule]
    removed: Sequence[Rule]
    streams: Sequence[Stream]  # those that pass the bridge
    effects: Sequence[Effect]
    unreached: Sequence[Rule]  # added rules that no packet of today can hit
    unlike: Sequence[Stream]  # the copy does not treat them as the switch does, even before the change
    crowded: Sequence[Stream]  # they could hit more kinds of rule than were tried
    depends_on: Sequence[str]  # for the traffic that changes and would be in the NIC


class _Target(NamedTuple):
    """A rule that came or went, as something to aim a packet at."""

    match: Headers
    device: str | None
    kind: object


class Comparison:
    """Make it before the copy's rules change, and call `after` when they have."""

    def __init__(self, copy: Replica, oracle: Oracle, streams: Sequence[Stream]) -> None:
        self._copy, self._oracle = copy, oracle
        self._before: list[tuple[Stream, list[Step]]] = []
        self._unlike: list[Stream] = []
        for stream in streams:
            try:
                way = self._follow(stream, completed(stream.known))
            except Refused:  # its port has gone since the dump
                self._unlike.append(stream)
                continue
            if any(copy.bridge in step.traced.bridges for step in way):
                self._before.append((stream, way))
                self._unlike += [stream] * _differs(stream, way)

    def _follow(self, stream: Stream, packet: Headers, otherwise: Answers = lambda _: ESTABLISHED) -> list[Step]:
        return follow(self._copy, stream.in_port, packet, _answers(stream, otherwise), stream.hashed)

    def after(self, added: Sequence[Rule], removed: Sequence[Rule], devices: dict[str, str]) -> Change:
        """`devices` has the datapath's name for each OpenFlow port of the bridge."""
        targets = [_target(rule, devices) for rule in (*added, *removed)]
        effects, crowded, reached, depends = list[Effect](), [], set[Rule](), dict[str, None]()
        for stream, way in self._before:
            before = self._oracle.outcome(way)
            outcomes = list(self._probe(stream, before, targets))
            crowded += [stream] * (len(outcomes) == MOST_PROBES)
            reached.update(rule for each in outcomes for rule in each.hits(added))
            effects += _effects(stream, before, outcomes, added, removed)
            changed = (each for each in outcomes if not each.cause and _outline(each.steps) != _outline(way))
            depends |= dict.fromkeys(text for each in changed for text in each.depends_on)
        passing = [stream for stream, _ in self._before]
        unreached = [rule for rule in added if rule not in reached]
        return Change(added, removed, passing, effects, unreached, self._unlike, crowded, list(depends))

    def _probe(self, stream: Stream, before: Outcome, targets: Sequence[_Target]) -> Iterator[Outcome]:
        """One packet stands for the stream, unless the new flows match more than today's, and so split it."""
        # Whatever the rules of inhw hold against a flow that is in the NIC today is wrong for this card.
        overruled = before.refusals if all(flow.place == "hardware" for flow in stream.flows) else frozenset()
        known, zones = stream.known, {zone for zone, _ in stream.lookups}
        for count, packet in enumerate(_packets(stream, targets), 1):
            way, first = self._follow(stream, packet), list[Step]()
            if any(value_of(step.packet, "ct_zone") not in zones for step in way if value_of(step.packet, "ct_state")):
                first = self._follow(stream, packet, lambda _: NEW)
                way = self._follow(stream, packet, once_established(first))
            yield self._oracle.outcome(way, overruled, first)
            if count == MOST_PROBES or (count == 1 and all(covers(_chosen(step.traced.match), known) for step in way)):
                return


def _answers(stream: Stream, otherwise: Answers) -> Answers:
    lookups = stream.lookups

    def answer(zone: int) -> Headers:
        for at, (known, match) in enumerate(lookups):
            if known == zone:
                del lookups[at]
                told = {name: bits for name, bits in match.items() if name.startswith(("ct_", "nw_", "ipv6_", "tp_"))}
                # A stage that only looks at +trk says nothing of the rest.
                return told if stream.is_new and "ct_state" in told else overlaid(ESTABLISHED, told)
        return NEW if stream.is_new else otherwise(zone)

    return answer


def _chosen(match: Headers) -> Headers:
    return {name: bits for name, bits in match.items() if not name.startswith(_NOT_CHOSEN)}


def _target(rule: Rule, devices: dict[str, str]) -> _Target:
    match = _chosen(from_openflow(rule.match))
    kind = rule.table, frozenset(match), match.get("nw_proto"), skeleton(_without_numbers(rule.actions))
    return _Target(match, devices.get(in_port_of(rule.match) or ""), kind)


def _without_numbers(actions: str) -> str:
    """Rules that differ only in the values that they set are one kind. Those with other outputs are not."""
    return ",".join(each.partition("->")[2] or each for each in actions.split(","))


def _packets(stream: Stream, targets: Sequence[_Target]) -> Iterator[Headers]:
    """Two that have little in common, and then one for each kind of changed rule that the stream may hit."""
    known = stream.known
    yield from (completed(known, stand_in) for stand_in in STAND_INS)
    tunnelled = not known.keys().isdisjoint(("tun_dst", "tun_ipv6_dst"))
    tried = set()
    for match, device, kind in targets:
        elsewhere = device not in (None, stream.in_port)
        if kind not in tried and not elsewhere and overlap(match, known) and not covers(match, known):
            tried.add(kind)
            aim = {name: bits for name, bits in match.items() if tunnelled or not name.startswith("tun_")}
            yield completed(overlaid(known, aim))


def _outline(way: Sequence[Step]) -> list[tuple[str, str]]:
    return [step.flow.outline for step in way]


def _differs(stream: Stream, way: Sequence[Step]) -> bool:
    """Whether the two send it to other ports. A stream lacks the stages that branch off, or that have no flow."""
    theirs = {output.port for flow in stream.flows[: len(way)] for output in flow.outputs}
    ours = {output.port for step in way for output in step.flow.outputs}
    return theirs != ours if len(way) == len(stream.flows) else not theirs <= ours


def _effects(
    stream: Stream, before: Outcome, outcomes: Sequence[Outcome], added: Sequence[Rule], removed: Sequence[Rule]
) -> Iterator[Effect]:
    on_cpu = [each for each in outcomes if each.cause]
    leaks = before.cause is not None and not before.refusals
    if stream.in_hardware and not leaks:
        by_cause = {(each.cause.id, each.cause.fix): (each, each.cause) for each in reversed(on_cpu) if each.cause}
        for outcome, cause in reversed(by_cause.values()):
            rules, hits = outcome.culprits(added)
            yield Effect(stream, "leaves", len(on_cpu) == len(outcomes), outcome, cause, tuple(rules), hits)
    elif before.cause and not stream.is_new and len(on_cpu) < len(outcomes):
        outcome = next(each for each in outcomes if not each.cause)
        rules, hits = before.culprits(removed)
        yield Effect(stream, "enters", not on_cpu, outcome, before.cause, tuple(rules), hits)
