"""The test's own bridge.

A representor that is on another bridge has its database row moved here and back, so its port keeps its UUID and
every setting.
"""

from __future__ import annotations

from collections.abc import Sequence
from ipaddress import ip_address
from typing import Any

from offload_checks.selftest.features import TUNNEL_KEY
from offload_checks.selftest.record import SavedVf
from ovs_flows import writer
from ovs_flows.changes import OWNER_KEY
from ovs_flows.database import read_switch
from ovs_flows.errors import OvsError
from ovs_flows.model import Bridge, Switch
from switchdev.model import Route

NAME = "inhw-selftest"
OWNER = "selftest"
_MARK = {"external_ids": writer.as_map({OWNER_KEY: OWNER})}
# Out of the way of a port from another bridge, which keeps its number.
_FIRST_OFPORT = 64000


def tunnel_port(kind: str) -> str:
    return f"inhw-st-{kind}"


def find(switch: Switch) -> Bridge | None:
    bridge = switch.bridge.get(NAME)
    return bridge if bridge and bridge.external_ids.get(OWNER_KEY) == OWNER else None


def create(switch: Switch, saved_vfs: Sequence[SavedVf], tunnels: Sequence[str], route: Route | None) -> Switch:
    """Return the switch as it is afterwards."""
    new: dict[str, dict[str, Any]] = {saved.representor.name: {} for saved in saved_vfs if saved.bridge is None}
    new |= {tunnel_port(kind): _tunnel(kind, route) for kind in tunnels if route}
    for number, interface in enumerate(new.values(), _FIRST_OFPORT):
        interface["ofport_request"] = number
    new[NAME] = {"type": "internal"}
    if clash := sorted(new.keys() & switch.port.keys()):
        raise OvsError(f"{clash[0]} is already on a bridge, and the test needs that name. Rename or remove it.")
    operations, ports = [], []
    for number, (name, interface) in enumerate(new.items()):
        operations += writer.insert_port(f"port{number}", name, _MARK, _MARK | interface)
        ports.append(["named-uuid", f"port{number}"])
    for saved in saved_vfs:
        if saved.bridge:
            uuid = switch.port[saved.representor.name][1].uuid
            ports.append(["uuid", uuid])
            operations.append(writer.remove_port(saved.bridge, uuid))
    operations += writer.add_bridge("bridge", NAME, _MARK | {"ports": ["set", ports], "fail_mode": "secure"})
    writer.transact_and_wait(operations)
    return read_switch()


def remove(saved_vfs: Sequence[SavedVf]) -> None:
    switch = read_switch()
    if (bridge := find(switch)) is None:
        return
    ports = {port.name: port for port in bridge.ports}
    operations = [writer.remove_bridge(bridge.uuid)]
    for saved in saved_vfs:
        if saved.bridge in switch.bridge and (port := ports.get(saved.representor.name)):
            operations.append(writer.mutate("Bridge", saved.bridge, ["ports", "insert", ["uuid", port.uuid]]))
            if saved.ofport:
                # ovs-vswitchd gives a port the number that its row holds, if that is free.
                operations.append(writer.update("Interface", "name", port.name, {"ofport": saved.ofport}))
    writer.transact_and_wait(operations)


def _tunnel(kind: str, route: Route) -> dict[str, Any]:
    options = {"remote_ip": route.destination, "local_ip": route.source, "key": str(TUNNEL_KEY)}
    return {
        "type": "ip6gre" if kind == "gre" and ip_address(route.destination).version == 6 else kind,
        "options": writer.as_map(options),
    }
