"""Real OVN on the real driver: each setting that breaks offload is named, and its printed fix is followed."""

import contextlib
import json
import re
import time

import pytest

from tests.lab.ovn_cases import CASES, HARMLESS, PREPARATION, SPARE_VIP
from tests.lab.ovn_rig import CONFIG, OUTSIDE, VIP, B, C, Rig

RATE, RECOVERED = 50, 0.95
PURGE = "ovs-appctl revalidator/purge"
MTU = CASES["ovn-gateway-mtu-match"]
COMMIT_ALL = CASES["ovn-snat-twice"]._replace(change="set Logical_Router r1 options:ct-commit-all=true")


@pytest.fixture(scope="module")
def rig(lean):
    rig = Rig(lean)
    lean.sh(PREPARATION)
    return rig


@contextlib.contextmanager
def changed(rig, *cases):
    rig.nbctl("\n".join(case.change for case in cases))
    try:
        rig.host.sh(PURGE)
        yield
    finally:
        rig.nbctl("\n".join(case.undo for case in cases))


@contextlib.contextmanager
def traffic(rig, case):
    kind, address = case.target.split("@")
    if kind != "lost":
        with rig.traffic(RATE, case.target, source=case.source):
            yield
        return
    rig.host.sh(f"send_udp {case.source} {address} 100000 {RATE} &> /run/lost.log &")
    try:
        yield
    finally:
        rig.host.sh(f"kill $(ip netns pids {case.source})")


def report_when(rig, holds):
    """A new connection or rule takes some seconds to reach the NIC."""
    for _ in range(3):
        time.sleep(4)
        if holds(report := rig.inhw("check")):
            return report
    flows = rig.host.sh("ovs-appctl dpctl/dump-flows -m").out
    pytest.fail(f"{json.dumps(report)}\n{flows}")


def ratio(report):
    return report["summary"]["offload_ratio"] or 0


def culprits(report):
    return {each["id"]: each for each in report["culprits"]}


def blamed(rig, setting):
    return report_when(rig, lambda report: setting in culprits(report) and ratio(report) < RECOVERED)


def recovered(rig):
    report_when(rig, lambda report: report["status"] == "fine" and ratio(report) >= RECOVERED)


def follow(rig, fix):
    commands = re.findall(r"`((?:ovn-nbctl|ovs-appctl) [^`]*)`", fix)
    assert commands, fix
    rig.host.sh("\novn-nbctl --wait=hv --timeout=100 sync\n".join([*commands, ""]), timeout=300)


def assert_names(found, case):
    text = json.dumps(found)
    assert [word for word in case.words if word not in text] == [], text


def test_a_chassis_with_acls_nat_and_a_load_balancer_has_no_culprit(rig):
    targets = f"tcp@{B}", f"udp@{B}", f"tcp@{C}", f"tcp@{OUTSIDE}", f"tcp@{VIP}"
    with changed(rig, COMMIT_ALL), rig.traffic(RATE / 2, *targets):
        recovered(rig)


def test_doctor_names_each_setting_before_any_traffic(rig):
    def found():
        report = rig.inhw("doctor")
        return [[each for each in report[key] if each["id"].startswith("ovn-")] for key in ("findings", "notes")]

    with changed(rig, COMMIT_ALL):
        findings, notes = found()
    assert (findings, [each["id"] for each in notes]) == ([], ["ovn-lb-hash"])
    with changed(rig, *CASES.values(), *HARMLESS.values()):
        findings, notes = found()
    assert {each["id"] for each in findings} == {name.split()[0] for name in CASES} | {"ovn-gateway-mtu"}
    assert {each["id"] for each in notes} == {*HARMLESS, "ovn-lb-hash"}
    for name, case in (CASES | HARMLESS).items():
        assert_names([each for each in findings + notes if each["id"] == name.split()[0]], case)


@pytest.mark.parametrize("name", [name for name in CASES if name != "ovn-lb-snat"])
def test_a_setting_is_named_and_its_fix_brings_the_ratio_back(rig, name):
    case, setting = CASES[name], name.split()[0]
    with changed(rig, case, *[COMMIT_ALL] * case.through_snat), traffic(rig, case):
        report = blamed(rig, setting)
        follow(rig, culprits(report)[setting]["fix"])
        recovered(rig)
    assert list(culprits(report)) == [setting, *case.also]
    assert_names(report["culprits"], case)
    assert culprits(report)[setting]["share"] == pytest.approx(1 - ratio(report), abs=0.2)
    assert not {"unknown", "ct-protocol"} & {each["id"] for each in report["causes"] if not each["expected"]}


def test_a_vip_on_the_snat_address_is_named_and_another_vip_is_offloaded(rig):
    case = CASES["ovn-lb-snat"]
    with changed(rig, case):
        with traffic(rig, case):
            report = blamed(rig, "ovn-lb-snat")
        rig.nbctl(f"""set Load_Balancer lb3 'vips={{"{SPARE_VIP}:80"="{C}:80"}}'""")
        rig.host.sh(PURGE)
        with traffic(rig, case._replace(target=f"tcp@{SPARE_VIP}")):
            recovered(rig)
    # The flows that chose the connection's backend stay for ten seconds.
    assert list(culprits(report)) in (["ovn-lb-snat"], ["ovn-lb-snat", "ovn-lb-hash"])
    assert_names(report["culprits"], case)


