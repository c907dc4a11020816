"""A VLAN device on an uplink or a bond, told apart by what it stands on and not by that device's name."""

from __future__ import annotations

from typing import NamedTuple

from agent.bringup.observe import UPLINK, Observed
from agent.bringup.steps import Kind
from store.config.values import NAME_LENGTH, PCI_ADDRESS
from store.journal import Key


class VlanSpec(NamedTuple):
    id: int
    uplink: str  # a PF's PCI address, or a bond's name

    def __str__(self) -> str:
        return f"{self.id}@{self.uplink}"

    @classmethod
    def parse(cls, text: str) -> VlanSpec:
        vlan, _, uplink = text.partition("@")
        return cls(int(vlan), uplink)


def spec_of(host: Observed, name: str) -> VlanSpec | None:
    link, vlan = host.inventory.link.get(name), host.readings.get(Kind.VLAN, {}).get(name)
    if link is None or link.lower is None or not isinstance(vlan, int):
        return None
    return VlanSpec(vlan, next((nic.pci for nic in host.inventory.nics if nic.uplink == link.lower), link.lower))


def lower_of(spec: VlanSpec, kind: str = Kind.VLAN) -> Key:
    return Key(kind, spec.uplink, role=UPLINK) if PCI_ADDRESS.fullmatch(spec.uplink) else Key(kind, name=spec.uplink)


def device_of(host: Observed, spec: VlanSpec) -> str | None:
    """The kernel allows one device for each VLAN of a link."""
    return next((name for name in host.readings.get(Kind.VLAN, {}) if spec_of(host, name) == spec), None)


def default_name(lower: str, vlan: int) -> str:
    """A name that is too long keeps its end, in which the ports of a card differ."""
    return f"{lower}.{vlan}"[-NAME_LENGTH:].lstrip(".-")


def is_ours(host: Observed, name: str) -> bool:
    return any(change.key == Key(Kind.VLAN, name=name) and change.original is None for change in host.journal.changes)
