"""Observing the host's NICs: sysfs, rtnetlink, devlink and ethtool, joined."""

import errno
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from switchdev import devlink, ethtool, links, pci, representors
from switchdev.devlink import Ports
from switchdev.drivers import driver_of
from switchdev.errors import HostError
from switchdev.eswitch import read_compat
from switchdev.model import Eswitch, Inventory, Link, Nic, Queues

T = TypeVar("T")


def observe() -> Inventory:
    functions = [driver_of(nic).inspect(nic) for nic in pci.read_functions()]
    all_links, ports = links.read_links(), devlink.read_ports()
    nics = _with_params([_complete(nic, all_links, ports.get(nic.pci, Ports(None, {}))) for nic in functions])
    features = {
        name: state
        for nic in nics
        for name in (nic.uplink, *(vf.representor for vf in nic.vfs))
        if name and (state := _ask(nic, partial(ethtool.tc_offload, name)))
    }
    return Inventory(
        tuple(replace(nic, tc_offload=features.get(nic.uplink or "")) for nic in nics), all_links, features
    )


def _complete(nic: Nic, all_links: Sequence[Link], ports: Ports) -> Nic:
    by_index = {link.index: link for link in all_links}
    uplink = by_index.get(ports.uplink or 0) or representors.find_uplink(nic.pci, all_links)
    found = {vf: by_index[index] for vf, index in ports.representors.items() if index in by_index}
    eswitch, error = _eswitch(nic)
    if uplink:
        found = found or representors.find_representors(uplink, all_links)
    eswitch, params = read_compat(uplink.name, eswitch) if uplink else (eswitch, {})
    nic = replace(nic, eswitch=eswitch, eswitch_error=None if eswitch else error)
    macs = (_ask(nic, partial(links.read_vf_macs, uplink)) if uplink and nic.vfs else None) or {}
    queues = _ask(nic, partial(ethtool.queues, uplink.name)) if uplink and nic.may_have_eswitch else None
    return replace(
        nic,
        uplink=uplink.name if uplink else None,
        switch_id=uplink.switch_id if uplink else None,
        ipv6=uplink is not None and links.ipv6_enabled(uplink.name),
        queues=queues or Queues(),
        params=params,
        vfs=tuple(
            replace(vf, mac=macs.get(vf.index), representor=found[vf.index].name if vf.index in found else None)
            for vf in nic.vfs
        ),
    )


def _with_params(nics: list[Nic]) -> list[Nic]:
    """The kernel lists the parameters of all devices or of none, so after a failure ours are asked for by name."""
    try:
        params, error = devlink.read_params(), None
    except HostError as failure:
        ours = (nic for nic in nics if nic.may_have_eswitch)
        params = {nic.pci: devlink.read_named_params(nic.pci, driver_of(nic).runtime_params) for nic in ours}
        error = str(failure)
    return [replace(nic, params=nic.params | params.get(nic.pci, {}), params_error=error) for nic in nics]


def _eswitch(nic: Nic) -> tuple[Eswitch | None, str | None]:
    """A failed read is kept apart from "no eswitch", and is never taken for legacy mode."""
    try:
        return devlink.read_eswitch(nic.pci), None
    except HostError as error:
        return None, str(error)


def _ask(nic: Nic, read: Callable[[], T]) -> T | None:
    """None for a device that was renamed or removed since it was listed, and for a NIC that offload can't use."""
    try:
        return read()
    except HostError as error:
        if error.errno == errno.ENODEV or not nic.may_have_eswitch:
            return None
        raise
