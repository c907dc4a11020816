"""Pipelines, and what a report was narrowed to, as text and as JSON for `check`, `top` and `explain`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from offload_checks.analysis.pipelines import Chosen, Pipeline, broken_pipelines
from offload_checks.analysis.selection import Selection
from offload_checks.analysis.summary import by_place, count, flow_json, standing
from offload_checks.causes.chains import stage_name
from offload_checks.model.flows import Flow, Verdict
from offload_checks.model.shape import brief_match

_BROKEN_SHOWN, _CHOSEN_SHOWN, _IN_JSON = 3, 10, 20
ELSEWHERE = "Other traffic has a finding."


def selection_lines(selection: Selection, chosen: Chosen, every: Sequence[Verdict]) -> Iterator[str]:
    shown, total = (sum(by_place(verdicts).values()) for verdicts in (chosen.verdicts, every))
    yield f"Showing {shown:,} of {count(total, 'flow')}: {selection}"
    if chosen.unread:
        yield f"Left out {count(chosen.unread, 'flow')} in hardware, whose match and actions were not read."


def selection_json(selection: Selection, chosen: Chosen, every: Sequence[Verdict], finding: bool) -> dict[str, Any]:
    """`finding` is that of the report before it was narrowed."""
    return {
        "vms": list(selection.vms),
        "ports": list(selection.ports),
        "match": selection.match and selection.match.text,
        "all_flows": sum(by_place(every).values()),
        "unread_flows": chosen.unread,
        "any_finding": finding,
    }


def listed_pipelines(verdicts: Sequence[Verdict], chosen: Chosen | None, limit: int | None) -> list[Pipeline]:
    """A report that is not narrowed has only those with a fault."""
    return broken_pipelines(verdicts, limit) if chosen is None else chosen.pipelines[:limit]


def pipelines_json(verdicts: Sequence[Verdict], chosen: Chosen | None, show_all: bool) -> list[dict[str, Any]]:
    return list(map(_pipeline_json, listed_pipelines(verdicts, chosen, None if show_all else _IN_JSON)))


def _pipeline_json(pipeline: Pipeline) -> dict[str, Any]:
    stages = [flow_json(each) | {"left_nic": at == pipeline.left_at} for at, each in enumerate(pipeline.stages)]
    return {"in_port": pipeline.stages[0].flow.in_port, "stages": stages}


def pipeline_lines(
    verdicts: Sequence[Verdict], chosen: Chosen | None, show_all: bool, label: Callable[[str], str] = str
) -> list[str]:
    limit = None if show_all else _BROKEN_SHOWN if chosen is None else _CHOSEN_SHOWN
    pipelines = listed_pipelines(verdicts, chosen, limit and limit + 1)
    lines = [line for pipeline in pipelines[:limit] for line in stage_lines(pipeline, label)]
    return lines + ["There are more pipelines; --all lists them."] * (len(pipelines[:limit]) < len(pipelines))


def stage_lines(pipeline: Pipeline, label: Callable[[str], str] = str, texts: bool = True) -> Iterator[str]:
    """With `texts`, each stage has a second line with its match and actions."""
    first, last = pipeline.stages[0].flow, pipeline.stages[-1].flow
    gaps = ["first"] * bool(first.chain) + ["last"] * (last.is_read and last.recirculates)
    unseen = f", whose {' and '.join(gaps)} stage{'s were' if len(gaps) > 1 else ' was'} not seen" if gaps else ""
    yield f"Pipeline from {label(first.in_port) if first.in_port else 'an unnamed port'}{unseen}:"
    for at, verdict in enumerate(pipeline.stages):
        flow, cause = verdict.flow, verdict.cause
        parts = [stage_name(flow.chain), _place(flow), *_traffic(flow)]
        parts += [cause.id + (f" ({standing(cause)})" if cause.expected else "")] if cause else []
        yield f"  {at + 1}. {', '.join(parts)}" + "  <- left the NIC here" * (at == pipeline.left_at)
        if texts and (flow.match or flow.actions):
            yield f"     {_without_stage(brief_match(flow.match))} -> {flow.actions or '?'}"


def _without_stage(match: str) -> str:
    before, found, after = match.partition("recirc_id(")
    return (before + after.partition(")")[2].removeprefix(",")).rstrip(",") or "any" if found else match


def _place(flow: Flow) -> str:
    if flow.place == "software":
        return f"dp:{flow.layer}" if flow.layer else "software"
    return "in_hw" if flow.place == "hardware" else "place unknown"


def _traffic(flow: Flow) -> Iterator[str]:
    rates = flow.rate is not None
    total, software = (flow.rate, flow.software_rate) if rates else (flow.packets, flow.software_packets)
    if flow.count > 1:
        yield count(flow.count, "flow")
    if total is not None:
        yield f"{total:,.0f} pps" if rates else count(int(total), "packet")
    if software and flow.place == "hardware":
        yield f"{software:,.0f} on the CPU"
