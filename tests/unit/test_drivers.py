"""Drivers and cards that the lab can't produce, on sysfs trees written from their sources."""

import errno
import os
from dataclasses import replace

import pytest

from agent.bringup.observe import Observed
from agent.bringup.planner import plan
from offload_checks.model.host import Kernel, with_build_limits
from store.config import parse
from store.errors import ConfigError
from store.journal import Journal
from switchdev import cards, eswitch, ethtool, inventory, links, pci, representors, sysfs, usage
from switchdev.devlink import Ports
from switchdev.drivers import mlx5
from switchdev.errors import HostError
from switchdev.model import Eswitch, Link, Queues

PF0, PF1 = "0000:03:00.0", "0000:03:00.1"
CONFIG = parse(f'[[nic]]\ndevice = "{PF0}"\nvfs = 2\n')
UPLINKS = (
    Link("p0", 2, pci=PF0, port_name="p0", switch_id="aa"),
    Link("p1", 3, pci=PF1, port_name="p1", switch_id="aa"),
)


class FakeDevlink:
    """With no eswitch given, a kernel whose devlink knows nothing of it."""

    def __init__(self):
        self.found, self.by_pf = None, {}
        self.params, self.listing_error = {}, None

    def read_ports(self):
        return self.by_pf

    def read_params(self):
        if self.listing_error:
            raise self.listing_error
        return {PF0: self.params}

    def read_named_params(self, _, names):
        return {name: self.params[name] for name in names if name in self.params}

    def read_eswitch(self, _):
        if isinstance(self.found, Exception):
            raise self.found
        return self.found

    def set_eswitch(self, *_):
        raise HostError("not supported", errno.EOPNOTSUPP)

    set_param = set_eswitch


class Tree:
    def __init__(self, root):
        self.root, self.links, self.devlink = root, list(UPLINKS[:1]), FakeDevlink()
        self.linux = (6, 1)

    def files(self, folder, **contents):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            (self.root / folder / name).write_text(f"{text}\n")

    def pf(self, device, vfs=0):
        folder = f"bus/pci/devices/{PF0}"
        self.files(
            folder, **{"class": "0x020000"}, vendor="0x15b3", device=hex(device), sriov_totalvfs=8, sriov_numvfs=vfs
        )
        os.symlink("../../drivers/mlx5_core", self.root / folder / "driver")

    def vf(self, index, driver=None):
        address = f"0000:03:00.{index + 2}"
        self.files(f"bus/pci/devices/{address}", **{"class": "0x020000"}, driver_override="(null)", enable=0)
        os.symlink(f"../{address}", sysfs.pci_device(PF0) / f"virtfn{index}")
        os.symlink(f"../{PF0}", sysfs.pci_device(address) / "physfn")
        if driver:
            os.symlink(f"../../drivers/{driver}", sysfs.pci_device(address) / "driver")
        return sysfs.pci_device(address)

    def plan(self):
        return plan(CONFIG, Observed(inventory.observe(), Journal()))


@pytest.fixture
def tree(tmp_path, monkeypatch):
    tree = Tree(tmp_path / "sys")
    monkeypatch.setattr(sysfs, "ROOT", tree.root)
    monkeypatch.setattr(links, "IPV6_SETTINGS", tmp_path)
    monkeypatch.setattr(links, "read_links", lambda: tuple(tree.links))
    monkeypatch.setattr(links, "read_vf_macs", lambda _: {})
    monkeypatch.setattr(ethtool, "tc_offload", lambda _: "off")
    monkeypatch.setattr(ethtool, "queues", lambda _: Queues())
    monkeypatch.setattr(ethtool, "driver_info", lambda _: ("mlx5_core", "6.12.0", "16.35.4030"))
    monkeypatch.setattr(mlx5, "running_linux", lambda: tree.linux)
    monkeypatch.setattr(usage, "PROC", tmp_path / "proc")
    monkeypatch.setattr(usage, "NAMESPACES", tmp_path / "netns")
    for module in (inventory, eswitch):
        monkeypatch.setattr(module, "devlink", tree.devlink)
    return tree


def test_mlnx_ofed_is_read_and_set_through_its_compat_files(tree):
    tree.pf(0x1017)
    tree.files("class/net/p0/compat/devlink", mode="legacy", inline="none", encap="none", steering_mode="dmfs")
    (nic,) = inventory.observe().nics
    assert (nic.eswitch, nic.params) == (Eswitch("legacy", "none", "none"), {"flow_steering_mode": "dmfs"})
    assert {"param", "eswitch-mode", "encap-mode"} <= {step.kind for step in tree.plan()}
    eswitch.set_param(nic, "flow_steering_mode", "smfs")
    eswitch.set_field(nic, "mode", "switchdev")
    eswitch.set_field(nic, "encap_mode", "basic")
    (nic,) = inventory.observe().nics
    assert (nic.eswitch, nic.params) == (Eswitch("switchdev", "none", "basic"), {"flow_steering_mode": "smfs"})


