"""The two frames that the host makes up for a VM."""

import struct
from ipaddress import IPv6Address

SHORTEST_FRAME = 60
ICMPV6, ECHO_REQUEST = 58, 128
# Locally administered, and the source of nothing that reaches a bridge's learning.
PROBER_MAC = bytes.fromhex("02696e687700")
PROBER_ADDRESS = IPv6Address("fe80::69:6eff:fe68:7700")
ALL_NODES_MAC = bytes.fromhex("333300000001")
ALL_NODES = IPv6Address("ff02::1")


def announcement(mac: str) -> bytes:
    """A RARP request from the VM, as QEMU sends after a migration: it teaches switches where the MAC is."""
    address = bytes.fromhex(mac.replace(":", ""))
    body = struct.pack("!HHBBH6s4x6s4x", 1, 0x0800, 6, 4, 3, address, address)
    return (b"\xff" * 6 + address + b"\x80\x35" + body).ljust(SHORTEST_FRAME, b"\0")


def probe() -> bytes:
    """A ping to all IPv6 nodes, which draws a frame from a guest without knowing any of its addresses."""
    addresses = PROBER_ADDRESS.packed + ALL_NODES.packed
    total = sum(struct.unpack("!16H", addresses)) + 8 + ICMPV6 + (ECHO_REQUEST << 8)
    echo = struct.pack("!BxH4x", ECHO_REQUEST, -total % 0xFFFF)
    header = struct.pack("!IHBB", 6 << 28, len(echo), ICMPV6, 1)
    return ALL_NODES_MAC + PROBER_MAC + b"\x86\xdd" + header + addresses + echo
