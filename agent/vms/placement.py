"""Which VM fits which host: its bridges, its free VFs and its memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from agent.vms.pool_offer import PoolOffer
from libvirt_hooks.domain import Definition
from libvirt_hooks.errors import VmError
from libvirt_hooks.interfaces import choose

# Of ordinary memory, for QEMU itself and for the host.
OVERHEAD_KIB = 256 << 10


@dataclass(frozen=True)
class Destination:
    uri: str
    offer: PoolOffer | None = None  # None where inhw is not looking after VMs
    networks: Mapping[str, str | None] = field(default_factory=dict)  # libvirt's, with their bridges
    free_kib: Mapping[int, int] = field(default_factory=dict)  # by the size of huge page, 0 for ordinary memory
    active: frozenset[str] = frozenset()  # its domains


@dataclass(frozen=True)
class Move:
    name: str
    uuid: str
    memory_kib: int
    result: str  # "planned" or "refused", and later that of its migration
    destination: str | None = None
    error: str | None = None
    without_vf: str | None = None  # why it is to lack a VF there
    seconds: float | None = None
    pause_seconds: float | None = None
    vfs: dict[str, str | None] = field(default_factory=dict)  # by MAC, on the host where it now is


def refused(definition: Definition, why: str) -> Move:
    return Move(definition.name, definition.uuid, definition.memory_kib, "refused", error=why)


def take_vfs(definition: Definition, destination: Destination) -> tuple[Destination, str | None]:
    """The destination once the VM is there, and why the VM would lack a VF. Raises if it could not arrive at all."""
    offer, nics = destination.offer, definition.on_host(destination.networks.get).interfaces
    for nic in nics.values():
        if nic.network and nic.network not in destination.networks:
            raise VmError(f"{destination.uri} has no libvirt network {nic.network}. Define and start it there.")
        if offer and nic.on_ovs and not nic.network and nic.bridge not in offer.bridges:
            raise VmError(f"{destination.uri} has no Open vSwitch bridge {nic.bridge}. Add it to its config.")
    paired = [nics[mac] for mac in definition.enabled if mac in nics and not nics[mac].refusal]
    if offer is None:
        return destination, "inhw is not looking after VMs there" if paired else None
    free = list(offer.free)
    for nic in paired:
        if vf := choose(free, nic.bridge):
            free.remove(vf)
    missing = len(paired) - len(offer.free) + len(free)
    lack = "it is drained" if offer.drained else f"it has no free VF for {missing} of {len(paired)} NICs"
    return replace(destination, offer=replace(offer, free=tuple(free))), lack if missing else None


def take_memory(definition: Definition, destination: Destination) -> Destination:
    free, page = dict(destination.free_kib), definition.huge_page_kib
    for size, needed in ((page, definition.memory_kib), (0, OVERHEAD_KIB)):
        if free.get(size, 0) < needed:
            kind = f"huge pages of {size} KiB" if size else "memory"
            raise VmError(f"{destination.uri} lacks {(needed - free.get(size, 0) + 1023) >> 10:,} MiB of free {kind}.")
        free[size] -= needed
    return replace(destination, free_kib=free)


def place(definitions: Sequence[Definition], destinations: Sequence[Destination], require_vf: bool) -> list[Move]:
    """The largest VM chooses first: a host that has its VFs, and of those the one with the most memory left."""
    hosts = {destination.uri: destination for destination in destinations}
    moves = []
    for definition in sorted(definitions, key=lambda each: (-each.memory_kib, each.name)):
        fitting, obstacles = [], []
        for host in hosts.values():
            try:
                after, lack = take_vfs(definition, take_memory(definition, host))
            except VmError as error:
                obstacles.append(str(error))
                continue
            if lack and require_vf:
                obstacles.append(f"it would have no VF at {host.uri}, since {lack}.")
            else:
                fitting.append((after, lack))
        if twin := next((host for host in destinations if definition.uuid in host.active), None):
            moves.append(refused(definition, on_both_hosts(definition.name, twin.uri)))
        elif fitting:
            host, lack = max(fitting, key=lambda fit: (not fit[1], fit[0].free_kib[definition.huge_page_kib]))
            hosts[host.uri] = host
            move = Move(definition.name, definition.uuid, definition.memory_kib, "planned", host.uri, without_vf=lack)
            moves.append(replace(move, vfs=dict.fromkeys(definition.enabled)))
        else:
            moves.append(refused(definition, " ".join(obstacles)))
    # A destination gives its VFs to whichever VMs come first.
    return sorted(moves, key=lambda move: (move.result != "planned", bool(move.without_vf)))


def on_both_hosts(name: str, uri: str) -> str:
    return (
        f"{name} is already active at {uri}. If a migration broke off, compare `virsh domstate --reason` "
        "on the two hosts, and destroy the copy that is paused."
    )
