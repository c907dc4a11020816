"""What a plan would cut, for networks built from values. The lab holds the same rules against the kernel."""

from dataclasses import replace

import pytest

from agent.bringup import guard, rollback
from agent.bringup.planner import draw_up
from agent.bringup.repair import repair
from ovs_flows.changes import PortSpec
from store import lock
from store.config import parse
from switchdev import namespaces, network_reader
from switchdev.model import Link
from switchdev.namespaces import Namespace
from switchdev.network import Address, Device, DeviceId, Hop, Network, Route
from tests.unit import simulated_host
from tests.unit.test_bringup import BONDED, PLAIN, host_with

BLUE = 4026532001
OTHER_MODE = BONDED.replace("802.3ad", "active-backup")
OTHER_ADDRESS = PLAIN.replace("100.1/24", "100.3/24")
ON_BRIDGE = PLAIN.replace("vfs = 2", 'vfs = 2\nuplink_bridge = "br0"')


def network_of(host, *things):
    """The simulated host's devices and addresses, with these on top."""
    links = host.inventory.links
    devices = [
        Device(DeviceId(each.name), kind=each.kind, mtu=each.mtu, master=each.master and DeviceId(each.master))
        for each in links
    ]
    addresses = [Address(DeviceId(link.name), cidr) for link in links for cidr in link.addresses]
    more = [[each for each in things if isinstance(each, kind)] for kind in (Device, Address, Route)]
    return Network((*devices, *more[0]), (*addresses, *more[1]), tuple(more[2]), (Namespace(BLUE, "blue", ()),))


def refused(first, second, *things):
    machine = host_with(first) if isinstance(first, str) else first
    host = machine.observe(True)
    objections = guard.objections(machine.plan(second), host, network_of(host, *things))
    return [text.partition(", which")[0] for text in objections]


def upper(name, lower, namespace=0, **more):
    return Device(DeviceId(name, namespace), lowers=(DeviceId(lower),), **more)


def address(device, cidr, **more):
    return Address(DeviceId(device), cidr, **more)


def route(device, text="default", via=None, **more):
    return Route(0, f"route {text}" + (f" via {via}" if via else ""), (Hop(DeviceId(device), via),), **more)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("first", ["", PLAIN, ON_BRIDGE, BONDED])
@pytest.mark.parametrize("second", ["", OTHER_ADDRESS, ON_BRIDGE, OTHER_MODE])
def test_what_is_inhws_own_is_never_a_reason_to_refuse(first, second, old):
    assert refused(host_with(first, old=old), second, address("p0", "fe80::ff:fe00:1/64")) == []


@pytest.mark.parametrize("second", [OTHER_MODE, ""])
def test_all_that_stands_on_a_deleted_bond_is_named(second):
    inner = DeviceId("mv0", BLUE)
    assert refused(
        BONDED,
        second,
        upper("bond0.100", "bond0"),
        address("bond0.100", "203.0.113.10/24"),
        route("bond0.100", via="203.0.113.1"),
        upper("mv0", "bond0.100", BLUE),
        Address(inner, "10.0.0.2/24"),
        upper("elsewhere", "eth9"),
    ) == [
        "bond0 has bond0.100 on top of it",
        "bond0.100 has address 203.0.113.10/24",
        "bond0.100 has route default via 203.0.113.1",
        "bond0.100 has mv0 in network namespace blue on top of it",
        "mv0 in network namespace blue has address 10.0.0.2/24",
    ]


@pytest.mark.parametrize(
    ("second", "device"),
    [
        ("", "br0"),
        (PLAIN.replace("vfs = 2", "vfs = 3"), "pf0vf1"),
        (PLAIN.replace(":10", ":11"), "eth0v0"),
        (ON_BRIDGE, "p0"),
        (BONDED, "p0"),
    ],
)
def test_each_step_that_takes_a_device_away_is_refused_under_an_upper_one(second, device):
    assert refused(PLAIN, second, upper("x", device, BLUE)) == [
        f"{device} has x in network namespace blue on top of it"
    ]


def test_a_change_that_leaves_the_stack_alone_goes_ahead():
    stack = upper("bond0.100", "bond0"), address("bond0.100", "203.0.113.10/24"), route("bond0", via="198.51.100.9")
    for change in (("mtu = 1600", "mtu = 9000"), ("5001", "5002"), ("vfs = 2", "vfs = 3")):
        assert refused(BONDED, BONDED.replace(*change), *stack) == []


