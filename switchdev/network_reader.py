"""Reading what stands on the host's network devices, in every namespace and every routing table."""

from __future__ import annotations

import errno
import socket
import struct
from collections.abc import Container, Iterator, Mapping
from ipaddress import ip_address, ip_interface

from switchdev import links, namespaces, netlink, sysfs
from switchdev.network import HOST, Address, Device, DeviceId, Hop, Network, Route
from switchdev.routes import GETROUTE, RTA_DST, RTA_GATEWAY, RTA_OIF, RTA_PREFSRC, RTA_VIA, RTN_UNICAST

GETNSID, GETNEXTHOP = 90, 106
NSID, NSID_FD = 1, 3
IFADDR = struct.Struct("=xBBxI")  # prefix length, flags, index
IFA_F_SECONDARY = 0x1
RTMSG = struct.Struct("=BB2xBB2xI")  # family, prefix length, table, protocol, flags
RTM_TYPE = 7  # where in it the route's type is
RTNEXTHOP = struct.Struct("=HBBi")  # length, flags, weight, index
RTA_PRIORITY, RTA_MULTIPATH, RTA_TABLE, RTA_NH_ID = 6, 9, 15, 30
RTPROT_KERNEL, RTM_F_CLONED, MAIN_TABLE = 2, 0x200, 254
NHMSG = struct.Struct("=BBBxI")  # family, scope, protocol, flags
NHA_ID, NHA_GROUP, NHA_OIF, NHA_GATEWAY = 1, 2, 5, 6
GROUP_MEMBER = struct.Struct("=I4x")
AF_MPLS = 28
VERSIONS: dict[int, int] = {socket.AF_INET: 4, socket.AF_INET6: 6}
# Every device that is up has these, though older kernels and network managers don't mark them as the kernel's.
AUTOMATIC_PREFIXES = ("fe80::/64", "ff00::/8", "169.254.0.0/16")

# Most kinds of device name their lower one in IFLA_LINK. These do so in their own attributes, or have none.
LOWER_ATTRIBUTES = {"vxlan": (3,), "hsr": (1, 2), "amt": (4,)} | dict.fromkeys(
    ("veth", "netkit", "vxcan", "geneve", "bareudp", "gtp", "ppp", "openvswitch"), ()
)
LOCAL_ATTRIBUTES = {
    "vxlan": (4, 17),
    **dict.fromkeys(("gre", "gretap", "erspan", "ip6gre", "ip6gretap", "ip6erspan"), (6,)),
    **dict.fromkeys(("ipip", "sit", "ip6tnl"), (2,)),
    **dict.fromkeys(("vti", "vti6"), (4,)),
}

Ids = Mapping[int, DeviceId]  # by interface index


def read() -> Network:
    with netlink.explained("listing what stands on the network devices"):
        devices = _read_devices(HOST, {}, None)
        parts, found, host_ids = [_complete(HOST, devices)], [], {device.index: device.id for device in devices}
        for namespace in namespaces.others():
            with namespaces.opened(namespace) as descriptor:
                if descriptor is None:
                    continue
                with namespaces.entered(descriptor) as home:
                    devices = _read_devices(namespace.inode, host_ids, home)
                    if any(each.local or any(low.namespace == HOST for low in each.lowers) for each in devices):
                        parts.append(_complete(namespace.inode, devices))
                        found.append(namespace)
    return Network(
        tuple(device for part in parts for device in part.devices),
        tuple(address for part in parts for address in part.addresses),
        tuple(route for part in parts for route in part.routes),
        tuple(found),
    )


def _complete(namespace: int, devices: list[Device]) -> Network:
    ids = {device.index: device.id for device in devices}
    nexthops = _read_nexthops(namespace, ids)
    addresses, vrfs = tuple(_read_addresses(ids)), {device.id for device in devices if device.kind == "vrf"}
    subnets = {(each.device, str(ip_interface(each.cidr).network)) for each in addresses}
    in_vrf = {device.id for device in devices if device.id in vrfs or device.master in vrfs}
    messages = (each for each in _dump(GETROUTE, RTMSG.size) if not _is_derived(each, ids, subnets, in_vrf))
    routes = (_route(namespace, message, ids, nexthops) for message in messages)
    return Network(tuple(devices), addresses, (*nexthops.values(), *filter(None, routes)))


