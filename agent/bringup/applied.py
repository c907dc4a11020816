"""What the last `apply` left in place as inhw's own. The service puts back nothing else, whatever its config says."""

from __future__ import annotations

from dataclasses import fields

from agent.bringup.observe import Observed
from agent.bringup.settings import setting_of
from agent.bringup.steps import Kind, Step
from ovs_flows.changes import PortSpec, is_ours, spec_of
from store.journal import Key, Value

Applied = tuple[Key, Value]


def applied_values(wanted: dict[Key, Value], host: Observed) -> tuple[Applied, ...]:
    """For the journal, once the host has been brought to a config that has these settings."""
    values: list[Applied] = [(key, value) for key, value in wanted.items() if value and setting_of(key.kind).repairable]
    if switch := host.switch:
        ours = (name for name, (bridge, port) in switch.port.items() if is_ours(port) and name != bridge.name)
        values += [port_value(name, spec) for name in ours if (spec := spec_of(switch, name))]
    return tuple(values)


def was_applied(step: Step, host: Observed) -> bool:
    """A journal of 0.1.0 lists no values, and only says that some config was applied."""
    if (values := host.journal.applied_values) is None:
        return True
    if isinstance(step.after, PortSpec):
        return port_value(step.key.name, step.after) in values
    return (step.key, step.after) in values


def port_value(name: str | None, spec: PortSpec) -> Applied:
    """A representor can come back under another name. Unset fields are left out, so that a release can add one."""
    given = (f"{each.name}={value}" for each in fields(spec) if each.compare and (value := getattr(spec, each.name)))
    return Key(Kind.PORT, name=spec.source or name), " ".join(given)