@pytest.mark.parametrize("device", [0x1015, 0x1017, 0x1019, 0x101B, 0x101D, 0x101F, 0x1021, 0x1023], ids=hex)
def test_only_a_connectx_4_lx_insists_on_an_inline_mode(tree, device):
    tree.pf(device)
    tree.devlink.found = Eswitch("legacy", "none", "basic")
    (step,) = (step for step in tree.plan() if step.kind == "inline-mode")
    assert (step.after, step.is_met_by("none")) == ("transport", device != 0x1015)


@pytest.mark.parametrize("stalled", [True, False])
def test_a_vf_whose_binding_was_cut_short_is_not_taken_for_one_in_use(tree, stalled):
    tree.pf(0x1017, vfs=1)
    ethernet = tree.vf(0, "mlx5_core") / "mlx5_core.eth.2"
    ethernet.mkdir()
    if not stalled:
        os.symlink("../../drivers/mlx5_core.eth", ethernet / "driver")
    found = inventory.observe()
    (vf,) = found.nics[0].vfs
    assert (vf.stalled, bool(usage.users(found, [vf], {}))) == (stalled, not stalled)


def test_a_nic_without_sr_iov_says_so(tree):
    tree.pf(0x1017)
    tree.files(f"bus/pci/devices/{PF0}", sriov_totalvfs=0)
    with pytest.raises(ConfigError, match="has no SR-IOV"):
        tree.plan()


def test_a_bluefield_that_keeps_its_eswitch_says_so(tree):
    tree.pf(0xA2D6)
    with pytest.raises(ConfigError, match="this BlueField-2 manages its eswitch from its own Arm cores"):
        tree.plan()


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (Kernel("6.12.0", {}), "unsupported"),
        (Kernel("6.12.0", {"MLX5_CLS_ACT": "y"}), "off"),
        (Kernel("6.12.0", {}, out_of_tree=("mlx5_core",)), "off"),
        (Kernel("6.12.0", None), "off"),
        (Kernel("5.4.0", {}), "off"),
    ],
)
def test_an_mlx5_without_tc_offload_is_known_though_its_uplink_has_the_feature(tree, kernel, expected):
    tree.pf(0x1017)
    assert with_build_limits(inventory.observe(), kernel).nics[0].tc_offload == expected


def test_a_devlink_error_is_not_taken_for_legacy_mode(tree):
    tree.pf(0x1017)
    tree.devlink.found = HostError("reading the eswitch: Input/output error", errno.EIO)
    with pytest.raises(HostError, match="Input/output error"):
        tree.plan()


@pytest.mark.parametrize(
    ("linux", "vfs", "taint", "hidden"),
    [
        ((5, 10), 0, "", True),
        ((5, 15), 0, "E", True),
        ((5, 15), 1, "", False),
        ((5, 15), 0, "OE", False),
        ((6, 0), 0, "", False),
    ],
)
def test_an_eswitch_may_be_hidden_only_before_linux_6_and_without_vfs(tree, linux, vfs, taint, hidden):
    tree.pf(0x1017, vfs)
    tree.files("module/mlx5_core", taint=taint)
    tree.linux = linux
    for index in range(vfs):
        tree.vf(index)
    (nic,) = inventory.observe().nics
    assert (nic.eswitch_hidden, cards.obstacle(nic) is None) == (hidden, hidden)


@pytest.mark.parametrize(
    ("linux", "folder", "files", "expected"),
    [
        ((6, 1), "lag", {"state": "active", "type": "switchdev"}, "active"),
        ((6, 1), "lag", {"state": "active", "type": "roce"}, "roce"),
        ((6, 1), "lag", {"state": "disabled"}, "disabled"),
        ((6, 1), "cmd", {}, "unsupported"),
        ((6, 1), "lag", {}, None),  # a locked-down kernel lists the folder, and opens no file
        ((6, 1), "../..", {}, None),
        ((5, 15), "cmd", {}, None),
    ],
)
def test_the_state_of_the_lag(tree, linux, folder, files, expected):
    tree.pf(0x1017)
    tree.linux = linux
    tree.files(os.path.normpath(f"kernel/debug/mlx5/{PF0}/{folder}"), **files)
    assert inventory.observe().nics[0].lag_state == expected


