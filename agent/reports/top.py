"""Lays a report out as one screen of `inhw top`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

from agent.console.layout import fit, table
from agent.reports.check import failure_messages, narrowing_lines, percent
from agent.reports.culprits import headlines
from agent.reports.pipelines import listed_pipelines, stage_lines
from offload_checks.analysis.accounting import Paths
from offload_checks.analysis.assessment import Report
from offload_checks.analysis.selection import chosen_of
from offload_checks.analysis.summary import by_place, ranked, standing
from offload_checks.analysis.vm_traffic import by_vm
from offload_checks.model.flows import Verdict
from ovs_flows.vm_names import vms_by_port

RATES = ("RATIO", "HARDWARE/S", "SOFTWARE/S", "UNACCOUNTED/S")


def screen(report: Report, height: int, width: int | None = None) -> list[str]:
    """At most `height` lines. What is worst comes first in each table, and so survives a small terminal."""
    seconds = report.seconds or 1
    vms = vms_by_port(report.sample.host.switch)
    ports = {name: port.packets for name, port in report.ports.items()}
    port_rows = [
        (name, report.ports[name].role, vms.get(name), *_rates(ports[name], seconds)) for name in _worst_first(ports)
    ]
    traffic = by_vm(report.ports, report.sample.host.switch)
    vm_rows = [
        (vm, *_rates(traffic[vm].packets, seconds), percent(traffic[vm].sent), percent(traffic[vm].received))
        for vm in _worst_first({vm: each.packets for vm, each in traffic.items()})
    ]
    on_cpu = [verdict for verdict in report.verdicts if verdict.cause and verdict.flow.software_rate]
    busiest, flows = ranked(on_cpu)[:height], sum(verdict.flow.count for verdict in on_cpu)
    tables = [
        (table(("PORT", "ROLE", "VM", *RATES), port_rows, right=range(3, 7)), len(port_rows)),
        (table(("VM", *RATES, "SENT", "RECEIVED"), vm_rows, right=range(1, 7)), len(vm_rows)),
        (table(("SOFTWARE/S", "PORT", "CAUSE", "EVIDENCE"), map(_flow_row, busiest), right=[0]), flows),
    ]
    fitted = [([fit(line, width) for line in lines], count) for lines, count in tables if count]

    shown = [part for line in _heading(report) for part in fit(line, width)]
    pipelines = _pipelines(report, (height - len(shown)) // 2, width)
    height -= len(pipelines)
    overhead = sum(1 + len(_titled(header, count - 1, count, width)) for (header, *_), count in fitted)
    room = _share([sum(map(len, rows)) for (_, *rows), _ in fitted], height - len(shown) - overhead)
    for ((header, *rows), count), lines in zip(fitted, room):
        whole = sum(used <= lines for used in accumulate(map(len, rows)))
        shown += ["", *_titled(header, whole, count, width), *chain.from_iterable(rows[:whole])]
    return shown[:height] + pipelines


def _pipelines(report: Report, room: int, width: int | None) -> list[str]:
    """Whole ones only. Where not even one fits with the text of its flows, that is left out."""
    chosen = chosen_of(report)
    pipelines = listed_pipelines(report.verdicts, chosen, max(room, 0) if chosen else 1)
    lines: list[str] = []
    for texts in (True, False):
        for pipeline in pipelines:
            more = [part for line in stage_lines(pipeline, texts=texts) for part in fit(line, width)]
            if 1 + len(lines) + len(more) > room:
                break
            lines += more
        if lines:
            return ["", *lines]
    return []


def _titled(header: list[str], shown: int, count: int, width: int | None) -> list[str]:
    return header if shown == count else [*fit(f"{header[0]}  ({shown} of {count})", width), *header[1:]]


def _heading(report: Report) -> list[str]:
    ratio = percent(report.packets)
    places = by_place(report.verdicts)
    parts = [time.strftime("%T", time.localtime(report.sample.time))]
    if "counters" not in report.failures:
        parts.append("no traffic" if ratio is None else f"offload ratio {ratio}")
    parts.append(f"{places['hardware']} of {sum(places.values())} flows in hardware")
    if report.connection_rate:
        parts.append(f"{report.connection_rate:,.0f} connections/s")
    return [
        "   ".join(parts),
        *narrowing_lines(report),
        *(f"INCOMPLETE: {message}" for message in failure_messages(report)),
        *headlines(report)[:3],
        *(f"{notice.subject}: {notice.evidence}" for notice in report.notices[:3]),
    ]


def _worst_first(packets: Mapping[str, Paths]) -> list[str]:
    return sorted(packets, key=lambda name: (packets[name].hardware - packets[name].total, -packets[name].total, name))


def _rates(paths: Paths, seconds: float) -> tuple[str | None, ...]:
    counts = (paths.hardware, paths.software, paths.unaccounted)
    return (percent(paths), *(f"{count / seconds:,.0f}" for count in counts))


def _flow_row(verdict: Verdict) -> tuple[object, ...]:
    flow, cause = verdict.flow, verdict.cause
    name = cause and cause.id + (f" ({standing(cause)})" if cause.expected else "")
    return f"{flow.software_rate:,.0f}", flow.in_port, name, cause and cause.evidence


def _share(wanted: Sequence[int], room: int) -> list[int]:
    """Give each table an equal share of the lines. What a short table does not need goes to the longer ones."""
    given = [0] * len(wanted)
    for served, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[index] = min(wanted[index], max(room, 0) // (len(wanted) - served))
        room -= given[index]
    return given
