"""Subfunctions, and the functions of the host that a DPU serves. Others make them, so they come and go."""

from collections.abc import Iterator, Sequence

from agent.bringup.applied import Applied, port_value
from agent.bringup.observe import Observed, link_of, nic_of
from agent.bringup.resolve import Resolved
from agent.bringup.steps import Kind, Step
from agent.bringup.wanted_ports import wanted_ports
from ovs_flows.changes import PortSpec
from store.journal import Key
from switchdev.model import Function, Nic

AWAITED = "awaited"


def awaited_values(resolved: Resolved, host: Observed) -> Iterator[Applied]:
    """For the journal: the ports that `apply` leaves to the service. A DPU is up long before its host makes VFs."""
    for port in wanted_ports(resolved):
        if port.device.function and link_of(host, port.device) is None:
            yield from (port_value(None, port.spec), (Key(AWAITED, name=port.spec.source), True))


def is_new(port: PortSpec, host: Observed) -> bool:
    """Whether the function has appeared since the last `apply`, and inhw has yet to set its link up."""
    pci, _, function = port.source.partition("/")
    raised = (change.key for change in host.journal.changes if change.key.kind == Kind.LINK_UP)
    awaited = (Key(AWAITED, name=port.source), True) in (host.journal.applied_values or ())
    return awaited and not any((key.pci, key.function) == (pci, function) for key in raised)


def functions_in_use(steps: Sequence[Step], host: Observed) -> Iterator[str]:
    """What a function does can't be seen from its representor, so one whose link is up is taken to be in use."""
    threats: dict[tuple[str, Function], Step] = {}
    for step in steps:
        for nic, function in _cut_by(step, host):
            threats.setdefault((nic.pci, function), step)
    for (pci, function), step in threats.items():
        if (link := host.inventory.link.get(function.representor)) and link.up:
            yield f"{function.title} on {pci} may be in use: {link.name} is up. Step: {step.description}"


def _cut_by(step: Step, host: Observed) -> list[tuple[Nic, Function]]:
    if step.kind == Kind.OVS_RESTART:
        bridged = host.switch.interface if host.switch else {}
        return [(nic, each) for nic in host.inventory.nics for each in nic.functions if each.representor in bridged]
    if (nic := nic_of(host, step.key)) is None:
        return []
    if step.kind == Kind.VF_COUNT:  # mlx5 of Linux 6.1 gives a DPU's own VFs the vports of the host's
        return [(nic, each) for each in nic.functions if each.remote and each.kind == "vf"]
    return [(nic, each) for each in nic.functions] if step.kind == Kind.ESWITCH_MODE else []
