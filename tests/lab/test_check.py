"""`inhw check` on a real kernel and OVS, held against what tc and ovs-appctl say.

The tests share one host, and the last few take it apart, so their order matters.
"""

import contextlib
import json
import re

import pytest

from agent.cli import run
from tests.lab.causes_rig import CROWD, FLOWS, crowded

# VF 0 sends to an address that nobody has, so nothing answers, and VF 1 drops it at no cost to the guest.
# The UDP port picks the flow.
TARGET = "10.0.0.99"
HARDWARE, TAP, DATAPATH, TUNNEL, DROP = 1, 2, 3, 4, 5
INSTANCES = "/sys/kernel/tracing/instances"
COOKIE = "00112233445566778899aabbccddeeff"
COOKIE_UFID = "33221100-7766-5544-bbaa-9988ffeeddcc"

SET_UP = f"""
sysctl -qw net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1
devlink dev eswitch set pci/$LAB_PF0 mode switchdev
echo 2 > /sys/bus/pci/devices/$LAB_PF0/sriov_numvfs
ovs-vsctl set Open_vSwitch . other_config:hw-offload=true other_config:max-idle=600000
udevadm settle
ip tuntap add tap0 mode tap
for port in p0 pf0vf0 pf0vf1 tap0; do ip link set $port up; done
ip address add 198.51.100.1/24 dev p0
vf_netns $LAB_PF0 0 a 10.0.0.1/24
vf_netns $LAB_PF0 1 b 10.0.0.2/24
ovs-vsctl add-br br0 -- set-fail-mode br0 secure -- add-port br0 pf0vf0 -- add-port br0 pf0vf1 -- add-port br0 tap0 \\
    -- add-port br0 vx0 -- set Interface vx0 type=vxlan options:remote_ip=198.51.100.2 options:key=5
ip address add 10.0.0.3/24 dev br0
ip link set br0 up
mac=02:00:00:00:00:99
ip -n a neighbour add {TARGET} lladdr $mac dev nic
ip neighbour add {TARGET} lladdr $mac dev br0
ovs-ofctl add-flows br0 - <<END
udp,tp_dst={HARDWARE},actions=output:pf0vf1
udp,tp_dst={TAP},actions=output:tap0
udp,tp_dst={DATAPATH},actions=set_field:7->pkt_mark,output:pf0vf1
udp,tp_dst={TUNNEL},actions=output:vx0
udp,tp_dst={DROP},actions=drop
END
"""

# The command gives no sign of when its first sample is done, and exact counts need the traffic to start then.
AROUND = """
import json, subprocess, sys
from agent.reports.check import report_json
from offload_checks.analysis.assessment import assess
from offload_checks.collect.scan import take_sample
before = take_sample()
subprocess.run(["bash", "-ec", sys.stdin.read()], check=True, stdout=sys.stderr)
json.dump(report_json(assess(before, take_sample(before)), True), sys.stdout)
"""


@pytest.fixture(scope="module")
def fresh(hv):
    """What check said before the host was set up."""
    return check(hv, "--interval 0")


@pytest.fixture(scope="module")
def ready(hv, fresh):
    hv.sh(SET_UP, timeout=300)
    hv.write("/tmp/around.py", AROUND)
    return hv


@pytest.fixture
def host(ready):
    ready.sh("ovs-appctl revalidator/purge")
    return ready


def check(host, options="--interval 0 --all"):
    result = host.sh(f"inhw check --json {options}", check=False)
    print(result.out, result.err)
    return result.rc, json.loads(result.out)


def around(host, script):
    result = host.sh("cd /opt/inhw/src && /opt/inhw/venv/bin/python /tmp/around.py", stdin=script.encode(), timeout=300)
    print(result.out, result.err)
    return json.loads(result.out)


def install(port, source="a"):
    """A script that sends one packet and waits for its flow."""
    dumped = f'[[ $(ovs-appctl dpctl/dump-flows) == *"dst={port})"* ]]'
    return send(port, 1, source) + f"wait_for 60 eval '{dumped}'\n"


def send(port, count, source="a"):
    return f"send_udp {source} {TARGET}:{port} {count}\n"


