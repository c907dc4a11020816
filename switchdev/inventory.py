"""Observing the host's NICs: sysfs, rtnetlink, devlink and ethtool, joined."""

from __future__ import annotations

import errno
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from switchdev import devlink, ethtool, links, pci, representors
from switchdev.devlink import Ports
from switchdev.drivers import driver_of
from switchdev.errors import HostError
from switchdev.eswitch import with_compat
from switchdev.model import Inventory, Link, Nic, Queues

T = TypeVar("T")


def observe() -> Inventory:
    functions = [driver_of(nic).inspect(nic) for nic in pci.read_functions()]
    all_links, ports = links.read_links(), devlink.read_ports()
    nics = _with_params([_complete(nic, all_links, ports.get(nic.pci, Ports(None, {}))) for nic in functions])
    features = {
        name: state for nic in nics for name in nic.ports if (state := _ask(nic, partial(ethtool.tc_offload, name)))
    }
    return Inventory(
        tuple(replace(nic, tc_offload=features.get(nic.uplink or "")) for nic in nics), all_links, features
    )


def _complete(nic: Nic, all_links: Sequence[Link], ports: Ports) -> Nic:
    by_index = {link.index: link for link in all_links}
    uplink = by_index.get(ports.uplink or 0) or representors.find_uplink(nic.pci, all_links)
    found = {vf: by_index[index] for vf, index in ports.representors.items() if index in by_index}
    try:
        nic = replace(nic, eswitch=devlink.read_eswitch(nic.pci))
    except HostError as error:  # a failed read is never taken for "no eswitch", nor for legacy mode
        nic = replace(nic, eswitch_error=str(error))
    macs: dict[int, str] = {}
    if uplink:
        found = found or representors.find_representors(uplink, all_links)
        nic = with_compat(replace(nic, uplink=uplink.name, switch_id=uplink.switch_id), uplink.name)
        macs = (_ask(nic, partial(links.read_vf_macs, uplink)) if nic.vfs else None) or {}
        queues = _ask(nic, partial(ethtool.queues, uplink.name)) if nic.may_have_eswitch else None
        nic = replace(nic, ipv6=links.ipv6_enabled(uplink.name), queues=queues or Queues())
        if nic.may_have_eswitch and (info := _ask(nic, partial(ethtool.driver_info, uplink.name))):
            nic = replace(nic, driver_version=info[1], firmware_version=info[2])
    names = {index: link.name for index, link in found.items()}
    vfs = tuple(replace(vf, mac=macs.get(vf.index), representor=names.get(vf.index)) for vf in nic.vfs)
    nic = replace(nic, vfs=vfs)
    return replace(nic, functions=representors.find_functions(nic, all_links))


def _with_params(nics: list[Nic]) -> list[Nic]:
    """The kernel lists the parameters of all devices or of none, so after a failure ours are asked for by name."""
    try:
        params, error = devlink.read_params(), None
    except HostError as failure:
        ours = (nic for nic in nics if nic.may_have_eswitch)
        params = {nic.pci: devlink.read_named_params(nic.pci, driver_of(nic).runtime_params) for nic in ours}
        error = str(failure)
    return [replace(nic, params=nic.params | params.get(nic.pci, {}), params_error=error) for nic in nics]


def _ask(nic: Nic, read: Callable[[], T]) -> T | None:
    """None for a device that was renamed or removed since it was listed, and for a NIC that offload can't use."""
    try:
        return read()
    except HostError as error:
        if error.errno == errno.ENODEV or not nic.may_have_eswitch:
            return None
        raise
