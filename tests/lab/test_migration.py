"""One nested guest on a real VFIO VF goes through every scenario in turn, with one TCP connection open throughout.

Its boot is the dearest thing in the lab, so each test leaves it running on a VF, wherever that is.
The last tests have a second guest, with two NICs.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab import twin_rig as twin
from tests.lab.vm_checks import (
    assert_offloaded,
    assert_returned,
    completed_migrations,
    outputs,
    vf_mac,
    wait_for_hardware,
    wait_for_metric,
)
from tests.lab.vm_rig import MAC, SLOW, Rig, build_guest, hostdev, leases, plugged, wait

pytestmark = pytest.mark.lean_kernel

NO_MAC = "00:00:00:00:00:00"
STRANGER = "02:00:00:00:00:99"
BLOCKER = """
<domain type='qemu'><name>blocker</name><memory unit='MiB'>8</memory><os><type arch='x86_64'>hvm</type></os><devices>
{}<controller type='usb' model='none'/><memballoon model='none'/></devices></domain>
"""


@pytest.fixture(scope="module")
def booted(labs):
    guest = build_guest()
    with labs.start(hosts=2) as hosts:
        rig = Rig(hosts)
        rig.boot(guest)
        yield rig


@pytest.mark.core
def test_a_plain_start_gives_the_guest_an_offloaded_vf(rig):
    assert_offloaded(rig)
    assert vf_mac(rig.here) == MAC
    (vm,) = rig.here.json("inhw vm status --json")["vms"]
    assert [(nic["vf"], nic["steering"]) for nic in vm["nics"]] == [(rig.vf[rig.here], "vf")]
    ports = rig.here.json("inhw check --json --interval 0", check=False)["ports"]
    named = {port["name"]: port["vm"] for port in ports if port["vm"]}
    assert named == {"vnet0": "guest", rig.representor[rig.here]: "guest"}
    assert rig.here.sh("stat -c %U /proc/$(< /run/libvirt/qemu/guest.pid)/").out.strip() == "libvirt-qemu"


def test_a_guest_that_unloads_its_driver_stays_reachable_and_both_keeps_to_its_vlan(rig):
    host, representor = rig.here, rig.representor[rig.here]
    driver = "cd /sys/bus/pci/drivers/mlx5_core"
    rig.in_guest(f"{driver}; for vf in 0*; do echo $vf > /vf; echo $vf > unbind; done")
    wait(lambda: rig.delivered_to(host) == {representor, "vnet0"}, "delivery to both")
    rig.wait_for_answers()

    host.sh("ovs-vsctl add-port br0 other tag=20 -- set Interface other type=internal")
    peer, halves = host.sh("rep $LAB_PF0 0").out.strip(), [representor, "vnet0"]
    for destination in (MAC, "ff:ff:ff:ff:ff:ff"):
        frame = f"dl_src={STRANGER},dl_dst={destination}"
        for inlet in (f"in_port={peer}", "in_port=LOCAL,dl_vlan=10"):
            assert [port for port in outputs(host, f"{inlet},{frame}") if port in halves] == halves
        for inlet in ("in_port=other", "in_port=LOCAL,dl_vlan=20"):
            assert not set(halves) & set(outputs(host, f"{inlet},{frame}"))
    for half in halves:
        flood = f"in_port={half},dl_dst=ff:ff:ff:ff:ff:ff"
        assert sorted(outputs(host, f"{flood},dl_src={MAC}")) == sorted(["br0", peer, "vxlan_sys_4789"])
        assert outputs(host, f"{flood},dl_src={MAC},dl_vlan=20") == []
        assert outputs(host, f"{flood},dl_src={STRANGER}") == []

    rig.in_guest(f"{driver}; read vf < /vf; echo $vf > bind")
    assert_offloaded(rig)


def test_ssh_may_ask_on_the_terminal_and_ctrl_c_there_leaves_the_guest_here_with_its_vf(rig):
    rig.here.sh("cd /root/.ssh; cp id_ed25519 plain; ssh-keygen -q -p -a 1 -N secret -f id_ed25519")
    command = f"python3 -IS /opt/nested/typist.py secret inhw migrate guest {rig.uri()} --unsafe --bandwidth 1"
    rig.here.sh(f"{command} > /tmp/migrate.log 2>&1 & echo $! > /tmp/migrate.pid")
    rig.there.until("sleep 2; grep -q 'starting up' /var/log/libvirt/qemu/guest.log", timeout=300)
    rig.here.sh("mv /root/.ssh/plain /root/.ssh/id_ed25519")
    assert leases(rig.there) == [(rig.vf[rig.there], MAC)]
    rig.here.sh(
        """until grep -q 'initiating migration' /var/log/libvirt/qemu/guest.log; do sleep 0.5; done
        kill -USR1 $(< /tmp/migrate.pid)""",
        timeout=300,
    )
    rig.here.until("sleep 2; grep ^status /tmp/migrate.log", timeout=300)
    screen = rig.here.read("/tmp/migrate.log")
    assert "passphrase" in screen and "Migration of guest cancelled" in screen and "status 1" in screen
    assert "Traceback" not in screen
    assert_offloaded(rig)
    wait_for_metric(rig.here, 'inhw_migrations_total{result="cancelled"} 1.0')


@pytest.mark.core
def test_inhw_migrate_there(rig):
    result = rig.here.json(f"inhw migrate guest {rig.uri()} --unsafe --require-vf --json", timeout=SLOW)
    rig.moved()
    assert (result["result"], result["vfs"]) == ("completed", {MAC: rig.vf[rig.here]})
    assert rig.vf[rig.here] != rig.vf[rig.there]
    assert_offloaded(rig)
    wait_for_metric(rig.there, 'inhw_migrations_total{result="completed"} 1.0')


def test_a_drain_loses_no_ping_and_undrain_works_with_transient_teaming(rig):
    first = max(rig.probes(50).sent)
    rig.here.sh("inhw vm drain", timeout=SLOW)
    assert plugged(rig.here) == []
    assert_returned(rig, rig.here)
    last = max(rig.probes(50).sent)
    rig.wait_for_answers()
    assert set(range(first, last)) - rig.probes().answered.keys() == set(), "the unplug lost these pings"
    rig.here.sh("inhw vm enable guest --teaming transient; inhw vm undrain", timeout=SLOW)
    assert_offloaded(rig)


def test_inhw_migrate_back_to_a_host_with_no_free_vf(rig):
    destination = rig.there
    blocker = BLOCKER.format(hostdev(rig.vf[destination]))
    destination.sh("virsh create --paused /dev/stdin", stdin=blocker, timeout=SLOW)
    refused = rig.here.sh(f"virsh migrate --live --unsafe guest {rig.uri()}", check=False, timeout=SLOW)
    assert refused.rc and "this host has no free VF" in refused.err
    assert plugged(rig.here) == [rig.vf[rig.here]]
    rig.wait_for_answers()

    wait_for_metric(destination, 'inhw_pool_free_vfs{pf="0000:01:00.0"} 0.0')
    done = rig.here.sh(f"inhw migrate guest {rig.uri()} --unsafe", timeout=SLOW)
    rig.moved()
    assert "will run on virtio at the destination" in done.err
    rig.wait_for_answers()
    wait_for_metric(destination, 'reason="no-free-vf",steering="tap",vm="guest"} 1.0')
    assert not leases(destination)
    destination.sh("virsh destroy blocker")
    assert_offloaded(rig)


def test_virsh_migrate_there(rig):
    before = completed_migrations(rig.here)
    rig.virsh_migrate()
    assert_offloaded(rig)
    assert "<hostdev" not in rig.here.sh("virsh dumpxml --inactive guest").out
    wait(lambda: completed_migrations(rig.there) == before + 1, "the migration to be counted", timeout=120)


def test_virsh_migrate_back_with_both_services_killed_on_the_way(rig):
    destination = rig.there
    with ThreadPoolExecutor() as pool:
        migration = pool.submit(rig.virsh_migrate)
        wait(lambda: migration.done() or rig.delivered_to(destination), "the destination's hook", pause=3)
        rig.on_both(lambda host: host.sh("systemctl kill -s KILL --kill-whom=main inhw"))
        assert not migration.done(), migration.exception()
        migration.result()
    assert_offloaded(rig)


def test_libvirtd_and_ovs_restart(rig):
    process = "cat /run/libvirt/qemu/guest.pid"
    before = rig.here.sh(process).out
    rig.here.sh("systemctl restart libvirtd ovs-vswitchd", timeout=SLOW)
    assert_offloaded(rig)
    assert rig.here.sh(process).out == before
    wait_for_metric(rig.here, "inhw_vm_reconcile_success 1.0")


def test_stopping_the_guest_returns_its_vf_without_the_service(rig):
    rig.here.sh("systemctl stop inhw; virsh destroy guest", timeout=SLOW)
    assert (leases(rig.here), vf_mac(rig.here)) == ([], NO_MAC)
    assert_returned(rig, rig.here)


def assert_twin_on_its_vfs(host):
    wait(lambda: len(plugged(host, "twin")) == 2, "both VFs", timeout=300, pause=3)
    leased = leases(host)
    assert sorted(vf for vf, _ in leased) == sorted(plugged(host, "twin"))
    assert sorted(mac for _, mac in leased) == [twin.MAC, twin.OVN_MAC]
    wait_for_hardware(host, twin.MAC, twin.representor(host, twin.MAC), "vxlan_sys_4789", timeout=300)
    representor = twin.representor(host, twin.OVN_MAC)
    wait(lambda: twin.bound_by_ovn(host) == [representor], "OVN to bind the representor", timeout=300)
    wait_for_hardware(host, twin.OVN_MAC, representor, "$(rep $LAB_PF0 0)")


def test_after_a_power_cut_an_autostart_guest_gets_a_vf_for_each_nic_and_one_of_them_was_leased(rig):
    host = rig.hv2
    twin.hold_a_vf(host, rig.vf[host])
    assert [vf for vf, _ in leases(host)] == [rig.vf[host]]
    twin.prepare(host)
    host.power_cut()
    twin.start_ovn(host)
    twin.start_pings(rig)
    assert_twin_on_its_vfs(host)


def test_a_guest_that_reboots_keeps_its_vfs_and_is_delivered_to_on_both_meanwhile(rig):
    host, before = rig.hv2, leases(rig.hv2)
    rig.hv1.sh(f"echo reboot -f | ip netns exec peer busybox nc {twin.ADDRESS} 23 &> /dev/null &")
    wait(lambda: len(rig.delivered_to(host)) == 2, "delivery to both", timeout=120, pause=0.2)
    host.until("(($(grep -c 'guest is up' /tmp/twin.console) >= 2))", timeout=300)
    assert_twin_on_its_vfs(host)
    assert leases(host) == before


def test_a_saved_guest_holds_no_vf_and_gets_them_again_when_it_is_restored(rig):
    host = rig.hv2
    host.sh("inhw vm save twin /var/tmp/saved", timeout=SLOW)
    assert "<hostdev" not in host.sh("virsh save-image-dumpxml /var/tmp/saved").out
    wait(lambda: not leases(host), "its VFs to be returned", timeout=120)
    host.sh("virsh restore /var/tmp/saved", timeout=SLOW)
    assert_twin_on_its_vfs(host)


def test_an_outbound_limit_goes_to_the_vf_and_an_inbound_one_takes_the_vf_away(rig):
    host = rig.hv2
    host.sh(f"virsh domiftune twin {twin.MAC} --live --outbound 10000", timeout=SLOW)
    host.until(f"sleep 1; ip link show p0 | grep '{twin.MAC}.*max_tx_rate 80Mbps'", timeout=120)
    host.sh(f"virsh domiftune twin {twin.MAC} --live --inbound 10000", timeout=SLOW)
    wait(lambda: [mac for _, mac in leases(host)] == [twin.OVN_MAC], "one VF to be returned", timeout=200)
    (vm,) = host.json("inhw vm status twin --json", check=False)["vms"]
    (limited,) = (nic for nic in vm["nics"] if nic["mac"] == twin.MAC)
    assert (limited["vf"], limited["reason"]) == (None, "refused") and "<bandwidth>" in limited["detail"]
    assert len(plugged(host, "twin")) == 1
    rig.hv1.sh(f"ip netns exec peer ping -c 1 -w 100 {twin.ADDRESS}")


def test_a_guest_without_failover_runs_on_virtio_though_a_vf_is_free(rig):
    host, mac = rig.hv2, "52:54:00:00:00:53"
    twin.define_without_a_kernel(host, "bare", mac)
    host.sh("inhw vm enable bare; virsh start bare", timeout=SLOW)
    wait_for_metric(host, f'mac="{mac}",reason="no-failover",steering="tap",vm="bare"}} 1.0')
    wait_for_metric(host, 'inhw_pool_free_vfs{pf="0000:01:00.0"} 1.0')
    assert plugged(host, "bare") == []
    host.sh("virsh destroy bare", timeout=SLOW)


def test_enable_names_a_wrong_machine_type_and_changes_nothing(rig):
    host = rig.hv2
    twin.define_without_a_kernel(host, "old", "52:54:00:00:00:54", machine="pc")
    before = host.sh("virsh dumpxml old").out
    refused = host.sh("inhw vm enable old", check=False)
    assert refused.rc == 1 and "Change it to q35" in refused.err
    assert host.sh("virsh dumpxml old").out == before


def test_under_ovn_a_drained_guest_is_reached_on_its_tap(rig):
    host = rig.hv2
    host.sh("inhw vm drain", timeout=SLOW)
    wait(lambda: [name[:4] for name in twin.bound_by_ovn(host)] == ["vnet"], "OVN to bind the tap", timeout=120)
    host.sh(f"ip netns exec peer ping -c 1 -w 100 {twin.OVN_ADDRESS}")
    assert (leases(host), plugged(host, "twin")) == ([], [])


def test_a_disabled_guest_keeps_running_and_gets_no_vf(rig):
    host = rig.hv2
    host.sh("inhw vm disable twin; inhw vm undrain", timeout=SLOW)
    stored = host.sh("virsh dumpxml --inactive twin").out
    assert "inhw" not in stored and "<teaming" not in stored
    wait_for_metric(host, 'inhw_pool_free_vfs{pf="0000:01:00.0"} 2.0')
    host.sh(f"ip netns exec peer ping -c 1 -w 100 {twin.OVN_ADDRESS}")
    assert (leases(host), plugged(host, "twin")) == ([], [])
