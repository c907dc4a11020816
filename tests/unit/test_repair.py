"""What the service puts back on a simulated host, and what it leaves to others."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.bringup.repair import repair
from ovs_flows.changes import PortSpec
from ovs_flows.errors import OvsError
from store import journal, lock
from store.config import parse
from tests.unit.simulated_host import PFS, Device, Killed, SimulatedHost
from tests.unit.test_bringup import BONDED, BRIDGE, CONFIGS, MULTIPORT, NIC, PLAIN, SECOND, TUNNEL

SIMPLE = BRIDGE + NIC.replace("vfs = 2", "vfs = 3")
UNBRIDGED = SIMPLE.replace('bridge = "br0"\n', "vf_mtu = 1400\n")
ADDRESS = "198.51.100.1/24"


class Host(SimulatedHost):
    """With the marks of an orchestrator, ports that Open vSwitch refuses or can't open, and the service's memory."""

    def __init__(self):
        super().__init__()
        self.plugged, self.refused, self.unopened, self.claimed = set(), set(), set(), frozenset()

    def observe(self, with_switch):
        def marked(port):
            (interface,) = port.interfaces
            ids = interface.external_ids | ({"iface-id": "a-port"} if port.name in self.plugged else {})
            error = "could not open" if port.name in self.unopened else None
            return replace(port, interfaces=(replace(interface, external_ids=ids, error=error),))

        host = super().observe(with_switch)
        if not with_switch:
            return host
        bridges = tuple(replace(bridge, ports=tuple(map(marked, bridge.ports))) for bridge in host.switch.bridges)
        return replace(host, switch=replace(host.switch, bridges=bridges))

    def commit(self, host, settings):
        if any(key.name in self.refused for key, _ in settings):
            raise OvsError("refused")
        super().commit(host, settings)

    def repair(self, config):
        result = repair(parse(config), lambda _: True, self, self.claimed)
        self.claimed = result.survey.claimed
        return result

    def left_alone(self, config):
        """The reason for each step, once it is sure that the service changes nothing."""
        before = self.snapshot()
        result = self.repair(config)
        assert (result.done, result.failed, self.world) == ([], [], before)
        return {(step.kind, step.target): why for step, why in result.survey.steps}

    def delete_bridge(self, name):
        del self.world.bridges[name], self.world.devices[name]
        self.world.ports = {port: found for port, found in self.world.ports.items() if found[0].bridge != name}

    def add_bridge(self, name):
        self.world.bridges[name], self.world.devices[name] = False, Device()


def applied(*configs, host=None):
    host = host or Host()
    for config in configs:
        outcome = host.apply(config)
        assert (outcome.error, outcome.left) == (None, [])
    return host


@pytest.fixture(autouse=True)
def lock_in_scratch(monkeypatch, tmp_path):
    monkeypatch.setattr(lock, "PATH", tmp_path / "change.lock")


@pytest.mark.parametrize("config", [config for config in CONFIGS if config and "external" not in config])
def test_every_port_of_inhws_is_put_back(config):
    host = applied(config)
    healthy = host.snapshot()
    host.world.ports.clear()
    assert host.repair(config).left == []
    assert host.world == healthy


@pytest.mark.parametrize("ours", [True, False], ids=["inhws", "someone-elses"])
def test_a_deleted_bridge_is_not_made_again_but_gets_its_ports_when_it_returns(ours):
    host = Host()
    if not ours:
        host.add_bridge("br0")
    ports = dict(applied(PLAIN, host=host).world.ports)
    host.delete_bridge("br0")
    assert set(host.left_alone(PLAIN).values()) == {"no-bridge"}
    host.add_bridge("br0")
    assert (host.repair(PLAIN).left, host.world.ports) == ([], ports)


@pytest.mark.parametrize("running", CONFIGS[1:])
def test_the_apply_of_another_config_is_never_undone(running):
    for other in CONFIGS:
        host = applied(running)
        if not host.apply(other).error:
            host.left_alone(running)


def test_what_both_configs_ask_for_is_still_repaired():
    other = BRIDGE + NIC.replace('bridge = "br0"', 'vf = [{index = 0, bridge = "br0"}]')
    host = applied(BRIDGE + NIC, other)
    del host.world.ports["pf0vf0"]
    assert [step.target for step in host.repair(BRIDGE + NIC).done] == ["pf0vf0"]
    assert host.left_alone(BRIDGE + NIC) == {("port", "pf0vf1"): "not-applied"}


def test_a_port_does_not_return_in_the_vlan_of_the_other_config():
    host = applied(SIMPLE, SIMPLE + "vf = [{index = 1, vlan = 20}]\n")
    del host.world.ports["pf0vf1"]
    assert host.left_alone(SIMPLE) == {("port", "pf0vf1"): "not-applied"}


def test_a_config_that_was_rolled_back_is_not_rolled_out_and_the_old_one_is_still_repaired():
    host, newer = applied(SIMPLE), SIMPLE + f'address = "{ADDRESS}"\n' + TUNNEL
    host.fail_at = len(host.writes) + 2
    assert host.apply(newer).error
    assert set(host.left_alone(newer).values()) == {"not-applied"}
    del host.world.ports["pf0vf0"]
    assert host.repair(SIMPLE).left == []


def test_after_a_killed_apply_neither_config_is_enforced():
    host, other = applied(SIMPLE + TUNNEL), SIMPLE.replace("vfs = 3", "vfs = 3\nvf_mtu = 1400")
    host.kill_at = len(host.writes) + 1
    with pytest.raises(Killed):
        host.apply(other)
    assert host.left_alone(SIMPLE + TUNNEL)[("port", "vx0")] == "needs-apply"
    assert host.left_alone(other)


def test_the_record_survives_the_disk_and_a_journal_without_one_still_allows_repairs(monkeypatch, tmp_path):
    monkeypatch.setattr(journal, "PATH", tmp_path / "journal.json")
    monkeypatch.setattr(journal, "current_boot", lambda: "")
    host = applied(PLAIN)
    journal.save(host.journal)
    for stored in (journal.load(), replace(host.journal, applied_values=None)):
        host.journal = stored
        del host.world.ports["pf0vf0"], host.world.options["hw-offload"]
        host.world.devices["p0"].addresses.clear()
        assert host.repair(PLAIN).left == []


def test_a_representor_that_the_config_leaves_to_others_is_neither_raised_nor_reported():
    host = applied(UNBRIDGED)
    host.world.devices["pf0vf0"] = Device(mtu=9000)
    assert host.left_alone(UNBRIDGED) == {}
    host.world.ports["pf0vf0"] = (PortSpec("br0"), False)
    assert set(host.left_alone(UNBRIDGED).values()) == {"not-ours"}
    host.world.devices["pf0vf0"].tc = False
    assert [step.kind for step in host.repair(UNBRIDGED).done] == ["tc-offload"]


@pytest.mark.parametrize("owner", ["inhw", "nova-before-the-apply", "nova-after-the-apply"])
def test_a_representor_is_left_alone_at_each_moment_of_novas_unplug(owner):
    host = applied(SIMPLE)
    host.world.ports["pf0vf0"] = (host.world.ports["pf0vf0"][0], owner == "inhw")
    if owner == "nova-before-the-apply":
        applied(SIMPLE, host=host)
    else:
        host.plugged.add("pf0vf0")
    assert host.left_alone(SIMPLE) == {}
    del host.world.ports["pf0vf0"]
    assert len(host.left_alone(SIMPLE)) == 1
    host.world.devices["pf0vf0"].up = False
    assert len(host.left_alone(SIMPLE)) == 2
    host.claimed = frozenset()  # the service was restarted
    assert len(host.left_alone(SIMPLE)) == 2


def test_a_representor_that_came_back_under_another_name_is_set_up():
    host = applied(SIMPLE)
    host.world.ports["eth7"] = host.world.ports.pop("pf0vf0")
    host.world.devices["pf0vf0"] = Device(tc=False)
    assert [step.description for step in host.repair(SIMPLE).left] == ["eth7: remove from bridge br0"]
    assert host.world.devices["pf0vf0"] == Device(up=True)


@pytest.mark.parametrize("name", ["p0", "pf0vf0"])
@pytest.mark.parametrize("use", [{"addresses": {"203.0.113.1/24"}}, {"master": "linux-br"}, {"up": False}], ids=str)
def test_a_device_that_was_put_to_another_use_is_not_bridged_again(name, use):
    config = SIMPLE + 'uplink_bridge = "br0"\n'
    host = applied(config)
    del host.world.ports[name]
    host.world.devices[name] = replace(host.world.devices[name], **use)
    host.repair(config)
    assert name not in host.world.ports


@pytest.mark.parametrize("moved", [ADDRESS, "198.51.100.1/25", None])
def test_an_address_that_was_moved_or_whose_device_was_bridged_is_not_added_again(moved):
    host = applied(PLAIN)
    host.add_bridge("br-ex")
    host.world.devices["p0"].addresses.clear()
    if moved:
        host.world.devices["br-ex"].addresses.add(moved)
    else:
        host.world.ports["p0"] = (PortSpec("br-ex"), False)
    assert host.left_alone(PLAIN) == {("address", "p0"): "not-ours"}


@given(st.lists(st.sampled_from(["lost", "conflict", "refused", "unopened", "fine"]), min_size=4, max_size=4))
def test_no_port_holds_up_another(fates):
    config = SIMPLE + TUNNEL
    host = applied(config)
    fate = dict(zip(list(host.world.ports), fates))
    theirs = (PortSpec("br0", tag=20), False)
    for name in fate:
        if fate[name] == "conflict":
            host.world.ports[name] = theirs
        elif fate[name] != "fine":
            del host.world.ports[name]

    def those(*wanted):
        return {name for name in fate if fate[name] in wanted}

    host.refused, host.unopened = those("refused"), those("unopened")
    host.world.devices["p0"].tc = False
    result = host.repair(config)
    assert {step.target for step in result.done} == those("lost") | {"p0"}
    assert {step.target for step, _ in result.failed} == those("refused", "unopened")
    assert {step.target for step, why in result.survey.steps if why == "not-ours"} == those("conflict")
    assert {name for name, port in host.world.ports.items() if port == theirs} == those("conflict")
    assert result.survey.misfit is None


@pytest.mark.parametrize(
    ("config", "entry", "words"),
    [
        (SIMPLE, '[[nic]]\ndevice = "09:00.0"\nvfs = 1\n', "no Ethernet device"),
        (SIMPLE, SECOND.replace("1\n", "99\n"), "the firmware allows 8"),
        (SIMPLE, '[[bridge]]\nname = "br-int"\nexternal = true\n', "is external"),
        (MULTIPORT, TUNNEL.replace("vx0", "eth0v0"), "a device named eth0v0 exists"),
        (BONDED, '[[bridge]]\nname = "br-int"\nexternal = true\n', "is external"),
    ],
)
def test_an_entry_that_does_not_fit_holds_up_no_other(config, entry, words):
    host = applied(config)
    healthy = host.snapshot()
    del host.world.ports["pf0vf0"]
    assert words in str(host.repair(config + entry).survey.misfit)
    assert host.world == healthy


def test_a_nic_that_cannot_be_read_holds_up_no_other(monkeypatch):
    config = SIMPLE + SECOND + 'bridge = "br0"\n'
    host = applied(config)
    del host.world.ports["pf0vf0"], host.world.ports["pf1vf0"]
    nic = host._nic
    monkeypatch.setattr(host, "_nic", lambda pci: replace(nic(pci), eswitch_error="hung" if pci == PFS[1] else None))
    result = host.repair(config)
    assert ([step.target for step in result.done], "hung" in str(result.survey.misfit)) == (["pf0vf0"], True)