def _is_derived(message: bytes, ids: Ids, subnets: Container[object], in_vrf: Container[object]) -> bool:
    """Whether the kernel made this route. Its mark alone doesn't tell: a route copied to another table keeps it."""
    family, length, table, protocol, flags = RTMSG.unpack_from(message)
    if protocol != RTPROT_KERNEL:
        return bool(flags & RTM_F_CLONED)
    if message[RTM_TYPE] != RTN_UNICAST:
        return True
    found = netlink.attributes(message, RTMSG.size)
    device = ids.get(netlink.number(found.get(RTA_OIF, b"")))
    # A router advertisement can give an IPv6 subnet without an address.
    connected = family != socket.AF_INET or (device, _prefix(found.get(RTA_DST), length, family)) in subnets
    return connected and (table == MAIN_TABLE or device in in_vrf)


def _dump(kind: int, header_size: int) -> Iterator[bytes]:
    return netlink.replies(netlink.ROUTE, kind, bytes(header_size))


def _read_devices(namespace: int, host_ids: Ids, host_descriptor: int | None) -> list[Device]:
    messages = list(netlink.replies(netlink.ROUTE, links.GETLINK, links.request(0, links.FILTER_SKIP_STATS)))
    # Only now, since it is the listing that gives the host's namespace an id in this one.
    host_nsid = None if host_descriptor is None else _nsid(host_descriptor)
    parsed = [(links.IFINFO.unpack_from(each), netlink.attributes(each, links.IFINFO.size)) for each in messages]
    ids = {index: DeviceId(netlink.text(found[links.IFNAME]), namespace) for (index, _), found in parsed}
    devices = []
    for message, ((index, flags), found) in zip(messages, parsed):
        info = netlink.attributes(found.get(links.LINKINFO, b""))
        kind, data = netlink.text(info.get(links.INFO_KIND, b"")), netlink.attributes(info.get(links.INFO_DATA, b""))
        nsid = found.get(links.LINK_NETNSID)
        on_host = namespace == HOST if nsid is None else nsid == host_nsid
        below = ids if nsid is None else host_ids if on_host else {}
        named = [data.get(each) for each in LOWER_ATTRIBUTES[kind]] if kind in LOWER_ATTRIBUTES else None
        lowers = (netlink.number(each or b"") for each in ([found.get(links.LINK)] if named is None else named))
        ends = (_ip(data.get(each)) for each in LOCAL_ATTRIBUTES.get(kind, ()) if on_host and any(data.get(each, b"")))
        devices.append(
            Device(
                ids[index],
                index,
                kind or None,
                mtu=netlink.number(found[links.MTU]),
                up=bool(flags & links.IFF_UP),
                master=ids.get(netlink.number(found.get(links.MASTER, b""))),
                lowers=tuple(below[each] for each in lowers if each in below),
                local=next(ends, None),
                message=message,
            )
        )
    return devices


def _nsid(descriptor: int) -> bytes:
    request = bytes(4) + netlink.attribute(NSID_FD, struct.pack("=I", descriptor))
    (message,) = netlink.replies(netlink.ROUTE, GETNSID, request, dump=False)
    return netlink.attributes(message, 4)[NSID]


def _read_addresses(ids: Ids) -> Iterator[Address]:
    for message in _dump(links.GETADDR, IFADDR.size):
        (length, flags, index), found = IFADDR.unpack_from(message), netlink.attributes(message, IFADDR.size)
        if index in ids and (ip := _ip(found.get(links.IFA_LOCAL) or found.get(links.IFA_ADDRESS))):
            # The same flag marks a temporary address in IPv6.
            secondary = "." in ip and bool(flags & IFA_F_SECONDARY) and not _promotes(ids[index])
            yield Address(ids[index], f"{ip}/{length}", secondary, message)


