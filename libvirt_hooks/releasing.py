"""The one way in which a VF goes back to the pool."""

from dataclasses import replace

from libvirt_hooks.interfaces import Host
from store.leases import Book, Lease, Phase


def release(book: Book, host: Host, lease: Lease) -> bool:
    """For a VF that is in no domain's XML. Whatever libvirt says, it stays leased while a process has it open."""
    if host.is_held(lease.vf):
        return False
    book.write(book.ledger.with_lease(replace(lease, phase=Phase.RELEASING)))
    host.disconnect(lease.vf)
    host.clear(lease.vf)
    book.write(book.ledger.without_lease(lease.vf))
    return True
