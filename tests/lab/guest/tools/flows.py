"""Loads flows far faster than OVS could install them here, shaped as OVS shapes them.

flows.py filters COUNT OUTPUT PORT...   flower filters, spread over the ports' ingress qdiscs
flows.py datapath COUNT OUTPUT PORT     flows of the OVS datapath; the ports are its numbers
flows.py churn COUNT OUTPUT PORT        adds and deletes so many more, until killed
flows.py send COUNT STEP                sends a frame on `nic` for every STEPth of the filters
flows.py frames DEVICE HEX...           sends these frames
flows.py installs SECONDS FROM TO PID   times OVS's installing of flows between two namespaces, while that process
                                        is stopped and while it runs, turn by turn

Pause the revalidators first, or they delete what they did not install. With SKIP_HW set, no filter is offloaded.
"""

import functools
import hashlib
import itertools
import json
import os
import signal
import socket
import struct
import sys
import time

from switchdev import netlink
from switchdev.netlink import attribute as attr

NEW_FILTER, DELETE_FILTER, INGRESS, PRIORITY = 44, 45, 0xFFFFFFF2, 1000
REQUEST, CREATE = 0x1, 0x400
IPV4, NESTED, BATCH = b"\x08\x00", 0x8000, 200
TURN = 0.2  # seconds
SHOT, PIPE, STOLEN = 2, 3, 4
BLANK, BLANK_UFID = 0xABCDEF01, b"UFID" * 4
SOURCE, ALL = bytes.fromhex("020000000001"), b"\xff" * 6
PACKET = struct.pack("!2B3H2BH8x", 0x45, 0, 46, 1, 0, 64, 253, 0) + bytes(26)


def u32(value):
    return struct.pack("=I", value)


def destination(number):
    return b"\x02\xf1" + number.to_bytes(4)


def ufid(number):
    return hashlib.md5(u32(number)).digest()


def action(kind, verdict, parameters=b"", options=b"", cookie=b""):
    generic = struct.pack("=IIiii", 0, 0, verdict, 0, 0)
    no_percpu_counters = attr(7, struct.pack("=II", 1, 1))
    body = attr(NESTED | 2, attr(2, generic + parameters) + options)
    return attr(1, kind + b"\0") + body + no_percpu_counters + (attr(6, cookie) if cookie else b"")


def head(index, handle):
    return struct.pack("=B3xiIII", 0, index, handle, INGRESS, PRIORITY << 16 | socket.htons(0x0800))


def stamped(template, number):
    """Building each request anew would take longer than the kernel takes over it."""
    return template.replace(destination(BLANK), destination(number)).replace(BLANK_UFID, ufid(number))


def flower(number, index, output):
    return head(index, number + 1) + stamped(flower_template(number % 10, output), number)


@functools.cache
def flower_template(digit, output):
    """Of ten filters, seven forward, two tag and forward, and one drops."""
    forward = action(b"mirred", STOLEN, struct.pack("=iI", 1, output), cookie=BLANK_UFID)
    if digit < 7:
        actions = [forward]
    elif digit < 9:
        actions = [action(b"vlan", PIPE, u32(2), attr(3, struct.pack("=H", 10))), forward]
    else:
        actions = [action(b"gact", SHOT, cookie=BLANK_UFID)]
    keys = {4: destination(BLANK), 5: ALL, 6: SOURCE, 7: ALL, 8: IPV4, 47: bytes(4), 48: (1).to_bytes(4)}
    options = b"".join(attr(kind, value) for kind, value in keys.items()) + attr(22, u32("SKIP_HW" in os.environ))
    listed = attr(NESTED | 3, b"".join(attr(NESTED | order, each) for order, each in enumerate(actions, 1)))
    return attr(1, b"flower\0") + attr(NESTED | 2, options + listed)


