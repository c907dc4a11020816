"""The metrics for VMs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from store.leases import Ledger, Tally

RESULTS = ("completed", "cancelled", "failed", "unknown")


@dataclass(frozen=True)
class VmMetrics:
    ok: bool
    ledger: Ledger | None = None
    free: dict[str, int] = field(default_factory=dict)  # by PF

    def series(self) -> Iterator[tuple[str, tuple[object, ...], float]]:
        yield "inhw_vm_reconcile_success", (), self.ok
        if self.ledger is None:
            return
        yield "inhw_vm_drained", (), self.ledger.drained
        yield "inhw_pool_leased_vfs", (), len(self.ledger.leases)
        for pf, count in self.free.items():
            yield "inhw_pool_free_vfs", (pf,), count
        for guest in self.ledger.guests.values():
            for mac, nic in guest.nics.items():
                yield "inhw_vm_nic_info", (guest.name, mac, nic.steering, nic.reason), 1
        for result in RESULTS:
            tally = self.ledger.migrations.get(result, Tally())
            yield "inhw_migrations_total", (result,), tally.count
            yield "inhw_migration_seconds_total", (result,), tally.seconds
