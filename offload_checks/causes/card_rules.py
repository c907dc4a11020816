"""What only some ConnectX models, or some steering modes, can do. inhw can't read the firmware's capabilities."""

from __future__ import annotations

from collections.abc import Iterator

from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue
from switchdev.cards import model
from switchdev.drivers import driver_of
from switchdev.drivers.mlx5 import BEFORE_CONNECTX_6_DX, CONNECTX_5
from switchdev.model import STEERING, Nic

_METERS, _LENGTH_CHECKS = (6, 0, 0), (6, 2, 0)


def cannot_pop_from_vf(nic: Nic) -> bool:
    """Software steering has no entry for that on these cards. The firmware's own steering has."""
    return nic.params.get(STEERING) == "smfs" and model(nic) in BEFORE_CONNECTX_6_DX


def vlan_pop(subject: Subject) -> Iterator[Clue]:
    """For a flow that pops a tag and pushes none in its place."""
    nic = subject.nic
    if nic and subject.source.kind == "representor" and cannot_pop_from_vf(nic):
        evidence = f"pop_vlan on a packet from {subject.source.name}, and {nic.pci} is a {model(nic)} in smfs mode"
        yield Clue("vlan-pop-steering", evidence, "certain" if model(nic) in CONNECTX_5 else "likely")


def policing(subject: Subject) -> Iterator[Clue]:
    """OVS makes a tc police action of both a meter and a length check."""
    nic, names = subject.nic, subject.shape.names
    if nic and not driver_of(nic).follows_flow_rules:
        return
    if "check_pkt_len" in names:
        if nic and nic.params.get(STEERING) == "dmfs":
            yield Clue("length-check", f"check_pkt_len(...) needs software steering, and {nic.pci} is in dmfs mode")
        elif lack := _lack(subject, _LENGTH_CHECKS):
            yield Clue("length-check", f"check_pkt_len(...) needs {lack}", "likely")
    if "meter" in names and (lack := _lack(subject, _METERS)):
        yield Clue("meter", f"meter(...) needs {lack}", "likely")


def _lack(subject: Subject, since: tuple[int, int, int]) -> str | None:
    """None when both the card and the driver are known to be recent enough."""
    card = model(subject.nic) if subject.nic else None
    if card in BEFORE_CONNECTX_6_DX:
        return f"a ConnectX-6 Dx or later, and this is a {card}"
    if needed := subject.driver_may_predate(since):
        return needed + (", and a ConnectX-6 Dx or later" if card is None else "")
    return None if card else "a ConnectX-6 Dx or later"
