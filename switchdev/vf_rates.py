"""The rates at which VFs may send, in Mbit/s, as `ip link set PF vf N min_tx_rate … max_tx_rate …` sets them."""

import errno
import struct
from typing import NamedTuple

from switchdev import netlink
from switchdev.links import EXT_MASK, FILTER_SKIP_STATS, FILTER_VF, GETLINK, IFINFO, VF_INFO, VFINFO_LIST
from switchdev.model import Link

SETLINK, VF_RATE, NESTED = 19, 6, 0x8000
RATE = struct.Struct("=III")  # VF, minimum, maximum


class Rates(NamedTuple):
    """0 is no guarantee, and no limit."""

    minimum: int = 0
    maximum: int = 0

    def __str__(self) -> str:
        return f"{self.minimum}:{self.maximum}"

    @classmethod
    def parse(cls, text: str) -> "Rates":
        return cls(*map(int, text.split(":")))


def read(uplink: Link) -> dict[int, Rates]:
    request = IFINFO.pack(uplink.index, 0) + netlink.attribute(
        EXT_MASK, struct.pack("=I", FILTER_VF | FILTER_SKIP_STATS)
    )
    with netlink.explained(f"reading the VFs of {uplink.name}"):
        try:
            (message,) = netlink.replies(netlink.ROUTE, GETLINK, request, dump=False)
        except OSError as error:
            if error.errno == errno.ENODEV:  # replaced since it was listed
                return {}
            raise
        vfs = netlink.every(netlink.attributes(message, IFINFO.size).get(VFINFO_LIST, b""), VF_INFO)
        entries = [RATE.unpack(netlink.attributes(vf)[VF_RATE]) for vf in vfs]
    return {index: Rates(minimum, maximum) for index, minimum, maximum in entries}


def write(uplink: Link, index: int, rates: Rates) -> None:
    """Both in one request, since the kernel refuses a minimum above the maximum."""
    vf = netlink.attribute(VF_INFO | NESTED, netlink.attribute(VF_RATE, RATE.pack(index, *rates)))
    request = IFINFO.pack(uplink.index, 0) + netlink.attribute(VFINFO_LIST | NESTED, vf)
    with netlink.explained(f"setting the rates of VF {index} on {uplink.name}"):
        list(netlink.replies(netlink.ROUTE, SETLINK, request, dump=False))
