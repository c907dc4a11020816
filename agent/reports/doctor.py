"""The report of `inhw doctor`, as text and as JSON."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

from agent.console.exits import Exit
from offload_checks.doctor import Examination
from offload_checks.doctor.facts import counted


def exit_status(examination: Examination) -> Exit:
    if examination.unchecked:
        return Exit.BLIND
    return Exit.FINDING if examination.findings else Exit.FINE


def examination_json(examination: Examination) -> dict[str, Any]:
    return {"schema": 1, "status": exit_status(examination).name.lower()} | asdict(examination)


def examination_lines(examination: Examination) -> list[str]:
    lines = []
    for finding in (*examination.findings, *examination.notes):
        heading = f"{finding.severity}: {finding.id} ({finding.subject})"
        lines += [heading, f"  Evidence: {finding.evidence}", f"  Fix: {finding.fix}", ""]
    by_reason = defaultdict(list)
    for gap in examination.unchecked:
        by_reason[gap.reason].append(gap.check)
    for reason, checks in by_reason.items():
        lines += [f"not checked: {', '.join(checks)}", f"  Because: {reason}", ""]
    return [*lines, _conclusion(examination)]


def _conclusion(examination: Examination) -> str:
    errors = sum(finding.severity == "error" for finding in examination.findings)
    found = f"{counted(errors, 'error')} and {counted(len(examination.findings) - errors, 'warning')}"
    if examination.unchecked:
        return f"Incomplete: {len(examination.unchecked)} of {examination.checks} checks could not finish. {found}."
    return f"{found if examination.findings else 'No finding'} in {examination.checks} checks."
