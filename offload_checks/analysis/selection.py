"""Narrows a report to some VMs, ports or traffic. Causes are found first, from all flows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from light import record
from offload_checks.analysis.accounting import HOST_ROLES, Paths
from offload_checks.analysis.assessment import Report
from offload_checks.analysis.blame import blame
from offload_checks.analysis.pipelines import Chosen, choose
from offload_checks.analysis.traffic_match import TrafficMatch
from offload_checks.model.flows import Flow
from offload_checks.model.host import HostState
from ovs_flows.model import TUNNEL_TYPES, Interface
from ovs_flows.vm_names import ports_of_vm, vms_by_port

_MOST_NAMED = 12
_NO_PORTS = "tc's output names no device, so keep the command above it."
_TUNNEL_PORTS = {"vxlan": "4789", "geneve": "6081"}


class NotFound(LookupError):
    """The message is for the operator."""


@record
class Selection:
    """The flows of any of the VMs and ports, as far as they can carry the traffic."""

    vms: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
    match: TrafficMatch | None = None

    def __str__(self) -> str:
        owners = " or ".join([*(f"VM {vm}" for vm in self.vms), *(f"port {port}" for port in self.ports)])
        return ", ".join(filter(None, [owners, f"traffic that matches {self.match.text}" if self.match else ""]))


@record
class _Narrowing:
    whole: Report
    selection: Selection
    chosen: Chosen
    unrelated: frozenset[str]  # the ports of other VMs, whose findings are left out
    measured: tuple[str, ...]  # the ports that `packets` covers; without any, it is the whole host's


# As a base of its own, its fields come before those of `Report` that have a default.
@record
class Narrowed(Report, _Narrowing):
    @property
    def packets(self) -> Paths:
        ports = [self.ports[name] for name in self.measured]
        return sum((port.packets + (port.out or Paths()) for port in ports), Paths()) if ports else self.whole.packets


def whole_of(report: Report) -> Report:
    return report.whole if isinstance(report, Narrowed) else report


def chosen_of(report: Report) -> Chosen | None:
    return report.chosen if isinstance(report, Narrowed) else None


def narrow(report: Report, selection: Selection | None, strict: bool = True) -> Report:
    """With `strict`, raises NotFound for a name that the host lacks, unless it could not be read."""
    if selection is None:
        return report
    devices = _devices(selection, report, strict and not report.failures)
    chosen = choose(report.verdicts, devices, selection.match)
    inputs = {verdict.flow.in_port for verdict in chosen.verdicts}
    shown = inputs if devices is None else devices
    # A fault of the NIC, an uplink or OVS may touch any traffic. One of another VM's port does only if it sends here.
    of_vms = frozenset(name for name, port in report.ports.items() if port.role in HOST_ROLES)
    others = frozenset() if devices is None else of_vms - inputs - devices
    origins, switch = report.sample.origins, report.sample.host.switch
    blamed = [each.origin for each in blame(chosen.verdicts, origins, switch)[1]] if origins else []
    parts: dict[str, Any] = {
        "verdicts": chosen.verdicts,
        "ports": {name: port for name, port in report.ports.items() if name in shown},
        "tallies": {name: tally for name, tally in report.tallies.items() if name in shown},
        "notices": tuple(notice for notice in report.notices if notice.subject not in others),
        "accepted": {notice: reason for notice, reason in report.accepted.items() if notice.subject not in others},
        "culprits": [culprit for culprit in report.culprits if culprit.origin in blamed],
        "connection_rate": None,  # it is counted for the whole host
    }
    measured = tuple(sorted(report.ports.keys() & (devices or ())))
    return Narrowed(
        **vars(report) | parts, whole=report, selection=selection, chosen=chosen, unrelated=others, measured=measured
    )


def _devices(selection: Selection, report: Report, strict: bool) -> set[str] | None:
    if not selection.vms and not selection.ports:
        return None
    host, devices = report.sample.host, set()
    for vm in selection.vms:
        if not (found := ports_of_vm(host.switch, vm)) and strict:
            known = _listed(vms_by_port(host.switch).values())
            hint = f"Its VMs are {known}." if known else "No port of OVS names a VM, so use --port."
            raise NotFound(f"--vm: this host has no port of a VM {vm!r}. {hint}")
        devices |= found
    for name in selection.ports:
        seen = name in report.ports or any(each.flow.in_port == name for each in report.verdicts)
        found = _devices_of_port(name, host) | ({name} if seen else set())
        if not found and strict:
            raise NotFound(f"--port: this host has no port {name!r}. Its ports are {_listed(report.ports) or 'none'}.")
        devices |= found
    return devices


def _devices_of_port(name: str, host: HostState) -> set[str]:
    """By the name of an OVS port or interface, a logical port, a bond's member, or a datapath port's number."""
    devices = {port.name for port in host.datapath_ports or () if name in (port.name, str(port.number))}
    for _, port, interface in host.switch.interface.values() if host.switch else ():
        if name in (port.name, interface.name, interface.external_ids.get("iface-id")):
            devices |= _tunnel_devices(interface, host) if interface.type in TUNNEL_TYPES else {interface.name}
    for link in host.inventory.links if host.inventory else ():
        if link.master and name in (link.name, link.master) and link.master in host.datapath_port:
            devices |= set() if link.kind == "openvswitch" else {link.name, link.master}
    return devices


def _tunnel_devices(interface: Interface, host: HostState) -> set[str]:
    udp_port = interface.options.get("dst_port", _TUNNEL_PORTS.get(interface.type, ""))
    same_kind = (port.name for port in host.datapath_ports or () if port.type == interface.type)
    return {name for name in same_kind if not udp_port or name.endswith(f"_{udp_port}")}


def saved_devices(
    selection: Selection, flows: Collection[Flow], numbered: Mapping[str, str], mentioned: Collection[str]
) -> set[str] | None:
    """For flows without their host. Raises NotFound.

    `numbered` has the names of datapath ports, and `mentioned` the ports that log lines and policers name.
    """
    if selection.vms:
        raise NotFound("--vm: a saved dump does not say which VM has which port. Use --port, or give a bundle.")
    if not selection.ports:
        return None
    inputs = {flow.in_port for flow in flows if flow.in_port}
    devices = set()
    for name in selection.ports:
        names = {name, numbered.get(name, name)}
        used = (flow.is_read and any(map(flow.sends_to, names)) for flow in flows)
        if names.isdisjoint({*inputs, *mentioned}) and not any(used):
            known = f"The ports are {_listed({*inputs, *mentioned})}." if inputs or mentioned else _NO_PORTS
            raise NotFound(f"--port: nothing here names {name!r}. {known}")
        devices |= names
    return devices


def _listed(names: Iterable[str]) -> str:
    every = sorted(set(names))
    return ", ".join(every[:_MOST_NAMED]) + (
        f" and {len(every) - _MOST_NAMED} more" if len(every) > _MOST_NAMED else ""
    )
