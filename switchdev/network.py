"""What stands on the host's network devices, as plain values: upper devices, addresses, routes and nexthop objects.

Each value keeps the kernel's own message about it, from which `put_back` can make it again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import ip_interface
from typing import NamedTuple, Union

from switchdev.namespaces import Namespace

HOST = 0  # in place of a namespace's inode: the one that inhw runs in


class DeviceId(NamedTuple):
    name: str
    namespace: int = HOST


@dataclass(frozen=True)
class Device:
    id: DeviceId
    index: int = 0
    kind: str | None = None
    mtu: int = 1500
    up: bool = False
    master: DeviceId | None = None
    lowers: tuple[DeviceId, ...] = ()  # what it sends through, as a VLAN, a macvlan or a tunnel with `dev` does
    local: str | None = None  # a tunnel's own end, if that is an address in the host's namespace
    message: bytes = field(default=b"", compare=False, repr=False)


@dataclass(frozen=True)
class Address:
    device: DeviceId
    cidr: str
    secondary: bool = field(default=False, compare=False)  # it is deleted along with its subnet's primary address
    message: bytes = field(default=b"", compare=False, repr=False)

    @property
    def ip(self) -> str:
        return self.cidr.partition("/")[0]

    @property
    def automatic(self) -> bool:
        """A link-local address that every device gets, and not one that somebody chose, such as fe80::1."""
        address = ip_interface(self.cidr)
        generated = address.network.prefixlen == 16 if address.version == 4 else int(address) % 2**64 >= 2**32
        return address.is_link_local and generated


class Hop(NamedTuple):
    device: DeviceId
    gateway: str | None = None


@dataclass(frozen=True)
class Route:
    """A route or a nexthop object. Those that the kernel derives from an address or a device are left out."""

    namespace: int
    text: str  # such as "route default via 192.0.2.1 table 100", or "nexthop 7 via 192.0.2.1"
    hops: tuple[Hop, ...]
    version: int | None = 4  # of IP
    source: str | None = None
    by_object: bool = False  # it is a nexthop object, or uses one
    message: bytes = field(default=b"", compare=False, repr=False)

    @property
    def is_nexthop(self) -> bool:
        return self.text.startswith("nexthop ")


Thing = Union[Device, Address, Route]


@dataclass(frozen=True)
class Network:
    """The host's namespace, and every other that has a device on one of the host's."""

    devices: tuple[Device, ...] = ()
    addresses: tuple[Address, ...] = ()
    routes: tuple[Route, ...] = ()
    namespaces: tuple[Namespace, ...] = ()

    @cached_property
    def device(self) -> dict[DeviceId, Device]:
        return {device.id: device for device in self.devices}

    @cached_property
    def _standing(self) -> dict[DeviceId, list[Thing]]:
        found: dict[DeviceId, list[Thing]] = {}
        for address in self.addresses:
            found.setdefault(address.device, []).append(address)
        for route in self.routes:
            for device in dict.fromkeys(hop.device for hop in route.hops):
                found.setdefault(device, []).append(route)
        for upper in self.devices:
            for lower in upper.lowers:
                found.setdefault(lower, []).append(upper)
        return found

    def uppers(self, device: DeviceId) -> list[Device]:
        return [each for each in self._standing.get(device, ()) if isinstance(each, Device)]

    def addresses_on(self, device: DeviceId) -> list[Address]:
        return [each for each in self._standing.get(device, ()) if isinstance(each, Address)]

    def routes_through(self, device: DeviceId) -> list[Route]:
        return [each for each in self._standing.get(device, ()) if isinstance(each, Route)]

    def routes_from(self, address: Address) -> Iterator[Route]:
        """Those that name it as their source, through whichever device."""
        return (r for r in self.routes if r.source == address.ip and r.namespace == address.device.namespace)

    def title(self, device: DeviceId) -> str:
        names = (namespace.name for namespace in self.namespaces if namespace.inode == device.namespace)
        return f"{device.name} in network namespace {name}" if (name := next(names, None)) else device.name
