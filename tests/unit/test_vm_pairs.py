"""Domain XML, the hook's entry point, the ledger on disk, and what the commands say."""

import contextlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from agent.console.exits import Exit, Failure
from agent.vms import pairs
from libvirt_hooks import editing, host, operations, vfs
from libvirt_hooks.domain import Teaming, parse
from libvirt_hooks.errors import VmError
from libvirt_hooks.interfaces import PoolVf
from store import lease_locks, leases
from store.errors import LockBusy, StoreError
from store.leases import Lease, Ledger, NicReport, Phase
from switchdev import sysfs
from switchdev.errors import HostError
from tests.unit.vm_world import POOL, UUID, World

MAC, OTHER = "52:54:00:00:00:0a", "52:54:00:00:00:0b"
NIC = """<interface type="bridge"><mac address="{}"/><source bridge="br0"/><virtualport type="openvswitch"/>
<model type="virtio"/>{}</interface>"""
LEASE = Lease(POOL[0], UUID, "web", MAC, Phase.PLUGGED, 1)


def domain(extra="", devices="", root="pcie-root"):
    return f"""<domain type="kvm"><name>wéb &amp; co</name><uuid>{UUID}</uuid>
<metadata><nova:instance xmlns:nova="urn:nova">kept</nova:instance></metadata>
<devices><controller type="pci" index="0" model="{root}"/><graphics type="vnc" passwd="hunter2"/>
{NIC.format(MAC, extra)}{NIC.format(OTHER, "")}{devices}</devices></domain>"""


def teamed():
    vf = editing.hostdev("0000:81:1f.7", MAC, "ua-inhw-standby-52540000000a")
    return editing.enable(domain(), [MAC], Teaming.TRANSIENT).replace("</devices>", f"{vf}</devices>")


@pytest.fixture
def on_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(leases, "PATH", tmp_path / "leases.json")
    monkeypatch.setattr(lease_locks, "DIRECTORY", tmp_path)
    monkeypatch.setattr(lease_locks, "PROBE_WAIT", 0)


def test_enable_makes_standbys_and_ports_once_and_disable_takes_back_only_its_own():
    plain = domain('<teaming type="persistent"/><alias name="ua-mine"/>')
    enabled = editing.enable(plain, [MAC, OTHER], Teaming.AGENT)
    seen = parse(enabled)
    assert (seen.enabled, seen.spare_ports, seen.refusal(MAC), seen.refusal(OTHER)) == ((MAC, OTHER), 2, None, None)
    assert editing.enable(enabled, [MAC, OTHER], Teaming.AGENT) == enabled
    port = '<controller type="pci" model="pcie-root-port"/>'
    assert editing.disable(enabled).replace(port, "") == plain


def test_enable_drops_a_lent_vf_from_a_stored_definition():
    assert "only lent" in pairs.status(parse(teamed()), None, {}).missing[0]
    assert parse(editing.enable(teamed(), [MAC], Teaming.TRANSIENT)).vfs == {}


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ('<bandwidth><inbound average="1"/></bandwidth>', "bypass its inbound <bandwidth>"),
        ('<bandwidth><outbound average="124"/></bandwidth>', "below 1 Mbit/s"),
        ('<filterref filter="clean-traffic"/>', "bypass its <filterref>"),
        ('<link state="down"/>', "link is set down"),
        ('<alias name="ua-a"/></interface><interface><teaming persistent="ua-a"/>', "did not add"),
    ],
)
def test_a_nic_that_cannot_pair_is_left_out_or_refused_when_named(extra, words):
    chosen, (line,) = pairs.choose_nics(parse(domain(extra)), [])
    assert chosen == [OTHER] and words in line
    with pytest.raises(VmError, match=words):
        pairs.choose_nics(parse(domain(extra)), [MAC])


def test_a_wrong_mac_or_machine_type_is_named():
    with pytest.raises(Failure, match=f"Its NICs: {MAC}, {OTHER}") as caught:
        pairs.choose_nics(parse(domain()), ["x"])
    assert caught.value.status == Exit.USAGE
    with pytest.raises(VmError, match="q35"):
        pairs.choose_nics(parse(domain(root="pci-root")), [])


