"""The service's job for VMs: it runs the reconciler whenever something may have changed."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path

from agent.daemon.log import Conditions
from agent.daemon.state import VmMetrics
from agent.vms import pool_offer
from libvirt_hooks import vfs
from libvirt_hooks.connection import Connection, QemuEvent
from libvirt_hooks.domain import mac_of_alias
from libvirt_hooks.domain_calls import DomainCalls
from libvirt_hooks.errors import VmError
from libvirt_hooks.host import LinuxHost
from libvirt_hooks.interfaces import Domain, free_vfs
from libvirt_hooks.reconciler import Outcome, Reconciler, note_failover, note_failover_unknown
from libvirt_hooks.states import Reason
from ovs_flows.errors import OvsError
from ovs_flows.rpc import run_directory
from store import lease_locks, leases
from store.config import Config
from store.errors import StoreError
from switchdev import sysfs
from switchdev.errors import HostError

POLL_SECONDS = 0.25
CHANGING_SECONDS = 1.0
RETRY_SECONDS = 2.0
STEADY_SECONDS = 10.0
PASSES_IN_A_ROW = 6
# libvirt rewrites a domain's file here as a job begins. It is the only sign of a migration before QEMU unplugs.
LIBVIRT_STATUS = Path("/run/libvirt/qemu")

logger = logging.getLogger(__name__)


class VmJob:
    """Call it again and again, on one thread. It does nothing on a host with neither a `vm_pool` nor a lease."""

    def __init__(self, config: Callable[[], Config | None], publish: Callable[[VmMetrics], None]) -> None:
        self._config, self._publish = config, publish
        self._host = LinuxHost(config)
        self._reconciler = Reconciler(self._host, time.monotonic)
        self._problems = Conditions(logger)
        self._held = contextlib.ExitStack()
        self._has_lock = False
        self._connection: Connection | None = None
        self._calls: DomainCalls | None = None
        self._events: deque[QemuEvent] = deque()
        self._woken = threading.Event()
        self._unasked: set[str] = set()
        self._offer: pool_offer.PoolOffer | None = None
        self._watched: tuple[list[str], list[Path], list[Path]] = ([], [], [])
        self._last_signs: object = None
        self._due = 0.0

    def wake(self, event: QemuEvent | None = None) -> None:
        if event and event.kind in ("FAILOVER_NEGOTIATED", "RESET"):
            self._events.append(event)
        if event and event.kind != "RESET":
            threading.Thread(target=self._react, args=[event], name="changeover", daemon=True).start()
        self._woken.set()

    def _react(self, event: QemuEvent) -> None:
        """Packets are being lost, so this does not wait for a pass."""
        try:
            if event.kind != "UNPLUG_PRIMARY":
                # An arriving guest's QEMU reports the negotiation as it loads the devices: the source has stopped,
                # and the guest has yet to resume. If the migration fails after that, the source's RESUME corrects it.
                self._host.announce_domain(event.uuid)
            elif lease := leases.load().lease_of(event.uuid, mac_of_alias(event.device) or ""):
                self._host.replay_after_unplug(lease)
        except (OvsError, StoreError) as error:
            logger.warning("%s may lose some packets: %s", event.name, error)

    def __call__(self) -> float:
        config = self._config()
        has_pool = config and any(nic.vm_pool for nic in config.nics)
        if not (self._has_lock or has_pool or leases.as_written().leases):
            return STEADY_SECONDS
        woken = self._woken.wait(POLL_SECONDS)
        if not (woken or time.monotonic() >= self._due or self._read_signs() != self._last_signs):
            return 0
        problems: list[str] = []
        started = time.monotonic()
        try:
            pause = self._work(problems)
        except (VmError, OvsError, HostError, StoreError) as error:
            problems.append(str(error))
            self._publish(VmMetrics(ok=False))
            pause = RETRY_SECONDS
        self._problems.update({problem: f"VMs: {problem}" for problem in problems})
        self._due = time.monotonic() + max(pause, min(time.monotonic() - started, 2 * pause))
        return CHANGING_SECONDS if problems else 0

    def close(self) -> None:
        """Tell other hosts that nobody here would plug a VF."""
        if self._connection and self._offer:
            with contextlib.suppress(VmError):
                self._connection.undefine_network(pool_offer.NETWORK)

    def _work(self, problems: list[str]) -> float:
        if not self._has_lock:
            self._held.enter_context(lease_locks.vm_job_lock())
            self._has_lock = True
        connection = self._connect(problems)
        for _ in range(PASSES_IN_A_ROW):
            self._woken.clear()
            self._last_signs = self._read_signs()
            self._take_events()
            outcome = self._reconciler.run(self._calls, lease_locks.holds())
            self._watch(outcome)
            if connection and self._calls:
                outcome.again |= self._catch_up(connection, self._calls, outcome)
            if not outcome.again or outcome.problems:
                break
        problems += outcome.problems
        self._report(connection, outcome, problems)
        if problems:
            return RETRY_SECONDS
        return CHANGING_SECONDS if outcome.again or outcome.changing else STEADY_SECONDS

    def _connect(self, problems: list[str]) -> Connection | None:
        if self._connection and not self._connection.alive:
            self._connection.close()
            self._connection = self._calls = self._offer = None
        if self._connection is None:
            try:
                with contextlib.ExitStack() as on_failure:
                    connection = on_failure.enter_context(Connection())
                    connection.subscribe(self.wake)
                    self._unasked = set(connection.outlines())
                    on_failure.pop_all()
                self._connection, self._calls = connection, DomainCalls(connection, self.wake)
            except VmError as error:
                problems.append(str(error))
        return self._connection

    def _take_events(self) -> None:
        while self._events:
            event = self._events[0]
            note_failover(event.uuid, event.name, event.run, event.device)
            self._events.popleft()

    def _catch_up(self, connection: Connection, calls: DomainCalls, outcome: Outcome) -> bool:
        """Learn what domains negotiated while nobody listened. Return whether any was looked at."""
        self._unasked &= outcome.domains.keys()
        domains = [outcome.domains[uuid] for uuid in self._unasked]
        ready = [domain for domain in domains if domain.definition.enabled and not domain.job]
        for domain in ready:
            self._unasked.remove(domain.definition.uuid)
            calls.start(domain.definition.uuid, functools.partial(_ask_about_failover, connection, domain))
        return bool(ready)

    def _watch(self, outcome: Outcome) -> None:
        vf_states, leased = outcome.view.vf_states, leases.load().leases
        offloaded = [
            outcome.view.taps.get((lease.domain, lease.mac))
            for lease in leased
            if (vf_state := vf_states.get(lease.vf)) and vf_state.installed and vf_state.installed.state == "vf"
        ]
        watched = (
            [lease.vf for lease in leased],
            [sysfs.net_device(tap.name) / "statistics/rx_packets" for tap in offloaded if tap],
            [LIBVIRT_STATUS / f"{lease.name}.xml" for lease in leased],
        )
        if watched != self._watched:
            self._watched, self._last_signs = watched, None

    def _read_signs(self) -> object:
        """The cheap signs that a pass is due. They only start a pass, which reads everything again."""
        addresses, counters, files = self._watched
        return (
            [vfs.is_driven(address) for address in addresses],
            [sysfs.read(counter) for counter in counters],
            [_modified(path) for path in (*files, leases.PATH, *sorted(run_directory().glob("ovs-vswitchd.*")))],
            lease_locks.holds(),
            self._connection is not None and self._connection.alive,
        )

    def _report(self, connection: Connection | None, outcome: Outcome, problems: list[str]) -> None:
        ledger, pool = leases.load(), self._host.pool()
        taken = {vf for domain in outcome.domains.values() for vf in domain.definition.passed_through}
        free = free_vfs(pool, ledger, taken)
        counts = Counter(dict.fromkeys(self._host.pool_pfs(), 0))
        counts.update(vf.pf for vf in free)
        self._publish(VmMetrics(not problems, ledger, dict(counts)))
        waiting = frozenset(
            uuid
            for uuid, guest in ledger.guests.items()
            for nic in guest.nics.values()
            if nic.reason == Reason.NO_FREE_VF
        )
        current = pool_offer.PoolOffer(ledger.drained, tuple(free), outcome.view.bridges, waiting)
        if connection and current != self._offer:
            self._offer = current
            try:
                connection.define_network(pool_offer.encode(current))
            except VmError as error:
                logger.warning("`inhw migrate` on other hosts can't see this host's free VFs: %s", error)


def _ask_about_failover(connection: Connection, domain: Domain) -> None:
    definition, guest = domain.definition, leases.load().guests.get(domain.definition.uuid)
    known = guest.negotiated if guest and guest.run == domain.run else ()
    for mac, nic in definition.interfaces.items():
        if not (mac in definition.enabled and nic.standby and nic.alias and nic.alias not in known):
            continue
        try:
            accepted = mac in definition.vfs or connection.accepted_failover(definition.uuid, nic.alias)
        except VmError as error:
            logger.warning("%s: %s", definition.name, error)
            accepted = None
        if accepted:
            note_failover(definition.uuid, definition.name, domain.run, nic.alias)
        elif accepted is None:
            note_failover_unknown(domain)


def _modified(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
