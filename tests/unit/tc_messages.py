"""Filters, laid out as the kernel lays them out."""

import struct

from switchdev import netlink
from switchdev.netlink import attribute as attr

COOKIE = bytes.fromhex("00112233445566778899aabbccddeeff")
SKIP_HW, IN_HW, NOT_IN_HW = 1, 4, 8


def u32(value):
    return struct.pack("=I", value)


def counter(kind, size, packets, wide=True):
    basic = attr(kind, struct.pack("=QI4x", size, packets % 2**32))
    return basic + (attr(6, b"") + attr(8, struct.pack("=Q", packets)) if wide and packets >> 32 else b"")


def action(kind="mirred", packets=0, hardware=0, size=0, cookie=COOKIE, options=None, wide=True):
    statistics = counter(1, size, packets, wide) + counter(7, 0, hardware, wide) + attr(3, bytes(20))
    parts = attr(1, kind.encode() + b"\0") + attr(4, statistics) + (attr(6, cookie) if cookie else b"")
    return parts + (attr(2, options) if options else b"")


def flower(*actions, handle=1, priority=2, chain=0, flags=IN_HW, kind="flower", keys=None):
    listed = b"".join(attr(order, each) for order, each in enumerate(actions, 1))
    options = b"".join(attr(*each) for each in (keys or {}).items())
    options += (attr(22, u32(flags)) if flags else b"") + attr(3, listed)
    head = struct.pack("=B3xiIII", 0, 7, handle, 0xFFFFFFF2, priority << 16 | 8)
    return head + attr(1, kind.encode() + b"\0") + attr(11, u32(chain)) + (attr(0x8002, options) if actions else b"")


def framed(kind, body):
    return netlink.HEADER.pack(16 + len(body), kind, 2, 1, 0) + body


def datagram(messages):
    return b"".join(framed(44, message) for message in messages)


DONE = framed(3, bytes(4))


def parameters(verdict=4, *more, index=1):
    """An action's struct: tc_gen, and then its own fields."""
    return struct.pack(f"=IIiii{len(more)}I", index, 0, verdict, 1, 1, *more)


def redirect(port=1, index=1, **counters):
    return action(options=attr(2, parameters(4, 1, port, index=index)) + attr(1, u32(index) * 8), **counters)


def other(kind, *options, cookie=None):
    return action(kind, cookie=cookie, options=b"".join(attr(*each) for each in options))


def pedit(*edits):
    keys = b"".join(bytes.fromhex(kept + value) + u32(offset) + bytes(12) for _, offset, kept, value in edits)
    headers = b"".join(attr(6, attr(1, struct.pack("=H", header))) for header, *_ in edits)
    return other("pedit", (5, headers), (4, parameters(3, len(edits)) + keys))


def length_check(jump, verdict=3):
    return other("police", (1, struct.pack("=5I36x", 1, verdict, 0, 0, 1400)), (5, u32(jump)), cookie=COOKIE)
