"""What a chassis knows of OVN without its databases, all from the local Open vSwitch database."""

from __future__ import annotations

from light import record
from ovs_flows.model import Bridge, Switch

_ZONE = "ct-zone-"


@record
class Access:
    """How to reach the databases, as the config says. Whatever is None is found on the host."""

    southbound: str | None = None
    northbound: str | None = None
    private_key: str | None = None
    certificate: str | None = None
    ca_cert: str | None = None
    timeout: float = 5.0
    connect: bool = True


DISCOVER = Access()


def option(switch: Switch, key: str) -> str | None:
    """One of ovn-controller's settings. A key that ends in the chassis's name overrides the plain one."""
    ids = switch.external_ids
    return ids.get(f"{key}-{ids.get('system-id')}") or ids.get(key)


def integration_bridge(switch: Switch | None) -> Bridge | None:
    """None on a host that is no chassis."""
    if switch is None or not option(switch, "ovn-remote"):
        return None
    return switch.bridge.get(option(switch, "ovn-bridge") or "br-int")


def zone_names(bridge: Bridge) -> dict[int, str]:
    """A conntrack zone has the name of a logical port, or that of a router or switch with `_dnat` or `_snat`."""
    zones = ((key.removeprefix(_ZONE), value) for key, value in bridge.external_ids.items() if key.startswith(_ZONE))
    return {int(value): name for name, value in zones if value.isdecimal() and len(value) <= 5}


def logical_port(switch: Switch, device: str) -> str | None:
    return switch.interface[device][2].external_ids.get("iface-id") if device in switch.interface else None


def localnet_ports(bridge: Bridge) -> list[str]:
    return [name for port in bridge.ports if (name := port.external_ids.get("ovn-localnet-port"))]
