"""How many connections there are, and how many the NIC holds."""

import socket
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from offload_checks.model.host import Connections, Conntrack
from offload_checks.model.shape import PROTOCOL_NAMES
from switchdev import netlink, sysfs
from switchdev.drivers import driver_of
from switchdev.model import Nic

_ENTRY_LIMIT = 10_000
_TABLE = Path("/proc/net/nf_conntrack")
_GET = 1 << 8 | 1
_ORIGINAL, _STATUS, _TUPLE_PROTOCOL, _PROTOCOL_NUMBER = 1, 3, 2, 1
_REPLIED, _ASSURED, _HARDWARE = 1 << 1, 1 << 2, 1 << 15

Entry = tuple[str, int]  # protocol and status bits


def read_conntrack(nics: Iterable[Nic]) -> Conntrack | None:
    """None when the kernel offers no way to list its table."""
    try:
        entries = list(islice(_from_proc() if _TABLE.exists() else _from_netlink(), _ENTRY_LIMIT + 1))
    except OSError:
        return None
    nic_entries = {}
    for nic in nics:
        file = driver_of(nic).conntrack_count_file
        if file and (count := sysfs.read_number(sysfs.ROOT / file.format(nic.pci))) is not None:
            nic_entries[nic.pci] = count
    return Conntrack(count_connections(entries), len(entries) <= _ENTRY_LIMIT, nic_entries)


def count_connections(entries: Iterable[Entry]) -> dict[str, Connections]:
    counts: dict[str, Counter[str]] = {}
    for protocol, status in entries:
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
    # An offload mark is printed in place of [ASSURED].
    if "[ASSURED]" in line or ("OFFLOAD]" in line and status & _REPLIED):
        status |= _ASSURED
    return line.split()[2], status


def _from_proc() -> Iterator[Entry]:
    with _TABLE.open(errors="replace") as lines:
        yield from map(parse_entry, lines)


def _from_netlink() -> Iterator[Entry]:
    for message in netlink.replies(netlink.NETFILTER, _GET, bytes([socket.AF_UNSPEC, 0, 0, 0])):
        entry = netlink.attributes(message, 4)
        protocol = netlink.attributes(netlink.attributes(entry.get(_ORIGINAL, b"")).get(_TUPLE_PROTOCOL, b""))
        number = netlink.number(protocol.get(_PROTOCOL_NUMBER, b""))
        yield PROTOCOL_NAMES.get(number, "unknown"), int.from_bytes(entry.get(_STATUS, b""), "big")
