"""The endpoint's VLAN and routes, VF rates, external_ids and Open vSwitch's limits, through every kind of change."""

import contextlib
import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.bringup import guard
from agent.bringup.repair import repair
from agent.bringup.vlan_devices import default_name
from ovs_flows.changes import PortSpec
from store.config import parse
from store.errors import ConfigError
from tests.unit.layered_host import LayeredHost, host_with
from tests.unit.simulated_host import PFS, Device, Killed
from tests.unit.test_bringup import BOND, BRIDGE, NIC, SECOND, TUNNEL, settled

ROUTE = 'route = [{to = "198.51.101.0/24", via = "198.51.100.254"}]\n'
VF = 'vf = [{index = 0, min_tx_rate = 100, max_tx_rate = 1000, external_ids = {owner = "web"}}]\n'
LIMITS = "[ovs]\nmax_idle = 30000\nflow_limit = 500000\n"
ROUTED = BRIDGE + NIC + 'address = "198.51.100.1/24"\n' + ROUTE
TAGGED = ROUTED + "vlan = 100\nmtu = 1600\n" + VF + TUNNEL + LIMITS
BRIDGED = TAGGED.replace("vlan = 100", 'vlan = 100\nuplink_bridge = "br0"')
BONDED = BRIDGE + NIC + VF + SECOND + BOND + 'mode = "802.3ad"\nvlan = 100\n' + ROUTE
CONFIGS = [
    "",
    ROUTED,
    TAGGED,
    TAGGED.replace("100.1/", "100.9/").replace("1600", "9000").replace("min_tx_rate = 100,", "").replace("web", "db"),
    TAGGED.replace("vlan = 100\nmtu = 1600", 'vlan = 200\nvlan_device = "p0.100"\nencap_mode = "none"'),
    BRIDGED,
    BRIDGED.replace('uplink_bridge = "br0"', 'uplink_bridge = "br1"') + '[[bridge]]\nname = "br1"\n',
    BONDED,
    BONDED.replace("802.3ad", "active-backup").replace(".254", ".253"),
]


def descriptions(steps):
    return [step.description for step in steps]


def refusals(host, config):
    found = guard.objections(host.plan(config), host.observe(True), host.network())
    return [text.partition(", which")[0] for text in found]


def test_what_the_keys_set_up():
    world = host_with(TAGGED).world
    assert world.vlans == {"p0.100": ("p0", 100)}
    assert world.devices["p0.100"] == Device(mtu=1600, up=True, addresses={"198.51.100.1/24"})
    assert world.routes == {("p0.100", "198.51.101.0/24 via 198.51.100.254")}
    assert world.rates == {f"{PFS[0]}/0": "100:1000"}
    assert world.ports["pf0vf0"][0].external_ids == (("owner", "web"),)
    assert world.options == {"hw-offload": "true", "max-idle": "30000", "flow-limit": "500000"}


def test_on_a_bridge_the_vlan_is_an_internal_port():
    world = host_with(BRIDGED).world
    port, _ = world.ports["vlan100"]
    assert (port.bridge, port.type, port.tag, world.vlans) == ("br0", "internal", 100, {})
    assert world.routes == {("vlan100", "198.51.101.0/24 via 198.51.100.254")}


@pytest.mark.parametrize("old", [False, True], ids=["6.1", "5.10"])
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(range(len(CONFIGS)), 2)))
def test_the_host_depends_on_the_last_config_alone(first, second, old):
    host = host_with(CONFIGS[first], old=old)
    assert (refusals(host, CONFIGS[second]), host.apply(CONFIGS[second]).error) == ([], None)
    assert settled(host.snapshot()) == settled(host_with(CONFIGS[second], old=old).snapshot())
    assert (host.apply("").left, host.world, host.journal.changes) == ([], LayeredHost(old).world, ())


@settings(max_examples=80)
@given(st.sampled_from(CONFIGS), st.sampled_from(CONFIGS), st.integers(1, 30), st.booleans())
def test_a_failure_at_any_step_is_rolled_back(first, second, step, old):
    host = host_with(first, old=old)
    before, host.fail_at = host.snapshot(), step
    outcome = host.apply(second)
    if len(host.writes) >= step:
        assert "injected failure" in outcome.error
        assert [text for text in outcome.not_restored if "next restart" not in text] == []
        assert host.world == before
    else:
        assert outcome.error is None


