"""What `plan`, `apply` and `reset` share: showing a plan, and carrying it out under the lock."""

import contextlib
import signal
from collections.abc import Iterator, Sequence

from agent.bringup import guard
from agent.bringup.converge import Outcome, converge
from agent.bringup.cuts import cuts
from agent.bringup.observe import Observed
from agent.bringup.planner import Plan, draw_up
from agent.bringup.steps import Step
from agent.bringup.summary import summarise
from agent.bringup.writer import Machine
from agent.console.exits import Exit
from agent.console.terminal import complain, show, show_either
from store.config import Config
from store.errors import ConfigError
from store.lock import change_lock
from switchdev import network_reader
from switchdev.network import Network

LOCK_WAIT_SECONDS = 600
NOTHING_TO_DO = "Nothing to do."


def show_plan(
    config: Config, *, early: bool = False, resetting: bool = False, exit_code: bool = False, as_json: bool
) -> Exit:
    host = Machine().observe(with_switch=not early)
    steps = _draw_up(config, host, resetting).steps
    objections = guard.objections(steps, host, _network(steps, host))
    document = {"schema": 1, "steps": [step_json(step) for step in steps], "refusals": objections}
    show_either(as_json, document, plan_lines(steps, objections))
    return Exit.FINDING if exit_code and steps else Exit.FINE


def plan_lines(steps: Sequence[Step], objections: Sequence[str]) -> Iterator[str]:
    for number, (text, disruptive) in enumerate(summarise(steps), 1):
        yield f"{number:3}. {text}{'  [interrupts traffic]' if disruptive else ''}"
    if not steps:
        yield NOTHING_TO_DO
    if objections:
        yield ""
        yield "Refused without --force:"
        yield from (f"  {objection}" for objection in objections)


def change(config: Config, *, early: bool = False, resetting: bool = False, force: bool, as_json: bool) -> Exit:
    def announce(steps: Sequence[Step]) -> None:
        with contextlib.suppress(OSError):
            show([] if as_json else [f"done: {text}" for text, _ in summarise(steps)])

    # A step can cut the very connection that the operator is logged in over. That must not stop the run half-way.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with change_lock(LOCK_WAIT_SECONDS, lambda holder: complain(f"waiting for {holder} to finish")):
        machine = Machine()
        host = machine.observe(with_switch=not early)
        plan = _draw_up(config, host, resetting)
        refusals = [] if force else guard.objections(plan.steps, host, _network(plan.steps, host))
        outcome = Outcome(left=plan.steps) if refusals else converge(config, host, plan, machine, announce)
    show_either(as_json, _outcome_json(outcome, refusals), [] if plan.steps else [NOTHING_TO_DO])
    for line in _trouble(outcome, refusals):
        complain(line)
    return Exit.FINDING if outcome.error or outcome.left else Exit.FINE


def _network(steps: Sequence[Step], host: Observed) -> Network:
    """It takes a look at every process and every route, so it is read only for steps that could harm something."""
    return network_reader.read() if cuts(steps, host) else Network()


def _draw_up(config: Config, host: Observed, resetting: bool) -> Plan:
    plan = draw_up(config, host)
    # More likely a truncated file than a wish to take the host's network down.
    if plan.steps and config.is_empty and not resetting:
        raise ConfigError([f"{config.source}: it names no NIC and no bridge. To undo all that inhw set up: inhw reset"])
    return plan


def _trouble(outcome: Outcome, refusals: Sequence[str]) -> Iterator[str]:
    if refusals:
        yield from refusals
        yield "refused, and nothing was changed. Free or move what is named above, or cut its traffic with --force."
        return
    yield from (f"passed over: {text}" for text in outcome.passed_over)
    yield from (f"still to do: {text}" for text, _ in summarise(outcome.left))
    if outcome.error:
        yield f"failed: {outcome.error}"
        yield from (f"restored: {text}" for text, _ in summarise(outcome.restored))
        yield from (f"NOT restored: {text}" for text in outcome.not_restored)
        yield "rolled back in part." if outcome.not_restored else "rolled back: the host is as it was."


def step_json(step: Step) -> dict[str, object]:
    return {"kind": step.kind, "target": step.target, "description": step.description, "disruptive": step.disruptive}


def _outcome_json(outcome: Outcome, refusals: Sequence[str]) -> dict[str, object]:
    return {
        "schema": 1,
        "steps": [step_json(step) for step in outcome.done],
        "left": [step_json(step) for step in outcome.left],
        "refusals": list(refusals),
        "passed_over": outcome.passed_over,
        "error": outcome.error,
        "restored": [step_json(step) for step in outcome.restored],
        "not_restored": outcome.not_restored,
    }
