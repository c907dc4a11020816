"""The plan for as much of a config as fits the host. `apply` refuses the whole config where the service must go on."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, fields, replace
from typing import Any, Union

from agent.bringup.observe import Observed, needed
from agent.bringup.planner import plan
from agent.bringup.resolve import resolve
from agent.bringup.settings import current
from agent.bringup.steps import Kind, Step
from ovs_flows.changes import PortSpec, is_ours, serves_as
from ovs_flows.model import Port
from store.config import Config
from store.errors import ConfigError
from switchdev.errors import HostError

Misfit = Union[ConfigError, HostError]


@dataclass(frozen=True)
class Comparison:
    config: Config  # without the entries that don't fit, such as a NIC that is missing
    steps: list[Step]  # with a misfit, these also undo the entries that were left out
    misfit: Misfit | None = None


def compare(config: Config, host: Observed) -> Comparison:
    misfit = _misfit(config, host)
    fitting = _fitting(config, host) if misfit else config
    try:
        steps = plan(fitting, host)
    except ConfigError:
        steps = _past_conflicts(fitting, host)
    return Comparison(fitting, steps, misfit)


def _misfit(config: Config, host: Observed) -> Misfit | None:
    try:
        resolve(config, host)
    except (ConfigError, HostError) as error:
        return error
    return None


def _fitting(config: Config, host: Observed) -> Config:
    tables = {each.name: value for each in fields(config) if isinstance(value := getattr(config, each.name), tuple)}
    fitting = _with(config, dict.fromkeys(tables, ()))
    for name, entries in tables.items():
        # Some entries fit only together, as the ports of a multiport eswitch do.
        if not _misfit(whole := _with(fitting, {name: entries}), host):
            fitting = whole
            continue
        for entry in entries:
            if not _misfit(larger := _with(fitting, {name: (*getattr(fitting, name), entry)}), host):
                fitting = larger
    return fitting


def _with(config: Config, tables: dict[str, Any]) -> Config:
    return replace(config, **tables)


def _past_conflicts(config: Config, host: Observed) -> list[Step]:
    """The plan as if nobody else's port were in the way. The step for such a port starts from what is there."""
    conflicts = {
        step.key.name
        for step in plan(config, _without_ports(host, needed(host.switch).interface))
        if isinstance(step.after, PortSpec)
        and isinstance(found := current(host, step.key), PortSpec)
        and not serves_as(found, step.after)
    }
    return [
        replace(step, before=current(host, step.key)) if step.kind == Kind.PORT and step.key.name in conflicts else step
        for step in plan(config, _without_ports(host, conflicts))
    ]


def _without_ports(host: Observed, interfaces: Container[str | None]) -> Observed:
    """inhw's own ports stay."""

    def stays(port: Port) -> bool:
        return is_ours(port) or not any(interface.name in interfaces for interface in port.interfaces)

    switch = needed(host.switch)
    bridges = tuple(replace(bridge, ports=tuple(filter(stays, bridge.ports))) for bridge in switch.bridges)
    return replace(host, switch=replace(switch, bridges=bridges))
