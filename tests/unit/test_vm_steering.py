"""What the reconciler does in each situation, and the rules that it installs."""

from dataclasses import replace

import pytest

from libvirt_hooks import host
from libvirt_hooks.domain import Teaming
from libvirt_hooks.errors import VmError
from libvirt_hooks.interfaces import Job, PoolVf, choose
from libvirt_hooks.reconciler import note_failover_unknown
from libvirt_hooks.states import Action, Reason, Situation, VfState, decide
from ovs_flows import frames, service, steering
from ovs_flows.pair_ports import PairPort, Ports, build_ports
from ovs_flows.steering import Installed, Layout, Steering
from store.leases import Lease, Ledger, Phase, Tally
from tests.unit.vm_world import POOL, World

MAC, OTHER, THIRD = "52:54:00:00:00:0a", "52:54:00:00:00:0b", "52:54:00:00:00:0c"
VF = POOL[0]
LEASE = Lease(VF, "a", "a", MAC, Phase.PLUGGED, 0)


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


@pytest.fixture
def vm(world):
    vm = world.boot("a", (MAC,))
    world.settle()
    assert (vm.vfs, world.state_of(VF)) == ({MAC: VF}, Steering.VF)
    return vm


def reasons(world):
    return {mac: nic.reason for guest in world.ledger.guests.values() for mac, nic in guest.nics.items()}


def test_each_nic_gets_a_vf_while_they_last_and_the_next_one_that_comes_free(world):
    world.boot("a", (MAC, OTHER))
    late = world.boot("b", (THIRD,))
    world.settle()
    assert reasons(world) == {MAC: None, OTHER: None, THIRD: "no-free-vf"}
    world.stop("a")
    assert (world.ledger.leases, world.macs, world.ports) == ((), {}, {})
    world.settle()
    assert late.vfs == {THIRD: VF}


def test_a_guest_without_failover_stays_on_virtio(world):
    vm = world.boot("a", (MAC,), failover=False)
    world.settle()
    assert (vm.vfs, world.ledger.leases, reasons(world)) == ({}, (), {MAC: "no-failover"})


def test_a_guest_that_unloads_its_driver_gets_both_without_sending_and_loses_the_vf_in_the_end(world, vm):
    vm.driven.clear()
    world.reconcile()
    assert world.state_of(VF) is Steering.BOTH
    world.now += 400
    world.settle(drivers=False)
    world.settle(drivers=False)
    assert (vm.vfs, world.ledger.leases, reasons(world)) == ({}, (), {MAC: "no-driver"})
    world.negotiate(vm)
    world.settle()
    assert vm.vfs


@pytest.mark.parametrize("libvirt", [True, False])
def test_unicast_on_the_tap_or_lost_rules_bring_both(world, vm, libvirt):
    world.rules[VF] = replace(world.rules[VF], from_tap=1)
    world.reconcile(libvirt)
    assert world.state_of(VF) is Steering.BOTH
    world.rules.clear()
    world.reconcile(libvirt)
    assert world.state_of(VF) is Steering.BOTH


def test_a_paused_guest_keeps_its_vf_through_a_drain(world, vm):
    vm.running, world.ledger = False, replace(world.ledger, drained=True)
    world.settle()
    assert (vm.vfs, vm.asked, world.state_of(VF)) == ({MAC: VF}, set(), Steering.BOTH)
    vm.running = True
    world.settle()
    assert (vm.vfs, world.ledger.leases) == ({}, ())


def test_a_hold_unplugs_but_keeps_the_lease_until_it_ends(world, vm):
    world.holds = {"a": "token"}
    world.settle()
    guest = world.ledger.guests["a"]
    assert (vm.vfs, world.ledger.holder_of(VF).name, guest.hold, guest.nics[MAC].is_on_tap) == ({}, "a", "token", True)
    world.holds = {}
    world.settle()
    assert vm.vfs == {MAC: VF}


def test_a_limit_put_on_the_tap_takes_the_vf_away(world, vm):
    world.refusal = "a VF would bypass the rate limit"
    world.settle()
    assert (vm.vfs, reasons(world)) == ({}, {MAC: "refused"})


