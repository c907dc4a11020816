"""Steps as lines of text, with one line for a step that repeats for several VFs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from agent.bringup.observe import REPRESENTOR
from agent.bringup.steps import Step
from ovs_flows.changes import PortSpec
from switchdev.representors import parse_function


def summarise(steps: Sequence[Step]) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it interrupts traffic. Only steps that are taken together share a line."""
    for _, run in groupby(steps, lambda step: step.kind):
        alike: dict[object, list[tuple[int, Step]]] = {}
        for place, step in enumerate(run):
            vfs, index = _vf_of(step)
            alike.setdefault((vfs or place, step.describe(step), step.disruptive), []).append((index, step))
        for (_, step), *others in alike.values():
            vfs, index = _vf_of(step)
            target = f"{vfs} {_ranges([index, *dict(others)])}" if others else step.target
            yield f"{target}: {step.describe(step)}", step.disruptive


def _vf_of(step: Step) -> tuple[str | None, int]:
    """A name for the step's device and its like on the same PF, and the index of its VF."""
    pci, index, role, name = step.key.pci, step.key.vf, step.key.role, step.key.function
    port = step.after or step.before
    if isinstance(port, PortSpec) and port.source:
        pci, _, name = port.source.partition("/")
        index, role = int(name) if name.isdecimal() else None, REPRESENTOR
    if (function := parse_function(name)) and function.number is not None:
        return f"{pci} representors of {function.title.rpartition(' ')[0]}s", function.number
    return (None, 0) if index is None else (f"{pci} {'representors of VFs' if role == REPRESENTOR else 'VFs'}", index)


def _ranges(numbers: list[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in runs)
