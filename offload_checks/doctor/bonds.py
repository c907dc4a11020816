"""Checks of a bond of the card's ports, which the NIC must mirror as a hardware LAG."""

from __future__ import annotations

from offload_checks.causes.table import CAUSES, Clue
from offload_checks.doctor.facts import CannotCheck, Facts, Problem, Problems, listed, problems
from switchdev.drivers import driver_of
from switchdev.model import Link, Nic

_OFFLOADABLE = ("active-backup", "balance-xor", "802.3ad")


def unoffloadable_mode(facts: Facts) -> Problems:
    def problem(subject: str, evidence: str) -> Problem:
        return Problem(subject, evidence, CAUSES["lag-inactive"].fixes["mode"])

    for bond, _ in _bonds(facts):
        if not _mode_fits(bond):
            yield problem(bond.name, f"its mode is {bond.bond_mode}, for which the NIC builds no hardware LAG")
    uplinks = {nic.uplink for nic in facts.switchdev_nics}
    for _, port in facts.switch.port.values():
        members = [interface.name for interface in port.interfaces if interface.name in uplinks]
        if len(members) > 1:
            yield problem(port.name, f"it is an OVS bond of {listed(members)}, which the NIC knows nothing of")


def wrong_members(facts: Facts) -> Problems:
    for bond, nics in _bonds(facts):
        if flaw := _membership_flaw(facts, bond, nics):
            yield Problem(bond.name, flaw, "Bond all the ports of one card, and nothing else.")


def lag_inactive(facts: Facts) -> Problems:
    untold = []
    for bond, nics in _bonds(facts):
        if not _mode_fits(bond) or _membership_flaw(facts, bond, nics):
            continue
        states = {nic.pci: nic.lag_state for nic in nics if nic.lag_state not in (None, "active")}
        if "unsupported" in states.values():
            evidence = "the driver has no LAG for this card, so a VF's traffic can use only its own port"
            yield Problem(bond.name, evidence, f"The cause is that {driver_of(nics[0]).no_lag}")
        elif inactive := [f"{'for RoCE only' if state == 'roce' else state} on {pci}" for pci, state in states.items()]:
            evidence = f"the hardware LAG is {listed(inactive)}, so a VF's traffic can use only its own port"
            yield from problems(bond.name, Clue("lag-inactive", evidence))
        elif all(nic.lag_state is None for nic in nics):
            untold.append(bond.name)
    if untold:
        raise CannotCheck(
            f"the driver does not tell whether the LAG under {listed(untold)} is active. "
            "mlx5 does from Linux 5.19, with debugfs mounted."
        )


def no_shared_block(facts: Facts) -> Problems:
    for bond, _ in _bonds(facts):
        if not facts.switch.hw_offload or all(port.name != bond.name for port in facts.datapath_ports):
            continue
        blocks = {
            link.name: qdisc.ingress_block if (qdisc := facts.qdiscs.get(link.name)) else None
            for link in (bond, *facts.members(bond))
        }
        if None in blocks.values() or len(set(blocks.values())) > 1:
            found = ", ".join(f"{name}: {block or 'none'}" for name, block in blocks.items())
            yield Problem(
                bond.name,
                f"it and its members are not on one tc block ({found}), so its filters miss a port",
                "OVS adds a member to the block only on a link event for it, so cause one: "
                "`ip link set MEMBER promisc on`, then `off`. If that fails, turn IPv6 off on the members, "
                "then take the bond out of its bridge and add it again, which interrupts its traffic.",
            )


def _bonds(facts: Facts) -> list[tuple[Link, list[Nic]]]:
    found: dict[str, tuple[Link, list[Nic]]] = {}
    for nic in facts.nics:
        if bond := facts.bond_of(nic):
            found.setdefault(bond.name, (bond, []))[1].append(nic)
    return [(bond, nics) for bond, nics in found.values() if any(nic.switchdev for nic in nics)]


def _mode_fits(bond: Link) -> bool:
    # A team device has no mode to read. Its LAG state tells instead.
    return bond.bond_mode is None or bond.bond_mode in _OFFLOADABLE


def _membership_flaw(facts: Facts, bond: Link, nics: list[Nic]) -> str | None:
    ports = [nic.uplink for nic in facts.inventory.nics if nic.uplink and nic.shares_card(nics[0])]
    members = [link.name for link in facts.members(bond)]
    if set(members) == set(ports):
        return None
    return f"its members are {listed(members)}, but the NIC builds a LAG only over exactly {listed(ports)}"
