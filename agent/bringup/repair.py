"""Finding drift, and repairing the part of it that nothing speaks against."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from agent.bringup import checkpoint
from agent.bringup.comparison import Misfit, compare
from agent.bringup.cuts import cuts
from agent.bringup.executor import Run, StepFailed
from agent.bringup.losses import losses
from agent.bringup.observe import Observed
from agent.bringup.restraints import Restraint, Restraints, claimed_ports
from agent.bringup.settings import current, setting_of
from agent.bringup.steps import Kind, Step
from agent.bringup.writer import Machine
from store.config import Config
from store.lock import change_lock
from switchdev import network_reader

Failures = list[tuple[Step, str]]


@dataclass(frozen=True)
class Survey:
    steps: list[tuple[Step, Restraint | None]]
    misfit: Misfit | None = None  # why a part of the config could not be compared with the host
    claimed: frozenset[str] = frozenset()  # to be passed to the next look


@dataclass(frozen=True)
class Repair:
    done: list[Step]
    failed: Failures
    survey: Survey  # of the host afterwards

    @property
    def left(self) -> list[Step]:
        return [step for step, _ in self.survey.steps]


def find_drift(config: Config, claimed: frozenset[str] = frozenset()) -> Survey:
    return _survey(config, Machine().observe(with_switch=True), claimed)


def repair(
    config: Config,
    allowed: Callable[[Step], bool],
    machine: Machine | None = None,
    claimed: frozenset[str] = frozenset(),
) -> Repair:
    """Raises LockBusy at once if another process is changing the host, or a change awaits confirmation."""
    machine = machine or Machine()
    with change_lock(wait=0):
        checkpoint.refuse_if_pending()
        run = Run(machine.observe(with_switch=True), machine)
        survey = _survey(config, run.host, claimed)
        chosen = [step for step, restraint in survey.steps if restraint is None and allowed(step)]
        failed = [failure for group in _groups(chosen, run.host) for failure in _perform(run, group)]
        if chosen:
            survey = _survey(config, run.look(with_switch=True), survey.claimed)
        return Repair(run.done, failed, survey)


def _survey(config: Config, host: Observed, claimed: frozenset[str]) -> Survey:
    comparison, claimed = compare(config, host), claimed_ports(host, claimed)
    restraints = Restraints(comparison, host, claimed)
    steps = [(step, restraints.on(step)) for step in comparison.steps if restraints.is_drift(step)]
    harmful = _harmful([step for step, restraint in steps if restraint is None], host)
    return Survey([(step, "not-ours" if step in harmful else why) for step, why in steps], comparison.misfit, claimed)


def _harmful(steps: list[Step], host: Observed) -> list[Step]:
    """Those that `apply` would refuse, such as a port whose device has gained a route, or a VLAN in a container."""
    if not (cutting := [step for step in steps if cuts([step], host)]):
        return []
    network = network_reader.read()
    return [step for step in cutting if losses([step], host, network)]


def _groups(steps: list[Step], host: Observed) -> Iterator[list[Step]]:
    """A setting stands or falls alone. Options go with the flush that they call for, and ports in one transaction."""
    options = [step for step in steps if step.kind in (Kind.OVS_OPTION, Kind.OVS_PURGE)]
    ports = [step for step in steps if step.kind == Kind.PORT]
    yield from ([step] for step in steps if step.kind not in (Kind.OVS_OPTION, Kind.OVS_PURGE, Kind.PORT))
    if host.journal.purge_owed or any(step.kind == Kind.OVS_OPTION for step in options):
        yield options
    yield ports


def _perform(run: Run, group: list[Step]) -> Failures:
    try:
        run.perform(group)
    except StepFailed as failure:
        if len(group) == 1 or failure.step.kind != Kind.PORT:
            return [(failure.step, failure.reason)]
        return _one_by_one(run, group)
    return []


def _one_by_one(run: Run, ports: list[Step]) -> Failures:
    """One bad port fails the transaction, or only its read-back. Either way it must not cost the others theirs."""
    failed = []
    host = run.look(with_switch=True)
    for step in ports:
        if not step.is_met_by(current(host, step.key)):
            failed += _perform(run, [step])
        elif fault := setting_of(step.kind).verify(host, step):
            failed.append((step, fault))
        else:
            run.done.append(step)
    return failed
