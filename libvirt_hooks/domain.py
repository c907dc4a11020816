"""Reading a domain's XML."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from libvirt_hooks.errors import VmError

NAMESPACE = "urn:inhw:pairs"
VERSION = "1"
VF_ALIAS = "ua-inhw-vf-"
ADDRESS_PARTS = ("domain", "bus", "slot", "function")


class Teaming(str, Enum):
    """Who unplugs the VF for a migration."""

    AGENT = "agent"
    TRANSIENT = "transient"  # QEMU, through libvirt's transient teaming

    __str__ = str.__str__


@dataclass(frozen=True)
class Interface:
    mac: str
    alias: str | None = None
    bridge: str | None = None
    standby: bool = False
    refusal: str | None = None  # why it can't be half of a pair


@dataclass(frozen=True)
class Definition:
    uuid: str
    name: str
    teaming: Teaming = Teaming.AGENT
    understood: bool = True  # the metadata is in our format
    enabled: tuple[str, ...] = ()  # MACs
    interfaces: dict[str, Interface] = field(default_factory=dict)  # by MAC
    vfs: dict[str, str] = field(default_factory=dict)  # the VFs that inhw plugged, by MAC
    teamed: frozenset[str] = frozenset()  # the MACs among those whose VF has transient teaming
    passed_through: frozenset[str] = frozenset()  # every host PCI device, those VFs included
    pcie: bool = True
    spare_ports: int = 0

    def has_old_teaming(self, mac: str) -> bool:
        return mac in self.vfs and (mac in self.teamed) != (self.teaming is Teaming.TRANSIENT)

    def refusal(self, mac: str) -> str | None:
        """Why an enabled NIC can't be given a VF, as the domain stands."""
        interface = self.interfaces.get(mac)
        if not self.understood:
            return "another version of inhw set this domain up. Upgrade inhw, or run `inhw vm enable` again"
        if interface is None:
            return "the domain has no interface with this MAC. Run `inhw vm enable` again"
        if interface.refusal:
            return interface.refusal
        if not interface.standby:
            return "it is not a standby. Run `inhw vm enable`, then shut the VM down and start it"
        return None


def parse(xml: str | bytes) -> Definition:
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise VmError(f"the domain's XML can't be read: {error}") from None
    name, uuid = root.findtext("name", ""), root.findtext("uuid", "").strip().lower()
    if not re.fullmatch(r"[0-9a-f-]{36}", uuid):
        raise VmError(f"{name}: the domain's XML has no UUID.")
    pairs = root.find(f"metadata/{{{NAMESPACE}}}pairs")
    teaming = _attribute(pairs, ".", "teaming") or Teaming.AGENT
    understood = pairs is None or (pairs.get("version") == VERSION and teaming in tuple(Teaming))
    macs = (nic.get("mac", "").lower() for nic in (() if pairs is None else pairs))
    primaries = {
        standby: mac_of_alias(_attribute(device, "alias", "name"))
        for device in root.iterfind("devices/*")
        if (standby := _attribute(device, "teaming", "persistent"))
    }
    taken = {standby for standby, mac in primaries.items() if mac is None}
    interfaces = (_interface(element, taken) for element in root.iterfind("devices/interface[mac]"))
    hostdevs = {
        pci_address(address): _attribute(device, "alias", "name")
        for device in root.iterfind("devices/*")
        if device.get("type") in ("pci", "hostdev") and (address := device.find("source/address")) is not None
    }
    return Definition(
        uuid=uuid,
        name=name,
        teaming=Teaming(teaming) if understood else Teaming.AGENT,
        understood=understood,
        enabled=tuple(dict.fromkeys(mac for mac in macs if re.fullmatch(r"([0-9a-f]{2}:){5}[0-9a-f]{2}", mac))),
        interfaces={interface.mac: interface for interface in interfaces},
        vfs={mac: address for address, alias in hostdevs.items() if (mac := mac_of_alias(alias))},
        teamed=frozenset(filter(None, primaries.values())),
        passed_through=frozenset(hostdevs),
        pcie=root.find("devices/controller[@model='pcie-root']") is not None,
        spare_ports=_spare_ports(root),
    )


def vf_alias(mac: str) -> str:
    """Fixed for a NIC: QEMU refuses a second primary under another id."""
    return VF_ALIAS + mac.replace(":", "")


def mac_of_alias(alias: str | None) -> str | None:
    found = re.fullmatch(VF_ALIAS + "([0-9a-f]{2})" * 6, alias or "")
    return ":".join(found.groups()) if found else None


def pci_address(element: Element) -> str:
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(element.get(part, "0"), 0) for part in ADDRESS_PARTS))


def _interface(element: Element, taken: set[str]) -> Interface:
    alias = _attribute(element, "alias", "name")
    # The bridge behind a network shows only once the domain runs.
    on_ovs = element.get("type") == "network" or _attribute(element, "virtualport", "type") == "openvswitch"
    refusals = {
        "its model is not virtio": not (_attribute(element, "model", "type") or "").startswith("virtio"),
        "it is not on an Open vSwitch bridge": element.get("type") not in ("bridge", "network") or not on_ovs,
        "a VF would bypass its <bandwidth> limit": element.find("bandwidth/*") is not None,
        "a VF would bypass its <filterref>": element.find("filterref") is not None,
        "its link is set down, which a VF would bypass": _attribute(element, "link", "state") == "down",
        "it is teamed with a device that inhw did not add": alias in taken,
    }
    return Interface(
        mac=(_attribute(element, "mac", "address") or "").lower(),
        alias=alias,
        bridge=_attribute(element, "source", "bridge"),
        standby=_attribute(element, "teaming", "type") == "persistent",
        refusal=next((why for why, applies in refusals.items() if applies), None),
    )


def _spare_ports(root: Element) -> int:
    used = {int(address.get("bus", "0"), 0) for address in root.iterfind("devices/*/address[@type='pci']")}
    ports = root.iterfind("devices/controller[@model='pcie-root-port']")
    return sum(
        int(port.get("index", "-1")) not in used and _attribute(port, "target", "hotplug") != "off" for port in ports
    )


def _attribute(element: Element | None, path: str, name: str) -> str | None:
    child = None if element is None else element.find(path)
    return None if child is None else child.get(name)
