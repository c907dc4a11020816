"""doctor's checks of OVN's settings, on a healthy host that is a chassis with one setting and no traffic."""

import contextlib
from dataclasses import replace

import pytest

from agent.console.exits import Exit
from agent.reports.bundle import judge
from agent.reports.doctor import examination_json, examination_lines, exit_status
from offload_checks.bundle import gather
from offload_checks.bundle.contents import Bundle, Manifest, Samples, encode, read
from offload_checks.bundle.redaction import redact
from offload_checks.doctor import examine
from ovs_flows import openflow
from ovs_flows.errors import OvsUnavailable
from ovs_flows.model import Bridge, Interface, Port
from tests.unit import doctor_hosts as make
from tests.unit.ovn_chassis import NET, Chassis
from tests.unit.ovsdb_server import uuid
from tests.unit.test_culprits import SETTINGS, logged, provoke

TO_VIP = "metadata=0x4,nw_dst=172.24.4.1"


@pytest.fixture
def chassis(monkeypatch, tmp_path):
    with contextlib.closing(Chassis(monkeypatch, tmp_path)) as chassis:
        yield chassis


def with_bridge(chassis, **changes):
    chassis.switch = replace(chassis.switch, bridges=(replace(chassis.switch.bridges[0], **changes),))


def rule(text):
    return lambda chassis: chassis.rule(0xC0, f"table=20, {text}")


def vip_on_snat(chassis):
    chassis.rule(1, f"table=13, priority=90,ip,{TO_VIP} actions=ct(table=14,zone=NXM_NX_REG12[0..15],nat)")
    chassis.rule(2, f"table=17, priority=120,udp,{TO_VIP},tp_dst=53 actions=group:1")


def flooding_localnet(chassis):
    with_bridge(chassis, ports=(Port("patch", (Interface("patch"),), external_ids={"ovn-localnet-port": "ln"}),))
    for number, (name, kind) in enumerate([("ln", "localnet"), ("vm", "")]):
        columns = {"logical_port": name, "type": kind, "mac": "unknown", "datapath": uuid(NET)}
        chassis.row("Port_Binding", number, south=True, **columns)


def management_port(chassis):
    with_bridge(chassis, ports=(Port("ovn-k8s-mp0", (Interface("ovn-k8s-mp0", "internal"),)),))


def ml2(chassis):
    chassis.without_ovn()
    chassis.rule(7, "table=94, priority=1 actions=NORMAL")


def skip_sw(chassis):
    chassis.switch = replace(chassis.switch, other_config={"hw-offload": "true", "tc-policy": "skip_sw"})


PROVOKED = {setting: lambda chassis, setting=setting: provoke(chassis, setting) for setting in SETTINGS} | {
    "ovn-gateway-mtu-match": Chassis.gateway_mtu,
    "ovn-acl-log": Chassis.logged_acl,
    "ovn-drop-sample": rule("priority=0,metadata=0x4 actions=sample(probability=65535,collector_set_id=1)"),
    "ovn-acl-ct-translation": rule("priority=2002,ct_state=+trk,ct_nw_proto=17,ct_tp_dst=53,ip actions=drop"),
    "ovn-ct-inv": rule("priority=65532,ct_state=+inv+trk,metadata=0x1 actions=drop"),
    "ovn-acl-label": lambda chassis: chassis.row("ACL", 0xB0, name="labelled", label=7),
    "ovn-lb-snat": vip_on_snat,
    "ovn-unknown-mac": flooding_localnet,
    "ovn-internal-port": management_port,
    "ovn-database-unread": lambda chassis: chassis.north.close(),
    "ml2-egress-flood": ml2,
    "tc-policy-skip-sw": skip_sw,
    "bridge-samples": lambda chassis: with_bridge(chassis, samplers=("ipfix", "netflow")),
}
NOTES = {"ovn-lb-hash", "ovn-stateless-nat", "ovn-acl-label", "ovn-ct-inv", "ovn-database-unread"}


def host(chassis, driver="mlx5_core", **access):
    healthy = make.nic(make.healthy(), driver=driver)
    switch = replace(chassis.switch, bridges=(*healthy.host.switch.bridges, *map(only_virtual, chassis.switch.bridges)))
    return replace(make.host(healthy, switch=switch), survey=chassis.survey(**access).survey)


