"""Leases and steering under any order of events, with the service or a hook killed or overtaken between any steps.

`World.check` runs after every change, and holds the two rules: no VF is leased twice, and none is freed while a
guest holds it.
"""

import contextlib
import itertools
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from libvirt_hooks.domain import Teaming
from libvirt_hooks.errors import VmError
from libvirt_hooks.interfaces import Job
from ovs_flows.steering import Steering
from store.errors import StoreError
from tests.unit.vm_world import POOL, Crash, World

MACS = {"a": ("52:54:00:00:00:0a",), "b": ("52:54:00:00:00:0b",), "c": ("52:54:00:00:00:0c", "52:54:00:00:01:0c")}
names, teamings = st.sampled_from(sorted(MACS)), st.sampled_from(Teaming)
fuses = st.none() | st.integers(0, 24)


class Hypervisor(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patches = pytest.MonkeyPatch()
        self.world = World(self.patches)
        self.announced = {}

    @contextlib.contextmanager
    def killed_after(self, fuse, instead=None):
        self.world.fuse, self.world.on_fuse = fuse, instead
        with contextlib.suppress(Crash):
            yield
        self.world.fuse = self.world.on_fuse = None

    @rule(name=names, teaming=teamings, failover=st.booleans())
    def boot(self, name, teaming, failover):
        if name not in self.world.vms:
            self.world.boot(name, MACS[name], teaming, failover)

    @rule(name=names, hook=st.booleans(), fuse=fuses)
    def stop(self, name, hook, fuse):
        if name in self.world.vms:
            with self.killed_after(fuse):
                self.world.stop(name, hook=hook)

    @rule(name=names, teaming=teamings, fuse=fuses)
    def migrate_hook(self, name, teaming, fuse):
        with self.killed_after(fuse), contextlib.suppress(VmError):
            self.announced[name] = self.world.announce_arrival(name, MACS[name], teaming)

    @rule(name=names, fuse=fuses)
    def start_hook(self, name, fuse):
        if name in self.announced and name not in self.world.vms:
            with self.killed_after(fuse), contextlib.suppress(VmError, StoreError):
                self.world.start_arrival(self.announced.pop(name))

    @rule(name=names, running=st.booleans(), job=st.sampled_from([None, Job(True, True, processed=1)]))
    def change_state(self, name, running, job):
        if vm := self.world.vms.get(name):
            vm.running, vm.job = running, job
            self.world.negotiate(vm)

    @rule(passes=st.integers(1, 3), fuse=fuses, libvirt=st.sampled_from([True, True, True, False]))
    def reconcile(self, passes, fuse, libvirt):
        with self.killed_after(fuse):
            for _ in range(passes):
                self.world.reconcile(libvirt)

    @rule(fuse=st.integers(0, 24), leaving=names, coming=names, back=st.booleans())
    def reconcile_overtaken(self, fuse, leaving, coming, back):
        """In the middle of a pass one VM stops, another arrives, and the first may start again."""

        def overtake():
            if leaving in self.world.vms:
                self.world.stop(leaving)
            if coming not in self.world.vms:
                with contextlib.suppress(VmError):
                    self.world.start_arrival(self.world.announce_arrival(coming, MACS[coming], Teaming.TRANSIENT))
            if back:
                self.boot(leaving, Teaming.AGENT, True)

        with self.killed_after(fuse, overtake):
            for _ in range(2):
                self.world.reconcile()

    @rule(drivers=st.booleans(), seconds=st.sampled_from([1, 40, 400]))
    def time_passes(self, drivers, seconds):
        self.world.now += seconds
        self.world.let_guests_work(drivers)

    @rule(name=names, held=st.booleans(), drained=st.sampled_from([False, False, True]))
    def operator(self, name, held, drained):
        self.world.holds = {name: "token"} if held else {}
        self.world.ledger = replace(self.world.ledger, drained=drained)

    @rule()
    def restart_ovs(self):
        self.world.rules.clear()

    @invariant()
    def the_two_rules_hold(self):
        self.world.check()

    def teardown(self):
        """Left in peace, it hands out every VF that is wanted, offloads them all, and leaks none."""
        try:
            world = self.world
            world.fuse = world.on_fuse = None
            world.holds, world.ledger, world.now = {}, replace(world.ledger, drained=False), world.now + 4000
            for vm in world.vms.values():
                vm.running, vm.job = True, None
                world.negotiate(vm)
            world.settle()
            plugged = [vf for vm in world.vms.values() for vf in vm.vfs.values()]
            assert len(plugged) == min(len(POOL), sum(len(vm.macs) for vm in world.vms.values()))
            assert sorted(plugged) == sorted(lease.vf for lease in world.ledger.leases)
            assert all(world.state_of(vf) is Steering.VF for vf in plugged)
        finally:
            self.patches.undo()


TestHypervisor = Hypervisor.TestCase
TestHypervisor.settings = settings(max_examples=60, stateful_step_count=40)


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_kill_or_a_restart_of_the_vm_at_every_step_of_its_life(overtaken):
    """The random walk seldom gets far into one life, so this goes through every point of one."""
    for fuse in itertools.count():
        machine = Hypervisor()
        world = machine.world
        world.boot("a", MACS["a"])

        def overtake(world=world):
            world.stop("a")
            with contextlib.suppress(VmError):
                world.start_arrival(world.announce_arrival("c", MACS["c"], Teaming.TRANSIENT))
            world.boot("a", MACS["a"])

        with machine.killed_after(fuse, overtake if overtaken else None):
            world.settle()
            world.ledger = replace(world.ledger, drained=True)
            world.settle()
            if world.fuse is not None:
                machine.teardown()
                break
        machine.teardown()
    assert fuse > 40


def test_an_arriving_vm_is_delivered_to_on_both_after_ovs_restarts_while_libvirt_is_away():
    state = Hypervisor()
    state.reconcile_overtaken(fuse=0, leaving="a", coming="a", back=False)
    state.restart_ovs()
    state.reconcile(passes=1, fuse=None, libvirt=False)
    assert {state.world.state_of(vf) for vf in state.world.vms["a"].vfs.values()} == {Steering.BOTH}
    state.teardown()
