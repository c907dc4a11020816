"""A hypervisor in memory, behind the reconciler's two interfaces. Each change can be the last before a crash."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field, replace

from libvirt_hooks import operations
from libvirt_hooks.domain import Definition, Interface, Teaming, mac_of_alias, parse
from libvirt_hooks.errors import VmError
from libvirt_hooks.interfaces import Domain, HostView, Job, PoolVf, Tap
from libvirt_hooks.reconciler import Reconciler, note_failover
from libvirt_hooks.states import VfState
from ovs_flows.errors import OvsError
from ovs_flows.steering import Installed, Steering
from store import lease_locks, leases
from store.errors import LockBusy
from switchdev.errors import HostError

POOL = ("0000:03:00.2", "0000:03:00.3")
UUID = "00000000-0000-4000-8000-000000000000"


class Crash(BaseException):
    """kill -9"""


@dataclass
class Vm:
    name: str
    macs: tuple[str, ...]
    run: int
    teaming: Teaming = Teaming.AGENT
    enabled: bool = True
    outbound_kbits: int = 0
    answering: bool = True
    running: bool = True
    job: Job | None = None
    vfs: dict[str, str] = field(default_factory=dict)  # in its XML, by MAC
    driven: set[str] = field(default_factory=set)  # MACs
    asked: set[str] = field(default_factory=set)  # MACs whose VF it was asked to give up

    def definition(self):
        teamed = self.vfs if self.teaming is Teaming.TRANSIENT else ()
        return Definition(
            self.name,
            self.name,
            self.teaming,
            enabled=self.macs if self.enabled else (),
            interfaces={
                mac: Interface(mac, f"ua-{mac}", "br0", standby=True, outbound_kbits=self.outbound_kbits)
                for mac in self.macs
            },
            vfs=dict(self.vfs),
            teamed=frozenset(teamed),
            passed_through=frozenset(self.vfs.values()),
        )


class World:
    """Domains go by name where libvirt has UUIDs."""

    def __init__(self, monkeypatch):
        self.now, self.runs, self.ledger = 0.0, 0, leases.Ledger()
        self.vms, self.holds = {}, {}
        self.macs, self.ports, self.rules = {}, {}, {}  # by VF
        self.refusal = self.attach_error = self.limit_error = None
        self.rates, self.bound, self.networks, self.replays, self.policing = {}, set(), {}, [], 0
        self.fuse, self.on_fuse, self.locked = None, None, False
        self.aborted, self.applying = [], False
        monkeypatch.setattr(leases, "load", lambda: self.ledger)
        monkeypatch.setattr(leases.LeaseFile, "write", lambda file, new: self._write(new, file))
        monkeypatch.setattr(lease_locks, "ledger_lock", self._lock)
        monkeypatch.setattr(leases, "change_lock", self._change_lock)

    def _change_lock(self, wait):
        assert not self.locked, "the change lock comes before the ledger's"
        if self.applying:
            raise LockBusy("another inhw is changing the host.")
        return contextlib.nullcontext()

    def _write(self, ledger, file):
        if ledger != file.ledger:
            self._step()
            self.ledger = file.ledger = ledger
            self.check()

    @contextlib.contextmanager
    def _lock(self):
        self._step()
        assert not self.locked
        self.locked = True
        try:
            yield
        finally:
            self.locked = False

    def _step(self):
        """Burn the fuse. What others do can happen only while we don't hold the lock; a crash can at any time."""
        if self.fuse is None:
            return
        self.fuse -= 1
        if self.fuse < 0 and not (self.on_fuse and self.locked):
            self.fuse = None
            if self.on_fuse is None:
                raise Crash
            self.on_fuse()

    def _call_libvirt(self):
        assert not self.locked, "libvirt may be waiting for a hook that waits for this lock"
        self._step()

    def check(self):
        leased = [lease.vf for lease in self.ledger.leases]
        assert len(leased) == len(set(leased)), "one VF is leased twice"
        for vm in self.vms.values():
            for mac, vf in vm.vfs.items():
                lease = self.ledger.holder_of(vf)
                assert lease, f"{vf} is free while {vm.name} holds it"
                assert (lease.domain, lease.mac) == (vm.name, mac), f"{vf} is {vm.name}'s and {lease.name}'s"
                assert self.macs.get(vf) == mac
                assert self.ports.get(vf) in (None, (vm.name, mac, vm.run)), "it gets another VM's frames"
        assert self.macs.keys() | self.ports.keys() <= set(leased), "a free VF is not clean"

    # The host

    def observe(self, leased, pairs):
        self._step()
        taps = {
            (vm.name, mac): Tap("tap", "br0", self.refusal, vm.name, self.policing)
            for vm in self.vms.values()
            for mac in vm.macs
        }
        return HostView(
            {lease.vf: self._vf_state(lease) for lease in leased},
            taps,
            tuple(self.ports.keys() - {each.vf for each in leased}),
        )

    def _vf_state(self, lease):
        connected, rule = self._connected(lease), self.rules.get(lease.vf)
        return VfState(
            held=self.is_held(lease.vf),
            driven=any(vm.vfs.get(mac) == lease.vf for vm in self.vms.values() for mac in vm.driven),
            has_tap=lease.domain in self.vms,
            has_ports=lease.vf in self.ports,
            connected=connected,
            installed=replace(rule, age=self.now - rule.age) if rule and connected else None,
        )

    def _connected(self, lease):
        vm = self.vms.get(lease.domain)
        return vm is not None and self.ports.get(lease.vf) == (vm.name, lease.mac, vm.run)

    def pool(self):
        return [PoolVf(vf, "pf") for vf in POOL if not self.is_held(vf)]

    def is_held(self, vf):
        """QEMU opens a teamed VF only as the guest arrives."""
        return any(vf in vm.vfs.values() and (vm.running or not vm.job) for vm in self.vms.values())

    def network_bridge(self, network):
        return self.networks.get(network)

    def bind(self, vf):
        self._step()
        self.bound.add(vf)

    def limit(self, lease):
        if self.limit_error:
            raise HostError(self.limit_error)
        self._step()
        self.rates[lease.vf] = lease.max_rate

    def replay_after_unplug(self, lease):
        self.replays.append(lease.vf)

    def connect(self, lease):
        if lease.domain not in self.vms:
            raise OvsError("no tap")
        self._step()
        self.macs[lease.vf], self.rates[lease.vf] = lease.mac, lease.max_rate
        self._step()
        if not self._connected(lease):
            self.rules.pop(lease.vf, None)
        self.ports[lease.vf] = lease.domain, lease.mac, self.vms[lease.domain].run
        self.check()

    def steer(self, lease, state):
        self._step()
        if not self._connected(lease):
            raise OvsError("no ports")
        assert state is not Steering.TAP or lease.mac not in self.vms[lease.domain].vfs, "the guest would be cut off"
        self.rules[lease.vf] = Installed(state, self.now)  # the age holds the time of entry

    def disconnect(self, vf):
        assert not any(vf in vm.vfs.values() for vm in self.vms.values())
        for table in (self.rules, self.ports):
            self._step()
            table.pop(vf, None)

    def clear(self, vf):
        self._step()
        self.macs.pop(vf, None)
        self.rates.pop(vf, None)
        self.check()

    def wait_for_datapath(self):
        self._step()

    def announce(self, lease):
        self._step()

    probe = announce

    # libvirt

    def domains(self):
        self._call_libvirt()
        return {
            vm.name: Domain(vm.definition(), vm.run, vm.running, vm.job if vm.answering else Job(), vm.answering)
            for vm in self.vms.values()
        }

    def attach(self, domain, device):
        self._call_libvirt()
        vm = self._for_hotplug(domain)
        if self.attach_error:
            raise VmError(self.attach_error)
        ((mac, vf),) = parse(f"<domain><uuid>{UUID}</uuid><devices>{device}</devices></domain>").vfs.items()
        if mac in vm.vfs:
            raise VmError("the alias is taken")
        assert bool(re.search("transient", device)) == (vm.teaming is Teaming.TRANSIENT) or vm.run != self._run_of(vf)
        assert self.state_of(vf) in (Steering.BOTH, None)
        vm.vfs[mac] = vf
        if self._run_of(vf) != vm.run:
            self.ports.pop(vf, None)  # they served a tap that is gone
        self.check()
        self._step()

    def _run_of(self, vf):
        return self.ports.get(vf, (None,) * 3)[2]

    def detach(self, domain, alias):
        self._call_libvirt()
        vm, mac = self._for_hotplug(domain), mac_of_alias(alias)
        if mac not in vm.vfs:
            raise VmError("no such device")
        assert self.state_of(vm.vfs[mac]) in (Steering.BOTH, None) or self.on_fuse
        vm.asked.add(mac)

    def _for_hotplug(self, domain):
        if domain not in self.vms or self.vms[domain].job:
            raise VmError("not running, or busy")
        return self.vms[domain]

    def abort_job(self, domain):
        self.aborted.append(domain)

    # What happens

    def state_of(self, vf):
        return self.rules[vf].state if vf in self.rules else None

    def reconcile(self, libvirt=True):
        return Reconciler(self, lambda: self.now).run(self if libvirt else None, dict(self.holds))

    def boot(self, name, macs, teaming=Teaming.AGENT, failover=True):
        self.runs += 1
        vm = self.vms[name] = Vm(name, macs, self.runs, teaming)
        if failover:
            self.negotiate(vm)
        return vm

    def negotiate(self, vm):
        for mac in vm.macs:
            note_failover(vm.name, vm.name, vm.run, f"ua-{mac}")

    def announce_arrival(self, name, macs, teaming):
        """The `migrate` hook. Returns the domain that libvirt would go on to start."""
        self.runs += 1
        vm = Vm(name, macs, self.runs, teaming, running=False, job=Job())
        if teaming is Teaming.TRANSIENT:
            vm.vfs = {mac: f"0000:81:00.{index}" for index, mac in enumerate(macs)}
        vm.vfs = operations.arrive(self, vm.definition(), self.now)
        return vm

    def start_arrival(self, vm):
        """The `start` hook. If it fails, there is no VM."""
        self.vms[vm.name] = replace(vm, vfs={})
        try:
            operations.start(self, vm.definition(), self.now)
            self.vms[vm.name] = vm
        except BaseException:
            del self.vms[vm.name]
            raise

    def stop(self, name, reason="destroyed", hook=True):
        vm = self.vms.pop(name)
        if hook:
            operations.stop(self, vm.definition(), reason, self.now)

    def let_guests_work(self, drivers=True):
        """Each running guest answers hotplug, and sends a frame on the half that it prefers."""
        for vm in (vm for vm in self.vms.values() if vm.running):
            for mac in vm.asked:
                vm.vfs.pop(mac, None)
            vm.asked.clear()
            vm.driven = set(vm.vfs) if drivers else set()
            for lease in (lease for lease in self.ledger.leases if lease.domain == vm.name and lease.vf in self.rules):
                half = "from_vf" if lease.mac in vm.driven else "from_tap"
                self.rules[lease.vf] = replace(self.rules[lease.vf], **{half: 1})

    def settle(self, drivers=True):
        for _ in range(30):
            self.now += 2
            self.let_guests_work(drivers)
            outcome = self.reconcile()
            if not (outcome.again or Steering.BOTH in map(self.state_of, POOL) or outcome.problems):
                return