def test_the_lower_of_two_outbound_limits_becomes_the_vfs_rate_and_follows_changes(world, vm):
    for vm.outbound_kbits, world.policing, rate in ((80_500, 0, 80), (80_500, 20_000, 20), (0, 0, 0)):
        world.settle()
        assert (vm.vfs, world.rates[VF], world.ledger.holder_of(VF).max_rate) == ({MAC: VF}, rate, rate)


def test_a_vf_that_will_not_take_the_limit_is_taken_away(world, vm):
    vm.outbound_kbits, world.limit_error = 80_000, "no rates here"
    for _ in range(4):
        world.reconcile()
        world.let_guests_work()
    assert (vm.vfs, reasons(world)) == ({}, {MAC: Reason.PLUG_FAILED})


def test_a_vm_whose_qemu_hangs_keeps_its_lease_answers_no_hold_and_holds_up_no_other(world, vm):
    other = world.boot("b", (OTHER,))
    world.settle()
    vm.answering, vm.vfs, world.holds = False, {}, {"a": "token"}  # as far as libvirt's XML shows
    world.ledger = replace(world.ledger, drained=True)
    world.settle()
    assert (other.vfs, [lease.vf for lease in world.ledger.leases], world.replays) == ({}, [VF], [POOL[1]])
    assert world.ledger.guests["a"].hold is None


def test_a_guest_that_cannot_be_asked_about_failover_is_not_said_to_have_refused_it(world):
    vm = world.boot("a", (MAC,), failover=False)
    note_failover_unknown(world.domains()["a"])
    world.settle()
    assert (vm.vfs, reasons(world)) == ({}, {MAC: Reason.FAILOVER_UNKNOWN})
    world.negotiate(vm)
    world.settle()
    assert vm.vfs == {MAC: VF}


@pytest.mark.parametrize(("datapaths", "waits", "seconds"), [(1, 2, 0), (2, 0, 1.5)])
def test_the_datapath_is_waited_for_beside_a_userspace_one_too(monkeypatch, datapaths, waits, seconds):
    calls, slept = [], []
    sections = ["system@ovs-system:\n  dump duration : 250ms\n", "netdev@ovs-netdev:\n  dump duration : 1ms\n"]
    monkeypatch.setattr(service.appctl, "call", lambda command: calls.append(command) or "".join(sections[:datapaths]))
    monkeypatch.setattr(service.time, "sleep", slept.append)
    service.wait_for_revalidation()
    assert (calls.count("revalidator/wait"), sum(slept)) == (waits, seconds)


def test_a_running_vm_loses_its_vf_when_disabled_and_gets_one_when_enabled_again(world, vm):
    vm.enabled = False
    world.settle()
    assert (vm.vfs, world.ledger.leases, reasons(world)) == ({}, (), {})
    vm.enabled = True
    world.settle()
    assert vm.vfs


def test_a_vf_that_will_not_plug_is_returned_and_the_next_one_tried(world):
    vm, world.attach_error = world.boot("a", (MAC,)), "no IOMMU"
    world.settle()
    assert (world.ledger.leases, world.ledger.guests["a"].nics[MAC].detail) == ((), "no IOMMU")
    world.attach_error, world.now = None, world.now + 61
    world.settle()
    assert vm.vfs == {MAC: POOL[1]}


def test_a_lost_ledger_is_rebuilt_from_the_running_vms(world, vm):
    world.ledger, world.check = Ledger(), lambda: None
    world.settle()
    assert (world.ledger.holder_of(VF).mac, vm.vfs, world.state_of(VF)) == (MAC, {MAC: VF}, Steering.VF)


def test_a_reservation_expires_unless_its_vm_comes(world):
    world.start_arrival(world.announce_arrival("a", (MAC,), Teaming.AGENT))
    world.announce_arrival("b", (OTHER,), Teaming.AGENT)
    world.settle()
    assert len(world.ledger.leases) == 2
    world.now += 400
    world.settle()
    assert [lease.name for lease in world.ledger.leases] == ["a"]


