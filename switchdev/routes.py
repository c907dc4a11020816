"""Routes and neighbours."""

from __future__ import annotations

import errno
import socket
import struct
from collections.abc import Iterable
from ipaddress import ip_address

from switchdev import netlink
from switchdev.model import Route

GETROUTE, GETNEIGH = 26, 30
RTMSG = struct.Struct("=BB5xB4x")  # family, prefix length, type
NDMSG = struct.Struct("=4xiH2x")  # index, state
RTA_DST, RTA_OIF, RTA_GATEWAY, RTA_PREFSRC, RTA_VIA, NDA_DST = 1, 4, 5, 7, 18, 1
RTN_UNICAST = 1
NEIGHBOUR_STATES = {
    0x01: "incomplete",
    0x02: "reachable",
    0x04: "stale",
    0x08: "delay",
    0x10: "probe",
    0x20: "failed",
    0x40: "noarp",
    0x80: "permanent",
}
# What a lookup answers for no route, and for unreachable, prohibit and blackhole routes.
NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP)


def routes_to(addresses: Iterable[str]) -> dict[str, Route]:
    """Ask the kernel how it would reach each address. No packet is sent."""
    if not (wanted := sorted(set(addresses))):
        return {}
    with netlink.explained("looking up routes"):
        neighbours = {}
        for message in netlink.replies(netlink.ROUTE, GETNEIGH, bytes(NDMSG.size)):
            index, state = NDMSG.unpack_from(message)
            neighbours[index, netlink.attributes(message, NDMSG.size).get(NDA_DST)] = NEIGHBOUR_STATES.get(state)
        return {address: _route(address, neighbours) for address in wanted}


def _route(address: str, neighbours: dict[tuple[int, bytes | None], str | None]) -> Route:
    packed = ip_address(address).packed
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    request = RTMSG.pack(family, 8 * len(packed), 0) + netlink.attribute(RTA_DST, packed)
    try:
        (message,) = netlink.replies(netlink.ROUTE, GETROUTE, request, dump=False)
    except OSError as error:
        if error.errno in NO_ROUTE:
            return Route(address)
        raise
    found = netlink.attributes(message, RTMSG.size)
    # A next hop of the other family follows that family's number.
    index, gateway = netlink.number(found[RTA_OIF]), found.get(RTA_GATEWAY) or found.get(RTA_VIA, b"")[2:]
    return Route(
        destination=address,
        device=socket.if_indextoname(index),
        gateway=str(ip_address(gateway)) if gateway else None,
        source=str(ip_address(found[RTA_PREFSRC])) if RTA_PREFSRC in found else None,
        unicast=RTMSG.unpack_from(message)[2] == RTN_UNICAST,
        neighbour=neighbours.get((index, gateway or packed)),
    )
