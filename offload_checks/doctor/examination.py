"""Runs every check over a pair of samples."""

from __future__ import annotations

from collections.abc import Sequence

from light import record
from offload_checks.doctor.facts import CannotCheck, Facts
from offload_checks.doctor.table import CHECKS, Check, Severity
from offload_checks.model.flows import NotRead
from offload_checks.model.sample import Sample


@record
class Finding:
    id: str
    severity: Severity
    subject: str  # a device, an OVS port, a PCI address, a peer, "cpuN", "kernel", "ovs" or "host"
    evidence: str
    fix: str


@record
class Unchecked:
    check: str  # the id of the finding that could not be ruled out
    reason: str


@record
class Examination:
    findings: tuple[Finding, ...]  # errors first; one at most for each id and subject
    unchecked: tuple[Unchecked, ...]
    checks: int
    notes: tuple[Finding, ...] = ()  # they change no exit status


def examine(
    before: Sample | None, after: Sample, configured: Sequence[str] = (), checks: Sequence[Check] = CHECKS
) -> Examination:
    """`configured` holds the PCI addresses or interface names of the NICs that a config wants to offload."""
    facts = Facts(before, after, configured)
    findings: dict[tuple[str, str], Finding] = {}
    unchecked = []
    for check in checks:
        try:
            for problem in check.run(facts):
                findings.setdefault((check.id, problem.subject), Finding(check.id, check.severity, *problem))
        except (CannotCheck, NotRead) as gap:
            unchecked.append(Unchecked(check.id, str(gap)))
    ranked = sorted(findings.values(), key=lambda finding: finding.severity != "error")
    faults, notes = (tuple(each for each in ranked if (each.severity == "note") == noted) for noted in (False, True))
    return Examination(faults, tuple(unchecked), len(checks), notes)
