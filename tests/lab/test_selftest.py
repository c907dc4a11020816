"""`inhw selftest` and `inhw bench` on two hosts with the lean kernel, and an OVS whose decap flows mlx5 takes.

hv1 lends VFs 0 and 1 from its bridge; its VF 2 is in use and VF 3 is in the pool. hv2's VFs are on no bridge.
"""

import difflib
import json
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.lean_kernel

CONFIGS = {
    "hv1": """
        [[bridge]]
        name = "br0"
        [[nic]]
        device = "0000:01:00.0"
        vfs = 4
        bridge = "br0"
        address = "198.51.100.1/24"
        vf_mtu = 1450
        vm_pool = [3]
        [[nic.vf]]
        index = 0
        vlan = 5
    """,
    "hv2": """
        [[nic]]
        device = "0000:01:00.0"
        vfs = 2
        address = "198.51.100.2/24"
    """,
}
PEER = {"hv1": "198.51.100.2", "hv2": "198.51.100.1"}
FEATURES = ["l2", "vlan", "routing", "conntrack", "nat", "vxlan", "gre", "geneve"]
RECORD = "/var/lib/inhw/selftest.json"

STATE = """
ovs-vsctl --format=csv --columns=name,ports list bridge \
    -- --columns=_uuid,name,tag,external_ids list port \
    -- --columns=_uuid,name,ofport,ofport_request,error list interface \
    -- --columns=other_config list open_vswitch | sort
ip -j link | jq -c '.[] | select(.parentbus == "pci") | [.ifindex, .ifname, .address, .mtu, .master, .flags]'
for net in /sys/bus/pci/devices/0000:0[1-9]:*/net/*; do grep -H . /proc/sys/net/ipv6/conf/${net##*/}/disable_ipv6; done
tc qdisc show | grep 'ingress .* dev pf'
ls /sys/kernel/tracing/instances
cat /var/run/openvswitch/ovs-vswitchd.pid
"""
# A VF that had been moved, or taken off the bridge, would have lost its address or its filter.
BUSY_VF = """
ip -n busy -4 -o address show nic
cat /sys/class/net/pf0vf2/carrier_changes
tc filter show dev pf0vf2 ingress prio 65000
"""


def on_both(hosts, work):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(work, hosts))


@pytest.fixture(scope="module")
def lab(labs):
    def prepare(host):
        host.write("/etc/inhw/config.toml", CONFIGS[host.name])
        host.sh("inhw apply", timeout=300)
        if host.name == "hv1":
            host.sh("""
                vf_netns $LAB_PF0 2 busy 192.0.2.1/24
                tc filter add dev pf0vf2 ingress prio 65000 protocol 0x88b5 flower skip_hw action pass
                ovs-vsctl set port pf0vf1 external_ids:note=kept
            """)
        return state(host)

    with labs.start(hosts=2, kernel="lean", ovs="4.0") as hosts:
        yield hosts, on_both(hosts, prepare)


def state(host):
    return host.sh(f"set +e; {STATE}" + (BUSY_VF if host.name == "hv1" else "")).out.splitlines()


@pytest.fixture
def hosts(lab):
    """Every test must leave both hosts as it found them."""
    hosts, found = lab
    yield hosts
    for before, after in zip(found, on_both(hosts, state), strict=True):
        assert before == after, "\n".join(difflib.unified_diff(before, after, lineterm=""))
    assert on_both(hosts, lambda host: host.sh(f"test -e {RECORD}", check=False).rc) == [1, 1]


def inhw(host, arguments):
    result = host.sh(f"cd /tmp; inhw {arguments}", check=False, timeout=600)
    print(f"{host.name}: inhw {arguments}: exit status {result.rc}\n{result}")
    return result


def rows(result):
    return {row["feature"]: row for row in json.loads(result.out)["features"]}


def start_waiting(host, feature):
    """A self-test that has set everything up and waits for a peer. Its process id is in /run/test.pid."""
    host.sh(
        f"""
        rm -f /run/test.*
        (env --default-signal=INT inhw selftest --feature {feature} --peer {PEER[host.name]} --wait 600 \
            2> /run/test.err &
         echo $! > /run/test.pid; status=0; wait $! || status=$?; echo $status > /run/test.status) > /dev/null &
        wait_for 180 grep -qs 'waiting up to' /run/test.err || {{ cat /run/test.err; false; }}
        ovs-vsctl get bridge inhw-selftest external_ids:inhw | grep selftest
    """,
        timeout=240,
    )


@pytest.mark.core
def test_every_feature_passes(hosts):
    first, second = on_both(
        hosts, lambda host: inhw(host, f"selftest --peer {PEER[host.name]} " + "--json" * (host is hosts[0]))
    )
    assert (first.rc, second.rc) == (0, 0)
    subject = json.loads(first.out)["subject"]
    assert (subject["sender"], subject["receiver"]) == ("pf0vf0", "pf0vf1")
    proved = ("pass", {"sent": 100, "delivered": 100, "hardware": 100, "software": 0})
    assert {name: (row["result"], row["packets"]) for name, row in rows(first).items()} == dict.fromkeys(
        FEATURES, proved
    )
    assert [line.split()[:2] for line in second.out.splitlines()[4:]] == [[name, "pass"] for name in FEATURES]


def test_a_vf_in_use_is_refused_even_by_name(hosts):
    result = inhw(hosts[0], "selftest --vf pf0vf0 --vf pf0vf2")
    assert result.rc == 2
    assert "is in network namespace busy" in result.err


