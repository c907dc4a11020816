"""`inhw init` on hosts that are already set up, and VFs that belong to an orchestrator."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.bringup.repair import repair
from agent.cli import run
from agent.options.selftest import vf_request
from ovs_flows.changes import PortSpec
from ovs_flows.errors import OvsUnavailable
from store.config import parse
from store.errors import ConfigError
from store.journal import Journal, Key
from tests.unit import test_bringup, test_endpoints
from tests.unit.layered_host import LayeredHost, host_with
from tests.unit.simulated_host import PFS, Device
from tests.unit.test_bringup import BOND, BRIDGE, PLAIN, SECOND, TUNNEL

CONFIGS = [*test_bringup.CONFIGS[1:], *test_endpoints.CONFIGS[1:]]
MARKED = '[[nic]]\ndevice = "03:00.0"\nvfs = 2\nexternal_vfs = true\n'
MARKED_BOND = MARKED + SECOND + "external_vfs = true\n" + BOND + 'mode = "802.3ad"\n'


@pytest.fixture
def init(monkeypatch, capsys):
    def printed(host, dynamic=(), leased=()):
        links = host.observe(False).inventory.links
        static = {(link.index, address) for link in links for address in link.addresses if address not in dynamic}
        monkeypatch.setattr("os.geteuid", lambda: 0)
        monkeypatch.setattr("agent.bringup.writer.Machine", lambda: host)
        monkeypatch.setattr("switchdev.static_ip.read_addresses", lambda: static)
        monkeypatch.setattr("store.leases.vm_by_vf", lambda: dict.fromkeys(leased, "web1"))
        assert run(["init"]) == 0
        return capsys.readouterr().out

    return printed


def by_hand(config):
    """The host that this config gives, with no trace of inhw."""
    host = host_with(config)
    host.journal, world = Journal(), host.world
    world.bridges = dict.fromkeys(world.bridges, False)
    for name, (spec, _) in world.ports.items():
        world.ports[name] = (replace(spec, external_ids=(), other_ids=spec.external_ids), False)
    return host


def with_tenants(host, ovn=True):
    """VF 0 is passed through to a tenant, and VF 1 is free, as Nova leaves it."""
    world = host.world
    world.settings = {"ovn-remote": "tcp:192.0.2.9:6642", "ovn-encap-ip": "198.51.100.1"} if ovn else {}
    world.bridges["br-int"], world.devices["br-int"], world.secure = False, Device(), {"br-int"}
    world.ports["pf0vf0"] = (PortSpec("br-int", other_ids=(("iface-id", "6f1c"),)), False)
    world.ports["ovn-hv2-0"] = (PortSpec("br-int", "geneve", (("remote_ip", "198.51.100.2"), ("key", "flow"))), False)
    world.devices["pf0vf0"], world.devices["pf0vf1"] = Device(mtu=1442, up=True), Device(tc=False)
    world.cards[PFS[0]].macs[0], world.rates = "fa:16:3e:00:00:01", {f"{PFS[0]}/0": "0:200"}
    del world.devices["eth0v1"]
    return host


def of_vfs(host):
    world = host.snapshot()
    devices = {name: device for name, device in world.devices.items() if re.match(r"pf\dvf|eth", name)}
    return devices, world.cards, world.rates, world.lag, {name: world.ports.get(name) for name in devices}


@pytest.mark.parametrize("start", [host_with, by_hand], ids=["by inhw", "by hand"])
@pytest.mark.parametrize("number", range(len(CONFIGS)))
def test_the_plan_for_a_described_host_is_empty_and_its_config_builds_the_same_host(init, start, number):
    host = start(CONFIGS[number])
    text = init(host)
    assert host.plan(text) == []
    assert "proposes" not in text
    if start is host_with:
        assert host_with(text).world == host.world
    before = host.snapshot()
    assert (host.apply(text).left, host.writes, host.world) == ([], [], before)


def test_what_init_prints(init):
    host = by_hand(test_endpoints.TAGGED)
    host.world.devices["p0"].addresses.add("203.0.113.5/24")
    host.world.devices["pf0vf1"].up = False
    del host.world.devices["eth0v1"]
    assert init(host, dynamic=["203.0.113.5/24"]).partition("\n\n# These ports")[0].splitlines()[1:] == [
        "version = 1",
        *("", "[[bridge]]", 'name = "br0"', ""),
        "# p0: mlx5_core, now in switchdev mode with 2 VFs",
        "[[nic]]",
        'device = "0000:03:00.0"',
        "vfs = 2                          # the firmware allows 8",
        'bridge = "br0"',
        'address = "198.51.100.1/24"      # the tunnel endpoint',
        *("mtu = 1600", "vlan = 100", 'vlan_device = "p0.100"'),
        *("route = [", '    {to = "198.51.101.0/24", via = "198.51.100.254"},', "]"),
        'steering_mode = "smfs"',
        "vf = [",
        '    {index = 0, external_ids = {owner = "web"}, min_tx_rate = 100, max_tx_rate = 1000},',
        "    {index = 1, bind = false, link_up = false},",
        "]",
        *("", "[[tunnel]]", 'name = "vx0"', 'bridge = "br0"', 'type = "vxlan"', 'remote_ip = "198.51.100.2"'),
        *("key = 5001", "", "[ovs]", "max_idle = 30000", "flow_limit = 500000", ""),
        "# Left out, and so left alone:",
        "# - The address 203.0.113.5/24 on p0 is dynamic.",
    ]


def port(name, spec):
    return lambda world: world.ports.update({name: (spec, False)})


def device(name, **values):
    return lambda world: vars(world.devices[name]).update(values)


ODDITIES = [
    port("pf0vf0", PortSpec("br0", protected=True)),
    port("pf0vf0", PortSpec("br0", tag=0)),
    port("pf0vf1", PortSpec("br0", tag=5, trunks=(6,))),
    port("pf0vf1", PortSpec("br0", trunks=(4095,))),
    port("pf0vf1", PortSpec("br0", other_ids=(('a "b"', "c\\d # é"), ("line", "1\n[ovs]")))),
    port("pf0vf1", PortSpec("br0", other_ids=(('a "b"', "c\\d # é"),))),
    port("p0", PortSpec("br0", trunks=(7,))),
    port("p0", PortSpec("br0")),
    port("hex", PortSpec("br0", "vxlan", (("remote_ip", "198.51.100.3"), ("key", "0x10")))),
    port("six", PortSpec("br0", "geneve", (("remote_ip", "2001:DB8::0:1"),))),
    port("a-very-long-tunnel-name", PortSpec("br0", "gre", (("remote_ip", "198.51.100.4"),))),
    port("span", PortSpec("br0", "erspan", (("remote_ip", "198.51.100.5"),))),
    port("no-peer", PortSpec("br0", "vxlan")),
    port("no-peer-either", PortSpec("br0", "gre", (("remote_ip", "198.51.100.6"), ("dst_port", "1")))),
    lambda world: world.ports.pop("pf0vf1", None),
    lambda world: world.devices.pop("eth0v0", None),
    lambda world: world.secure.add("br0"),
    lambda world: world.options.update({"max-idle": "010000", "flow-limit": "many", "tc-policy": "None"}),
    lambda world: setattr(world.cards[PFS[0]], "macs", ["02:00:00:00:00:01"] * len(world.cards[PFS[0]].macs)),
    lambda world: setattr(world.cards[PFS[0]], "autoprobe", False),
    lambda world: setattr(world.cards[PFS[0]], "ipv6", True),
    device("pf0vf0", up=False),
    device("pf0vf1", mtu=9000),
    device("p0", up=False),
    device("p0", addresses={"203.0.113.9/32"}),
]


@given(st.sampled_from(CONFIGS), st.lists(st.sampled_from(ODDITIES), min_size=1, max_size=6))
def test_whatever_was_done_by_hand_the_plan_is_empty(init, config, oddities):
    host = by_hand(config)
    for oddity in oddities:
        oddity(host.world)
    if host.world.devices["p0"].master:
        host.world.devices["p0"].addresses = set()
    assert host.plan(init(host)) == []


@pytest.mark.parametrize("ovn", [True, False], ids=["OVN", "Neutron's agent"])
@pytest.mark.parametrize("config", [MARKED, MARKED_BOND], ids=["plain", "VF LAG"])
def test_an_orchestrators_host_gets_no_bridge_no_tunnel_and_no_vf(init, config, ovn):
    host = with_tenants(by_hand(config), ovn)
    described = parse(text := init(host))
    assert (host.plan(text), described.bridges, described.tunnels) == ([], (), ())
    assert all(nic.external_vfs for nic in described.nics)
    assert [bond.external for bond in described.bonds] == [True] * (config is MARKED_BOND)


def test_ports_that_do_not_offload_yet_are_only_suggested(init):
    host = LayeredHost()
    host.world.settings["ovn-remote"] = "tcp:192.0.2.9:6642"
    text = init(host)
    assert (host.plan(text), parse(text).nics) == ([], ())
    taken_up = parse(re.sub(r"^# (?=\[|\w+ = )", "", text, flags=re.MULTILINE))
    assert ([nic.external_vfs for nic in taken_up.nics], taken_up.bridges) == ([True, True], ())


def test_a_proposal_takes_no_bridge_that_exists(init):
    host = LayeredHost()
    host.world.bridges["br0"], host.world.devices["br0"] = False, Device()
    assert [bridge.name for bridge in parse(init(host)).bridges] == ["br1", "br2"]


def test_the_endpoint_is_the_address_that_the_tunnels_use(init):
    host = with_tenants(by_hand(MARKED + 'vlan = 100\naddress = "198.51.100.1/24"\n'))
    host.world.devices["p0"].addresses.add("192.0.2.7/24")
    (nic,) = parse(init(host)).nics
    assert (nic.address, nic.vlan) == ("198.51.100.1/24", 100)


def test_a_pool_is_recognised_among_tenants(init):
    host = with_tenants(host_with(PLAIN.replace("vfs = 2", "vfs = 4\nvm_pool = [2, 3]")))
    host.world.devices["pf0vf1"], host.world.devices["pf0vf3"] = Device(up=True), Device(up=True)
    (nic,) = parse(init(host, leased=["0000:04:03.0"])).nics
    assert (nic.vm_pool, nic.settings_of(0).link_up, nic.settings_of(0).bridge) == ((2, 3), False, None)


def test_init_says_what_is_missing_for_offload(init):
    host = by_hand(PLAIN)
    host.world.options.clear()
    assert "proposes:\n# - Open vSwitch: set hw-offload=true\n" in init(host)


def test_a_host_in_switchdev_mode_is_not_described_without_open_vswitch(init, monkeypatch, capsys):
    def without_switch(self, with_switch, observe=LayeredHost.observe):
        if with_switch:
            raise OvsUnavailable("ovsdb-server is not running")
        return observe(self, False)

    host = by_hand(PLAIN)
    monkeypatch.setattr(LayeredHost, "observe", without_switch)
    assert len(parse(init(LayeredHost())).nics) == 2
    monkeypatch.setattr("agent.bringup.writer.Machine", lambda: host)
    assert (run(["init"]), capsys.readouterr().out) == (3, "")


@pytest.mark.parametrize("old", [False, True], ids=["6.1", "5.10"])
@pytest.mark.parametrize("config", [MARKED, MARKED_BOND], ids=["plain", "VF LAG"])
def test_a_boot_creates_external_vfs_and_nothing_touches_them_afterwards(config, old):
    host = LayeredHost(old)
    host.apply(config, early=True)
    assert host.apply(config).left == []
    assert ({"eth0v0", "eth0v1"} <= host.world.devices.keys(), host.world.devices["pf0vf0"].up) == (True, False)
    before = of_vfs(with_tenants(host))
    assert repair(parse(config), lambda _: True, host).left == []
    for text in (config, config + "[ovs]\nmax_idle = 500\n", "", ""):
        assert (host.apply(text).left, of_vfs(host), host.offloading) == ([], before, True)
    assert (host.world.devices["p0"].up, host.pid) == (True, 100)
    assert not any(device.addresses for device in host.world.devices.values())


def test_vfs_that_are_handed_over_keep_what_inhw_gave_them():
    host = host_with(test_endpoints.TAGGED)
    before = of_vfs(host)
    for text in (MARKED, "", ""):
        assert (host.apply(text).left, of_vfs(host)) == ([], before)
    assert (host.world.vlans, "vx0" in host.world.ports) == ({}, False)
    assert host.journal.in_boot("the next").external_vfs == (PFS[0],)
    assert (host.apply(PLAIN).left, host.journal.external_vfs) == ([], ())


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (MARKED.replace("2", "3"), r"nic\[0].vfs: 0000:03:00.0 has 2 VFs, which belong to an orchestrator"),
        (MARKED + 'encap_mode = "none"\n', r"nic\[0].external_vfs: .* unbound to set the eswitch mode to legacy"),
        (MARKED_BOND, "would have to be unbound to change the card's LAG"),
        (MARKED + "vm_pool = [1]\n", "Remove vm_pool or external_vfs"),
    ],
)
def test_a_change_that_needs_external_vfs_gone_is_refused(config, words):
    with pytest.raises(ConfigError, match=words):
        with_tenants(host_with(MARKED)).plan(config)


def test_a_reset_undoes_the_rest_once_the_vfs_are_gone():
    host = host_with(MARKED, "")
    assert (host.world.cards[PFS[0]].mode, host.world.options) == ("switchdev", {"hw-offload": "true"})
    host.write(None, Key("vf-count", PFS[0]), 0)
    assert (host.apply("").left, host.world, host.journal) == ([], LayeredHost().world, Journal())


def test_the_service_goes_on_repairing_beside_a_change_that_is_refused():
    config = MARKED + 'address = "198.51.100.1/24"\n'
    host = with_tenants(host_with(config))
    host.world.cards[PFS[0]].encap, host.world.devices["p0"].addresses = "none", set()
    before, result = of_vfs(host), repair(parse(config), lambda _: True, host)
    assert ([step.kind for step in result.done], of_vfs(host)) == (["address"], before)
    assert "encap-mode" in [step.kind for step in result.left]


@pytest.mark.parametrize("ovn", [True, False], ids=["OVN", "Neutron's agent"])
@pytest.mark.parametrize("name", ["pf0vf0", "ovn-hv2-0"])
def test_a_conflict_never_suggests_deleting_an_orchestrators_port(name, ovn):
    config = PLAIN if name == "pf0vf0" else BRIDGE + MARKED + TUNNEL.replace("vx0", name)
    with pytest.raises(ConfigError, match=f"{name} is someone else's port on br-int") as caught:
        with_tenants(by_hand(MARKED), ovn).plan(config)
    assert ("del-port" in str(caught.value), "external_vfs" in str(caught.value)) == (False, name == "pf0vf0")


def test_tenants_on_an_open_integration_bridge_are_an_orchestrators_too(init):
    host = with_tenants(by_hand(MARKED), ovn=False)
    host.world.secure.clear()
    described = parse(init(host))
    assert (described.nics[0].external_vfs, described.bridges, described.tunnels) == (True, (), ())


@pytest.mark.parametrize(("named", "count"), [((), 2), (("eth0v0", "eth0v1"), 0)])
def test_the_self_test_borrows_external_vfs_only_by_name(named, count, monkeypatch, tmp_path):
    inventory = host_with(MARKED).observe(False).inventory
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("switchdev.inventory.observe", lambda: inventory)
    (path := tmp_path / "config.toml").write_text(MARKED)
    with vf_request("selftest", path, None, named, None) as wish:
        assert list(wish.reserved) == [vf.pci for vf in inventory.nics[0].vfs][:count]


def test_without_vfs_their_number_is_the_orchestrators_too():
    config = MARKED.replace("vfs = 2\n", "")
    assert (by_hand(MARKED).plan(config), host_with(config).world.cards[PFS[0]].macs) == ([], [])


def test_a_lost_lag_is_reported_and_external_vfs_stay_bound():
    host = host_with(MARKED_BOND)
    host.world.lag = False
    assert [step.kind for step in host.plan(MARKED_BOND)] == ["lag-wait"]
