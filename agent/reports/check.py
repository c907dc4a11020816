"""The report of `inhw check`, as text and as JSON. A bundle is replayed through the same functions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from agent.console.exits import Exit
from agent.console.layout import paragraphs, table
from agent.reports.culprits import culprit_lines, culprits_json
from agent.reports.pipelines import ELSEWHERE, pipeline_lines, pipelines_json, selection_json, selection_lines
from offload_checks.analysis.accounting import HOST_ROLES, Paths, PortTraffic
from offload_checks.analysis.assessment import Report
from offload_checks.analysis.selection import Narrowed, chosen_of
from offload_checks.analysis.summary import by_place, cause_lines, flow_json, group_json, groups, ranked, summarize
from offload_checks.analysis.vm_traffic import VmTraffic, by_vm
from offload_checks.model.flows import Verdict
from offload_checks.model.host import HostState
from ovs_flows.vm_names import vms_by_port

_BUSIEST = 20  # flows in the JSON, of those with a cause and again of those without
_PER_CAUSE = 5


class _Owners:
    """The PF, VF or other function, and VM behind each port."""

    def __init__(self, host: HostState) -> None:
        self._ports = host.inventory.eswitch_ports if host.inventory else {}
        self._vms = vms_by_port(host.switch)

    def of(self, name: str | None) -> dict[str, Any]:
        port = self._ports.get(name or "")
        pf, vf = (port.nic.pci, port.vf) if port else (None, None)
        function = port.function.name if port and port.function else None
        return {"pf": pf, "vf": vf.index if vf else None, "function": function, "vm": self._vms.get(name or "")}

    def cells(self, name: str) -> tuple[object, object]:
        """For the columns VF and VM."""
        owner = self.of(name)
        return owner["function"] or owner["vf"], owner["vm"]

    def label(self, name: str) -> str:
        port, vm = self._ports.get(name), self._vms.get(name)
        details = [f"VF {port.vf.index} of {port.nic.pci}"] if port and port.vf else []
        details += [f"{port.function.title} on {port.nic.pci}"] if port and port.function else []
        details += [f"VM {vm}"] * (vm is not None)
        return f"{name} ({', '.join(details)})" if details else name


def exit_status(report: Report) -> Exit:
    if report.failures:
        return Exit.BLIND
    return Exit.FINDING if report.has_finding else Exit.FINE


def failure_messages(report: Report) -> list[str]:
    """One message for each fault. When all of OVS is stopped, only the database's error is shown."""
    implied = ("datapath", "datapath_flows") if "ovsdb" in report.failures else ()
    return list(dict.fromkeys(message for source, message in report.failures.items() if source not in implied))


def report_json(report: Report, show_all: bool) -> dict[str, Any]:
    sample, owners = report.sample, _Owners(report.sample.host)
    sources = {
        name: {
            "ok": name not in report.failures,
            "seconds": round(source.seconds, 3),
            "error": report.failures.get(name),
        }
        for name, source in sample.sources.items()
    }
    summary = summarize(report.verdicts, sample.skipped_lines) | _paths_json(report.packets)
    summary |= {"connection_rate": report.connection_rate, "floor": report.policy.floor}
    document = {
        "schema": 1,
        "status": exit_status(report).name.lower(),
        "seconds": report.seconds,
        "summary": summary,
        "ports": [_port_json(owners, name, report.ports[name]) for name in _in_order(report)],
        "vms": [_vm_json(vm, traffic) for vm, traffic in by_vm(report.ports, sample.host.switch).items()],
        "findings": [asdict(notice) for notice in report.notices],
        "accepted_findings": [asdict(notice) | {"accepted": reason} for notice, reason in report.accepted.items()],
        "causes": [group_json(group) for group in groups(report.verdicts)],
        "flows": [_flow_json(report, owners, verdict) for verdict in _listed(report.verdicts, show_all)],
        "pipelines": pipelines_json(report.verdicts, chosen_of(report), show_all),
        "sources": sources,
    }
    if isinstance(report, Narrowed):
        whole = report.whole
        document["selection"] = selection_json(report.selection, report.chosen, whole.verdicts, whole.has_finding)
    document |= culprits_json(report)
    if sample.messages is not None:
        document["trace"] = [{"message": message, "count": count} for message, count in sample.messages.items()]
    return document


