"""Asks the kernel for qdiscs and filters."""

from __future__ import annotations

import errno
import socket
import struct
from collections.abc import Iterator

from offload_checks.model.host import Qdisc
from offload_checks.model.policer import Policer
from offload_checks.model.sample import Hook
from offload_checks.tc import batches, native
from offload_checks.tc.datagrams import Dump, Sorter
from offload_checks.tc.flower import HookFilters
from offload_checks.tc.hooks import address, decode_qdiscs
from offload_checks.tc.layout import TCA_CHAIN, TCMSG
from offload_checks.tc.native_rows import RowReader
from offload_checks.tc.policers import noting_policers
from offload_checks.tc.table import Rows
from switchdev import netlink
from switchdev.errors import HostError

_GETQDISC, _GETTFILTER, _GETCHAIN = 38, 46, 102
_CAPACITIES = range(32000, 14000, -3000)  # of a datagram, in each try at a dump
_TERSE = netlink.attribute(15, struct.pack("=II", 1, 1))


def read_qdiscs() -> tuple[dict[str, Qdisc], dict[str, int]]:
    """Every device's ingress or clsact qdisc, and its interface index.

    Devices that OVS does not know are included: that is where orphaned filters are.
    """
    try:
        qdiscs = decode_qdiscs(netlink.replies(netlink.ROUTE, _GETQDISC, bytes(TCMSG.size)))
        names = {index: name for index, name in socket.if_nameindex() if index in qdiscs}
    except OSError as error:
        raise HostError(f"could not list qdiscs: {error.strerror}. Try `tc qdisc show`.", error.errno) from error
    return {name: qdiscs[index] for index, name in names.items()}, {name: index for index, name in names.items()}


def read_filters(hook: Hook, *, terse: bool = True) -> HookFilters:
    """A device that has vanished has no filters."""
    try:
        filters = HookFilters(hook)
        dump = dump_filters(hook, terse=terse, policers=filters.policers)
        filters.add(decode(dump, terse))
        for priority in dump.matchall_priorities if terse and not hook.egress else ():
            filters.add(decode(dump_filters(hook, 0, priority, terse=False, policers=filters.policers), terse=False))
        # A chain that is dumped alone is safe from what happens in the others.
        for chain in _chains(hook) if dump.torn else ():
            _read_chain(filters, hook, chain, terse)
        return filters
    except OSError as error:
        # Only flower can dump tersely. Any other classifier but matchall ends the dump with EMSGSIZE.
        if terse and error.errno in (errno.EMSGSIZE, errno.EINVAL, errno.EOPNOTSUPP):
            return read_filters(hook, terse=False)
        side = "egress" if hook.egress else "ingress"
        raise HostError(
            f"{hook.port}: could not dump its filters: {error.strerror}. Try `tc filter show dev {hook.port} {side}`.",
            error.errno,
        ) from error


def decode(dump: Dump, terse: bool) -> Iterator[Rows]:
    in_c = native.library() if terse else None
    return dump.through(RowReader(in_c)) if in_c else batches.rows_of(dump.through(Sorter()))


def _chains(hook: Hook) -> list[int]:
    replies = netlink.replies(netlink.ROUTE, _GETCHAIN, address(hook))
    return [netlink.number(netlink.attributes(each, TCMSG.size).get(TCA_CHAIN, b"")) for each in replies]


def _read_chain(filters: HookFilters, hook: Hook, chain: int, terse: bool) -> None:
    for capacity in _CAPACITIES[1:]:
        dump = dump_filters(hook, chain, terse=terse, capacity=capacity, policers=filters.policers)
        filters.add(decode(dump, terse))
        if not dump.torn:
            return
    raise OSError(errno.EAGAIN, "its priorities come and go too fast for the kernel to dump them whole")


def dump_filters(
    hook: Hook,
    chain: int | None = None,
    priority: int = 0,
    *,
    terse: bool,
    capacity: int = _CAPACITIES[0],
    policers: set[Policer] | None = None,
) -> Dump:
    """The policers of an ingress are added to `policers` as a full dump is read."""
    request = address(hook, chain, priority) + _TERSE * terse
    datagrams = netlink.datagrams(netlink.ROUTE, _GETTFILTER, request, capacity=capacity)
    if policers is None or terse or hook.egress:
        return Dump(datagrams, capacity)
    return Dump(noting_policers(datagrams, hook.port, policers), capacity)


def read_filter(hook: Hook, chain: int, priority: int, handle: int, tries: int = 3) -> bytes | None:
    """One filter in full, or None if it has gone. Raises OSError."""
    try:
        request = address(hook, chain, priority, handle)
        return next(netlink.replies(netlink.ROUTE, _GETTFILTER, request, dump=False), None)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV):
            return None
        if error.errno != errno.EINVAL or tries == 1:
            raise
    # EINVAL can mean that its chain went with it. Any other refusal must not pass for a flow that has expired.
    return read_filter(hook, chain, priority, handle, tries - 1) if chain in _chains(hook) else None
