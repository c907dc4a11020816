"""The tunnel endpoint: its VLAN device, its address and its routes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from agent.bringup.observe import Observed, link_of, needed
from agent.bringup.resolve import Resolved
from agent.bringup.settings import Setting, Stage, Values, device_settings, routes_through
from agent.bringup.steps import ABSENT, Kind, State, Step
from agent.bringup.vlan_devices import VlanSpec, lower_of, spec_of
from store.config.rules import destination
from store.journal import Key
from switchdev import links, static_ip, vlans
from switchdev.model import Inventory, Link
from switchdev.static_ip import StaticRoute
from switchdev.usage import routable_addresses


def _describe_vlan(step: Step) -> str:
    if not isinstance(step.after, str):
        return "delete the VLAN device"
    spec = VlanSpec.parse(step.after)
    return f"create the device of VLAN {spec.id} on {spec.uplink}"


def _set_vlan(host: Observed, key: Key, spec: str | None) -> None:
    if spec is None:
        links.delete(needed(link_of(host, key)))
    else:
        wanted = VlanSpec.parse(spec)
        vlans.add(needed(key.name), needed(link_of(host, lower_of(wanted))), wanted.id)


def _wanted_addresses(config: Resolved) -> Values:
    for endpoint in config.endpoints:
        if address := endpoint.config.address:
            # Where it would be without a bridge or a VLAN, it must not stay.
            *below, top = endpoint.stack(Kind.ADDRESS)
            yield from ((replace(key, item=address), False) for key in below)
            yield replace(top, item=address), True


def _wanted_routes(config: Resolved) -> Values:
    for endpoint in config.endpoints:
        for route in endpoint.config.route:
            item = StaticRoute(destination(needed(endpoint.config.address), route.to), route.via, route.metric)
            yield replace(endpoint.stack(Kind.ROUTE)[-1], item=str(item)), True


def _observe_routes(inventory: Inventory) -> dict[str, bool]:
    """By device and route: whether a config could say all of it."""
    names = {link.index: link.name for link in inventory.links}
    return {f"{names[index]} {route}": plain for index, route, plain in static_ip.read_routes() if index in names}


def _has_route(host: Observed, key: Key) -> State:
    return f"{link.name} {key.item}" in host.readings.get(Kind.ROUTE, {}) if (link := link_of(host, key)) else ABSENT


def static_routes(host: Observed) -> Iterator[StaticRoute]:
    return (StaticRoute.parse(entry.partition(" ")[2]) for entry in host.readings.get(Kind.ROUTE, {}))


def plain_routes(host: Observed, link: Link) -> Iterator[str]:
    found = (entry.partition(" ") for entry, plain in host.readings.get(Kind.ROUTE, {}).items() if plain)
    return (route for name, _, route in found if name == link.name)


VLAN = Setting(
    Kind.VLAN,
    describe=_describe_vlan,
    observe=lambda inventory: vlans.read_ids(inventory.links),
    read=lambda host, key: str(spec) if (spec := spec_of(host, needed(key.name))) else None,
    write=_set_vlan,
    wanted=lambda config: (
        (Key(Kind.VLAN, name=each.vlan_device), str(each.vlan)) for each in config.endpoints if each.vlan
    ),
    destroys=lambda host, key, spec: device_settings(host, key),
    repairable=True,
    makes_devices=True,
)
ADDRESS = Setting(
    Kind.ADDRESS,
    describe=lambda step: f"{'add' if step.after else 'remove'} address {step.key.item}",
    read=lambda host, key: key.item in link.addresses if (link := link_of(host, key)) else ABSENT,
    write=lambda host, key, present: links.set_address(needed(link_of(host, key)), key.item or "", present),
    wanted=_wanted_addresses,
    items=lambda host, link: routable_addresses(link),
    destroys=lambda host, key, present: () if present else routes_through(host, key),
    stage=Stage.DEVICE,
    order=50,
    repairable=True,
)
ROUTE = Setting(
    Kind.ROUTE,
    describe=lambda step: f"{'add' if step.after else 'remove'} route {step.key.item}",
    observe=_observe_routes,
    read=_has_route,
    write=lambda host, key, present: static_ip.set_route(
        needed(link_of(host, key)), StaticRoute.parse(needed(key.item)), present
    ),
    wanted=_wanted_routes,
    items=plain_routes,
    stage=Stage.DEVICE,
    order=60,
    repairable=True,
)
