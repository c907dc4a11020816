"""Causes that the config accepts, and the floor."""

from dataclasses import replace

import pytest
from msgspec import structs

from agent.cli import run
from agent.daemon.digest import count_flows, software_packets
from agent.daemon.settings import Settings
from agent.options.shared import required_config
from agent.reports.check import report_json, report_lines
from offload_checks.analysis.acceptance import Policy
from offload_checks.analysis.assessment import assess
from offload_checks.model.sample import PortCounters
from store.config import parse
from store.config.findings import AcceptConfig
from store.errors import ConfigError
from tests.unit import doctor_hosts as make
from tests.unit.ovn_traffic import ESTABLISHED, LOGGED, TCP, UDP, A, B, Traffic
from tests.unit.test_daemon_metrics import host  # noqa: F401 (a fixture)

AUDIT = "the auditors want this log"
ACCEPT = f'[[accept]]\ncause = "controller-action"\nreason = "{AUDIT}"\n'


def accepting(cause, *ports):
    return Policy((AcceptConfig(cause, AUDIT, ports or None),))


def logged(from_a=150, from_b=50):
    traffic = Traffic()
    for port, to, rate in ((A, B, from_a), (B, A, from_b)):
        traffic.flow(port, 0, UDP, f"{LOGGED}ct(zone=2),recirc(0x1)", rate, layer="ovs")
        traffic.flow(port, 1, ESTABLISHED + UDP, "ct(zone=3),recirc(0x2)", rate).flow(port, 2, UDP, to, rate)
    return traffic


def alerting(report):
    """What the alert rules see."""
    packets = software_packets(report)
    return {(key.port, key.cause): count / report.seconds for key, count in packets.items() if not key.expected}


@pytest.mark.parametrize(
    ("policy", "left"),
    [
        (Policy(), {A: 150, B: 50}),
        (accepting("controller-action"), {}),
        (accepting("controller-action", "pf0vf*"), {}),
        (accepting("controller-action", A), {B: 50}),
        (accepting("controller-action", "pf0vf"), {A: 150, B: 50}),
        (accepting("dp-hash"), {A: 150, B: 50}),
        (Policy(floor=200), {A: 150, B: 50}),
        (Policy(floor=201), {}),
        (Policy(accepting("controller-action", A).accepted, floor=51), {}),
    ],
)
def test_check_and_the_metrics_agree_and_later_stages_go_with_their_cause(policy, left):
    report = logged().report(policy)
    assert alerting(report) == {(port, "controller-action"): rate for port, rate in left.items()}
    assert {each.flow.in_port for each in report.verdicts if not each.cause.expected} == left.keys()
    assert report.has_finding == bool(left)
    assert report.packets.ratio == 0


def test_an_accepted_cause_hides_no_other():
    report = logged().flow(A, 0, TCP, f"trunc(64),{B}", 7, layer="ovs").report(accepting("controller-action"))
    assert alerting(report) == {(A, "unsupported-action"): 7}


@pytest.mark.parametrize(("port", "finding"), [("genev_sys_6081", False), ("p0", False), (A, True)])
def test_a_tunnels_flows_are_accepted_by_the_uplink_that_the_alert_names(port, finding):
    traffic = Traffic().flow(A, 0, UDP, LOGGED + B, 150, layer="ovs")
    ports = {"genev_sys_6081": PortCounters("tunnel"), "p0": PortCounters("uplink")}
    before, after = (
        replace(
            sample,
            flows=[structs.replace(flow, in_port="genev_sys_6081") for flow in sample.flows],
            counters=replace(sample.counters, ports=ports),
        )
        for sample in map(traffic.sample, (0, 2))
    )
    assert assess(before, after, accepting("controller-action", port)).has_finding == finding


def test_the_report_says_why_it_is_no_finding():
    accepted, small = logged().report(accepting("controller-action")), logged().report(Policy(floor=500))
    assert f"  Accepted: {AUDIT}" in report_lines(accepted, False)
    assert any(line.endswith("(below the floor)") for line in report_lines(small, False))
    causes = (report_json(each, False)["causes"][0] for each in (accepted, small))
    assert [(each["expected"], each["accepted"], each["below_floor"]) for each in causes] == [
        (True, AUDIT, False),
        (True, None, True),
    ]


def test_one_sample_has_no_rate_to_hold_against_the_floor():
    assert assess(None, logged().sample(2), Policy(floor=10**6)).has_finding
    assert not assess(None, logged().sample(2), accepting("controller-action")).has_finding


@pytest.mark.parametrize("policy", [accepting("unattributed", A), Policy(floor=501)])
def test_packets_that_no_flow_carried(policy):
    traffic = Traffic()
    traffic.cpu[A] = 500
    assert alerting(traffic.report()) == {(A, "unattributed"): 500}
    assert (alerting(traffic.report(policy)), traffic.report(policy).has_finding) == ({}, False)


