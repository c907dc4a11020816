"""The report of `inhw predict`, as text and as JSON."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from agent.console.layout import paragraphs
from offload_checks.analysis.summary import cause_json, count, standing
from offload_checks.causes.table import CAUSES
from offload_checks.model.flows import Cause, Flow
from offload_checks.model.packet_fields import value_of
from offload_checks.model.shape import CT_FLAGS, brief_match
from offload_checks.predict.change import MOST_PROBES, Change, Effect
from offload_checks.predict.outcome import Outcome
from offload_checks.predict.packets import PacketForecast
from offload_checks.predict.prediction import Prediction
from offload_checks.predict.traffic import Stream
from offload_checks.predict.ways import Step

_SHOWN = 5
_CONCLUSIONS = {
    "finding": "Some traffic would fall back to the CPU.",
    "inconclusive": "Inconclusive: nothing that was traced would fall back, but see the notes.",
    "fine": "Nothing would fall back.",
}


def _packets(streams: Iterable[Stream]) -> int:
    return sum(stream.packets for stream in {id(each): each for each in streams}.values())


def _moving(change: Change, move: str, whole: bool) -> list[Stream]:
    return [each.stream for each in change.effects if (each.move, each.whole) == (move, whole)]


def _notes(prediction: Prediction) -> Iterator[str]:
    if (change := prediction.change) is None:
        return
    if not change.streams and not prediction.packets:
        yield f"No traffic passes {prediction.bridge} now. Run this while it does, or describe some with --packet."
    if untraced := prediction.untraced:
        left_out = f"{count(len(untraced), 'flow')} with {count(_packets(untraced), 'packet')}"
        yield f"Left out the least busy {left_out}. Raise --flows."
    if unlike := change.unlike:
        yield (
            f"The copy does not forward {count(len(unlike), 'flow')} as the switch does, such as "
            f"{_flow(unlike[0].flows[-1])}. If the switch was being changed, try again."
        )
    if change.crowded:
        split = count(len(change.crowded), "flow")
        yield f"The new rules split {split} more than {MOST_PROBES} ways. Try fewer at once."


def _state(step: Step) -> list[str]:
    return [flag for flag, bit in CT_FLAGS.items() if value_of(step.packet, "ct_state") & bit]


def _outcome_json(outcome: Outcome) -> dict[str, Any]:
    stages = [
        {key: getattr(each.verdict.flow, key) for key in ("chain", "in_port", "place", "layer", "match", "actions")}
        | {"ct_state": _state(step), "cause": each.verdict.cause and cause_json(each.verdict.cause)}
        for step, each in zip(outcome.steps, outcome.forecasts)
    ]
    return {
        "runs": "software" if outcome.cause else "hardware",
        "cause": outcome.cause and cause_json(outcome.cause),
        "depends_on": outcome.depends_on,
        "stages": stages,
    }


def _effect_json(effect: Effect) -> dict[str, Any]:
    return {
        "move": effect.move,
        "whole": effect.whole,
        "in_port": effect.stream.in_port,
        "packets": effect.stream.packets,
        "ufids": [flow.ufid for flow in effect.stream.flows],
        "cause": cause_json(effect.cause),
        "rules": list(map(str, effect.rules)),
        "hits": effect.hits,
        "after": _outcome_json(effect.outcome),
    }


def _change_json(change: Change) -> dict[str, Any]:
    packets = {
        "total": _packets(change.streams),
        "hardware": _packets(each for each in change.streams if each.in_hardware),
        "leave": _packets(_moving(change, "leaves", True)),
        "may_leave": _packets(_moving(change, "leaves", False)),
        "enter": _packets(_moving(change, "enters", True)),
        "may_enter": _packets(_moving(change, "enters", False)),
    }
    return {
        "added": len(change.added),
        "removed": len(change.removed),
        "flows": len(change.streams),
        "packets": packets,
        "effects": list(map(_effect_json, change.effects)),
        "unreached": list(map(str, change.unreached)),
        "depends_on": list(change.depends_on),
    }


def prediction_json(prediction: Prediction) -> dict[str, Any]:
    return {
        "schema": 1,
        "status": prediction.status,
        "bridge": prediction.bridge,
        "notes": list(_notes(prediction)),
        "packets": [
            {"packet": each.text, **_outcome_json(each.outcome), "first": each.first and _outcome_json(each.first)}
            for each in prediction.packets
        ],
        "rules": prediction.change and _change_json(prediction.change),
    }


def _flow(flow: Flow) -> str:
    return f"{brief_match(flow.match)} -> {flow.actions}"


def _heading(cause: Cause) -> str:
    return f"{cause.id}: {CAUSES[cause.id].title} ({standing(cause) or cause.confidence})"


def _advice(cause: Cause) -> Iterator[str]:
    yield f"  Evidence: {cause.evidence}"
    if not cause.expected:
        yield f"  Fix: {cause.fix}"


def _depends(texts: Sequence[str]) -> list[str]:
    return [f"  Depends on the card or the host: {'; '.join(texts[:_SHOWN])}"] if texts else []


def _stage_lines(outcome: Outcome) -> Iterator[str]:
    for number, (step, each) in enumerate(zip(outcome.steps, outcome.forecasts), 1):
        flow, cause = each.verdict.flow, each.verdict.cause
        where = f"on the CPU ({cause.id})" if cause else "in the NIC"
        after = f", after ct in zone {value_of(step.packet, 'ct_zone')} as {'+'.join(_state(step))}" * bool(
            _state(step)
        )
        yield f"  Stage {number}{after}: {where}"
        yield f"    {_flow(flow)}"


def _packet_lines(forecast: PacketForecast) -> Iterator[str]:
    outcome, cause = forecast.outcome, forecast.outcome.cause
    yield f"Packet: {forecast.text}"
    yield f"  Would run {'on the CPU' if cause else 'in the NIC'}{', once established' * bool(forecast.first)}."
    yield from _stage_lines(outcome)
    if cause:
        yield from (f"  {_heading(cause)}", *(f"  {line}" for line in _advice(cause)))
    yield from _depends(outcome.depends_on)
    if forecast.first:
        yield "  A connection's first packets cross the CPU in any case. Their flows would be:"
        yield from (f"  {line}" for line in _stage_lines(forecast.first))


def _share(packets: int, total: int) -> str:
    return f"{count(packets, 'packet')}" + (f" ({packets / total:.1%})" if total else "")


def _summary_lines(change: Change) -> Iterator[str]:
    total, offloaded = _packets(change.streams), _packets(each for each in change.streams if each.in_hardware)
    yield f"Rules: {len(change.added):,} added, {len(change.removed):,} removed or replaced"
    yield f"Today: {count(len(change.streams), 'flow')} with {count(total, 'packet')}"
    yield f"In the NIC: {_share(offloaded, total)}"
    for move, verb in (("leaves", "leave"), ("enters", "enter")):
        yield f"Would {verb} the NIC: {_share(_packets(_moving(change, move, True)), total)}"
        if partly := _moving(change, move, False):
            yield f"May {verb} the NIC: up to {_share(_packets(partly), total)}"
    yield from (line.strip() for line in _depends(change.depends_on))


def _group_lines(effects: Sequence[Effect]) -> Iterator[str]:
    first, streams = effects[0], [each.stream for each in effects]
    leaves = first.move == "leaves"
    yield _heading(first.cause)
    load = f"{count(len(streams), 'flow')} with {count(_packets(streams), 'packet')}"
    verb = "leave the NIC" if leaves else "lose this cause and enter the NIC"
    yield f"  {load} would {verb}." if first.whole else f"  Of {load}, those that match as shown would {verb}."
    if leaves:
        yield from _advice(first.cause)
    rules = list(dict.fromkeys(rule for each in effects for rule in each.rules))
    yield from (f"  {'Rule' if leaves else 'Removed'}: {rule}" for rule in rules[:_SHOWN])
    if leaves and not first.hits:
        yield "  This traffic hits no rule that does so. OVS matches on the fields of every rule that it examines."
    yield from _depends(first.outcome.depends_on)
    for effect in effects[:_SHOWN]:
        yield f"  - {count(effect.stream.packets, 'packet')} from {effect.stream.in_port}"
        yield f"    Today: {_flow(effect.stream.flows[-1])}"
        yield f"    Then:  {_flow(effect.outcome.verdict.flow if leaves else effect.outcome.steps[-1].flow)}"
    if len(effects) > _SHOWN:
        yield f"  - and {len(effects) - _SHOWN:,} more; --json lists them"


def _change_sections(change: Change) -> Iterator[Iterable[str]]:
    groups: defaultdict[object, list[Effect]] = defaultdict(list)
    for each in change.effects:
        cause = each.cause
        groups[each.move, cause.id, cause.confidence, cause.expected, cause.fix, each.whole, each.hits].append(each)
    yield _summary_lines(change)
    order = sorted(groups.values(), key=lambda group: -_packets(each.stream for each in group))
    yield from map(_group_lines, sorted(order, key=lambda group: (group[0].move != "leaves", group[0].cause.expected)))
    if unreached := change.unreached:
        heading = (
            f"No packet that was traced hits {count(len(unreached), 'new rule')}. --packet shows what one would do."
        )
        more = [f"  and {len(unreached) - _SHOWN:,} more; --json lists them"] * (len(unreached) > _SHOWN)
        yield [heading, *(f"  {rule}" for rule in unreached[:_SHOWN]), *more]


def prediction_lines(prediction: Prediction) -> Iterator[str]:
    return paragraphs(
        *(_change_sections(prediction.change) if prediction.change else ()),
        *map(_packet_lines, prediction.packets),
        [*(f"Note: {note}" for note in _notes(prediction)), _CONCLUSIONS[prediction.status]],
    )
