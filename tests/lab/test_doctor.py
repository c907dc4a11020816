"""`inhw doctor` and `inhw bundle` on hv1, with real faults. hv2 is a plain tunnel peer.

inhw is slow under emulation, so each test provokes several faults at once. The tests build on each other's host.
"""

import gzip
import io
import json
import tarfile

import pytest

from tests.lab.doctor_rig import KNOWN, doctor, explain, fetch, findings

CONFIG = """
# Racked by Zebulon.
[[bridge]]
name = "br-acme"

[[nic]]
device = "{pf}"
vfs = 4
bridge = "br-acme"
address = "198.51.100.1/24"
mtu = 1600

[[tunnel]]
name = "to-frankfurt"
bridge = "br-acme"
type = "vxlan"
remote_ip = "198.51.100.2"
key = 5001

[[tunnel]]
name = "gre1"
bridge = "br-acme"
type = "gre"
remote_ip = "198.51.100.2"
key = 7
"""
PEER = """
echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6
ip -batch - <<END
address add 198.51.100.2/24 dev p0
link set p0 mtu 1600 up
link add vx up type vxlan id 5001 remote 198.51.100.1 dstport 4789
address add 10.71.1.2/24 dev vx
link add gt up type gretap remote 198.51.100.1 key 7
address add 10.71.2.2/24 dev gt
END
"""
PIN_NEIGHBOURS = """
ip neighbour | sed -En 's/(.* lladdr \\S+).*/neighbour replace \\1 nud permanent/p' | ip -batch -
"""
PINGS = "ip netns exec payroll ping -c3 -i0.2 -w20 10.71.1.2 && ip netns exec ledger ping -c3 -i0.2 -w20 10.71.2.2"


def members(bundle):
    with tarfile.open(fileobj=io.BytesIO(bundle)) as archive:
        return {each.name.removeprefix("inhw-bundle/"): archive.extractfile(each).read().decode() for each in archive}


def verdicts(report):
    return {flow["ufid"]: (flow["place"], flow["cause"] and flow["cause"]["id"]) for flow in report["flows"]}


@pytest.fixture(scope="module")
def hv1(pair):
    return pair[0]


@pytest.fixture(scope="module")
def reps(pair):
    """Brings hv1 to offload, with a VF behind each tunnel, and gives the representors' names."""
    hv1, hv2 = pair
    hv2.sh(PEER)
    hv1.write("/root/inhw.toml", CONFIG.format(pf=hv1.pf0))
    # Without IPv6 the host sends nothing by itself, so the flows stay the same from one command to the next.
    hv1.sh(
        """
        echo 1 | tee /proc/sys/net/ipv6/conf/{default,all}/disable_ipv6
        inhw apply --config /root/inhw.toml
        ovs-vsctl set Open_vSwitch . other_config:max-idle=600000 other_config:min-revalidate-pps=0
        vf_netns $LAB_PF0 0 payroll 10.71.1.1/24
        vf_netns $LAB_PF0 1 ledger 10.71.2.1/24
        """,
        timeout=300,
    )
    names = hv1.sh("for vf in 0 1 2 3; do rep $LAB_PF0 $vf; done").out.split()
    paths = ((names[0], "to-frankfurt"), (names[1], "gre1"))
    rules = "".join(f'in_port="{a}",actions=output:"{b}"\n' for path in paths for a, b in (path, path[::-1]))
    hv1.sh("ovs-ofctl replace-flows br-acme -", stdin=rules.encode())
    hv1.until(PINGS)
    # No ARP either, from here on.
    hv2.sh(PIN_NEIGHBOURS)
    for namespace in ("payroll", "ledger"):
        hv1.sh(f"ip netns exec {namespace} bash -e", stdin=PIN_NEIGHBOURS.encode())
    return names


def test_a_fresh_host(hv1):
    pfs = (hv1.pf0, hv1.pf1)
    each = {(id, pf) for id in ("legacy-mode", "no-vfs", "driver-without-conntrack") for pf in pfs}
    assert findings(doctor(hv1, 1)) == {*KNOWN, ("offload-off", "ovs"), *each}


