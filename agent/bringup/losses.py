"""What others have on the devices that a plan cuts, and would therefore lose. It is pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import ip_address, ip_interface
from typing import Optional

from agent.bringup.cuts import Cut, Harm, cuts
from agent.bringup.observe import Observed, link_of
from agent.bringup.steps import Kind, Step
from ovs_flows.changes import is_ours
from ovs_flows.model import DATAPATH
from switchdev.network import Address, Device, DeviceId, Network, Route, Thing


@dataclass(frozen=True)
class Loss:
    device: DeviceId
    what: str  # what the device has, such as "address 192.0.2.1/24"
    thing: Thing | None  # None for what is in Open vSwitch's database
    step: Step  # the first that harms it


Found = Iterator[tuple[DeviceId, str, Optional[Thing]]]


def losses(steps: Sequence[Step], host: Observed, network: Network) -> list[Loss]:
    """A device comes before all that stands on it."""
    survey, own, found = _Survey(steps, host, network), _Own(steps, host), dict[tuple[DeviceId, str], Loss]()
    for cut in cuts(steps, host):
        for device, what, thing in survey.harmed_by(cut):
            if thing not in own:
                found.setdefault((device, what), Loss(device, what, thing, cut.step))
    return list(found.values())


class _Own:
    """The config's own VLAN devices and routes. What others have on such a device still counts."""

    def __init__(self, steps: Sequence[Step], host: Observed) -> None:
        keys = (*(step.key for step in steps), *(change.key for change in host.journal.changes))
        self._vlans = {DeviceId(key.name or "") for key in keys if key.kind == Kind.VLAN}
        self._routes: set[tuple[DeviceId, int | None, str]] = set()
        for step in steps:
            if step.kind == Kind.ROUTE and (link := link_of(host, step.key)):
                to, *rest = (step.key.item or "").split()
                words = ["route", "default" if to.endswith("/0") else to, *rest]
                words += ["metric", "1024"] if ":" in to and "metric" not in rest else []
                self._routes.add((DeviceId(link.name), 6 if ":" in to else 4, " ".join(words)))

    def __contains__(self, thing: Thing | None) -> bool:
        if isinstance(thing, Route):
            return len(thing.hops) == 1 and (thing.hops[0].device, thing.version, thing.text) in self._routes
        return isinstance(thing, Device) and thing.master is None and thing.id in self._vlans


def lost_in_undoing(steps: Sequence[Step], host: Observed, network: Network) -> list[Thing]:
    """When a rollback takes a device's only IPv4 address away again, the kernel deletes its IPv4 routes."""
    added = (link_of(host, step.key) for step in steps if step.kind == Kind.ADDRESS and step.after)
    devices = [DeviceId(link.name) for link in added if link]
    bare = (each for each in devices if all(":" in address.ip for address in network.addresses_on(each)))
    return [route for device in bare for route in network.routes_through(device) if route.version == 4]


def describe(thing: Thing, network: Network) -> str:
    if isinstance(thing, Device):
        return network.title(thing.id)
    if isinstance(thing, Address):
        return f"{network.title(thing.device)}: address {thing.cidr}"
    return f"{network.title(thing.hops[0].device)}: {thing.text}" if thing.hops else thing.text


