"""Driver statistics, queue sizes and the hw-tc-offload feature, through the ethtool ioctl.

pyroute2's wrapper defines new ctypes classes on every call and decodes names byte by byte, too slow for the
thousands of counters that a daemon reads from each uplink every few seconds.
"""

import errno
import fcntl
import functools
import os
import socket
import struct
from array import array

from switchdev.errors import HostError
from switchdev.model import Queues, TcOffload
from switchdev.netlink import explained, text

SIOCETHTOOL = 0x8946
GDRVINFO, GSTRINGS, GSTATS, GSSET_INFO, GFEATURES, SFEATURES = 0x03, 0x1B, 0x1D, 0x37, 0x3A, 0x3B
STATISTICS, FEATURES = 1, 4
NAME_SIZE = 32
GRINGPARAM, GCHANNELS = 0x10, 0x3C  # each is followed by the command that sets
QUEUE_WORDS = struct.Struct("9I")  # in both: the command, four limits and four values
# Each field of Queues: the command that reads it, and its word in the reply.
QUEUE_FIELDS = {"rx_ring": (GRINGPARAM, 5), "tx_ring": (GRINGPARAM, 8), "channels": (GCHANNELS, 8)}
# The kernel writes as many entries as the driver has by then, whatever the buffer holds, and the number
# grows with the channel count. So the buffer leaves room for a count that changed since we asked.
SPARE_ENTRIES = 16384


def statistics(name: str) -> dict[str, int]:
    """What `ethtool -S` prints; empty where the driver has none."""
    names = _strings(name, STATISTICS)
    if not names:
        return {}
    reply = _ioctl(name, struct.pack("II", GSTATS, len(names)), 8 * (len(names) + SPARE_ENTRIES))
    if struct.unpack_from("I", reply, 4)[0] != len(names):
        raise HostError(f"{name}: its counters changed while they were read. Try again.", errno.EAGAIN)
    return dict(zip(names, struct.unpack_from(f"{len(names)}Q", reply, 8)))


def driver_info(name: str) -> tuple[str, str, str]:
    """The driver's name, its version and the firmware's."""
    driver, version, firmware = struct.unpack_from("32s32s32s", _ioctl(name, struct.pack("I", GDRVINFO), 192), 4)
    return text(driver), text(version), text(firmware)


def tc_offload(name: str) -> TcOffload:
    blocks, block, bit = _tc_offload_position()
    reply = _ioctl(name, struct.pack("II", GFEATURES, blocks), 16 * blocks)
    changeable, _, active, _ = struct.unpack_from("4I", reply, 8 + 16 * block)
    return "on" if active & bit else "off" if changeable & bit else "unsupported"


def set_tc_offload(name: str, enabled: bool) -> None:
    """A driver's refusal is not reported: read the feature back."""
    blocks, block, bit = _tc_offload_position()
    words = [0] * (2 * blocks)
    words[2 * block : 2 * block + 2] = bit, bit if enabled else 0
    _ioctl(name, struct.pack(f"II{len(words)}I", SFEATURES, blocks, *words), 0)


def queues(name: str) -> Queues:
    found = {}
    for field, (command, word) in QUEUE_FIELDS.items():
        try:
            found[field] = _queue_words(name, command)[word] or None
        except HostError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
    return Queues(**found)


def set_queues(name: str, field: str, value: int) -> None:
    command, word = QUEUE_FIELDS[field]
    words = _queue_words(name, command)
    words[0], words[word] = command + 1, value
    _ioctl(name, QUEUE_WORDS.pack(*words), 0)


def _queue_words(name: str, command: int) -> list[int]:
    return list(QUEUE_WORDS.unpack(_ioctl(name, struct.pack("I", command), QUEUE_WORDS.size - 4)))


@functools.cache
def _tc_offload_position() -> tuple[int, int, int]:
    """The number of 32-bit feature blocks, and the block and bit of hw-tc-offload. All devices share them."""
    names = _strings("lo", FEATURES)
    if "hw-tc-offload" not in names:
        raise HostError("this kernel has no hw-tc-offload feature. Offload needs Linux 4.8 or later.")
    block, bit = divmod(names.index("hw-tc-offload"), 32)
    return -(-len(names) // 32), block, 1 << bit


def _strings(name: str, string_set: int) -> tuple[str, ...]:
    present, count = struct.unpack_from("QI", _ioctl(name, struct.pack("IIQ", GSSET_INFO, 0, 1 << string_set), 4), 8)
    if not present or not count:
        return ()
    reply = _ioctl(name, struct.pack("III", GSTRINGS, string_set, count), NAME_SIZE * (count + SPARE_ENTRIES))
    (count,) = struct.unpack_from("I", reply, 8)
    return _names(reply[12 : 12 + NAME_SIZE * count].tobytes())


@functools.lru_cache(8)
def _names(table: bytes) -> tuple[str, ...]:
    """An uplink has hundreds, and all representors have the same."""
    return tuple(text(raw) for (raw,) in struct.iter_unpack(f"{NAME_SIZE}s", table))


def _ioctl(name: str, request: bytes, room: int) -> "array[int]":
    buffer = array("B", [0]) * (len(request) + room)
    buffer[: len(request)] = array("B", request)
    with explained(f"ethtool request on {name}"), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, SIOCETHTOOL, struct.pack("16sP16x", os.fsencode(name), buffer.buffer_info()[0]))
    return buffer