def test_what_doctor_only_notes_is_offloaded(rig):
    first, second = HARMLESS.values()
    with changed(rig, first, second), traffic(rig, first), traffic(rig, second):
        recovered(rig)


def test_a_length_check_is_bypassed_and_its_flows_are_stale_once_the_option_is_gone(rig):
    with changed(rig, MTU, COMMIT_ALL), rig.traffic(RATE, f"tcp@{OUTSIDE}"):
        report = blamed(rig, "ovn-gateway-mtu")
        assert culprits(report)["ovn-gateway-mtu"]["subject"] == MTU.words[0]
        follow(rig, culprits(report)["ovn-gateway-mtu"]["fix"])
        # This release of OVN still has the other fault of the option.
        report_when(rig, lambda report: list(culprits(report)) == ["ovn-gateway-mtu-match"])
        assert "check_pkt_len" not in rig.host.sh("ovs-appctl dpctl/dump-flows | grep 'eth_type(0x0800)'").out
        rig.nbctl(MTU.undo)
        report = blamed(rig, "stale-flows")
        assert list(culprits(report)) == ["stale-flows"]
        follow(rig, report["culprits"][0]["fix"])
        recovered(rig)


def test_a_plain_openflow_rule_that_no_packet_hits_is_named(rig):
    rule = "priority=9,ct_state=+trk+snat,in_port=LOCAL"
    rig.host.sh(f"ovs-ofctl add-flow br-ex {rule},actions=drop; {PURGE}")
    try:
        with changed(rig, COMMIT_ALL), rig.traffic(RATE, f"tcp@{OUTSIDE}"):
            [culprit] = blamed(rig, "openflow-rule")["culprits"]
    finally:
        rig.host.sh(f"ovs-ofctl --strict del-flows br-ex {rule}; {PURGE}")
    assert culprit["subject"] == "the rule in table 0 of br-ex at priority 9" and not culprit["rules"][0]["hit"]


class TestWithOneCulprit:
    @pytest.fixture(scope="class", autouse=True)
    def culprit(self, rig):
        with changed(rig, MTU), traffic(rig, MTU):
            rig.host.sh("systemctl start --no-block inhw")
            yield

    def test_the_log_names_it(self, rig):
        try:
            rig.host.until("journalctl -u inhw -o cat | grep 'culprit: .gateway_mtu. on router port lrpx'", 90)
        finally:
            rig.host.sh("systemctl stop inhw")

    def test_top_names_it(self, rig):
        assert "`gateway_mtu` on router port lrpx" in rig.host.sh("inhw top --count 2", check=False).out

    def test_a_bundle_names_it(self, rig):
        rig.host.sh("inhw bundle -o /run/ovn.tar.gz", timeout=300)
        report = rig.inhw("explain /run/ovn.tar.gz")
        assert_names(report["culprits"], MTU)
        assert_names(report["doctor"]["findings"], MTU)

    def test_with_the_databases_stopped_the_chassis_says_what_it_knows(self, rig):
        servers = "$(cat /run/ovn/ovn[ns]b_db.pid)"
        rig.host.write("/run/hasty.toml", f"{CONFIG}\n[ovn]\ntimeout = 1\n")
        rig.host.sh(f"kill -STOP {servers}")
        try:
            report = rig.inhw("check --config /run/hasty.toml")
        finally:
            rig.host.sh(f"kill -CONT {servers}")
        culprit = culprits(report)["ovn-gateway-mtu-match"]
        assert report["status"] == "finding" and "no answer in time" in report["culprit_errors"]["southbound"]
        assert "pf0vf0 is logical port port-a" in culprit["chassis"]
        assert 'outport == \\"lrpx\\"' in rig.host.sh(culprit["next"].split("`")[1]).out

    def test_over_tls_the_southbound_database_alone_names_it(self, rig):
        files = "/etc/ovn/key.pem /etc/ovn/cert.pem /etc/ovn/cert.pem"
        rig.host.write("/run/tls.toml", f'{CONFIG}\n[ovn]\nnorthbound = "unix:/run/none"\n')
        rig.host.sh(
            f"""
            mkdir -p /etc/ovn
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=hv1 \\
                -keyout /etc/ovn/key.pem -out /etc/ovn/cert.pem
            ovn-sbctl set-ssl {files} -- set-connection pssl:6642:127.0.0.1
            ovs-vsctl set-ssl {files} -- set Open_vSwitch . external_ids:ovn-remote=ssl:127.0.0.1:6642
            """
        )
        try:
            report = rig.inhw("check --config /run/tls.toml")
        finally:
            rig.host.sh("ovs-vsctl set Open_vSwitch . external_ids:ovn-remote=unix:/run/ovn/ovnsb_db.sock")
        assert list(report["culprit_errors"]) == ["northbound"]
        assert report["culprits"][0]["subject"] == MTU.words[0]
