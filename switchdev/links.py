"""Network devices and their addresses."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Mapping
from ipaddress import ip_address, ip_interface
from pathlib import Path

from switchdev import netlink, sysfs
from switchdev.iproute import route_socket
from switchdev.model import Link

GETLINK, GETADDR = 18, 22
IFINFO = struct.Struct("=4xiI4x")  # index, flags
IFADDR = struct.Struct("=xB2xI")  # prefix length, index
ADDRESS, IFNAME, MTU, LINK, MASTER, LINKINFO, VFINFO_LIST, EXT_MASK = 1, 3, 4, 5, 10, 18, 22, 29
PHYS_SWITCH_ID, LINK_NETNSID, PHYS_PORT_NAME, PROP_LIST, ALT_IFNAME = 36, 37, 38, 52, 53
INFO_KIND, INFO_DATA, BOND_MODE, VF_INFO, VF_MAC = 1, 2, 1, 1, 1
IFA_ADDRESS, IFA_LOCAL = 1, 2
IFF_UP, IFF_LOWER_UP = 0x1, 0x10000
FILTER_VF, FILTER_SKIP_STATS = 0x1, 0x8
BOND_MODES = ("balance-rr", "active-backup", "balance-xor", "broadcast", "802.3ad", "balance-tlb", "balance-alb")
BOND_MONITOR_MS = 100
IPV6_SETTINGS = Path("/proc/sys/net/ipv6/conf")

Attributes = Mapping[int, bytes]


def read_links() -> tuple[Link, ...]:
    addresses = defaultdict(list)
    with netlink.explained("listing the network devices"):
        messages = netlink.replies(netlink.ROUTE, GETLINK, request(0, FILTER_SKIP_STATS))
        devices = [(IFINFO.unpack_from(message), netlink.attributes(message, IFINFO.size)) for message in messages]
        for message in netlink.replies(netlink.ROUTE, GETADDR, bytes(IFADDR.size)):
            (length, index), found = IFADDR.unpack_from(message), netlink.attributes(message, IFADDR.size)
            if len(raw := found.get(IFA_LOCAL) or found.get(IFA_ADDRESS, b"")) in (4, 16):
                addresses[index].append(f"{ip_address(raw)}/{length}")
        names = {index: netlink.text(found[IFNAME]) for (index, _), found in devices}
        return tuple(_link(index, flags, found, names, addresses[index]) for (index, flags), found in devices)


def request(index: int, mask: int) -> bytes:
    return IFINFO.pack(index, 0) + netlink.attribute(EXT_MASK, struct.pack("=I", mask))


def _link(index: int, flags: int, found: Attributes, names: Mapping[int, str], addresses: list[str]) -> Link:
    info = netlink.attributes(found.get(LINKINFO, b""))
    kind = netlink.text(info.get(INFO_KIND, b"")) or None
    return Link(
        name=names[index],
        index=index,
        kind=kind,
        mac=found.get(ADDRESS, b"").hex(":") or None,
        mtu=netlink.number(found[MTU]),
        up=bool(flags & IFF_UP),
        carrier=bool(flags & IFF_LOWER_UP),
        master=names.get(netlink.number(found.get(MASTER, b""))),
        lower=None if LINK_NETNSID in found else names.get(netlink.number(found.get(LINK, b""))),
        pci=None if kind else _pci_parent(names[index]),
        port_name=netlink.text(found.get(PHYS_PORT_NAME, b"")) or None,
        switch_id=found.get(PHYS_SWITCH_ID, b"").hex() or None,
        addresses=tuple(addresses),
        bond_mode=BOND_MODES[netlink.attributes(info[INFO_DATA])[BOND_MODE][0]] if kind == "bond" else None,
        altnames=tuple(map(netlink.text, netlink.every(found.get(PROP_LIST, b""), ALT_IFNAME))),
    )


def _pci_parent(name: str) -> str | None:
    device = sysfs.net_device(name) / "device"
    return sysfs.link_name(device) if sysfs.link_name(device / "subsystem") == "pci" else None


def read_vf_macs(uplink: Link) -> dict[int, str]:
    asked = request(uplink.index, FILTER_VF | FILTER_SKIP_STATS)
    with netlink.explained(f"reading the VFs of {uplink.name}"):
        (message,) = netlink.replies(netlink.ROUTE, GETLINK, asked, dump=False)
        vfs = netlink.every(netlink.attributes(message, IFINFO.size).get(VFINFO_LIST, b""), VF_INFO)
        entries = [netlink.attributes(vf)[VF_MAC] for vf in vfs]
    return {netlink.number(entry[:4]): entry[4:10].hex(":") for entry in entries}


def ipv6_enabled(name: str) -> bool:
    return sysfs.read(IPV6_SETTINGS / name / "disable_ipv6") == "0"


def set_vf_mac(uplink: Link, index: int, mac: str) -> None:
    _set(uplink, f"the MAC of VF {index}", vf={"vf": index, "mac": mac})


def set_mtu(link: Link, mtu: int) -> None:
    _set(link, f"MTU {mtu}", mtu=mtu)


def set_up(link: Link, up: bool) -> None:
    _set(link, "the link state", state="up" if up else "down")


def set_master(link: Link, master: Link | None) -> None:
    # A bond takes only members that are down, brings them up itself, and leaves them down on release.
    if master:
        set_up(link, False)
    try:
        _set(link, "the bond", master=master.index if master else 0)
    finally:
        if link.up:
            set_up(link, True)


def announce(link: Link) -> None:
    """Make the kernel send a link event, by setting the device's group to the one that it is in."""
    with route_socket(f"announcing {link.name}") as socket:
        (message,) = socket.link("get", index=link.index)
        socket.link("set", index=link.index, group=message.get_attr("IFLA_GROUP"))


def _set(link: Link, what: str, **attributes: object) -> None:
    with route_socket(f"setting {what} on {link.name}") as socket:
        socket.link("set", index=link.index, **attributes)


def set_address(link: Link, address: str, present: bool) -> None:
    parsed = ip_interface(address)
    with route_socket(f"{'adding' if present else 'removing'} {address} on {link.name}") as socket:
        socket.addr(
            "add" if present else "del", index=link.index, address=str(parsed.ip), prefixlen=parsed.network.prefixlen
        )


def add_bond(name: str, mode: str) -> None:
    with route_socket(f"creating bond {name}") as socket:
        socket.link("add", ifname=name, kind="bond", bond_mode=BOND_MODES.index(mode), bond_miimon=BOND_MONITOR_MS)


def delete(link: Link) -> None:
    with route_socket(f"deleting {link.name}") as socket:
        socket.link("del", index=link.index)


def set_ipv6(link: Link, enabled: bool) -> None:
    sysfs.write(IPV6_SETTINGS / link.name / "disable_ipv6", int(not enabled))
