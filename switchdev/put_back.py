"""Making devices, addresses and routes again from the kernel's own messages about them, as `ip route restore` does."""

from __future__ import annotations

import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from switchdev import links, namespaces, netlink, network_reader
from switchdev.errors import HostError
from switchdev.network import HOST, Address, Device, DeviceId, Network, Route, Thing
from switchdev.network_reader import NHA_OIF, NHMSG, RTA_MULTIPATH, RTA_NH_ID, RTMSG, RTNEXTHOP
from switchdev.routes import RTA_GATEWAY, RTA_OIF, RTA_VIA

NEWLINK, SETLINK, NEWADDR, NEWROUTE, NEWNEXTHOP = 16, 19, 20, 24, 104
REPLACE, CREATE = 0x100, 0x400
IFINFO = struct.Struct("=4xiII")  # index, flags, which flags to change
NET_NS_FD = 28
VLAN_FLAGS, VLAN_DEFAULT_FLAGS = 2, 0x1
ONLINK = 0x4  # the other flags of a route are the kernel's remarks, and it refuses to be given them
RTA_CACHEINFO, RTA_ENCAP_TYPE, RTA_ENCAP = 12, 21, 22
NEXTHOP_ATTRIBUTES = (1, 2, 3, 5, 6, 7, 8)  # id, group and its type, device, gateway, encapsulation and its type
# The kinds that nothing but their attributes defines, with those that the kernel takes back.
REMADE_KINDS = {"vlan": (1, 2, 3, 4, 5), "macvlan": (1, 2), "ipvlan": (1, 2)}
# Router advertisements, zebra, BIRD, keepalived, Babel, BGP, IS-IS, OSPF, RIP and EIGRP.
# Nothing would withdraw a copy of their routes.
LEARNT_PROTOCOLS = (9, 11, 12, 18, 42, 186, 187, 188, 189, 192)
# A nexthop object needs its device's carrier, and an IPv6 source address must have passed duplicate detection.
SETTLE_SECONDS, POLL_SECONDS = 10, 0.5


class _Hopeless(HostError):
    """Trying again would not help."""


def put_back(wanted: Network, before: Network) -> tuple[list[Thing], dict[Thing, str]]:
    """Return those that were missing and are back, and why each of the others is not.

    `before` needs only the devices and namespaces, and `wanted` has lower devices before upper ones.
    """
    deadline, tried = time.monotonic() + SETTLE_SECONDS, list[Thing]()
    errors: dict[Thing, HostError] = {}
    ordered: list[Thing] = [*wanted.devices, *wanted.addresses, *sorted(wanted.routes, key=_rank)]
    while True:
        now = network_reader.read()
        present = {*now.addresses, *now.routes}
        missing = [
            each for each in ordered if not (_is_back(each, now) if isinstance(each, Device) else each in present)
        ]
        hopeful = [each for each in missing if not isinstance(errors.get(each), _Hopeless)]
        if not hopeful or time.monotonic() > deadline:
            lost = {each: str(errors.get(each, "it went away again")) for each in missing}
            return [each for each in dict.fromkeys(tried) if each not in lost], lost
        progress = False
        for thing in hopeful:
            progress |= thing not in errors and thing not in tried
            try:
                with netlink.explained("the kernel refused it"):
                    _make(thing, before, now)
            except HostError as error:
                errors[thing] = error
                continue
            tried.append(thing)
            if isinstance(thing, Device):
                now = network_reader.read()
        if not progress:
            time.sleep(POLL_SECONDS)


def _rank(route: Route) -> tuple[int, ...]:
    """A gateway has to be reachable, and a nexthop object has to exist, before a route can name it."""
    return route.by_object, not route.is_nexthop, len(route.hops), any(hop.gateway for hop in route.hops)


def _is_back(device: Device, now: Network) -> bool:
    found = now.device.get(device.id)
    return found is not None and (found.master, found.mtu, found.up) == (device.master, device.mtu, device.up)


def _make(thing: Thing, before: Network, now: Network) -> None:
    if isinstance(thing, Device):
        if thing.id not in now.device:
            _create(thing, before, now)
        master = _index(thing.master, now) if thing.master else 0
        body = _joined({links.IFNAME: _name(thing.id), links.MTU: _u32(thing.mtu), links.MASTER: _u32(master)})
        _send(thing.id.namespace, before, SETLINK, IFINFO.pack(0, thing.up, links.IFF_UP) + body, 0)
    elif isinstance(thing, Address):
        message = thing.message[:4] + _u32(_index(thing.device, now)) + thing.message[8:]
        _send(thing.device.namespace, before, NEWADDR, message, CREATE)
    else:
        if thing.message[2 if thing.is_nexthop else 5] in LEARNT_PROTOCOLS:
            raise _Hopeless("it was learnt from a router, and is left to whatever learnt it")
        indexes = {before.device[hop.device].index: _index(hop.device, now) for hop in thing.hops}
        kind, build = (NEWNEXTHOP, _nexthop) if thing.is_nexthop else (NEWROUTE, _route)
        # A group, or an IPv6 route with several paths, outlives the loss of one path.
        partly_there = thing.is_nexthop or (thing.version == 6 and len(thing.hops) > 1)
        _send(thing.namespace, before, kind, build(thing.message, indexes), CREATE | REPLACE * partly_there)


