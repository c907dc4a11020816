"""Asks the kernel for the datapath's flows. Its dump takes neither the RTNL lock nor any time of ovs-vswitchd's."""

from __future__ import annotations

import errno
import socket
import struct
from array import array
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from offload_checks.datapath import keys
from offload_checks.datapath.actions import actions_text
from offload_checks.datapath.values import Unreadable, u32
from offload_checks.model.flows import cookie_from_ufid
from offload_checks.model.shape import skeleton
from offload_checks.tc.index import Index, Keys, gathered
from offload_checks.tc.layout import UFID_SIZE, Span
from offload_checks.tc.sieve import Sieve, Sifted, Stencil
from ovs_flows.model import DATAPATH
from switchdev import netlink
from switchdev.netlink import attributes, spans

_FAMILY = "ovs_flow"
_HEAD = struct.Struct("=BB2xi")  # the command, its version and the datapath's interface index
_GET, _VERSION = 3, 1
_KEY, _ACTIONS, _STATS, _TCP_FLAGS, _USED, _MASK, _UFID, _PAD = 1, 2, 3, 4, 5, 7, 9, 11
_NEEDED = {_KEY, _ACTIONS, _MASK, _UFID}  # the kernel leaves out actions that are too long for a datagram
_COUNTED = {_STATS, _TCP_FLAGS, _USED, _PAD}
_CACHED = 1 << 12
# Each kind is decoded in Python, which takes several times as long as to have OVS format a flow and to parse that.
MOST_KINDS = 20_000


class Text(NamedTuple):
    in_port: str
    chain: int
    match: str
    actions: str


class Datapath:
    """For one scan. Raises OSError, and Unreadable rather than pass over anything that it does not know."""

    def __init__(self, ports: Mapping[int, str]) -> None:
        self._ports = ports
        self._family = netlink.family_id(_FAMILY)
        self._head = _HEAD.pack(_GET, _VERSION, socket.if_nametoindex(DATAPATH))
        # Flows of many kinds are made of far fewer matches, or of far fewer lists of actions.
        self._outline = lru_cache(_CACHED)(lambda key, mask: _outlined(*_located(key, mask, ports)))
        self._actions = lru_cache(_CACHED)(lambda actions: actions_text(actions, ports))

    def flows(self) -> tuple[Sifted, list[Text | None]]:
        """Every flow once, and the outline of each kind."""
        sieve = Sieve(self._learn)
        for datagram in netlink.datagrams(netlink.GENERIC, self._family, self._head):
            if netlink.split(sieve.add(datagram))[1]:
                break
            if len(sieve.kinds) > MOST_KINDS:
                raise Unreadable("flows of too many kinds")
        return _without_repeats(*sieve.drain()), sieve.kinds

    def exact(self, ufid: str) -> Text | None:
        """None if the flow has gone."""
        request = self._head + netlink.attribute(_UFID, cookie_from_ufid(ufid))
        try:
            message = next(netlink.replies(netlink.GENERIC, self._family, request, dump=False))
        except OSError as error:
            if error.errno == errno.ENOENT:
                return None
            raise
        parts = _parts(message)
        key, mask, actions = (message[slice(*parts[kind])] for kind in (_KEY, _MASK, _ACTIONS))
        return Text(*_located(key, mask, self._ports), self._actions(actions))

    def _learn(self, message: bytes) -> tuple[Stencil, Text]:
        parts = _parts(message)
        addresses = list(keys.varying(message, *parts[_KEY]))
        blanked = bytearray(message)
        for start, end in addresses:
            blanked[start:end] = bytes(end - start)
        key, mask, actions = (bytes(blanked[slice(*parts[kind])]) for kind in (_KEY, _MASK, _ACTIONS))
        varying = sorted([*addresses, *(span for kind, span in parts.items() if kind == _UFID or kind in _COUNTED)])
        stencil = Stencil(len(message), tuple(varying), parts[_UFID][0], counters=parts.get(_STATS, (0, 0))[0])
        return stencil, Text(*self._outline(key, mask), self._actions(actions))


def _located(key: bytes, mask: bytes, ports: Mapping[int, str]) -> tuple[str, int, str]:
    values = attributes(key)
    port = keys.in_port(values.get(keys.IN_PORT), attributes(mask).get(keys.IN_PORT), ports)
    return port, u32(values.get(keys.RECIRC_ID, bytes(4))), keys.match_text(key, mask, ports)


def _outlined(port: str, chain: int, match: str) -> tuple[str, int, str]:
    return port, chain, skeleton(match)


def _parts(message: bytes) -> dict[int, Span]:
    parts = {kind: (start, end) for kind, start, end in spans(message, _HEAD.size, len(message))}
    if odd := (parts.keys() - _COUNTED) ^ _NEEDED:
        raise Unreadable(f"a flow with or without attribute {min(odd)}")
    if any(end - start != UFID_SIZE for kind, (start, end) in parts.items() if kind in (_UFID, _STATS)):
        raise Unreadable("a flow whose UFID or counters have another size")
    return parts


def _without_repeats(flows: Sifted) -> Sifted:
    """A dump resumes by position, so it repeats flows while others are added."""
    index = Index(flows.keys)
    if index.distinct == len(flows.kinds):
        return flows
    rows = array("I", (row - 1 for row in set(index.find(flows.keys))))
    head, tail, handle, *others = (gathered(each, rows) for each in (*flows.keys, *flows[1:]))
    return Sifted(Keys(head, tail, handle), *others)
