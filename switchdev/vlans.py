"""802.1Q devices on top of other devices."""

import errno
from collections.abc import Iterable

from switchdev import netlink
from switchdev.iproute import route_socket
from switchdev.links import GETLINK, IFINFO, INFO_DATA, LINKINFO
from switchdev.model import Link

VLAN_ID, VLAN_PROTOCOL = 1, 5
DOT1Q = b"\x81\x00"


def read_ids(links: Iterable[Link]) -> dict[str, int]:
    """By the name of each VLAN device among these links."""
    found = {}
    for link in (link for link in links if link.kind == "vlan"):
        with netlink.explained(f"reading the VLAN of {link.name}"):
            try:
                (message,) = netlink.replies(netlink.ROUTE, GETLINK, IFINFO.pack(link.index, 0), dump=False)
            except OSError as error:
                if error.errno == errno.ENODEV:  # deleted since it was listed
                    continue
                raise
            info = netlink.attributes(netlink.attributes(message, IFINFO.size)[LINKINFO])
            data = netlink.attributes(info[INFO_DATA])
        if data[VLAN_PROTOCOL] == DOT1Q:
            found[link.name] = netlink.number(data[VLAN_ID])
    return found


def add(name: str, lower: Link, vlan: int) -> None:
    with route_socket(f"creating {name} on {lower.name}") as socket:
        socket.link("add", ifname=name, kind="vlan", link=lower.index, vlan_id=vlan)
