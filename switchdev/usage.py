"""Whether a VF is in use, and by whom. Bring-up, the VM pool, selftest and status all ask here."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from ipaddress import ip_interface
from pathlib import Path

from switchdev import sysfs
from switchdev.errors import HostError
from switchdev.iproute import route_socket
from switchdev.model import Inventory, Link, Vf

PROC = Path("/proc")
NAMESPACES = Path("/run/netns")


def users(
    inventory: Inventory, vfs: Collection[Vf], leased: Mapping[str, str], up_is_use: bool = True
) -> dict[str, str]:
    """For each VF that is in use, by PCI address: how, as in "is held by VM web1 (process 4242)".

    `leased` names each leased VF's VM, which may be yet to arrive. DPDK, RDMA and packet sockets use a VF without
    giving it an address, so one that is up is in use unless the operator has said otherwise.
    """
    bound = [vf for vf in vfs if vf.driver not in (None, "pci-stub")]
    passed = [vf for vf in bound if "vfio" in (vf.driver or "")]
    away = [vf for vf in bound if vf not in passed and vf.netdev is None and not vf.stalled]
    found = {vf.pci: f"is leased to VM {leased[vf.pci]}" for vf in vfs if vf.pci in leased}
    found |= _holders(passed) | _elsewhere(away)
    for vf in bound:
        if (link := inventory.link.get(vf.netdev or "")) and (use := _local_use(link, inventory, up_is_use)):
            found[vf.pci] = use
    return found


def is_held(vf: str) -> bool:
    """VFIO enables a device when it is opened, and disables it at the last close, also of a killed process."""
    path = sysfs.pci_device(vf)
    return "vfio" in (sysfs.link_name(path / "driver") or "") and bool(sysfs.read_number(path / "enable"))


def routable_addresses(link: Link) -> list[str]:
    return [address for address in link.addresses if not ip_interface(address).is_link_local]


def _local_use(link: Link, inventory: Inventory, up_is_use: bool) -> str | None:
    if addresses := routable_addresses(link):
        return f"is {link.name}, with address {addresses[0]}"
    if upper := link.master or next((other.name for other in inventory.links if other.lower == link.name), None):
        return f"is {link.name}, which carries {upper}"
    return f"is {link.name}, which is up" if link.up and up_is_use else None


def _holders(vfs: list[Vf]) -> dict[str, str]:
    """A process holds a VF through its IOMMU group's file, or with iommufd through the device's own."""
    files = {}
    for vf in vfs:
        device = sysfs.pci_device(vf.pci)
        files[f"/dev/vfio/{sysfs.link_name(device / 'iommu_group')}"] = vf.pci
        files.update({f"/dev/vfio/devices/{name}": vf.pci for name in sysfs.entries(device / "vfio-dev")})
    found = {}
    for pid in filter(str.isdigit, sysfs.entries(PROC) if files else ()):
        for descriptor in sysfs.entries(PROC / pid / "fd"):
            try:
                target = os.readlink(PROC / pid / "fd" / descriptor)
            except OSError:
                continue
            if target in files:
                found[files[target]] = f"is held by {_process(pid)}"
    # The kernel's own count covers a holder that this process can't see.
    return {vf.pci: "is held through VFIO" for vf in vfs if is_held(vf.pci)} | found


def _process(pid: str) -> str:
    guest = re.search(r"\0-name\0(?:guest=)?([^,\0]+)", sysfs.read(PROC / pid / "cmdline") or "")
    return f"{f'VM {guest[1]}' if guest else sysfs.read(PROC / pid / 'comm')} (process {pid})"


def _elsewhere(vfs: list[Vf]) -> dict[str, str]:
    """A bound VF whose netdev is out of sight: sysfs lists only those of our own namespace."""
    found = {
        vf.pci: "is in another network namespace"
        if (sysfs.pci_device(vf.pci) / "net").is_dir()
        else f"is bound to {vf.driver}"
        for vf in vfs
    }
    for namespace in sysfs.entries(NAMESPACES) if found else ():
        try:
            with route_socket("listing links", namespace) as socket:
                parents = {link.get_attr("IFLA_PARENT_DEV_NAME") for link in socket.link("dump")}
        except HostError:
            continue
        found.update(dict.fromkeys(parents & found.keys(), f"is in network namespace {namespace}"))
    return found
