"""inhw.service under systemd, scraped by Prometheus.

An alert takes minutes, so the classes keep their traffic running while other tests pass the time.
"""

import functools
import itertools
import json
import re
from pathlib import Path

import pytest

from tests.lab.service_rig import CONFIG, HOST, MONITORING, QUICK, RECEIVER, Rig

DASHBOARD = json.loads((Path(__file__).parents[2] / "monitoring/dashboard.json").read_text())
TRAFFIC_ALERTS = 'ALERTS{alertname=~"InhwSoftwareTrafficHigh|InhwOffloadRatioDropped"}'
SEND_ARP = """
import socket, time
link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
link.bind(("nic", 0))
mac = link.getsockname()[4]
ask = bytes.fromhex("08060001080006040001") + mac + socket.inet_aton("192.0.2.11") + bytes(6)
while True:
    for _ in range(10):
        link.send(b"\\xff" * 6 + mac + ask + socket.inet_aton("192.0.2.99"))
    time.sleep(0.1)
"""
READ_FOOTPRINT = """
cd /proc/$(systemctl show inhw -p MainPID --value)
for _ in {1..30}; do
    files=(fd/*)
    [[ $(< status) =~ RssAnon:[[:space:]]+([0-9]+) ]]
    echo ${#files[@]} ${BASH_REMATCH[1]}
    sleep 0.1
done
"""
WATCH_TOP = """
import os, pty, re, sys, termios
pid, terminal = pty.fork()
if not pid:
    termios.tcsetwinsize(0, (40, 150))
    os.execvpe("inhw", ["inhw", "top", "--interval", "1"], os.environ | {"TERM": "xterm"})
seen = b""
while not re.search(rb"unsupported-action +sample", seen):
    seen += os.read(terminal, 65536)
os.write(terminal, b"q")
while b"\\x1b[?1049l" not in seen:
    seen += os.read(terminal, 65536)
status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
sys.stdout.buffer.write(seen)
assert termios.tcgetattr(terminal)[3] & termios.ECHO
sys.exit(status)
"""


def stream(vm, rate, count=10**7):
    return f"send_udp vm{vm} {RECEIVER} {count} {rate}"


def hardware_share(packets):
    return packets["hardware"] / sum(packets.values())


@pytest.fixture(scope="module")
def rig(hv):
    return Rig(hv)


@pytest.fixture(scope="module")
def prometheus(rig):
    rig.start_prometheus()


@pytest.fixture
def vm1_in_software(rig):
    """tc can't set a packet's mark."""
    rule = f"in_port={rig.reps[1]},udp"
    with rig.changed(
        f"ovs-ofctl add-flow br0 '{rule},actions=load:1->NXM_NX_PKT_MARK[],normal'", f"ovs-ofctl del-flows br0 {rule}"
    ):
        yield


def open_hardware_flow(rig):
    """Until a flow is installed its packets really are software, and under emulation that takes a while."""
    rig.hv.until(f"{stream(0, 0, 1)}; tc filter show dev {rig.reps[0]} ingress | grep -w in_hw")


@pytest.mark.core
def test_a_known_mix_reads_as_its_ratio(rig, vm1_in_software):
    open_hardware_flow(rig)
    with rig.running(stream(0, 350), stream(1, 150)):
        rig.wait_for_scrape(lambda scrape: scrape.values("inhw_offload_ratio") == [pytest.approx(0.7, abs=0.02)])
        scrape = rig.wait_for_scans(1)
    assert scrape.values("inhw_port_info", port=rig.reps[0], pf=rig.hv.pf0, vf="0", vm="web", bridge="br0") == [1]
    assert scrape.values("inhw_flows", place="hardware") == scrape.values("inhw_flows", place="software") == [1]


@pytest.mark.core
def test_a_port_that_left_its_bridge_is_put_back(rig):
    rig.hv.sh(f"ovs-vsctl del-port {rig.spares[0]}")
    # Under the minute after which the service would look without an event.
    rig.hv.until(f"ovs-vsctl port-to-br {rig.spares[0]} | grep -x br1", timeout=50)


