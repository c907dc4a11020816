"""inhw on the Arm side of a BlueField, where the eswitch's ports are another host's PF and VFs.

The guest plays both sides: see the firmware model's README. The tests share it, and their order matters.
"""

import json

import pytest

from tests.lab.card_rig import assert_pings_in_hardware, counts, endpoint
from tests.lab.service_rig import CONFIG, Scrape

FUNCTIONS = {"pf0hpf": "c1pf0", "pf0vf0": "c1pf0vf0", "pf0vf1": "c1pf0vf1"}
# Debian's 6.1 is built without these, on any card.
OF_THE_KERNEL = {"kernel-without-skb-ext", "driver-without-conntrack"}

# The names and the state that NVIDIA's image has after its boot.
BOOT = """
sysctl -qw net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1
mkdir -p /run/udev/rules.d
for names in c1pf0:pf0hpf c1pf0vf0:pf0vf0 c1pf0vf1:pf0vf1 c1pf0vf2:pf0vf2; do
    printf 'SUBSYSTEM=="net", ACTION=="add", ATTR{phys_port_name}=="%s", NAME="%s"\\n' ${names/:/ }
done > /run/udev/rules.d/76-bluefield.rules
udevadm control --reload
for pf in $LAB_PF0 $LAB_PF1; do echo $pf > /sys/bus/pci/drivers/mlx5_core/unbind; done
firmware embedded 1
for pf in $LAB_PF0 $LAB_PF1; do echo 1 > /sys/bus/pci/devices/$pf/reset; done
echo $LAB_PF0 > /sys/bus/pci/drivers/mlx5_core/bind
udevadm settle
devlink dev eswitch set pci/$LAB_PF0 mode switchdev
ovs-vsctl set Open_vSwitch . other_config:hw-offload=true other_config:max-idle=600000
udevadm settle
ip link set p0 up
"""
# The host's PF is 192.0.2.1 in namespace a, and its first VF is 192.0.2.2 in b.
BOOT_HOST = """
echo $LAB_PF1 > /sys/bus/pci/drivers/mlx5_core/bind
udevadm settle
ip netns add a
ip netns exec a sysctl -qw net.ipv6.conf.default.disable_ipv6=1
ip link set $(ls /sys/bus/pci/devices/$LAB_PF1/net) netns a name nic
ip -n a link set nic address 02:00:00:00:00:01 up
ip -n a address add 192.0.2.1/24 dev nic
for last in 2 99; do ip -n a neighbour add 192.0.2.$last lladdr 02:00:00:00:00:02 dev nic; done
echo 2 > /sys/bus/pci/devices/$LAB_PF1/sriov_numvfs
wait_for 60 test -e /sys/class/net/pf0vf1
udevadm settle
"""
WANTED = """
[[bridge]]
name = "br0"

[[nic]]
device = "0000:01:00.0"
vfs = 0
uplink_bridge = "br0"

[[nic.function]]
names = ["c1pf0", "c1pf0vf0"]
bridge = "br0"

[[nic.function]]
names = ["c1pf0vf1-3"]
bridge = "br0"
vlan = 20

[metrics]
interval = 3
cpu_share = 0.5
"""
# Exact counts need the traffic to start after the first sample.
AROUND = """
import json, subprocess, sys
from agent.reports.check import report_json
from offload_checks.analysis.assessment import assess
from offload_checks.collect.scan import take_sample
before = take_sample()
subprocess.run(["bash", "-ec", "send_udp a 192.0.2.99:9 200; sleep 3"], check=True, stdout=sys.stderr)
json.dump(report_json(assess(before, take_sample(before)), True), sys.stdout)
"""


@pytest.fixture(scope="module")
def dpu(hv):
    try:
        hv.sh(BOOT, timeout=200)
        hv.sh(BOOT_HOST, timeout=200)
    finally:
        print(hv.sh("dmesg | tail -40; devlink port show; ip -br link", check=False).out)
    return hv


@pytest.fixture(scope="module")
def bridged(dpu):
    dpu.write(CONFIG, WANTED)
    print(dpu.sh("inhw apply").out)
    dpu.sh(endpoint(dpu.pf1, 0, "b", 2))
    return dpu


def output(host, command):
    result = host.sh(command, check=False)
    print(result.out, result.err)
    return result.out


def findings(host):
    report = json.loads(output(host, "inhw doctor --json"))
    return {(each["id"], each["subject"]) for each in report["findings"] if each["id"] not in OF_THE_KERNEL}


def test_status_lists_the_hosts_functions_as_devlink_does(dpu):
    ports = [port for port in dpu.json("devlink -j port show")["port"].values() if port.get("external")]
    theirs = {(port["netdev"], port["controller"], port["flavour"], port.get("vfnum")) for port in ports}
    assert theirs == {("pf0hpf", 1, "pcipf", None), ("pf0vf0", 1, "pcivf", 0), ("pf0vf1", 1, "pcivf", 1)}
    [nic] = [nic for nic in dpu.json("inhw status --json")["nics"] if nic["pci"] == dpu.pf0]
    assert nic["vfs"] == []
    ours = {(f["representor"], f["controller"], f"pci{f['kind']}", f["number"]) for f in nic["functions"]}
    assert ours == theirs


