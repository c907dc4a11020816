"""The one way in which a VF goes back to the pool."""

from dataclasses import replace

from libvirt_hooks.interfaces import Host
from store.leases import Lease, LeaseFile, Phase


def release(file: LeaseFile, host: Host, lease: Lease) -> bool:
    """For a VF that is in no domain's XML. Whatever libvirt says, it stays leased while a process has it open."""
    if host.is_held(lease.vf):
        return False
    file.write(file.ledger.with_lease(replace(lease, phase=Phase.RELEASING)))
    host.disconnect(lease.vf)
    host.clear(lease.vf)
    file.write(file.ledger.without_lease(lease.vf))
    return True