def _promotes(device: DeviceId) -> bool:
    settings = links.IPV6_SETTINGS.parents[1] / "ipv4/conf"
    return any(sysfs.read_number(settings / name / "promote_secondaries") for name in ("all", device.name))


def _read_nexthops(namespace: int, ids: Ids) -> dict[int, Route]:
    try:
        messages = list(_dump(GETNEXTHOP, NHMSG.size))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:  # before Linux 5.3
            raise
        return {}
    nexthops: dict[int, Route] = {}
    parsed = [(message, netlink.attributes(message, NHMSG.size)) for message in messages]
    for message, found in sorted(parsed, key=lambda each: NHA_GROUP in each[1]):
        number, gateway = netlink.number(found[NHA_ID]), _ip(found.get(NHA_GATEWAY))
        device = ids.get(netlink.number(found.get(NHA_OIF, b"")))
        hops: tuple[Hop, ...] = (Hop(device, gateway),) if device else ()
        text = f"nexthop {number}" + (f" via {gateway}" if gateway else "")
        if members := [member for (member,) in GROUP_MEMBER.iter_unpack(found.get(NHA_GROUP, b""))]:
            hops = tuple(hop for member in members if member in nexthops for hop in nexthops[member].hops)
            text += f" group {'/'.join(map(str, members))}"
        nexthops[number] = Route(namespace, text, hops, VERSIONS.get(message[0]), by_object=True, message=message)
    return nexthops


def _route(namespace: int, message: bytes, ids: Ids, nexthops: Mapping[int, Route]) -> Route | None:
    family, length, table, _, _ = RTMSG.unpack_from(message)
    found, version = netlink.attributes(message, RTMSG.size), VERSIONS.get(family)
    if (prefix := _prefix(found.get(RTA_DST), length, family)) in AUTOMATIC_PREFIXES:
        return None
    words = ["route", prefix]
    if nexthop := netlink.number(found.get(RTA_NH_ID, b"")):
        # With nexthop_compat_mode off, the route itself names no device.
        hops = nexthops[nexthop].hops if nexthop in nexthops else ()
        words.append(f"nhid {nexthop}")
    else:
        paths = [(netlink.number(found.get(RTA_OIF, b"")), found)]
        paths += ((index, netlink.attributes(rest)) for _, _, index, rest in multipath(found.get(RTA_MULTIPATH, b"")))
        # A next hop of another family follows that family's number.
        hops = tuple(
            Hop(ids[index], _ip(path.get(RTA_GATEWAY) or path.get(RTA_VIA, b"")[2:]))
            for index, path in paths
            if index in ids
        )
        gateways = (hop.gateway for hop in hops if hop.gateway)
        words += (f"via {'inet6 ' if version != 6 and ':' in gateway else ''}{gateway}" for gateway in gateways)
    table = netlink.number(found.get(RTA_TABLE, b"")) or table
    source, metric = _ip(found.get(RTA_PREFSRC)), netlink.number(found.get(RTA_PRIORITY, b""))
    words += [f"table {table}"] if table != MAIN_TABLE else []
    words += [f"src {source}"] if source else []
    words += [f"metric {metric}"] if metric else []
    route = Route(namespace, " ".join(words), hops, version, source, bool(nexthop), message)
    return route if hops or source else None


def _prefix(destination: bytes | None, length: int, family: int) -> str:
    if family == AF_MPLS:
        return f"label {int.from_bytes((destination or b'')[:4], 'big') >> 12}"
    return f"{_ip(destination)}/{length}" if length else "default"


def multipath(data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """Each path's flags, weight, interface index and attributes."""
    position = 0
    while position + RTNEXTHOP.size <= len(data):
        length, flags, weight, index = RTNEXTHOP.unpack_from(data, position)
        yield flags, weight, index, data[position + RTNEXTHOP.size : position + length]
        position += max(length + -length % 4, RTNEXTHOP.size)


def _ip(packed: bytes | None) -> str | None:
    return str(ip_address(packed)) if packed and len(packed) in (4, 16) else None
