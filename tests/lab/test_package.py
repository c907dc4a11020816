"""The .deb's life on hv1, across one reboot with a bond that networkd builds; the wheel on hv2.

The tests run in order, each on the host that the one before left.
"""

import subprocess
from pathlib import Path

import pytest

from tests.lab.bringup_rig import LEAVE_REPRESENTOR_NAMES, mode_sets

CHECKOUT = Path(__file__).parents[2]
UNITS = "inhw.service inhw-apply.service inhw-early.service"
REMOVE_LAB_COPY = "rm -rf /opt/inhw/src/* /usr/local/bin/inhw* /usr/local/lib/systemd/system/inhw*"
CONFIG_PATH = "/etc/inhw/config.toml"
FIRST_CONFIG = """
[[bridge]]
name = "br0"

[[nic]]
device = "0000:01:00.0"
bridge = "br0"
vfs = 2
"""
BONDED_CONFIG = f"""{FIRST_CONFIG.replace("vfs = 2", "vfs = 1")}
[[nic]]
device = "0000:01:00.1"
bridge = "br0"
vfs = 1

[[bond]]
name = "bond0"
members = ["0000:01:00.0", "0000:01:00.1"]
external = true

[[tunnel]]
name = "vx0"
bridge = "br0"
type = "vxlan"
remote_ip = "198.51.100.2"
key = 5001
"""
NETWORKD = """
cd /etc/systemd/network
printf '%s\\n' [NetDev] Name=bond0 Kind=bond [Bond] Mode=active-backup MIIMonitorSec=100ms > bond0.netdev
printf '%s\\n' [Match] Name=bond0 [Network] Address=198.51.100.1/24 LinkLocalAddressing=no > bond0.network
printf '%s\\n' [Match] Name=$(uplink $LAB_PF0) [Network] Bond=bond0 PrimarySlave=yes > port0.network
printf '%s\\n' [Match] Name=$(uplink $LAB_PF1) [Network] Bond=bond0 > port1.network
systemctl enable --no-reload systemd-networkd libvirtd
"""
# The far end is the kernel's own bond and VXLAN, so that it can't share a fault with inhw.
FAR_END = """
ip -batch - <<END
link add bond0 type bond mode active-backup miimon 100
link set $(uplink $LAB_PF0) down
link set $(uplink $LAB_PF1) down
link set $(uplink $LAB_PF0) master bond0
link set $(uplink $LAB_PF1) master bond0
link set bond0 up type bond primary $(uplink $LAB_PF0)
address add 198.51.100.2/24 dev bond0
link add far type vxlan id 5001 remote 198.51.100.1 dstport 4789
address add 192.0.2.2/24 dev far
link set far up
END
"""
# What no step of packaging may change.
FORWARDING = """
cat /sys/class/net/r0100?v0/ifindex /run/openvswitch/ovs-vswitchd.pid
ovs-vsctl list-ports br0
"""
DIAGNOSTICS = """
journalctl -b -o short-monotonic -u 'inhw*' -u systemd-networkd -n 80
ip -br address; ovs-vsctl show; ovs-appctl dpctl/dump-flows -m; dmesg | tail -15
"""
APPLY_RUNS = "systemctl show -p InvocationID -p ExecMainStartTimestampMonotonic inhw-early inhw-apply"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([CHECKOUT / "packaging/build-deb", "--wheel", "--output", directory], check=True)
    return directory


@pytest.fixture(scope="module")
def hosts(built, pair):
    for host in pair:
        host.put(built, "/root/dist")
        host.sh(f"{REMOVE_LAB_COPY}; {LEAVE_REPRESENTOR_NAMES}")
    return pair


@pytest.fixture(scope="module")
def hv1(hosts):
    """With the .deb installed."""
    hosts[0].sh("rm -rf /opt/inhw; dpkg -i dist/*.deb", timeout=600)
    return hosts[0]


@pytest.fixture(scope="module")
def applied_by_unit(hv1):
    hv1.write(CONFIG_PATH, FIRST_CONFIG)
    hv1.sh("systemctl stop inhw; systemctl start inhw-apply", timeout=600)


def forwarding(host):
    return host.sh(FORWARDING).out, mode_sets(host)


@pytest.fixture(autouse=True)
def journal_on_failure(request, hosts):
    failed = request.session.testsfailed
    yield
    for host in hosts if request.session.testsfailed > failed else ():
        print(host.sh(DIAGNOSTICS, check=False).out)


