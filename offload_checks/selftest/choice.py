"""Picks the two VFs to test with. Nothing here touches the host."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ovs_flows.changes import is_ours
from ovs_flows.model import DATAPATH, Switch
from switchdev.model import Inventory, Nic, Vf
from switchdev.usage import routable_addresses

_MOST_REASONS = 16


class NoVfs(Exception):
    """There are no two VFs to test with. The message is written for the operator."""


class BadChoice(Exception):
    """The operator named a NIC, a VF or a peer that can't be used."""


@dataclass(frozen=True)
class Wish:
    nic: str | None = None
    vfs: tuple[str, ...] = ()  # none, or the sender and the receiver
    peer: str | None = None
    reserved: Mapping[str, str] = field(default_factory=dict)  # by PCI address: why it is not to be taken


def choose(
    inventory: Inventory, switch: Switch, wish: Wish, users: Mapping[str, str], underlay: str | None = None
) -> tuple[Nic, Vf, Vf]:
    """`underlay` is the device that leads to the peer: only VFs of its own PF can have their tunnels offloaded."""
    taken = {**wish.reserved, **users}
    nics = [nic for nic in inventory.nics if nic.switchdev]
    if not nics:
        raise NoVfs("no NIC is in switchdev mode. Write a config with `inhw init`, then run `inhw apply`.")
    if wish.nic:
        known = ", ".join(nic.pci for nic in nics)
        if not (nics := [nic for nic in nics if nic == inventory.find_nic(wish.nic)]):
            raise BadChoice(f"--nic {wish.nic}: not a NIC in switchdev mode. Choose from {known}.")
    if wish.vfs:
        return _named(nics, inventory, switch, wish.vfs, taken)
    nics = [nic for nic in nics if _leads_to(nic, underlay, inventory, switch)] or nics
    reasons = []
    for nic in nics:
        obstacles = {vf: _obstacle(vf, inventory, switch, taken) for vf in nic.vfs}
        free = [vf for vf, obstacle in obstacles.items() if not obstacle]
        free.sort(key=lambda vf: (vf.representor in switch.interface, -vf.index))
        if len(free) >= 2:
            return nic, free[1], free[0]
        reasons.append(f"{nic.pci}: {len(free)} of {len(nic.vfs)} VFs are free.")
        reasons += [f"  VF {vf.index} {obstacle}." for vf, obstacle in obstacles.items() if obstacle][:_MOST_REASONS]
    advice = (
        "A VF that is only up can be named with --vf. Otherwise free two, or raise `vfs` in the config by two and run "
        "`inhw apply`. A new count re-creates all of the port's VFs, so read `inhw plan` first."
    )
    raise NoVfs("\n".join(["the test needs two free VFs of one port.", *reasons, advice]))


def _named(
    nics: list[Nic], inventory: Inventory, switch: Switch, names: tuple[str, ...], taken: Mapping[str, str]
) -> tuple[Nic, Vf, Vf]:
    known = {name: (nic, vf) for nic in nics for vf in nic.vfs for name in (vf.pci, vf.netdev, vf.representor)}
    for name in names:
        if name not in known:
            raise BadChoice(f"--vf {name}: no VF has this PCI address, netdev or representor. See `inhw status`.")
        if obstacle := _obstacle(known[name][1], inventory, switch, taken):
            raise BadChoice(f"--vf {name}: it {obstacle}. Name a free VF.")
    (nic, sender), (other, receiver) = (known[name] for name in names)
    if sender == receiver or nic.pci != other.pci:
        raise BadChoice(f"--vf {names[0]} --vf {names[1]}: name two different VFs of one port.")
    return nic, sender, receiver


def _obstacle(vf: Vf, inventory: Inventory, switch: Switch, taken: Mapping[str, str]) -> str | None:
    if vf.pci in taken:
        return taken[vf.pci]
    if vf.driver_override or "vfio" in (vf.driver or ""):
        return f"is set aside for {vf.driver_override or vf.driver}"
    if vf.netdev not in inventory.link:
        return "has no network driver bound"
    if (representor := inventory.link.get(vf.representor or "")) is None:
        return "has no representor"
    if addresses := routable_addresses(representor):
        return f"has address {addresses[0]} on its representor"
    if representor.name in switch.interface:
        bridge, port, _ = switch.interface[representor.name]
        if not (is_ours(bridge) and is_ours(port)):
            return f"is on bridge {bridge.name}, " + ("by someone else" if is_ours(bridge) else "which is not inhw's")
    elif representor.master not in (None, DATAPATH):
        return f"has its representor in {representor.master}"
    return None


def _leads_to(nic: Nic, underlay: str | None, inventory: Inventory, switch: Switch) -> bool:
    uplink, device = inventory.link.get(nic.uplink or ""), inventory.link.get(underlay or "")
    if uplink is None or device is None:
        return False
    names = {device.name, device.lower or device.name}
    for name in names & switch.interface.keys():
        names |= {port.name for port in switch.interface[name][0].ports}
    return uplink.name in names or uplink.master in names
