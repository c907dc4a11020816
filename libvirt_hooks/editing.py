"""Changing a domain's XML. minidom keeps other people's namespace prefixes and comments, which ElementTree loses."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from xml.dom import minidom
from xml.dom.minidom import Element

from libvirt_hooks.domain import ADDRESS_PARTS, NAMESPACE, VERSION, Teaming, mac_of_alias, parse, vf_alias

PREFIX = "inhw"
STANDBY_ALIAS = "ua-inhw-standby-"


def enable(xml: str, macs: Sequence[str], teaming: Teaming) -> str:
    """Make exactly these NICs standbys, each with a spare root port. The VFs never enter the stored definition."""
    root = _root(disable(xml))
    (devices,) = _children(root, "devices")
    made = []
    for mac, interface in _interfaces(root).items():
        if mac in macs and not _children(interface, "teaming"):
            made.append(mac)
            _append(interface, "teaming", type="persistent")
        if mac in macs and not _alias(interface).startswith("ua-"):
            _remove(interface, "alias")
            _append(interface, "alias", name=STANDBY_ALIAS + mac.replace(":", ""))
    for _ in range(len(macs) - parse(xml).spare_ports):
        _append(devices, "controller", type="pci", model="pcie-root-port")
    metadata = next(iter(_children(root, "metadata")), None) or _append(root, "metadata")
    pairs = _append(metadata, f"{PREFIX}:pairs", **{f"xmlns:{PREFIX}": NAMESPACE}, version=VERSION, teaming=teaming)
    for mac in macs:
        _append(pairs, f"{PREFIX}:nic", mac=mac, standby="added" if mac in made else "found")
    return root.toxml()


def without_own_primaries(xml: str, macs: Collection[str]) -> str:
    """Take the VFs out of these hand-teamed NICs, so that the pool's can take their place.

    The kernel's manual keeps the standby's link down until a migration. A pair needs it up at all times.
    """
    root = _root(xml)
    (devices,) = _children(root, "devices")
    standbys = {_alias(interface): interface for mac, interface in _interfaces(root).items() if mac in macs}
    for device in (*_children(devices, "interface"), *_children(devices, "hostdev")):
        if standby := _standby_of(device) and standbys.get(_standby_of(device)):
            devices.removeChild(device)
            _remove(standby, "link")
    return root.toxml()


def disable(xml: str) -> str:
    """Undo `enable`, but for the root ports: another device may have moved in."""
    root = _root(xml)
    interfaces = _interfaces(root)
    for nic in root.getElementsByTagNameNS(NAMESPACE, "nic"):
        if interface := interfaces.get(nic.getAttribute("mac")):
            if nic.getAttribute("standby") == "added":
                _remove(interface, "teaming")
            if _alias(interface).startswith(STANDBY_ALIAS) and not _children(interface, "teaming"):
                _remove(interface, "alias")
    for metadata in _children(root, "metadata"):
        for pairs in metadata.getElementsByTagNameNS(NAMESPACE, "pairs"):
            metadata.removeChild(pairs)
    # A definition made from a running domain's XML names a VF that it had only leased.
    for devices in _children(root, "devices"):
        for device in _children(devices, "hostdev"):
            if mac_of_alias(_alias(device)):
                devices.removeChild(device)
    return root.toxml()


def metadata(macs: Sequence[str], teaming: Teaming) -> str:
    """For libvirt's metadata call, which adds the namespace."""
    pairs = _root("<pairs/>")
    pairs.setAttribute("version", VERSION)
    pairs.setAttribute("teaming", teaming)
    for mac in macs:
        _append(pairs, "nic", mac=mac)
    return pairs.toxml()


def hostdev(vf: str, mac: str, standby: str | None) -> str:
    """With a standby's alias, QEMU unplugs the VF by itself when a migration starts."""
    # libvirt would bind a managed VF to a driver of its own choice, and give it to the host's driver at the unplug.
    device = _root("<hostdev mode='subsystem' type='pci' managed='no'/>")
    _append(_append(device, "source"), "address", **_address(vf))
    _append(device, "alias", name=vf_alias(mac))
    if standby:
        _append(device, "teaming", type="transient", persistent=standby)
    return device.toxml()


def with_vfs(xml: str | bytes, vfs: Mapping[str, str]) -> str:
    """Point each pair's hostdev at the VF given for its MAC."""
    root = _root(xml)
    for devices in _children(root, "devices"):
        for device in _children(devices, "hostdev"):
            if mac := mac_of_alias(_alias(device)):
                device.setAttribute("managed", "no")
                (source,) = _children(device, "source")
                _remove(source, "address")
                _append(source, "address", **_address(vfs[mac]))
    return root.toxml()


def _address(vf: str) -> dict[str, str]:
    return {part: f"0x{value}" for part, value in zip(ADDRESS_PARTS, re.split(r"[:.]", vf))}


def _root(xml: str | bytes) -> Element:
    root = minidom.parseString(xml).documentElement
    assert root is not None
    return root


def _interfaces(root: Element) -> dict[str, Element]:
    return {
        mac.getAttribute("address").lower(): interface
        for devices in _children(root, "devices")
        for interface in _children(devices, "interface")
        for mac in _children(interface, "mac")
        if not _standby_of(interface)
    }


def _standby_of(device: Element) -> str:
    return next((teaming.getAttribute("persistent") for teaming in _children(device, "teaming")), "")


def _alias(device: Element) -> str:
    return next((alias.getAttribute("name") for alias in _children(device, "alias")), "")


def _children(parent: Element, tag: str) -> list[Element]:
    return [child for child in parent.childNodes if isinstance(child, Element) and child.tagName == tag]


def _append(parent: Element, tag: str, /, **attributes: str) -> Element:
    assert parent.ownerDocument is not None
    child = parent.ownerDocument.createElement(tag)
    for name, value in attributes.items():
        child.setAttribute(name, value)
    parent.appendChild(child)
    return child


def _remove(parent: Element, tag: str) -> None:
    for child in _children(parent, tag):
        parent.removeChild(child)
