"""Drift, and the part of it that can be repaired without cutting traffic."""

from collections.abc import Callable
from dataclasses import dataclass, field

from agent.bringup.draft import configured
from agent.bringup.executor import Run, StepFailed
from agent.bringup.observe import Observed
from agent.bringup.planner import plan
from agent.bringup.resolve import resolve
from agent.bringup.settings import current, setting_of
from agent.bringup.steps import ABSENT, DATABASE_KINDS, Kind, Step
from agent.bringup.writer import Machine
from store.config import Config
from store.lock import change_lock


@dataclass(frozen=True)
class Repair:
    done: list[Step] = field(default_factory=list)
    failed: list[tuple[Step, str]] = field(default_factory=list)
    left: list[Step] = field(default_factory=list)


def find_drift(config: Config) -> list[Step]:
    return plan(config, Machine().observe(with_switch=True))


def repair(config: Config, allowed: Callable[[Step], bool], machine: Machine | None = None) -> Repair:
    """Raises LockBusy at once if another process is changing the host."""
    machine = machine or Machine()
    with change_lock(wait=0):
        run = Run(machine.observe(with_switch=True), machine)
        steps = plan(config, run.host)
        chosen = [step for step in repairable(config, run.host, steps) if allowed(step)]
        failed = []
        # A setting stands or falls alone. The database's go together, with the work that they call for.
        database = [step for step in chosen if step.kind in (*DATABASE_KINDS, Kind.OVS_PURGE)]
        before = [[step] for step in chosen if step not in database and step.before is not ABSENT]
        after = [[step] for step in chosen if step not in database and step.before is ABSENT]
        for group in (*before, database, *after):
            try:
                run.perform(group)
            except StepFailed as failure:
                failed.append((failure.step, failure.reason))
        return Repair(run.done, failed, plan(config, run.look(with_switch=True)) if chosen else steps)


def repairable(config: Config, host: Observed, steps: list[Step]) -> list[Step]:
    """The steps that only put back what the config names. Nothing is removed, and no VF or eswitch is touched."""
    if not host.journal.applied:
        return []
    kept = configured(resolve(config, host))
    # An option that needs a restart would be set and not yet in force, which hides the drift.
    restart = any(step.kind == Kind.OVS_RESTART for step in steps)
    new_bridges = {step.key.name for step in steps if step.kind == Kind.BRIDGE and step.after}

    def is_safe(step: Step) -> bool:
        if step.disruptive or not step.after or (restart and step.kind == Kind.OVS_OPTION):
            return False
        if step.kind == Kind.PORT:
            has_device = step.key.name in host.inventory.link
            return has_device or any(tunnel.name == step.key.name for tunnel in config.tunnels)
        if setting_of(step.kind).repairable and step.key in kept:
            present = current(host, step.key) is not ABSENT and step.before is not ABSENT
            return (present or step.key.name in new_bridges) and not awaits_removal(step)
        return step.kind in (Kind.BRIDGE, Kind.OVS_PURGE)

    def awaits_removal(step: Step) -> bool:
        """An address that is moving must leave its old place first."""
        return step.kind == Kind.ADDRESS and any(other.kind == Kind.ADDRESS and not other.after for other in steps)

    return [step for step in steps if is_safe(step)]
