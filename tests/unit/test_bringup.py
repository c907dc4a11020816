"""The planner and the run, on a simulated host that refuses steps in the wrong order."""

import contextlib
import errno
import itertools
import json
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.bringup import change
from agent.bringup.change import plan_lines
from agent.bringup.repair import repair
from ovs_flows.changes import PortSpec
from store import lock
from store.config import parse
from store.errors import ConfigError
from store.journal import Key
from tests.unit.simulated_host import PFS, Device, Killed, SimulatedHost

BRIDGE = '[[bridge]]\nname = "br0"\n'
NIC = '[[nic]]\ndevice = "03:00.0"\nvfs = 2\nbridge = "br0"\n'
TUNNEL = '[[tunnel]]\nname = "vx0"\nbridge = "br0"\ntype = "vxlan"\nremote_ip = "198.51.100.2"\nkey = 5001\n'
SECOND = '[[nic]]\ndevice = "p1"\nvfs = 1\n'
BOND = '[[bond]]\nname = "bond0"\nmembers = ["03:00.0", "p1"]\naddress = "198.51.100.1/24"\n'
PLAIN = BRIDGE + NIC + 'address = "198.51.100.1/24"\nvf = [{index = 0, mac = "02:00:00:00:00:10"}]\n' + TUNNEL
BONDED = BRIDGE + NIC + "vf_mtu = 1400\n" + SECOND + BOND + 'mode = "802.3ad"\nmtu = 1600\n' + TUNNEL
EXTERNAL = BRIDGE + NIC + SECOND + BOND + "external = true\n"
MULTIPORT = BRIDGE + NIC + "params = {esw_multiport = true}\n" + SECOND + "params = {esw_multiport = true}\n"
CONFIGS = [
    "",
    PLAIN,
    PLAIN.replace("vfs = 2", 'vfs = 3\nvm_pool = [2]\nuplink_bridge = "br0"\nmtu = 9000'),
    PLAIN.replace("vfs = 2", 'vfs = 2\nsteering_mode = "dmfs"').replace(":10", ":11")
    + '[ovs]\ntc_policy = "skip_sw"\n',
    PLAIN.replace("vfs = 2", 'vfs = 2\nencap_mode = "none"\nparams = {esw_port_metadata = false}'),
    MULTIPORT,
    BONDED,
    BONDED.replace("802.3ad", "active-backup").replace("vfs = 1", "vfs = 2"),
]


def host_with(*configs, old=False):
    host = SimulatedHost(old)
    for config in configs:
        outcome = host.apply(config)
        assert (outcome.error, outcome.left) == (None, [])
    host.writes.clear()
    return host


def settled(world):
    """Less what may depend on the past: the default steering mode, and whether a VF that joined the pool is bound."""
    world.devices.pop("eth0v2", None)
    for card in world.cards.values():
        card.steering = None
    return world


@pytest.fixture
def lock_in_scratch(monkeypatch, tmp_path):
    monkeypatch.setattr(lock, "PATH", tmp_path / "lock")


def test_the_plan_for_a_fresh_host():
    assert list(plan_lines(SimulatedHost().plan(PLAIN), [])) == [
        "  1. 0000:03:00.0: keep drivers off its VFs",
        "  2. 0000:03:00.0: set the steering mode to smfs (from dmfs)",
        "  3. 0000:03:00.0: set the number of VFs to 2 (from 0)",
        "  4. 0000:03:00.0: set the eswitch mode to switchdev (from legacy)  [interrupts traffic]",
        "  5. 0000:03:00.0: set the inline mode to transport if the card needs one",
        "  6. p0: keep the number of channels at 6",
        "  7. p0: keep the RX ring size at 4096",
        "  8. p0: keep the TX ring size at 2048",
        "  9. p0: turn hw-tc-offload on",
        " 10. 0000:03:00.0 representors of VFs 0-1: turn hw-tc-offload on",
        " 11. 0000:03:00.0 VF 0: set the MAC to 02:00:00:00:00:10",
        " 12. p0: set the link up",
        " 13. p0: add address 198.51.100.1/24",
        " 14. Open vSwitch: set hw-offload=true",
        " 15. br0: create the bridge",
        " 16. 0000:03:00.0 representors of VFs 0-1: add to bridge br0",
        " 17. vx0: add to bridge br0 (vxlan, remote_ip=198.51.100.2, key=5001, protected)",
        " 18. 0000:03:00.0 representors of VFs 0-1: set the link up",
        " 19. 0000:03:00.0: let drivers bind to its VFs",
        " 20. 0000:03:00.0 VFs 0-1: bind the driver",
    ]