@pytest.mark.parametrize(
    ("things", "expected"),
    [
        ([address("p0", "198.51.100.50/24", secondary=True)], ["p0 has address 198.51.100.50/24"]),
        ([address("p0", "198.51.100.50/24")], []),  # with promote_secondaries
        ([address("p0", "10.0.0.1/24"), address("p0", "10.0.0.2/24", secondary=True)], []),
        ([route("p0", "10.0.0.0/8")], ["p0 has route 10.0.0.0/8"]),
        ([route("p0", "10.0.0.0/8"), address("p0", "203.0.113.5/24")], []),
        ([route("p0", via="198.51.100.9"), address("p0", "203.0.113.5/24")], []),
        ([route("p0", via="fe80::1", version=6)], []),
        ([route("p1", source="198.51.100.1")], ["p1 has route default"]),
        ([Device(DeviceId("gre1"), local="198.51.100.1")], ["p0 has tunnel gre1 ending at its address 198.51.100.1"]),
    ],
)
def test_a_new_address_is_refused_for_just_what_goes_with_the_old_one(things, expected):
    assert refused(PLAIN, OTHER_ADDRESS, *things) == expected


def test_a_gateway_that_no_address_reaches_any_more_is_named():
    things = route("p0", via="198.51.100.9"), address("p0", "203.0.113.5/24")
    assert refused(PLAIN, PLAIN.replace("100.1/24", "101.1/24"), *things) == ["p0 has route default via 198.51.100.9"]


def test_an_address_that_moves_keeps_its_tunnels():
    assert refused(PLAIN, ON_BRIDGE, Device(DeviceId("gre1"), local="198.51.100.1")) == []


def test_a_link_local_address_counts_if_someone_chose_it():
    chosen = address("p0", "fe80::1/64"), address("p0", "169.254.169.254/32")
    assert refused(PLAIN, ON_BRIDGE, *chosen, address("p0", "169.254.7.9/16")) == [
        "p0 has address fe80::1/64",
        "p0 has address 169.254.169.254/32",
    ]


def test_a_lower_mtu_is_refused_only_under_a_larger_one():
    lower = BONDED.replace("mtu = 1600", "mtu = 1550")
    assert refused(BONDED, lower, upper("a", "bond0", mtu=1500), upper("b", "bond0", mtu=1600)) == ["b has MTU 1600"]


def test_an_internal_port_follows_the_least_mtu_on_its_bridge():
    jumbo = ON_BRIDGE.replace("vfs = 2", "vfs = 2\nmtu = 9000\nvf_mtu = 9000")
    for second, lowers in (
        (jumbo.replace("\nmtu = 9000", "\nmtu = 8000"), True),
        (jumbo.replace("vfs = 2", "vfs = 3"), True),  # a new representor is raised only after it has joined
        (jumbo.replace("9000", "9100"), False),
    ):
        machine = host_with(jumbo)
        machine.world.devices["mgmt"] = simulated_host.Device(mtu=9000)
        machine.world.ports["mgmt"] = (PortSpec("br0", "internal"), False)
        things = upper("a", "mgmt", mtu=1500), upper("b", "mgmt", mtu=9000)
        assert refused(machine, second, *things) == ["b has MTU 9000"] * lowers


def test_the_mtu_of_a_bond_that_goes_is_no_reason_to_refuse():
    assert refused(BONDED, PLAIN.replace("vfs = 2", "vfs = 2\nmtu = 1550")) == []


def test_a_change_of_mode_takes_only_nexthop_objects():
    things = upper("x", "p0"), route("x", "10.0.0.0/8"), route("x", "default nhid 1", by_object=True)
    assert refused("", PLAIN, *things) == ["x has route default nhid 1"]


def test_a_replaced_uplink_is_not_taken_from_under_its_users():
    lost = ["p0 has address 203.0.113.5/24", "p0 has a place in theirs", "theirs has address 10.0.0.1/24"]
    for old, expected in ((False, []), (True, lost)):
        host = simulated_host.SimulatedHost(old)
        host.world.devices["p0"] = simulated_host.Device(
            master="theirs", addresses={"203.0.113.5/24", "198.51.100.1/24"}
        )
        host.world.devices["theirs"] = simulated_host.Device(addresses={"10.0.0.1/24"})
        assert refused(host, PLAIN) == expected


def test_a_bridge_with_someones_address_keeps_its_uplink():
    machine = host_with(ON_BRIDGE)
    machine.world.devices["mgmt"] = simulated_host.Device(addresses={"203.0.113.5/24"})
    machine.world.ports["mgmt"] = (PortSpec("br0", "internal", tag=5), False)
    assert refused(machine, PLAIN) == refused(machine, "") == ["mgmt has address 203.0.113.5/24"]


