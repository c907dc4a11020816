"""Putting subfunctions, and the functions of the host that a DPU serves, on bridges."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.bringup.functions import functions_in_use
from agent.bringup.repair import repair
from agent.bringup.summary import summarise
from agent.bringup.survey import survey
from agent.reports.starter_config import described_lines
from ovs_flows.changes import PortSpec
from store import lock
from store.config import function_names, parse
from store.errors import ConfigError
from store.journal import Journal, Key
from switchdev.representors import parse_function
from tests.unit.layered_host import LayeredHost
from tests.unit.simulated_host import PFS, Device

NIC = '[[bridge]]\nname = "br0"\n[[nic]]\ndevice = "03:00.0"\nvfs = 0\n'
WANTED = f"""{NIC}
[[nic.function]]
names = ["c1pf0", "pf0sf0"]
bridge = "br0"
[[nic.function]]
names = "c1pf0vf0-3"
bridge = "br0"
vlan = 20
mtu = 1400
"""


class Dpu(LayeredHost):
    """A function's representor has its name, after an "r"."""

    def __init__(self, mode="switchdev"):
        super().__init__()
        self.functions = ["c1pf0", "c1pf0vf0", "c1pf0vf1", "pf0sf0"]
        self._set_mode(PFS[0], mode)

    def host_makes(self, count):
        for name in [name for name in self.functions if "vf" in name]:
            self.functions.remove(name)
            del self.world.devices[f"r{name}"]
        for name in (f"c1pf0vf{index}" for index in range(count)):
            self.functions.append(name)
            self.world.devices[f"r{name}"] = Device(tc=False)

    def converges(self, config):
        outcome = self.apply(config)
        assert (outcome.error, outcome.left, self.plan(config)) == (None, [], [])
        return self

    def write(self, host, key, value):
        super().write(host, Key(key.kind, name=f"r{key.function}") if key.function else key, value)

    def _set_mode(self, pci, mode):
        super()._set_mode(pci, mode)
        self.functions = [name for name in self.functions if "sf" not in name or mode == "switchdev"]
        for name in [name for name in self.world.devices if name.startswith("r")]:
            del self.world.devices[name]
        if mode == "switchdev":
            self.world.devices |= {f"r{name}": Device(tc=False) for name in self.functions}

    def _nic(self, pci):
        present = [name for name in self.functions if f"r{name}" in self.world.devices and pci == PFS[0]]
        functions = tuple(parse_function(name, f"r{name}") for name in present)
        return replace(super()._nic(pci), vendor_id=0x15B3, device_id=0xA2D6, total_vfs=0, functions=functions)


@pytest.fixture
def mend(monkeypatch, tmp_path):
    monkeypatch.setattr(lock, "PATH", tmp_path / "lock")
    return lambda host: repair(parse(WANTED), lambda _: True, host)


def tags(host):
    return {name: spec.tag for name, (spec, _) in host.world.ports.items()}


def test_those_that_exist_are_bridged_and_reset_puts_all_back():
    host = Dpu()
    before = host.snapshot()
    host.converges(WANTED)
    assert tags(host) == {"rc1pf0": None, "rpf0sf0": None, "rc1pf0vf0": 20, "rc1pf0vf1": 20}
    assert host.world.devices["rc1pf0vf1"] == Device(mtu=1400, up=True, tc=True)
    assert host.converges("").world == before


def test_from_legacy_mode_the_plan_names_all_and_apply_takes_those_that_appear():
    host = Dpu("legacy")
    lines = [text for text, _ in summarise(host.plan(WANTED))]
    assert "0000:03:00.0 representors of host VFs 0-3: add to bridge br0 (VLAN 20)" in lines
    assert list(tags(host.converges(WANTED))) == ["rc1pf0", "rc1pf0vf0", "rc1pf0vf1"]


@pytest.mark.parametrize("config", [WANTED, WANTED.replace("vfs = 0", 'vfs = 0\nencap_mode = "none"')])
def test_a_failure_at_any_step_is_rolled_back(config):
    def fresh():
        host = Dpu()
        host.world.options, host.offloading = {"hw-offload": "true"}, True
        host.functions.remove("pf0sf0")
        del host.world.devices["rpf0sf0"]
        host.world.devices["rc1pf0"] = Device(mtu=9000, up=True)
        return host

    for place in range(1, len(fresh().converges(config).writes) + 1):
        host = fresh()
        before, host.fail_at = host.snapshot(), place
        outcome = host.apply(config)
        if outcome.error:
            assert (outcome.not_restored, host.world) == ([], before)
        else:
            assert outcome.passed_over


