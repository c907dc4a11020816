"""`inhw vm enable`, `disable` and `status`: a domain's definition, and what it still lacks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agent.console.exits import Exit, Failure
from agent.vms.waiting import NO_SERVICE
from libvirt_hooks import editing
from libvirt_hooks.connection import Connection
from libvirt_hooks.domain import Definition, Teaming, parse
from libvirt_hooks.errors import VmError
from libvirt_hooks.states import Reason
from store import lease_locks
from store.config import Config
from store.leases import Ledger, NicReport

HOOK = Path("/etc/libvirt/hooks/qemu.d/inhw")
MACHINE_TYPE = "its machine type has no PCI Express. Change it to q35: virsh edit"
EXPLANATIONS = {
    Reason.DISABLED: "it was disabled",
    Reason.DRAINED: "the host is drained. End that with: inhw vm undrain",
    Reason.MIGRATING: "it is being migrated or saved",
    Reason.NO_FAILOVER: "the guest has not accepted failover. It needs Linux 4.18 or later, with net_failover",
    Reason.FAILOVER_UNKNOWN: "it started while the service was down, and QEMU can't say whether the guest accepted "
    "failover, as before QEMU 7.2. Reboot the guest, or migrate it",
    Reason.NO_FREE_VF: "the pool has no free VF for its bridge. Add one to vm_pool, and run: inhw apply",
}


@dataclass(frozen=True)
class NicStatus:
    mac: str
    vf: str | None = None
    steering: str | None = None  # None when the domain is stopped, or no service reports on it
    reason: str | None = None
    detail: str | None = None


@dataclass(frozen=True)
class VmStatus:
    name: str
    uuid: str
    active: bool
    teaming: str
    nics: tuple[NicStatus, ...]
    missing: tuple[str, ...]

    @property
    def fine(self) -> bool:
        return not self.missing and not any(nic.reason for nic in self.nics)


def choose_nics(definition: Definition, macs: Sequence[str]) -> tuple[list[str], list[str]]:
    """The MACs to pair, and a line on each NIC that is left out. One that was asked for by name must fit."""
    name, interfaces = definition.name, definition.interfaces
    if unknown := [mac for mac in macs if mac not in interfaces]:
        raise Failure(Exit.USAGE, f"{name} has no NIC {unknown[0]}. Its NICs: {', '.join(interfaces) or 'none'}.")
    if not definition.pcie:
        raise VmError(f"{name}: {MACHINE_TYPE}")
    asked = [interfaces[mac] for mac in dict.fromkeys(macs or interfaces)]
    refused = [f"{name}: {nic.mac} can't have a VF: {nic.refusal}." for nic in asked if nic.refusal]
    if not asked or (refused and (macs or len(refused) == len(asked))):
        raise VmError("\n".join(refused) or f"{name} has no NIC. Add a virtio one on an Open vSwitch bridge.")
    return [nic.mac for nic in asked if not nic.refusal], refused


def enable(connection: Connection, uuid: str, macs: Sequence[str], teaming: Teaming | None) -> list[str]:
    stored, live = connection.stored_xml(uuid), connection.outline(uuid)
    if stored:
        stored, chosen, teaming, lines = enabled_xml(stored, macs, teaming)
        connection.define(stored)
    elif live:
        (chosen, lines), teaming = choose_nics(live.definition, macs), teaming or live.definition.teaming
    else:
        raise VmError("the domain has just gone.")
    if live:
        connection.set_live_metadata(uuid, editing.metadata(chosen, teaming))
    return lines


def enabled_xml(xml: str, macs: Sequence[str], teaming: Teaming | None) -> tuple[str, list[str], Teaming, list[str]]:
    """The new stored definition, its pairs and its teaming, and a line on each NIC that is left out or adopted."""
    before = parse(xml)
    adoptable = [mac for mac, nic in before.interfaces.items() if nic.adoptable]
    chosen, lines = choose_nics(parse(editing.without_own_primaries(xml, adoptable)), macs)
    adopted = [mac for mac in chosen if mac in adoptable]
    xml = editing.without_own_primaries(xml, adopted)
    # Whoever teamed a NIC by hand migrates it with libvirt alone, and that must go on working.
    teaming = teaming or (Teaming.TRANSIENT if adopted else before.teaming)
    if adopted:
        vfs = ", ".join(sorted(before.passed_through - parse(xml).passed_through)) or "of a libvirt network"
        lines.append(f"{before.name}: adopted {', '.join(adopted)}. The pool's VFs now take the place of VF {vfs}.")
    return editing.enable(xml, chosen, teaming), chosen, teaming, lines


def disable(connection: Connection, uuid: str) -> None:
    if (stored := connection.stored_xml(uuid)) and ((known := parse(stored)).enabled or known.vfs):
        connection.define(editing.disable(stored))
    if (live := connection.outline(uuid)) and live.definition.enabled:
        connection.set_live_metadata(uuid, None)


def read_status(connection: Connection, uuid: str, ledger: Ledger) -> VmStatus | None:
    stored, live = connection.stored_xml(uuid), connection.outline(uuid)
    guest = ledger.guests.get(uuid) if lease_locks.vm_job_is_running() else None
    return status(parse(stored) if stored else None, live.definition if live else None, guest.nics if guest else {})


def status(stored: Definition | None, live: Definition | None, reports: dict[str, NicReport]) -> VmStatus | None:
    """None for a domain with no pair."""
    current = live or stored
    macs = dict.fromkeys(mac for each in (live, stored) if each for mac in (*each.enabled, *each.vfs))
    if current is None or not macs:
        return None
    missing = [] if current.pcie else [MACHINE_TYPE]
    if stored:
        missing += [f"{mac}: {why}" for mac in stored.enabled if (why := stored.refusal(mac))]
        if stored.spare_ports < len(stored.enabled) - len(stored.vfs):
            missing.append("a spare PCIe root port for each VF. Add them: inhw vm enable")
        if stored.vfs:
            missing.append("its stored definition names a VF that was only lent. Remove it: inhw vm enable")
    if live and not missing:
        unready = any(not nic or not nic.standby or nic.hand_teamed for nic in map(live.interfaces.get, macs))
        if unready or live.spare_ports < len(live.enabled) - len(live.vfs):
            missing.append("a restart: shut the VM down and start it. A reboot from inside is not enough")
        elif any(map(live.has_old_teaming, macs)):
            missing.append("its VFs plugged again for the new teaming, which the service does by itself")
    nics = []
    for mac in macs:
        vf = live.vfs.get(mac) if live else None
        if report := reports.get(mac) if live else None:
            detail = report.detail or (EXPLANATIONS.get(Reason(report.reason)) if report.reason else None)
            nics.append(NicStatus(mac, vf, report.steering, report.reason, detail))
        else:
            nics.append(NicStatus(mac, vf))
    return VmStatus(current.name, current.uuid, live is not None, current.teaming, tuple(nics), tuple(missing))


def host_lacks(config: Config | None) -> list[str]:
    lacks = []
    if not (config and any(nic.vm_pool for nic in config.nics)):
        lacks.append("no [[nic]] in the config has a vm_pool")
    elif not lease_locks.vm_job_is_running():
        lacks.append(NO_SERVICE)
    if not os.access(HOOK, os.X_OK):
        lacks.append(f"{HOOK} is not there. Run `inhw install`, then restart libvirtd (virtqemud)")
    return lacks
