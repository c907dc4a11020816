"""The flight recorder under systemd, and `inhw diff`, on one host whose Open vSwitch is upgraded from 3.5.0 to 4.0."""

import contextlib
import json
import time
from datetime import datetime

import pytest

from tests.lab.bringup_rig import apply, assert_in_hardware, ip_packets
from tests.lab.labkit import openvswitch
from tests.lab.labkit.lab import REPLACE_OVS
from tests.lab.service_rig import Scrape

pytestmark = pytest.mark.lean_kernel

DIRECTORY = "/var/lib/inhw/history"
CONFIG = """
[[bridge]]
name = "br0"

[[nic]]
device = "PF0"
vfs = 2
bridge = "br0"
address = "198.51.100.1/24"
mtu = 1600

[[tunnel]]
name = "to-far"
bridge = "br0"
type = "vxlan"
remote_ip = "198.51.100.2"
key = 1

[metrics]
interval = 4
cpu_share = 0.5

[history]
spacing = 10
"""
# The card's second port is cabled to its first, and plays another host.
NEIGHBOURS = """
far=$(uplink $LAB_PF1)
ip netns add far
ip netns exec far sysctl -qw net.ipv6.conf.default.disable_ipv6=1
ip link set $far netns far up mtu 1600
ip -n far address add 198.51.100.2/24 dev $far
ip -n far link add far1 up type vxlan id 1 remote 198.51.100.1 dstport 4789
ip -n far address add 192.0.2.9/24 dev far1
vf_netns $LAB_PF0 0 a 192.0.2.1/24
vf_netns $LAB_PF0 1 b 192.0.2.2/24
ip netns exec b python3 -IS /run/echo.py > /dev/null 2>&1 &
"""
FAR, NEAR = "192.0.2.9", "192.0.2.2"
TRACKED = """
udp,actions=ct(zone=7,table=1)
table=1,udp,ct_state=+trk+new,actions=ct(commit,zone=7),normal
table=1,udp,ct_state=+trk+est,actions=normal
"""
ECHO = """
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("", 7))
while True:
    server.sendto(*server.recvfrom(2000))
"""
MARKED = "in_port=pf0vf0,udp"


@contextlib.contextmanager
def running(host, command):
    pid = host.sh(f"{command} > /dev/null 2>&1 & echo $!").out.strip()
    try:
        yield
    finally:
        host.sh(f"kill {pid}")


@contextlib.contextmanager
def in_software(host):
    """200 packets a second, which tc can't take since it can't set a packet's mark."""
    host.sh(f"ovs-ofctl add-flow br0 '{MARKED},actions=load:1->NXM_NX_PKT_MARK[],normal'")
    with running(host, f"send_udp a {NEAR} 10000000 200"):
        yield
    host.sh(f"ovs-ofctl del-flows br0 {MARKED}")


def take_bundle(host, name):
    """While pings cross the tunnel. Returns the packets that tc counted as decapsulated in hardware and in software."""
    with running(host, f"ip netns exec a ping -qi.02 {FAR}"):
        host.until("ovs-appctl dpctl/dump-flows | grep -E 'tunnel.*0x0800.*packets:[0-9]{3}'")
        host.sh(f"inhw bundle -o /root/{name}.tar.gz", timeout=240)
        return ip_packets(host, "vxlan_sys_4789")


def scrape(host):
    return Scrape(host.sh("curl -fsS 127.0.0.1:9947/metrics").out)


def wait_for_metric(host, line):
    host.until(f"curl -fsS 127.0.0.1:9947/metrics | grep -E '^{line}'", timeout=90)


def diff(host, before, after):
    result = host.sh(f"cd /root; inhw diff --json {before}.tar.gz {after}.tar.gz", check=False)
    print(result)
    return result.rc, json.loads(result.out)


@pytest.fixture(scope="module")
def host(labs):
    """It has a bundle from before the upgrade and one from after, and the service has run through the upgrade."""
    with labs.start(kernel="lean", loop=True) as (host,):
        apply(host, CONFIG)
        host.write("/run/echo.py", ECHO)
        host.sh(NEIGHBOURS)
        hardware, software = take_bundle(host, "3.5")
        assert hardware == 0 < software
        host.sh("systemctl start inhw", timeout=240)
        host.until(f"grep 3.5.0 {DIRECTORY}/history.json")
        host.sh(REPLACE_OVS, stdin=openvswitch.programs("4.0").read_bytes(), timeout=300)
        assert_in_hardware(host, FAR, (host, "pf0vf0"), (host, "vxlan_sys_4789"))
        take_bundle(host, "4.0")
        yield host


def test_diff_names_the_decap_that_3_5_0_loses_and_the_version(host):
    status, report = diff(host, "4.0", "3.5")
    (version,) = report["versions"]
    assert (status, version["component"], version["before"][:3], version["after"]) == (1, "ovs", "4.0", "3.5.0")
    assert [(each["change"], each["id"]) for each in report["causes"]] == [("new", "tunnel-flags")]
    lost = {each["kind"]: each["after"]["in_ports"] for each in report["kinds"] if each["change"] == "left-hardware"}
    assert lost["decap ipv4 from vxlan tunnel -> representor"] == ["vxlan_sys_4789"]
    assert [each["name"] for each in report["ports"] if each["change"]] == ["p0"]
    assert report["settings"] == []


