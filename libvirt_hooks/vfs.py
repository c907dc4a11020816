"""A pool VF, as sysfs and its PF show it."""

from __future__ import annotations

from collections.abc import Iterator

from store import journal
from store.config import Config, NicConfig
from switchdev import links, pci, sysfs, vf_rates
from switchdev.errors import HostError
from switchdev.model import Inventory, Link, Nic, Vf
from switchdev.usage import is_held
from switchdev.vf_rates import Rates

VFIO = "vfio-pci"
NO_MAC = "00:00:00:00:00:00"
COMMAND_REGISTER, BUS_MASTER = 4, 0x4


def is_driven(vf: str) -> bool:
    """A driver turns bus mastering off as it unloads, and so does a reset. libvirt has no event for either."""
    if not is_held(vf):
        return False
    try:
        with (sysfs.pci_device(vf) / "config").open("rb", buffering=0) as config:
            config.seek(COMMAND_REGISTER)
            command = int.from_bytes(config.read(2), "little")
    except OSError:
        return False
    return command != 0xFFFF and bool(command & BUS_MASTER)


def pool(config: Config, inventory: Inventory) -> Iterator[tuple[NicConfig, Nic, Vf]]:
    former_names = journal.former_names()
    for wanted in config.nics:
        if (nic := inventory.find_nic(wanted.device, former_names)) and nic.switchdev:
            yield from ((wanted, nic, vf) for vf in nic.vfs if vf.index in wanted.vm_pool and vf.representor)


def bind(address: str) -> None:
    """Give the VF to vfio-pci, where it stays until `clear`."""
    driver = sysfs.link_name(sysfs.pci_device(address) / "driver")
    if "vfio" in (driver or ""):
        return
    if not (sysfs.ROOT / "bus/pci/drivers" / VFIO).is_dir():
        raise HostError(f"the {VFIO} driver is not loaded, though inhw.service asks for it. Run: modprobe {VFIO}")
    sysfs.write(sysfs.pci_device(address) / "driver_override", VFIO)
    if driver:
        pci.unbind(address)
    pci.bind(address)
    if sysfs.link_name(sysfs.pci_device(address) / "driver") != VFIO:
        raise HostError(f"{VFIO} did not take VF {address}. See that the IOMMU is on, and read the kernel's log.")


def limit(inventory: Inventory, address: str, max_rate: int) -> None:
    uplink, vf, _ = _represented(inventory, address)
    _set_rate(uplink, vf, max_rate)


def prepare(inventory: Inventory, address: str, mac: str, mtu: int | None, max_rate: int) -> str:
    """Ready a VF for a guest, and return its representor's name."""
    uplink, vf, representor = _represented(inventory, address)
    bind(address)
    _set_rate(uplink, vf, max_rate)
    if vf.mac != mac:
        links.set_vf_mac(uplink, vf.index, mac)
    if mtu and representor.mtu != mtu:
        links.set_mtu(representor, mtu)
    if not representor.up:
        links.set_up(representor, True)
    return representor.name


def clear(inventory: Inventory, address: str) -> None:
    """It is left without a driver: the host has no use for a pool VF, and binding one takes seconds."""
    if (found := _find(inventory, address)) is None:
        return
    uplink, vf, representor = found
    if representor and representor.up:
        links.set_up(representor, False)
    if vf.mac != NO_MAC:
        links.set_vf_mac(uplink, vf.index, NO_MAC)
    _set_rate(uplink, vf, 0)
    if vf.driver:
        pci.unbind(address)
    if vf.driver_override:
        sysfs.write(sysfs.pci_device(address) / "driver_override", "")


def _set_rate(uplink: Link, vf: Vf, max_rate: int) -> None:
    if vf_rates.read(uplink).get(vf.index, Rates()).maximum != max_rate:
        vf_rates.write(uplink, vf.index, Rates(maximum=max_rate))


def _represented(inventory: Inventory, address: str) -> tuple[Link, Vf, Link]:
    uplink, vf, representor = _find(inventory, address) or (None, None, None)
    if uplink is None or vf is None or representor is None:
        raise HostError(f"VF {address} has no representor. Bring its NIC to switchdev mode: inhw apply")
    return uplink, vf, representor


def _find(inventory: Inventory, address: str) -> tuple[Link, Vf, Link | None] | None:
    for nic in inventory.nics:
        for vf in nic.vfs:
            if vf.pci == address and nic.uplink:
                return inventory.link[nic.uplink], vf, inventory.link.get(vf.representor or "")
    return None