@pytest.mark.core
def test_promtool_accepts_the_metrics(rig):
    result = rig.hv.sh("curl -fsS 127.0.0.1:9947/metrics | promtool check metrics")
    assert result.out + result.err == ""


def test_prometheus_records_a_mix_with_a_drop_rule_as_its_ratio(rig, prometheus, vm1_in_software):
    """Only the flow's own counter tells that what the NIC drops is in hardware."""
    rule = f"in_port={rig.reps[0]},udp"
    with rig.changed(f"ovs-ofctl add-flow br0 {rule},actions=drop", f"ovs-ofctl del-flows br0 {rule}"):
        open_hardware_flow(rig)
        with rig.running(stream(0, 350), stream(1, 150)):
            rig.hv.sh(f"cd {MONITORING}; promtool check config prometheus.example.yml; promtool test rules tests/*")
            rig.wait_for_scans(2)
            ratios = [rig.wait_for_scans(1).total("inhw_offload_ratio") for _ in range(4)]
            print(ratios)
            assert ratios == pytest.approx([0.7] * 4, abs=0.04)
            rig.wait_for_query("abs(instance:inhw_offload:ratio_rate1m - 0.7) <= 0.02")


def test_flows_that_live_between_two_scans_are_counted(rig, vm1_in_software):
    expired = 'test -z "$(ovs-appctl dpctl/dump-flows | grep 0x0800)"'
    with rig.changed(
        "ovs-vsctl set Open_vSwitch . other_config:max-idle=2500",
        "ovs-vsctl remove Open_vSwitch . other_config max-idle",
    ):
        rig.hv.until(expired)
        rig.reload(HOST + "[metrics]\ninterval = 1\ncpu_share = 0.001\n")
        before = rig.wait_for_scrape(lambda scrape: scrape.total("inhw_scan_interval_seconds") > 60)
        for _ in range(2):
            open_hardware_flow(rig)
            rig.hv.sh(f"{stream(0, 350, 2100)} & {stream(1, 150, 900)}; wait $!")
            rig.hv.until(expired)
        packets = rig.packets_since(before, 6000)
        after = rig.scrape()
        rig.reload(QUICK)
    assert hardware_share(packets) == pytest.approx(0.7, abs=0.02), packets
    assert after.values("inhw_scans_total") == before.values("inhw_scans_total")
    assert after.values("inhw_scan_interval_stretched") == [1]
    assert not any(after.values("inhw_source_stale"))


def test_a_slow_path_that_drops_most_packets_is_not_healthy(rig, vm1_in_software):
    open_hardware_flow(rig)
    before = rig.scrape()
    with rig.hv.firmware(slow_path_keep_percent=5):
        rig.hv.sh(f"{stream(0, 100, 400)} & {stream(1, 900, 3600)}; wait $!")
    packets = rig.packets_since(before, 4000)
    assert hardware_share(packets) == pytest.approx(0.1, abs=0.02), packets
    assert packets["unaccounted"] > 3000