def test_a_teamed_vm_arrives_with_all_of_its_vfs_or_reserves_none(world, vm):
    with pytest.raises(VmError, match="b: this host has no free VF"):
        world.announce_arrival("b", (OTHER, THIRD), Teaming.TRANSIENT)
    assert len(world.ledger.leases) == 1
    world.start_arrival(world.announce_arrival("b", (OTHER,), Teaming.TRANSIENT))
    assert (world.vms["b"].vfs, world.state_of(POOL[1])) == ({OTHER: POOL[1]}, Steering.BOTH)


def test_migrations_by_others_get_both_and_are_counted_once(world, vm):
    for ending in ("failed", "completed"):
        vm.job = Job(outgoing=True, migration=True, seconds=1, processed=1)
        world.reconcile()
        assert world.state_of(VF) is Steering.BOTH
        world.now += 4
        vm.job = None
        if ending == "completed":
            world.stop("a", "migrated")
        world.reconcile()
    assert world.ledger.migrations == {"failed": Tally(1, 5), "completed": Tally(1, 5)}


@pytest.mark.parametrize(
    ("running", "seconds", "processed", "aborted"),
    [(False, 1, 0, ["a"]), (True, 200, 0, ["a"]), (True, 20, 0, []), (False, 200, 5, [])],
)
def test_a_migration_that_waits_for_the_unplug_in_vain_is_aborted(world, vm, running, seconds, processed, aborted):
    vm.running, vm.job = running, Job(True, True, seconds, processed)
    world.reconcile()
    assert world.aborted == aborted


def test_a_vf_is_not_freed_while_a_process_holds_it_and_is_left_to_a_usurper():
    assert decide(Situation(0, LEASE, VfState(held=True))) == []
    assert decide(Situation(0, LEASE, VfState(held=True), taken_by_other=True)) == [Action.EVICT]
    assert decide(Situation(0, LEASE, VfState(exists=False), active=True, running=True)) == [Action.RELEASE]


def test_a_silent_guest_is_prodded_however_long_its_migration_took():
    vf_state = VfState(held=True, driven=True, connected=True, installed=Installed(Steering.BOTH, age=900))
    assert decide(Situation(0, LEASE, vf_state, active=True, running=True, plugged=VF)) == [Action.PROBE]


@pytest.mark.parametrize(("driven", "steps"), [(True, [Steering.VF]), (False, [])])
def test_under_ovn_the_port_follows_the_guests_driver(driven, steps):
    vf_state = VfState(held=True, driven=driven, connected=True, installed=Installed(Steering.TAP), can_do_both=False)
    seen = Situation(0, LEASE, vf_state, active=True, busy=True, plugged=VF, obstacle=Reason.NO_FAILOVER)
    assert decide(seen) == steps


@pytest.mark.parametrize(("can_do_both", "state"), [(True, Steering.BOTH), (False, Steering.TAP)])
def test_a_plug_begins_in_both_or_under_ovn_on_the_tap(can_do_both, state):
    seen = Situation(0, replace(LEASE, phase=Phase.IDLE), VfState(can_do_both=can_do_both), active=True, running=True)
    assert [step for step in decide(seen) if step in (*Steering, Action.ATTACH)] == [state, Action.ATTACH]


def test_a_vf_comes_from_a_nic_that_serves_the_bridge():
    anywhere, other, own = PoolVf("1", "pf"), PoolVf("2", "pf", frozenset({"x"})), PoolVf("3", "pf", frozenset({"br0"}))
    assert [choose(pool, "br0") for pool in ([anywhere, other, own], [other, anywhere], [other])] == [
        own,
        anywhere,
        None,
    ]
    assert [choose(pool, None) for pool in ([own, anywhere], [own])] == [anywhere, None]


