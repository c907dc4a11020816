"""The flow part of a report, as text and as JSON. `check` and `explain` print the same."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from light import record
from offload_checks.analysis.acceptance import Waived
from offload_checks.analysis.recirculation import Pipelines, software_rate
from offload_checks.causes.table import CAUSES
from offload_checks.model.flows import Cause, Confidence, Flow, Verdict, count_by_key
from offload_checks.model.shape import brief_match

# These attributes are published as JSON keys, so they keep their names.
_CAUSE_KEYS = ("id", "evidence", "fix", "confidence", "expected")
_FLOW_KEYS = (
    *("ufid", "in_port", "place", "layer", "packets", "software_packets", "bytes", "rate", "software_rate"),
    *("chain", "orphaned", "match", "actions"),
)


@record
class Group:
    """The flows that have one cause and one fix."""

    id: str
    confidence: Confidence
    expected: bool
    fix: str
    evidence: str  # that of the busiest flow
    packets: int | None
    rate: float | None  # software packets a second; like `packets`, without those that an earlier stage counted
    verdicts: list[Verdict]  # busiest first, and no aggregates
    flows: int
    quality: str  # its confidence, or why it is no finding
    accepted: str | None  # the config's reason
    below_floor: bool
    passed_on: bool  # it has packets on the CPU, and all are counted at an earlier stage


def _waiver(cause: Cause) -> tuple[str | None, bool]:
    return (cause.reason, cause.reason is None) if isinstance(cause, Waived) else (None, False)


def standing(cause: Cause) -> str | None:
    """Why a cause is no finding, if it is none."""
    accepted, below_floor = _waiver(cause)
    return "accepted" if accepted else "below the floor" if below_floor else "expected" if cause.expected else None


def cpu_packets(flow: Flow) -> int | None:
    """Of a flow that has a cause: where the count is not split, the cause holds for every packet."""
    software = flow.software_packets
    return flow.packets if software is None else software


def _load(verdict: Verdict) -> tuple[bool, float, int]:
    flow = verdict.flow
    if verdict.cause is None:
        return False, flow.rate or 0, flow.packets or 0
    return True, flow.software_rate or 0, cpu_packets(flow) or 0


def ranked(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Single flows: those with a cause by their load on the CPU, then the others by their traffic."""
    return sorted((verdict for verdict in verdicts if verdict.flow.count == 1), key=_load, reverse=True)


def has_finding(verdicts: Iterable[Verdict]) -> bool:
    return any(verdict.cause is not None and not verdict.cause.expected for verdict in verdicts)


def groups(verdicts: Iterable[Verdict]) -> list[Group]:
    """Rank by software packets a second, or by packets where there are no rates. Expected traffic comes last."""
    on_cpu = [verdict for verdict in verdicts if verdict.cause]
    pipelines = Pipelines(on_cpu)
    own_packets, own_rates = pipelines.counted_once(cpu_packets), pipelines.counted_once(software_rate)
    members: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
    for index, verdict in enumerate(on_cpu):
        if cause := verdict.cause:
            members[cause.id, cause.confidence, cause.expected, cause.fix, _waiver(cause)].append(index)
    found = []
    for indexes in members.values():
        each = [on_cpu[index] for index in indexes]
        counts = [count for index in indexes if (count := own_packets[index]) is not None]
        rates = [rate for index in indexes if (rate := own_rates[index]) is not None]
        listed = ranked(each)
        if cause := (listed or each)[0].cause:
            packets, rate = round(sum(counts)) if counts else None, sum(rates) if rates else None
            counted = (verdict.flow.software_rate if rates else cpu_packets(verdict.flow) for verdict in each)
            passed_on = not (rate if rates else packets) and any(counted)
            flows = sum(verdict.flow.count for verdict in each)
            quality = standing(cause) or cause.confidence
            head = cause.id, cause.confidence, cause.expected, cause.fix, cause.evidence
            found.append(Group(*head, packets, rate, listed, flows, quality, *_waiver(cause), passed_on))
    return sorted(found, key=lambda group: (group.expected, -(group.rate or 0), -(group.packets or 0), -group.flows))


