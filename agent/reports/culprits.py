"""The rules and OVN settings behind a report's causes, as text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from offload_checks.analysis.assessment import Report
from offload_checks.analysis.blame import Culprit, headline
from offload_checks.analysis.selection import whole_of
from offload_checks.model.origins import STALE
from offload_checks.model.owners import owner_of

_MOST, _MOST_RULES, _LONGEST_RULE = 5, 3, 200
_SOURCES = {"openflow": "the OpenFlow rules", "southbound": "OVN's southbound database"}


def headlines(report: Report) -> list[str]:
    return [headline(each, whole_of(report).ports, report.seconds) for each in report.culprits]


def culprit_lines(report: Report, show_all: bool) -> Iterator[str]:
    shown = report.culprits[: None if show_all else _MOST]
    for culprit, heading in zip(shown, headlines(report)):
        advice, rules = culprit.advice, culprit.origin.rules
        yield heading
        yield f"  {advice.effect}"
        yield from (f"  Owner: {owner}" for owner in advice.owners[:_MOST_RULES])
        for rule in rules[: 1 if culprit.origin.objects else _MOST_RULES]:
            text = str(rule)
            yield f"  Rule on {rule.bridge}: {text if len(text) <= _LONGEST_RULE else text[:_LONGEST_RULE] + '...'}"
        if culprit.nearby:
            yield f"  On this chassis: {', '.join(culprit.nearby)}"
        if advice.lookup:
            yield f"  Next: {advice.lookup}"
        yield f"  Fix: {advice.fix}"
    if len(shown) < len(report.culprits):
        yield f"And {len(report.culprits) - len(shown):,} more; --all lists them."
    gaps = report.sample.origins.gaps if report.sample.origins else {}
    yield from (f"Could not read {name}: {gaps[source]}" for source, name in _SOURCES.items() if source in gaps)
    if "northbound" in gaps and "southbound" not in gaps and report.culprits:
        yield f"OVN's northbound database has more names and owners, but was not read: {gaps['northbound']}"


def culprits_json(report: Report) -> dict[str, Any]:
    origins = report.sample.origins
    return {
        "culprits": [_culprit_json(report, each) for each in report.culprits],
        "culprit_errors": origins.gaps if origins else {},
    }


def _culprit_json(report: Report, culprit: Culprit) -> dict[str, Any]:
    origin, advice = culprit.origin, culprit.advice
    return {
        "id": origin.setting,
        "subject": advice.subject,
        "effect": advice.effect,
        "fix": advice.fix,
        "confidence": "certain" if culprit.certain else "likely",
        "causes": list(culprit.causes),
        "stale": origin.setting == STALE,
        "flows": culprit.flows,
        "software_rate": None if report.seconds is None else culprit.load,
        "share": culprit.share(whole_of(report).ports, report.seconds),
        "objects": [asdict(each) | {"owner": (owner := owner_of(each)) and str(owner)} for each in origin.objects],
        "rules": [asdict(rule) | {"cookie": f"{rule.cookie:#x}", "hit": origin.hit} for rule in origin.rules],
        "more": origin.more,
        "chassis": list(culprit.nearby),
        "next": advice.lookup,
    }
