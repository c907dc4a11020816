"""The addresses and routes that someone has set, as against those that DHCP, a router or a routing daemon gave."""

from __future__ import annotations

import errno
import socket
import struct
from collections.abc import Iterator
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from switchdev import netlink
from switchdev.errors import HostError
from switchdev.iproute import route_socket
from switchdev.links import GETADDR, IFA_ADDRESS, IFA_LOCAL
from switchdev.model import Link
from switchdev.routes import GETROUTE

RTMSG = struct.Struct("=BBBBBBxBI")  # family, prefix length, source's prefix length, TOS, table, protocol, type, flags
IFADDR = struct.Struct("=xBBxI")  # prefix length, flags, index
DST, OIF, GATEWAY, PRIORITY, CACHEINFO, TABLE, PREF = 1, 4, 5, 6, 12, 15, 20
MAIN, UNICAST, ONLINK, PERMANENT = 254, 1, 0x4, 0x80
BY_HAND = (3, 4)  # the protocols "boot" and "static"
SCOPE_UNIVERSE, SCOPE_LINK, SCOPE_ANY = 0, 253, 255
DEFAULT_METRIC = {4: 0, 6: 1024}
ADDRESS_SIZE: dict[int, int] = {socket.AF_INET: 4, socket.AF_INET6: 16}


class StaticRoute(NamedTuple):
    """A route of the main table with one next hop. Its text is that of `ip route`."""

    to: str
    via: str | None = None
    metric: int | None = None

    def __str__(self) -> str:
        metric = self.metric not in (None, 0, DEFAULT_METRIC[ip_network(self.to).version])
        return self.to + (f" via {self.via}" if self.via else "") + (f" metric {self.metric}" if metric else "")

    @classmethod
    def parse(cls, text: str) -> StaticRoute:
        to, *words = text.split()
        given = dict(zip(words[::2], words[1::2]))
        return cls(to, given.get("via"), int(given["metric"]) if "metric" in given else None)


def read_routes() -> Iterator[tuple[int, StaticRoute, bool]]:
    """Each route's link by index, the route, and whether that is all of it: one may also have a source or an MTU."""
    with netlink.explained("listing the routes"):
        # The kernel picks them, since a routing daemon may have added a million others.
        requests = (RTMSG.pack(socket.AF_UNSPEC, 0, 0, 0, 0, protocol, 0, 0) for protocol in BY_HAND)
        for message in (m for each in requests for m in netlink.replies(netlink.ROUTE, GETROUTE, each, strict=True)):
            family, length, from_length, tos, table, protocol, kind, flags = RTMSG.unpack_from(message)
            if protocol not in BY_HAND or (table, kind) != (MAIN, UNICAST) or family not in ADDRESS_SIZE:
                continue
            found = netlink.attributes(message, RTMSG.size)
            if OIF not in found or from_length or tos:
                continue
            to = f"{ip_address(found.get(DST, bytes(ADDRESS_SIZE[family])))}/{length}"
            via = str(ip_address(found[GATEWAY])) if GATEWAY in found else None
            plain = found.keys() <= {DST, OIF, GATEWAY, PRIORITY, CACHEINFO, TABLE, PREF} and not flags & ONLINK
            yield netlink.number(found[OIF]), StaticRoute(to, via, netlink.number(found.get(PRIORITY, b""))), plain


def set_route(link: Link, route: StaticRoute, present: bool) -> None:
    network = ip_network(route.to)
    request = {
        "family": socket.AF_INET if network.version == 4 else socket.AF_INET6,
        "dst": str(network.network_address),
        "dst_len": network.prefixlen,
        "oif": link.index,
        "priority": route.metric or DEFAULT_METRIC[network.version],
        "scope": SCOPE_ANY if not present else SCOPE_UNIVERSE if route.via else SCOPE_LINK,
    } | ({"gateway": route.via} if route.via else {})
    try:
        with route_socket(f"{'adding' if present else 'removing'} route {route} on {link.name}") as requests:
            requests.route("add" if present else "del", **request)
    except HostError as error:
        if error.errno != errno.EEXIST:
            raise
        advice = "Remove that one, or give this one another metric"
        raise HostError(f"the host has another route to {route.to}. {advice}", error.errno) from error


def read_addresses() -> set[tuple[int, str]]:
    """Those that never expire, each with the index of its link."""
    found = set()
    with netlink.explained("listing the addresses"):
        for message in netlink.replies(netlink.ROUTE, GETADDR, bytes(IFADDR.size)):
            (length, flags, index), given = IFADDR.unpack_from(message), netlink.attributes(message, IFADDR.size)
            if flags & PERMANENT and len(raw := given.get(IFA_LOCAL) or given.get(IFA_ADDRESS, b"")) in (4, 16):
                found.add((index, f"{ip_address(raw)}/{length}"))
    return found