class TestWhileArpAndFloodsRun:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def floods(cls, rig, prometheus):
        rig.hv.write("/run/send_arp.py", SEND_ARP)
        with rig.running("ip netns exec vm1 python3 -IS /run/send_arp.py", "send_udp vm0 192.0.2.255 10000000 120"):
            yield

    def test_tc_offload_is_turned_on_again(self, rig):
        rig.hv.sh(f"ethtool -K {rig.spares[0]} hw-tc-offload off")
        rig.hv.until(f"ethtool -k {rig.spares[0]} | grep 'hw-tc-offload: on'", timeout=50)

    def test_a_representor_that_came_back_is_set_up(self, rig):
        rig.hv.sh(
            """
            # The lock keeps the service from making the VFs itself.
            exec 9> /run/inhw/change.lock; flock 9
            for count in 0 2; do echo $count > /sys/bus/pci/devices/$LAB_PF1/sriov_numvfs; done
            udevadm settle
            """
        )
        for vf in (0, 1):
            rig.hv.until(f"ip link show $(rep $LAB_PF1 {vf}) | grep '[<,]UP.*master ovs-system'", timeout=120)
        rig.wait_for_scrape(lambda scrape: scrape.values("inhw_drift_steps") == [0, 0])

    def test_it_backs_off_from_a_tool_that_undoes_its_repair(self, rig):
        port, mark = rig.spares[1], len(rig.log())

        def undo():
            """Gives whether the service backed off, once it has done that or repaired."""
            repairs = rig.scrape().total("inhw_repairs_total")
            rig.hv.sh(f"ethtool -K {port} hw-tc-offload off")
            scrape = rig.wait_for_scrape(
                lambda scrape: (
                    scrape.total("inhw_repairs_total") > repairs
                    or scrape.values("inhw_drift_info", target=port, state="backed-off")
                )
            )
            return scrape.total("inhw_repairs_total") == repairs

        assert [undo() for _ in range(3)] == [False] * 3
        # On a slow machine a pause may be over before the drift is seen, but each is twice the last.
        assert any(undo() for _ in range(3))
        assert rig.logged_since(mark, f"drift: {port}: turn hw-tc-offload on. Backing off")
        rig.hv.sh(f"ethtool -K {port} hw-tc-offload on")

    def test_they_fire_nothing(self, rig):
        """An alert is pending from the first evaluation that meets its condition."""
        busy = 'sum(instance_cause:inhw_software_packets:rate{expected="true"}) > 100'
        rig.wait_for_query(f"count_over_time(({busy})[45s:15s]) >= 3 and on () absent_over_time({TRAFFIC_ALERTS}[45s])")


def test_it_outlives_restarts_and_a_hang_of_ovs(rig, prometheus, request):
    request.addfinalizer(rig.pin_receiver)  # a restart forgets it
    scrapes = [rig.scrape()]

    def at_rest():
        """A scan holds sockets and buffers for a moment, so the lowest of many readings is what the service keeps."""
        rig.wait_until_healthy()
        scrapes.append(rig.wait_for_scans(1))
        readings = rig.hv.sh(READ_FOOTPRINT).out.splitlines()
        return [min(map(int, column)) for column in zip(*map(str.split, readings), strict=True)]

    with rig.running(stream(0, 50)):
        for restart in range(8):
            rig.hv.sh("systemctl reset-failed 'ov*'; systemctl restart ovsdb-server ovs-vswitchd", timeout=300)
            scrapes.append(rig.scrape())
            if restart == 2:
                files, kilobytes = at_rest()

        rig.wait_for_scans(2)
        mark, pid = len(rig.log()), "$(cat /run/openvswitch/ovs-vswitchd.pid)"
        with rig.changed(f"kill -STOP {pid}", f"kill -CONT {pid}"):
            stale = rig.wait_for_scrape(lambda scrape: scrape.total("inhw_source_stale", source="datapath_flows"))
            blind = rig.wait_for_scrape(lambda scrape: not scrape.values("inhw_flows"))
            health = rig.hv.sh("curl -s -w '%{http_code}' 127.0.0.1:9947/healthz").out
            rig.packets_since(blind, 50)
        scrapes += [stale, blind]
        files_now, kilobytes_now = at_rest()

    assert stale.values("inhw_source_success", source="datapath_flows") == [0]
    assert stale.values("inhw_source_stale", source="counters") == [0]
    assert "ovs-vswitchd did not answer" in health and health.endswith("503")
    lines = rig.logged_since(mark, "cannot read datapath_flows: ovs-vswitchd did not answer")
    assert [line.split()[0] for line in lines] == ["cannot", "resolved:"]
    assert len({scrape.total("process_start_time_seconds") for scrape in scrapes}) == 1
    for earlier, later in itertools.pairwise(scrapes):
        counters = later.counters()
        assert not {key for key, count in earlier.counters().items() if counters[key] < count}
    assert rig.query('up{job="inhw"} == 1')
    assert not rig.query("resets(inhw_port_packets_total[1h]) > 0")
    assert not rig.logged_since(0, "Traceback")
    print(f"open files: {files}, then {files_now}; anonymous memory: {kilobytes} kB, then {kilobytes_now} kB")
    assert files_now <= files
    # Python takes memory from the system a megabyte at a time.
    assert kilobytes_now - kilobytes < 2048


