"""Causes that the config accepts, and the floor."""

import pytest

from agent.cli import run
from agent.daemon.digest import count_flows, software_packets
from agent.reports.check import report_json, report_lines
from offload_checks.analysis.acceptance import Policy
from offload_checks.analysis.assessment import assess
from store.config.findings import AcceptConfig
from tests.unit import doctor_hosts as make
from tests.unit.ovn_traffic import ESTABLISHED, LOGGED, TCP, UDP, A, B, Traffic

AUDIT = "the auditors want this log"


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
