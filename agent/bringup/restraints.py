"""Which steps the service may take with nobody watching, and why it leaves each of the others."""

from __future__ import annotations

from dataclasses import replace
from ipaddress import ip_interface
from typing import Literal

from agent.bringup import vlan_devices
from agent.bringup.applied import was_applied
from agent.bringup.comparison import Comparison
from agent.bringup.draft import configured
from agent.bringup.functions import is_new
from agent.bringup.observe import REPRESENTOR, Observed, link_of, needed
from agent.bringup.resolve import resolve
from agent.bringup.settings import current, setting_of
from agent.bringup.settings.endpoint import static_routes
from agent.bringup.steps import ABSENT, Kind, Step
from ovs_flows.changes import PortSpec, is_claimed, is_ours
from ovs_flows.model import DATAPATH, SOURCE_KEY
from store.journal import Key
from switchdev.model import Link
from switchdev.static_ip import StaticRoute
from switchdev.usage import routable_addresses

Restraint = Literal["disruptive", "needs-apply", "not-applied", "no-bridge", "not-ours"]


def claimed_ports(host: Observed, before: frozenset[str]) -> frozenset[str]:
    """The devices that an orchestrator has plugged for a VM or a pod, or had when they were last on a bridge.

    Nova unplugs by deleting the port and then setting the link down. In between, only this tells it from an accident.
    """
    interfaces = needed(host.switch).interface
    return frozenset(
        name
        for name in host.inventory.link
        if (is_claimed(*interfaces[name][1:]) if name in interfaces else name in before)
    )