def _create(device: Device, before: Network, now: Network) -> None:
    if device.kind not in REMADE_KINDS:
        raise _Hopeless(f"inhw can't make a {device.kind or 'hardware'} device again")
    (lower,) = device.lowers
    found = netlink.attributes(device.message, links.IFINFO.size)
    data = netlink.attributes(netlink.attributes(found[links.LINKINFO])[links.INFO_DATA])
    if device.kind == "vlan":  # the kernel reports its flags with a mask of all ones, and refuses to be given that
        flags = netlink.number(data[VLAN_FLAGS][:4])
        data[VLAN_FLAGS] = _u32(flags) + _u32(flags | VLAN_DEFAULT_FLAGS)
    info = {links.INFO_KIND: device.kind.encode(), links.INFO_DATA: _joined(data, REMADE_KINDS[device.kind])}
    wanted = {links.IFNAME: _name(device.id), links.LINK: _u32(_index(lower, now)), links.LINKINFO: _joined(info)}
    # One that had its lower device's MAC should go on following it.
    if found[links.ADDRESS] != netlink.attributes(before.device[lower].message, links.IFINFO.size)[links.ADDRESS]:
        wanted[links.ADDRESS] = found[links.ADDRESS]
    with _opened(device.id.namespace, before) as home:
        body = _joined(wanted | {NET_NS_FD: _u32(home)})
        _send(lower.namespace, before, NEWLINK, IFINFO.pack(0, 0, 0) + body, CREATE)


def _route(message: bytes, indexes: Mapping[int, int]) -> bytes:
    found = netlink.attributes(message, RTMSG.size)
    paths = (RTA_OIF, RTA_GATEWAY, RTA_VIA, RTA_MULTIPATH, RTA_ENCAP_TYPE, RTA_ENCAP) if RTA_NH_ID in found else ()
    found = {kind: value for kind, value in found.items() if kind not in (RTA_CACHEINFO, *paths)}
    if RTA_OIF in found:
        found[RTA_OIF] = _u32(indexes[netlink.number(found[RTA_OIF])])
    if RTA_MULTIPATH in found:
        found[RTA_MULTIPATH] = b"".join(
            RTNEXTHOP.pack(RTNEXTHOP.size + len(rest), flags & ONLINK, weight, indexes[index]) + rest
            for flags, weight, index, rest in network_reader.multipath(found[RTA_MULTIPATH])
        )
    return message[:8] + _u32(RTMSG.unpack_from(message)[-1] & ONLINK) + _joined(found)


def _nexthop(message: bytes, indexes: Mapping[int, int]) -> bytes:
    (family, _, protocol, flags), found = NHMSG.unpack_from(message), netlink.attributes(message, NHMSG.size)
    if NHA_OIF in found:
        found[NHA_OIF] = _u32(indexes[netlink.number(found[NHA_OIF])])
    return NHMSG.pack(family, 0, protocol, flags & ONLINK) + _joined(found, NEXTHOP_ATTRIBUTES)


def _index(device: DeviceId, now: Network) -> int:
    if device not in now.device:
        raise _Hopeless(f"{device.name} is gone")
    return now.device[device].index


@contextmanager
def _opened(inode: int, before: Network) -> Iterator[int]:
    if inode == HOST:
        with open(namespaces.CURRENT) as file:
            yield file.fileno()
        return
    with namespaces.opened(next(each for each in before.namespaces if each.inode == inode)) as descriptor:
        if descriptor is None:
            raise _Hopeless("its network namespace is gone")
        yield descriptor


def _send(namespace: int, before: Network, kind: int, payload: bytes, flags: int) -> None:
    with _opened(namespace, before) as descriptor, namespaces.entered(descriptor):
        netlink.command(netlink.ROUTE, kind, payload, flags)


def _joined(attributes: Mapping[int, bytes], only: Iterable[int] | None = None) -> bytes:
    return b"".join(netlink.attribute(kind, attributes[kind]) for kind in only or attributes if kind in attributes)


def _name(device: DeviceId) -> bytes:
    return f"{device.name}\0".encode()


def _u32(number: int) -> bytes:
    return struct.pack("=I", number)