def test_a_restart_of_ovs_makes_no_difference(host):
    """With conntrack, so that there are recirculation ids to differ. Using some up makes sure that they do."""

    def bundle_with_conntrack(name):
        host.sh("ovs-ofctl add-flows br0 -", stdin=TRACKED)
        host.until(f"ip netns exec a ping -c1 -W1 {NEAR}")
        with running(host, f"send_udp a {NEAR}:7 10000000 50"):
            take_bundle(host, name)
            ids = host.sh(r"ovs-appctl dpctl/dump-flows -m | grep -o 'ufid:[^,]*\|recirc(0x[0-9a-f]*)'").out.split()
        host.sh("ovs-ofctl del-flows br0 udp")
        return set(ids)

    host.sh("systemctl stop inhw")
    first = bundle_with_conntrack("first")
    host.sh("""
        systemctl restart openvswitch-switch
        for table in {1..20}; do ovs-appctl ofproto/trace-packet-out br0 in_port=pf0vf1,ip "ct(table=$table)"; done
    """)
    second = bundle_with_conntrack("second")
    host.sh("systemctl start inhw", timeout=240)
    assert any(each.startswith("recirc") for each in first) and not first & second
    status, report = diff(host, "first", "second")
    assert (status, report["status"], report["notes"]) == (0, "same", [])


def test_the_upgrade_is_in_the_history_and_the_versions_are_a_metric(host):
    told = dict(line.split(": ", 1) for line in host.sh("ethtool -i p0 | grep -E 'driver|version: .'").out.splitlines())
    versions = {
        "kernel": host.sh("uname -r").out.strip(),
        "driver": f"{told['driver']} {told['version']}",
        "firmware": told["firmware-version"],
        "ovs": host.sh("ovs-vswitchd --version").out.split()[3],
    }
    wait_for_metric(host, "inhw_host_info")
    host.until(f"jq -e '.changes[0]' {DIRECTORY}/history.json")
    assert scrape(host).values("inhw_host_info", **versions) == [1]
    (change,) = host.json("inhw history --json")["version_changes"]
    assert (change["component"], change["before"], change["after"]) == ("ovs", "3.5.0", versions["ovs"])


def test_a_fallback_of_30_seconds_is_explained_afterwards_from_the_history_and_its_bundle(host):
    wait_for_metric(host, "inhw_scan_connection_rate")
    with in_software(host):
        began = float(host.sh("date +%s.%N").out)
        time.sleep(30)
    over = 'any(.fallbacks[]; .cause == "unsupported-rewrite" and .state == "ended" and .bundle)'
    host.until(f"journalctl -u inhw -n 20 -o cat; jq -e '{over}' {DIRECTORY}/history.json", timeout=90)
    host.sh("systemctl stop inhw; ovs-appctl revalidator/purge; ! ovs-appctl dpctl/dump-flows | grep skb_mark")

    (found,) = [
        each for each in host.json("inhw history --json")["fallbacks"] if each["cause"] == "unsupported-rewrite"
    ]
    print(host.sh("inhw history").out)
    start, end = (datetime.fromisoformat(found[key]).timestamp() - began for key in ("start", "end"))
    assert -12 <= start <= 3 and 27 <= end <= 42, found
    assert (found["port"], found["peak_rate"]) == ("pf0vf0", pytest.approx(200, rel=0.3))
    explained = host.sh(f"inhw explain --json {found['bundle']}", check=False)
    report = json.loads(explained.out)
    cause = report["causes"][0]
    assert (explained.rc, cause["id"], cause["evidence"]) == (1, "unsupported-rewrite", found["evidence"])
    assert "skb_mark" in cause["evidence"] and cause["software_rate"] > 100
    assert report["bundle"]["failures"] == {}, "the unit's sandbox keeps something out of the bundle"
    assert "pkt_mark" in host.sh(f"tar xzOf {found['bundle']} inhw-bundle/ovs/openflow.txt").out.lower()


def test_a_full_disk_costs_the_recording_and_nothing_else(host):
    host.sh(
        f"""
        systemctl stop inhw
        mount -t tmpfs -o size=64k full {DIRECTORY}; ! cat /dev/zero > {DIRECTORY}/filler
        systemctl start inhw
    """,
        timeout=240,
    )
    wait_for_metric(host, "inhw_history_success 0")
    with in_software(host):
        wait_for_metric(host, r"inhw_scan_software_packet_rate.cause=.unsupported-rewrite.* [0-9]{3}")
        host.sh("ovs-vsctl del-port pf0vf1")
        host.until("ovs-vsctl port-to-br pf0vf1", timeout=50)
        host.until("curl -sS --fail-with-body 127.0.0.1:9947/healthz")
        assert "No space left on device" in host.sh("inhw history").out
        host.sh(f"mount -o remount,size=200m {DIRECTORY}")
        host.until(f"ls {DIRECTORY}/fallback-*", timeout=120)
        wait_for_metric(host, "inhw_history_success 1")
    assert "unsupported-rewrite" in host.sh("inhw history").out
    assert host.sh("systemctl show inhw -p NRestarts --value").out == "0\n"
