"""Everything that the planner decides on, and the devices in it that a setting's key names."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from offload_checks.collect.sources.kernel import read_kernel
from offload_checks.model.host import with_build_limits
from ovs_flows.model import Switch
from store.journal import Journal, Key, Value
from switchdev import inventory
from switchdev.errors import HostError
from switchdev.model import Inventory, Link, Nic, Vf

T = TypeVar("T")
UPLINK, REPRESENTOR, VF_NETDEV = "uplink", "representor", "vf"


@dataclass(frozen=True)
class Observed:
    inventory: Inventory
    journal: Journal
    switch: Switch | None = None  # None in the early stage, before Open vSwitch runs
    vswitchd_pid: int | None = None
    offloading: bool = False  # what the running ovs-vswitchd does, which may not be what its database says
    readings: Mapping[str, Mapping[str, Value]] = field(default_factory=dict)  # from `Setting.observe`, by kind


def observe_nics() -> Inventory:
    return with_build_limits(inventory.observe(), read_kernel())


def nic_of(host: Observed, key: Key) -> Nic | None:
    return next((nic for nic in host.inventory.nics if nic.pci == key.pci), None)


def vf_of(host: Observed, key: Key) -> Vf | None:
    nic = nic_of(host, key)
    return next((vf for vf in nic.vfs if vf.index == key.vf), None) if nic else None


def link_of(host: Observed, key: Key) -> Link | None:
    name = key.name
    if key.role == UPLINK:
        name = nic.uplink if (nic := nic_of(host, key)) else None
    elif key.function:
        functions = nic.functions if (nic := nic_of(host, key)) else ()
        name = next((each.representor for each in functions if each.name == key.function), None)
    elif key.role:
        if (vf := vf_of(host, key)) is None:
            return None
        name = vf.representor if key.role == REPRESENTOR else vf.netdev
    return host.inventory.link.get(name or "")


def target_of(host: Observed, key: Key) -> str:
    if key.name:
        return key.name
    if key.pci is None:
        return "Open vSwitch"
    if key.role and (link := link_of(host, key)):
        return link.name
    if key.function:
        return f"{key.pci} {key.function} representor"
    if key.vf is None:
        return f"{key.pci} uplink" if key.role == UPLINK else key.pci
    return f"{key.pci} VF {key.vf}" + (" representor" if key.role == REPRESENTOR else "")


def needed(found: T | None) -> T:
    if found is None:
        raise HostError("its device has vanished", errno.ENODEV)
    return found