def test_apply_bridges_the_hosts_representors(bridged):
    assert bridged.sh("ovs-vsctl list-ports br0").out.split() == ["p0", *FUNCTIONS]
    assert bridged.sh("ovs-vsctl get Port pf0vf1 tag").out.strip() == "20"
    assert_pings_in_hardware(bridged, "192.0.2.2", (bridged, "pf0hpf"), (bridged, "pf0vf0"))


def test_their_filters_are_counted_and_named(bridged):
    bridged.write("/tmp/around.py", AROUND)
    before = counts(bridged, "pf0hpf")
    report = bridged.json("cd /opt/inhw/src && /opt/inhw/venv/bin/python /tmp/around.py")
    print(report)
    assert counts(bridged, "pf0hpf") == (before[0] + 200, before[1])
    ports = {port["name"]: port for port in report["ports"]}
    assert {name: (ports[name]["pf"], ports[name]["function"]) for name in FUNCTIONS} == {
        name: (bridged.pf0, function) for name, function in FUNCTIONS.items()
    }
    assert ports["pf0hpf"]["packets"] == {"hardware": 200, "software": 0, "unaccounted": 0}
    for name in ("pf0hpf", "pf0vf0"):
        filters = [each for each in bridged.json(f"tc -j filter show dev {name} ingress") if "options" in each]
        flows = [flow for flow in report["flows"] if flow["function"] == FUNCTIONS[name]]
        assert [flow["place"] for flow in flows] == ["hardware"] * len(filters) != []


def test_a_healthy_dpu_has_no_finding_and_init_describes_it(bridged):
    assert findings(bridged) == set()
    described = output(bridged, "inhw init | tee /tmp/described.toml")
    assert '"c1pf0", "c1pf0vf0"' in described
    assert bridged.json("inhw plan --json --config /tmp/described.toml")["steps"] == []


def test_a_fault_on_the_hosts_pf_is_named(bridged):
    bridged.sh("""
        ovs-appctl revalidator/purge
        ethtool -K pf0hpf hw-tc-offload off
        ip netns exec a ping -q -i 0.02 192.0.2.2 > /dev/null 2>&1 & echo $! > /run/ping.pid
    """)
    try:
        text = output(bridged, "inhw check --interval 2")
    finally:
        bridged.sh("kill $(cat /run/ping.pid); ethtool -K pf0hpf hw-tc-offload on")
    assert "hw-tc-offload is off on pf0hpf" in text
    assert "pf0hpf representor c1pf0 - 0.0%" in " ".join(text.split())


def test_a_change_of_mode_is_refused_while_the_host_may_be_sending(bridged):
    bridged.write("/tmp/other.toml", WANTED.replace("vfs = 0", 'vfs = 0\nencap_mode = "none"'))
    result = bridged.sh("inhw apply --config /tmp/other.toml", check=False)
    assert result.rc and "host PF on 0000:01:00.0 may be in use" in " ".join((result.out + result.err).split())
    assert "mode switchdev" in bridged.sh("devlink dev eswitch show pci/$LAB_PF0").out


def test_the_service_follows_the_hosts_vfs_and_names_them(bridged):
    bridged.sh("""
        systemctl start --no-block inhw
        echo 0 > /sys/bus/pci/devices/$LAB_PF1/sriov_numvfs
        wait_for 60 test ! -e /sys/class/net/pf0vf1
    """)
    assert findings(bridged) == set()
    try:
        bridged.sh("""
            echo 0 > /sys/bus/pci/devices/$LAB_PF1/sriov_drivers_autoprobe
            echo 3 > /sys/bus/pci/devices/$LAB_PF1/sriov_numvfs
        """)
        bridged.until("[[ $(ip -br link show up master ovs-system | grep -c ^pf0vf) == 3 ]]", timeout=60)
        text = bridged.sh("""
            wait_for 30 eval '[[ $(curl -s 127.0.0.1:9947/metrics) == *function=?c1pf0vf2* ]]'
            curl -fsS 127.0.0.1:9947/metrics
        """).out
    finally:
        output(bridged, "journalctl -u inhw -n 30 -o cat; ip -br link; systemctl stop inhw")
    assert bridged.sh("ovs-vsctl get Port pf0vf2 tag").out.strip() == "20"
    for name, function in (*FUNCTIONS.items(), ("pf0vf2", "c1pf0vf2")):
        assert Scrape(text).values("inhw_port_function_info", port=name, function=function) == [1]
        assert Scrape(text).values("inhw_port_info", port=name, pf=bridged.pf0, bridge="br0") == [1]


def test_reset_leaves_the_vendors_switchdev_mode(bridged):
    bridged.sh("inhw reset")
    assert bridged.sh("ovs-vsctl list-br").out == ""
    assert "mode switchdev" in bridged.sh("devlink dev eswitch show pci/$LAB_PF0").out
