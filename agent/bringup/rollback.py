"""Rolling back beyond a run's own steps: what others had on the devices, and a run of another process."""

from collections.abc import Sequence
from dataclasses import replace

from agent.bringup.checkpoint import Checkpoint, Phase, SavedStep
from agent.bringup.executor import Run
from agent.bringup.losses import describe, losses, lost_in_undoing
from agent.bringup.observe import Observed
from agent.bringup.steps import Step
from agent.bringup.writer import Machine
from ovs_flows.errors import OvsError
from switchdev.errors import HostError
from switchdev.network import Address, Device, Network, Route
from switchdev.put_back import put_back

FAILURES_NAMED = 20


def at_risk(steps: Sequence[Step], host: Observed, network: Network) -> Network:
    """Only what the steps can cut is put back. Anything else that goes missing meanwhile was removed by its owner."""
    cut = (loss.thing for loss in losses(steps, host, network))
    things = dict.fromkeys((*cut, *lost_in_undoing(steps, host, network)))
    return Network(
        tuple(each for each in things if isinstance(each, Device)),
        tuple(each for each in things if isinstance(each, Address)),
        tuple(each for each in things if isinstance(each, Route)),
    )


def restore_others(risk: Network, before: Network) -> tuple[list[str], list[str]]:
    """Return what was put back, and what could not be."""
    if risk == Network():
        return [], []
    try:
        back, lost = put_back(risk, before)
    except HostError as error:
        return [], [f"others' devices, addresses and routes: {error}"]
    failures = [f"{describe(thing, before)}: {why}" for thing, why in lost.items()]
    if len(failures) > FAILURES_NAMED + 1:
        failures[FAILURES_NAMED:] = [f"{len(failures) - FAILURES_NAMED:,} more devices, addresses and routes"]
    return [describe(thing, before) for thing in back], failures


def roll_back(checkpoint: Checkpoint, machine: Machine) -> Checkpoint:
    """The caller holds the change lock. A rollback that was itself cut short can be taken again."""
    try:
        host = machine.observe(with_switch=checkpoint.vswitchd_pid is not None)
    except OvsError:  # its steps are reported as not restored, and the kernel's still can be
        host = machine.observe(with_switch=False)
    # A journal of 0.1.0 doesn't say what was applied, so the service would take the change's config for it.
    journal = replace(checkpoint.journal, applied_values=checkpoint.journal.applied_values or ())
    start = replace(host, journal=journal, vswitchd_pid=checkpoint.vswitchd_pid, offloading=checkpoint.offloading)
    restored, lost = Run.resumed(host, machine, start, [saved.step for saved in checkpoint.undo]).roll_back()
    back, failures = restore_others(checkpoint.at_risk, checkpoint.network)
    return replace(
        checkpoint,
        phase=Phase.ROLLED_BACK,
        restored=tuple(map(SavedStep.of, restored)),
        put_back=tuple(back),
        not_restored=(*lost, *failures),
    )
