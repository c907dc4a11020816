"""What a flow does with conntrack. Unlike a Shape, this keeps the zones' numbers."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from light import regex
from offload_checks.model.flows import Flow
from offload_checks.model.shape import ICMP, ICMPV6, Shape
from ovs_flows.datapath import number, terms

_STATE = regex(r"ct_state\([^()]*\)")
_PROTOCOL = regex(r"ipv[46]\([^()]*proto=([0-9]{1,3})[,)]")
_ECHO_REQUEST = regex(r"icmp\(type=8[,)]|icmpv6\(type=128[,)]")


class Tracking(NamedTuple):
    state: frozenset[str]  # the flags that it matches, each with its sign
    protocol: int | None
    zones: tuple[int, ...]  # of its ct actions, in order
    commits: frozenset[int]
    drops: bool

    @property
    def icmp(self) -> bool:
        return self.protocol in (ICMP, ICMPV6)


def tracking(flow: Flow) -> Tracking:
    match = flow.match or ""
    state, protocol = _STATE.search(match), _PROTOCOL.search(match)
    return Tracking(
        _flags(state[0] if state else ""),
        int(protocol[1]) if protocol else None,
        *_effects(flow.actions or ""),
    )


def answers_ping(flow: Flow) -> bool:
    """As an OVN router does. No datapath can rewrite an ICMP type, so each request goes up to ovs-vswitchd."""
    return "slow_path(action" in (flow.actions or "") and _ECHO_REQUEST.search(flow.match or "") is not None


@lru_cache(256)
def _flags(state: str) -> frozenset[str]:
    return Shape(state, "", later_stage=True).ct_state


@lru_cache(4096)
def _effects(actions: str) -> tuple[tuple[int, ...], frozenset[int], bool]:
    shape = Shape("", actions, later_stage=True)
    calls = [dict(terms(term.arguments)) for term in shape.actions if term.name == "ct"]
    zones = tuple(number(options.get("zone")) or 0 for options in calls)
    commits = frozenset(zone for zone, each in zip(zones, calls) if {"commit", "force_commit"} & each.keys())
    return zones, commits, bool(shape.actions) and not shape.outputs and "recirc" not in shape.names