def by_place(verdicts: Iterable[Verdict]) -> dict[str, int]:
    counts = count_by_key((verdict.flow.place, verdict.flow) for verdict in verdicts)
    return {place: counts[place] for place in ("hardware", "software", "unknown")}


def summarize(verdicts: Sequence[Verdict], skipped: int = 0) -> dict[str, Any]:
    counts = by_place(verdicts)
    return {"flows": {"total": sum(counts.values()), **counts}, "skipped_lines": skipped}


def cause_json(cause: Cause | Group) -> dict[str, Any]:
    accepted, below_floor = (cause.accepted, cause.below_floor) if isinstance(cause, Group) else _waiver(cause)
    document = {key: getattr(cause, key) for key in _CAUSE_KEYS}
    return document | {"accepted": accepted, "below_floor": below_floor} if accepted or below_floor else document


def flow_json(verdict: Verdict) -> dict[str, Any]:
    cause = verdict.cause and cause_json(verdict.cause)
    return {key: getattr(verdict.flow, key) for key in _FLOW_KEYS} | {"cause": cause}


def group_json(group: Group) -> dict[str, Any]:
    return cause_json(group) | {"flows": group.flows, "software_packets": group.packets, "software_rate": group.rate}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def traffic(rate: float | None, packets: int | None) -> str:
    if rate is not None:
        return f"{rate:,.0f} pps" if rate >= 10 else f"{rate:.1f} pps"
    return "no counters" if packets is None else count(packets, "packet")


def _flow_lines(verdict: Verdict, label: Callable[[str], str], evidence: str) -> Iterator[str]:
    flow = verdict.flow
    where = {"hardware": "in_hw", "unknown": "place unknown"}.get(flow.place) or (
        f"dp:{flow.layer}" if flow.layer else "software"
    )
    port = f"from {label(flow.in_port)}" if flow.in_port else f"block {flow.block}" if flow.block else None
    name = f"ufid:{flow.ufid}" if flow.ufid else flow.handle and f"pref {flow.priority} handle {flow.handle:#x}"
    load = traffic(flow.software_rate, cpu_packets(flow))
    yield "  - " + ", ".join(filter(None, (load, port, where, name or None)))
    if flow.match or flow.actions:
        yield f"    {brief_match(flow.match)} -> {flow.actions or '?'}"
    if verdict.cause and verdict.cause.evidence != evidence:
        yield f"    Evidence: {verdict.cause.evidence}"


def cause_lines(verdicts: Iterable[Verdict], limit: int | None = 5, label: Callable[[str], str] = str) -> list[str]:
    """Each cause with its `limit` busiest flows. `label` may add to a port's name."""
    lines: list[str] = []
    for group in groups(verdicts):
        quality = group.quality
        heading = f"{group.id}: {CAUSES[group.id].title}" + ("" if quality == "unknown" else f" ({quality})")
        counted = group.rate is not None or group.packets is not None
        load = traffic(group.rate, group.packets) + " on the CPU" * counted
        load = "whose packets are counted at an earlier stage" if group.passed_on else load
        lines += [""] * bool(lines)
        lines += [heading, f"  {count(group.flows, 'flow')}, {load}"]
        lines.append(f"  Evidence: {group.evidence}")
        if group.accepted:
            lines.append(f"  Accepted: {group.accepted}")
        elif group.below_floor or not group.expected:
            lines.append(f"  {'Next' if group.confidence == 'unknown' else 'Fix'}: {group.fix}")
        shown = group.verdicts[:limit]
        for verdict in shown:
            lines += _flow_lines(verdict, label, group.evidence)
        if len(shown) < group.flows:
            lines.append(f"  - and {group.flows - len(shown):,} more; --all lists them")
    return lines
