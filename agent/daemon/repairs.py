"""The job that puts back what drifted from the config, where that cuts no traffic."""

import logging
import time
from dataclasses import replace

from agent.bringup.repair import Repair, find_drift, repair
from agent.bringup.steps import Step
from agent.daemon.backoff import Backoff
from agent.daemon.log import Conditions
from agent.daemon.settings import Settings
from agent.daemon.state import Drift, Expiring, SharedState, State, Waiting, expiry
from offload_checks.model.sample import Source
from ovs_flows.errors import OvsError
from store.config import Config
from store.errors import ConfigError, LockBusy, StoreError
from switchdev.errors import HostError

# Events bring each look forward. This catches what makes none, such as a devlink parameter.
PERIOD = 60.0
RETRY = 3.0
ADVICE: dict[Waiting, str] = {
    "disruptive": "It interrupts traffic, so it is left to `inhw apply`.",
    "needs-apply": "It is left to `inhw apply`.",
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

    def __call__(self) -> float:
        config, began = self._settings.config, time.monotonic()
        if config is None:
            self._shared.change(_without_drift)
            return float("inf")
        try:
            steps = self._mend(config, find_drift(config))
        except (ConfigError, HostError, OvsError, StoreError) as error:
            failed = Source(time.monotonic() - began, str(error).replace("\n", " "))
            self._failures.update({type(error).__name__: f"cannot compare the host with its config: {failed.error}"})
            self._shared.change(lambda state: state.with_reads({"drift": failed}, began, PERIOD))
            return PERIOD if isinstance(error, ConfigError) else min(max(self._shared.state.interval, RETRY), PERIOD)
        self._failures.update({})
        self._waiting.update(
            {(_key(step), why): f"drift: {step.description}. {ADVICE[why]}" for step, why in steps if why in ADVICE}
        )
        now = time.monotonic()
        drift = Expiring(tuple(Drift(step.kind, step.target, why) for step, why in steps), expiry(now, PERIOD))
        self._shared.change(
            lambda state: replace(state.with_reads({"drift": Source(now - began)}, now, PERIOD), drift=drift)
        )
        retries = (
            self._backoff.pause(_key(step), now) or RETRY
            for step, why in steps
            if why in ("backed-off", "failed", "pending")
        )
        return min([PERIOD, *retries])

    def _mend(self, config: Config, steps: list[Step]) -> list[tuple[Step, Waiting]]:
        """Repairs what may be repaired, and gives each other step with the reason that it waits."""
        hold: Waiting | None = None
        if not config.metrics.repair:
            hold = "repair-off"
        elif steps and self._settings.outdated():
            # `inhw apply` may have brought the host to the new file, which the old config would now undo.
            hold = "config-changed"

        def reason(step: Step, otherwise: Waiting = "pending") -> Waiting:
            if step.disruptive:
                return "disruptive"
            return hold or ("backed-off" if self._backoff.pause(_key(step), time.monotonic()) else otherwise)

        if all(reason(step) != "pending" for step in steps):
            return [(step, reason(step)) for step in steps]
        try:
            result = repair(config, lambda step: reason(step) == "pending")
        except LockBusy:
            return [(step, reason(step)) for step in steps]
        self._record(result)
        if not result.done and not result.failed:
            return [(step, reason(step, "needs-apply")) for step in result.left]
        # What is left may have drifted only meanwhile, so it gets another look.
        failed = {_key(step) for step, _ in result.failed}
        return [(step, reason(step, "failed" if _key(step) in failed else "pending")) for step in result.left]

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