def test_a_healthy_host_has_only_the_known_findings(hv1, reps):
    hv1.until(f"{PINGS} && (($(hw_packets vxlan_sys_4789) && $(hw_packets gre_sys)))")
    assert findings(doctor(hv1, 1, "--config /root/inhw.toml")) == KNOWN


@pytest.fixture(scope="module")
def broken(pair, hv1, reps):
    """Provokes the faults, and gives the findings that they should cause."""
    hv1.sh(
        """
        ip -batch - <<END
        # With 4789, these fill the NIC's table of VXLAN ports.
        link add filler1 up type vxlan id 1 dstport 8473
        link add filler2 up type vxlan id 1 dstport 8474
        link add filler3 up type vxlan id 1 dstport 8475
        link add mgmt-acme mtu 9000 up type veth peer name tap-secret
        link set tap-secret up
        address add 192.0.2.1/24 dev mgmt-acme
        link set p0 mtu 1520
        neighbour add 198.51.100.9 dev p0 nud failed
END
        tunnel() { echo "-- add-port br-acme $1 -- set Interface $1 type=$2 options:remote_ip=$3 $4"; }
        ovs-vsctl $(tunnel odd-port vxlan 198.51.100.2 options:dst_port=8472) $(tunnel nowhere vxlan 203.0.113.5) \\
            $(tunnel astray vxlan 192.0.2.2) $(tunnel silent gre 198.51.100.9 options:csum=true) \\
            -- add-port br-acme gone-quince -- add-port br-acme tap-secret \\
            -- set Interface tap-secret external_ids:vm-name=wombat
        ovs-appctl revalidator/purge
        """
    )
    # The firmware takes the encap flow, and fails the decap flow that the first answer causes.
    pair[1].sh("echo 1 > /proc/sys/net/ipv4/icmp_echo_ignore_all")
    hv1.until(f"! ip netns exec payroll ping -c1 -W.1 10.71.1.2; tc filter show dev {reps[0]} ingress | grep -w in_hw")
    pair[1].sh("echo 0 > /proc/sys/net/ipv4/icmp_echo_ignore_all")
    with hv1.firmware(fail="SET_FLOW_TABLE_ENTRY"):
        hv1.until(
            "ip netns exec payroll ping -c1 10.71.1.2; tc filter show dev vxlan_sys_4789 ingress | grep not_in_hw"
        )
    hv1.until(PINGS)
    # An early OVS left out `nocsum`. This one can't be made to, so its action is replaced with what that one wrote.
    filters = hv1.json(f"tc -j filter show dev {reps[1]} ingress")
    [gre] = [each for each in filters if each["protocol"] == "ip" and "options" in each]
    index = gre["options"]["actions"][0]["index"]
    hv1.sh(
        f"""
        tc actions replace action tunnel_key set id 7 src_ip 0.0.0.0 dst_ip 198.51.100.2 ttl 64 index {index}
        tc qdisc del dev gre_sys ingress
        tc qdisc del dev {reps[2]} ingress
        ethtool -K {reps[3]} hw-tc-offload off
        tc qdisc add dev mgmt-acme ingress
        tc filter add dev mgmt-acme ingress protocol ip flower dst_ip 10.71.9.9 action drop cookie {"5a" * 16}
        ovs-vsctl set Open_vSwitch . other_config:tc-policy=skip_hw
        """
    )
    return {
        ("vxlan-port-unregistered", "vxlan_sys_8472"),
        ("decap-not-offloaded", "vxlan_sys_4789"),
        ("tunnel-without-qdisc", "gre_sys"),
        ("gre-checksum-unasked", "gre1"),
        ("gre-options-unoffloadable", "silent"),
        ("tunnel-no-route", "203.0.113.5"),
        ("tunnel-route-off-eswitch", "192.0.2.2"),
        ("tunnel-neighbour-unresolved", "198.51.100.9"),
        ("mtu-headroom", "p0"),
        ("stale-port", "gone-quince"),
        ("port-without-qdisc", reps[2]),
        ("hw-tc-offload-off", reps[3]),
        ("orphaned-filters", "mgmt-acme"),
        ("tc-policy-skip-hw", "ovs"),
    }


@pytest.fixture(scope="module")
def on_the_host(hv1, broken):
    return hv1.json("inhw check --all --json", check=False), doctor(hv1, 1)