def test_no_floor_hides_an_orphan_or_a_fault_of_the_host_but_the_config_can_accept_each():
    orphaned = make.flows(make.healthy(), make.flow(1, A, B, orphaned=True))
    off = make.switch(make.healthy(), other_config={})
    for sample, name in ((orphaned, "orphaned-filter"), (off, "offload-off")):
        assert assess(make.earlier(sample), sample, Policy(floor=10**6)).has_finding
        report = assess(make.earlier(sample), sample, accepting(name))
        assert (report.has_finding, count_flows(report).orphaned) == (False, 0)
        assert f"  Accepted: {AUDIT}" in report_lines(report, False)


@pytest.fixture
def check(monkeypatch, tmp_path, capsys):
    """Runs the command on the host that logs, and gives its status and its standard error."""
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("agent.options.shared.DEFAULT_CONFIG", tmp_path / "config.toml")
    monkeypatch.setattr("offload_checks.collect.extack.sweep", lambda: None)
    monkeypatch.setattr("offload_checks.check.take_samples", lambda *_, **__: (logged().sample(0), logged().sample(2)))
    return lambda *arguments: (run(["check", *arguments]), capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("", 1),
        ("--floor 200", 1),
        ("--floor 250", 0),
        ("--floor -1", 2),
        ("--floor nan", 2),
        ("--floor 9 --interval 0", 2),
    ],
)
def test_the_floor_on_the_command_line(check, arguments, status):
    assert check(*arguments.split())[0] == status


@pytest.mark.parametrize(
    ("config", "arguments", "status"),
    [
        (ACCEPT, "", 0),
        (ACCEPT + f'ports = ["{A}"]', "", 1),
        (ACCEPT + f'ports = ["{A}", "{B}"]', "", 0),
        (ACCEPT + f'ports = "{A}"\n[check]\nfloor = 60', "", 0),
        (ACCEPT.replace("[[accept]]", "[accept]").replace("controller-action", " Controller-Action"), "", 0),
        ("[check]\nfloor = 250", "", 0),
        ("[check]\nfloor = 250", "--floor 0", 1),
    ],
)
def test_check_reads_the_config(check, tmp_path, config, arguments, status):
    (tmp_path / "config.toml").write_text(config)
    assert check(*arguments.split()) == (status, "")


def test_a_broken_config_accepts_nothing_and_stops_check_only_if_it_was_named(check, tmp_path):
    (tmp_path / "config.toml").write_text(ACCEPT + "[metrics]\nintervall = 5\n")
    status, errors = check()
    assert (status, "intervall" in errors, "without the config" in errors) == (1, True, True)
    assert check("--config", str(tmp_path / "config.toml"))[0] == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ACCEPT.replace("controller-action", "controller_actions"), "cause: .* Did you mean 'controller-action'"),
        (ACCEPT.replace("controller-action", "cpu-saturated"), "cause: `inhw check` reports nothing as"),
        (ACCEPT.replace("controller-action", "slow-path-drops"), "cause: .* packets are lost"),
        (ACCEPT.replace("cause =", "# "), "cause: missing"),
        (ACCEPT.replace("reason =", "# "), "reason: missing"),
        (ACCEPT.replace(AUDIT, " "), "reason: it is empty"),
        (ACCEPT + "ports = []", "ports: it is empty"),
        (ACCEPT + f'ports = ["{A}, {B}"]', "List each port by itself"),
        (ACCEPT + f'port = "{A}"', "Did you mean 'ports'"),
        ("[check]\nfloor = -1", "check.floor: .* out of range"),
    ],
)
def test_a_mistake_is_named_along_with_the_configs_others(tmp_path, config, message):
    (path := tmp_path / "config.toml").write_text(config + "\n[metrics]\ninterval = 0\n")
    with pytest.raises(ConfigError, match=message) as caught:
        required_config(path)
    assert len(caught.value.problems) == 2


def test_a_finding_is_accepted_under_the_name_that_check_gives_it():
    traffic = Traffic()
    traffic.cpu[A] = 500
    [notice] = traffic.report().notices
    assert not traffic.report(Policy.of(parse(ACCEPT.replace("controller-action", notice.id)))).has_finding


def test_accepting_a_cause_is_no_new_set_up_and_holds_no_repair(tmp_path):
    (path := tmp_path / "config.toml").write_text('[[bridge]]\nname = "br0"\n')
    settings = Settings(path)
    path.write_text(path.read_text() + ACCEPT + "[check]\nfloor = 5\n")
    assert not settings.outdated()


@pytest.mark.parametrize(
    ("config", "expected"),
    [(ACCEPT, "true"), (ACCEPT + 'ports = ["vf1"]', "false"), ("check.floor = 301", "true"), ("", "false")],
)
def test_the_services_next_scan_judges_by_a_reloaded_config(host, config, expected):  # noqa: F811
    host.run()
    host.settings.config = parse(config.replace("controller-action", "unsupported-action"))
    host.run(20)
    rates = (each for each in host.series() if each.name == "inhw_scan_software_packet_rate")
    assert {each.labels["expected"]: each.value for each in rates} == {"false": 0} | {expected: 300}
    assert host.values("inhw_offload_ratio") == [0.7]
    assert host.values("inhw_accepted_cause_info", reason=AUDIT) == [1] * ("accept" in config)