def only_virtual(bridge: Bridge):
    return replace(bridge, ports=tuple(port for port in bridge.ports if not port.name.startswith("pf0vf")))


def look(chassis, *driver, **access):
    sample = host(chassis, *driver, **access)
    return examine(make.earlier(sample), sample)


@pytest.mark.parametrize("setting", PROVOKED)
def test_a_setting_gives_its_finding_or_note_and_no_other(chassis, setting):
    PROVOKED[setting](chassis)
    examination = look(chassis, "ice")
    found = [[each.id for each in part] for part in (examination.findings, examination.notes)]
    assert found == ([[], [setting]] if setting in NOTES else [[setting], []])
    assert exit_status(examination) == (Exit.FINE if setting in NOTES else Exit.FINDING)


def test_what_mlx5_offloads_is_not_even_noted_for_it(chassis):
    PROVOKED["ovn-ct-inv"](chassis)
    assert look(chassis).notes == ()


def test_a_note_is_shown_apart_from_the_findings(chassis):
    PROVOKED["ovn-acl-label"](chassis)
    lines, document = examination_lines(look(chassis)), examination_json(look(chassis))
    assert lines[0] == "note: ovn-acl-label (ACL labelled, 000000b0)" and lines[-1].startswith("No finding")
    assert (document["status"], document["findings"], len(document["notes"])) == ("fine", (), 1)


def test_a_logged_drop_and_a_bypassed_length_check_are_no_findings(chassis):
    chassis.logged_acl(verdict=1)
    provoke(chassis, "ovn-gateway-mtu")
    chassis.rule(3, "table=20, priority=55,tcp,reg15=0x3,metadata=0x4 actions=resubmit(,21)")
    assert look(chassis).findings == ()


def test_acls_that_share_a_name_are_each_reported_with_their_owner(chassis):
    for number in (1, 2):
        chassis.logged_acl(number, 0xAC0 + number, "audit", owner={"neutron:security_group_rule_id": f"r{number}"})
    assert [each.evidence.rpartition("Owner: ")[2] for each in look(chassis).findings] == [
        "Neutron security group rule r1, network web.",
        "Neutron security group rule r2, network web.",
    ]


def test_without_databases_a_healthy_chassis_stays_fine_and_a_setting_is_still_found(chassis):
    chassis.south.hangs = chassis.north.hangs = True
    assert exit_status(look(chassis, timeout=0.05)) == Exit.FINE
    chassis.gateway_mtu()
    [finding] = look(chassis, timeout=0.05).findings
    assert (finding.id, finding.subject) == ("ovn-gateway-mtu-match", "cookie 000000a1")
    assert "`ovn-sbctl --no-leader-only list Logical_Flow 000000a1`" in finding.fix


def test_rules_that_cannot_be_read_are_not_clean(chassis, monkeypatch):
    def refuse(*_, **__):
        raise OvsUnavailable("bridge br-int did not answer")

    monkeypatch.setattr(openflow, "stream", refuse)
    examination = look(chassis)
    assert exit_status(examination) == Exit.BLIND and "ovn-acl-log" in [gap.check for gap in examination.unchecked]


@pytest.mark.parametrize("setting", sorted(PROVOKED.keys() - NOTES))
def test_a_redacted_bundle_keeps_the_finding(chassis, setting):
    PROVOKED[setting](chassis)
    sample = host(chassis)
    bundle = redact(Bundle(Manifest(1, "0.2.0", "hv7"), Samples(make.earlier(sample), sample)), None, bytes(32))
    assert [each.id for each in judge(read(encode(bundle)))[1].findings] == [setting]


def test_a_bundle_holds_the_culprits_and_the_settings(chassis, monkeypatch):
    samples = chassis.samples(logged(chassis))
    monkeypatch.setattr(gather, "take_samples", lambda _, **options: samples)
    monkeypatch.setattr(gather, "with_health", lambda sample: sample)
    monkeypatch.setattr(gather, "commands_for", lambda _: [])
    stored = encode(gather.gather(1, 1, (), ask_firmware=False))
    chassis.close()
    report, examination = judge(read(stored))
    assert [each.advice.subject for each in report.culprits] == ["`log` on ACL dns53 of switch net1"]
    assert "ovn-acl-log" in [each.id for each in examination.findings]
