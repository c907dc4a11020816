"""Why packets reach the CPU although their filter is in the NIC."""

from __future__ import annotations

from collections.abc import Iterator

from offload_checks.causes import path_rules
from offload_checks.causes.packet_rules import NEW_CONNECTIONS
from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue
from offload_checks.model.flows import Flow
from offload_checks.model.host import Connections, HostState
from offload_checks.model.shape import GRE, PROTOCOL_NAMES, TCP, UDP

_MOST_PER_HANDSHAKE = 4  # packets a second. Most hosts have some half-open connection, which explains no stream.


def streams(flow: Flow, host: HostState) -> bool:
    """Whether more of its packets reach the CPU than the host's half-open connections can account for."""
    tcp = host.conntrack.protocols.get("tcp") if host.conntrack else None
    return tcp is not None and (flow.software_rate or 0) > tcp.unassured * _MOST_PER_HANDSHAKE


def inevitable(subject: Subject, protocol: int | None = None) -> Iterator[Clue]:
    """What needs no counter to show: no such connection ever enters the NIC's table. `protocol` is one packet's."""
    shape = subject.shape
    protocol = shape.protocol if protocol is None else protocol
    if shape.helper:
        yield Clue("ct-helper", shape.helper)
    if _uses_conntrack(subject) and protocol not in (None, TCP, UDP, GRE):
        yield Clue("ct-protocol", f"{PROTOCOL_NAMES.get(protocol or 0, f'proto={protocol}')} through ct")


def foreseeable(subject: Subject, protocol: int | None = None) -> Iterator[Clue]:
    """What the flow and the host show before any packet has passed."""
    for route in subject.routes:
        if route.device is None:
            yield Clue("tunnel-route", f"no route to {route.destination}")
        elif not route.resolved:
            hop, state = route.gateway or route.destination, route.neighbour or "missing"
            evidence = f"the neighbour entry for {hop} on {route.device} is {state}"
            # Without an entry, the first packet makes the kernel ask.
            yield Clue("tunnel-neighbour", evidence, rare=route.neighbour is None)
    yield from inevitable(subject, protocol)
    yield from path_rules.from_host(subject)
    yield from path_rules.to_host(subject)
    yield from path_rules.wrong_uplink(subject)


def reasons(subject: Subject) -> Iterator[Clue]:
    yield from foreseeable(subject)
    names = [term.name for term in subject.shape.actions]
    if "ct" in names and set(names) <= {"ct", "ct_clear"}:
        # mlx5 takes the filter, but has no rule for a packet that comes back from its table of connections.
        yield Clue("nic-action", "no output or drop after ct(...), so the NIC hands each packet to the CPU", "likely")
    if _uses_conntrack(subject):
        yield _missing_connection(subject)
    if subject.shape.encap and not subject.routes:
        yield Clue("tunnel-neighbour", "set(tunnel(...)) is in_hw, yet counts packets in software", "likely")


def _uses_conntrack(subject: Subject) -> bool:
    return "ct" in subject.shape.names or any(flag.startswith("+") for flag in subject.shape.ct_state)


def _missing_connection(subject: Subject) -> Clue:
    shape, conntrack = subject.shape, subject.host.conntrack
    table = conntrack.protocols if conntrack else {}
    protocol = subject.carries if shape.protocol is None else shape.protocol
    if protocol is not None:
        name = PROTOCOL_NAMES.get(protocol, f"proto={protocol}")
        if protocol not in (TCP, UDP, GRE):
            return Clue("ct-protocol", f"{name} through ct, as the other stages show", "likely")
        table = {name: table[name]} if name in table else {}
    behind = {name: entries.total - entries.hardware for name, entries in table.items()}
    worst = max(behind, key=behind.__getitem__, default=None)
    entries = table[worst] if worst else Connections()
    if "+new" in shape.ct_state and shape.protocol == TCP:
        return Clue("ct-handshake", "ct_state(+new)")
    if one_way := _one_way(subject, table.get("udp") if worst == "udp" else None):
        return one_way
    if "+new" in shape.ct_state:
        return Clue("ct-handshake", "ct_state(+new)", "likely")
    if worst == "tcp" and entries.unassured and not subject.streams:
        return Clue("ct-handshake", f"ct holds {entries.unassured} tcp connections that are not established", "likely")
    if worst and behind[worst] and worst not in ("tcp", "udp", "gre"):
        return Clue("ct-protocol", f"ct holds {entries.total} {worst} connections", "likely")
    if worst and entries.total and not behind[worst]:
        evidence = f"ct counts packets in software, although the NIC holds each {worst} connection of the table"
        return Clue("unknown", evidence, "unknown", "ct")
    counted = f", and {entries.hardware} of {entries.total} {worst} connections are in the NIC" if worst else ""
    return Clue("ct-entry-missing", f"ct counts packets in software{counted}", "likely")


def _one_way(subject: Subject, udp: Connections | None) -> Clue | None:
    """Only a flow that commits has a part in the table's entries, and the NIC can hold those without a reply."""
    shape = subject.shape
    if (subject.carries or shape.protocol) not in (None, UDP) or "+est" in shape.ct_state:
        return None
    commits = any(term.name == "ct" and "commit" in (term.arguments or "") for term in shape.actions)
    if not commits and not shape.ct_state and "recirc" not in shape.names and shape.protocol == UDP:
        return Clue("ct-one-way-udp", "udp passes ct(...), and this flow commits no connection", "likely", "commit")
    waiting = udp.unreplied - udp.unreplied_hardware if udp else 0
    if waiting and (needed := subject.driver_may_predate(NEW_CONNECTIONS)):
        return Clue("ct-one-way-udp", f"{waiting} udp connections have had no reply, which needs {needed}", "likely")
    return None
