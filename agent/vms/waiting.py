"""Commands change no pair themselves: they tell the service what they want, and wait for its report."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agent.console.exits import Exit, Failure, require_root
from libvirt_hooks.connection import Connection
from libvirt_hooks.errors import LibvirtUnavailable, NoSuchDomain, VmError
from libvirt_hooks.interfaces import Domain
from store import lease_locks, leases
from store.leases import Ledger, Phase

POLL_SECONDS = 0.2
NO_SERVICE = "the service is not looking after VMs. Give a [[nic]] a vm_pool, and run: systemctl start inhw"


@contextmanager
def local_libvirt(command: str) -> Iterator[Connection]:
    require_root(command)
    try:
        with Connection() as connection:
            yield connection
    except VmError as error:
        status = {NoSuchDomain: Exit.USAGE, LibvirtUnavailable: Exit.BLIND}.get(type(error), Exit.FINDING)
        raise Failure(status, str(error)) from None


def require_service() -> None:
    if not lease_locks.vm_job_is_running():
        raise Failure(Exit.FINDING, NO_SERVICE)


def wait_for(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def has_settled(ledger: Ledger, uuid: str) -> bool:
    """Each of the domain's pairs has its VF, or a reason to go without that is not about to pass."""
    guest = ledger.guests.get(uuid)
    if guest is None:
        return True
    if any(lease.domain == uuid and lease.phase is Phase.UNPLUGGING for lease in ledger.leases):
        return False
    passing = (None, "migrating", None if ledger.drained else "drained")
    return guest.hold is None and all(
        nic.reason not in passing or (nic.plugged and not nic.reason) for nic in guest.nics.values()
    )


@contextmanager
def unplugged(domain: Domain, timeout: float, cancelled: Callable[[], bool] = bool) -> Iterator[None]:
    """Keep a domain's VFs leased but out of it, until the block or this process ends."""
    definition = domain.definition
    # With no service, nobody would plug a VF that isn't there already.
    answered = definition.vfs or (definition.enabled and lease_locks.vm_job_is_running())
    with lease_locks.hold(definition.uuid, definition.name) as token:

        def is_out() -> bool:
            guest = leases.load().guests.get(definition.uuid)
            return guest is not None and guest.hold == token and all(nic.is_on_tap for nic in guest.nics.values())

        if answered and not wait_for(lambda: cancelled() or is_out(), timeout):
            raise VmError(
                f"{definition.name} has not given up its VF in {timeout:g} s, and stays here. "
                "See that the guest answers PCI hot-unplug, and: journalctl -u inhw"
            )
        yield