@given(st.sampled_from(CONFIGS), st.sampled_from(CONFIGS), st.integers(1, 30), st.booleans())
def test_a_kill_after_any_step_is_recovered(first, second, step, old):
    host = host_with(first, old=old)
    host.kill_at = step
    with contextlib.suppress(Killed):
        host.apply(second)
    host.kill_at = None
    outcome = host.apply(second)
    assert (outcome.error, outcome.left) == (None, [])
    assert settled(host.snapshot()) == settled(host_with(first, second, old=old).snapshot())
    assert (host.apply("").left, host.world) == ([], LayeredHost(old).world)


@pytest.mark.parametrize("second", ["", ROUTED])
@pytest.mark.parametrize(("first", "name"), [(TAGGED, "p0.100"), (BRIDGED, "vlan100"), (BONDED, "bond0.100")])
def test_what_others_have_on_inhws_vlan_device_is_not_cut(first, name, second):
    host = host_with(first)
    host.world.devices[name].addresses.add("203.0.113.5/24")
    host.world.routes.add((name, "192.0.2.0/24 via 198.51.100.9"))
    assert sorted(refusals(host, second)) == [
        f"{name} has address 203.0.113.5/24",
        f"{name} has route 192.0.2.0/24 via 198.51.100.9",
    ]


def test_rates_limits_and_ids_change_without_a_restart_or_an_interruption():
    changed = TAGGED.replace("1000", "50").replace("= 100,", "= 10,").replace("30000", "500").replace("web", "db")
    steps = host_with(TAGGED).plan(changed)
    assert descriptions(steps) == [
        f"{PFS[0]} VF 0: set the transmit rate to at least 10 and at most 50 Mbit/s",
        "Open vSwitch: set max-idle=500 (from 30000)",
        "pf0vf0: change to a port of bridge br0 (external_ids:owner=db)",
    ]
    assert not any(step.disruptive for step in steps)


def test_another_iface_id_interrupts_traffic():
    bound = TAGGED.replace("owner", "iface-id")
    assert [step.disruptive for step in host_with(bound).plan(bound.replace("web", "db"))] == [True]


def test_ids_that_others_add_are_no_drift():
    host = host_with(TAGGED)
    host.world.ports["pf0vf0"] = (replace(host.world.ports["pf0vf0"][0], other_ids=(("ovn-installed", "true"),)), True)
    assert host.plan(TAGGED) == []


@pytest.mark.parametrize("config", [TAGGED, BRIDGED, BONDED], ids=["tagged", "bridged", "bonded"])
def test_repair_puts_all_of_it_back(config):
    host = host_with(config)
    healthy, world = host.snapshot(), host.world
    ((device, _),) = world.routes
    world.ports.pop(device, None)
    host._exists(device, False)
    world.rates.clear()
    world.options.pop("max-idle", None)
    world.ports["pf0vf0"] = (replace(world.ports["pf0vf0"][0], external_ids=()), True)
    # What stands on a device is put back at the look after the device itself.
    results = [repair(parse(config), lambda _: True, host) for _ in range(3)]
    assert ([result.failed for result in results], results[-1].left, host.world) == ([[]] * 3, [], healthy)


def moved_address(host):
    host.world.ports.pop("vlan100", None)
    for name in ("p0.100", "vlan100"):
        host._exists(name, False)
    host.world.devices["p1"].addresses.add("198.51.100.1/24")


def bridged_uplink(host):
    host._exists("p0.100", False)
    host.world.ports["p0"] = (PortSpec("br0"), False)


def another_gateway(host):
    host.world.routes = {("p0.100", "198.51.101.0/24 via 198.51.100.9")}


def tenants_qos(host):
    spec, _ = host.world.ports["pf0vf0"]
    host.world.ports["pf0vf0"] = (replace(spec, other_ids=(("iface-id", "6f1c"),)), True)
    host.world.rates = {f"{PFS[0]}/0": "0:200"}


@pytest.mark.parametrize(
    ("config", "change", "kind"),
    [
        (TAGGED, moved_address, "vlan"),
        (BRIDGED, moved_address, "port"),
        (ROUTED, lambda host: (host.world.routes.clear(), bridged_uplink(host)), "route"),
        (TAGGED, bridged_uplink, "vlan"),
        (TAGGED, another_gateway, "route"),
        (TAGGED, tenants_qos, "vf-rate"),
    ],
)
def test_repair_leaves_what_someone_has_put_to_another_use(config, change, kind):
    host = host_with(config)
    change(host)
    result = repair(parse(config), lambda _: True, host)
    assert (host.writes, [why for step, why in result.survey.steps if step.kind == kind]) == ([], ["not-ours"])


