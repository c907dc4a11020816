"""PCI functions and SR-IOV, through sysfs."""

from __future__ import annotations

from switchdev import sysfs
from switchdev.errors import HostError
from switchdev.model import Nic, Vf

ETHERNET_CLASS = 0x0200


def read_functions() -> list[Nic]:
    """Every Ethernet PF, with what sysfs alone knows of it."""
    devices = sysfs.ROOT / "bus/pci/devices"
    if not devices.parent.parent.is_dir():
        raise HostError(f"{sysfs.ROOT} is not mounted, so the NICs can't be inspected. Run inhw on the host itself.")
    return [
        _read_pf(address)
        for address in sysfs.entries(devices)
        if (sysfs.read_number(devices / address / "class") or 0) >> 8 == ETHERNET_CLASS
        and not sysfs.link_name(devices / address / "physfn")
    ]


def _read_pf(address: str) -> Nic:
    path = sysfs.pci_device(address)
    group = sysfs.link_name(path / "iommu_group")
    vfs = (_read_vf(address, index) for index in range(sysfs.read_number(path / "sriov_numvfs") or 0))
    return Nic(
        pci=address,
        vendor_id=sysfs.read_number(path / "vendor") or 0,
        device_id=sysfs.read_number(path / "device") or 0,
        driver=sysfs.link_name(path / "driver"),
        total_vfs=sysfs.read_number(path / "sriov_totalvfs") or 0,
        vfs=tuple(vf for vf in vfs if vf),
        autoprobe=sysfs.read(path / "sriov_drivers_autoprobe") != "0",
        iommu_group=int(group) if group else None,
    )


def _read_vf(pf: str, index: int) -> Vf | None:
    """None until the VF has appeared: some platforms add VFs after the write to sriov_numvfs has returned."""
    address = sysfs.link_name(sysfs.pci_device(pf) / f"virtfn{index}")
    if address is None or not sysfs.link_name(sysfs.pci_device(address) / "physfn"):
        return None
    path = sysfs.pci_device(address)
    override = sysfs.read(path / "driver_override")
    netdev = next(iter(sysfs.entries(path / "net")), None)
    return Vf(
        index=index,
        pci=address,
        driver=sysfs.link_name(path / "driver"),
        driver_override=None if override in ("(null)", "") else override,
        netdev=netdev,
        stalled=netdev is None and bool(_driverless_ethernet(address)),
    )


def _driverless_ethernet(address: str) -> list[str]:
    """From Linux 5.11, mlx5's netdev comes from an auxiliary device. Killing whoever binds the VF fails that part."""
    devices = sysfs.pci_device(address).glob("*.eth.*")
    return [device.name for device in devices if not sysfs.link_name(device / "driver")]


def set_vf_count(pf: str, count: int) -> None:
    path = sysfs.pci_device(pf) / "sriov_numvfs"
    # The kernel refuses to go from one non-zero count to another.
    if count and sysfs.read_number(path) not in (0, count):
        sysfs.write(path, 0)
    sysfs.write(path, count)


def set_autoprobe(pf: str, enabled: bool) -> None:
    sysfs.write(sysfs.pci_device(pf) / "sriov_drivers_autoprobe", int(enabled))


def unbind(address: str) -> None:
    sysfs.write(sysfs.pci_device(address) / "driver/unbind", address)


def bind(address: str) -> None:
    """Let the kernel choose the driver."""
    sysfs.write(sysfs.ROOT / "bus/pci/drivers_probe", address)


def finish_binding(address: str) -> None:
    for device in _driverless_ethernet(address):
        sysfs.write(sysfs.ROOT / "bus/auxiliary/drivers_probe", device)
