"""The Open vSwitch ports that a config asks for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from agent.bringup.observe import REPRESENTOR
from agent.bringup.resolve import Resolved
from agent.bringup.steps import Kind
from ovs_flows.changes import TUNNEL_OPTIONS, PortSpec
from store.config import FunctionConfig, TunnelConfig, VfConfig
from store.journal import Key


@dataclass(frozen=True)
class WantedPort:
    where: str  # the config key that asks for it
    device: Key
    spec: PortSpec
    is_uplink: bool = False


def wanted_ports(resolved: Resolved) -> Iterator[WantedPort]:
    for endpoint in resolved.endpoints:
        if bridge := endpoint.config.uplink_bridge:
            uplink, _, *vlans = endpoint.stack(Kind.PORT)
            yield WantedPort(f"{endpoint.where}.uplink_bridge", uplink, PortSpec(bridge, source=uplink.pci or ""), True)
            spec = PortSpec(bridge, "internal", tag=endpoint.config.vlan)
            yield from (WantedPort(f"{endpoint.where}.vlan", key, spec) for key in vlans)
    for nic, vf, key in resolved.host_vfs(Kind.PORT):
        if bridge := vf.bridge or nic.bridge:
            where, spec = (
                f"nic[{resolved.config.nics.index(nic)}].bridge",
                representor_port(bridge, vf, f"{key.pci}/{key.vf}"),
            )
            yield WantedPort(where, Key(Kind.PORT, key.pci, key.vf, REPRESENTOR), spec)
    for where, table, key in resolved.functions(Kind.PORT):
        if table.bridge:
            yield WantedPort(f"{where}.bridge", key, representor_port(table.bridge, table, f"{key.pci}/{key.function}"))
    for number, tunnel in enumerate(resolved.config.tunnels):
        yield WantedPort(f"tunnel[{number}].name", Key(Kind.PORT, name=tunnel.name), tunnel_port(tunnel))


def representor_port(bridge: str, vf: VfConfig | FunctionConfig, source: str = "") -> PortSpec:
    trunks = tuple(sorted(set(vf.trunks)))
    return PortSpec(bridge, tag=vf.vlan, trunks=trunks, source=source, external_ids=_pairs(vf.external_ids))


def tunnel_port(tunnel: TunnelConfig) -> PortSpec:
    options = tuple((key, str(value)) for key in TUNNEL_OPTIONS if (value := getattr(tunnel, key)) is not None)
    ids = _pairs(tunnel.external_ids)
    return PortSpec(tunnel.bridge, tunnel.type, options, tunnel.vlan, protected=tunnel.protected, external_ids=ids)


def _pairs(ids: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(ids.items()))
