"""One pass over every pair: look at the ledger, libvirt and the host, and take the state machine's next steps.

Hooks change the ledger at any time, so each step is taken under its lock, and only if the lease is still the one
that the decision saw. The ledger is read before libvirt is asked, so libvirt's answer is never the older of the two.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from libvirt_hooks import editing
from libvirt_hooks.domain import Teaming, vf_alias, vf_rate
from libvirt_hooks.errors import LibvirtUnavailable, VmError
from libvirt_hooks.interfaces import Domain, Host, HostView, Hypervisor, choose, free_vfs
from libvirt_hooks.releasing import release
from libvirt_hooks.states import DRIVER_SECONDS, UNNEGOTIATED, Action, Reason, Situation, Step, VfState, decide
from ovs_flows.errors import OvsError
from ovs_flows.steering import Steering
from store import leases
from store.errors import LockBusy, StoreError
from store.leases import Cooldown, Guest, Lease, LeaseFile, Ledger, NicReport, Phase
from switchdev.errors import HostError

COOLDOWN_SECONDS = {Reason.PLUG_FAILED: 60.0, Reason.NO_DRIVER: 3600.0}
UNPLUG_SECONDS = 180.0
WATCH_SECONDS = 60.0

logger = logging.getLogger(__name__)


@dataclass
class Outcome:
    again: bool = False  # something changed, so look again at once
    changing: bool = False  # something is about to change by itself
    problems: list[str] = field(default_factory=list)
    view: HostView = field(default_factory=HostView)
    domains: Mapping[str, Domain] = field(default_factory=dict)


@dataclass(frozen=True)
class _Pair:
    uuid: str
    mac: str
    seen: Situation
    domain: Domain | None
    bridge: str | None
    detail: str

    def __str__(self) -> str:
        name = self.domain.definition.name if self.domain else self.seen.lease and self.seen.lease.name
        return f"{name} ({self.mac})"


class Reconciler:
    """Only one may run on a host: see `store.lease_locks.vm_job_lock`."""

    def __init__(self, host: Host, clock: Callable[[], float]) -> None:
        self._host = host
        self._clock = clock

    def run(self, hypervisor: Hypervisor | None, holds: Mapping[str, str]) -> Outcome:
        """Without a hypervisor it only keeps the guests reachable."""
        ledger = leases.load()
        domains = hypervisor.domains() if hypervisor else {}
        keys = {(lease.domain, lease.mac) for lease in ledger.leases}
        for uuid, domain in domains.items():
            keys.update((uuid, mac) for mac in (*domain.definition.enabled, *domain.definition.vfs))
        outcome = Outcome(view=self._host.observe(ledger.leases, keys), domains=domains)
        known = domains if hypervisor else None
        pairs = [self._look(uuid, mac, ledger, known, outcome.view, holds) for uuid, mac in sorted(keys)]
        if hypervisor:
            self._publish(pairs, domains, ledger, holds)
            self._tidy(hypervisor, pairs, outcome)
        # Attaching can take seconds, which a guest that has just lost its VF must not spend waiting.
        for pair in sorted(pairs, key=lambda pair: pair.seen.plugged is None):
            outcome.changing |= _changing(pair)
            try:
                try:
                    outcome.again |= self._advance(hypervisor, pair, domains)
                except LockBusy:
                    # `apply` or selftest may take minutes. Meanwhile the pair takes no VF, but is still steered.
                    outcome.changing = True
                    self._advance(hypervisor, replace(pair, seen=replace(pair.seen, busy=True)), domains)
            except (VmError, HostError, OvsError, StoreError) as error:
                outcome.problems.append(f"{pair}: {error}")
        return outcome

    def _look(
        self,
        uuid: str,
        mac: str,
        ledger: Ledger,
        domains: Mapping[str, Domain] | None,
        view: HostView,
        holds: Mapping[str, str],
    ) -> _Pair:
        lease, tap = ledger.lease_of(uuid, mac), view.taps.get((uuid, mac))
        domain = domains.get(uuid) if domains else None
        seen = Situation(
            now=self._clock(),
            lease=lease,
            vf_state=view.vf_states[lease.vf] if lease else VfState(),
            active=None if domains is None or (domain and not domain.answering) else domain is not None,
            taken_by_other=lease is not None and lease.vf in _passed_through(domains or {}),
        )
        if domain is None:
            return _Pair(uuid, mac, seen, None, None, "")
        definition, guest = domain.definition, _guest(ledger, domain)
        refusal = definition.refusal(mac) or (tap.refusal if tap else "its tap is on no Open vSwitch bridge")
        rest = guest.rests.get(mac)
        obstacle, detail = None, ""
        if mac not in definition.enabled:
            obstacle = Reason.DISABLED
        elif refusal:
            obstacle, detail = Reason.REFUSED, refusal
        elif ledger.drained:
            obstacle = Reason.DRAINED
        elif rest and seen.now < rest.until:
            obstacle, detail = Reason(rest.reason), rest.detail
        elif uuid in holds:
            obstacle = Reason.MIGRATING
        elif definition.interfaces[mac].alias not in guest.negotiated:
            obstacle = Reason.FAILOVER_UNKNOWN if guest.failover_unknown else Reason.NO_FAILOVER
        interface = definition.interfaces.get(mac)
        seen = replace(
            seen,
            running=domain.running,
            busy=domain.job is not None,
            plugged=definition.vfs.get(mac),
            outdated=definition.has_old_teaming(mac),
            obstacle=obstacle,
            max_rate=vf_rate(interface.outbound_kbits if interface else 0, tap.policing_kbits if tap else 0),
        )
        pair = _Pair(uuid, mac, seen, domain, tap.bridge if tap else None, detail)
        if decide(seen) == [Action.TAKE] and self._free_vf(pair, ledger, domains or {}) is None:
            return replace(pair, seen=replace(seen, obstacle=Reason.NO_FREE_VF))
        return pair

    def _free_vf(self, pair: _Pair, ledger: Ledger, domains: Mapping[str, Domain]) -> str | None:
        vf = choose(free_vfs(self._host.pool(), ledger, _passed_through(domains)), pair.bridge)
        return vf.address if vf else None

    def _publish(
        self, pairs: list[_Pair], domains: Mapping[str, Domain], read: Ledger, holds: Mapping[str, str]
    ) -> None:
        """Record what was seen, for the commands and the metrics."""
        # A guest whose pairs were disabled is remembered: it won't negotiate again when they are enabled.
        reports: dict[str, dict[str, NicReport]] = {uuid: {} for uuid in read.guests.keys() & domains.keys()}
        for pair in pairs:
            if pair.domain:
                reports.setdefault(pair.uuid, {})[pair.mac] = _report(pair)
        now = self._clock()
        with leases.locked() as file:
            ledger = file.ledger
            for uuid in read.guests.keys() - reports.keys():
                # The hook would have said how it ended.
                ledger = ledger.ending_migration(uuid, "unknown", now).with_guest(uuid, None)
            for uuid, nics in reports.items():
                if uuid in read.guests and uuid not in ledger.guests:
                    continue  # it has stopped since
                domain = domains[uuid]
                guest = replace(_guest(ledger, domain), name=domain.definition.name, nics=nics)
                # A hold is answered only when no VF can still be on its way into the guest.
                ledger = ledger.with_guest(uuid, replace(guest, hold=holds.get(uuid)) if domain.answering else guest)
                if domain.job is None:
                    ledger = ledger.ending_migration(uuid, "failed", now)
                elif domain.job.migration and uuid not in holds:
                    ledger = ledger.starting_migration(uuid, now - domain.job.seconds)
            file.write(ledger)

    def _tidy(self, hypervisor: Hypervisor, pairs: list[_Pair], outcome: Outcome) -> None:
        try:
            for vf in set(outcome.view.strays) - {pair.seen.plugged for pair in pairs}:
                with suppress(LockBusy), leases.locked(change_wait=0) as file:
                    if file.ledger.holder_of(vf) is None:
                        logger.info("removing the ports of VF %s, which has no lease", vf)
                        self._host.disconnect(vf)
                        # Ports outlive a reboot, and the VF may have been given other work since.
                        pooled = {each.address for each in self._host.pool()}
                        if vf in pooled - _passed_through(outcome.domains):
                            self._host.clear(vf)
            for pair in pairs:
                tap = outcome.view.taps.get((pair.uuid, pair.mac))
                if pair.domain and tap and tap.vm_name != pair.domain.definition.name:
                    self._host.name_tap(pair.uuid, pair.mac, pair.domain.definition.name)
            for uuid, domain in outcome.domains.items():
                if why := _why_stuck(domain):
                    logger.warning("%s: aborting its migration or save, since %s", domain.definition.name, why)
                    hypervisor.abort_job(uuid)
        except (VmError, HostError, OvsError) as error:
            outcome.problems.append(str(error))

    def _advance(self, hypervisor: Hypervisor | None, pair: _Pair, domains: Mapping[str, Domain]) -> bool:
        """Return whether that left more to do at once."""
        lease, steps = pair.seen.lease, decide(pair.seen)
        try:
            for step in steps:
                takes_vf = step is Action.TAKE or (step is Action.CONNECT and Action.ATTACH in steps)
                with leases.locked(change_wait=0 if takes_vf else None) as file:
                    if file.ledger.lease_of(pair.uuid, pair.mac) != lease:
                        return True
                    if lease is None:
                        return self._lease(file, pair, domains)
                    self._act(file, pair, lease, step)
                    lease = file.ledger.lease_of(pair.uuid, pair.mac)
                if hypervisor and lease and step in (Action.ATTACH, Action.DETACH):
                    self._hotplug(hypervisor, pair, lease, step)
        except (VmError, HostError) as error:
            if {Action.ATTACH, Action.LIMIT} & set(steps) and not isinstance(error, LibvirtUnavailable):
                with leases.locked() as file:
                    self._cool_down(file, pair, Reason.PLUG_FAILED, str(error))
            raise
        return lease != pair.seen.lease or any(isinstance(step, Steering) for step in steps)

    def _lease(self, file: LeaseFile, pair: _Pair, domains: Mapping[str, Domain]) -> bool:
        vf = pair.seen.plugged or self._free_vf(pair, file.ledger, domains)
        if vf is None or pair.domain is None:
            return False
        phase = Phase.PLUGGED if pair.seen.plugged else Phase.IDLE
        lease = Lease(vf, pair.uuid, pair.domain.definition.name, pair.mac, phase, self._clock())
        file.write(file.ledger.with_lease(lease))
        logger.info("%s: leased VF %s", pair, vf)
        return True

    def _act(self, file: LeaseFile, pair: _Pair, lease: Lease, step: Step) -> None:
        if isinstance(step, Phase):
            file.write(file.ledger.with_lease(replace(lease, phase=step, since=self._clock())))
        elif isinstance(step, Steering):
            self._host.steer(lease, step)
            if step is not pair.seen.steering:
                logger.info("%s: delivering to %s", pair, step)
        elif step is Action.CONNECT:
            self._host.connect(lease)
        elif step is Action.LIMIT:
            self._host.limit(limited := replace(lease, max_rate=pair.seen.max_rate))
            file.write(file.ledger.with_lease(limited))
        elif step is Action.ANNOUNCE:
            self._host.announce(lease)
        elif step is Action.PROBE:
            self._host.probe(lease)
        elif step is Action.GIVE_UP:
            detail = f"no driver in the guest took the VF in {DRIVER_SECONDS:.0f} s"
            self._cool_down(file, pair, Reason.NO_DRIVER, detail)
        elif step is Action.RELEASE:
            if release(file, self._host, lease):
                logger.info("%s: returned VF %s", pair, lease.vf)
        elif step is Action.EVICT:
            logger.warning("%s: its VF %s was passed to another guest without inhw", pair, lease.vf)
            self._host.disconnect(lease.vf)
            file.write(file.ledger.without_lease(lease.vf))

    def _hotplug(self, hypervisor: Hypervisor, pair: _Pair, lease: Lease, step: Step) -> None:
        assert pair.domain is not None
        definition = pair.domain.definition
        self._host.wait_for_datapath()
        if step is Action.DETACH:
            logger.info("%s: unplugging VF %s", pair, lease.vf)
            self._host.replay_after_unplug(lease)
            hypervisor.detach(pair.uuid, vf_alias(pair.mac))
        else:
            logger.info("%s: plugging VF %s", pair, lease.vf)
            standby = definition.interfaces[pair.mac].alias if definition.teaming is Teaming.TRANSIENT else None
            hypervisor.attach(pair.uuid, editing.hostdev(lease.vf, pair.mac, standby))

    def _cool_down(self, file: LeaseFile, pair: _Pair, reason: Reason, detail: str) -> None:
        if guest := file.ledger.guests.get(pair.uuid):
            rest = Cooldown(reason, detail, self._clock() + COOLDOWN_SECONDS[reason])
            file.write(file.ledger.with_guest(pair.uuid, replace(guest, rests=guest.rests | {pair.mac: rest})))


def note_failover(uuid: str, name: str, run: int, standby: str | None) -> None:
    """Record that the guest accepted failover on a standby or, with None, that it was reset and has yet to."""
    with leases.locked() as file:
        guest = file.ledger.guests.get(uuid)
        if guest is None and standby is None:
            return
        if guest is None or guest.run != run:
            guest = Guest(name, run)
        negotiated = tuple(sorted({*guest.negotiated, standby})) if standby else ()
        file.write(
            file.ledger.with_guest(uuid, replace(guest, negotiated=negotiated, rests={}, failover_unknown=False))
        )


def note_failover_unknown(domain: Domain) -> None:
    with leases.locked() as file:
        guest = replace(_guest(file.ledger, domain), failover_unknown=True)
        file.write(file.ledger.with_guest(domain.definition.uuid, guest))


def _guest(ledger: Ledger, domain: Domain) -> Guest:
    guest = ledger.guests.get(domain.definition.uuid)
    return guest if guest and guest.run == domain.run else Guest(domain.definition.name, domain.run)


def _passed_through(domains: Mapping[str, Domain]) -> set[str]:
    return {address for domain in domains.values() for address in domain.definition.passed_through}


def _report(pair: _Pair) -> NicReport:
    seen = pair.seen
    reason = None if seen.plugged and seen.obstacle in UNNEGOTIATED else seen.obstacle
    # With no rules of ours, the bridge delivers to the half that it last heard from.
    steering = seen.steering or (Steering.BOTH if seen.plugged else Steering.TAP)
    return NicReport(str(steering), seen.plugged is not None, reason and str(reason), pair.detail)


def _changing(pair: _Pair) -> bool:
    """Whether the next change will come with no event: the end of an arrival, or the guest's first frame on its VF."""
    seen, installed = pair.seen, pair.seen.vf_state.installed
    if pair.domain and pair.domain.job and pair.domain.answering:
        return seen.running and not pair.domain.job.outgoing
    return (
        seen.vf_state.driven
        and installed is not None
        and installed.state is Steering.BOTH
        and installed.age < WATCH_SECONDS
    )


def _why_stuck(domain: Domain) -> str | None:
    """QEMU waits for ever for a guest to give up a teamed VF."""
    job = domain.job
    if not (job and job.outgoing and domain.definition.vfs) or job.processed:
        return None
    if not domain.running:
        return "a paused guest can't give up its VF. Migrate it live, or save it with `inhw vm save`"
    return f"the guest has not given up its VF in {UNPLUG_SECONDS:.0f} s" if job.seconds > UNPLUG_SECONDS else None
