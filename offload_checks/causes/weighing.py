"""Weighs each log line against the flows that were saved with it."""

from collections.abc import Collection, Sequence
from typing import Literal

from offload_checks.causes.messages import LAYERS, Message
from offload_checks.causes.ports import Ports
from offload_checks.causes.subject import Subject
from offload_checks.model.flows import Verdict
from offload_checks.model.host import HostState
from offload_checks.model.shape import Shape

# explained: it is about flows that are reported with a cause.
# routine: healthy hosts print it too.
# harmless: one card refused a filter that another took.
# outdated: the port that it names now has all its flows in hardware.
# open: it reports a fault, and no flow shows it.
Weight = Literal["explained", "routine", "harmless", "outdated", "open"]


def weigh(messages: Sequence[Message], verdicts: Sequence[Verdict], whole: bool) -> dict[Message, Weight]:
    """`whole` says that the dump would show a flow that is in software."""
    if not messages:
        return {}
    quoted = "\n".join({verdict.cause.evidence for verdict in verdicts if verdict.cause})
    refused, offloaded = _subjects(verdicts)
    devices = {verdict.flow.in_port for verdict in verdicts if verdict.flow.in_port}

    def weight(message: Message) -> Weight:
        if message.text in quoted:
            return "explained"
        if message.routine:
            return "routine"
        if any(message.fits(subject, devices) for subject in refused):
            return "explained"
        return _beside_offloaded_flows(message, offloaded, devices, whole)

    return {message: weight(message) for message in messages}


def _beside_offloaded_flows(
    message: Message, offloaded: list[Subject], devices: Collection[str], whole: bool
) -> Weight:
    alike = [
        each for each in offloaded if message.needs - LAYERS <= each.traits and message.names_its_ports(each, devices)
    ]
    # The kernel offers the filters of tunnels and internal ports to every card.
    shared = any(each.shape.decap or each.source.kind in ("tunnel", "internal") for each in alike)
    if message.any_card and shared and (whole or message.output):
        return "harmless"
    named = any(each.source.name == message.port or each.shape.decap for each in alike) if message.port else False
    return "outdated" if whole and named else "open"


def _subjects(verdicts: Sequence[Verdict]) -> tuple[list[Subject], list[Subject]]:
    """One for each shape of flow: those that are in software for a fault, and those that are in hardware."""
    host = HostState()
    ports = Ports(host)
    kinds = {
        (flow.place == "hardware", flow.outline, bool(flow.chain), flow.in_port, flow.layer)
        for flow, cause in ((verdict.flow, verdict.cause) for verdict in verdicts)
        if flow.place == "hardware" or (cause and not cause.expected)
    }
    subjects: tuple[list[Subject], list[Subject]] = [], []
    for in_hardware, outline, later, port, layer in kinds:
        subjects[in_hardware].append(Subject(Shape(*outline, later), ports[port], layer, None, (), ports, host, None))
    return subjects