def test_repair_leaves_a_network_managers_vlan_device_to_it():
    host = LayeredHost()
    host.world.vlans["p0.100"], host.world.devices["p0.100"] = ("p0", 100), Device()
    host.apply(TAGGED)
    host._exists("p0.100", False)
    assert (repair(parse(TAGGED), lambda _: True, host).done, host.world.vlans) == ([], {})


def test_an_iface_id_from_the_config_does_not_make_the_port_an_orchestrators():
    config = TAGGED.replace("owner", "iface-id")
    host = host_with(config)
    healthy, claimed = host.snapshot(), repair(parse(config), lambda _: True, host).survey.claimed
    del host.world.ports["pf0vf0"]
    assert (repair(parse(config), lambda _: True, host, claimed).left, host.world) == ([], healthy)


def test_someone_elses_vlan_device_is_used_and_kept():
    host = LayeredHost()
    host.world.vlans["underlay"], host.world.devices["underlay"] = ("p0", 100), Device(mtu=1400, up=True)
    assert host.apply(TAGGED).left == []
    assert host.world.devices["underlay"] == Device(mtu=1400, up=True, addresses={"198.51.100.1/24"})
    assert (host.apply("").left, host.world.devices["underlay"]) == ([], Device(mtu=1400, up=True))
    with pytest.raises(ConfigError, match="vlan_device: VLAN 100 has a device already, underlay"):
        host.plan(TAGGED.replace("vlan = 100", 'vlan = 100\nvlan_device = "mine"'))


@pytest.mark.parametrize(("config", "name"), [(TAGGED, "p0.100"), (BRIDGED, "vlan100")])
def test_a_device_that_only_has_the_vlans_name_is_not_taken(config, name):
    host = LayeredHost()
    host.world.devices[name] = Device()
    with pytest.raises(ConfigError, match=f"{name} exists and is not this VLAN's device"):
        host.plan(config)


def test_a_default_name_fits_the_kernels_limit():
    assert [default_name(port, 1000) for port in ("bond0", "enp59s0f0np0")] == ["bond0.1000", "p59s0f0np0.1000"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('address = "198.51.100.1/24"\n', "", "nic[0].address: missing. vlan and route belong"),
        ("vlan = 100", "vlan = 4095", "nic[0].vlan: 4095 is out of range"),
        ("vlan = 100", 'vlan_device = "v"', "nic[0].vlan: missing"),
        ("vlan = 100", 'vlan = 100\nvlan_device = "br0"', "vlan_device: the same as bridge[0].name"),
        ("vlan = 100", "link_up = false", "a route needs a link that is up"),
        ("101.0/24", "101.7/24", 'Did you mean "198.51.101.0/24"?'),
        ("198.51.101.0/24", "nowhere", "is not a network"),
        ("198.51.101.0/24", "2001:db8::/32", "route[0].to: it is IPv6, but address is IPv4"),
        ("101.0/24", "100.0/24", "the endpoint's own network"),
        ("100.254", "102.254", "route[0].via: 198.51.102.254 is not in 198.51.100.0/24"),
        ("100.254", "100.1", "the endpoint's own address"),
        ("198.51.100.254", "224.0.0.1", "can't be a gateway"),
        ("route = [", 'route = [{to = "default"}, {to = "0.0.0.0/0"}, ', "route[1]: the same as nic[0].route[0]"),
        ("min_tx_rate = 100", "min_tx_rate = 2000", "min_tx_rate: 2000 is above max_tx_rate"),
        ("max_tx_rate = 1000", 'max_tx_rate = "1G"', "Write a whole number"),
        ('{owner = "web"}', '"owner=web"', "Write a table"),
        ("owner", "inhw-source", "inhw's own marks"),
        ("owner", "k8s.io", "a key that has a dot too"),
        ('"web"', '"a\\nb"', "control character"),
        ('vfs = 2\nbridge = "br0"', "vfs = 2", "Only a bridge's port has external_ids"),
        ("30000", "30", "ovs.max_idle: 30 is out of range"),
        ("max_idle", "max-idle", "Did you mean 'max_idle'?"),
    ],
)
def test_one_mistake_gets_one_message(old, new, words):
    with pytest.raises(ConfigError) as caught:
        parse(TAGGED.replace(old, new))
    (problem,) = caught.value.problems
    assert words in problem


def test_ids_are_text_as_ovs_vsctl_would_store_them():
    config = parse(TAGGED.replace('owner = "web"', '"k8s.io/pod" = true, vni = 5'))
    assert config.nics[0].vf[0].external_ids == {"k8s.io/pod": "true", "vni": "5"}
