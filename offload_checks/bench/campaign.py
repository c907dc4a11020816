"""A whole benchmark: the proof that the path is offloaded, each frame size with offload on and off, and new flows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from offload_checks.bench import pktgen, trials
from offload_checks.bench.search import Goal, Rates, Trial, find_rates
from offload_checks.selftest.choice import Wish
from offload_checks.selftest.features import FEATURES, NEW_FLOWS, Feature
from offload_checks.selftest.judge import Row
from offload_checks.selftest.proof import prove
from offload_checks.selftest.rig import Rig, Say, Subject, set_up
from switchdev.errors import HostError

_ANSWER_SECONDS = 30
_WARM_UP = 10


@dataclass(frozen=True)
class Plan:
    feature: Feature
    sizes: tuple[int, ...]
    modes: tuple[bool, ...]  # whether offload is on
    seconds: float
    flows: int
    threads: int
    peer_seconds: float
    goal: Goal


@dataclass(frozen=True)
class Case:
    size: int
    offload: bool
    rates: Rates


@dataclass(frozen=True)
class Benchmark:
    subject: Subject
    plan: Plan
    proof: Row | None  # None when only "offload off" was asked for
    cases: tuple[Case, ...]
    new_flows: trials.FlowRate | None


def run(wish: Wish, plan: Plan, say: Say) -> Benchmark:
    """A path that is not proved to be offloaded gets no figures for "offload on"."""
    pktgen.load()
    feature = plan.feature
    with set_up(wish, [feature, feature.twin(), NEW_FLOWS], say) as rig:
        if feature.name in rig.missing:
            raise HostError(rig.missing[feature.name])
        proof = None
        if True in plan.modes:
            with rig.echo.answering():
                (proof,) = prove(rig, [feature], plan.peer_seconds, say)
        offloaded = proof is not None and proof.result == "pass"
        if proof and not proof.delivered:
            return Benchmark(rig.subject, plan, proof, (), None)
        generator = pktgen.Generator(rig.sender.namespace, rig.sender.netdev.name, plan.threads)
        cases = tuple(_cases(rig, generator, plan, [mode for mode in plan.modes if offloaded or not mode], say))
        if feature.is_tunnel:
            rig.echo.say_done([feature.twin() if False in plan.modes else feature])
        flow_rate = None
        if offloaded and plan.flows:
            say(f"offloading {plan.flows:,} new flows")
            flow_rate = trials.new_flows(rig, generator, plan.flows, plan.goal.max_rate)
        return Benchmark(rig.subject, plan, proof, cases, flow_rate)


def serve(wish: Wish, peer_seconds: float, say: Say) -> bool:
    """Receive the peer's tunnel benchmark, with offload on throughout. Return whether the peer finished."""
    tunnels = [feature for feature in FEATURES.values() if feature.is_tunnel]
    with set_up(wish, [*tunnels, *(each.twin(on_cpu=False) for each in tunnels)], say) as rig, rig.echo.answering():
        for name, reason in rig.missing.items():
            say(f"{name} is not available: {reason}")
        say(f"answering {wish.peer} until it is done, or silent for {peer_seconds:g} s")
        return rig.echo.wait_for_peer(peer_seconds)


def _cases(rig: Rig, generator: pktgen.Generator, plan: Plan, modes: list[bool], say: Say) -> Iterator[Case]:
    def measure(feature: Feature, size: int, label: str, rate: int | None) -> Trial:
        trial = trials.run_trial(rig, generator, feature, size, plan.seconds, rate)
        say(f"{label}: {trial.offered:,.0f} pps, lost {trial.lost:,} of {trial.sent:,}")
        return trial

    done = 0
    for offload in modes:
        feature = plan.feature if offload else plan.feature.twin()
        with rig.echo.answering():
            if not rig.echo.reach(feature, plan.peer_seconds if feature.is_tunnel else _ANSWER_SECONDS):
                raise HostError(f"{feature.name}: no packet gets through. Find out why with: inhw selftest")
            rig.echo.exchange([feature], _WARM_UP)
        for size in plan.sizes:
            done += 1
            label = f"[{done}/{len(modes) * len(plan.sizes)}] {size} bytes, offload {'on' if offload else 'off'}"
            yield Case(size, offload, find_rates(partial(measure, feature, size, label), plan.goal))