def verify(host):
    result = host.sh(f"systemd-analyze verify {UNITS}", check=False, timeout=300)
    assert (result.rc, result.out, result.err) == (0, "", "")


def assert_tunnel_in_hardware(host):
    """The card's counters grow by what is sent, both ways. In rounds, since OVS replaces filters as it learns."""
    round_of_pings = """
    count() { echo "[$(hw_packets r01000v0), $(hw_packets vxlan_sys_4789)]"; }
    grown() { count | jq -e --argjson was "$before" '.[0] >= $was[0] + 50 and .[1] >= $was[1] + 50'; }
    ip netns exec vm ping -q -W 2 -c 3 -i 0.1 192.0.2.2
    before=$(count)
    ip netns exec vm ping -q -W 5 -c 50 -i 0.02 192.0.2.2 | grep ' 50 received'
    wait_for 10 grown
    """
    host.until(round_of_pings, timeout=30)


@pytest.mark.core
def test_the_deb_installs_with_no_network(hv1):
    assert hv1.sh(f"systemctl is-enabled {UNITS}").out.split() == ["enabled"] * 3
    assert hv1.sh(f"systemctl is-active {UNITS}", check=False).out.split() == ["active", "inactive", "inactive"]
    hv1.until("curl -fs 127.0.0.1:9947/metrics | grep ^inhw_flows")
    hv1.sh("ls /usr/lib/inhw/agent/commands/__pycache__/uninstall.*.pyc")
    hv1.sh("$(sed -n '1s/^#!//p' /usr/bin/inhw) -c 'import libvirt'")
    hv1.sh("test -x /usr/bin/inhw-hook; /etc/libvirt/hooks/qemu.d/inhw other start begin -", stdin="<domain/>")


def test_the_units_are_valid(hv1):
    verify(hv1)


def test_the_man_page_and_completion_work(hv1):
    page = hv1.sh("man --warnings inhw")
    assert ("inhw apply" in page.out, page.err) == (True, "")
    complete = """
    source /usr/share/bash-completion/completions/inhw
    COMP_WORDS=(inhw install --ro) COMP_CWORD=2
    _inhw_completion inhw; echo "${COMPREPLY[@]}"
    """
    assert hv1.sh(complete).out == "--root\n"


def test_restarting_the_daemon_does_not_apply(hv1):
    hv1.write(CONFIG_PATH, FIRST_CONFIG + "[metrics]\nrepair = false\n")
    before = hv1.sh(APPLY_RUNS).out
    hv1.sh("systemctl restart inhw", timeout=300)
    assert hv1.sh(APPLY_RUNS).out == before
    assert "mode legacy" in hv1.sh("devlink dev eswitch show pci/$LAB_PF0").out


@pytest.mark.core
def test_the_late_unit_applies_from_scratch_in_its_sandbox(hv1, applied_by_unit):
    assert hv1.sh("ovs-vsctl list-ports br0").out.split() == ["r01000v0", "r01000v1"]


def test_a_reboot_brings_the_bonded_host_to_offload(hosts, applied_by_unit):
    hv1, hv2 = hosts
    hv2.sh(FAR_END)
    hv1.sh(NETWORKD)
    hv1.write(CONFIG_PATH, BONDED_CONFIG)
    hv1.reboot()
    assert hv1.sh(f"systemctl is-active {UNITS}", check=False).out.split() == ["active"] * 3
    for pf, representor in ((hv1.pf0, "r01000v0"), (hv1.pf1, "r01001v0")):
        assert "mode switchdev" in hv1.sh(f"devlink dev eswitch show pci/{pf}").out
        assert hv1.sh(f"rep {pf} 0").out.strip() == representor
        assert "NM_UNMANAGED=1" in hv1.sh(f"udevadm info /sys/class/net/{representor}").out
        assert "NM_UNMANAGED" not in hv1.sh(f"udevadm info /sys/class/net/$(uplink {pf})").out
        hv1.sh(f"test -e /sys/bus/pci/devices/{pf}/virtfn0/driver")
    assert hv1.read(f"/sys/kernel/debug/mlx5/{hv1.pf0}/lag/state").strip() == "active"
    # r01000v1 was in the database when the host went down.
    assert hv1.sh("ovs-vsctl list-ports br0").out.split() == ["r01000v0", "r01001v0", "vx0"]