@pytest.mark.parametrize("old", [False, True], ids=["6.1", "5.10"])
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(range(len(CONFIGS)), 2)))
def test_the_host_depends_on_the_last_config_alone(first, second, old):
    host = host_with(CONFIGS[first], CONFIGS[second], old=old)
    assert settled(host.snapshot()) == settled(host_with(CONFIGS[second], old=old).snapshot())
    host.apply(CONFIGS[second])
    assert host.writes == []
    host.apply("")
    assert host.world == SimulatedHost(old).world
    assert (host.journal.changes, host.offloading) == ((), False)


@settings(max_examples=120)
@given(st.sampled_from(CONFIGS), st.sampled_from(CONFIGS), st.integers(1, 40), st.booleans())
def test_a_failure_at_any_step_is_rolled_back(first, second, step, old):
    host = host_with(first, old=old)
    before, host.fail_at = host.snapshot(), step
    outcome = host.apply(second)
    if len(host.writes) >= step:
        assert "injected failure" in outcome.error
        assert host.world == before
        assert [text for text in outcome.not_restored if "next restart" not in text] == []
    else:
        assert outcome.error is None


@settings(max_examples=120)
@given(st.sampled_from(CONFIGS), st.sampled_from(CONFIGS), st.integers(1, 40), st.booleans())
def test_a_kill_after_any_step_is_recovered(first, second, step, old):
    host = host_with(first, old=old)
    host.kill_at = step
    with contextlib.suppress(Killed):
        host.apply(second)
    host.kill_at = None
    outcome = host.apply(second)
    expected = host_with(first, second, old=old)
    assert (outcome.error, outcome.left) == (None, [])
    assert settled(host.snapshot()) == settled(expected.snapshot())
    assert (host.offloading, host.pid > 100) == (expected.offloading, expected.pid > 100)
    host.apply("")
    assert host.world == SimulatedHost(old).world


@pytest.mark.parametrize("change", ['encap_mode = "none"', "params = {esw_port_metadata = false}"])
def test_what_needs_legacy_mode_takes_a_running_port_through_it(change):
    steps = host_with(PLAIN).plan(PLAIN.replace("vfs = 2", f"vfs = 2\n{change}"))
    eswitch = [step for step in steps if step.kind in ("eswitch-mode", "encap-mode", "param")]
    assert [step.after for step in eswitch] == ["legacy", "none" if "encap" in change else False, "switchdev"]
    assert (eswitch[0].disruptive, len(eswitch[0].endangers)) == (True, 2)


@pytest.mark.usefixtures("lock_in_scratch")
def test_repair_never_touches_the_encap_mode():
    host = host_with(PLAIN)
    host.world.cards[PFS[0]].encap = "none"
    assert "encap-mode" in [step.kind for step in repair(parse(PLAIN), lambda _: True, host).left]
    assert host.writes == []


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (BRIDGE + NIC + "params = {esw_multiport = true}\n", f"Add a \\[\\[nic]] for {PFS[1]}"),
        (MULTIPORT.replace("true", "false", 1), "holds for the whole card"),
        (MULTIPORT + BOND + "external = true\n", "both a multiport eswitch and a bond"),
    ],
)
def test_a_multiport_eswitch_needs_the_whole_card(config, words):
    with pytest.raises(ConfigError, match=words):
        SimulatedHost().plan(config)


def test_ice_changes_its_mode_only_while_it_has_no_vfs():
    def order(config):
        return [step.after for step in host.plan(config) if step.kind in ("vf-count", "eswitch-mode")]

    host = SimulatedHost(driver="ice")
    assert order(PLAIN) == ["switchdev", 2]
    host.write(None, Key("vf-count", PFS[0]), 2)
    before = host.snapshot()
    assert order(PLAIN) == [0, "switchdev", 2]
    assert len(next(step for step in host.plan(PLAIN) if step.kind == "vf-count").endangers) == 2
    assert host.apply(PLAIN).left == []
    assert (order(PLAIN.replace("vfs = 2", "vfs = 3")), order("")) == ([3], [0, "legacy", 2])
    assert (host.apply("").left, host.world) == ([], before)


@pytest.mark.parametrize(("first", "second"), [("", PLAIN), (PLAIN, ""), (PLAIN, CONFIGS[4])])
@pytest.mark.parametrize("fault", ["fail_at", "kill_at"])
def test_ice_recovers_from_a_fault_at_any_step(first, second, fault):
    def start():
        host = SimulatedHost(driver="ice")
        host.write(None, Key("vf-count", PFS[0]), 1)
        host.apply(first)
        host.writes.clear()
        return host

    expected = start()
    assert expected.apply(second).left == []
    for step in range(1, len(expected.writes) + 1):
        host = start()
        setattr(host, fault, step)
        with contextlib.suppress(Killed):
            assert "injected failure" in host.apply(second).error
            assert host.world == start().world
        outcome = host.apply(second)
        assert (outcome.error, outcome.left) == (None, [])
        assert settled(host.snapshot()) == settled(expected.snapshot())