def datapath_template(datapath, port, output):
    key = attr(3, u32(port)) + attr(4, SOURCE + destination(BLANK)) + attr(6, IPV4) + attr(7, bytes(12))
    mask = attr(3, b"\xff" * 4) + attr(4, ALL + ALL) + attr(6, b"\xff\xff") + attr(7, bytes(11) + b"\xff")
    actions = attr(NESTED | 2, attr(NESTED | 3, attr(15, u32(7))) + attr(1, u32(output)))  # sets a packet mark
    body = attr(NESTED | 1, key) + attr(NESTED | 7, mask) + actions + attr(9, BLANK_UFID)
    return bytes([1, 1, 0, 0]) + u32(datapath) + body


def send(protocol, requests):
    """The kernel answers only those that fail."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol) as channel:
        channel.setsockopt(270, 10, 1)
        channel.setsockopt(270, 11, 1)
        messages = (netlink.HEADER.pack(16 + len(body), kind, flags, 0, 0) + body for kind, flags, body in requests)
        while batch := b"".join(itertools.islice(messages, BATCH)):
            channel.send(batch)
            try:
                netlink.split(channel.recv(1 << 16))
            except BlockingIOError:
                continue


def load_filters(count, output, *ports):
    output, *indexes = map(socket.if_nametoindex, (output, *ports))
    bodies = (flower(number, indexes[number // 10 % len(indexes)], output) for number in range(int(count)))
    send(netlink.ROUTE, ((NEW_FILTER, REQUEST | CREATE, body) for body in bodies))


def load_datapath(count, output, port):
    (found,) = netlink.replies(netlink.GENERIC, 16, bytes([3, 1, 0, 0]) + attr(2, b"ovs_flow\0"), dump=False)
    family, datapath = netlink.number(netlink.attributes(found, 4)[1]), socket.if_nametoindex("ovs-system")
    template = datapath_template(datapath, int(port), int(output))
    bodies = (stamped(template, number) for number in range(int(count)))
    send(netlink.GENERIC, ((family, REQUEST | CREATE, body) for body in bodies))


def churn(count, output, port):
    output, index = map(socket.if_nametoindex, (output, port))
    for turn in itertools.count(1000):
        numbers = range(1000 * turn, 1000 * turn + int(count))
        added = [(NEW_FILTER, REQUEST | CREATE, flower(number, index, output)) for number in numbers]
        deleted = [(DELETE_FILTER, REQUEST, head(index, number + 1)) for number in numbers]
        send(netlink.ROUTE, added + deleted)


def send_frames(count, step):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
        wire.bind(("nic", 0))
        for number in range(0, int(count), int(step)):
            wire.send(destination(number) + SOURCE + IPV4 + PACKET)


def send_given(device, *frames):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
        wire.bind((device, 0))
        for frame in frames:
            wire.send(bytes.fromhex(frame).ljust(64, b"\0"))


def wire_in(namespace):
    with open(f"/run/netns/{namespace}") as entry:
        os.setns(entry.fileno(), os.CLONE_NEWNET)
    wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    wire.bind(("nic", 0x0800))
    wire.settimeout(10)
    return wire


def time_installs(seconds, source, target, pid):
    """Each frame has a new source MAC, and OVS passes it on only after it has installed its flow."""
    sender, receiver = wire_in(source), wire_in(target)
    numbers, totals = itertools.count(), {"stopped": [0, 0], "running": [0, 0]}
    try:
        for turn in range(round(int(seconds) / TURN)):
            state = "running" if turn % 2 else "stopped"
            os.kill(int(pid), signal.SIGCONT if turn % 2 else signal.SIGSTOP)
            start = time.monotonic()
            while time.monotonic() < start + TURN:
                sender.send(receiver.getsockname()[4] + destination(next(numbers)) + IPV4 + PACKET)
                receiver.recv(2048)
                totals[state][0] += 1
            totals[state][1] += time.monotonic() - start
    finally:
        os.kill(int(pid), signal.SIGCONT)
    print(json.dumps({state: {"flows": flows, "seconds": took} for state, (flows, took) in totals.items()}))


if __name__ == "__main__":
    commands = {"filters": load_filters, "datapath": load_datapath, "churn": churn, "send": send_frames}
    (commands | {"frames": send_given, "installs": time_installs})[sys.argv[1]](*sys.argv[2:])