class TestWhileSflowIsOn:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def sflow(cls, rig, prometheus):
        """Gives the length of the log before."""
        open_hardware_flow(rig)
        with rig.running(stream(0, 300)):
            before = len(rig.log())
            rig.hv.sh(
                "ovs-vsctl --id=@s create sFlow agent=lo 'target=\"127.0.0.1:6343\"' sampling=1000 "
                "-- set Bridge br0 sflow=@s"
            )
            yield before
        rig.hv.sh("ovs-vsctl clear Bridge br0 sflow")

    def test_top_shows_the_vm_and_the_cause(self, rig):
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", rig.hv.sh("python3 -IS -", stdin=WATCH_TOP).out)
        assert re.search(rf"{rig.reps[0]} +representor +web +\d", text), text
        assert re.search(r"^web +[\d.]+%", text, re.M), text
        frame = rig.hv.json("inhw top --json --count 1 --interval 0.5", check=False)
        assert (frame["status"], [each["vm"] for each in frame["vms"]]) == ("finding", ["web"])

    def test_top_ends_with_its_verdict_when_its_reader_leaves(self, rig):
        done = rig.hv.sh("inhw top --interval 0.5 | head -n 1", check=False)
        assert (done.rc, done.err) == (1, "")

    @pytest.mark.parametrize(
        ("config", "reason"),
        [
            (QUICK + "intervall = 5\n", "intervall"),
            (QUICK.replace("0000:01:00.1", "0000:09:00.0"), "0000:09:00.0"),
            (QUICK + 'listen = "127.0.0.1:9090"\n', "Address already in use"),
        ],
        ids=["invalid", "for-another-host", "port-in-use"],
    )
    def test_a_bad_config_leaves_the_old_one_running(self, rig, config, reason):
        line = rig.reload(config)
        assert line.startswith("reload refused") and reason in line
        scrape = rig.scrape()
        assert scrape.values("inhw_config_last_reload_successful") == [0]
        assert scrape.values("inhw_config_interval_seconds") == [4]

    def test_disruptive_drift_is_reported_and_left(self, rig):
        assert rig.reload(QUICK.replace("vfs = 3", "vfs = 4")).startswith("reloaded")
        scrape = rig.wait_for_scrape(lambda scrape: scrape.total("inhw_drift_steps", disruptive="true"))
        assert scrape.values("inhw_config_last_reload_successful") == [1]
        rig.wait_for_scans(2)
        assert rig.hv.read(f"/sys/bus/pci/devices/{rig.hv.pf0}/sriov_numvfs") == "3\n"
        rig.reload(QUICK)

    def test_a_start_that_cannot_work_ends_with_one_message(self, rig):
        rig.hv.write("/run/bad.toml", "[metrics]\ninterval = 0\n")
        for config, message in ((CONFIG, "cannot listen on 127.0.0.1:9947"), ("/run/bad.toml", "metrics.interval")):
            result = rig.hv.sh(f"inhw run --config {config}", check=False)
            assert result.rc == 2 and message in result.err and len(result.err.splitlines()) == 1, result

    def test_every_dashboard_query_returns_data(self, rig):
        rig.wait_for_query('instance_cause:inhw_software_packets:rate{cause="unsupported-action"} > 100')
        rig.wait_for_query(f'port:inhw_offload:ratio_rate1m{{port="{rig.reps[0]}"}}')
        chosen = {
            "instance": "127.0.0.1:9947",
            "port": rig.reps[0],
            "cause": "unsupported-action",
            "__rate_interval": "1m",
        }

        def query(expression):
            return rig.query(re.sub(r"\$(\w+)", lambda variable: chosen[variable[1]], expression))

        for variable in DASHBOARD["templating"]["list"][1:]:
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert chosen[variable["name"]] in {series["metric"][label] for series in query(selector)}
        queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
        assert queries
        with rig.running("send_udp vm1 192.0.2.255 10000000 5"):  # for the ratio towards the chosen port
            for expression in queries:
                rig.wait(functools.partial(query, expression), timeout=45)

    def test_the_alert_fires_with_its_cause_and_clears(self, rig, sflow):
        mark = sflow
        rig.wait_for_query('ALERTS{alertname="InhwSoftwareTrafficHigh", alertstate="firing"}')
        alerts = rig.hv.json("curl -fsS 127.0.0.1:9090/api/v1/alerts")["data"]["alerts"]
        (alert,) = [each for each in alerts if each["labels"]["alertname"] == "InhwSoftwareTrafficHigh"]
        assert alert["labels"]["cause"] == "unsupported-action"
        assert rig.reps[0] in alert["annotations"]["description"]

        rig.hv.sh("ovs-vsctl clear Bridge br0 sflow")
        rig.wait_for_query(f"absent({TRAFFIC_ALERTS})")
        rig.wait(lambda: rig.logged_since(mark, "fallback ended: unsupported-action"))
        started, _ = rig.logged_since(mark, ": unsupported-action,")
        assert started.startswith("fallback started") and "sample(" in started


