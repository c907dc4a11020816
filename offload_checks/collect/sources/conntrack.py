"""How many connections there are, and how many the NIC holds."""

from __future__ import annotations

import socket
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from light import regex
from offload_checks.model.census import Census, Phase, Zone, census_entry
from offload_checks.model.host import Connections, Conntrack
from offload_checks.model.shape import PROTOCOL_NAMES
from switchdev import netlink, sysfs
from switchdev.drivers import driver_of
from switchdev.model import Nic

_ENTRY_LIMIT = 10_000
_TABLE = Path("/proc/net/nf_conntrack")
_SIZE = Path("/proc/sys/net/netfilter/nf_conntrack_count")
_GET = 1 << 8 | 1
_ORIGINAL, _STATUS, _TUPLE_PROTOCOL, _PROTOCOL_NUMBER = 1, 3, 2, 1
_PROTOCOL_INFO, _TCP_INFO, _TCP_STATE, _ZONE = 4, 1, 1, 18
_REPLIED, _ASSURED, _OFFERED, _HARDWARE = 1 << 1, 1 << 2, 1 << 14, 1 << 15
_CLOSING_STATES = range(4, 9)  # FIN_WAIT to CLOSE
_CLOSING = regex(r" (?:FIN_WAIT|CLOSE_WAIT|LAST_ACK|TIME_WAIT|CLOSE) ")
# The original direction, without the counters that follow it where accounting is on.
_TUPLE = regex(r"src=\S+ dst=\S+(?: (?:[sd]port|type|code|id|srckey|dstkey)=\S+)*")
_ZONE_NUMBER = regex(r" zone(?:-orig|-reply)?=([0-9]+)")


class Entry(NamedTuple):
    protocol: str
    status: int
    zone: int
    name: int  # the same for as long as this process runs
    closed: bool

    @property
    def phase(self) -> Phase:
        if self.protocol.startswith("icmp"):
            return Phase.ICMP
        if self.closed:
            return Phase.CLOSED
        return Phase.IN_NIC if self.status & _HARDWARE else Phase.WAITING if self.status & _OFFERED else Phase.OTHER


def read_conntrack(nics: Iterable[Nic]) -> tuple[Conntrack, Census] | None:
    """None when the kernel offers no way to list its table."""
    clock = time.monotonic()
    try:
        entries = list(islice(_from_proc() if _TABLE.exists() else _from_netlink(), _ENTRY_LIMIT + 1))
    except OSError:
        return None
    nic_entries = {}
    for nic in nics:
        file = driver_of(nic).conntrack_count_file
        if file and (count := sysfs.read_number(sysfs.ROOT / file.format(nic.pci))) is not None:
            nic_entries[nic.pci] = count
    complete = len(entries) <= _ENTRY_LIMIT
    size = len(entries) if complete else sysfs.read_number(_SIZE) or 0
    return Conntrack(count_connections(entries), complete, nic_entries), take_census(entries, size, clock)


def take_census(entries: Sequence[Entry], size: int, clock: float) -> Census:
    """The table is in the order of a hash, so its first entries are a fair sample of all `size`."""
    zones: defaultdict[int, list[int]] = defaultdict(list)
    for entry in entries:
        zones[entry.zone].append(census_entry(entry.name, entry.phase))
    scale = max(size / (len(entries) or 1), 1.0)
    return Census(clock, tuple(Zone(zone, tuple(each)) for zone, each in zones.items()), scale)


def count_connections(entries: Iterable[Entry]) -> dict[str, Connections]:
    counts: dict[str, Counter[str]] = {}
    for protocol, status, *_ in entries:
        counts.setdefault(protocol, Counter()).update(
            total=1,
            hardware=int(bool(status & _HARDWARE)),
            unreplied=int(not status & _REPLIED),
            unassured=int(not status & _ASSURED),
            unreplied_hardware=int(status & (_REPLIED | _HARDWARE) == _HARDWARE),
        )
    return {protocol: Connections(**count) for protocol, count in counts.items()}


def parse_entry(line: str) -> Entry:
    status = 0 if "[UNREPLIED]" in line else _REPLIED
    if "[HW_OFFLOAD]" in line:
        status |= _HARDWARE
    elif "[OFFLOAD]" in line:
        status |= _OFFERED
    # An offload mark is printed in place of [ASSURED].
    if "[ASSURED]" in line or ("OFFLOAD]" in line and status & _REPLIED):
        status |= _ASSURED
    protocol, original, zone = line.split()[2], _TUPLE.search(line), _ZONE_NUMBER.search(line)
    name = hash((protocol, original and original[0]))
    return Entry(protocol, status, int(zone[1]) if zone else 0, name, _CLOSING.search(line) is not None)


def _from_proc() -> Iterator[Entry]:
    with _TABLE.open(errors="replace") as lines:
        yield from map(parse_entry, lines)


def _from_netlink() -> Iterator[Entry]:
    for message in netlink.replies(netlink.NETFILTER, _GET, bytes([socket.AF_UNSPEC, 0, 0, 0])):
        entry = netlink.attributes(message, 4)
        protocol = netlink.attributes(netlink.attributes(entry.get(_ORIGINAL, b"")).get(_TUPLE_PROTOCOL, b""))
        number = netlink.number(protocol.get(_PROTOCOL_NUMBER, b""))
        tcp = netlink.attributes(netlink.attributes(entry.get(_PROTOCOL_INFO, b"")).get(_TCP_INFO, b""))
        status, zone = (int.from_bytes(entry.get(key, b""), "big") for key in (_STATUS, _ZONE))
        closed = netlink.number(tcp.get(_TCP_STATE, b"")) in _CLOSING_STATES
        yield Entry(PROTOCOL_NAMES.get(number, "unknown"), status, zone, hash(bytes(entry.get(_ORIGINAL, b""))), closed)
