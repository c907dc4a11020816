"""A rate limit on a port. Support bundles store these, so a new field needs a default and an old one keeps its name."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from light import record
from offload_checks.model.flows import Flow


@record
class Policer:
    """A filter that limits the rate of all that a port receives."""

    port: str | None
    classifier: str  # "matchall" or "basic"
    priority: int
    conforming: str  # tc's word for what becomes of a packet within the rate; only "continue" goes on to flower
    in_hw: bool = False


def ahead_of_flower(policers: Collection[Policer], flows: Iterable[Flow]) -> list[Policer]:
    """OVS adds no filter of its own at the first priority, so a policer there is ahead of those to come."""
    last: dict[str | None, int] = {}
    for flow in flows if policers else ():
        for port in {flow.in_port, None} if flow.priority and not flow.chain and not flow.egress else ():
            last[port] = max(last.get(port, 0), flow.priority or 0)
    return [policer for policer in policers if policer.priority == 1 or policer.priority < last.get(policer.port, 0)]