class _Survey:
    def __init__(self, steps: Sequence[Step], host: Observed, network: Network) -> None:
        self._steps, self._host, self._network = steps, host, network
        addressing = [(step, link_of(host, step.key)) for step in steps if step.kind == Kind.ADDRESS]
        # The plan's own addresses, each with whether its device has it afterwards.
        self._planned = {
            Address(DeviceId(link.name if link else step.target), step.key.item or ""): bool(step.after)
            for step, link in addressing
        }

    def harmed_by(self, cut: Cut) -> Found:
        device = DeviceId(cut.device)
        if cut.harm is Harm.ALL:
            return self._everything(device, set())
        if cut.harm is Harm.CARRIER:
            return self._nexthops(device, set())
        if cut.harm is Harm.IPV6:
            return self._ipv6(device)
        if cut.harm is Harm.ADDRESS:
            return self._with_address(Address(device, cut.step.key.item or ""))
        if cut.harm is Harm.MTU:
            return self._larger_than(device, cut.mtu, set())
        if cut.harm is Harm.PLACE:
            return self._place(device)
        return iter([(device, "its device in another network namespace", None)])

    def _everything(self, device: DeviceId, seen: set[DeviceId]) -> Found:
        if device in seen or device not in self._network.device:
            return
        seen.add(device)
        for address in self._network.addresses_on(device):
            yield from self._address(address)
        yield from _routes(device, self._network.routes_through(device))
        for upper in self._network.uppers(device):
            yield device, f"{self._network.title(upper.id)} on top of it", upper
            yield from self._everything(upper.id, seen)
        if (master := self._master(device)) and not self._is_our_bond(master, device):
            yield from self._place(device)
            if master.kind != "vrf":  # which only groups its members
                yield from self._everything(master.id, seen)

    def _address(self, address: Address) -> Found:
        if address not in self._planned and not address.automatic:
            yield address.device, f"address {address.cidr}", address
        if not any(
            other.ip == address.ip and other.device != address.device for other in self._same_namespace(address)
        ):
            for route in self._network.routes_from(address):
                yield route.hops[0].device if route.hops else address.device, route.text, route

    def _same_namespace(self, address: Address) -> Iterator[Address]:
        return (other for other in self._network.addresses if other.device.namespace == address.device.namespace)

    def _master(self, device: DeviceId) -> Device | None:
        master = found.master if (found := self._network.device.get(device)) else None
        return self._network.device.get(master) if master and master.name != DATAPATH else None

    def _is_our_bond(self, master: Device, member: DeviceId) -> bool:
        """One that inhw made, or that the plan puts the member in again. Its own steps say what happens to it."""
        pci = next((nic.pci for nic in self._host.inventory.nics if DeviceId(nic.uplink or "") == member), None)
        if master.kind != "bond" or pci is None:
            return False
        name = master.id.name
        return any(
            change.key.kind == Kind.BOND and change.key.name == name for change in self._host.journal.changes
        ) or any(
            step.key.pci == pci
            and step.kind in (Kind.BOND_MEMBER, Kind.BOND_WAIT)
            and name in (step.after, step.key.name)
            for step in self._steps
        )

    def _place(self, device: DeviceId) -> Found:
        if master := self._master(device):
            yield device, f"a place in {master.id.name}", self._network.device[device]
        elif self._host.switch and (port := self._host.switch.interface.get(device.name)):
            yield device, f"a place in {port[0].name}", None

    def _nexthops(self, device: DeviceId, seen: set[DeviceId]) -> Found:
        yield from _routes(device, [route for route in self._network.routes_through(device) if route.by_object])
        for upper in self._above(device, seen):
            yield from self._nexthops(upper.id, seen)

    def _larger_than(self, device: DeviceId, mtu: int, seen: set[DeviceId]) -> Found:
        for upper in self._above(device, seen):
            if upper.mtu > mtu and not self._is_our_bond(upper, device):
                yield upper.id, f"MTU {upper.mtu}", upper
                yield from self._larger_than(upper.id, mtu, seen)

    def _above(self, device: DeviceId, seen: set[DeviceId]) -> Iterator[Device]:
        """The devices that follow this one's carrier and MTU."""
        for upper in (*self._network.uppers(device), self._master(device)):
            if upper and upper.kind != "vrf" and upper.id not in seen:
                seen.add(upper.id)
                yield upper

    def _ipv6(self, device: DeviceId) -> Found:
        for address in self._network.addresses_on(device):
            yield from self._address(address) if ":" in address.ip else ()
        routes = self._network.routes_through(device)
        yield from _routes(
            device, [r for r in routes if r.version == 6 or any(":" in hop for hop in _gateways(r, device))]
        )

    def _with_address(self, removed: Address) -> Found:
        device, subnet = removed.device, ip_interface(removed.cidr).network
        present = self._network.addresses_on(device)
        is_primary = any(each == removed and not each.secondary for each in present)
        along = [
            each for each in present if is_primary and each.secondary and ip_interface(each.cidr).network == subnet
        ]
        for address in (removed, *along):
            yield from self._address(address)
        # The plan removes addresses before it adds any.
        staying = [each for each in present if each not in along and self._planned.get(each, True)]
        added = [each for each, kept in self._planned.items() if kept and each.device == device]
        reached = [ip_interface(each.cidr).network for each in (*staying, *added)]
        flushed = subnet.version == 4 and all(":" in each.ip for each in staying)

        def is_lost(route: Route) -> bool:
            gateways = [gateway for gateway in map(ip_address, _gateways(route, device)) if gateway in subnet]
            stranded = any(not any(gateway in other for other in reached) for gateway in gateways)
            return stranded or (flushed and route.version == 4 and not route.by_object)

        yield from _routes(device, list(filter(is_lost, self._network.routes_through(device))))
        if not any(each.ip == removed.ip and kept for each, kept in self._planned.items()):
            yield from self._tunnels_from(removed)

    def _tunnels_from(self, address: Address) -> Found:
        ends = f"ending at its address {address.ip}"
        for tunnel in self._network.devices:
            if tunnel.local == address.ip:
                yield address.device, f"tunnel {self._network.title(tunnel.id)} {ends}", tunnel
        if switch := self._host.switch:
            for name, (_, port, interface) in switch.interface.items():
                if interface.options.get("local_ip") == address.ip and not is_ours(port):
                    yield address.device, f"tunnel {name} {ends}", None
            if address.ip in switch.external_ids.get("ovn-encap-ip", "").split(","):
                yield address.device, f"OVN's tunnels {ends}", None


def _routes(device: DeviceId, routes: Sequence[Route]) -> Found:
    return ((device, route.text, route) for route in routes)


def _gateways(route: Route, device: DeviceId) -> list[str]:
    return [hop.gateway for hop in route.hops if hop.device == device and hop.gateway]