def test_a_bridge_keeps_its_uplink_for_an_internal_port_in_another_namespace():
    machine = host_with(ON_BRIDGE)
    machine.world.ports["qg-1"] = (PortSpec("br0", "internal"), False)
    assert refused(machine, PLAIN) == ["qg-1 has its device in another network namespace"]


@pytest.mark.parametrize("thing", [upper("x", "pf0vf0", BLUE), route("pf0vf0", via="fe80::1")])
def test_the_service_does_not_put_a_port_back_under_what_stands_on_it(monkeypatch, tmp_path, thing):
    machine = host_with(PLAIN)
    del machine.world.ports["pf0vf0"], machine.world.ports["pf0vf1"]
    monkeypatch.setattr(lock, "PATH", tmp_path / "lock")
    monkeypatch.setattr(network_reader, "read", lambda: network_of(machine.observe(True), thing))
    result = repair(parse(PLAIN), lambda _: True, machine)
    assert [step.target for step in result.done] == ["pf0vf1"]
    assert [(step.target, why) for step, why in result.survey.steps] == [("pf0vf0", "not-ours")]


def test_a_bond_on_someones_bridge_may_be_made_anew_but_not_deleted():
    machine = host_with(BONDED)
    machine.world.bridges["br-ex"], machine.world.ports["bond0"] = False, (PortSpec("br-ex"), False)
    assert (refused(machine, OTHER_MODE), refused(machine, "")) == ([], ["bond0 has a place in br-ex"])


def test_an_uplink_leaves_its_bridge_before_it_joins_a_bond():
    machine = host_with(ON_BRIDGE)
    kinds = [step.kind for step in machine.plan(BONDED) if "p0" in (step.target, step.key.item)]
    assert [kind for kind in kinds if kind in ("port", "tc-sweep", "bond-member")] == [
        "port",
        "tc-sweep",
        "bond-member",
    ]


def test_a_routers_table_is_not_listed_whole():
    found = refused(PLAIN, ON_BRIDGE, *(route("p0", f"10.{n // 256}.{n % 256}.0/24") for n in range(2010)))
    assert (len(found), found[-1]) == (11, "p0 has 2,000 more routes")


def test_a_rollback_puts_back_only_what_the_change_can_cut():
    machine, ours, theirs = host_with(""), route("p0", via="fe80::1"), route("p1", via="fe80::1")
    host = machine.observe(True)
    assert rollback.at_risk(machine.plan(PLAIN), host, network_of(host, ours, theirs)) == Network(routes=(ours,))


def test_after_a_lost_database_the_bridges_device_is_made_anew():
    host = host_with(ON_BRIDGE).observe(True)
    host = replace(host, switch=replace(host.switch, bridges=(), other_config={}), offloading=False)
    host = replace(host, inventory=replace(host.inventory, links=(*host.inventory.links, Link("ovs-system", 99))))
    steps = draw_up(parse(ON_BRIDGE), host).steps
    assert [step.description for step in steps if step.target == "br0"] == [
        "br0: create the bridge",
        "br0: set the link up",
        "br0: add address 198.51.100.1/24",
    ]
    assert [step.key.item for step in steps if step.kind == "tc-sweep"] == ["p0", "pf0vf0", "pf0vf1"]
    assert guard.objections(steps, host, network_of(host)) == []
    (objection,) = guard.objections(steps, host, network_of(host, upper("br0.200", "br0")))
    assert objection.startswith("br0 has br0.200 on top of it")


def test_a_namespace_is_found_by_whatever_holds_it(monkeypatch, tmp_path):
    def link(path, target):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).symlink_to(target)

    for path, inode in (("thread-self", 1), ("7/task/7", 1), ("7/task/8", 2), ("9/task/9", 3)):
        link(f"{path}/ns/net", f"net:[{inode}]")
    for process, mounts in (("self", 10), ("7", 10), ("9", 11)):
        link(f"{process}/ns/mnt", f"mnt:[{mounts}]")
        (tmp_path / process / "comm").write_text("runc\n")
    link("7/fd/3", "net:[4]")
    link("7/fd/4", "socket:[5]")
    (tmp_path / "self/mountinfo").write_text("61 60 0:4 net:[3] /run/netns/a\\040b rw shared:5 - nsfs nsfs rw\n")
    (tmp_path / "9/mountinfo").write_text("62 60 0:4 net:[6] /run/docker/netns/c rw - nsfs nsfs rw\n")
    monkeypatch.setattr(namespaces, "PROC", tmp_path)
    assert {each.inode: each.name for each in namespaces.others()} == {
        2: "of runc (process 7)",
        3: "a b",
        4: "of runc (process 7)",
        6: "/run/docker/netns/c",
    }
