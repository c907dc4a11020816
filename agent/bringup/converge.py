"""One whole change to the host: plan it, take the steps, and roll them back if one fails."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from agent.bringup.applied import applied_values
from agent.bringup.draft import configured
from agent.bringup.executor import FAULTS, OnDone, Run, StepFailed
from agent.bringup.external_vfs import is_left_alone
from agent.bringup.functions import awaited_values
from agent.bringup.mode_change import without_pending
from agent.bringup.observe import Observed
from agent.bringup.planner import Plan, draw_up
from agent.bringup.resolve import resolve
from agent.bringup.steps import Step
from agent.bringup.writer import Machine
from store.config import Config
from store.errors import ConfigError


@dataclass(frozen=True)
class Outcome:
    done: list[Step] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # optional steps that failed
    left: list[Step] = field(default_factory=list)  # where the host still differs, though no step failed
    error: str | None = None
    restored: list[Step] = field(default_factory=list)
    not_restored: list[str] = field(default_factory=list)


def converge(config: Config, host: Observed, plan: Plan, machine: Machine, on_done: OnDone) -> Outcome:
    """Take the plan's steps. The caller holds the change lock."""
    run, whole = Run(host, machine, on_done), host.switch is not None
    try:
        _begin(run, config, changing=bool(plan.steps))
        run.perform(plan.nics)
        if whole:
            run.perform(draw_up(config, run.look(whole)).rest if plan.nics else plan.rest)
        run.record(without_pending(run.host.journal))
        run.perform(plan.vfs)
        left = draw_up(config, run.look(whole)).steps if plan.steps else []
        if whole:
            _finish(run, config, matches=not left)
    except (StepFailed, ConfigError, KeyboardInterrupt, *FAULTS) as error:
        restored, lost = run.roll_back()
        return Outcome(run.done, error=str(error) or "interrupted", restored=restored, not_restored=lost)
    return Outcome(run.done, [str(failure) for failure in run.passed_over], left)


def _begin(run: Run, config: Config, changing: bool) -> None:
    """A run that is killed leaves the host between two configs, and the service must not push it towards either."""
    journal = run.host.journal
    names = {wanted.device: nic.pci for wanted, nic in resolve(config, run.host).nics if wanted.device != nic.pci}
    run.record(replace(journal, aliases=journal.aliases | names, applied=journal.applied and not changing))


def _finish(run: Run, config: Config, matches: bool) -> None:
    """Once the host matches, what the config doesn't name has been restored, and can be forgotten."""
    resolved = resolve(config, run.host)
    kept, named = configured(resolved), {nic.device for nic in config.nics}
    values = None if config.is_empty else (*applied_values(kept, run.host), *awaited_values(resolved, run.host))
    external = tuple(sorted(resolved.external))
    journal = replace(run.host.journal, applied=not config.is_empty, applied_values=values, external_vfs=external)
    if matches:
        changes = tuple(c for c in journal.changes if c.key in kept or is_left_alone(c.key, resolved, run.host))
        journal = replace(
            journal, changes=changes, aliases={n: pci for n, pci in journal.aliases.items() if n in named}
        )
    run.record(journal)