def ovs_flow(host, port):
    """The UFID and the whole line of the flow for this UDP port."""
    [line] = [line for line in host.sh("ovs-appctl dpctl/dump-flows -m").out.splitlines() if f"dst={port})" in line]
    return re.match(r"ufid:([0-9a-f-]+)", line)[1], line


def flow(report, ufid):
    [found] = [each for each in report["flows"] if each["ufid"] == ufid]
    return found


def port(report, name):
    [found] = [each for each in report["ports"] if each["name"] == name]
    return found


@contextlib.contextmanager
def changed(host, do, undo):
    try:
        host.sh(do)
        yield
    finally:
        host.sh(undo, check=False)


def sending(host, rates):
    """`rates` is packets a second by UDP port."""
    start = "".join(f"send_udp a {TARGET}:{udp_port} 1000000 {rate} & echo $!\n" for udp_port, rate in rates.items())
    return changed(host, f"({start}) > /tmp/senders", "kill $(< /tmp/senders)")


def test_a_host_that_is_not_set_up_is_a_finding(fresh):
    status, report = fresh
    assert status == 1
    assert {finding["id"] for finding in report["findings"]} == {"legacy-mode", "offload-off"}


@pytest.mark.core
def test_a_flow_in_hardware_is_no_finding(host):
    host.sh(install(HARDWARE) + send(HARDWARE, 200))
    host.until("(( $(hw_packets pf0vf0) == 200 ))")
    ufid, line = ovs_flow(host, HARDWARE)
    assert "offloaded:yes" in line
    status, report = check(host, "")
    assert status == 0
    assert report["summary"]["flows"] == {"total": 1, "hardware": 1, "software": 0, "unknown": 0}
    found = flow(report, ufid)
    assert (found["in_port"], found["pf"], found["vf"]) == ("pf0vf0", host.pf0, 0)
    assert (found["place"], found["packets"], found["cause"]) == ("hardware", 200, None)


def test_a_tap_flow_and_a_datapath_flow_are_software(host):
    host.sh(install(TAP) + install(DATAPATH) + send(TAP, 30) + send(DATAPATH, 20))
    host.until("(( $(sw_packets pf0vf0) == 30 )) && [[ $(ovs-appctl dpctl/dump-flows type=ovs) == *packets:20,* ]]")
    status, report = check(host)
    assert status == 1
    for udp_port, layer, packets in ((TAP, "tc", 30), (DATAPATH, "ovs", 20)):
        ufid, line = ovs_flow(host, udp_port)
        assert f"dp:{layer}" in line and "offloaded:yes" not in line
        found = flow(report, ufid)
        assert (found["place"], found["layer"], found["packets"]) == ("software", layer, packets)
        assert found["cause"]["confidence"] == "certain"
    text = host.sh("inhw check --all --interval 0", check=False).out
    print(text)
    assert f"pf0vf0 (VF 0 of {host.pf0})" in text
    assert "tap0" in text


def test_a_report_is_narrowed_to_a_vm_and_to_some_traffic(host):
    host.sh(install(HARDWARE) + install(TAP))
    healthy, slow = (ovs_flow(host, udp_port)[0] for udp_port in (HARDWARE, TAP))
    label = "ovs-vsctl {} Interface pf0vf1 external_ids{}"
    with changed(host, label.format("set", ":vm-name=db"), label.format("remove", " vm-name")):
        status, report = check(host, "--interval 0 --vm db")
    assert (status, [each["ufid"] for each in report["flows"]]) == (0, [healthy])
    assert report["selection"]["any_finding"]
    status, report = check(host, f"--interval 0 --port pf0vf0 --match udp,dport={TAP}")
    assert (status, [each["ufid"] for each in report["flows"]]) == (1, [slow])


@pytest.mark.parametrize("expire", [False, True])
def test_a_known_mix_reads_as_its_ratio(host, expire):
    script = install(HARDWARE) + install(DATAPATH) + send(HARDWARE, 700) + send(DATAPATH, 300)
    script += "wait_for 60 eval '(( $(hw_packets pf0vf0) >= 690 ))'\n"
    report = around(host, script + "ovs-appctl revalidator/purge" * expire)
    assert report["summary"]["flows"]["total"] == (0 if expire else 2)
    assert report["summary"]["offload_ratio"] == pytest.approx(0.7, abs=0.02)
    traffic = port(report, "pf0vf0")
    assert traffic["packets"] == pytest.approx({"hardware": 700, "software": 302, "unaccounted": 0}, abs=10)
    assert (max(traffic["causes"], key=traffic["causes"].get) == "unattributed") == expire


