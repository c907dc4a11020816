"""Bring-up, the VM pool and doctor agree on which NIC a config names, and on which VFs are in use."""

import json
from dataclasses import replace

import pytest

from agent.bringup import guard
from agent.cli import run
from agent.daemon.metrics import exposition
from agent.daemon.state import State
from libvirt_hooks import host as vm_host
from libvirt_hooks import vfs
from libvirt_hooks.domain import Teaming
from offload_checks.model.host import HostState
from ovs_flows.steering import Steering
from store import journal, lease_locks, leases, lock
from store.config import parse
from store.errors import LockBusy
from store.leases import Lease, Phase
from switchdev.model import Link
from switchdev.network import Network
from tests.unit import doctor_hosts
from tests.unit.simulated_host import PFS
from tests.unit.test_bringup import PLAIN, host_with
from tests.unit.vm_world import POOL, UUID, World

POOLED = PLAIN.replace("vfs = 2", "vfs = 3\nvm_pool = [1, 2]")
MORE_VFS = POOLED.replace("vfs = 3", "vfs = 4")
MAC = "52:54:00:00:00:0a"


@pytest.fixture(autouse=True)
def own_files(monkeypatch, tmp_path):
    monkeypatch.setattr(journal, "PATH", tmp_path / "journal.json")
    monkeypatch.setattr(leases, "PATH", tmp_path / "leases.json")
    monkeypatch.setattr(lease_locks, "DIRECTORY", tmp_path)


def refusals(host):
    objections = guard.objections(host.plan(MORE_VFS), host.observe(True), Network())
    return [text.partition(". Step")[0] for text in objections]


def test_a_renamed_pf_is_found_by_the_name_in_the_config():
    host, config = host_with(POOLED), POOLED.replace("03:00.0", "enp3s0f0")
    host.journal = replace(host.journal, aliases={"enp3s0f0": PFS[0]})
    journal.save(host.journal)
    inventory = host.observe(False).inventory
    assert host.plan(config) == []
    assert [vf.index for _, _, vf in vfs.pool(parse(config), inventory)] == [1, 2]
    assert inventory.addresses_of(["enp3s0f0", "p1", "eth9"], journal.former_names()) == (*PFS, "eth9")
    state = State(10, ("enp3s0f0",), former_names=journal.former_names(), host=HostState(inventory))
    assert f'inhw_eswitch_configured{{pf="{PFS[0]}"}} 1' in exposition(state, 0).decode()


def test_doctor_finds_a_renamed_pf(monkeypatch, tmp_path, capsys):
    def findings():
        run(["doctor", "--json", "--config", str(config)])
        return [finding["id"] for finding in json.loads(capsys.readouterr().out)["findings"]]

    (config := tmp_path / "config.toml").write_text(PLAIN.replace("03:00.0", "enp3s0f0"))
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("offload_checks.check.take_samples", lambda *_, **__: (None, doctor_hosts.healthy()))
    assert findings() == ["nic-missing"]
    journal.save(journal.Journal(aliases={"enp3s0f0": PFS[0]}))
    assert findings() == []


@pytest.mark.parametrize("other", [Link("enp3s0f0", 90), Link("eth9", 90, altnames=("enp3s0f0",))])
def test_a_former_name_that_another_device_has_taken_names_no_nic(other):
    inventory = host_with(POOLED).observe(False).inventory
    assert replace(inventory, links=(*inventory.links, other)).find_nic("enp3s0f0", {"enp3s0f0": PFS[0]}) is None


def test_a_damaged_journal_does_not_empty_the_pool():
    journal.PATH.write_text("{")
    assert len(list(vfs.pool(parse(POOLED), host_with(POOLED).observe(False).inventory))) == 2


@pytest.mark.parametrize("phase", Phase)
def test_apply_refuses_to_destroy_a_leased_vf(phase):
    host = host_with(POOLED)
    assert refusals(host) == []
    with leases.locked() as file:
        file.write(file.ledger.with_lease(Lease("0000:04:02.0", UUID, "web", MAC, phase, 0)))
    assert refusals(host) == [f"VF 2 of {PFS[0]} (0000:04:02.0) is leased to VM web"]


def test_a_vf_that_is_up_without_an_address_is_free_for_neither_apply_nor_a_vm(monkeypatch):
    host = host_with(PLAIN.replace("vfs = 2", "vfs = 3"), POOLED)
    host.world.devices["eth0v1"].up = True
    assert refusals(host) == [f"VF 1 of {PFS[0]} (0000:04:01.0) is eth0v1, which is up"]
    monkeypatch.setattr(vm_host.inventory, "observe", lambda: host.observe(False).inventory)
    assert [vf.address for vf in vm_host.LinuxHost(lambda: parse(POOLED)).pool()] == ["0000:04:02.0"]


def test_taking_a_vf_and_changing_the_host_exclude_each_other():
    with leases.locked(change_wait=0), pytest.raises(LockBusy), lock.change_lock(0):
        pass
    with lock.change_lock(0):
        with pytest.raises(LockBusy), leases.locked(change_wait=0):
            pass
        with leases.locked() as file:
            assert file.ledger.leases == ()


def test_no_vf_is_leased_or_reserved_while_the_host_is_being_changed(monkeypatch):
    world = World(monkeypatch)
    vm, world.applying = world.boot("web", (MAC,)), True
    outcome = world.reconcile()
    with pytest.raises(LockBusy):
        world.announce_arrival("db", ("52:54:00:00:00:0b",), Teaming.TRANSIENT)
    assert (world.ledger.leases, outcome.problems, outcome.changing) == ((), [], True)
    world.applying = False
    world.settle()
    assert vm.vfs == {MAC: POOL[0]}


def test_a_guest_is_steered_and_stopped_while_the_host_is_being_changed(monkeypatch):
    world = World(monkeypatch)
    vm = world.boot("web", (MAC,))
    world.settle()
    assert world.state_of(POOL[0]) is Steering.VF
    world.applying, vm.vfs, vm.driven = True, {}, set()
    assert world.reconcile().problems == []
    assert (world.state_of(POOL[0]), vm.vfs) == (Steering.TAP, {})
    world.stop("web")
    assert world.ledger.leases == ()


def test_a_vm_whose_vf_is_reserved_starts_while_the_host_is_being_changed(monkeypatch):
    world = World(monkeypatch)
    vm = world.announce_arrival("web", (MAC,), Teaming.TRANSIENT)
    world.applying = True
    world.start_arrival(vm)
    assert world.state_of(vm.vfs[MAC]) is Steering.BOTH
