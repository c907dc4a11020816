"""The report of `inhw diff`, as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from agent.console.exits import Exit
from agent.console.layout import paragraphs, table
from agent.reports.bundle import judge, reading, taken
from agent.reports.check import failure_messages, percent
from agent.reports.explain import explanation_of
from offload_checks.analysis.comparison import Comparison, KindChange, Ratios
from offload_checks.analysis.kinds import Members
from offload_checks.analysis.snapshot import CauseLoad, Snapshot, of_dump, of_report
from offload_checks.analysis.summary import count, traffic
from offload_checks.causes.table import CAUSES
from offload_checks.dumps.saved import Dump

_LISTED = 20  # rows of each part
_PORTS_NAMED = 3
_KIND_HEADINGS = {
    "left-hardware": "Left the NIC",
    "entered-hardware": "Entered the NIC",
    "new": "New kind of flow",
    "gone": "Kind of flow gone",
}
_CONCLUSIONS = {
    "same": "No difference.",
    "changed": "They differ, but offload is no worse.",
    "worse": "Offload got worse.",
    "inconclusive": "Inconclusive: this does not show that offload is no worse.",
}


@dataclass(frozen=True)
class Side:
    name: str
    snapshot: Snapshot
    host: str | None = None  # this and the next are None for a dump
    taken: str | None = None
    redacted: bool = False


def side_of_bundle(data: bytes, name: str) -> Side:
    with reading(data, name) as bundle:
        report, examination = judge(bundle)
        snapshot = of_report(report, examination, failure_messages(report))
        return Side(name, snapshot, bundle.manifest.host, taken(bundle), bundle.manifest.redacted)


def side_of_dump(dump: Dump, name: str) -> Side:
    found = explanation_of({name: dump}, None)
    return Side(name, of_dump(found.verdicts, found.flowless_causes, found.version, found.doubts))


def exit_status(comparison: Comparison) -> Exit:
    return {"worse": Exit.FINDING, "inconclusive": Exit.BLIND}.get(comparison.status, Exit.FINE)


def _notes(before: Side, after: Side, comparison: Comparison) -> list[str]:
    redacted = "Redaction renames ports and bridges, and not alike in two bundles, so some may be paired wrongly."
    return [*comparison.gaps, *comparison.notes, *[redacted] * (before.redacted or after.redacted)]


def diff_json(before: Side, after: Side, comparison: Comparison) -> dict[str, Any]:
    return {
        "schema": 1,
        "status": comparison.status,
        "before": _side_json(before),
        "after": _side_json(after),
        "versions": [each._asdict() for each in comparison.versions],
        "settings": [each._asdict() for each in comparison.settings],
        "summary": _ratios_json(comparison.total),
        "ports": [{"name": name} | _ratios_json(ratios) for name, ratios in comparison.ports.items()],
        "causes": [{"change": change} | _cause_json(cause) for change, cause in comparison.causes],
        "findings": [{"change": change} | finding._asdict() for change, finding in comparison.findings],
        "kinds": [
            {"change": change, "kind": str(kind), "before": _members_json(old), "after": _members_json(new)}
            for change, kind, old, new in comparison.kinds
        ],
        "notes": _notes(before, after, comparison),
    }


def _side_json(side: Side) -> dict[str, Any]:
    kind = "dump" if side.taken is None else "bundle"
    return {"file": side.name, "type": kind, "host": side.host, "taken": side.taken, "versions": side.snapshot.versions}


def _ratios_json(ratios: Ratios) -> dict[str, Any]:
    return {"change": ratios.trend} | {
        side: {"offload_ratio": share.packets.ratio, "packets": asdict(share.packets), "with_cause": share.missed}
        for side, share in ratios._asdict().items()
    }


def _cause_json(cause: CauseLoad) -> dict[str, Any]:
    load = {"flows": cause.flows, "software_packets": cause.packets, "software_rate": cause.rate}
    return {"id": cause.id, "evidence": cause.evidence, "fix": cause.fix} | load


def _members_json(members: Members | None) -> dict[str, Any] | None:
    if members is None:
        return None
    return {"flows": members.flows, "causes": sorted(members.causes), "in_ports": sorted(members.ports)}


def diff_lines(before: Side, after: Side, comparison: Comparison, show_all: bool) -> Iterator[str]:
    limit = None if show_all else _LISTED
    settings = [
        (f"{each.subject}: {each.name}" if each.name else each.subject, each.before, each.after)
        for each in comparison.settings
    ]
    ratios = [
        (name, percent(each.before.packets), percent(each.after.packets), _trend(each))
        for name, each in (("whole host", comparison.total), *comparison.ports.items())
        if each.has_traffic
    ]
    kinds = comparison.kinds
    return paragraphs(
        [f"Before: {_title(before)}", f"After:  {_title(after)}"],
        _table(["VERSION", "BEFORE", "AFTER"], comparison.versions, None),
        _table(["SETTING", "BEFORE", "AFTER"], settings, limit),
        _table(["OFFLOAD RATIO", "BEFORE", "AFTER", "CHANGE"], ratios, limit, right=(1, 2)),
        *(_cause_lines(change, cause) for change, cause in comparison.causes),
        _finding_lines(comparison),
        [*(line for each in kinds[:limit] for line in _kind_lines(each)), *_rest(len(kinds), limit)],
        [*(f"Note: {note}" for note in _notes(before, after, comparison)), _CONCLUSIONS[comparison.status]],
    )


def _trend(ratios: Ratios) -> str:
    """Expected traffic can move the ratio the other way, so this shows the share that decides."""
    if ratios.trend is None:
        return ""
    before, after = (f"{share.missed / share.packets.total:.0%}" for share in ratios)
    return f"{ratios.trend}: faults held {before} on the CPU, now {after}"


def _title(side: Side) -> str:
    return f"{side.name}, a dump" if side.taken is None else f"{side.name}, a bundle of {side.host} at {side.taken}"


def _table(
    header: list[str], rows: Sequence[Sequence[object]], limit: int | None, right: Sequence[int] = ()
) -> list[str]:
    return [*table(header, rows[:limit], right), *_rest(len(rows), limit)] if rows else []


def _rest(total: int, limit: int | None) -> list[str]:
    return [f"and {total - limit:,} more; --all lists them"] if limit is not None and total > limit else []


def _cause_lines(change: str, cause: CauseLoad) -> Iterator[str]:
    yield f"{'New cause' if change == 'new' else 'Cause gone'}: {cause.id}: {CAUSES[cause.id].title}"
    if cause.flows:
        yield f"  {count(cause.flows, 'flow')}, {traffic(cause.rate, cause.packets)}"
    yield f"  Evidence: {cause.evidence}"
    if change == "new":
        yield f"  Fix: {cause.fix}"


def _finding_lines(comparison: Comparison) -> Iterator[str]:
    for change, finding in comparison.findings:
        noun = "finding" if finding.serious else "warning"
        heading = f"New {noun}" if change == "new" else f"{noun.capitalize()} gone"
        yield f"{heading}: {finding.id} ({finding.subject}): {finding.evidence}"
        if change == "new":
            yield f"  Fix: {finding.fix}"


def _kind_lines(change: KindChange) -> Iterator[str]:
    yield f"{_KIND_HEADINGS[change.change]}: {change.kind}"
    if members := change.before if change.change in ("gone", "entered-hardware") else change.after:
        ports = sorted(members.ports)
        more = f" and {len(ports) - _PORTS_NAMED:,} more" * (len(ports) > _PORTS_NAMED)
        source = f" from {', '.join(ports[:_PORTS_NAMED])}{more}" * bool(ports)
        where = "in hardware" if members.in_hardware else "not known to be in hardware"
        where = f"on the CPU for {', '.join(sorted(members.causes))}" if members.causes else where
        yield f"  {count(members.flows, 'flow')}{source}, {'formerly ' * (members is change.before)}{where}"