STEADY = {HARDWARE: 500, DROP: 400, TAP: 60, DATAPATH: 40}


@pytest.mark.parametrize(
    ("command", "reports"),
    [
        pytest.param("inhw check --json", 1, marks=pytest.mark.core, id="check"),
        pytest.param("for _ in {1..3}; do inhw check --json || true; done", 3, id="check-again"),
        pytest.param("inhw top --json --count 3", 3, id="top"),
        pytest.param("inhw top --json --count 3 --interval 0.5", 3, id="quick-top"),
    ],
)
def test_steady_rates_read_within_15_percent(host, command, reports):
    """Only its own counter tells that the dropped flow is in hardware, so the ratio depends on that rate too."""
    host.sh("".join(map(install, STEADY)))
    with sending(host, STEADY):
        lines = host.sh(command, check=False).out.splitlines()
    assert len(lines) == reports
    for report in map(json.loads, lines):
        flows = {int(re.search(r"udp\(.*?dst=(\d+)\)", each["match"])[1]): each for each in report["flows"]}
        rates = {udp_port: each["rate"] for udp_port, each in flows.items()}
        paths = {path: count / report["seconds"] for path, count in port(report, "pf0vf0")["packets"].items()}
        causes = {each["id"]: each["software_rate"] for each in report["causes"]}
        print(f"{report['seconds']:.2f} s", rates, paths, causes)
        assert rates == pytest.approx(STEADY, rel=0.15)
        assert causes == pytest.approx({flows[each]["cause"]["id"]: STEADY[each] for each in (TAP, DATAPATH)}, rel=0.15)
        assert (paths["hardware"], paths["software"]) == pytest.approx((900, 100), rel=0.15)
        assert report["summary"]["offload_ratio"] == pytest.approx(0.9, abs=0.06)
        assert report["findings"] == []


def test_a_slow_path_that_drops_most_packets_is_not_healthy(host):
    host.sh(install(DATAPATH))
    with host.firmware(slow_path_keep_percent=5):
        report = around(host, send(DATAPATH, 1000))
    assert report["summary"]["offload_ratio"] == 0
    assert port(report, "pf0vf0")["packets"]["unaccounted"] > 850
    assert report["status"] == "finding"


def test_an_in_hw_filter_whose_software_counter_grows_gets_a_cause(host):
    with sending(host, {TUNNEL: 50}):
        host.until("(( $(sw_packets pf0vf0) > 20 ))")
        ufid, line = ovs_flow(host, TUNNEL)
        status, report = check(host, "")
    assert "offloaded:yes" in line
    assert status == 1
    found = flow(report, ufid)
    assert found["place"] == "hardware"
    assert "198.51.100.2" in found["cause"]["evidence"]
    assert port(report, "pf0vf0")["offload_ratio"] < 0.1


def test_an_internal_ports_filters_are_on_egress(host):
    host.sh(install(HARDWARE, "-"))
    assert "cookie" in host.sh("tc filter show dev br0 egress").out
    _, report = check(host)
    found = flow(report, ovs_flow(host, HARDWARE)[0])
    assert (found["in_port"], found["egress"], found["layer"], found["orphaned"]) == ("br0", True, "tc", False)
    assert report["summary"]["flows"]["total"] == 1