def test_status_says_what_is_missing():
    enabled = editing.enable(domain(), [MAC], Teaming.AGENT)
    stored, live = parse(enabled), replace(parse(domain()), enabled=(MAC,))
    assert pairs.status(parse(domain()), None, {}) is None
    assert pairs.status(stored, stored, {}).fine
    assert "a restart" in pairs.status(stored, live, {}).missing[0]
    assert "root port" in pairs.status(replace(stored, spare_ports=0), None, {}).missing[0]
    assert "another version" in pairs.status(parse(enabled.replace('version="1"', 'version="2"')), None, {}).missing[0]
    assert "vm_pool" in pairs.status(stored, stored, {MAC: NicReport(reason="no-free-vf")}).nics[0].detail


HAND_TEAMED = '<link state="down"/><teaming type="persistent"/><alias name="ua-backup0"/>'
SOURCE = '<source><address type="pci" domain="0x0000" bus="0x03" slot="0x02" function="0x5"/></source>'
TRANSIENT = '<teaming type="transient" persistent="ua-backup0"/>'
PRIMARY = f'<interface type="hostdev"><mac address="{MAC}"/>{SOURCE}{TRANSIENT}</interface>'


@pytest.mark.parametrize(
    ("primary", "words"),
    [
        (PRIMARY, "0000:03:02.5"),
        (f'<hostdev type="pci">{SOURCE}{TRANSIENT}</hostdev>', "0000:03:02.5"),
        (PRIMARY.replace("hostdev", "network").replace(SOURCE, '<source network="vfs"/>'), "of a libvirt network"),
    ],
)
def test_a_nic_that_was_teamed_by_hand_is_adopted(primary, words):
    by_hand = domain(HAND_TEAMED, primary)
    assert "did not add" in parse(by_hand).interfaces[MAC].refusal
    xml, chosen, teaming, (line,) = pairs.enabled_xml(by_hand, [MAC], None)
    seen = parse(xml)
    assert (chosen, teaming, seen.refusal(MAC), seen.passed_through) == ([MAC], Teaming.TRANSIENT, None, frozenset())
    assert words in line and seen.interfaces[MAC].alias == "ua-backup0"
    assert "a restart" in pairs.status(seen, replace(parse(by_hand), enabled=(MAC,)), {}).missing[0]


@pytest.mark.parametrize(
    ("extra", "primary", "macs"),
    [
        ("", PRIMARY, [OTHER]),
        ('<filterref filter="clean-traffic"/>', PRIMARY, []),
        ("", PRIMARY.replace(SOURCE, f'{SOURCE}<vlan><tag id="7"/></vlan>'), []),
    ],
)
def test_a_hand_teamed_nic_that_is_not_paired_keeps_its_vf(extra, primary, macs):
    xml, chosen, teaming, _ = pairs.enabled_xml(domain(HAND_TEAMED + extra, primary), macs, None)
    assert (chosen, teaming) == ([OTHER], Teaming.AGENT)
    assert primary in xml and HAND_TEAMED in xml


@pytest.mark.parametrize(("networks", "vf"), [({"tenants": "br0"}, POOL[1]), ({"tenants": "br9"}, None), ({}, None)])
def test_the_migrate_hook_finds_the_bridge_behind_a_network(monkeypatch, networks, vf):
    world = World(monkeypatch)
    world.networks = networks
    world.pool = lambda: [PoolVf(POOL[0], "pf0", frozenset({"br1"})), PoolVf(POOL[1], "pf1", frozenset({"br0"}))]
    xml = teamed().replace('<source bridge="br0"/>', '<source network="tenants"/>')
    with contextlib.suppress(VmError):
        operations.arrive(world, parse(xml), 0)
    assert {lease.vf for lease in world.ledger.leases} == world.bound == ({vf} if vf else set())


def test_the_bridge_of_a_network_is_read_from_libvirts_status_file(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "NETWORK_STATUS", tmp_path)
    (tmp_path / "tenants.xml").write_text("<networkstatus><network><bridge name='br0'/></network></networkstatus>")
    (tmp_path / "cut.xml").write_text("<networkstatus>")
    assert list(map(host.LinuxHost(bool).network_bridge, ("tenants", "cut", "none"))) == ["br0", None, None]


def test_libvirt_is_never_left_to_bind_a_vf():
    assert 'managed="no"' in teamed()
    assert 'managed="no"' in editing.with_vfs(teamed().replace('managed="no"', 'managed="yes"'), {MAC: POOL[0]})


