"""Runs the features on a rig, in rounds, until each has its row."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from offload_checks.collect import extack
from offload_checks.collect.scan import take_sample
from offload_checks.selftest.features import Feature
from offload_checks.selftest.judge import Ports, Row, judge
from offload_checks.selftest.rig import Rig, Say
from switchdev.errors import HostError

REQUESTS = 50
_WARM_UP = 5
_FIRST_ANSWER_SECONDS = 10
# mlx5 refreshes a rule's counters once a second.
_COUNTER_SECONDS = 3
# Conntrack offers a UDP connection's answers to the NIC only once it is two seconds old.
_PATIENCE_SECONDS = 15
_FEWEST_ROUNDS = 3


def prove(rig: Rig, features: Sequence[Feature], peer_seconds: float, say: Say) -> list[Row]:
    """Call it while the rig's echo is answering."""
    rows = {
        each: Row(each.name, "untested", reason=rig.missing[each.name]) for each in features if each.name in rig.missing
    }
    messages = _first_packets(rig, [each for each in features if each not in rows], peer_seconds, say)
    for feature in features:
        if feature not in rows and feature not in messages:
            reason = (
                f"no answer from {rig.subject.peer}. Run the same command there with this host's address as --peer, "
                "and let UDP ports 4789 and 6081 and GRE through both firewalls."
            )
            rows[feature] = Row(feature.name, "untested", reason=reason)
    pending, rounds, deadline = list(messages), 0, time.monotonic() + _PATIENCE_SECONDS
    while pending and (rounds < _FEWEST_ROUNDS or time.monotonic() < deadline):
        say(f"counting {', '.join(feature.name for feature in pending)}")
        rows |= _round(rig, {feature: messages[feature] for feature in pending})
        pending, rounds = [feature for feature in pending if not rows[feature].final], rounds + 1
    return [rows[feature] for feature in features]


def _first_packets(rig: Rig, features: list[Feature], peer_seconds: float, say: Say) -> dict[Feature, list[str]]:
    """Make each feature's flows in turn, and keep the driver's refusals. A tunnel that stays silent is left out."""
    messages = {}
    with ExitStack() as stack:
        try:
            tracer = stack.enter_context(extack.tracing())
        except HostError:
            tracer = None
            say("the kernel's tracer is not available, so causes lack the driver's own words")
        for feature in features:
            seconds: float = _FIRST_ANSWER_SECONDS
            if feature.is_tunnel and peer_seconds:
                say(f"waiting up to {peer_seconds:g} s for {rig.subject.peer}")
                seconds, peer_seconds = peer_seconds, 0
            if answered := rig.echo.reach(feature, seconds):
                rig.echo.exchange([feature], _WARM_UP)
            if tracer:
                tracer.listen(0)
            if answered or not feature.is_tunnel:
                messages[feature] = list(tracer.messages) if tracer else []
            if tracer:
                tracer.messages.clear()
    return messages


def _round(rig: Rig, messages: dict[Feature, list[str]]) -> dict[Feature, Row]:
    ports = Ports(rig.subject.sender, rig.subject.receiver)
    sample = partial(take_sample, all_text=True, aggregate=False, read_inventory=lambda: rig.inventory)
    rig.echo.exchange(list(messages), _WARM_UP)
    before = sample()
    traffic = rig.echo.exchange(list(messages), REQUESTS)
    deadline = time.monotonic() + _COUNTER_SECONDS
    while True:
        after = sample(before)
        rows = {each: judge(each, ports, traffic[each], before, after, messages[each]) for each in messages}
        if after.clock > deadline or all(row.final or row.cause for row in rows.values()):
            return rows
        time.sleep(0.25)
