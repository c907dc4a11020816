"""Checks of the way from a tunnel to its peer: route, next hop and MTU."""

from collections.abc import Iterator
from functools import cache, partial

from light import regex
from offload_checks.causes.table import Clue
from offload_checks.doctor.facts import Facts, Problem, Problems, Tunnel, listed, problems
from ovs_flows.model import Interface, Port
from switchdev.model import Link, Nic, Route

_INNER_ETHERNET, _VLAN_TAG, _GRE_FIELD = 14, 4, 4
_TUNNEL_HEADER = {"vxlan": 16, "geneve": 16, "gre": 4, "ip6gre": 4}  # with UDP's, where there is one
# OVN puts the logical ports of each packet in one Geneve option: a header and four bytes.
_OPTION_HEADER, _OVN_OPTION = 4, 8
_OPTION_LENGTH = regex(r"len=([0-9]{1,3})")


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
    return {peer for flow in facts.flows if flow.software_packets and not flow.orphaned for peer in flow.peers}


def mtu_headroom(facts: Facts) -> Problems:
    # The largest first, since a subject gets only one finding.
    for link, size, sender, tunnel, overhead in sorted(_largest_packets(facts), key=lambda packet: -packet[1]):
        if size > link.mtu:
            yield Problem(
                link.name,
                f"its MTU is {link.mtu}, but {sender} has MTU {size - overhead} and tunnel {tunnel} "
                f"adds {overhead} bytes. The NIC does not fragment what it encapsulates",
                f"Raise the MTU of {link.name} and of the network behind it to {size} or more, "
                f"or lower the VFs, their representors and the guests to {link.mtu - overhead}.",
            )


def _largest_packets(facts: Facts) -> Iterator[tuple[Link, int, str, str, int]]:
    """Each underlay device with a packet that it can be given: its size, sender and tunnel, and what that adds."""
    links, routes = facts.inventory.link, facts.routes
    widest_vfs, options_in_flows = cache(partial(_widest_vfs, facts)), cache(partial(_longest_options, facts))
    for tunnel in (each for each in facts.tunnels if each.interface.type in _TUNNEL_HEADER):
        peer = tunnel.interface.options.get("remote_ip", "")
        options = 0
        if tunnel.interface.type == "geneve":
            options = _OVN_OPTION if "ovn-chassis-id" in tunnel.port.external_ids else options_in_flows()
        for route in routes.values() if peer == "flow" else [routes[peer]] if peer in routes else []:
            if route.device not in links or not route.unicast:
                continue
            uplinks = (links[nic.uplink] for nic in nics_under(facts, route.device) if nic.uplink in links)
            narrowest = min((links[route.device], *uplinks), key=lambda link: link.mtu)
            for tagged, sender in widest_vfs(tunnel.bridge.name).items():
                overhead = _overhead(tunnel, route) + options + (_VLAN_TAG if tagged and tunnel.port.tag is None else 0)
                yield narrowest, sender.mtu + overhead, sender.name, tunnel.interface.name, overhead


def _overhead(tunnel: Tunnel, route: Route) -> int:
    kind, options = tunnel.interface.type, tunnel.interface.options
    size = (40 if ":" in route.destination else 20) + _TUNNEL_HEADER[kind] + _INNER_ETHERNET
    if kind.endswith("gre"):
        fields = ("key" in options or "out_key" in options, options.get("csum") == "true", options.get("seq") == "true")
        size += _GRE_FIELD * sum(fields)
    return size


def _longest_options(facts: Facts) -> int:
    """The bytes of Geneve options that another controller adds. Only its flows tell."""
    distinct = {flow.actions: flow for flow in facts.after.flows if flow.is_read}.values()
    outputs = (output for flow in {flow.outline[1]: flow for flow in distinct}.values() for output in flow.outputs)
    lengths = (_OPTION_LENGTH.findall((output.tunnel or {}).get("geneve", "")) for output in outputs)
    return max((sum(_OPTION_HEADER + int(length) for length in each) for each in lengths), default=0)


def _widest_vfs(facts: Facts, bridge: str) -> dict[bool, Link]:
    """The VF with the largest MTU that can reach a bridge, for untagged and for tagged ports."""
    widest: dict[bool, Link] = {}
    links = facts.inventory.link
    for port, interface in _interfaces_from(facts, bridge):
        found = facts.inventory.eswitch_ports.get(interface.name)
        if found and found.is_representor and interface.name in links:
            # A guest's own MTU can't be seen from here, so its representor's stands for it.
            netdev = found.vf.netdev if found.vf else None
            link, tagged = links.get(netdev or "") or links[interface.name], port.tag is not None
            widest[tagged] = max(widest.get(tagged, link), link, key=lambda each: each.mtu)
    return widest


def _interfaces_from(facts: Facts, bridge: str) -> Iterator[tuple[Port, Interface]]:
    """Those of a bridge, and of every bridge that patch ports join it to."""
    bridges = [bridge]
    for port in (port for name in bridges for port in facts.switch.bridge[name].ports):
        for interface in port.interfaces:
            yield port, interface
            peer = facts.switch.interface.get(interface.options.get("peer", "")) if interface.type == "patch" else None
            if peer and peer[0].name not in bridges:
                bridges.append(peer[0].name)


def nics_under(facts: Facts, device: str) -> list[Nic]:
    """The switchdev NICs that a device sends through, looking under VLANs, bonds and OVS internal ports."""
    names = [device]
    for name in names:
        if link := facts.inventory.link.get(name):
            names += set(_below(facts, link)).difference(names)
    return [nic for nic in facts.switchdev_nics if {nic.uplink, *(vf.netdev for vf in nic.vfs)}.intersection(names)]


def _below(facts: Facts, link: Link) -> list[str]:
    if link.kind in ("vlan", "macvlan") and link.lower:
        return [link.lower]
    if link.kind in ("bond", "team"):
        return [member.name for member in facts.members(link)]
    if link.kind == "openvswitch" and (found := facts.switch.interface.get(link.name)):
        return [interface.name for _, interface in _interfaces_from(facts, found[0].name) if not interface.type]
    return []