def test_other_peoples_filters_hide_none_of_ours(host):
    host.sh(install(HARDWARE))
    # OVS's own terse dump ends at a u32 filter too, and it deletes the flows behind one. So on its port ours comes
    # first, and on the uplink, which is not in OVS, last.
    u32 = "protocol ip u32 match ip dst 192.0.2.1/32 skip_hw action drop"
    foreign = f"""
        tc filter add dev pf0vf0 ingress priority 900 protocol ip flower skip_hw dst_ip 192.0.2.1 action drop
        tc filter add dev pf0vf0 ingress priority 901 {u32}
        tc qdisc add dev p0 ingress
        tc filter add dev p0 ingress priority 1 {u32}
        tc filter add dev p0 ingress priority 2 protocol ip flower dst_ip 192.0.2.1 action drop cookie {COOKIE}
    """
    undo = "tc qdisc del dev p0 ingress; for n in 900 901; do tc filter del dev pf0vf0 ingress priority $n; done"
    ufid, _ = ovs_flow(host, HARDWARE)
    with changed(host, foreign, undo):
        assert "cookie" not in host.sh("tc -br filter show dev p0 ingress", check=False).out
        _, report = check(host)
    assert report["sources"]["tc"]["ok"]
    assert {(each["ufid"], each["orphaned"]) for each in report["flows"]} == {(ufid, False), (COOKIE_UFID, True)}


def test_a_policer_ahead_of_flower_is_a_finding_unless_packets_go_on(host, tmp_path, capsys):
    add = "tc filter add dev pf0vf0 ingress priority 1 matchall {} action police rate 9mbit burst 99k conform-exceed {}"
    remove = "tc filter del dev pf0vf0 ingress priority 1"

    def policers():
        _, report = check(host, "--interval 0")
        return [(each["subject"], each["evidence"]) for each in report["findings"] if each["id"] == "policer-ahead"]

    # Paused, OVS leaves the filter behind the policer and its counters alone.
    with changed(host, install(TAP) + "ovs-appctl revalidator/pause", "ovs-appctl revalidator/resume"):
        with changed(host, add.format("skip_hw", "drop/pipe"), remove):
            host.sh(send(TAP, 10))
            host.until("tc -s filter show dev pf0vf0 ingress priority 1 | grep ' 10 pkt'")
            dump = host.sh("tc -s filter show dev pf0vf0 ingress").out
            [(subject, evidence)] = policers()
        assert " 10 pkt" not in dump[dump.index(" flower ") :], "the policer did not take the packets"
        assert (subject, "ends in `pipe`" in evidence) == ("pf0vf0", True)
        with changed(host, add.format("skip_hw", "drop/continue"), remove):
            assert policers() == []
    (tmp_path / "dump").write_text(dump)
    capsys.readouterr()
    assert run(["explain", "--json", str(tmp_path / "dump")]) == 1
    assert "policer-ahead" in [cause["id"] for cause in json.loads(capsys.readouterr().out)["causes"]]


def test_the_policer_that_ovs_adds_is_no_finding(host):
    limit = "ovs-vsctl set Interface pf0vf0 ingress_policing_rate={}"
    with changed(host, limit.format(10000), limit.format(0)):
        host.until("tc filter show dev pf0vf0 ingress | grep police")
        _, report = check(host, "--interval 0")
    assert report["findings"] == []


def test_a_shared_block_is_counted_once(host):
    bond = f"""
        ip link add bond9 type bond mode active-backup
        for n in 0 1; do ip link add leg$n type veth peer name far$n; ip link set leg$n master bond9; done
        ip netns add far
        ip link set far0 netns far
        ip -n far address add 10.0.0.4/24 dev far0
        ip -n far link set far0 up
        ip -n far neighbour add {TARGET} lladdr 02:00:00:00:00:99 dev far0
        ip link set bond9 up
        ovs-vsctl add-port br0 bond9
        wait_for 60 eval '[[ $(ip link show leg0) == *"state UP"* ]]'
    """
    with changed(host, bond, "ovs-vsctl del-port bond9; for link in bond9 leg0 leg1; do ip link del $link; done"):
        host.sh(install(HARDWARE, "far"))
        assert host.sh("tc qdisc show").out.count("ingress_block") >= 2
        ufid, _ = ovs_flow(host, HARDWARE)
        _, report = check(host)
    found = flow(report, ufid)
    assert (found["in_port"], found["orphaned"]) == ("bond9", False)