def test_the_units_ran_in_order(hv1):
    order = ["lab-card", "inhw-early", "systemd-networkd", "inhw-apply", "libvirtd"]
    times = hv1.sh(
        f"systemctl show -p InactiveExitTimestampMonotonic -p ActiveEnterTimestampMonotonic {' '.join(order)}"
    )
    spans = [sorted(int(line.partition("=")[2]) for line in unit.split()) for unit in times.out.split("\n\n")]
    moments = [moment for span in spans for moment in span]
    assert moments[0] > 0
    assert moments == sorted(moments)
    hv1.sh("! journalctl -b -o cat _PID=1 | grep -i 'ordering cycle'")


def test_the_tunnel_over_the_bond_is_in_hardware(hv1):
    hv1.sh("ovs-vsctl set Open_vSwitch . other_config:max-idle=600000; vf_netns $LAB_PF0 0 vm 192.0.2.1/24")
    assert_tunnel_in_hardware(hv1)


def test_it_stays_in_hardware_when_the_active_link_is_pulled(hosts):
    active = "[ $(< /sys/class/net/bond0/bonding/active_slave) = $(uplink $LAB_PF{}) ]"
    hosts[0].until(active.format(0))
    hosts[0].link(0, False)
    for host in hosts:
        host.until(active.format(1))
    assert_tunnel_in_hardware(hosts[0])


def test_the_daemon_sees_and_repairs_from_its_sandbox(hv1):
    hv1.sh("ovs-vsctl del-port r01001v0")
    hv1.until("ovs-vsctl port-to-br r01001v0")
    hv1.until("curl -fs 127.0.0.1:9947/metrics | grep ^inhw_source_success > sources; ! grep ' 0.0$' sources")
    assert 'source="tc"' in hv1.read("sources")


def test_apply_sees_a_vf_in_use_from_its_sandbox(hv1):
    before = forwarding(hv1)
    hv1.write(CONFIG_PATH, BONDED_CONFIG.replace("vfs = 1", "vfs = 2"))
    status = hv1.sh("systemctl restart inhw-apply", check=False, timeout=300).rc
    hv1.write(CONFIG_PATH, BONDED_CONFIG)
    assert status != 0
    hv1.until("journalctl -b -u inhw-apply | grep 'network namespace vm'")
    assert forwarding(hv1) == before


def test_upgrade_removal_and_purge_leave_traffic_running(hv1):
    before, applied = forwarding(hv1), hv1.sh(APPLY_RUNS).out
    daemon = hv1.sh("systemctl show -p MainPID inhw").out
    hv1.sh("ip netns exec vm ping -i 0.2 192.0.2.2 > pings & echo $! > pinger")

    hv1.sh("dpkg -i dist/*.deb; systemctl is-active inhw", timeout=600)
    assert hv1.sh("systemctl show -p MainPID inhw").out != daemon
    assert hv1.sh(APPLY_RUNS).out == applied

    hv1.sh("dpkg -r inhw", timeout=600)
    hv1.sh("! systemctl is-active inhw && ! ls -d /usr/lib/inhw && test -e /var/lib/inhw/journal.json")
    hv1.sh("/etc/libvirt/hooks/qemu.d/inhw vm prepare begin -")
    hv1.sh("dpkg -P inhw", timeout=600)
    left = hv1.sh("find /etc/{inhw,systemd,libvirt} /var/lib -name '*inhw*'; ls /etc/inhw").out
    assert left.split() == ["/etc/inhw", "config.toml"]

    replies = hv1.sh("kill $(< pinger); grep -o 'icmp_seq=[0-9]* ttl' pings | tr -dc '0-9\\n'").out.split()
    assert len(replies) > 10
    assert sorted(map(int, replies)) == list(range(1, len(replies) + 1))
    assert forwarding(hv1) == before
    assert_tunnel_in_hardware(hv1)


def test_the_wheel_installs_its_own_units_and_removes_them(hosts):
    host, inhw = hosts[1], "/opt/inhw/venv/bin/inhw"
    host.sh(f"/opt/inhw/venv/bin/pip install -q --no-index --no-deps dist/*.whl; {inhw} install", timeout=600)
    verify(host)
    host.sh("udevadm verify /etc/udev/rules.d/79-inhw-representors.rules")
    host.sh("systemctl enable --now inhw", timeout=300)
    assert host.sh(f"systemctl is-enabled {UNITS}").out.split() == ["enabled"] * 3
    host.until("curl -fs 127.0.0.1:9947/metrics | grep ^inhw_flows")
    host.sh(f"{inhw} uninstall", timeout=300)
    assert host.sh("systemctl is-active inhw", check=False).out == "inactive\n"
    assert host.sh("find /etc/{systemd,udev,libvirt} /usr/local -name '*inhw*'").out == ""
