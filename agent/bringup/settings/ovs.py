"""Open vSwitch's options, bridges and ports, which are written in one transaction, and the work that follows it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

from agent.bringup.observe import Observed, needed
from agent.bringup.resolve import Resolved
from agent.bringup.settings import Setting, Values, device_settings
from agent.bringup.steps import ABSENT, Kind, State, Step
from offload_checks.tc import sweep
from ovs_flows import changes, service, writer
from ovs_flows.changes import BridgeSpec, PortSpec, spec_of
from ovs_flows.model import DATAPATH
from store.journal import Key
from switchdev import links


def commit(host: Observed, values: Sequence[tuple[Key, Any]]) -> None:
    def of(kind: Kind) -> dict[str, Any]:
        return {needed(key.name or key.item): value for key, value in values if key.kind == kind}

    wanted = changes.Changes(of(Kind.OVS_OPTION), of(Kind.BRIDGE), of(Kind.PORT))
    writer.transact_and_wait(changes.operations(needed(host.switch), wanted))
    _announce_members(host, of(Kind.PORT))


def _announce_members(host: Observed, ports: Container[str]) -> None:
    """Open vSwitch gives a bond's member the shared tc block only on a link event, which a standby member lacks."""
    for link in host.inventory.links:
        if link.master and link.master in ports and link.name in host.inventory.eswitch_ports:
            links.announce(link)


def _wanted_options(resolved: Resolved) -> Values:
    options = ({"hw-offload": "true"} if resolved.nics else {}) | resolved.config.ovs.other_config
    return ((Key(Kind.OVS_OPTION, item=name), value) for name, value in options.items())


def _describe_port(step: Step) -> str:
    before, port = step.before, step.after
    if not isinstance(port, PortSpec):
        return f"remove from bridge {before.bridge}" if isinstance(before, PortSpec) else "remove from its bridge"
    words = [port.type, *(f"{key}={value}" for key, value in port.options)]
    words += [f"VLAN {port.tag}"] if port.tag else []
    words += [f"trunk of {','.join(map(str, port.trunks))}"] if port.trunks else []
    words += ["protected"] if port.protected else []
    words += [f"external_ids:{key}={value}" for key, value in port.external_ids]
    detail = f" ({text})" if (text := ", ".join(filter(None, words))) else ""
    return f"{'change to a port of' if isinstance(before, PortSpec) else 'add to'} bridge {port.bridge}{detail}"


def _port_error(host: Observed, step: Step) -> str | None:
    # A stale port that is put back is as broken as it was.
    if isinstance(step.after, PortSpec) and (step.after.type or step.key.name in host.inventory.link):
        return needed(host.switch).interface[needed(step.key.name)][2].error
    return None


def _lost_with_port(host: Observed, key: Key, spec: State) -> Iterable[Key]:
    """An internal port's device is Open vSwitch's own, and goes with the port."""
    present = spec_of(needed(host.switch), needed(key.name))
    return device_settings(host, key) if present and present.type == "internal" else ()


def _restart(host: Observed, key: Key, value: bool) -> None:
    service.restart(host.journal.restart_command)
    _announce_members(host, needed(host.switch).port)


def _sweep(host: Observed, key: Key, value: bool) -> None:
    link, switch = host.inventory.link.get(key.item or ""), needed(host.switch)
    # It may have been given back to a switch that offloads since the sweep was planned.
    if link and not (switch.hw_offload and (link.name in switch.interface or link.master == DATAPATH)):
        sweep.delete_ovs_filters(link)


OPTION = Setting(
    Kind.OVS_OPTION,
    describe=lambda step: f"set {step.key.item}={step.change}" if step.after else f"remove {step.key.item}",
    read=lambda host, key: host.switch.other_config.get(key.item or "") if host.switch else ABSENT,
    wanted=_wanted_options,
    repairable=True,
)
BRIDGE = Setting(
    Kind.BRIDGE,
    describe=lambda step: "create the bridge" if step.after else "delete the bridge",
    read=lambda host, key: (BridgeSpec() if key.name in host.switch.bridge else None) if host.switch else ABSENT,
    destroys=lambda host, key, spec: device_settings(host, key),
    journaled=False,  # bridges and ports carry inhw's mark instead
)
PORT = Setting(
    Kind.PORT,
    describe=_describe_port,
    read=lambda host, key: spec_of(host.switch, key.name) if host.switch and key.name else ABSENT,
    verify=_port_error,
    destroys=_lost_with_port,
    journaled=False,
)
PURGE = Setting(
    Kind.OVS_PURGE,
    describe=lambda step: "flush cached flows, so that they are set up again in the NIC (no restart is needed)",
    write=lambda host, key, value: service.purge_flows(),
)
RESTART = Setting(Kind.OVS_RESTART, lambda step: "restart, since it reads offload settings only once", write=_restart)
SWEEP = Setting(Kind.TC_SWEEP, lambda step: f"delete the tc filters that it left on {step.key.item}", write=_sweep)
