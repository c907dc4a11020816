"""Finds a policer that every packet of a port meets, as Open vSwitch adds for `ingress_policing_rate`."""

from collections.abc import Sequence

from offload_checks.model.policer import Policer
from offload_checks.tc.actions import VERDICTS, Action

CLASSIFIERS = ("matchall", "basic")
_NAMES = {verdict: name for name, verdict in VERDICTS.items()}


def policer(port: str | None, kind: str, priority: int, in_hw: bool, actions: Sequence[Action]) -> Policer | None:
    """None for a filter that does not police, or that sends packets on to a chain of its own."""
    if not any(action.kind == "police" for action in actions):
        return None
    verdicts = (action.conforming_verdict if action.kind == "police" else action.verdict for action in actions)
    last = next((verdict for verdict in verdicts if verdict != VERDICTS["pipe"]), VERDICTS["pipe"])
    return Policer(port, kind, priority, _NAMES[last], in_hw) if last in _NAMES else None
