"""The settings of a host that bear on offload, and how those of two hosts differ.

What always differs between two hosts or two boots is left out: addresses, ids and OpenFlow port numbers.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from offload_checks.model.host import HostState
from ovs_flows.model import Bridge, Port
from switchdev.model import Inventory, Nic

_OWN_ARGUMENT = re.compile(r"BOOT_IMAGE|initrd|ostree|root|resume\w*|ip|boot|rd\..*|systemd\.machine_id")
_OVN_SETTING = re.compile(r"ovn-(?!encap-ip|chassis-mac-mappings|nb-cfg|installed|startup-ts)")
_BOOKKEEPING = re.compile(r"ovn-chassis-idx-|flow-restore-wait")
_ADDRESSES = ("local_ip", "remote_ip")
_KERNEL_BUILD = "kernel build"

Settings = dict[str, dict[str, str]]  # by subject, such as "bridge br0", and then by name


class Change(NamedTuple):
    """None is a value that is not set. Without a name, the subject as a whole came or went."""

    subject: str
    name: str | None
    before: str | None
    after: str | None


def setting_changes(before: HostState, after: HostState) -> list[Change]:
    # Two hosts may have their cards in different slots, and are then compared card by card.
    ours, theirs = ([nic.pci for nic in (host.inventory or Inventory()).eswitch_nics] for host in (before, after))
    if len(ours) == len(theirs):
        labels = ["/".join(dict.fromkeys(pair)) for pair in zip(ours, theirs)]
        old, new = _settings(before, after, labels), _settings(after, before, labels)
    else:
        old, new = _settings(before, after, ours), _settings(after, before, theirs)
    changes = []
    for subject in old | new:
        if subject in old and subject in new:
            names = sorted(old[subject].keys() | new[subject].keys())
            changes += [Change(subject, name, old[subject].get(name), new[subject].get(name)) for name in names]
        else:
            changes.append(Change(subject, None, *("present" if subject in side else None for side in (old, new))))
    changes = [change for change in changes if change.before != change.after]
    return sorted(changes, key=lambda change: change.name is None or change.subject == _KERNEL_BUILD)


def _settings(host: HostState, other: HostState, labels: Sequence[str]) -> Settings:
    """Only what both hosts could tell. `labels` name the NICs."""
    found: dict[str, Mapping[str, object]] = {}
    if host.switch and other.switch:
        found["ovs"] = {
            **{f"other_config:{k}": v for k, v in host.switch.other_config.items() if not _BOOKKEEPING.match(k)},
            **{f"external_ids:{k}": v for k, v in host.switch.external_ids.items() if _OVN_SETTING.match(k)},
        }
    if host.inventory and other.inventory:
        with_firmware = all(any(card.firmware for card in each.cards.values()) for each in (host, other))
        for nic, label in zip(host.inventory.eswitch_nics, labels):
            card = host.cards.get(nic.pci) if with_firmware else None
            firmware = {f"firmware {name}": each.current for name, each in card.firmware.items()} if card else {}
            found[f"NIC {label}"] = dict(_of_nic(nic, host)) | firmware
    if host.kernel.release and other.kernel.release:
        arguments = (each.partition("=") for each in host.kernel.command_line.split())
        found["kernel"] = {
            "out-of-tree modules": ",".join(host.kernel.out_of_tree),
            **{f"argument {name}": value or "set" for name, _, value in arguments if not _OWN_ARGUMENT.fullmatch(name)},
        }
    if host.kernel.options is not None and other.kernel.options is not None:
        found[_KERNEL_BUILD] = {f"CONFIG_{name}": value for name, value in host.kernel.options.items()}
    for bridge in host.switch.bridges if host.switch and other.switch else ():
        found[f"bridge {bridge.name}"] = {
            "datapath_type": bridge.datapath_type,
            "fail_mode": bridge.fail_mode,
            "controller": bridge.has_controller or None,
            **dict.fromkeys(bridge.samplers, "on"),
        }
        with_links = bool(host.inventory and other.inventory)
        ports = (port for port in bridge.ports if port.name != bridge.name)
        found |= {f"port {port.name}": dict(_of_port(bridge, port, host, with_links)) for port in ports}
    return {
        subject: {name: _text(value) for name, value in values.items() if value is not None and value != ""}
        for subject, values in found.items()
    }


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _of_nic(nic: Nic, host: HostState) -> Iterator[tuple[str, object]]:
    yield "device", f"{nic.vendor_id:04x}:{nic.device_id:04x}"
    yield from ((f"eswitch {name}", value) for name, value in (vars(nic.eswitch) if nic.eswitch else {}).items())
    yield from {"VFs": len(nic.vfs), "hw-tc-offload": nic.tc_offload, "LAG": nic.lag_state}.items()
    yield from nic.params.items()
    yield from vars(nic.queues).items()
    if host.inventory and (uplink := host.inventory.link.get(nic.uplink or "")):
        bond = host.inventory.link.get(uplink.master or "")
        yield from {"mtu": uplink.mtu, "up": uplink.up, "bond mode": bond and bond.bond_mode}.items()


def _of_port(bridge: Bridge, port: Port, host: HostState, with_links: bool) -> Iterator[tuple[str, object]]:
    yield from {"bridge": bridge.name, "tag": port.tag, "bond_mode": port.bond_mode}.items()
    yield from {"trunks": ",".join(map(str, port.trunks)), "protected": port.protected}.items()
    for interface in port.interfaces:
        prefix = "" if len(port.interfaces) == 1 else f"{interface.name} "
        yield f"{prefix}type", interface.type
        for key, value in interface.options.items():
            yield f"{prefix}options:{key}", "an address" if key in _ADDRESSES and value != "flow" else value
        if with_links and host.inventory and (link := host.inventory.link.get(interface.name)):
            yield f"{prefix}mtu", link.mtu
            yield f"{prefix}hw-tc-offload", host.inventory.tc_offload.get(link.name)
