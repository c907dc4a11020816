"""What each step of a plan does to the network devices that exist now."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from typing import Optional

from agent.bringup.datapath import abandoned
from agent.bringup.observe import Observed, link_of, nic_of, vf_of
from agent.bringup.steps import Kind, Step
from ovs_flows.changes import PortSpec, is_ours
from ovs_flows.model import DATAPATH
from switchdev.model import Link

IPV6_LEAST_MTU, NEW_DEVICE_MTU = 1280, 1500


class Harm(Enum):
    ALL = auto()  # it is deleted or set down, or its packets go elsewhere
    CARRIER = auto()  # it loses its carrier for a while, and the kernel deletes nexthop objects at that
    IPV6 = auto()  # IPv6 is turned off on it
    ADDRESS = auto()  # it loses the step's address
    MTU = auto()  # its MTU is lowered, and with it that of the devices on top
    PLACE = auto()  # it loses its place in a bond or on a bridge
    UNSEEN = auto()  # as ALL, for an internal port that someone has moved to another namespace


@dataclass(frozen=True)
class Cut:
    device: str
    harm: Harm
    step: Step
    mtu: int = 0  # what it is lowered to


def cuts(steps: Sequence[Step], host: Observed) -> list[Cut]:
    found = []
    for step in steps:
        direct = []
        for name, harm in (*_of_nic(step, host), *_of_link(step, steps, host), *_of_switch(step, steps, host)):
            if name and name in host.inventory.link:
                direct.append(Cut(name, harm, step, int(str(step.after)) if harm is Harm.MTU else 0))
            elif name and host.switch and name in host.switch.interface and not host.switch.interface[name][2].error:
                direct.append(Cut(name, Harm.UNSEEN, step))
        found += direct
        for bridge, mtu in dict.fromkeys(_port_mtus(step, direct, steps, host)):
            found += (Cut(name, Harm.MTU, step, mtu) for name in _following(bridge, mtu, host))
    return found


Harms = Iterator[tuple[Optional[str], Harm]]


def _of_nic(step: Step, host: Observed) -> Harms:
    if step.kind == Kind.VF_DRIVER and not step.after and (vf := vf_of(host, step.key)):
        yield vf.netdev, Harm.ALL
    if step.kind in (Kind.VF_COUNT, Kind.ESWITCH_MODE) and (nic := nic_of(host, step.key)):
        yield from ((vf.representor, Harm.ALL) for vf in nic.vfs)
        if step.kind == Kind.ESWITCH_MODE:
            yield from [(nic.uplink, Harm.ALL)] if nic.mode_recreates_uplink else ()
            yield nic.uplink, Harm.CARRIER


def _of_link(step: Step, steps: Sequence[Step], host: Observed) -> Harms:
    if (link := link_of(host, step.key)) is None:
        return
    if step.kind == Kind.BOND and not step.after:
        yield link.name, Harm.ALL
        uplinks = [nic.uplink for nic in host.inventory.nics]
        members = (other.name for other in host.inventory.links if other.master == link.name)
        yield from ((name, Harm.PLACE) for name in members if name not in uplinks)
        # Open vSwitch finds a bond that is made anew by its name.
        if not any(other.key == step.key and other.after for other in steps):
            yield from _someones_port(link, host)
    elif step.kind == Kind.BOND_MEMBER:
        yield from ((link.name, Harm.ALL), (link.name, Harm.CARRIER), *_someones_port(link, host))
    elif step.kind in (Kind.LINK_UP, Kind.VLAN) and not step.after:
        yield link.name, Harm.ALL
    elif step.kind == Kind.IPV6 and not step.after:
        yield link.name, Harm.IPV6
    elif step.kind == Kind.ADDRESS and not step.after:
        yield link.name, Harm.ADDRESS
    elif step.kind == "mtu" and isinstance(step.after, int) and step.after < link.mtu:
        yield link.name, Harm.MTU
        yield from [(link.name, Harm.IPV6)] if step.after < IPV6_LEAST_MTU else ()


def _of_switch(step: Step, steps: Sequence[Step], host: Observed) -> Harms:
    if step.kind == Kind.BRIDGE and step.after:
        yield from ((link.name, Harm.ALL) for link in abandoned(host) if link.kind == "openvswitch")
    elif step.kind == Kind.BRIDGE:
        yield step.key.name, Harm.ALL
    elif step.kind == Kind.PORT and (link := link_of(host, step.key)):
        if not isinstance(step.before, PortSpec):
            yield from [(link.name, Harm.ALL)] if link.master != DATAPATH else ()
        elif step.before.type == "internal":
            stays = isinstance(step.after, PortSpec) and step.after.bridge == step.before.bridge
            yield from () if stays else [(link.name, Harm.ALL)]
        elif _is_uplink(link.name, host):
            bridge = step.before.bridge
            ports = (each for each in steps if isinstance(each.after, PortSpec) and each.after.bridge == bridge)
            if not any(_is_uplink(each.key.name, host, steps) for each in ports):
                yield from _internal_ports(bridge, host)


def _is_uplink(name: str | None, host: Observed, steps: Sequence[Step] = ()) -> bool:
    link = host.inventory.link.get(name or "")
    is_bond = (link and link.kind == "bond") or any(step.kind == Kind.BOND and step.key.name == name for step in steps)
    return is_bond or any(nic.uplink == name for nic in host.inventory.nics)


def _someones_port(link: Link, host: Observed) -> Harms:
    if host.switch and (found := host.switch.interface.get(link.name)) and not is_ours(found[1]):
        yield link.name, Harm.PLACE
        yield from _internal_ports(found[0].name, host)


def _internal_ports(bridge: str, host: Observed) -> Harms:
    """The host's own devices on a bridge that loses its way to the wire."""
    for name, (owner, _, interface) in host.switch.interface.items() if host.switch else ():
        if owner.name == bridge and interface.type == "internal":
            yield name, Harm.ALL


