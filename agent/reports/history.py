"""The report of `inhw history`, as text and as JSON."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agent.console.layout import paragraphs
from offload_checks.analysis.summary import count
from offload_checks.causes.table import CAUSES
from offload_checks.model.components import COMPONENTS
from store.history import Fallback, History, VersionChange

_LATEST = 20


@dataclass(frozen=True)
class Recorded:
    history: History | None
    bundles: dict[str, Path]  # those that still exist, by name
    trouble: str | None  # the recorder's; None when there is no recorder

    @property
    def fallbacks(self) -> list[Fallback]:
        """Without the service, nobody knows whether one goes on."""
        return [
            replace(each, state="interrupted") if each.state == "ongoing" and self.trouble is None else each
            for each in (self.history.fallbacks if self.history else ())
        ]

    @property
    def notes(self) -> list[str]:
        if self.trouble is None:
            return ["nothing is being recorded, since the service is not running. Run: sudo systemctl start inhw"]
        return self.trouble.splitlines()

    def why_no_bundle(self, fallback: Fallback) -> str | None:
        if fallback.bundle:
            return None if fallback.bundle in self.bundles else "it has been deleted"
        return fallback.no_bundle or ("it is being taken" if fallback.state == "ongoing" else "none was taken in time")


def history_json(recorded: Recorded) -> dict[str, Any]:
    history = recorded.history
    return {
        "schema": 1,
        "recording": recorded.trouble is not None,
        "since": history and _utc(history.since),
        "versions": history.versions if history else {},
        "fallbacks": [_fallback_json(recorded, each) for each in recorded.fallbacks],
        "version_changes": [vars(each) | {"time": _utc(each.time)} for each in (history.changes if history else ())],
        "notes": recorded.notes,
    }


def _fallback_json(recorded: Recorded, fallback: Fallback) -> dict[str, Any]:
    peak, path = fallback.peak, recorded.bundles.get(fallback.bundle or "")
    return {
        "cause": fallback.cause,
        "state": fallback.state,
        "start": _utc(fallback.start),
        "end": _utc(fallback.last_seen) if fallback.state == "ended" else None,
        "last_seen": _utc(fallback.last_seen),
        "seconds": _seconds(fallback),
        "peak_rate": peak.rate,
        "port": peak.port,
        "evidence": peak.evidence,
        "fix": peak.fix,
        "bundle": path and str(path),
        "no_bundle": recorded.why_no_bundle(fallback),
    }


def history_lines(recorded: Recorded, show_all: bool) -> Iterator[str]:
    notes = [f"Note: {note}" for note in recorded.notes]
    if (history := recorded.history) is None:
        return paragraphs(["Nothing has been recorded on this host."], notes)
    # What still goes on comes last, so that it is never cut off.
    events = sorted(
        [
            *((False, each.time, _change_lines(each)) for each in history.changes),
            *((each.state == "ongoing", each.start, _fallback_lines(recorded, each)) for each in recorded.fallbacks),
        ],
        key=lambda event: event[:2],
    )
    shown = events if show_all else events[-_LATEST:]
    heading = [
        f"{count(len(history.fallbacks), 'fallback')} and {count(len(history.changes), 'version change')} "
        f"since {_local(history.since, '%F %T %Z')}"
    ]
    if len(shown) < len(events):
        heading.append(f"These are the latest {len(shown)}; --all lists the others.")
    return paragraphs(heading, *(lines for *_, lines in shown), notes)


def _change_lines(change: VersionChange) -> Iterator[str]:
    component = COMPONENTS.get(change.component, change.component)
    yield f"{_local(change.time)}: {component} changed from {change.before} to {change.after}"


def _fallback_lines(recorded: Recorded, fallback: Fallback) -> Iterator[str]:
    peak, length = fallback.peak, _duration(_seconds(fallback))
    same_day = _local(fallback.start, "%F") == _local(fallback.last_seen, "%F")
    end = _local(fallback.last_seen, "%T" if same_day else "%F %T")
    course = {
        "ended": f" to {end} ({length})",
        "ongoing": f", still going on at {end} ({length})",
        "interrupted": f" to at least {end} ({length}), when the service stopped",
    }[fallback.state]
    yield _local(fallback.start) + course
    title = CAUSES[fallback.cause].title if fallback.cause in CAUSES else "Packets that no flow accounts for"
    yield f"  {fallback.cause}: {title}"
    yield f"  Peak: {peak.rate:,.{int(peak.rate < 10)}f} packets/s, most from {peak.port}"
    if peak.evidence:
        yield f"  Evidence: {peak.evidence}"
        yield f"  Fix: {peak.fix}"
    yield f"  Bundle: {recorded.bundles.get(fallback.bundle or '') or f'none; {recorded.why_no_bundle(fallback)}'}"


def _seconds(fallback: Fallback) -> int:
    return max(round(fallback.last_seen - fallback.start), 0)


def _duration(seconds: int) -> str:
    if seconds < 120:
        return f"{seconds} s"
    return f"{seconds // 60} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _local(moment: float, layout: str = "%F %T") -> str:
    return time.strftime(layout, time.localtime(moment))


def _utc(moment: float) -> str:
    return time.strftime("%FT%TZ", time.gmtime(moment))
