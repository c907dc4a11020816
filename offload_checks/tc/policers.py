"""Finds a policer that every packet of a port meets, as Open vSwitch adds for `ingress_policing_rate`."""

from __future__ import annotations

import socket
from collections.abc import Iterable, Iterator, Sequence

from offload_checks.model.policer import Policer
from offload_checks.model.shape import IPV4, IPV6
from offload_checks.tc.actions import VERDICTS, Action, decode_actions
from offload_checks.tc.layout import TCA_CHAIN, TCA_KIND, TCA_OPTIONS, TCMSG
from switchdev import netlink
from switchdev.netlink import attributes, number, text

_ACTIONS = {"matchall": 2, "basic": 3}  # the attribute that lists a classifier's actions
CLASSIFIERS = tuple(_ACTIONS)
_MATCHALL_FLAGS, _SKIP_SW, _IN_HW = 3, 2, 4
_BASIC_MATCHES = 2
EVERY_PROTOCOL = 3  # ETH_P_ALL
_NAMES = {verdict: name for name, verdict in VERDICTS.items()}


def policer(
    port: str | None, kind: str, priority: int, protocol: int, actions: Sequence[Action], *, in_hw: bool, skip_sw: bool
) -> Policer | None:
    """None for a filter that does not police IP on the CPU, or that sends packets on to a chain of its own."""
    if skip_sw or protocol not in (EVERY_PROTOCOL, IPV4, IPV6) or not any(each.kind == "police" for each in actions):
        return None
    verdicts = (action.conforming_verdict if action.kind == "police" else action.verdict for action in actions)
    last = next((verdict for verdict in verdicts if verdict != VERDICTS["pipe"]), VERDICTS["pipe"])
    return Policer(port, kind, priority, _NAMES[last], in_hw) if last in _NAMES else None


def noting_policers(datagrams: Iterable[bytes], port: str, found: set[Policer]) -> Iterator[bytes]:
    """Pass on the datagrams of a full dump, and add their policers to `found`. Raises OSError."""
    for datagram in datagrams:
        if any(kind.encode() in datagram for kind in CLASSIFIERS):
            found.update(filter(None, (_decode(message, port) for message in netlink.split(datagram)[0])))
        yield datagram


def _decode(message: bytes, port: str) -> Policer | None:
    top = attributes(message, TCMSG.size)
    kind = text(top.get(TCA_KIND, b""))
    if kind not in CLASSIFIERS or number(top.get(TCA_CHAIN, b"")):
        return None
    options = attributes(top.get(TCA_OPTIONS, b""))
    if kind == "basic" and _BASIC_MATCHES in options:
        return None
    flags = number(options.get(_MATCHALL_FLAGS, b"")) if kind == "matchall" else 0
    priority, protocol = divmod(TCMSG.unpack_from(message)[-1], 1 << 16)
    actions = decode_actions(options.get(_ACTIONS[kind], b""), str)
    in_hw, skip_sw = bool(flags & _IN_HW), bool(flags & _SKIP_SW)
    return policer(port, kind, priority, socket.ntohs(protocol), actions, in_hw=in_hw, skip_sw=skip_sw)
