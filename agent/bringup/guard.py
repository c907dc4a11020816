"""The reasons not to take a plan's steps: VFs that someone uses, and addresses and routes that would be cut off."""

from collections.abc import Iterator, Sequence

from agent.bringup.observe import Observed, link_of
from agent.bringup.steps import Kind, Step
from ovs_flows.model import DATAPATH
from store import leases
from switchdev import routes, usage
from switchdev.model import Link


def objections(steps: Sequence[Step], host: Observed) -> list[str]:
    """One line for each thing that would be harmed, with the first step that harms it."""
    return [*_vfs_in_use(steps, host), *_stranded(steps, host)]


def _vfs_in_use(steps: Sequence[Step], host: Observed) -> Iterator[str]:
    # Unbinding only makes way for another step, which is the better one to name.
    ordered = sorted(steps, key=lambda step: step.kind == Kind.VF_DRIVER)
    threats = {address: step for step in reversed(ordered) for address in step.endangers}
    vfs = [(nic, vf) for nic in host.inventory.nics for vf in nic.vfs if vf.pci in threats]
    users = usage.users(host.inventory, [vf for _, vf in vfs], leases.vm_by_vf()) if vfs else {}
    for nic, vf in vfs:
        if vf.pci in users:
            yield f"VF {vf.index} of {nic.pci} ({vf.pci}) {users[vf.pci]}. Step: {threats[vf.pci].description}"


def _stranded(steps: Sequence[Step], host: Observed) -> Iterator[str]:
    moved = {
        (link.name, step.key.item) for step in steps if step.kind == Kind.ADDRESS and (link := link_of(host, step.key))
    }
    found: dict[str, Step] = {}
    for step in steps:
        if (link := host.inventory.link.get(step.strands or "")) is None:
            continue
        addresses = [] if step.kind == Kind.ADDRESS else usage.routable_addresses(link)
        losses = [f"address {address}" for address in addresses if (link.name, address) not in moved]
        if step.kind == Kind.ESWITCH_MODE:
            losses += _lost_with_device(link, steps, host)
        for loss in (*losses, *(f"route {route}" for route in routes.gateway_routes(link))):
            found.setdefault(f"{link.name} has {loss}, which would stop working", step)
    return (f"{loss}. Step: {step.description}" for loss, step in found.items())


def _lost_with_device(link: Link, steps: Sequence[Step], host: Observed) -> Iterator[str]:
    """What an uplink that is replaced takes along. Open vSwitch finds a port again by its name."""
    yield from (f"{upper.name} on top of it" for upper in host.inventory.links if upper.lower == link.name)
    planned = any(step.kind in (Kind.BOND_MEMBER, Kind.BOND_WAIT) and step.key.pci == link.pci for step in steps)
    if link.master not in (None, DATAPATH) and not planned:
        yield f"a place in {link.master}"
