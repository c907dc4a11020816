"""The UDP ports that a NIC knows to be tunnels, as `ethtool --show-tunnels` lists them."""

import errno
import struct
from collections.abc import Iterable

from offload_checks.model.host import UdpTunnelPort
from switchdev import netlink
from switchdev.errors import HostError
from switchdev.model import Link

_TUNNEL_INFO_GET, _NESTED_HEADER, _DEVICE_INDEX = 28, 0x8001, 1
_UDP_PORTS, _TABLE, _ENTRY, _PORT, _TYPE = 2, 1, 3, 1, 2
_TYPES = {0: "vxlan", 1: "geneve", 2: "vxlan-gpe"}
_NO_TABLE = (errno.EOPNOTSUPP, errno.ENOENT, errno.ENODEV)


def read_udp_tunnel_ports(uplinks: Iterable[Link]) -> dict[str, tuple[UdpTunnelPort, ...]]:
    """An uplink whose driver or kernel keeps no such table is left out."""
    tables = {}
    for link in uplinks:
        try:
            device = netlink.attribute(_DEVICE_INDEX, struct.pack("=I", link.index))
            replies = netlink.generic("ethtool", _TUNNEL_INFO_GET, netlink.attribute(_NESTED_HEADER, device))
            tables[link.name] = _entries(b"".join(reply.get(_UDP_PORTS, b"") for reply in replies))
        except OSError as error:
            if error.errno not in _NO_TABLE:
                raise HostError(
                    f"{link.name}: could not read its UDP tunnel ports: {error.strerror}. "
                    f"Try `ethtool --show-tunnels {link.name}`.",
                    error.errno,
                ) from error
    return tables


def _entries(tables: bytes) -> tuple[UdpTunnelPort, ...]:
    entries = [
        netlink.attributes(raw) for table in netlink.every(tables, _TABLE) for raw in netlink.every(table, _ENTRY)
    ]
    return tuple(
        UdpTunnelPort(_TYPES.get(netlink.number(entry[_TYPE]), "other"), int.from_bytes(entry[_PORT], "big"))
        for entry in entries
        if _TYPE in entry and _PORT in entry
    )
