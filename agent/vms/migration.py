"""`inhw migrate`: check the destination, unplug, migrate on virtio, and see the VF come back at either end."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

from agent.vms import pool_offer
from agent.vms.waiting import has_settled, require_service, unplugged, wait_for
from libvirt_hooks.connection import Connection
from libvirt_hooks.domain import Definition
from libvirt_hooks.errors import VmError
from libvirt_hooks.interfaces import Domain, choose
from store import lease_locks, leases

PROGRESS_SECONDS = 0.5
STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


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


def shortfall(definition: Definition, offer: pool_offer.PoolOffer | None) -> str | None:
    """Why the VM would arrive without all of its VFs. Raises if it could not arrive at all."""
    if offer is None:
        return "inhw is not looking after VMs there" if definition.enabled else None
    free = list(offer.free)
    for mac in definition.enabled:
        if (interface := definition.interfaces.get(mac)) is None:
            continue
        if interface.bridge and not interface.refusal and interface.bridge not in offer.bridges:
            raise VmError(f"the destination has no Open vSwitch bridge {interface.bridge}. Add it to its config.")
        if vf := choose(free, interface.bridge):
            free.remove(vf)
    missing = len(definition.enabled) - len(offer.free) + len(free)
    if not missing:
        return None
    return "it is drained" if offer.drained else f"it has no free VF for {missing} of {len(definition.enabled)} NICs"


def movable(source: Connection, name: str) -> Domain:
    domain = source.domain(source.find(name))
    if domain is None:
        raise VmError(f"{name} is not running.")
    if domain.job:
        raise VmError(f"{name} is busy with another job. See: virsh domjobinfo")
    if domain.definition.vfs:
        require_service()
        if not domain.running:
            raise VmError(f"{name} is paused, so it can't give up its VF. Resume it first.")
    if others := domain.definition.passed_through - set(domain.definition.vfs.values()):
        raise VmError(f"{name} has host devices that inhw did not plug: {', '.join(sorted(others))}. Detach them.")
    return domain


def migrate(source: Connection, name: str, uri: str, request: Request, say: Callable[[str], None]) -> Result:
    domain = movable(source, name)
    definition, uuid = domain.definition, domain.definition.uuid
    with Connection(uri) as destination:
        if destination.domain(uuid):
            raise VmError(f"{name} is already running at {uri}. Name another host.")
        lack = shortfall(definition, pool_offer.read(destination))
        if lack and request.require_vf:
            raise VmError(f"{name} stays here: at the destination it would have no VF, since {lack}.")
        if lack:
            say(f"{name} will run on virtio at the destination, since {lack}.")
        flags = ["LIVE", *request.flags, *(("PERSIST_DEST", "UNDEFINE_SOURCE") if source.stored_xml(uuid) else ())]
        with _cancel_on_signals() as cancel:
            say(f"Unplugging the VFs of {name}." if definition.vfs else f"{name} has no VF to unplug.")
            started, moved, error = time.monotonic(), False, None
            try:
                with unplugged(domain, request.timeout, cancel.is_set):
                    if not cancel.is_set():
                        say(f"Migrating {name}.")
                        _transfer(
                            source, uuid, lambda: source.migrate(uuid, destination, flags, request.parameters), cancel
                        )
                        moved = True
            except VmError as failure:
                error = None if cancel.is_set() else str(failure)
            result = "completed" if moved else "failed" if error else "cancelled"
            seconds = time.monotonic() - started
            with leases.locked() as file:
                file.write(file.ledger.counting_migration(result, seconds) if definition.enabled else file.ledger)
            cancel.clear()
            if not moved and lease_locks.vm_job_is_running():
                say(f"{name} stays here. Waiting for its VFs to come back.")
                wait_for(lambda: cancel.is_set() or has_settled(leases.load(), uuid), request.timeout)
            elif moved and not lack and len(definition.vfs) == len(definition.enabled):
                say(f"{name} has moved. Waiting for the destination's VFs.")
                wait_for(lambda: cancel.is_set() or all(_vfs(destination, definition).values()), request.timeout)
        return Result(result, seconds, _vfs(destination if moved else source, definition), error)


def _vfs(connection: Connection, definition: Definition) -> dict[str, str | None]:
    domain = None
    with contextlib.suppress(VmError):
        domain = connection.domain(definition.uuid)
    return {mac: domain.definition.vfs.get(mac) if domain else None for mac in definition.enabled}


@contextlib.contextmanager
def _cancel_on_signals() -> Iterator[threading.Event]:
    """A flag and no exception, since a cancel can come too late to matter."""
    cancel = threading.Event()
    with contextlib.ExitStack() as stack:
        for number in STOPPING_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: cancel.set()))
        yield cancel


def _transfer(source: Connection, uuid: str, work: Callable[[], None], cancel: threading.Event) -> None:
    columns = (BarColumn(), DownloadColumn(binary_units=True), TimeElapsedColumn())
    progress = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with ThreadPoolExecutor(1) as pool, progress:
        task = progress.add_task("", total=None)
        transfer = pool.submit(work)
        while not wait([transfer], PROGRESS_SECONDS).done:
            with contextlib.suppress(VmError):  # the job has yet to start, or has just ended
                if cancel.is_set():
                    source.abort_job(uuid)
                elif sys.stderr.isatty() and (job := source.job(uuid)):
                    progress.update(task, completed=job.processed, total=job.processed + job.remaining or None)
    transfer.result()