# As Open vSwitch 3.5 prints them.
DUMP = """OFPST_FLOW reply (OF1.4) (xid=0x2):
 cookie=COOKIE, duration=7.618s, table=0, n_packets=0, n_bytes=0, priority=60002,in_port=5,dl_src=MAC actions=drop
 cookie=COOKIE, duration=7.618s, table=0, n_packets=9, n_bytes=0, priority=60001,in_port=3,dl_src=MAC actions=output:5
 cookie=COOKIE, duration=7.618s, table=0, n_packets=7, n_bytes=498, priority=60001,in_port=4,dl_src=MAC actions=output:5
 cookie=COOKIE, duration=7.618s, table=0, n_packets=2, n_bytes=0, priority=60002,in_port=3,dl_src=MAC actions=output:5
 cookie=COOKIE, duration=7.618s, table=0, n_packets=6, n_bytes=404, priority=60001,in_port=5 actions=output:4,output:3
 cookie=COOKIE, duration=7.618s, table=0, n_packets=0, n_bytes=0, priority=60000,in_port=3 actions=drop
 cookie=COOKIE, duration=7.618s, table=0, n_packets=0, n_bytes=0, priority=60000,in_port=4 actions=drop
 cookie=0x0, duration=20.834s, table=0, n_packets=31, n_bytes=2380, in_port=8 actions=NORMAL
"""


def test_the_state_is_read_back_only_from_a_whole_set_of_rules_for_these_ports():
    layout = Layout(VF, MAC, tap=3, representor=4, back=5, epoch="1")
    rules = steering.parse_rules(DUMP.replace("COOKIE", hex(layout.cookie)))
    assert steering.read_state(layout, rules) == Installed(Steering.BOTH, 7.618, from_vf=7, from_tap=2)
    assert steering.read_state(layout, rules[1:]) is None
    assert steering.read_state(replace(layout, epoch="2"), rules) is None
    assert host.refusal(Ports(), PairPort("vnet0", "br0", ofport=3), rules) is None
    assert "OpenFlow rules that name vnet1" in host.refusal(Ports(), PairPort("vnet1", "br0", ofport=8), rules)


@pytest.mark.parametrize(
    ("root", "bridge", "interface", "expected"),
    [
        ([], {}, {}, None),
        ([], {"fail_mode": "secure"}, {}, "a controller other than OVN"),
        ([["ovn-remote", "tcp:192.0.2.1:6642"]], {"fail_mode": "secure"}, {}, None),
        ([], {"rstp_enable": True}, {}, "spanning tree"),
        ([], {"protocols": "OpenFlow13"}, {}, "lack OpenFlow10"),
        ([], {}, {"ingress_policing_rate": 1000}, None),
        ([], {}, {"ingress_policing_rate": 999}, "rate limit on vnet0 is below 1 Mbit/s"),
    ],
)
def test_a_tap_whose_policy_a_vf_would_escape_is_refused(root, bridge, interface, expected):
    empty = ["set", []]
    unset = dict.fromkeys(("fail_mode", "controller", "protocols", "qos", "tag", "trunks", "vlan_mode"), empty)
    unset |= dict.fromkeys(("stp_enable", "rstp_enable", "protected", "ingress_policing_rate"), False)
    ids = ["map", [["vm-id", "a"], ["attached-mac", MAC]]]
    ports = build_ports(
        [{"external_ids": ["map", root]}],
        [unset | {"name": "br-int", "ports": ["uuid", "p"]} | bridge],
        [unset | {"_uuid": ["uuid", "p"], "interfaces": ["uuid", "i"], "external_ids": ["map", []]}],
        [unset | {"_uuid": ["uuid", "i"], "name": "vnet0", "ofport": 1, "external_ids": ids} | interface],
    )
    refusal = host.refusal(ports, ports.taps["a", MAC], [])
    assert expected in refusal if expected else refusal is None


def test_the_made_up_frames_are_well_formed():
    announcement, probe = frames.announcement(MAC), frames.probe()
    assert (len(announcement), announcement[6:14].hex()) == (60, "52540000000a8035")
    covered = probe[22:] + bytes([0, 8, 0, 58])
    assert sum(int.from_bytes(covered[at : at + 2], "big") for at in range(0, len(covered), 2)) % 0xFFFF == 0