def test_a_filter_on_a_device_that_ovs_does_not_own_is_an_orphan(host):
    leftover = f"""
        tc qdisc add dev p0 ingress
        tc filter add dev p0 ingress protocol ip flower dst_ip 192.0.2.1 action drop cookie {COOKIE}
    """
    with changed(host, leftover, "tc qdisc del dev p0 ingress"):
        assert COOKIE_UFID not in host.sh("ovs-appctl dpctl/dump-flows -m").out
        status, report = check(host)
    assert status == 1
    found = flow(report, COOKIE_UFID)
    assert (found["in_port"], found["orphaned"]) == ("p0", True)
    assert "orphan" in found["cause"]["id"]


def test_churn_raises_no_false_orphan(host):
    churn = f"while [ ! -e /tmp/stop ]; do\n{send(TAP, 1)}{send(HARDWARE, 1)}ovs-appctl revalidator/purge; done"
    scans = """
from offload_checks.collect.scan import take_sample
seen = 0
while seen < 10:
    sample = take_sample()
    assert not sample.host.failures, sample.host.failures
    assert all(flow.match and not flow.orphaned for flow in sample.flows), sample.flows
    seen += bool(sample.flows)
print(seen)
"""
    with changed(host, f"({churn}; rm /tmp/stop) &", "touch /tmp/stop; wait_for 60 test ! -e /tmp/stop"):
        result = host.sh("cd /opt/inhw/src && /opt/inhw/venv/bin/python -", stdin=scans.encode(), timeout=300)
    assert result.out.strip() == "10"


