"""The reasons not to take a plan's steps: VFs that someone uses, and what stands on the devices that they cut."""

from collections.abc import Iterator, Sequence

from agent.bringup.functions import functions_in_use
from agent.bringup.losses import Loss, losses
from agent.bringup.observe import Observed
from agent.bringup.steps import Kind, Step
from store import leases
from switchdev import usage
from switchdev.network import DeviceId, Network, Route

ROUTES_NAMED = 10  # for each device; a router can have a million


def objections(steps: Sequence[Step], host: Observed, network: Network) -> list[str]:
    """One line for each thing that would be harmed, with the first step that harms it."""
    in_use = dict(_vfs_in_use(steps, host))
    named = {DeviceId(vf.netdev or "") for nic in host.inventory.nics for vf in nic.vfs if vf.pci in in_use}
    lost = [loss for loss in losses(steps, host, network) if loss.device not in named]
    return [*in_use.values(), *functions_in_use(steps, host), *_lines(lost, network)]


def _vfs_in_use(steps: Sequence[Step], host: Observed) -> Iterator[tuple[str, str]]:
    # Unbinding only makes way for another step, which is the better one to name.
    ordered = sorted(steps, key=lambda step: step.kind == Kind.VF_DRIVER)
    threats = {address: step for step in reversed(ordered) for address in step.endangers}
    vfs = [(nic, vf) for nic in host.inventory.nics for vf in nic.vfs if vf.pci in threats]
    users = usage.users(host.inventory, [vf for _, vf in vfs], leases.vm_by_vf()) if vfs else {}
    for nic, vf in vfs:
        if vf.pci in users:
            step = threats[vf.pci]
            yield vf.pci, f"VF {vf.index} of {nic.pci} ({vf.pci}) {users[vf.pci]}. Step: {step.description}"


def _lines(lost: Sequence[Loss], network: Network) -> Iterator[str]:
    def line(loss: Loss, what: str) -> str:
        return f"{network.title(loss.device)} has {what}, which would stop working. Step: {loss.step.description}"

    routes: dict[DeviceId, list[Loss]] = {}
    for loss in lost:
        if isinstance(loss.thing, Route):
            routes.setdefault(loss.device, []).append(loss)
            if len(routes[loss.device]) > ROUTES_NAMED:
                continue
        yield line(loss, loss.what)
    for found in routes.values():
        if rest := found[ROUTES_NAMED:]:
            yield line(rest[0], f"{len(rest):,} more routes" if rest[1:] else rest[0].what)