def report_lines(report: Report, show_all: bool) -> list[str]:
    owners = _Owners(report.sample.host)
    sections = paragraphs(
        narrowing_lines(report),
        _headline(report),
        culprit_lines(report, show_all),
        _port_lines(report, owners, show_all),
        _outbound_lines(report, owners, show_all),
        _notice_lines(report),
        cause_lines(report.verdicts, None if show_all else _PER_CAUSE, owners.label),
        pipeline_lines(report.verdicts, chosen_of(report), show_all, owners.label),
        _healthy_lines(report, owners) if show_all else [],
        _trace_lines(report),
        [_conclusion(report)],
    )
    return list(sections)


def _listed(verdicts: list[Verdict], show_all: bool) -> list[Verdict]:
    """Faults first, so that no amount of ARP or healthy traffic pushes them off the list."""
    limit = None if show_all else _BUSIEST
    faulty = [verdict for verdict in verdicts if verdict.cause and not verdict.cause.expected]
    expected = [verdict for verdict in verdicts if verdict.cause and verdict.cause.expected]
    return [*ranked(faulty)[:limit], *ranked(expected)[:limit], *_healthy(verdicts)[:limit]]


def _healthy(verdicts: list[Verdict]) -> list[Verdict]:
    return ranked(verdict for verdict in verdicts if verdict.cause is None)


def _flow_json(report: Report, owners: _Owners, verdict: Verdict) -> dict[str, Any]:
    flow = verdict.flow
    document = flow_json(verdict) | owners.of(flow.in_port) | {"egress": flow.egress}
    if flow.ufid in report.sample.openflow:
        document["openflow"] = list(report.sample.openflow[flow.ufid])
    return document


def _in_order(report: Report) -> list[str]:
    """Ports that count toward the host's ratio come first. Numbers in names sort as numbers."""

    def key(name: str) -> tuple[bool, str, str]:
        role = report.ports[name].role
        return role not in HOST_ROLES, role, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(15), name)

    return sorted(report.ports, key=key)


def _port_json(owners: _Owners, name: str, port: PortTraffic) -> dict[str, Any]:
    return {
        "name": name,
        **owners.of(name),
        "role": port.role,
        **_paths_json(port.packets),
        "bytes": asdict(port.bytes),
        "dropped": port.dropped,
        "causes": port.causes,
        "out": port.out and _paths_json(port.out),
    }


def _paths_json(packets: Paths) -> dict[str, Any]:
    return {"offload_ratio": packets.ratio, "packets": asdict(packets)}


def _vm_json(vm: str, traffic: VmTraffic) -> dict[str, Any]:
    directions = {"sent": _paths_json(traffic.sent), "received": _paths_json(traffic.received)}
    return {"vm": vm, "ratio": traffic.packets.ratio, "packets": asdict(traffic.packets)} | directions


def percent(packets: Paths) -> str | None:
    """Rounded down, so that 100% means every packet."""
    return f"{packets.hardware * 1000 // packets.total / 10:.1f}%" if packets.total else None


def _amount(report: Report, packets: float) -> str:
    rate = packets / (report.seconds or 1)
    return f"{rate:,.1f}" if report.seconds and 0 < rate < 10 else f"{rate:,.0f}"


def narrowing_lines(report: Report) -> Iterator[str]:
    if isinstance(report, Narrowed):
        yield from selection_lines(report.selection, report.chosen, report.whole.verdicts)
        if not report.measured:
            yield "The offload ratio is that of the whole host."
        elif report.selection.match:
            yield f"The offload ratio is that of all traffic from and to {', '.join(report.measured)}."


