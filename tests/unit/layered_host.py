"""The simulated host, with VLAN devices, routes, VF rates and the ports of other tools."""

import json
from dataclasses import dataclass, field, replace
from ipaddress import ip_address, ip_interface

from agent.bringup.vlan_devices import VlanSpec, lower_of
from ovs_flows.model import Interface, Port
from switchdev import network
from switchdev.network import DeviceId, Hop
from switchdev.static_ip import StaticRoute
from tests.unit.simulated_host import PFS, Device, SimulatedHost, World, name_of, refuse


@dataclass
class LayeredWorld(World):
    vlans: dict = field(default_factory=dict)  # name: (lower device, id)
    routes: set = field(default_factory=set)  # (device, route)
    rates: dict = field(default_factory=dict)  # "PF/VF": "minimum:maximum", unless both are 0
    settings: dict = field(default_factory=dict)  # Open vSwitch's external_ids
    secure: set = field(default_factory=set)  # the fail-secure bridges


class LayeredHost(SimulatedHost):
    """As in the kernel, whatever stands on a device goes with it, unasked."""

    def __init__(self, old=False):
        super().__init__(old)
        self.world = LayeredWorld(**vars(self.world))
        self.keys = []

    def observe(self, with_switch):
        host, world = super().observe(with_switch), self.world
        links = tuple(map(self._layered, host.inventory.links))
        vfs = (f"{pci}/{index}" for pci in PFS for index in range(len(world.cards[pci].macs)))
        readings = {
            "vlan": {name: vlan for name, (_, vlan) in world.vlans.items()},
            "route": {f"{name} {route}": True for name, route in sorted(world.routes)},
            "vf-rate": {vf: world.rates.get(vf, "0:0") for vf in vfs},
        }
        return replace(host, inventory=replace(host.inventory, links=links), readings=readings)

    def network(self):
        """What stands on its devices, as the guard reads it."""
        devices, addresses, routes = [], [], []
        for link in self.observe(False).inventory.links:
            name, master = DeviceId(link.name), link.master and DeviceId(link.master)
            lowers = (DeviceId(link.lower),) if link.lower else ()
            devices.append(network.Device(name, kind=link.kind, mtu=link.mtu, master=master, lowers=lowers))
            addresses += [network.Address(name, cidr) for cidr in link.addresses]
        for name, text in sorted(self.world.routes):
            routes.append(network.Route(0, f"route {text}", (Hop(DeviceId(name), StaticRoute.parse(text).via),)))
        return network.Network(tuple(devices), tuple(addresses), tuple(routes))

    def _layered(self, link):
        if link.name in self.world.vlans:
            return replace(link, kind="vlan", lower=self.world.vlans[link.name][0])
        return replace(link, kind="openvswitch", master=None) if link.name in self._internal() else link

    def _internal(self):
        return {name: spec.bridge for name, (spec, _) in self.world.ports.items() if spec.type == "internal"}

    def _switch(self):
        def with_ids(port):
            spec, ours = self.world.ports.get(port.name, (None, False))
            if spec is None:
                return port
            mark = {"inhw-ids": json.dumps([key for key, _ in spec.external_ids])} if ours else {}
            interface = replace(port.interfaces[0], external_ids=dict(spec.other_ids + spec.external_ids))
            return replace(port, interfaces=(interface,), external_ids=port.external_ids | mark)

        def complete(bridge):
            own = Port(bridge.name, (Interface(bridge.name, "internal"),))
            fail_mode = "secure" if bridge.name in self.world.secure else None
            return replace(bridge, ports=(own, *map(with_ids, bridge.ports)), fail_mode=fail_mode)

        switch = super()._switch()
        return replace(switch, bridges=tuple(map(complete, switch.bridges)), external_ids=dict(self.world.settings))

    def commit(self, host, settings):
        before = self._internal()
        self.keys += [key for key, _ in settings]
        try:
            super().commit(host, settings)
        finally:
            after = self._internal()
            for name in {*before, *after}:
                if before.get(name) != after.get(name):
                    self._exists(name, False)
                    self._exists(name, name in after)

    def write(self, host, key, value):
        world, name = self.world, name_of(key)
        self.keys.append(key)
        if key.kind not in ("vlan", "route", "vf-rate"):
            lower = world.vlans.get(name, [None])[0]
            refuse(key.kind == "mtu" and lower and value > world.devices[lower].mtu, "above the lower device's MTU")
            try:
                return super().write(host, key, value)
            finally:
                self._drop_unsupported()
        self._count(key, before=True)
        if key.kind == "vf-rate":
            world.rates = {
                vf: rates for vf, rates in (world.rates | {f"{key.pci}/{key.vf}": value}).items() if rates != "0:0"
            }
        elif key.kind == "route":
            refuse(value and not self._carries(name, key.item), "Nexthop has invalid gateway")
            (world.routes.add if value else world.routes.remove)((name, key.item))
        elif value is None:
            self._exists(name, False)
        else:
            vlan = (name_of(lower_of(VlanSpec.parse(value))), VlanSpec.parse(value).id)
            refuse(name in world.devices or vlan in world.vlans.values(), "File exists")
            world.vlans[name], world.devices[name] = vlan, Device(mtu=world.devices[vlan[0]].mtu)
        return self._count(key, before=False)

    def _carries(self, name, route):
        device, via = self.world.devices.get(name), StaticRoute.parse(route).via
        networks = [ip_interface(address).network for address in device.addresses] if device and device.up else []
        return any(via is None or ip_address(via) in network for network in networks)

    def _drop_unsupported(self):
        world = self.world
        for name, (lower, _) in list(world.vlans.items()):
            if {name, lower} <= world.devices.keys():
                world.devices[name].mtu = min(world.devices[name].mtu, world.devices[lower].mtu)
            else:
                del world.vlans[name]
                world.devices.pop(name, None)
        world.routes = {(name, route) for name, route in world.routes if self._carries(name, route)}

    def _exists(self, name, exists):
        super()._exists(name, exists)
        self._drop_unsupported()

    def _set_mode(self, pci, mode):
        if self.old:
            self._exists(f"p{pci[-1]}", False)
        super()._set_mode(pci, mode)

    def _remake(self, pci):
        self.world.rates = {vf: rates for vf, rates in self.world.rates.items() if not vf.startswith(pci)}
        super()._remake(pci)


def host_with(*configs, old=False):
    host = LayeredHost(old)
    for config in configs:
        outcome = host.apply(config)
        assert (outcome.error, outcome.left) == (None, [])
    host.writes.clear()
    host.keys.clear()
    return host
