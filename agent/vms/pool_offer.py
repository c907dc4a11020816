"""How a host tells another what it has for a VM.

A migration has a libvirt connection to its destination and nothing else. So the service lists its free VFs in the
metadata of a libvirt network, which it defines and never starts.
"""

from __future__ import annotations

from dataclasses import dataclass
from xml.etree import ElementTree

import msgspec

from libvirt_hooks.connection import Connection
from libvirt_hooks.errors import VmError
from libvirt_hooks.interfaces import PoolVf

NETWORK = "inhw-pool"
UUID = "696e6877-0000-4000-8000-706f6f6c0001"
TAG = "{urn:inhw:pool}pool"
VERSION = "1"


@dataclass(frozen=True)
class PoolOffer:
    drained: bool
    free: tuple[PoolVf, ...]
    bridges: frozenset[str]  # those of Open vSwitch
    waiting: frozenset[str] = frozenset()  # the domains that go without a VF until one comes free


def encode(offer: PoolOffer) -> str:
    network = ElementTree.Element("network")
    for tag, text in (("name", NETWORK), ("uuid", UUID), ("description", "inhw's free VFs. Not for use as a network.")):
        ElementTree.SubElement(network, tag).text = text
    pool = ElementTree.SubElement(ElementTree.SubElement(network, "metadata"), TAG, version=VERSION)
    pool.text = msgspec.json.encode(offer).decode()
    # Without these libvirt would set a Linux bridge's name aside for it.
    ElementTree.SubElement(network, "forward", mode="bridge")
    ElementTree.SubElement(network, "bridge", name=NETWORK)
    return ElementTree.tostring(network, encoding="unicode")


def decode(xml: str) -> PoolOffer | None:
    try:
        pool = ElementTree.fromstring(xml).find(f"metadata/{TAG}[@version='{VERSION}']")
        return None if pool is None else msgspec.json.decode(pool.text or "", type=PoolOffer)
    except (ElementTree.ParseError, msgspec.DecodeError):
        return None


def read(connection: Connection) -> PoolOffer | None:
    try:
        return decode(connection.network_xml(NETWORK) or "")
    except VmError:  # it may run without libvirt's network driver
        return None
