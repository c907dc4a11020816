"""From samples to the text that Prometheus reads, on a host whose traffic the test sets."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from agent.daemon import host_jobs, scan_jobs
from agent.daemon.catalog import METRICS
from agent.daemon.digest import FlowRates, PortCause
from agent.daemon.fallbacks import FallbackLog
from agent.daemon.metrics import exposition
from agent.daemon.state import Drift, Expiring, SharedState, State, VmMetrics
from agent.daemon.traffic import account_between_scans, add_traffic
from agent.daemon.urgency import Urgency
from agent.reports.top import screen
from offload_checks.analysis.acceptance import Policy
from offload_checks.analysis.accounting import FlowTally, Paths
from offload_checks.analysis.assessment import assess
from offload_checks.model.flows import Flow
from offload_checks.model.host import HostState
from offload_checks.model.sample import Counters, PortCounters, Sample, Source
from ovs_flows.errors import OvsUnavailable
from ovs_flows.model import Bridge, Interface, Port, Switch
from store.config import MetricsConfig
from store.config.findings import AcceptConfig
from store.leases import Guest, Ledger, NicReport
from switchdev.model import Eswitch, Function, Inventory, Link, Nic, Vf

ROOT = Path(__file__).parents[2]
PF = "0000:03:00.0"
MATCH = "recirc_id(0),in_port(vf0),eth(src=02:00:00:00:00:01,dst=02:00:00:00:00:02),eth_type(0x0800),ipv4(frag=no)"
SAMPLED = "sample(sample=10.0%,actions(userspace(pid=1,sFlow(vid=0,pcp=0,output=1),actions))),vf1"


class Host:
    """vf0 sends to vf1 through one flow in hardware and one that sFlow keeps out of it."""

    def __init__(self):
        self.now = self.cpu = self.hardware = self.software = self.scan_cost = 0
        self.vm, self.ports, self.failures = "web", ["vf0", "vf1"], {}
        self.observations = []
        self.functions = ()
        self.shared = SharedState(State(10, nics=("p0",)))
        self.settings = SimpleNamespace(metrics=MetricsConfig(), config=None)

    def state(self):
        vfs = tuple(Vf(n, f"0000:03:00.{n + 2}", representor=name) for n, name in enumerate(self.ports))
        nic = Nic(PF, uplink="p0", vfs=vfs, eswitch=Eswitch("switchdev", encap_mode="none"), tc_offload="off")
        nic = replace(nic, functions=self.functions)
        ports = (Port("vf0", (Interface("vf0", external_ids={"vm-id": self.vm}),)), Port("vf1", (Interface("vf1"),)))
        switch = Switch("3.5.0", {"hw-offload": "true"}, bridges=(Bridge("br0", ports),))
        inventory = Inventory((nic,), (Link("p0", 2, pci=PF),), {"p0": "off"})
        return HostState(inventory, None if "ovsdb" in self.failures else switch, failures=dict(self.failures))

    def counters(self, _host=None):
        total, slow = self.hardware + self.software, self.software
        ports = {
            "vf0": PortCounters("representor", 3, total, 100 * total, 0, slow, 100 * slow, 0),
            "vf1": PortCounters("representor", 4, 0, 0, total, 0, 0, slow),
            "p0": PortCounters("uplink", 2, 0, 0, 0, 0, 0, 0),
        }
        return Counters(self.now, {name: ports[name] for name in (*self.ports, "p0")})

    def sample(self, _previous=None, read_inventory=None):
        self.cpu += self.scan_cost
        flows = [
            Flow("1", "vf0", "hardware", "tc", self.hardware, self.hardware, 100 * self.hardware, handle=1),
            Flow("2", "vf0", "software", "ovs", self.software, None, 100 * self.software, 0, MATCH, SAMPLED),
        ]
        sources = {name: Source(0.1, self.failures.get(name)) for name in ("inventory", "ovsdb", "datapath_flows")}
        return Sample(self.state(), flows[:1] if self.failures else flows, self.counters(), sources, clock=self.now)

    def read(self, source, value):
        if source in self.failures:
            raise OvsUnavailable(self.failures[source])
        return value

    def run(self, seconds=10, hardware=700, software=300, scan=True):
        for _ in range(seconds // 10):
            self.now += 10
            self.hardware += 10 * hardware
            self.software += 10 * software
            for job in self.looks:
                job()
            if scan or self.scan.is_wanted_early(self.now):
                self.scan()
            self.read_counters()

    def series(self):
        families = text_string_to_metric_families(exposition(self.shared.state, self.now).decode())
        return [sample for family in families for sample in family.samples if sample.name.startswith("inhw_")]

    def values(self, name, **labels):
        return [each.value for each in self.series() if each.name == name and labels.items() <= each.labels.items()]


@pytest.fixture
def host(monkeypatch):
    host = Host()
    clock = SimpleNamespace(monotonic=lambda: host.now, thread_time=lambda: host.cpu, process_time=lambda: host.cpu)
    monkeypatch.setattr(scan_jobs, "time", clock)
    monkeypatch.setattr(scan_jobs, "take_sample", host.sample)
    monkeypatch.setattr(scan_jobs, "read_counters", host.counters)
    monkeypatch.setattr(host_jobs, "time", clock)
    monkeypatch.setattr(host_jobs, "read_switch", lambda _: host.read("ovsdb", host.state().switch))
    monkeypatch.setattr(host_jobs.Vswitchd, "ports", lambda _: host.read("datapath", ()))
    urgency, inventory = Urgency(), SimpleNamespace(read=lambda: host.state().inventory)
    host.scan = scan_jobs.Scanner(host.shared, host.settings, inventory, urgency, host.observations.append)
    host.read_counters = scan_jobs.CounterReader(host.shared, urgency)
    host.looks = (
        host_jobs.NicReader(host.shared, inventory, urgency.source_returned),
        host_jobs.SwitchReader(host.shared, urgency.source_returned),
    )
    host.run(hardware=0, software=0)
    return host


def test_a_mix_is_counted_by_path_and_cause(host):
    host.run(20)
    assert host.values("inhw_offload_ratio") == host.values("inhw_port_offload_ratio") == [0.7]
    assert host.values("inhw_port_packets_total", port="vf0") == [14000, 6000, 0]
    assert host.values("inhw_port_out_packets_total", port="vf1") == [14000, 6000]
    assert host.values("inhw_port_out_offload_ratio", port="vf1") == [0.7]
    assert host.values("inhw_port_bytes_total", port="vf0", path="software") == [600000]
    assert host.values("inhw_software_packets_total", cause="unsupported-action", expected="false") == [6000]
    assert host.values("inhw_scan_software_packet_rate", port="vf0") == [300]
    assert host.values("inhw_port_info", port="vf0", role="representor", bridge="br0", pf=PF, vf="0", vm="web") == [1]
    assert host.values("inhw_eswitch_configured", pf=PF) == host.values("inhw_eswitch_mode", mode="switchdev") == [1]
    assert host.shared.state.problems(host.now) == []


def test_no_traffic_is_no_ratio(host):
    host.run()
    host.run(hardware=0, software=0)
    assert host.values("inhw_offload_ratio") == []
    assert host.values("inhw_scan_software_packet_rate") == [0]


def test_stale_gauges_are_withdrawn_while_port_counters_go_on(host):
    host.run()
    host.failures = {"ovsdb": "not running", "datapath_flows": "not running"}
    host.run()
    assert host.values("inhw_flows", place="software") == [1]
    assert host.values("inhw_source_success", source="ovsdb") == host.values("inhw_source_stale", source="ovsdb") == [0]
    assert "ovsdb: not running" in host.shared.state.problems(host.now)
    host.run(40)
    assert host.values("inhw_flows") == host.values("inhw_scan_software_packet_rate") == []
    assert host.values("inhw_source_stale", source="ovsdb") == [1]
    assert host.values("inhw_source_age_seconds", source="ovsdb") == [50]
    assert host.values("inhw_offload_ratio") == [0.7]
    assert host.values("inhw_port_info", vm="web") == [1]


def test_staleness_follows_a_stretched_interval(host):
    host.run()
    host.scan_cost = 6
    host.run()
    (interval,) = host.values("inhw_scan_interval_seconds")
    assert interval >= 120
    assert host.values("inhw_scan_interval_stretched") == [1]
    host.run(int(interval), scan=False)
    assert not any(host.values("inhw_source_stale"))
    assert host.values("inhw_source_age_seconds", source="counters") == [0]
    host.run(3 * int(interval), scan=False)
    assert host.values("inhw_source_stale", source="scan") == [1]
    assert host.values("inhw_source_stale", source="inventory") == [0]


@pytest.fixture
def stretched(host):
    """All is in hardware, and the next scan is minutes away."""
    host.scan_cost = 6
    host.run(software=0)
    host.observations.clear()
    return host


@pytest.mark.parametrize("source", ["ovsdb", "datapath"])
def test_a_stopped_ovs_shows_between_rare_scans_and_its_return_brings_one_forward(stretched, source):
    host = stretched
    host.failures = {source: "not running"}
    host.run(software=0, scan=False)
    assert host.shared.state.problems(host.now) == [f"{source}: not running"]
    host.run(40, software=0, scan=False)
    assert host.values("inhw_source_stale", source=source) == [1]
    assert host.values("inhw_flows") == host.values("inhw_doctor_findings") == host.observations == []
    host.failures = {}
    host.run(software=0, scan=False)
    assert host.values("inhw_flows", place="hardware") == [1]


def test_a_lasting_change_in_software_packets_brings_one_scan_forward(stretched):
    stretched.run(90, scan=False)
    assert [list(each.fallbacks) for each in stretched.observations] == [["unsupported-action"]]
    assert stretched.observations[0].fallbacks["unsupported-action"].rate == 300
    stretched.run(90, software=0, scan=False)
    assert len(stretched.observations) == 2


def test_a_slow_read_is_overruled_only_in_the_parts_that_were_read_since():
    state = State(10).with_host(HostState(switch=Switch("new")), began=2)
    state = state.with_host(HostState(Inventory(), Switch("old")), began=1)
    assert state.host == HostState(Inventory(), Switch("new"))


def test_bursts_and_trickles_bring_no_scan_forward(stretched):
    for software in (5000, 0, 5000, 0, 15, 15, 15):
        stretched.run(software=software, scan=False)
    assert stretched.observations == []


def test_a_vanished_port_keeps_its_counters_for_a_while(host):
    host.run()
    host.ports = ["vf1"]
    host.run(280, 0, 0)
    assert host.values("inhw_port_packets_total", port="vf0", path="hardware") == [7000]
    host.run(40, 0, 0)
    assert not [each for each in host.series() if each.labels.get("port") == "vf0"]


@given(st.lists(st.tuples(st.integers(1, 2), *[st.integers(0, 2**32)] * 3), min_size=2, max_size=8))
def test_no_reading_makes_a_counter_go_back(readings):
    samples = [
        Counters(clock, {"vf0": PortCounters("representor", index, total, total, sent, slow, slow, 0)})
        for clock, (index, total, slow, sent) in enumerate(readings)
    ]
    totals, before = {}, [0] * 6
    for earlier, later in zip(samples, samples[1:]):
        totals = add_traffic(totals, account_between_scans(earlier, later, {"vf0": FlowTally(50)}), later.clock)
        now = [*vars(totals["vf0"].packets).values(), *vars(totals["vf0"].bytes).values()]
        assert all(new >= old for new, old in zip(now, before))
        before = now


def test_an_old_scan_does_not_vouch_for_a_port_that_has_since_fallen_back():
    before = Counters(0, {"vf0": PortCounters("representor", 1, 0, 0, 0, 0, 0, 0)})
    after = Counters(1, {"vf0": PortCounters("representor", 1, 1000, 0, 0, 100, 0, 0)})
    assert account_between_scans(before, after, {"vf0": FlowTally(1000)})["vf0"].packets == Paths(0, 100, 900)


def test_any_text_is_a_label(host):
    host.vm = 'a"b\\c\nd\udcff'
    host.run()
    assert host.values("inhw_port_info", vm='a"b\\c\nd\\udcff') == [1]


def test_a_fallback_and_a_failure_are_logged_once_each_way(host, caplog):
    caplog.set_level(logging.INFO)
    host.run(30)
    host.run(software=0)
    host.run()
    host.failures = {"datapath_flows": "hung"}
    host.run(30)
    host.failures = {}
    host.run(50, software=0)
    assert [message.split(",")[0] for message in caplog.messages] == [
        "fallback started: unsupported-action",
        "cannot read datapath_flows: hung",
        "resolved: cannot read datapath_flows: hung",
        "fallback ended: unsupported-action",
    ]


def test_the_recorder_is_told_of_each_open_fallback_and_of_a_scan_that_cannot_tell(host):
    host.observations.clear()
    for software in (300, 0, 0):
        host.run(software=software)
    host.failures = {"ovsdb": "stopped"}
    host.run()
    started, *later = (each.fallbacks for each in host.observations)
    assert [(cause, peak.rate, peak.port) for cause, peak in started.items()] == [("unsupported-action", 300, "vf0")]
    assert later == [{"unsupported-action": None}, {}, None]
    assert host.values("inhw_host_info", ovs="3.5.0", firmware="") == [1]


def test_the_last_packets_of_a_flow_that_was_deleted_are_no_second_fallback():
    def scan(cause):
        rates = FlowRates({PortCause("vf0", cause, False): 200})
        return {cause: peak and peak.rate for cause, peak in log.update(rates, 0).items()}

    log = FallbackLog()
    assert scan("dp-hash") == scan("unattributed") == {"dp-hash": 200}
    assert scan("unattributed") == {"dp-hash": None, "unattributed": 200}


def test_every_metric_is_exported_and_documented(host):
    host.functions = (Function(1, 0, "vf", 3, "vf1"),)
    host.run()
    assert host.values("inhw_port_function_info", port="vf1", function="c1pf0vf3") == [1]
    host.shared.change(lambda state: replace(state, drift=Expiring((Drift("port", "vf0", "pending"),), host.now)))
    ledger = Ledger(guests={"uuid": Guest("web", 1, nics={"52:54:00:00:00:50": NicReport()})})
    host.shared.change(lambda state: replace(state, vms=VmMetrics(True, ledger, {"0000:03:00.0": 1})))
    counts = replace(host.shared.state.flows.value, policy=Policy((AcceptConfig("dp-hash", "a reason"),)))
    host.shared.change(lambda state: replace(state, flows=Expiring(counts, host.now)))
    wanted = {name: (metric.kind, set(metric.labels)) for name, metric in METRICS.items()}
    assert {each.name: set(each.labels) for each in host.series()} == {name: n[1] for name, n in wanted.items()}
    rows = re.findall(r"^\| `(inhw_\w+)` \| (\w+) \|([^|]*)\|", (ROOT / "docs/metrics.md").read_text(), re.M)
    assert {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows} == wanted


def test_rules_and_dashboard_use_what_exists_and_each_alert_has_a_runbook_entry_and_a_test():
    rules = "".join(path.read_text() for path in (ROOT / "monitoring").glob("*.rules.yml"))
    used = rules + json.dumps(json.loads((ROOT / "monitoring/dashboard.json").read_text()))
    recorded, runbook = set(re.findall(r"record: (\S+)", rules)), (ROOT / "docs/alerts.md").read_text()
    assert set(re.findall(r"[\w:]*inhw_[\w:]+", used)) <= METRICS.keys() | recorded
    assert set(re.findall(r"^\| `(\w+:\S+)` \|", runbook, re.M)) == recorded
    tests = "".join(path.read_text() for path in (ROOT / "monitoring/tests").iterdir())
    alerts = set(re.findall(r"alert: (\w+)", rules))
    assert alerts == set(re.findall(r"^## (Inhw\w+)", runbook, re.M)) == set(re.findall(r"alertname: (\w+)", tests))


def test_top_shows_ports_vms_and_causes_in_any_height(host):
    host.vm = "web\x1b[2J"
    before = host.sample()
    host.run()
    report = assess(before, host.sample())
    lines = [" ".join(line.split()) for line in screen(report, 24)]
    assert "offload ratio 70.0%" in lines[0]
    assert r"vf0 representor web\x1b[2J 70.0% 700 300 0" in lines
    assert r"web\x1b[2J 70.0% 700 300 0 70.0% -" in lines
    assert lines[-1].startswith("300 vf0 unsupported-action sample(")
    assert all(len(screen(report, height)) <= height for height in range(15))
    assert screen(report, len(lines) - 1)[-1] == screen(report, 24)[-1]


def test_top_says_when_it_is_blind(host):
    host.failures = {"datapath_flows": "ovs-vswitchd did not answer"}
    assert "INCOMPLETE: ovs-vswitchd did not answer" in screen(assess(None, host.sample()), 24)[1]
