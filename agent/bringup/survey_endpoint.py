"""Finding the tunnel endpoint among the addresses on an uplink, and describing it as config."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from ipaddress import ip_address, ip_interface
from typing import Any, NamedTuple

from agent.bringup import vlan_devices
from agent.bringup.observe import Observed, link_of, needed
from agent.bringup.settings.endpoint import plain_routes
from agent.bringup.steps import Kind
from agent.bringup.survey_ports import describable
from ovs_flows.changes import PortSpec, serves_as
from store.config import BondConfig, RouteConfig, TunnelConfig, rules
from store.config.reader import accepts
from switchdev.model import Link
from switchdev.static_ip import StaticRoute
from switchdev.usage import routable_addresses


class Place(NamedTuple):
    """A device on which a config can put the endpoint."""

    link: Link
    vlan: int | None = None


def keys_of(
    host: Observed, uplink: Link, static: Collection[tuple[int, str]], tunnels: Sequence[TunnelConfig], notes: list[str]
) -> dict[str, Any]:
    """The keys that a NIC and a bond have in common."""
    switch = needed(host.switch)
    keys: dict[str, Any] = {"link_up": uplink.up}
    if (port := describable(switch, uplink.name)) and serves_as(port, PortSpec(port.bridge)):
        keys["uplink_bridge"], places = port.bridge, list(_on_bridge(host, port.bridge))
    elif uplink.name in switch.interface:
        notes.append(f"The port {uplink.name} on {switch.interface[uplink.name][0].name} has settings that inhw lacks.")
        return keys
    else:
        places = [Place(uplink), *_vlans(host, uplink)]
    every = [(place, address) for place in places for address in routable_addresses(place.link)]
    everywhere = [address for link in host.inventory.links for address in link.addresses]
    usable = [
        (place, address)
        for place, address in every
        if (place.link.index, address) in static and everywhere.count(address) == 1
    ]
    ranked = [(rank, *each) for each in usable if (rank := _rank(host, *each, tunnels)) is not None]
    chosen = min(ranked, key=lambda each: each[0])[1:] if ranked else None
    for place, address in (each for each in every if each != chosen):
        why = "is not taken for the tunnel endpoint" if (place.link.index, address) in static else "is dynamic"
        notes.append(f"The address {address} on {place.link.name} {why}.")
    if chosen is None:
        return keys
    place, address = chosen
    keys |= {"address": address, "link_up": uplink.up and place.link.up}
    keys |= {"vlan": place.vlan, "vlan_device": place.link.name} if place.vlan else {}
    return keys | {"route": tuple(_routes(host, place.link, address, notes)) if keys["link_up"] else ()}


def _vlans(host: Observed, uplink: Link) -> Iterator[Place]:
    for link in host.inventory.links:
        if link.lower == uplink.name and (spec := vlan_devices.spec_of(host, link.name)) and _fits(link, spec.id):
            yield Place(link, spec.id)


def _on_bridge(host: Observed, bridge: str) -> Iterator[Place]:
    switch = needed(host.switch)
    for port in sorted(switch.bridge[bridge].ports, key=lambda port: port.name != bridge):
        link, spec = host.inventory.link.get(port.name), describable(switch, port.name)
        if link and port.name == bridge:
            yield Place(link)
        elif link and spec and _fits(link, spec.tag) and serves_as(spec, PortSpec(bridge, "internal", tag=spec.tag)):
            yield Place(link, spec.tag)


def _fits(link: Link, vlan: int | None) -> bool:
    return accepts(BondConfig, "vlan_device", link.name) and accepts(BondConfig, "vlan", vlan)


def _rank(host: Observed, place: Place, address: str, tunnels: Sequence[TunnelConfig]) -> int | None:
    """The lower, the surer that this is the endpoint."""
    endpoint, switch = ip_interface(address), needed(host.switch)
    ours = (change.key for change in host.journal.changes if change.key.kind == Kind.ADDRESS)
    sources = {interface.options.get("local_ip") for _, _, interface in switch.interface.values()}
    sources |= {text.strip() for text in switch.external_ids.get("ovn-encap-ip", "").split(",")}
    peers = [ip_address(tunnel.remote_ip) for tunnel in tunnels if tunnel.remote_ip != "flow"]
    signs = [
        any(key.item == address and link_of(host, key) == place.link for key in ours),
        str(endpoint.ip) in sources,
        any(peer in endpoint.network for peer in peers),
        # An address without a network is likely one that moves between hosts, and must not be put back.
        endpoint.network.num_addresses > 1,
    ]
    return signs.index(True) if any(signs) else None


def _routes(host: Observed, link: Link, address: str, notes: list[str]) -> Iterator[RouteConfig]:
    table = BondConfig("", (), address=address)
    for text in plain_routes(host, link):
        route = StaticRoute.parse(text)
        larger = replace(table, route=(*table.route, RouteConfig(*route)))
        taken = any((other.to, other.metric) == (route.to, route.metric) for other in table.route)
        if taken or any(rules.endpoint_problems("", larger)):
            notes.append(f"The route {text} on {link.name} does not start from the tunnel endpoint's network.")
        else:
            table = larger
            yield larger.route[-1]