def _port_mtus(step: Step, direct: Sequence[Cut], steps: Sequence[Step], host: Observed) -> Iterator[tuple[str, int]]:
    """Each bridge on which the step leaves a port with this MTU, if only until a later step raises it."""
    interfaces = host.switch.interface if host.switch else {}
    for cut in (cut for cut in direct if cut.device in interfaces):
        if cut.harm is Harm.MTU:
            yield interfaces[cut.device][0].name, cut.mtu
        elif cut.harm is Harm.ALL and step.kind in (Kind.VF_COUNT, Kind.ESWITCH_MODE, Kind.BOND):
            yield interfaces[cut.device][0].name, NEW_DEVICE_MTU
    if isinstance(step.after, PortSpec) and not step.after.type:
        earlier = takewhile(lambda each: each is not step, steps)
        given = [each.after for each in earlier if each.target == step.target and each.kind == "mtu"]
        link = link_of(host, step.key)
        yield step.after.bridge, int(str(given[-1])) if given else link.mtu if link else NEW_DEVICE_MTU
    if isinstance(step.before, PortSpec) and not step.before.type:
        bridge = step.before.bridge
        ports = {name: owner.name for name, (owner, _, interface) in interfaces.items() if not interface.type}
        planned = (each for each in steps if each.kind == Kind.PORT and not getattr(each.after, "type", ""))
        ports |= {each.target: getattr(each.after, "bridge", "") for each in planned}
        # That of a bridge that has no device left.
        yield from () if bridge in ports.values() else [(bridge, NEW_DEVICE_MTU)]


def _following(bridge: str, mtu: int, host: Observed) -> Iterator[str]:
    """Open vSwitch keeps a bridge's internal ports at the least MTU of its devices, unless they have `mtu_request`."""
    for name, (owner, _, interface) in host.switch.interface.items() if host.switch else ():
        follows = owner.name == bridge and interface.follows_bridge_mtu
        if follows and (link := host.inventory.link.get(name)) and link.mtu > mtu:
            yield name
