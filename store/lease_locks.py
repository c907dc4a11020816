"""The locks around leases."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from store.lock import contents_if_held, exclusive

DIRECTORY = Path("/run/inhw")
LEDGER_WAIT = 60.0
# Whoever asks whether a lock is held takes it briefly.
PROBE_WAIT = 1.0


def ledger_lock() -> AbstractContextManager[int]:
    busy = f"the VF leases have been locked for {LEDGER_WAIT:.0f} s. See what the service does: journalctl -u inhw"
    return _lock("leases.lock", LEDGER_WAIT, busy)


def vm_job_lock() -> AbstractContextManager[int]:
    """Held by the one process that plugs and unplugs VFs, for as long as it runs. Older releases use this file too."""
    return _lock("keeper.lock", PROBE_WAIT, "another `inhw run` is looking after the VMs.")


def vm_job_is_running() -> bool:
    return contents_if_held(DIRECTORY / "keeper.lock") is not None


@contextmanager
def hold(domain: str, name: str) -> Iterator[str]:
    """Ask the service to keep a domain's VFs unplugged. It names the yielded token in its answer."""
    with _lock(f"{domain}.hold", PROBE_WAIT, f"another inhw is already migrating or saving {name}.") as descriptor:
        token = os.urandom(8).hex()
        os.pwrite(descriptor, token.encode(), 0)
        try:
            yield token
        finally:
            (DIRECTORY / f"{domain}.hold").unlink(missing_ok=True)


def holds() -> dict[str, str]:
    """The token of each live hold, by domain."""
    return {path.stem: token for path in DIRECTORY.glob("*.hold") if (token := contents_if_held(path))}


def _lock(name: str, wait: float, busy: str) -> AbstractContextManager[int]:
    return exclusive(DIRECTORY / name, wait, lambda _holder: busy)