def test_the_early_stage_binds_no_new_vf_and_nothing_binds_the_pools():
    config = PLAIN.replace("vfs = 2", "vfs = 3\nvm_pool = [2]")
    host = SimulatedHost()
    host.apply(config, early=True)
    assert "vf-driver" not in host.writes
    host.apply(config)
    assert [name for name in host.world.devices if name.startswith("eth")] == ["eth0v0", "eth0v1"]
    host.apply(config.replace(":10", ":11"), early=True)
    assert "eth0v0" in host.world.devices


def test_a_lag_that_the_firmware_lacks_is_reported_and_not_tried_again():
    host = SimulatedHost()
    host.lag_master = False
    assert [step.kind for step in host.apply(BONDED).left] == ["lag-wait"]
    assert "eth0v0" in host.world.devices


def test_ovs_restarts_only_for_a_policy_that_it_has_read_already():
    with_policy = PLAIN + '[ovs]\ntc_policy = "skip_sw"\n'
    assert host_with(with_policy).pid == 100
    (_, restart) = host_with(PLAIN).plan(with_policy)
    assert (restart.kind, restart.disruptive, len(restart.endangers)) == ("ovs-restart", True, 2)
    assert host_with(PLAIN).plan(PLAIN + '[ovs]\ntc_policy = "none"\n') == []


def test_a_new_mac_rebinds_only_its_own_vf():
    steps = host_with(PLAIN).plan(PLAIN.replace(":10", ":11"))
    assert [(step.kind, step.key.vf) for step in steps] == [("vf-driver", 0), ("vf-mac", 0), ("vf-driver", 0)]


def test_what_someone_else_changed_since_is_not_reset():
    host = host_with(PLAIN.replace("vfs = 2", "vfs = 2\nmtu = 1600"))
    host.world.devices["p0"].mtu = 9000
    host.world.devices["p0"].addresses.add("203.0.113.5/24")
    host.apply("")
    assert host.world.devices["p0"] == Device(mtu=9000, up=True, tc=False, addresses={"203.0.113.5/24"})


def test_our_bridge_stays_while_it_holds_someone_elses_port():
    host = host_with(PLAIN)
    host.world.ports["vnet0"] = (PortSpec("br0"), False)
    assert host.apply("").left == []
    assert (list(host.world.bridges), list(host.world.ports)) == (["br0"], ["vnet0"])


def test_someone_elses_port_is_never_changed():
    host = host_with(PLAIN)
    host.world.ports["pf0vf1"] = (PortSpec("br0"), False)
    assert host.plan(PLAIN) == []
    host.world.ports["pf0vf1"] = (PortSpec("br0", tag=5), False)
    with pytest.raises(ConfigError, match="pf0vf1 is someone else's port on br0"):
        host.plan(PLAIN)


def test_another_tools_bond_is_built_between_the_stages():
    host = SimulatedHost()
    host.apply(EXTERNAL, early=True)
    host.world.devices["bond0"], host.world.bonds["bond0"] = Device(), "802.3ad"
    host.world.devices["p0"].master = host.world.devices["p1"].master = "bond0"
    host._try_lag()
    assert host.apply(EXTERNAL).left == []
    assert host.world.lag
    assert {"eth0v0", "eth0v1", "eth1v0"} < set(host.world.devices)
    assert "bond-member" not in host.writes


def test_a_bond_that_never_comes_fails_and_is_rolled_back():
    host = SimulatedHost()
    assert "wait until another tool has built the bond" in host.apply(EXTERNAL).error
    assert host.world == SimulatedHost().world


def test_a_lag_that_was_lost_is_formed_again_with_vfs_unbound():
    host = host_with(BONDED)
    host.world.lag = False
    assert {address for step in host.plan(BONDED) for address in step.endangers} == {
        *("0000:04:00.0", "0000:04:01.0", "0000:04:00.1")
    }
    assert host.apply(BONDED).left == []
    assert host.world.lag


def test_vfs_are_bound_even_if_the_lag_never_forms(monkeypatch):
    host = SimulatedHost()
    monkeypatch.setattr(host, "_try_lag", lambda: None)
    outcome = host.apply(BONDED)
    assert (outcome.error, len(outcome.passed_over), bool(outcome.left)) == (None, 1, True)
    assert "eth0v0" in host.world.devices


