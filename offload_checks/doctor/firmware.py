"""Checks of what the card says of itself. A sample that holds no cards, such as the service's, finds nothing here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from offload_checks.doctor.facts import CannotCheck, Facts, Problem, Problems, counted, listed
from offload_checks.model.cards import Card, FirmwareSetting
from switchdev.model import Nic

# The settings that decide whether a port has VFs, an eswitch or a LAG, and what it can match.
_OFFLOAD_SETTINGS = (
    *("SRIOV_EN", "NUM_OF_VFS", "PF_NUM_OF_VF_VALID", "PF_NUM_OF_VF", "LINK_TYPE_P1", "LINK_TYPE_P2"),
    *("FLEX_PARSER_PROFILE_ENABLE", "LAG_RESOURCE_ALLOCATION", "VF_MIGRATION_MODE", "PER_PF_NUM_SF", "PF_TOTAL_SF"),
    *("INTERNAL_CPU_ESWITCH_MANAGER", "INTERNAL_CPU_OFFLOAD_ENGINE"),
)


def _cards(facts: Facts) -> Iterator[tuple[Nic, Card]]:
    """A card whose firmware has died, or has SR-IOV off, shows no eswitch, and is the one most worth asking."""
    for nic in facts.inventory.nics:
        if nic.pci in facts.host.cards and (nic in facts.nics or nic.eswitch_error or not facts.nics):
            yield nic, facts.host.cards[nic.pci]


def unhealthy(facts: Facts) -> Problems:
    for nic, card in _cards(facts):
        if card.reporters_error:
            raise CannotCheck(card.reporters_error)
        if failed := [each for each in card.reporters if each.failed]:
            states = (
                f"{each.name} of {each.device} ({counted(each.errors, 'error')}, {each.recoveries} recovered)"
                for each in failed
            )
            yield Problem(
                nic.pci,
                f"devlink health shows the state error for the reporter {listed(states)}",
                f"Read `dmesg`, and `devlink health dump show {failed[0].device} reporter {failed[0].name}`. "
                "Recovering a reporter can reset the card and cut its VFs' traffic, so move the VMs away first.",
            )


def change_pending(facts: Facts) -> Problems:
    for nic, card in _cards(facts):
        changes = [
            f"{name} is {setting.current} now and {setting.next_boot} after the next boot"
            for name in _OFFLOAD_SETTINGS
            if (setting := card.firmware.get(name)) and setting.current not in (None, setting.next_boot)
        ]
        allowed = _vfs_after_boot(card.firmware)
        if allowed is not None and allowed < len(nic.vfs):
            yield Problem(
                nic.pci,
                "; ".join([*changes, f"it has {counted(len(nic.vfs), 'VF')}, and the next boot allows {allowed}"]),
                f"Turn SRIOV_EN on and raise the number of VFs with `mstconfig -d {nic.pci} set` before the host "
                "reboots, or lower `vfs` in the config.",
            )
        elif changes:
            yield Problem(
                nic.pci,
                "; ".join(changes),
                "If the change is meant, reboot. A warm reboot may not apply it, and `mstfwreset` or a power cycle "
                f"does. If it is not meant, set the old value again with `mstconfig -d {nic.pci} set`.",
            )
    if error := next((card.firmware_error for _, card in _cards(facts) if card.firmware_error), None):
        raise CannotCheck(error)


def _vfs_after_boot(settings: Mapping[str, FirmwareSetting]) -> int | None:
    then = {name: setting.next_boot for name, setting in settings.items()}
    if then.get("SRIOV_EN") == 0:
        return 0
    return then.get("PF_NUM_OF_VF" if then.get("PF_NUM_OF_VF_VALID") else "NUM_OF_VFS")