def _headline(report: Report) -> Iterator[str]:
    packets = report.packets
    period = "since the ports were created" if report.seconds is None else f"over {report.seconds:.1f} s"
    if {"inventory", "counters"} & report.failures.keys() and not report.ports:
        yield "Offload ratio: unknown, because the ports could not be read"
    elif packets.total:
        unit = "packets" if report.seconds is None else "packets/s"
        yield f"Offload ratio: {percent(packets)} of {_amount(report, packets.total)} {unit}, {period}"
    else:
        chosen = isinstance(report, Narrowed) and report.measured
        yield f"Offload ratio: none, as {'no packet passed' if chosen else 'no VF or tap sent a packet'} {period}"
    flows = by_place(report.verdicts)
    partial = " (incomplete)" if {"tc", "datapath_flows"} & report.failures.keys() else ""
    yield f"Flows{partial}: {flows['hardware']:,} in hardware, {flows['software']:,} in software"
    if report.connection_rate:
        yield f"Connections: {_amount(report, report.connection_rate * (report.seconds or 1))} opened a second"


def _port_lines(report: Report, owners: _Owners, show_all: bool) -> list[str]:
    rows = []
    for name in _in_order(report):
        port = report.ports[name]
        if show_all or port.packets.total:
            amounts = (_amount(report, packets) for packets in asdict(port.packets).values())
            rows.append([name, port.role, *owners.cells(name), percent(port.packets), *amounts])
    unit = "" if report.seconds is None else "/s"
    header = ["PORT", "ROLE", "VF", "VM", "RATIO", *(f"{path.upper()}{unit}" for path in asdict(Paths()))]
    return table(header, rows, right=(2, 4, 5, 6, 7)) if rows else []


def _outbound_lines(report: Report, owners: _Owners, show_all: bool) -> list[str]:
    rows = []
    for name in _in_order(report):
        if (out := report.ports[name].out) and (show_all or out.total):
            amounts = (_amount(report, packets) for packets in (out.hardware, out.software))
            rows.append([name, *owners.cells(name), percent(out), *amounts])
    unit = "" if report.seconds is None else "/s"
    header = ["TOWARDS", "VF", "VM", "RATIO", f"HARDWARE{unit}", f"SOFTWARE{unit}"]
    return table(header, rows, right=(1, 3, 4, 5)) if rows else []


def _notice_lines(report: Report) -> Iterator[str]:
    for notice in (*report.notices, *report.accepted):
        yield f"{notice.id} ({notice.subject}): {notice.evidence}"
        yield f"  Accepted: {report.accepted[notice]}" if notice in report.accepted else f"  Fix: {notice.fix}"


def _healthy_lines(report: Report, owners: _Owners) -> list[str]:
    rows = [
        [owners.label(flow.in_port or "-"), flow.packets, flow.rate and round(flow.rate), flow.ufid, flow.actions]
        for flow in (verdict.flow for verdict in _healthy(report.verdicts))
    ]
    header = ["PORT", "PACKETS", "PACKETS/s", "UFID", "ACTIONS"]
    return ["In hardware:", *table(header, rows, right=(1, 2), indent="  ")] if rows else []


def _trace_lines(report: Report) -> Iterator[str]:
    sample = report.sample
    if sample.messages:
        yield "Refusals traced (the kernel does not say for which flow):"
        yield from (f"  {count:>6}  {message}" for message, count in sample.messages.items())
    elif sample.messages is not None:
        yield (
            "No refusal was traced. A driver gives its reason only as a flow is installed: start the traffic anew "
            "while tracing, or run `ovs-appctl revalidator/purge`, which makes OVS install every flow again."
        )
    for ufid, rules in sample.openflow.items():
        yield f"OpenFlow rules behind ufid:{ufid}"
        yield from (f"  {rule}" for rule in rules)


def _conclusion(report: Report) -> str:
    if report.failures:
        return f"Incomplete: could not read {', '.join(report.failures)}."
    if report.has_finding:
        return "Some traffic is not offloaded, or cannot be."
    if not isinstance(report, Narrowed):
        return "No finding."
    idle = [] if report.verdicts else ["No flow carries this traffic now, so check again while it runs."]
    return " ".join(["No finding.", *idle, *[ELSEWHERE] * report.whole.has_finding])