def test_every_mismatch_with_the_host_is_reported_at_once():
    config = BRIDGE + "external = true\n" + NIC.replace("2", "12") + "params = {flow_steering = 1}\n"
    with pytest.raises(ConfigError) as caught:
        SimulatedHost().plan(config + SECOND.replace("p1", "03:00.2"))
    assert caught.value.problems == (
        "config: nic[0].vfs: 0000:03:00.0: 12 VFs requested, but the firmware allows 8."
        " Lower vfs, or raise the limit (SRIOV_EN and NUM_OF_VFS in mlxconfig) and reboot.",
        "config: nic[0].params.flow_steering: 0000:03:00.0 has no such run-time parameter."
        " Did you mean 'flow_steering_mode'?",
        f"config: nic[1].device: this host has no Ethernet device 0000:03:00.2. Did you mean '{PFS[1]}'?",
        "config: bridge[0].name: br0 is external, and doesn't exist. Start the tool that owns it first.",
    )


def test_another_tools_bond_in_a_mode_that_cannot_offload_is_refused():
    host = SimulatedHost()
    host.world.devices["bond0"], host.world.bonds["bond0"] = Device(), "balance-rr"
    with pytest.raises(ConfigError, match="built bond0 in mode balance-rr"):
        host.plan(EXTERNAL)


@pytest.mark.usefixtures("lock_in_scratch")
def test_repair_puts_back_what_cuts_no_traffic_and_leaves_the_rest():
    config = PLAIN.replace("vfs = 2", "vfs = 2\nmtu = 1600")
    host = host_with(config)
    healthy = host.snapshot()
    del host.world.ports["pf0vf0"]
    host.world.devices["pf0vf1"] = Device(tc=False)
    host.world.devices["p0"].mtu = 1500
    result = repair(parse(config), lambda _: True, host)
    assert [step.description for step in result.left] == ["p0: set the MTU to 1600 (from 1500)"]
    healthy.devices["p0"].mtu = 1500
    assert host.world == healthy


@pytest.mark.usefixtures("lock_in_scratch")
@pytest.mark.parametrize("history", [(), (PLAIN, "")])
def test_repair_does_nothing_before_an_apply_or_after_a_reset(history):
    host = host_with(*history)
    assert repair(parse(PLAIN), lambda _: True, host).left
    assert host.writes == []


@pytest.fixture
def commanded(monkeypatch, lock_in_scratch):
    """A simulated host behind the real `apply`, whose signal handlers are put back afterwards."""
    host = SimulatedHost()
    monkeypatch.setattr(change, "Machine", lambda: host)
    monkeypatch.setattr(change.guard, "objections", lambda *_: [])
    handlers = {number: signal.getsignal(number) for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    yield host
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_a_step_for_many_vfs_is_one_line_but_json_keeps_each(commanded, capsys):
    config = parse(BRIDGE + NIC.replace("2", "8") + "vm_pool = [7]\nvf = [{index = 2, vlan = 10}]\n")
    change.show_plan(config, as_json=True)
    assert [step["kind"] for step in json.loads(capsys.readouterr().out)["steps"]].count("port") == 7
    change.change(config, force=False, as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert "done: 0000:03:00.0: set the number of VFs to 8 (from 0)" in lines
    assert lines[-5:] == [
        "done: 0000:03:00.0 representors of VFs 0-1,3-6: add to bridge br0",
        "done: pf0vf2: add to bridge br0 (VLAN 10)",
        "done: 0000:03:00.0 representors of VFs 0-6: set the link up",
        "done: 0000:03:00.0: let drivers bind to its VFs",
        "done: 0000:03:00.0 VFs 0-6: bind the driver",
    ]


def test_a_plan_fits_80_columns(commanded, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    change.show_plan(parse(BONDED), as_json=False)
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 80
    assert "".join(out.split()) == "".join("".join(plan_lines(commanded.plan(BONDED), [])).split())


def test_apply_outlives_its_terminal(commanded, monkeypatch):
    def hung_up(_):
        signal.raise_signal(signal.SIGHUP)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(change, "show", hung_up)
    assert change.change(parse(PLAIN), force=False, as_json=False) == 0
    assert commanded.plan(PLAIN) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_apply_is_rolled_back(commanded, monkeypatch, capsys, number):
    monkeypatch.setattr(change, "show", lambda lines: "address" in "".join(lines) and signal.raise_signal(number))
    assert change.change(parse(PLAIN), force=False, as_json=False) == 1
    assert commanded.world == SimulatedHost().world
    assert "inhw: restored: p0: remove address 198.51.100.1/24" in capsys.readouterr().err


def test_an_empty_config_never_takes_the_host_down(commanded):
    commanded.apply(PLAIN)
    with pytest.raises(ConfigError, match="inhw reset"):
        change.change(parse(""), force=False, as_json=False)
    assert commanded.plan(PLAIN) == []
