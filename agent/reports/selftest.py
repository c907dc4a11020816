"""The self-test's table, JSON and exit status."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from agent.console.exits import Exit
from agent.console.layout import table
from offload_checks.analysis.summary import cause_json
from offload_checks.selftest.judge import Row
from offload_checks.selftest.rig import Subject

_RESULTS = {"pass": "pass", "fail": "FAIL", "untested": "NOT TESTED", "skipped": "skipped"}
_FLOW_FIELDS = ("in_port", "place", "layer", "chain", "packets", "hardware_packets", "match", "actions")


def exit_status(rows: Sequence[Row]) -> Exit:
    results = {row.result for row in rows}
    return Exit.FINDING if "fail" in results else Exit.BLIND if "untested" in results else Exit.FINE


def row_json(row: Row) -> dict[str, Any]:
    return {
        "feature": row.feature,
        "result": row.result,
        "packets": {"sent": row.sent, "delivered": row.delivered, "hardware": row.hardware, "software": row.software},
        "cause": row.cause and cause_json(row.cause),
        "reason": row.reason,
        "flows": [{name: getattr(flow, name) for name in _FLOW_FIELDS} for flow in row.flows],
    }


def report_json(subject: Subject, rows: Sequence[Row]) -> dict[str, Any]:
    return {"schema": 1, "subject": asdict(subject), "features": [row_json(row) for row in rows]}


def subject_lines(subject: Subject) -> list[str]:
    return [
        f"{subject.nic} ({subject.driver}, firmware {subject.firmware or 'unknown'}), "
        f"Linux {subject.kernel}, Open vSwitch {subject.ovs or 'unknown'}",
        f"VFs {subject.sender} and {subject.receiver}" + (f", peer {subject.peer}" if subject.peer else ""),
    ]


def explanation(row: Row) -> list[str]:
    if row.cause:
        return [
            "",
            f"{row.feature}: {row.cause.id} ({row.cause.confidence}): {row.cause.evidence}",
            f"  {row.cause.fix}",
        ]
    if row.result == "pass" and row.reason:
        return ["", f"{row.feature}: {row.reason}"]
    return ["", f"{row.feature} was not tested: {row.reason}"] if row.result == "untested" else []


def report_lines(subject: Subject, rows: Sequence[Row]) -> list[str]:
    cells = [
        (
            row.feature,
            _RESULTS[row.result],
            *(count if row.sent else None for count in (row.sent, row.delivered, row.hardware, row.software)),
            row.cause.id if row.cause else row.reason if row.result == "skipped" else "",
        )
        for row in rows
    ]
    header = ("FEATURE", "RESULT", "SENT", "DELIVERED", "HARDWARE", "SOFTWARE", "CAUSE")
    explanations = [line for row in rows for line in explanation(row)]
    return [*subject_lines(subject), "", *table(header, cells, right=(2, 3, 4, 5)), *explanations]