def test_each_fault_has_its_finding(broken, on_the_host):
    assert findings(on_the_host[1]) == broken | KNOWN


def test_a_bundle_gives_the_hosts_verdicts(hv1, on_the_host):
    written = hv1.json("inhw bundle --json --config /root/inhw.toml -o /root/plain.tar.gz")
    assert hv1.sh("stat -c %a /root/plain.tar.gz").out.strip() == "600"
    bundle = fetch(hv1, "/root/plain.tar.gz")
    check, examination = on_the_host
    report = explain(bundle)
    assert {"hardware", "software"} == {place for place, _ in verdicts(check).values()}
    assert verdicts(report) == verdicts(check)
    assert report["doctor"] == examination
    texts = members(bundle)
    for member, text in {
        "report.txt": "gre-checksum-unasked",
        "ovs/dump-flows.txt": "offloaded:yes",
        "ovs/openflow.txt": "actions=output",
        "ovs/ovs-vswitchd.log": "gone-quince",
        "tc/filters.txt": "not_in_hw",
        "devlink.txt": "mode switchdev",
        "ethtool.txt": "hw-tc-offload: on",
        "dmesg.txt": "E-Switch: Enable",
        "config.toml": "Zebulon",
    }.items():
        assert text in texts[member], member
    assert written["failures"] == {}


def test_a_redacted_bundle_gives_them_too_and_keeps_no_original(hv1, on_the_host):
    hv1.sh("inhw bundle --redact --config /root/inhw.toml -o /root/redacted.tar.gz")
    bundle = fetch(hv1, "/root/redacted.tar.gz")
    check, examination = on_the_host
    report = explain(bundle)
    assert verdicts(report) == verdicts(check)
    assert sorted(id for id, _ in findings(report["doctor"])) == sorted(id for id, _ in findings(examination))

    macs = hv1.sh("{ ip link; ip -n payroll link; ip -n ledger link; ip neighbour; } | grep -oE '(ether|lladdr) \\S+'")
    originals = [mac for mac in macs.out.split()[1::2] if mac != "00:00:00:00:00:00"]
    assert len(originals) > 10
    originals += [mac.replace(":", "") for mac in originals]
    originals += ["acme", "frankfurt", "quince", "secret", "wombat", "Zebulon", "astray", "hv1"]
    originals += ["198.51.100.", "203.0.113.5", "192.0.2.1", "192.0.2.2", "10.71.9.9"]
    everything = gzip.decompress(bundle).decode()
    assert [original for original in originals if original in everything] == []
    assert "offloaded:yes" in members(bundle)["ovs/dump-flows.txt"]


def test_a_stopped_vswitchd_does_not_hang_the_bundle(hv1, broken):
    result = hv1.sh(
        """
        pid=$(< /run/openvswitch/ovs-vswitchd.pid)
        trap 'kill -CONT $pid' EXIT
        kill -STOP $pid
        inhw bundle --timeout 5 -o /root/hung.tar.gz
        """,
        check=False,
    )
    assert result.rc == 3, result.err
    assert "ovs-appctl dpctl/show -s: did not finish in 5 s" in result.err
    report = explain(fetch(hv1, "/root/hung.tar.gz"))
    assert report["status"] == report["doctor"]["status"] == "blind"
    assert {each for each in broken if each[0] in ("stale-port", "hw-tc-offload-off")} < findings(report["doctor"])


