"""Describing Open vSwitch's ports as config, and telling which of them an orchestrator runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from agent.bringup.observe import needed
from agent.bringup.wanted_ports import representor_port, tunnel_port
from ovs_flows.changes import TUNNEL_OPTIONS, PortSpec, is_claimed, is_ours, serves_as, spec_of
from ovs_flows.model import TUNNEL_TYPES, Bridge, Interface, Port, Switch
from store.config import BridgeConfig, Config, FunctionConfig, TunnelConfig, VfConfig, rules
from store.config.reader import accepts

Table = TypeVar("Table", VfConfig, FunctionConfig, TunnelConfig)
Represented = TypeVar("Represented", VfConfig, FunctionConfig)
INTEGRATION_BRIDGE = "br-int"
ETHERNET_MTU = 1500


def has_orchestrator(switch: Switch) -> bool:
    if "ovn-remote" in switch.external_ids:
        return True
    # Neutron's agent is its bridges' controller. While it is down, they are still fail-secure.
    if (bridge := switch.bridge.get(INTEGRATION_BRIDGE)) is None:
        return False
    tenants = (is_tenants(port, interface) for port in bridge.ports for interface in port.interfaces)
    return _obeys_controller(bridge) or any(tenants)


def _obeys_controller(bridge: Bridge) -> bool:
    return bridge.has_controller or bridge.fail_mode == "secure"


def is_controlled(switch: Switch, bridge: Bridge) -> bool:
    """Whether it would be wrong to create this bridge again as a plain learning switch."""
    return not is_ours(bridge) and (_obeys_controller(bridge) or has_orchestrator(switch))


def is_tenants(port: Port, interface: Interface) -> bool:
    return not is_ours(port) and is_claimed(port, interface)


def advice_on_conflict(switch: Switch, name: str, is_representor: bool) -> str:
    """Deleting a port that an orchestrator runs would cut a tenant off, so that is never suggested."""
    bridge, port, interface = switch.interface[name]
    if not (is_tenants(port, interface) or is_controlled(switch, bridge)):
        return f"Make the config agree with it, or remove it: ovs-vsctl del-port {name}"
    mark = ", or set external_vfs = true if an orchestrator runs this NIC's VFs" if is_representor else ""
    return f"Make the config agree with it{mark}. `inhw init` describes the host as it is."


def describable(switch: Switch, name: str) -> PortSpec | None:
    """The device's port, if it has one of its own on a bridge that a config can name."""
    if name not in switch.interface:
        return None
    bridge, port, _ = switch.interface[name]
    usable = bridge.datapath_type in ("", "system") and accepts(BridgeConfig, "name", bridge.name)
    return spec_of(switch, name) if usable and port.name == name and len(port.interfaces) == 1 else None


def with_port(vf: Represented, switch: Switch, representor: str, notes: list[str]) -> Represented:
    if (present := describable(switch, representor)) and not (present.tag and present.trunks):
        ids = _ids(switch, representor)
        described = _checked(vf, bridge=present.bridge, vlan=present.tag, trunks=present.trunks, external_ids=ids)
        if described and serves_as(present, representor_port(present.bridge, described)):
            return described
    if representor in switch.interface:
        notes.append(f"The port {representor} on {switch.interface[representor][0].name} has settings that inhw lacks.")
    return vf


def tunnels(switch: Switch, notes: list[str]) -> Iterator[TunnelConfig]:
    for name, (bridge, port, interface) in switch.interface.items():
        # A controller makes and deletes its tunnels as other hosts come and go.
        if interface.type not in TUNNEL_TYPES or (is_controlled(switch, bridge) and not is_ours(port)):
            continue
        plain = is_ours(port) or interface.options.keys() <= set(TUNNEL_OPTIONS)
        if plain and (tunnel := _tunnel(switch, name)):
            yield tunnel
        else:
            notes.append(f"The tunnel {name} on {bridge.name} has settings that inhw lacks.")


def _tunnel(switch: Switch, name: str) -> TunnelConfig | None:
    if (present := describable(switch, name)) is None:
        return None
    options = {key: int(text) if text.isascii() and text.isdecimal() else text for key, text in present.options}
    tunnel = _checked(
        TunnelConfig(name, present.bridge, present.type, "", protected=present.protected),
        **{"name": name, "type": present.type, "remote_ip": "", **options},
        vlan=present.tag,
        external_ids=_ids(switch, name),
    )
    if tunnel is None or any(rules.check(Config(bridges=(BridgeConfig(present.bridge),), tunnels=(tunnel,)))):
        return None
    return tunnel if serves_as(present, tunnel_port(tunnel)) else None


def _ids(switch: Switch, name: str) -> dict[str, str]:
    """On a port of inhw's, those that others have added are theirs to change."""
    spec = needed(spec_of(switch, name))
    return dict(spec.external_ids if is_ours(switch.interface[name][1]) else spec.other_ids)


def _checked(table: Table, **values: Any) -> Table | None:
    """The table with these values, or None if a config would refuse or respell one."""
    fits = all(value is None or accepts(type(table), key, value) for key, value in values.items())
    return replace(table, **values) if fits else None