def test_a_vf_is_left_alone_while_vfio_pci_is_not_loaded(monkeypatch, tmp_path):
    monkeypatch.setattr(sysfs, "ROOT", tmp_path)
    sysfs.pci_device(POOL[0]).mkdir(parents=True)
    with pytest.raises(HostError, match="modprobe vfio-pci"):
        vfs.bind(POOL[0])
    assert not list(sysfs.pci_device(POOL[0]).iterdir())


def test_a_temporary_drain_ends_at_the_boot_and_shortens_no_other():
    assert not Ledger().draining(True).in_boot("next").drained
    assert Ledger().draining(True).draining(False).in_boot("next").drained
    assert Ledger().draining(False).draining(True).in_boot("next").drained


def test_the_migrate_hook_rewrites_the_address_alone_and_never_shows_the_xml_on_failure(monkeypatch, capfd):
    world = World(monkeypatch)
    monkeypatch.setattr(operations, "LinuxHost", lambda _: world)
    assert operations.run("migrate", "-", teamed().encode()) == 0
    assert capfd.readouterr().out == teamed().replace(
        '"0x81" slot="0x1f" function="0x7"', '"0x03" slot="0x00" function="0x2"'
    )
    world.ledger = Ledger(drained=True)
    assert operations.run("migrate", "-", teamed().encode()) == 1
    assert operations.run("migrate", "-", teamed().encode()[:-20]) == 1
    assert operations.run("migrate", "-", editing.enable(domain(), [MAC], Teaming.AGENT).encode()) == 0
    out, err = capfd.readouterr()
    assert out == "" and "is drained" in err and "hunter2" not in err


@pytest.mark.parametrize(("operation", "xml"), [("reconnect", teamed()), ("migrate", domain()), ("release", "junk")])
def test_the_hook_loads_nothing_for_a_reconnect_or_a_strangers_domain(operation, xml):
    # Without site-packages, any import of the agent would fail.
    program = "import sys; from libvirt_hooks.hook import main; sys.exit(main())"
    command = [sys.executable, "-S", "-c", program, "web", operation, "begin", "-"]
    done = subprocess.run(command, input=xml.encode(), capture_output=True, cwd=Path(__file__).parents[2], check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_the_ledger_refuses_a_second_lease_and_keeps_only_a_drain_over_a_boot(on_disk):
    with leases.locked() as file:
        file.write(replace(file.ledger.with_lease(LEASE), drained=True))
    ledger = leases.load()
    assert ledger.leases == (LEASE,)
    for clash in (replace(LEASE, mac=OTHER), replace(LEASE, domain="other"), replace(LEASE, vf=POOL[1])):
        with pytest.raises(StoreError, match="can't have VF"):
            ledger.with_lease(clash)
    assert ledger.in_boot("next") == Ledger(boot_id="next", drained=True)


@pytest.mark.parametrize(("data", "words"), [(b"", "damaged"), (b"\xff", "damaged"), (b'{"version": 2}', "Upgrade")])
def test_an_unreadable_ledger_is_never_taken_for_an_empty_one(on_disk, data, words):
    leases.PATH.write_bytes(data)
    with pytest.raises(StoreError, match=words):
        leases.load()


def test_a_hold_is_exclusive_and_void_without_its_holder(on_disk, tmp_path):
    (tmp_path / "killed.hold").write_text("token")
    with lease_locks.hold(UUID, "web") as token:
        assert lease_locks.holds() == {UUID: token}
        with pytest.raises(LockBusy, match="already migrating or saving web"), lease_locks.hold(UUID, "web"):
            pass
    assert lease_locks.holds() == {}


@pytest.mark.parametrize(
    ("driver", "enable", "command", "expected"),
    [
        ("vfio-pci", 1, 0x0406, (True, True)),
        ("vfio-pci", 1, 0x0402, (True, False)),
        ("vfio-pci", 1, 0xFFFF, (True, False)),
        ("vfio-pci", 0, 0, (False, False)),
        ("mlx5_core", 1, 0x0406, (False, False)),
    ],
)
def test_sysfs_tells_whether_a_guest_holds_and_drives_a_vf(monkeypatch, tmp_path, driver, enable, command, expected):
    monkeypatch.setattr(sysfs, "ROOT", tmp_path)
    path = sysfs.pci_device(POOL[0])
    path.mkdir(parents=True)
    (path / "driver").symlink_to(driver)
    (path / "enable").write_text(f"{enable}\n")
    (path / "config").write_bytes(b"\xff" * 4 + command.to_bytes(2, "little"))
    assert (vfs.is_held(POOL[0]), vfs.is_driven(POOL[0])) == expected