def test_the_service_follows_the_hosts_vfs(mend):
    host = Dpu().converges(WANTED)
    host.host_makes(0)
    assert (host.plan(WANTED), len(tags(host))) == ([], 4)
    host.host_makes(5)
    assert mend(host).left == []
    assert [name for name, tag in tags(host).items() if tag == 20] == [f"rc1pf0vf{index}" for index in range(4)]
    assert host.world.devices["rc1pf0vf0"] == host.world.devices["rc1pf0vf3"] == Device(mtu=1400, up=True, tc=True)
    assert host.world.devices["rc1pf0vf4"] == Device(tc=False)


@pytest.mark.parametrize("name", ["rc1pf0vf0", "rc1pf0vf3"])
def test_the_service_leaves_a_function_that_someone_has_unplugged(mend, name):
    host = Dpu().converges(WANTED)
    host.host_makes(4)
    mend(host)
    del host.world.ports[name]
    host.world.devices[name].up = False
    assert mend(host).done == []


def test_a_change_of_mode_is_objected_to_for_each_function_whose_link_is_up():
    host = Dpu()
    host.world.devices["rc1pf0"].up = True
    assert not list(functions_in_use(host.plan(WANTED), host.observe(True)))
    assert list(functions_in_use(host.plan(NIC + 'steering_mode = "smfs"'), host.observe(True))) == [
        "host PF on 0000:03:00.0 may be in use: rc1pf0 is up. "
        "Step: 0000:03:00.0: set the eswitch mode to legacy (from switchdev)"
    ]


def described(host):
    observed = host.observe(True)
    return "\n".join(described_lines(survey(observed, (), ()), observed))


@pytest.mark.parametrize("vfs", [0, 2])
def test_init_describes_what_inhw_has_set_up(vfs):
    host = Dpu().converges(WANTED)
    if not vfs:
        host.host_makes(0)
    assert '"c1pf0vf0-1"' in described(host)
    assert host.plan(described(host)) == []


def test_init_describes_the_vendors_bridge_and_offers_the_other_functions():
    host = Dpu().converges(NIC + 'uplink_bridge = "br0"\nfunction = {names = ["c1pf0", "pf0sf0"], bridge = "br0"}')
    host.journal, host.world.bridges["br0"] = Journal(), False
    host.world.ports = {name: (PortSpec("br0"), False) for name in host.world.ports}
    text = described(host)
    assert parse(text).nics[0].function[0].names == ("c1pf0", "pf0sf0")
    assert '# names = ["c1pf0vf0-1"]' in text
    assert host.plan(text) == []


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('names = "pf0hpf"', "is not a function's name"),
        ('names = "pf0vf3"', "is this machine's own"),
        ('names = "c1pf0vf3-1"', "lower number first"),
        ('names = "c1pf0vf0-99999"', "1 to 1024"),
        ("names = []", "it is empty"),
        ('bridge = "br0"', "names: missing"),
        ('names = ["c1pf0vf0-3", "C1pf0vf03"]', "c1pf0vf3 is also in"),
        ('names = "c1pf0", vlan = 3', "bridge: missing"),
        ('names = "c1pf0", bridge = "br0", vlan = 3, trunks = [4]', "either in one VLAN or a trunk"),
        ('names = "c1pf0", bridge = "br1"', "is named 'br1'"),
        ('names = "c1pf1"', "is of PF 1, but 0000:03:00.0 is PF 0"),
    ],
)
def test_a_wrong_table_is_refused(table, message):
    with pytest.raises(ConfigError, match=message):
        Dpu().plan(f"{NIC}function = [{{{table}}}]")


def test_another_hosts_function_is_refused_on_an_ordinary_card():
    with pytest.raises(ConfigError, match="serves none"):
        LayeredHost().plan(WANTED)


@given(st.sets(st.tuples(st.sampled_from(["c1pf0vf", "pf0sf"]), st.integers(1018, 1030))))
def test_a_contracted_list_is_valid_and_names_the_same_functions(functions):
    names = ["c1pf0", *(f"{stem}{number}" for stem, number in sorted(functions))]
    assert list(function_names.expand(map(function_names.check, function_names.contract(names)))) == names