class Restraints:
    """A repair only puts back what the last `apply` set up, and nobody has put to another use since."""

    def __init__(self, comparison: Comparison, host: Observed, claimed: frozenset[str]) -> None:
        self._host, self._switch, self._claimed = host, needed(host.switch), claimed
        self._steps = comparison.steps
        self._kept = configured(resolve(comparison.config, host))
        self._bridges = {bridge.name for bridge in comparison.config.bridges} & self._switch.bridge.keys()
        self._port_steps = {step.key.name: step for step in self._steps if step.kind == Kind.PORT and step.after}

    def is_drift(self, step: Step) -> bool:
        """A representor that is on no bridge, and that the config puts on none, is for someone else to plug."""
        link = self._representor(step)
        return link is None or link.name in self._switch.interface or link.name in self._port_steps

    def on(self, step: Step) -> Restraint | None:
        if step.kind == Kind.PORT and step.key.name in self._switch.interface and not self._is_marked(step.key.name):
            return "not-ours"
        if step.disruptive:
            return "disruptive"
        if not step.after or not self._host.journal.applied:
            return "needs-apply"
        if step.kind == Kind.BRIDGE:
            # Even inhw's own may have been given a fail mode, a controller or rules that kept its ports apart.
            return "no-bridge"
        if step.kind == Kind.OVS_PURGE:
            options = (other for other in self._steps if other.kind == Kind.OVS_OPTION)
            return None if self._host.journal.purge_owed or None in map(self.on, options) else "needs-apply"
        return self._on_port(step, step.after) if isinstance(step.after, PortSpec) else self._on_setting(step)

    def _on_port(self, step: Step, port: PortSpec) -> Restraint | None:
        if port.bridge not in self._bridges:
            return "no-bridge"
        if not was_applied(step, self._host):
            return "not-applied"
        if port.type:
            return "not-ours" if self._has_moved_from(step.key) else None
        if (link := self._host.inventory.link.get(step.key.name or "")) is None:
            return "needs-apply"
        # A new representor is down too, but the port that had its old name is still there.
        renamed = any(port.source == each.external_ids.get(SOURCE_KEY) for _, each in self._switch.port.values())
        unplugged = link.name in self._claimed or not (link.up or renamed or is_new(port, self._host))
        return "not-ours" if unplugged or self._has_other_use(link) else None

    def _has_other_use(self, link: Link) -> bool:
        """A bridge takes every packet of its port, so whatever else stands on the device would stop working."""
        stacked = any(other.lower == link.name for other in self._host.inventory.links)
        return stacked or link.master not in (None, DATAPATH) or bool(routable_addresses(link))

    def _on_setting(self, step: Step) -> Restraint | None:
        present = current(self._host, step.key) is not ABSENT and step.before is not ABSENT
        if not (present and setting_of(step.kind).repairable and step.key in self._kept):
            return "needs-apply"
        if not was_applied(step, self._host):
            return "not-applied"
        # An option that needs a restart would be set and not yet in force, which hides the drift.
        if step.kind == Kind.OVS_OPTION and any(other.kind == Kind.OVS_RESTART for other in self._steps):
            return "needs-apply"
        if step.kind == Kind.ADDRESS:
            return self._on_address(step)
        if step.kind == Kind.ROUTE:
            return self._on_route(step)
        if step.kind == Kind.VLAN:
            return self._on_vlan(step)
        if step.kind == Kind.VF_RATE:  # Neutron sets a port's QoS this way
            representor = link_of(self._host, replace(step.key, role=REPRESENTOR))
            return "not-ours" if representor and representor.name in self._claimed else None
        if (link := self._representor(step)) and not self._is_ours(link.name):
            return "not-ours"
        return None

    def _on_address(self, step: Step) -> Restraint | None:
        """A second copy of an address, or one on a bridge's port, would draw the subnet's traffic to a dead end."""
        if any(other.kind == Kind.ADDRESS and not other.after for other in self._steps):
            return "needs-apply"  # an address that is moving must leave its old place first
        enslaved = self._is_enslaved(needed(link_of(self._host, step.key)))
        return "not-ours" if enslaved or self._has_moved_from(step.key) else None

    def _on_route(self, step: Step) -> Restraint | None:
        """A route shares the fate of its address. Another route in its place is someone's decision."""
        addresses = (other for other in self._steps if other.kind == Kind.ADDRESS and other.target == step.target)
        if restraint := next(filter(None, map(self.on, addresses)), None):
            return restraint
        wanted, link = StaticRoute.parse(needed(step.key.item)), needed(link_of(self._host, step.key))
        replaced = any((route.to, route.metric) == (wanted.to, wanted.metric) for route in static_routes(self._host))
        return "not-ours" if replaced or link.master else None

    def _on_vlan(self, step: Step) -> Restraint | None:
        """A VLAN device takes its frames before a bridge sees them. And a network manager makes its own again."""
        lower = link_of(self._host, vlan_devices.lower_of(vlan_devices.VlanSpec.parse(str(step.after))))
        if lower is None or step.before is not None:
            return "needs-apply"
        ours = vlan_devices.is_ours(self._host, needed(step.key.name))
        return None if ours and not self._is_enslaved(lower) and not self._has_moved_from(step.key) else "not-ours"

    def _is_enslaved(self, link: Link) -> bool:
        master = self._host.inventory.link.get(link.master or "")
        return link.master is not None and not (master and master.kind == "vrf")

    def _has_moved_from(self, device: Key) -> bool:
        """Whether the address that this device lacks is on the host all the same."""
        lacking = (other.key for other in self._steps if other.kind == Kind.ADDRESS and other.after)
        wanted = {ip_interface(needed(k.item)).ip for k in lacking if (k.pci, k.name) == (device.pci, device.name)}
        return any(ip_interface(each).ip in wanted for link in self._host.inventory.links for each in link.addresses)

    def _representor(self, step: Step) -> Link | None:
        """The representor whose traffic this step decides on. hw-tc-offload only makes it faster, whoever owns it."""
        decides = step.key.role == REPRESENTOR and step.kind not in (Kind.TC_OFFLOAD, Kind.PORT)
        return link_of(self._host, step.key) if decides else None

    def _is_ours(self, name: str) -> bool:
        """Whether the device is a port of inhw's, or is about to be one again."""
        if name in self._switch.interface:
            return self._is_marked(name) and name not in self._claimed
        return name in self._port_steps and self.on(self._port_steps[name]) is None

    def _is_marked(self, name: str | None) -> bool:
        return is_ours(self._switch.interface[name or ""][1])
