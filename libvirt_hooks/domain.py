"""Reading a domain's XML."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from libvirt_hooks.errors import VmError

NAMESPACE = "urn:inhw:pairs"
VERSION = "1"
VF_ALIAS = "ua-inhw-vf-"
ADDRESS_PARTS = ("domain", "bus", "slot", "function")
MBIT = 1000  # in kbit. A VF's rate is a whole number of Mbit/s.
DEFAULT_HUGE_PAGE_KIB = 2048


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
    network: str | None = None
    on_ovs: bool = False
    outbound_kbits: int = 0  # 0 is no limit
    hand_teamed: bool = False  # it is the standby of a VF that inhw did not plug
    adoptable: bool = False  # ... and a VF from the pool could take that one's place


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
    memory_kib: int = 0
    huge_page_kib: int = 0  # 0 for ordinary memory

    def on_host(self, bridge_of: Callable[[str], str | None]) -> Definition:
        """A libvirt network may stand for another bridge on each host, and an arriving domain's XML names none."""
        interfaces = {
            mac: replace(nic, bridge=bridge_of(nic.network)) if nic.network else nic
            for mac, nic in self.interfaces.items()
        }
        return replace(self, interfaces=interfaces)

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
        standby: device
        for device in root.iterfind("devices/*")
        if (standby := _attribute(device, "teaming", "persistent"))
    }
    owners = {standby: mac_of_alias(_attribute(device, "alias", "name")) for standby, device in primaries.items()}
    by_hand = {standby: device for standby, device in primaries.items() if owners[standby] is None}
    # A primary that is an <interface> has the MAC of its standby.
    elements = (each for each in root.iterfind("devices/interface[mac]") if each not in primaries.values())
    interfaces = (_interface(element, by_hand) for element in elements)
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
        teamed=frozenset(filter(None, owners.values())),
        passed_through=frozenset(hostdevs),
        pcie=root.find("devices/controller[@model='pcie-root']") is not None,
        spare_ports=_spare_ports(root),
        memory_kib=int(root.findtext("memory") or 0),  # libvirt writes every size in KiB
        huge_page_kib=_huge_page_kib(root),
    )


def network_bridge(xml: str | bytes) -> str | None:
    """From a libvirt network's XML, or its status file."""
    try:
        return _attribute(ElementTree.fromstring(xml), ".//bridge", "name")
    except ElementTree.ParseError:
        return None


def vf_rate(*limits_kbits: int) -> int:
    """The rate in Mbit/s that keeps a VF within each of the limits. 0 is no limit."""
    return min(filter(None, limits_kbits), default=0) // MBIT


def vf_alias(mac: str) -> str:
    """Fixed for a NIC: QEMU refuses a second primary under another id."""
    return VF_ALIAS + mac.replace(":", "")


def mac_of_alias(alias: str | None) -> str | None:
    found = re.fullmatch(VF_ALIAS + "([0-9a-f]{2})" * 6, alias or "")
    return ":".join(found.groups()) if found else None


def pci_address(element: Element) -> str:
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(element.get(part, "0"), 0) for part in ADDRESS_PARTS))


def _interface(element: Element, by_hand: dict[str, Element]) -> Interface:
    alias = _attribute(element, "alias", "name")
    primary = by_hand.get(alias or "")
    adoptable = primary is not None and _vlans(primary) in ([], _vlans(element))
    on_ovs = _attribute(element, "virtualport", "type") == "openvswitch"
    # The bridge behind a network shows only once the domain runs.
    may_be_on_ovs = element.get("type") == "network" or (element.get("type") == "bridge" and on_ovs)
    outbound_kbits = 8 * int(_attribute(element, "bandwidth/outbound", "average") or 0)
    refusals = {
        "its model is not virtio": not (_attribute(element, "model", "type") or "").startswith("virtio"),
        "it is not on an Open vSwitch bridge": not may_be_on_ovs,
        "it is teamed with a VF that has another <vlan>. Give both the same": primary is not None and not adoptable,
        "it is teamed with a VF that inhw did not add. Run `inhw vm enable`, then shut the VM down and start it": (
            primary is not None
        ),
        "a VF would bypass its inbound <bandwidth> limit": element.find("bandwidth/inbound") is not None,
        "its outbound <bandwidth> limit is below 1 Mbit/s, the lowest rate of a VF": 0 < outbound_kbits < MBIT,
        "a VF would bypass its <filterref>": element.find("filterref") is not None,
        "its link is set down, which a VF would bypass": _attribute(element, "link", "state") == "down",
    }
    return Interface(
        mac=(_attribute(element, "mac", "address") or "").lower(),
        alias=alias,
        bridge=_attribute(element, "source", "bridge"),
        standby=_attribute(element, "teaming", "type") == "persistent",
        refusal=next((why for why, applies in refusals.items() if applies), None),
        network=_attribute(element, "source", "network"),
        on_ovs=on_ovs,
        outbound_kbits=outbound_kbits,
        hand_teamed=primary is not None,
        adoptable=adoptable,
    )


def _vlans(interface: Element) -> list[str | None]:
    return [tag.get("id") for tag in interface.iterfind("vlan/tag")]


def _huge_page_kib(root: Element) -> int:
    if (pages := root.find("memoryBacking/hugepages")) is None:
        return 0
    return int(_attribute(pages, "page", "size") or DEFAULT_HUGE_PAGE_KIB)


def _spare_ports(root: Element) -> int:
    used = {int(address.get("bus", "0"), 0) for address in root.iterfind("devices/*/address[@type='pci']")}
    ports = root.iterfind("devices/controller[@model='pcie-root-port']")
    return sum(
        int(port.get("index", "-1")) not in used and _attribute(port, "target", "hotplug") != "off" for port in ports
    )


def _attribute(element: Element | None, path: str, name: str) -> str | None:
    child = None if element is None else element.find(path)
    return None if child is None else child.get(name)