def test_a_bond_without_lag_and_a_saturated_cpu(hv1, reps):
    # The VFs are bound, so the card builds no LAG. A veth pair that OVS feeds back into itself fills one CPU.
    hv1.sh(
        """
        ovs-vsctl del-br br-acme -- remove Open_vSwitch . other_config tc-policy \\
            -- add-br br0 -- set-fail-mode br0 secure
        ip link del mgmt-acme 2> /dev/null || true
        devlink dev eswitch set pci/$LAB_PF1 mode switchdev
        ip -batch - <<END
        link add bond0 up type bond mode active-backup
        link set p0 down
        link set p1 down
        link set p0 master bond0
        link set p1 master bond0
        link add loop0 up type veth peer name loop1
        link set loop1 up
END
        ovs-vsctl add-port br0 bond0 -- add-port br0 loop0 -- add-port br0 loop1
        ovs-ofctl replace-flows br0 - <<< in_port=loop0,actions=output:loop1
        ip address add 10.71.8.1/24 dev loop1
        ip neighbour add 10.71.8.2 dev loop1 lladdr 02:00:00:00:00:01
        """
    )
    try:
        hv1.until(
            """
            # OVS usually leaves the backup off the block by itself.
            tc qdisc del dev p1 ingress 2> /dev/null || true
            (($(sw_packets loop0) > 100)) || send_udp - 10.71.8.2 1
            inhw doctor --json > /root/doctor.json || cat /root/doctor.json
            grep -q '"id": "cpu-saturated"' /root/doctor.json
            """,
            timeout=90,
        )
    finally:
        hv1.sh("ip link del loop0")
    found = findings(json.loads(hv1.read("/root/doctor.json")))
    assert {("lag-inactive", "bond0"), ("bond-without-shared-block", "bond0")} < found


def test_with_ovs_down_the_nic_is_still_checked(hv1, reps):
    hv1.sh(
        """
        ovs-vsctl --if-exists del-br br0 -- --if-exists del-br br-acme
        systemctl stop openvswitch-switch ovs-vswitchd ovsdb-server
        ip link del bond0 2> /dev/null || true
        devlink dev eswitch set pci/$LAB_PF1 mode legacy
        devlink dev eswitch set pci/$LAB_PF1 encap-mode none
        ip -batch - <<END
        link add bond1 up type bond mode balance-rr
        link set p0 down
        link set p1 down
        link set p0 master bond1
        link set p1 master bond1
END
        printf '[[nic]]\\ndevice = "0000:77:00.0"\\nvfs = 1\\n' > /root/other.toml
        """
    )
    report = doctor(hv1, 3, "--config /root/other.toml")
    assert findings(report) > {
        ("nic-missing", "0000:77:00.0"),
        ("encap-off", hv1.pf1),
        ("bond-mode-unoffloadable", "bond1"),
    }
    assert "offload-off" in [gap["check"] for gap in report["unchecked"]]


def test_a_firmware_without_lag_is_named(labs):
    with labs.start() as [host]:
        host.set_firmware(without="lag_master")
        host.sh("""
            reload_driver
            for pf in $LAB_PF0 $LAB_PF1; do devlink dev eswitch set pci/$pf mode switchdev; done
            ip link add bond0 up type bond mode active-backup
            for port in p0 p1; do ip link set $port down; ip link set $port master bond0; done
            test ! -e /sys/kernel/debug/mlx5/$LAB_PF0/lag
        """)
        [finding] = [each for each in doctor(host, 1)["findings"] if each["id"] == "lag-inactive"]
    assert "NUM_OF_VFS" in finding["fix"]


def test_a_fresh_card_on_linux_5_10_is_in_legacy_mode_though_it_shows_no_eswitch(labs):
    with labs.start(kernel="5.10") as [host]:
        assert host.sh("devlink dev eswitch show pci/$LAB_PF0", check=False).rc
        examination, report = doctor(host, 1), host.json("inhw check --json --interval 0", check=False)
    assert {(id, pf) for id in ("legacy-mode", "no-vfs") for pf in (host.pf0, host.pf1)} < findings(examination)
    assert "no-eswitch" not in {id for id, _ in findings(examination)}
    assert {each["id"] for each in report["findings"]} == {"legacy-mode", "offload-off"}


def test_debian_13s_driver_and_ovs_are_named(labs):
    with labs.start(kernel="6.12") as [host]:
        host.sh("""
            devlink dev eswitch set pci/$LAB_PF0 mode switchdev
            ovs-vsctl add-br br0 -- add-port br0 vx0 -- set Interface vx0 type=vxlan options:remote_ip=198.51.100.2
        """)
        examination, report = doctor(host, 1), host.json("inhw check --json --interval 0", check=False)
    assert {("driver-without-offload", host.pf0), ("ovs-matches-tunnel-flags", "ovs")} < findings(examination)
    assert ("driver-without-offload", host.pf0) in findings(report)
