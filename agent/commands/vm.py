"""`inhw vm`"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.console.exits import Exit, Failure, require_root
from agent.console.terminal import show, show_either
from agent.options.shared import config_option, json_option, optional_config, timeout_option

if TYPE_CHECKING:
    from libvirt_hooks.connection import Connection


@click.group("vm")
def command() -> None:
    """Give VMs a VF from the pool, paired with a standby virtio-net."""


@command.command()
@click.argument("domain")
@click.option("--mac", "macs", multiple=True, metavar="MAC", help="Pair only this NIC. Repeat for more.")
@click.option(
    "--teaming",
    type=click.Choice(["agent", "transient"]),
    help="With transient, a plain `virsh migrate` works too.  [default: as before, at first agent]",
)
@config_option
def enable(domain: str, macs: Sequence[str], teaming: str | None, config_path: Path | None) -> None:
    """Set up a domain's NICs as pairs, and say what is still missing."""
    from agent.vms import pairs
    from libvirt_hooks.domain import Teaming

    with _libvirt("enable") as connection:
        optional_config(config_path)  # a bad config must stop us before the change, not after
        uuid = connection.find(domain)
        wanted = [mac.lower().replace("-", ":") for mac in macs]
        show(pairs.enable(connection, uuid, wanted, Teaming(teaming) if teaming else None))
        _show_status(connection, [uuid], config_path, as_json=False)


@command.command()
@click.argument("domain")
@config_option
def disable(domain: str, config_path: Path | None) -> None:
    """Make a domain's NICs plain virtio again. If it runs, the service unplugs its VFs."""
    from agent.vms import pairs

    with _libvirt("disable") as connection:
        pairs.disable(connection, connection.find(domain))
    show([f"{domain} has no pairs."])


@command.command()
@click.argument("domains", nargs=-1)
@config_option
@json_option
def status(domains: Sequence[str], config_path: Path | None, as_json: bool) -> Exit:
    """Show each pair, and what keeps it from its VF. Exits 1 if anything does."""
    with _libvirt("status") as connection:
        return _show_status(connection, list(map(connection.find, domains)) or connection.uuids(), config_path, as_json)


@command.command()
@click.option("--temporary", is_flag=True, help="End the drain at the next boot.")
@timeout_option
@config_option
def drain(temporary: bool, timeout: float, config_path: Path | None) -> None:
    """Move every VM to virtio and return all VFs, for NIC maintenance. It lasts over reboots, until undrain."""
    from agent.vms.waiting import require_service, wait_for
    from store import lease_locks, leases

    require_root("vm drain")
    if leases.load().leases:
        require_service()
    if lease_locks.vm_job_is_running() or not temporary:
        with leases.locked() as file:
            file.write(file.ledger.draining(temporary))
    if not wait_for(lambda: not leases.load().leases, timeout):
        left = ", ".join(f"{lease.name} ({lease.vf}, {lease.phase})" for lease in leases.load().leases)
        raise Failure(Exit.FINDING, f"still leased after {timeout:g} s: {left}. The service keeps trying.")
    show(["Drained: no VM has a VF from the pool."])


@command.command()
@click.option("--temporary", is_flag=True, help="End only a temporary drain, and don't wait for the VFs.")
@timeout_option
@config_option
def undrain(temporary: bool, timeout: float, config_path: Path | None) -> None:
    """Give the VMs their VFs back, and try again where plugging one had failed."""
    from agent.vms.waiting import has_settled, require_service, wait_for
    from store import leases

    require_root("vm undrain")
    if temporary and not leases.load().drain_is_temporary:
        return
    with leases.locked() as file:
        guests = {
            uuid: replace(guest, rests={}, nics={mac: replace(nic, reason=None) for mac, nic in guest.nics.items()})
            for uuid, guest in file.ledger.guests.items()
        }
        file.write(replace(file.ledger, drained=False, drain_is_temporary=False, guests=guests))
    if temporary:
        return
    if guests:
        require_service()
    wait_for(lambda: all(has_settled(leases.load(), uuid) for uuid in guests), timeout)
    lacking = {guest.name for guest in leases.load().guests.values() for nic in guest.nics.values() if not nic.plugged}
    if lacking:
        raise Failure(
            Exit.FINDING, f"undrained, but still on virtio: {', '.join(sorted(lacking))}. See: inhw vm status"
        )
    show(["Undrained."])


@command.command()
@click.argument("domain")
@click.argument("file", required=False, type=click.Path(path_type=Path, readable=False))
@timeout_option
@config_option
def save(domain: str, file: Path | None, timeout: float, config_path: Path | None) -> None:
    """Unplug a VM's VFs and save it: to FILE for `virsh restore`, or else for the next `virsh start`."""
    from agent.vms.migration import movable
    from agent.vms.waiting import unplugged

    with _libvirt("save") as connection:
        found = movable(connection, domain)
        with unplugged(found, timeout):
            connection.save(found.definition.uuid, str(file.absolute()) if file else None)
    show([f"Saved {domain}."])


def _libvirt(verb: str) -> AbstractContextManager[Connection]:
    from agent.vms.waiting import local_libvirt

    return local_libvirt(f"vm {verb}")


def _show_status(connection: Connection, uuids: Sequence[str], config_path: Path | None, as_json: bool) -> Exit:
    from agent.reports.vm import status_lines
    from agent.vms import pairs
    from store import leases

    ledger, lacks = leases.load(), pairs.host_lacks(optional_config(config_path))
    found = (pairs.read_status(connection, uuid, ledger) for uuid in uuids)
    vms = sorted(filter(None, found), key=lambda vm: vm.name)
    document = {"schema": 1, "drained": ledger.drained, "missing": lacks, "vms": [asdict(vm) for vm in vms]}
    show_either(as_json, document, status_lines(vms, lacks))
    return Exit.FINE if all(vm.fine for vm in vms) and not (vms and lacks) else Exit.FINDING