def test_another_nics_unreadable_parameter_hides_none_of_ours(tree):
    tree.pf(0x1017)
    tree.devlink.found, tree.devlink.params = Eswitch("legacy"), {"flow_steering_mode": "dmfs"}
    tree.devlink.listing_error = HostError("listing devlink parameters: Input/output error", errno.EIO)
    assert inventory.observe().nics[0].params == {"flow_steering_mode": "dmfs"}


def test_a_failing_driver_stops_the_inventory_only_if_it_has_an_eswitch(tree, monkeypatch):
    def broken(_):
        raise HostError("ethtool request: Input/output error", errno.EIO)

    tree.pf(0x1017)
    monkeypatch.setattr(ethtool, "tc_offload", broken)
    assert inventory.observe().nics[0].tc_offload is None
    tree.devlink.found = Eswitch("legacy")
    with pytest.raises(HostError, match="Input/output error"):
        inventory.observe()


def test_a_late_vf_counts_once_it_has_appeared(tree):
    tree.pf(0x1017, vfs=2)
    tree.vf(0)
    assert [len(nic.vfs) for nic in pci.read_functions()] == [1]
    tree.vf(1)
    assert [len(nic.vfs) for nic in pci.read_functions()] == [2]


def test_devlink_names_a_representor_whatever_it_is_called(tree):
    tree.pf(0x1017, vfs=1)
    tree.vf(0)
    tree.links.insert(0, Link("eth7", 9, pci=PF0, port_name="unheard-of", switch_id="aa"))
    tree.devlink.found, tree.devlink.by_pf = Eswitch("switchdev"), {PF0: Ports(None, {0: 9})}
    (nic,) = inventory.observe().nics
    assert (nic.uplink, nic.vfs[0].representor) == ("p0", "eth7")


def test_a_vf_is_in_use_when_a_vm_holds_it_or_its_netdev_is_away_or_addressed(tree, tmp_path):
    tree.pf(0x1017, vfs=6)
    for index in (0, 1):
        os.symlink(f"../../iommu_groups/{40 + index}", tree.vf(index, "vfio-pci") / "iommu_group")
    (tmp_path / "proc/77/fd").mkdir(parents=True)
    (tmp_path / "proc/77/cmdline").write_text("qemu\0-name\0guest=web1,debug-threads=on\0")
    os.symlink("/dev/vfio/40", tmp_path / "proc/77/fd/31")
    for index, netdev in {2: "", 3: "eth3", 4: "eth4"}.items():
        (tree.vf(index, "mlx5_core") / "net" / netdev).mkdir(parents=True)
    tree.vf(5)
    tree.links += [
        Link("eth3", 13, addresses=("fe80::1/64", "169.254.0.9/16")),
        Link("eth4", 14, addresses=("192.0.2.4/24",)),
    ]
    host = inventory.observe()
    assert usage.users(host, host.nics[0].vfs, {}) == {
        "0000:03:00.2": "is held by VM web1 (process 77)",
        "0000:03:00.4": "is in another network namespace",
        "0000:03:00.6": "is eth4, with address 192.0.2.4/24",
    }


@pytest.mark.parametrize("port_name", ["3", "vf3", "VF3", "vf3@pf0", "pf0vf3", "c0pf0vf3"])
def test_every_spelling_of_a_representor(port_name):
    candidate = Link("rep", 9, port_name=port_name, switch_id="aa")
    assert representors.find_representors(UPLINKS[0], [UPLINKS[0], candidate]) == {3: candidate}


@pytest.mark.parametrize(
    "port_name", [None, "p0", "pf0", "c1pf0", "c1pf0vf3", "pf0sf3", "c1pf0sf3", "pf0hpf", "pf1vf3"]
)
def test_what_is_not_this_pfs_vf(port_name):
    assert (
        representors.find_representors(UPLINKS[0], [UPLINKS[0], Link("x", 9, port_name=port_name, switch_id="aa")])
        == {}
    )


def test_two_ports_that_share_a_switch_id_are_never_confused():
    first, second = (Link(f"rep{pf}", 8 + pf, port_name=f"pf{pf}vf0", switch_id="aa") for pf in (0, 1))
    bare = Link("bare", 11, port_name="1", switch_id="aa")
    parented = replace(bare, name="parented", port_name="2", pci=PF1)
    other_card = replace(first, name="other", switch_id="bb")
    everything = [parented, *UPLINKS, first, second, bare, other_card]
    assert representors.find_representors(UPLINKS[0], everything) == {0: first}
    assert representors.find_representors(UPLINKS[1], everything) == {0: second, 2: parented}
    assert representors.find_uplink(PF1, everything) == UPLINKS[1]
