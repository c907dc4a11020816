"""Checks of the way from a tunnel to its peer: route, next hop and MTU."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from offload_checks.causes.table import Clue
from offload_checks.doctor.facts import Facts, Problem, Problems, Tunnel, listed, problems
from ovs_flows.model import Bridge
from switchdev.model import Link, Nic, Route

_ENCAP_PEER = re.compile(r"set\(tunnel\([^()]*?\b(?:ipv6_)?dst=([0-9a-f.:]+)")
_INNER_ETHERNET, _VLAN_TAG, _GRE_FIELD = 14, 4, 4
_TUNNEL_HEADER = {"vxlan": 16, "geneve": 16, "gre": 4, "ip6gre": 4}  # with UDP's, where there is one


def no_route(facts: Facts) -> Problems:
    for peer, route in facts.routes.items():
        if route.device is None or not route.unicast:
            yield from problems(peer, Clue("tunnel-route", "the kernel has no unicast route to this tunnel peer"))


def route_off_eswitch(facts: Facts) -> Problems:
    if not facts.switchdev_nics:
        return
    for peer, route in facts.routes.items():
        if route.device and route.unicast and not nics_under(facts, route.device):
            yield Problem(
                peer,
                f"the route to this tunnel peer leaves by {route.device}, which leads to no eswitch in switchdev mode. "
                "mlx5 accepts such a flow and sends it from its own uplink",
                f"Route {peer} through {listed(nic.uplink or nic.pci for nic in facts.switchdev_nics)}, "
                "or through a VLAN, bond or OVS internal port on top.",
            )


def unresolved_neighbour(facts: Facts) -> Problems:
    routes = [route for route in facts.routes.values() if route.device and route.unicast and not route.resolved]
    # An idle tunnel has no neighbour entry, and needs none.
    in_use = _peers_in_use(facts) if any(route.neighbour is None for route in routes) else set()
    for route in routes:
        if route.neighbour or route.destination in in_use:
            hop, state = route.gateway or route.destination, route.neighbour or "missing"
            evidence = f"the neighbour entry for {hop} on {route.device} is {state}, so packets to it cross the CPU"
            yield from problems(route.destination, Clue("tunnel-neighbour", evidence))


def _peers_in_use(facts: Facts) -> set[str]:
    return {
        peer
        for flow in facts.flows
        if flow.actions and flow.software_packets and not flow.orphaned
        for peer in _ENCAP_PEER.findall(flow.actions)
    }


class _Frame(NamedTuple):
    """The largest packet that a tunnel can give to an underlay device."""

    size: int
    overhead: int
    sender: str
    tunnel: str


def mtu_headroom(facts: Facts) -> Problems:
    largest: dict[str, _Frame] = {}
    for device, frame in _frames(facts):
        if device not in largest or frame.size > largest[device].size:
            largest[device] = frame
    for device, (size, overhead, sender, tunnel) in largest.items():
        if size > (mtu := facts.inventory.link[device].mtu):
            yield Problem(
                device,
                f"its MTU is {mtu}, but {sender} has MTU {size - overhead} and tunnel {tunnel} "
                f"adds {overhead} bytes. The NIC does not fragment what it encapsulates",
                f"Raise the MTU of {device} and of the network behind it to {size} or more, "
                f"or lower the VFs, their representors and the guests to {mtu - overhead}.",
            )


def _frames(facts: Facts) -> Iterator[tuple[str, _Frame]]:
    links, routes = facts.inventory.link, facts.routes
    widest: dict[str, dict[bool, tuple[int, str]]] = {}
    for tunnel in facts.tunnels:
        if tunnel.interface.type not in _TUNNEL_HEADER:
            continue
        if tunnel.bridge.name not in widest:
            widest[tunnel.bridge.name] = _widest_vfs(facts, tunnel.bridge)
        peer = tunnel.interface.options.get("remote_ip", "")
        for route in routes.values() if peer == "flow" else [routes[peer]] if peer in routes else []:
            if route.device not in links or not route.unicast:
                continue
            uplinks = (links[nic.uplink] for nic in nics_under(facts, route.device) if nic.uplink in links)
            narrowest = min((links[route.device], *uplinks), key=lambda link: link.mtu)
            for tagged, (mtu, sender) in widest[tunnel.bridge.name].items():
                overhead = _overhead(tunnel, route) + (_VLAN_TAG if tagged and tunnel.port.tag is None else 0)
                yield narrowest.name, _Frame(mtu + overhead, overhead, sender, tunnel.interface.name)


def _overhead(tunnel: Tunnel, route: Route) -> int:
    kind, options = tunnel.interface.type, tunnel.interface.options
    size = (40 if ":" in route.destination else 20) + _TUNNEL_HEADER[kind] + _INNER_ETHERNET
    if kind.endswith("gre"):
        fields = ("key" in options or "out_key" in options, options.get("csum") == "true", options.get("seq") == "true")
        size += _GRE_FIELD * sum(fields)
    return size


def _widest_vfs(facts: Facts, bridge: Bridge) -> dict[bool, tuple[int, str]]:
    """The largest MTU that can reach a bridge, and who has it, for untagged and for tagged ports."""
    widest: dict[bool, tuple[int, str]] = {}
    links = facts.inventory.link
    for port in (port for joined in _patched_together(facts, bridge) for port in joined.ports):
        for interface in port.interfaces:
            found = facts.inventory.eswitch_ports.get(interface.name)
            if found and found.vf and interface.name in links:
                # A guest's own MTU can't be seen from here, so its representor's stands for it.
                link = links.get(found.vf.netdev or "") or links[interface.name]
                tagged = port.tag is not None
                if link.mtu > widest.get(tagged, (0, ""))[0]:
                    widest[tagged] = (link.mtu, link.name)
    return widest


def _patched_together(facts: Facts, bridge: Bridge) -> list[Bridge]:
    bridges, seen = [bridge], {bridge.name}
    for each in bridges:
        for interface in (interface for port in each.ports for interface in port.interfaces):
            peer = facts.switch.interface.get(interface.options.get("peer", "")) if interface.type == "patch" else None
            if peer and peer[0].name not in seen:
                seen.add(peer[0].name)
                bridges.append(peer[0])
    return bridges


def nics_under(facts: Facts, device: str) -> list[Nic]:
    """The switchdev NICs that a device sends through, looking under VLANs, bonds and OVS internal ports."""
    names, seen = [device], {device}
    for name in names:
        link = facts.inventory.link.get(name)
        below = [each for each in _below(facts, link) if each not in seen] if link else []
        seen.update(below)
        names += below
    return [nic for nic in facts.switchdev_nics if nic.uplink in seen or any(vf.netdev in seen for vf in nic.vfs)]


def _below(facts: Facts, link: Link) -> list[str]:
    if link.kind in ("vlan", "macvlan") and link.lower:
        return [link.lower]
    if link.kind in ("bond", "team"):
        return [member.name for member in facts.members(link)]
    if link.kind == "openvswitch" and link.name in facts.switch.interface:
        bridges = _patched_together(facts, facts.switch.interface[link.name][0])
        return [each.name for bridge in bridges for port in bridge.ports for each in port.interfaces if not each.type]
    return []
