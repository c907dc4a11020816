"""One migration: check the destination, unplug, migrate on virtio, and see the VF come back at either end."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from agent.vms import pool_offer
from agent.vms.placement import Destination, on_both_hosts, take_vfs
from agent.vms.waiting import has_settled, require_service, unplugged, wait_for
from libvirt_hooks.connection import Connection
from libvirt_hooks.domain import Definition
from libvirt_hooks.domain_calls import READ_SECONDS, in_background
from libvirt_hooks.errors import VmError
from libvirt_hooks.interfaces import Domain
from libvirt_hooks.states import Reason
from store import lease_locks, leases

PROGRESS_SECONDS = 0.5


@dataclass(frozen=True)
class Request:
    flags: list[str] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    require_vf: bool = False
    timeout: float = 120


@dataclass(frozen=True)
class Result:
    result: str  # "completed", "cancelled" or "failed"
    seconds: float
    vfs: dict[str, str | None]  # by MAC, on the host where the VM now is
    error: str | None = None
    pause_seconds: float | None = None


@dataclass(frozen=True)
class Operator:
    """Whoever asked for the migration. Their first interrupt cancels it, and a later one ends the wait for VFs."""

    say: Callable[[str], None]
    advance: Callable[[int, int], None]  # bytes done, and in all
    interrupts: Callable[[], int]
    has_left: Callable[[], bool]

    def interrupts_from_now(self) -> Callable[[], bool]:
        before = self.interrupts()
        return lambda: self.has_left() or self.interrupts() > before

    def cancelled(self) -> bool:
        return self.has_left() or self.interrupts() > 0


def read_destination(connection: Connection, uri: str) -> Destination:
    return Destination(uri, pool_offer.read(connection), connection.networks(), active=connection.active_uuids())


def movable(source: Connection, name: str) -> Domain:
    uuid = source.find(name)
    if (silent := source.silent_seconds(uuid)) > READ_SECONDS:
        raise VmError(_hung(silent))
    if (domain := source.domain(uuid)) is None:
        raise VmError(f"{name} is not running.")
    name = domain.definition.name
    if domain.job:
        raise VmError(f"{name} is busy with another job. See: virsh domjobinfo")
    if domain.definition.vfs:
        require_service()
        if not domain.running:
            raise VmError(f"{name} is paused, so it can't give up its VF. Resume it first.")
    if others := domain.definition.passed_through - set(domain.definition.vfs.values()):
        raise VmError(f"{name} has host devices that inhw did not plug: {', '.join(sorted(others))}. Detach them.")
    return domain


def migrate(
    source: Connection, connect: Callable[[str], Connection], name: str, uri: str, request: Request, operator: Operator
) -> Result:
    domain, say = movable(source, name), operator.say
    definition, uuid, name = domain.definition, domain.definition.uuid, domain.definition.name
    with connect(uri) as destination:
        there = read_destination(destination, uri)
        if uuid in there.active:
            same = destination.host_uuid() == source.host_uuid()
            raise VmError(f"{uri} is this host. Name another." if same else on_both_hosts(name, uri))
        _, lack = take_vfs(definition, there)
        if lack and request.require_vf:
            raise VmError(f"{name} stays here: at the destination it would have no VF, since {lack}.")
        if lack:
            say(f"{name} will run on virtio at the destination, since {lack}.")
        flags = ["LIVE", *request.flags, *(("PERSIST_DEST", "UNDEFINE_SOURCE") if source.stored_xml(uuid) else ())]
        say(f"Unplugging the VFs of {name}." if definition.vfs else f"{name} has no VF to unplug.")
        wanted = _wanting_vfs(definition)
        started, moved, error = time.monotonic(), False, None
        try:
            with unplugged(domain, request.timeout, operator.cancelled):
                if not operator.cancelled():
                    say(f"Migrating {name}.")
                    transfer = in_background(lambda: source.migrate(uuid, destination, flags, request.parameters))
                    _follow(source, uuid, transfer, request.timeout, operator)
                    moved = True
        except VmError as failure:
            error = None if operator.cancelled() else str(failure)
        result = "completed" if moved else "failed" if error else "cancelled"
        seconds, pause, stop = time.monotonic() - started, None, operator.interrupts_from_now()
        with leases.locked() as file:
            file.write(file.ledger.counting_migration(result, seconds) if definition.enabled else file.ledger)
        if moved:
            with contextlib.suppress(VmError):
                pause = destination.last_pause_seconds(uuid)
            if wanted and not lack:
                say(f"{name} has moved. Waiting for the destination's VFs.")
                wait_for(lambda: stop() or _has_arrived(destination, definition, wanted), request.timeout)
        elif lease_locks.vm_job_is_running() and source.silent_seconds(uuid) <= READ_SECONDS:
            say(f"{name} stays here. Waiting for its VFs to come back.")
            wait_for(lambda: stop() or has_settled(leases.load(), uuid), request.timeout)
        return Result(result, seconds, _vfs(destination if moved else source, definition), error, pause)


def _wanting_vfs(definition: Definition) -> set[str]:
    """The NICs that have a VF here, or would if this host had one for them."""
    guest = leases.load().guests.get(definition.uuid)
    unserved = (Reason.NO_FREE_VF, Reason.DRAINED, None)
    waiting = {mac for mac, nic in guest.nics.items() if nic.reason in unserved} if guest else set()
    return (waiting | definition.vfs.keys()) & set(definition.enabled)


def _has_arrived(destination: Connection, definition: Definition, wanted: Collection[str]) -> bool:
    """It has those VFs, or another VM has taken the last."""
    vfs = _vfs(destination, definition)
    if all(vfs.get(mac) for mac in wanted):
        return True
    offer = pool_offer.read(destination)
    return offer is None or definition.uuid in offer.waiting


def _vfs(connection: Connection, definition: Definition) -> dict[str, str | None]:
    domain = None
    with contextlib.suppress(VmError):
        domain = connection.outline(definition.uuid)
    return {mac: domain.definition.vfs.get(mac) if domain else None for mac in definition.enabled}


def _follow(source: Connection, uuid: str, transfer: Future[None], timeout: float, operator: Operator) -> None:
    def steer() -> None:
        while not wait([transfer], PROGRESS_SECONDS).done:
            with contextlib.suppress(VmError):  # the job has yet to start, or has just ended
                if operator.cancelled():
                    source.abort_job(uuid)
                elif job := source.job(uuid):
                    operator.advance(job.processed, job.processed + job.remaining)

    # Its calls wait for QEMU too.
    in_background(steer)
    while not wait([transfer], READ_SECONDS).done:
        if (silent := source.silent_seconds(uuid)) > timeout:
            raise VmError(_hung(silent))
    transfer.result()


def _hung(seconds: float) -> str:
    return f"the VM's QEMU has not answered libvirt for {seconds:.0f} s. See: virsh domcontrol"