def test_a_reload_turns_tls_on(rig):
    rig.hv.sh(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost "
        "-keyout /etc/inhw/tls.key -out /etc/inhw/tls.crt"
    )
    rig.reload(HOST + '[metrics]\ninterval = 1\ntls_cert = "/etc/inhw/tls.crt"\ntls_key = "/etc/inhw/tls.key"\n')
    assert rig.hv.sh("curl -fsS 127.0.0.1:9947/metrics", check=False).rc != 0
    with rig.running(stream(0, 100)):
        rig.hv.until("curl -fsS --cacert /etc/inhw/tls.crt https://localhost:9947/metrics | grep '^inhw_offload_ratio'")
    rig.reload(QUICK)


def test_without_a_config_it_only_observes(rig):
    assert "observing only" in rig.reload(None)
    port = rig.spares[0]
    rig.hv.sh(f"ovs-vsctl del-port {port}")
    rig.wait_for_scrape(lambda scrape: scrape.values("inhw_port_info", port=port, bridge=""))
    scrape = rig.wait_for_scans(1)
    assert rig.hv.sh(f"ovs-vsctl port-to-br {port}", check=False).rc != 0
    assert (scrape.values("inhw_config_loaded"), scrape.values("inhw_drift_steps")) == ([0], [])
    rig.reload(QUICK)
    rig.hv.until(f"ovs-vsctl port-to-br {port}")
    rig.wait_for_scrape(lambda scrape: scrape.values("inhw_drift_steps") == [0, 0])


def test_stopping_it_leaves_forwarding_alone(rig):
    setup = "ovs-vsctl show; devlink port show; ovs-ofctl --no-stats dump-flows br0"
    open_hardware_flow(rig)
    with rig.running(stream(0, 100)):
        before = rig.hv.sh(setup).out
        rig.hv.sh("systemctl stop inhw")
        assert rig.hv.sh(setup).out == before
        packets = int(rig.hv.sh(f"hw_packets {rig.reps[0]}").out)
        rig.hv.until(f"(($(hw_packets {rig.reps[0]}) > {packets} + 100))")
    ending = rig.hv.sh("systemctl show inhw -p Result -p NRestarts -p ExecMainStatus").out
    assert set(ending.split()) == {"Result=success", "NRestarts=0", "ExecMainStatus=0"}
