"""What `plan`, `apply`, `reset` and `confirm` share: showing a plan, and carrying it out under the lock."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace

from agent.bringup import checkpoint, confirmation, guard, rollback
from agent.bringup.checkpoint import Phase
from agent.bringup.converge import Outcome, converge
from agent.bringup.cuts import cuts
from agent.bringup.executor import OnDone
from agent.bringup.observe import Observed
from agent.bringup.outcome import Ending, ending_json, step_json, trouble_lines
from agent.bringup.planner import Plan, draw_up
from agent.bringup.steps import Kind, Step
from agent.bringup.summary import summarise
from agent.bringup.writer import Machine
from agent.console.exits import Exit
from agent.console.terminal import complain, show, show_either
from ovs_flows.errors import OvsError
from store import journal
from store.config import Config
from store.errors import ConfigError
from store.lock import change_lock
from switchdev import network_reader
from switchdev.errors import HostError
from switchdev.network import Network

LOCK_WAIT_SECONDS = 600
NOTHING_TO_DO = "Nothing to do."
CONFIRMED = "Confirmed: the change stays."
NOT_WAITING = {
    None: "no change is waiting to be confirmed.",
    Phase.CONFIRMED: "no change is waiting to be confirmed. The last one has been confirmed already.",
    Phase.APPLYING: "the change is still being applied. Confirm it when its steps are done.",
    Phase.ROLLING_BACK: "too late: the change is being rolled back.",
}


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


def change(
    config: Config,
    *,
    early: bool = False,
    resetting: bool = False,
    force: bool,
    confirm_within: int | None = None,
    as_json: bool,
) -> Exit:
    def announce(steps: Sequence[Step]) -> None:
        with contextlib.suppress(OSError):
            show([] if as_json else [f"done: {text}" for text, _ in summarise(steps)])

    # A step can cut the very connection that the operator is logged in over. That must not stop the run half-way.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    checkpoint.refuse_if_pending()
    with change_lock(LOCK_WAIT_SECONDS, lambda holder: complain(f"waiting for {holder} to finish")):
        checkpoint.refuse_if_pending()
        machine = Machine()
        host = machine.observe(with_switch=not early)
        plan = _draw_up(config, host, resetting)
        if not resetting:
            host = replace(host, journal=replace(host.journal, restart_command=config.ovs.restart_command))
        ending = _carry_out(config, host, plan, machine, announce, force, confirm_within if plan.steps else None)
    lines = [] if plan.steps else [NOTHING_TO_DO]
    if confirm_within and plan.steps and not (ending.refusals or ending.outcome.error):
        # What fell short is told before the question, since it bears on the answer.
        _complain(ending)
        ending = ending.after(confirmation.await_verdict(confirm_within))
        show_either(as_json, ending_json(ending), [CONFIRMED] if ending.confirmed else [])
        _complain(replace(ending, outcome=replace(ending.outcome, passed_over=[], left=[])))
    else:
        show_either(as_json, ending_json(ending), lines)
        _complain(ending)
    return Exit.FINDING if ending.outcome.error or ending.outcome.left else Exit.FINE


def _carry_out(
    config: Config, host: Observed, plan: Plan, machine: Machine, announce: OnDone, force: bool, seconds: int | None
) -> Ending:
    try:
        network = _network(plan.steps, host)
    except HostError:
        # --force asks for no protection, unless it also asks for a way back.
        if not force or seconds:
            raise
        network = Network()
    if not force and (refusals := guard.objections(plan.steps, host, network)):
        return Ending(Outcome(left=plan.steps), refusals)
    if any(step.kind == Kind.OVS_RESTART for step in plan.steps):
        try:
            machine.restart_command(host.journal.restart_command)
        except OvsError as error:
            return Ending(Outcome(left=plan.steps, error=str(error)))
    if host.journal.restart_command != journal.load().restart_command:
        machine.save(host.journal)
    at_risk = rollback.at_risk(plan.steps, host, network)
    checkpoint.discard()
    if seconds:
        confirmation.begin(host, network, at_risk)
    outcome = converge(config, host, plan, machine, announce)
    if outcome.error:
        back, lost = rollback.restore_others(at_risk, network)
        checkpoint.discard()
        return Ending(replace(outcome, not_restored=[*outcome.not_restored, *lost]), put_back=back)
    if seconds:
        confirmation.start_waiting(seconds)
    return Ending(outcome)


def confirm(as_json: bool) -> Exit:
    found = confirmation.confirm()
    if found and found.phase is Phase.WAITING:
        ending = Ending(confirmed=True)
    elif found and found.phase is Phase.ROLLED_BACK:
        complain("too late: the change has been rolled back.")
        _complain(ending := Ending().after(found))
    else:
        complain(why := NOT_WAITING[found.phase if found else None])
        ending = Ending(Outcome(error=why), confirmed=False)
    show_either(as_json, ending_json(ending), [CONFIRMED] if ending.confirmed else [])
    return Exit.FINE if ending.confirmed else Exit.FINDING


def _network(steps: Sequence[Step], host: Observed) -> Network:
    """It takes a look at every process and every route, so it is read only for steps that could harm something."""
    matters = cuts(steps, host) or any(step.kind == Kind.ADDRESS for step in steps)
    return network_reader.read() if matters else Network()


def _draw_up(config: Config, host: Observed, resetting: bool) -> Plan:
    plan = draw_up(config, host)
    # More likely a truncated file than a wish to take the host's network down.
    if plan.steps and config.is_empty and not resetting:
        raise ConfigError([f"{config.source}: it names no NIC and no bridge. To undo all that inhw set up: inhw reset"])
    return plan


def _complain(ending: Ending) -> None:
    for line in trouble_lines(ending):
        complain(line)
