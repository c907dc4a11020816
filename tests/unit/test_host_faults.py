"""`check`, the causes and `doctor` judge a host alike."""

import pytest
from msgspec.structs import replace

from agent.console.exits import Exit
from agent.reports.check import exit_status, report_lines
from offload_checks.analysis.assessment import assess
from offload_checks.causes.diagnosis import diagnose
from offload_checks.doctor import examine
from offload_checks.doctor.table import CHECKS
from tests.unit import doctor_hosts as make
from tests.unit.doctor_hosts import OPTIONS, PF0, without
from tests.unit.test_doctor import FAULTS, HARMLESS, HOST, VXLAN

ERRORS = {check.id for check in CHECKS if check.severity == "error"}
REFUSED = make.flow(7, "pf0vf1", make.encap(VXLAN), "software", f"{make.IP},tcp(dst=80)")
NOT_IN_TC = replace(REFUSED, layer="ovs", handle=None)


def test_an_idle_host_whose_driver_has_no_tc_offload_is_a_finding():
    idle = make.flows(make.kernel(HOST, options=without(OPTIONS, "MLX5_CLS_ACT")))
    report = assess(None, idle)
    assert [(each.id, each.subject) for each in report.notices] == [("driver-without-offload", PF0)]
    assert exit_status(report) == Exit.FINDING
    assert "No finding." not in report_lines(report, show_all=False)


@pytest.mark.parametrize(
    ("finding", "sample"),
    [pytest.param(finding, sample, id=finding) for finding, _, sample in FAULTS if finding in ERRORS],
)
def test_every_error_of_doctors_is_a_finding_of_checks(finding, sample):
    before = make.earlier(sample)
    [found], report = examine(before, sample).findings, assess(before, sample)
    assert exit_status(report) == Exit.FINDING
    if finding == "orphaned-filters":
        assert [each.flow.in_port for each in report.verdicts if each.flow.orphaned and each.cause] == [found.subject]
    else:
        assert [vars(each) for each in report.notices] == [without(vars(found), "severity")]


@pytest.mark.parametrize("sample", HARMLESS.values(), ids=HARMLESS)
def test_check_finds_no_fault_with_a_host_that_doctor_passes(sample):
    assert assess(make.earlier(sample), sample).notices == ()


@pytest.mark.parametrize(
    ("finding", "cause", "flow"),
    [
        ("legacy-mode", "legacy-mode", replace(REFUSED, actions="p1")),
        ("encap-off", "encap-off", REFUSED),
        ("inline-mode-shallow", "inline-mode", REFUSED),
        ("hw-tc-offload-off", "tc-offload-off", REFUSED),
        ("driver-without-offload", "driver-without-offload", REFUSED),
        ("driver-without-conntrack", "ct-unavailable", replace(REFUSED, actions="ct,pf0vf0")),
        ("kernel-without-skb-ext", "recirc-unsupported", replace(NOT_IN_TC, actions="recirc(0x1)")),
        ("offload-off", "offload-off", NOT_IN_TC),
        ("tc-policy-skip-hw", "tc-policy", replace(REFUSED, skip_hw=True)),
        ("port-without-qdisc", "missing-qdisc", NOT_IN_TC),
        ("tunnel-without-qdisc", "missing-qdisc", replace(NOT_IN_TC, in_port="gre_sys", actions="pf0vf0")),
        ("tunnel-no-route", "tunnel-route", REFUSED),
        ("orphaned-filters", "orphaned-filter", replace(REFUSED, orphaned=True)),
    ],
)
def test_a_flows_cause_has_the_fix_of_the_finding(finding, cause, flow):
    samples = [sample for name, _, sample in FAULTS if name == finding]
    assert samples
    for sample in samples:
        [found], [verdict] = examine(None, sample).findings, diagnose([flow], sample.host)
        fix = verdict.cause.fix
        for placeholder in ("PORT", "ADDRESS", "PEER"):
            fix = fix.replace(placeholder, found.subject)
        assert (verdict.cause.id, fix) == (cause, found.fix)