def test_a_busy_host_gets_its_software_flows_diagnosed_and_churn_raises_no_alarm(host):
    host.sh(install(TAP))
    ufid = ovs_flow(host, TAP)[0]
    with crowded(host):
        _, report = check(host, "--interval 0")
        _, towards = check(host, "--interval 0 --port pf0vf1")
        churn = host.sh(f"{FLOWS} churn 20 pf0vf1 pf0vf0 &> /tmp/churn.log & echo $!").out.strip()
        _, churning = check(host, "")
        host.sh(f"kill {churn}")
    assert report["summary"]["flows"] == {"total": CROWD + 1, "hardware": CROWD, "software": 1, "unknown": 0}
    assert len(report["flows"]) == 21
    assert (towards["summary"]["flows"]["total"], towards["causes"]) == (CROWD * 9 // 10, [])  # every tenth drops
    described = flow(report, ufid)
    assert (described["actions"], described["cause"]["id"]) == ("tap0", "port-off-eswitch")
    assert f"udp(dst={TAP})" in described["match"]
    assert CROWD <= churning["summary"]["flows"]["hardware"] <= CROWD + 40
    assert (churning["causes"][0]["flows"], len(churning["causes"]), churning["findings"]) == (1, 1, [])


# Deletes a priority that is ahead of the crowd's just when the dump is under way, which no command can time.
TORN = """
import subprocess
from offload_checks.tc import dump, hooks
from switchdev import netlink
ahead = "dev pf0vf0 ingress priority 50 protocol ipv6 flower".split()
subprocess.run(["tc", "filter", "add", *ahead, "action", "drop"], check=True)
hook = next(hook for hook in hooks.find_hooks(*dump.read_qdiscs(), ()) if hook.port == "pf0vf0")
real, sizes = netlink.datagrams, []
def datagrams(*arguments, **options):
    sizes.append(0)
    for datagram in real(*arguments, **options):
        if sizes == [0]:
            subprocess.run(["tc", "filter", "del", *ahead], check=True)
        sizes[-1] += len(datagram)
        yield datagram
netlink.datagrams = datagrams
print([len(dump.read_filters(hook).flows), sizes[0], sizes[-1]])
"""


def test_a_dump_that_the_kernel_cuts_short_is_taken_again(host):
    host.write("/tmp/torn.py", TORN)
    with crowded(host):
        found, first_dump, last_dump = host.json("/opt/inhw/venv/bin/python /tmp/torn.py")
    assert (found, first_dump < last_dump / 2) == (CROWD, True)


def start_trace(seconds):
    return f"""
        inhw check --json --trace {seconds} > /tmp/traced &
        tracer=$!
        wait_for 120 eval 'grep -qsx 1 {INSTANCES}/inhw-*-$tracer-*/events/netlink/netlink_extack/enable'
    """


def test_trace_gives_the_drivers_refusal_and_the_openflow_rule(host):
    # Stopped, the command cannot reach the end of its trace before the flow is installed.
    script = start_trace(6) + f"kill -STOP $tracer\n{install(TAP)}{send(TAP, 20)}"
    script += """
        ufid=$(ovs-appctl dpctl/dump-flows -m | grep -o 'ufid:[0-9a-f-]*')
        wait_for 60 eval '[[ $(ovs-appctl ofproto/detrace $ufid) == *actions=* ]]'
        kill -CONT $tracer
        wait $tracer || cat /tmp/traced
    """
    report = host.json(script, timeout=300)
    assert any("devices are not on same switch HW" in each["message"] for each in report["trace"]), report
    assert f"tp_dst={TAP}" in " ".join(flow(report, ovs_flow(host, TAP)[0])["openflow"])
    assert host.sh(f"ls {INSTANCES}").out == ""


def test_a_trace_instance_outlives_neither_a_signal_nor_the_next_check(host):
    stopped = host.sh(start_trace(600) + f"kill -TERM $tracer; wait $tracer || echo $?; ls {INSTANCES}")
    assert stopped.out.split() == ["143"]
    # A check sweeps what a killed run left, but not the instance of one that is running.
    script = f"mkdir {INSTANCES}/theirs\n" + start_trace(600) + "killed=$tracer\n" + start_trace(600)
    script += f"ls {INSTANCES} | wc -l; kill -KILL $killed; kill -HUP $tracer; wait; ls {INSTANCES} | wc -l\n"
    script += f"inhw check --interval 0 > /dev/null; ls {INSTANCES}; rmdir {INSTANCES}/theirs"
    assert host.sh(script, timeout=300).out.split() == ["3", "2", "theirs"]


def test_without_root(host):
    result = host.sh("setpriv --reuid 65534 --regid 65534 --clear-groups inhw check", check=False)
    assert (result.rc, result.out) == (3, "")
    [message] = result.err.splitlines()
    assert "sudo inhw check" in message


def test_with_ovs_hung_tc_is_still_shown(host):
    host.sh(install(HARDWARE))
    vswitchd = "$(cat /run/openvswitch/ovs-vswitchd.pid)"
    with changed(host, f"kill -STOP {vswitchd}", f"kill -CONT {vswitchd}"):
        result = host.sh("inhw check", check=False)
    assert result.rc == 3
    [message] = result.err.splitlines()
    assert "ovs-vswitchd" in message
    assert "Flows (incomplete): 1 in hardware" in result.out


def test_without_ovs(host):
    host.sh("systemctl stop openvswitch-switch ovs-vswitchd ovsdb-server")
    try:
        result = host.sh("inhw check --json --interval 0", check=False)
    finally:
        host.sh("systemctl start openvswitch-switch")
    assert result.rc == 3
    [message] = result.err.splitlines()
    assert "not running" in message
    report = json.loads(result.out)
    assert (report["status"], report["sources"]["tc"]["ok"], report["sources"]["ovsdb"]["ok"]) == ("blind", True, False)


def test_a_filter_left_after_offload_was_turned_off_is_an_orphan(host):
    host.sh("ovs-ofctl add-flow br0 udp,tp_dst=1,actions=output:pf0vf1\n" + install(HARDWARE))
    host.sh("ovs-vsctl set Open_vSwitch . other_config:hw-offload=false")
    _, report = check(host)
    assert not flow(report, ovs_flow(host, HARDWARE)[0])["orphaned"], "OVS goes on offloading until it restarts"

    host.sh(f"""
        systemctl restart openvswitch-switch
        wait_for 120 eval '[[ $(ovs-appctl dpctl/show) == *vxlan_sys_4789* ]]'
        tc qdisc replace dev vxlan_sys_4789 ingress
        tc filter add dev vxlan_sys_4789 ingress priority 900 protocol ip flower action drop cookie {COOKIE}
    """)
    assert host.sh("ovs-appctl dpctl/dump-flows type=tc").out == ""
    status, report = check(host)
    assert status == 1
    assert flow(report, COOKIE_UFID)["orphaned"]
    assert [finding["id"] for finding in report["findings"]] == ["offload-off"]