def test_it_cleans_up_after_a_kill_and_after_ctrl_c(hosts):
    def interrupt(host):
        feature, signal = ("vxlan", "KILL") if host is hosts[0] else ("gre", "INT")
        start_waiting(host, feature)
        host.sh(f"kill -{signal} $(</run/test.pid); wait_for 100 test -s /run/test.status")
        # After Ctrl-C all is back by the time the command ends. After a kill the watcher holds the lock until it is.
        host.sh("flock -w 100 /run/inhw/change.lock true" if signal == "KILL" else f"test ! -e {RECORD}")
        return int(host.read("/run/test.status"))

    assert on_both(hosts, interrupt) == [137, 130]


def test_the_next_run_cleans_up_when_the_watcher_was_killed_too(hosts):
    host = hosts[0]
    start_waiting(host, "vxlan")
    host.sh(f"""
        kill -KILL $(pgrep -P $(</run/test.pid)) $(</run/test.pid)
        flock -w 100 /run/inhw/change.lock test -e {RECORD}
    """)
    result = inhw(host, f"selftest --json --feature vxlan --peer {PEER['hv1']} --wait 1")
    assert "cleaned up after an earlier run" in result.err
    assert (result.rc, rows(result)["vxlan"]["result"]) == (3, "untested")


def test_bench_finds_a_rate_limit(hosts):
    host = hosts[0]
    # An emulated CPU that stalls makes a burst, which the limit drops. More attempts outlast that.
    arguments = "bench --json --size 64 --offload on --duration 1 --precision 5 --max-rate 600 --output limited"
    with host.firmware(rate_limit_pps=300):
        for attempts in (2, 8, 20):
            result = inhw(host, f"{arguments} --attempts {attempts} --flows 40")
            report = json.loads(result.out)
            (found,) = report["results"]
            if (
                found["limit"] == "path"
                and found["no_drop"]
                and all(270 <= found[rate]["pps"] <= 330 for rate in ("no_drop", "partial_drop"))
            ):
                break
    assert (result.rc, found["limit"]) == (0, "path")
    assert found["no_drop"]["pps"] == pytest.approx(300, rel=0.1)
    assert found["partial_drop"]["pps"] == pytest.approx(300, rel=0.1)
    assert found["no_drop"]["sent"] == found["no_drop"]["received"]
    assert report["new_flows"]["offloaded"] == 40
    assert json.loads(host.read("/tmp/limited.json")) == report
    assert ElementTree.fromstring(host.read("/tmp/limited.svg")).findall("{*}circle")


SHORT = "bench --json --flows 0 --duration 0.5 --precision 50"


def assert_on_and_off(result):
    on, off = results = json.loads(result.out)["results"]
    assert (on["offload"], off["offload"]) == (True, False)
    assert on["peak"]["slow_path_packets"] <= 0.05 * on["peak"]["sent"]
    assert off["peak"]["slow_path_packets"] >= 0.95 * off["peak"]["received"] > 0
    return results


def test_bench_counts_at_the_far_end_of_a_tunnel(hosts):
    commands = {"hv1": f"{SHORT} --feature vxlan --size 512 --max-rate 100 --attempts 5", "hv2": "bench --serve"}
    measured, served = on_both(hosts, lambda host: inhw(host, f"{commands[host.name]} --peer {PEER[host.name]}"))
    assert (measured.rc, served.rc) == (0, 0)
    for found in assert_on_and_off(measured):
        assert found["limit"] != "path"
        assert found["no_drop"]["received"] == found["no_drop"]["sent"] == 50


def test_bench_says_when_the_generator_was_the_limit(hosts):
    result = inhw(hosts[0], f"{SHORT} --feature nat --size 1518 --loss 50")
    assert result.rc == 0
    for found in assert_on_and_off(result):
        flat_out = [trial for trial in found["trials"] if trial["requested_pps"] is None]
        kept_up = any(0 <= 2 * trial["lost"] <= trial["sent"] for trial in flat_out)
        assert found["limit"] == ("generator" if kept_up else "path")
        assert found["peak"]["cpu_cores"] > 0


def test_a_missing_feature_fails_its_own_row_with_its_cause(labs):
    """The driver reads capabilities as it starts, so this has hosts of its own.

    VLAN actions can't be withheld alone: without them, this driver takes no rule at all.
    """
    lacks = {
        "hv1": {"without": "fdb_modify_header_fwd_to_table", "capabilities": "max_modify_header_actions=4"},
        "hv2": {"without": "nvgre_encap_decap"},
    }

    def selftest(host):
        host.set_firmware(**lacks[host.name])
        host.write("/etc/inhw/config.toml", CONFIGS[host.name])
        host.sh("reload_driver; inhw apply")
        return inhw(host, f"selftest --json --peer {PEER[host.name]}")

    with labs.start(hosts=2, kernel="lean", ovs="4.0") as hosts:
        results = on_both(hosts, selftest)
    wanted = (
        {"routing": "nic-rewrite", "conntrack": "ct-unavailable", "nat": "ct-unavailable"},
        {"gre": "tunnel-type"},
    )
    for result, causes in zip(results, wanted, strict=True):
        assert result.rc == 1
        assert {name: row["cause"]["id"] for name, row in rows(result).items() if row["cause"]} == causes
        for name, row in rows(result).items():
            assert row["result"] == ("fail" if name in causes else "pass")
            # The driver checks for GRE only where it decapsulates.
            in_software = 0 if name not in causes else 50 if name == "gre" else 100
            assert (row["packets"]["delivered"], row["packets"]["software"]) == (100, in_software)
