"""Domain XML, the hook's entry point, the ledger on disk, and what the commands say."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from agent.console.exits import Exit, Failure
from agent.vms import pairs, pool_offer
from agent.vms.migration import shortfall
from agent.vms.pool_offer import PoolOffer
from libvirt_hooks import editing, operations, vfs
from libvirt_hooks.domain import Teaming, parse
from libvirt_hooks.errors import VmError
from libvirt_hooks.interfaces import PoolVf
from store import lease_locks, leases
from store.errors import LockBusy, StoreError
from store.leases import Lease, Ledger, NicReport, Phase
from switchdev import sysfs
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
        ('<bandwidth><inbound average="1"/></bandwidth>', "bypass its <bandwidth>"),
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


def test_the_destination_is_judged_by_its_notice():
    definition = parse(editing.enable(domain(), [MAC, OTHER], Teaming.AGENT))
    offer = PoolOffer(False, tuple(PoolVf(vf, "pf", frozenset({"br0"})) for vf in POOL), frozenset({"br0", "<&"}))
    assert pool_offer.decode(pool_offer.encode(offer)) == offer
    assert pool_offer.decode("<network/>") is None
    assert shortfall(definition, offer) is None
    assert shortfall(definition, replace(offer, free=offer.free[:1])) == "it has no free VF for 1 of 2 NICs"
    assert "not looking after" in shortfall(definition, None)
    with pytest.raises(VmError, match="no Open vSwitch bridge br0"):
        shortfall(definition, replace(offer, bridges=frozenset()))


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
