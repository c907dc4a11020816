"""The job that puts back what drifted from the config, where that cuts no traffic."""

from __future__ import annotations

import logging
import time
from dataclasses import replace

from agent.bringup.repair import Repair, Survey, find_drift, repair
from agent.bringup.restraints import Restraint
from agent.bringup.steps import Step
from agent.daemon.backoff import Backoff
from agent.daemon.log import Conditions
from agent.daemon.pacing import QUIET_SECONDS
from agent.daemon.settings import Settings
from agent.daemon.state import Drift, Expiring, SharedState, State, Waiting, expiry
from offload_checks.model.sample import Source
from ovs_flows.errors import OvsError
from store.config import Config
from store.errors import ConfigError, LockBusy, StoreError
from switchdev.errors import HostError

RETRY = 3.0
ADVICE: dict[Waiting, str] = {
    "disruptive": "It interrupts traffic, so it is left to `inhw apply`.",
    "needs-apply": "It is left to `inhw apply`.",
    "not-applied": "The last `inhw apply` did not set this up: it had another config, or the port was not inhw's.",
    "no-bridge": "The bridge is gone, and a new one would lack its fail mode and rules, so it is left to `inhw apply`.",
    "not-ours": "Someone else has taken, moved or unplugged it, so it is left alone.",
    "backed-off": "Backing off: the repair fails, or another tool keeps undoing it.",
    "repair-off": "metrics.repair is off, so it is left to `inhw apply`.",
    "config-changed": "The config file has changed, so repairs wait for `systemctl reload inhw`.",
}

logger = logging.getLogger(__name__)


class Repairer:
    def __init__(self, shared: SharedState, settings: Settings) -> None:
        self._shared = shared
        self._settings = settings
        self._backoff = Backoff()
        self._failures = Conditions(logger)
        self._waiting = Conditions(logger)
        self._claimed: frozenset[str] = frozenset()

    def __call__(self) -> float:
        config, began = self._settings.config, time.monotonic()
        if config is None:
            self._shared.change(_without_drift)
            return float("inf")
        try:
            survey = find_drift(config, self._claimed)
            self._claimed = survey.claimed
            steps = self._mend(config, survey)
        except (ConfigError, HostError, OvsError, StoreError) as error:
            return self._report_failure(error, began)
        # The rest has been repaired, but its steps are not the whole drift.
        due = self._report_failure(survey.misfit, began) if survey.misfit else self._report(steps, began)
        retries = (
            self._backoff.pause(_key(step), time.monotonic()) or RETRY
            for step, why in steps
            if why in ("backed-off", "failed", "pending")
        )
        return min([due, *retries])

    def _report(self, steps: list[tuple[Step, Waiting]], began: float) -> float:
        self._failures.update({})
        self._waiting.update(
            {(_key(step), why): f"drift: {step.description}. {ADVICE[why]}" for step, why in steps if why in ADVICE}
        )
        now = time.monotonic()
        drift = Expiring(tuple(Drift(step.kind, step.target, why) for step, why in steps), expiry(now, QUIET_SECONDS))
        self._shared.change(
            lambda state: replace(state.with_reads({"drift": Source(now - began)}, now, QUIET_SECONDS), drift=drift)
        )
        return QUIET_SECONDS

    def _report_failure(self, error: Exception, began: float) -> float:
        failed = Source(time.monotonic() - began, str(error).replace("\n", " "))
        self._failures.update({type(error).__name__: f"cannot compare the host with its config: {failed.error}"})
        self._shared.change(lambda state: state.with_reads({"drift": failed}, began, QUIET_SECONDS))
        if isinstance(error, ConfigError):
            return QUIET_SECONDS
        return min(max(self._shared.state.interval, RETRY), QUIET_SECONDS)

    def _mend(self, config: Config, survey: Survey) -> list[tuple[Step, Waiting]]:
        """Repairs what may be repaired, and gives each other step with the reason that it waits."""
        hold: Waiting | None = None
        if not config.metrics.repair:
            hold = "repair-off"
        elif survey.steps and self._settings.outdated():
            # The operator is changing the set-up, and the old config is no guide to it.
            hold = "config-changed"

        def reason(step: Step, restraint: Restraint | None = None, otherwise: Waiting = "pending") -> Waiting:
            if restraint == "disruptive":
                return restraint
            backed_off = self._backoff.pause(_key(step), time.monotonic())
            return hold or restraint or ("backed-off" if backed_off else otherwise)

        waiting = [(step, reason(step, restraint)) for step, restraint in survey.steps]
        if all(why != "pending" for _, why in waiting):
            return waiting
        try:
            result = repair(config, lambda step: reason(step) == "pending", claimed=self._claimed)
        except LockBusy:
            return waiting
        self._record(result)
        failed = {_key(step) for step, _ in result.failed}
        # After a repair, what is left may have drifted only meanwhile, so it gets another look.
        rest: Waiting = "pending" if result.done or failed else "needs-apply"
        return [
            (step, reason(step, restraint, "failed" if _key(step) in failed else rest))
            for step, restraint in result.survey.steps
        ]

    def _record(self, result: Repair) -> None:
        for step in result.done:
            logger.info("repaired: %s", step.description)
        for step, message in result.failed:
            logger.error("repair failed: %s: %s", step.description, message)
        for key in {*map(_key, result.done), *(_key(step) for step, _ in result.failed)}:
            self._backoff.attempted(key, time.monotonic())
        self._shared.change(
            lambda state: replace(
                state,
                repairs_done=state.repairs_done + len(result.done),
                repairs_failed=state.repairs_failed + len(result.failed),
            )
        )


def _key(step: Step) -> tuple[str, str]:
    return step.kind, step.target


def _without_drift(state: State) -> State:
    sources = {name: source for name, source in state.sources.items() if name != "drift"}
    return replace(state, sources=sources, drift=Expiring())
