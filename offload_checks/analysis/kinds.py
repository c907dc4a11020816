"""Sorts flows into kinds that mean the same at another time, on another host and under another release of OVS.

A kind has less in it than a Shape: no port's name, no mask and no value, and none of the tunnel flags that a release
may add. So traffic that leaves the NIC because of such a detail is still the same kind.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from offload_checks.causes.ports import Port, Ports
from offload_checks.model.flows import Flow, Verdict
from offload_checks.model.shape import IPV4, IPV6, PROTOCOL_NAMES, Shape
from ovs_flows.datapath import terms

_ARP = 0x0806
_ETH_TYPES = {IPV4: "ipv4", IPV6: "ipv6", _ARP: "arp"}
_CT_STATES = ("+new", "+est", "+rel", "+inv")
# Every flow has these keys, or the kind tells of them in other words.
_IMPLIED = {"recirc_id", "in_port", "packet_type", "eth", "eth_type", "ipv4", "ipv6", "arp", "tunnel", "ct_state"}
_PORT_WORDS = {"virtual": "tap or veth", "internal": "internal port", "vf": "VF", "foreign": "other NIC"}


class Kind(NamedTuple):
    source: str  # what the input port is; empty if that is not known
    later_stage: bool
    packet: tuple[str, ...]
    actions: tuple[str, ...]
    targets: tuple[str, ...]  # what the output ports are

    def without_ports(self) -> "Kind":
        return self._replace(source="", targets=("port",) * bool(self.targets))

    def __str__(self) -> str:
        source = f" from {self.source}" * bool(self.source) + " (later stage)" * self.later_stage
        return f"{' '.join(self.packet) or 'any'}{source} -> {', '.join((*self.actions, *self.targets)) or 'drop'}"


@dataclass
class Members:
    """The flows of one kind."""

    flows: int = 0
    steady: bool = False  # some carry traffic that doesn't come and go by its nature, as ARP and floods do
    in_hardware: bool = False  # some are, with no cause
    causes: set[str] = field(default_factory=set)  # those that are findings
    ports: set[str] = field(default_factory=set)

    def __add__(self, other: "Members") -> "Members":
        marks = self.steady or other.steady, self.in_hardware or other.in_hardware
        return Members(self.flows + other.flows, *marks, self.causes | other.causes, self.ports | other.ports)


def carries_traffic(flow: Flow) -> bool:
    return bool(flow.packets if flow.rate is None else flow.rate)


def sort_into_kinds(verdicts: Iterable[Verdict], ports: Ports) -> dict[Kind, Members]:
    """A flow whose match or actions were not read has no kind."""
    known: dict[tuple[object, ...], Kind] = {}
    kinds: dict[Kind, Members] = {}
    for verdict in verdicts:
        flow, cause = verdict.flow, verdict.cause
        if flow.match is None or not flow.is_read:
            continue
        outline, source = flow.outline, _word(ports[flow.in_port])
        if (key := (outline, source, not flow.chain)) not in known:
            known[key] = _kind(Shape(*outline, later_stage=bool(flow.chain)), source, ports)
        members = kinds.get(kind := known[key]) or kinds.setdefault(kind, Members())
        members.flows += flow.count
        members.in_hardware |= flow.place == "hardware" and cause is None
        members.steady |= carries_traffic(flow) and not (cause.expected if cause else "arp" in kind.packet)
        if cause and not cause.expected:
            members.causes.add(cause.id)
        if flow.in_port:
            members.ports.add(flow.in_port)
    return kinds


def _kind(shape: Shape, source: str, ports: Ports) -> Kind:
    targets = sorted({_word(ports[output.port]) or "port" for output in shape.outputs})
    return Kind(source, shape.later_stage, _once(_packet(shape)), _once(_actions(shape)), tuple(targets))


def _once(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(words))


def _word(port: Port) -> str:
    if port.tunnel:
        return f"{port.tunnel.replace('genev', 'geneve')} tunnel"
    return "" if port.kind == "unknown" else _PORT_WORDS.get(port.kind, port.kind)


def _packet(shape: Shape) -> Iterator[str]:
    if shape.decap:
        yield "decap"
    if shape.eth_type is not None:
        yield _ETH_TYPES.get(shape.eth_type, f"eth_type({shape.eth_type:#06x})")
    if shape.protocol is not None:
        yield PROTOCOL_NAMES.get(shape.protocol, f"proto({shape.protocol})")
    if shape.fragment:
        yield "fragment"
    yield from (f"ct{state}" for state in _CT_STATES if state in shape.ct_state)
    yield from (f"{key}-ports" if key in ("tcp", "udp", "sctp") else key for key in sorted(shape.keys - _IMPLIED))


def _actions(shape: Shape) -> Iterator[str]:
    for term in shape.actions:
        if term.name == "set" and term.arguments:
            yield from ("encap" if name == "tunnel" else f"set({name})" for name, _ in terms(term.arguments)[:1])
        elif not shape.is_port(term):
            yield term.name
