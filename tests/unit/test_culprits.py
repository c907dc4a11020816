"""From a flow on the CPU to the rule, the OVN object and the owner that are to blame."""

import contextlib
import logging
import shlex
import threading
import time
from dataclasses import replace

import pytest
from msgspec import structs

from agent.daemon.fallbacks import CulpritLog
from agent.reports.check import exit_status, report_json, report_lines
from agent.reports.top import screen
from offload_checks.analysis.assessment import assess, with_origins
from offload_checks.model.flows import Cause, Verdict
from offload_checks.model.origins import OvnObject
from offload_checks.model.owners import owner_of
from offload_checks.origins.finder import MOST_FLOWS
from offload_checks.origins.tracer import Tracer
from ovs_flows import openflow
from ovs_flows.chassis import Access
from ovs_flows.errors import OvsUnavailable
from ovs_flows.model import Bridge, Interface, Port
from ovs_flows.rules import parse_rule, parse_trace
from tests.unit.ovn_chassis import CONTROLLER, IP, PASS, ROUTER, Chassis, flow
from tests.unit.ovsdb_server import ids, uuid

DNAT = f"ct_state(0x22/0xbf),{IP}"
PURGE = "`ovs-appctl revalidator/purge`"


@pytest.fixture
def chassis(monkeypatch, tmp_path):
    with contextlib.closing(Chassis(monkeypatch, tmp_path)) as chassis:
        yield chassis


def culprits(report):
    return report_json(report, show_all=False)["culprits"]


def logged(chassis, number=1, rate=90, **acl):
    rule = chassis.logged_acl(**acl)
    action = f"sample(sample=100.0%,actions(meter(0),{CONTROLLER.format(parse_rule(rule).cookie)})),pf0vf1"
    return chassis.hit(flow(number, actions=action, rate=rate), rule)


def test_a_rule_that_no_packet_hit_is_named_by_the_port_that_has_the_option(chassis):
    chassis.gateway_mtu()
    first = chassis.hit(flow(1, DNAT, "ct(zone=3),recirc(0x5)"), PASS)
    report = chassis.check(first, chassis.hit(flow(2, DNAT, chain=5), PASS))
    headline = "`gateway_mtu` on router port lrpx of router r1 keeps 90% of this host's packets on the CPU."
    fix = "Upgrade OVN to 25.03.1, or remove it: `ovn-nbctl remove Logical_Router_Port lrpx options gateway_mtu`."
    assert headline in report_lines(report, show_all=False) and headline in screen(report, 40)
    [culprit] = culprits(report)
    assert (culprit["id"], culprit["flows"], culprit["software_rate"]) == ("ovn-gateway-mtu-match", 2, 90)
    assert (culprit["rules"][0]["table"], culprit["rules"][0]["hit"]) == (31, False)
    [cause] = report_json(report, show_all=False)["causes"]
    assert cause["id"] == "unsupported-match" and cause["fix"].startswith(fix) and "lrpx" in cause["evidence"]


@pytest.mark.parametrize(
    ("version", "upgrade"),
    [("23.09.4", "24.03.6,"), ("24.09.1", "24.09.3,"), ("25.03.2", "25.03.2 on every"), ("", "24.03.6, 24.09.3 or")],
)
def test_the_upgrade_is_the_next_release_with_the_fix(chassis, version, upgrade):
    chassis.south.tables["SB_Global"] = [{"options": ids(northd_internal_version=f"{version}-20.41.0-77.6")}]
    chassis.gateway_mtu()
    assert culprits(chassis.check(chassis.hit(flow(1, DNAT), PASS)))[0]["fix"].startswith(f"Upgrade OVN to {upgrade}")


def test_every_port_with_the_option_is_in_the_fix_since_one_is_enough(chassis):
    for key in range(1, 13):
        chassis.gateway_mtu(f"lrp-{key}", key, 0x100 + key)
    [culprit] = culprits(chassis.check(chassis.hit(flow(1, DNAT), PASS)))
    assert culprit["subject"].endswith("router port lrp-3 and others") and culprit["more"]
    assert culprit["fix"].count("options gateway_mtu") == 10 and "Check again for the others." in culprit["fix"]


@pytest.mark.parametrize(
    "rules",
    [
        [],
        ["table=7, priority=9,ct_state=+dnat actions=drop"],  # in a table that the flow never visits
        ["table=5, priority=9,ct_state=+dnat actions=drop"],  # below the rule that it hits
    ],
)
def test_a_flow_that_has_outlived_its_rule_is_stale(chassis, rules):
    chassis.rules["br-int"] = rules
    report = chassis.check(chassis.hit(flow(1, DNAT), "table=5, priority=10,ip actions=output:2"))
    [culprit] = culprits(report)
    assert culprit["stale"] and culprit["subject"] == "the stale match on ct_state dnat"
    assert report.verdicts[0].cause.fix.startswith(f"Renew the flows with {PURGE}")
    assert chassis.south.requests == []


@pytest.mark.parametrize(
    ("match", "rule"),
    [
        (DNAT, "ct_state=-dnat+trk"),
        (f"ct_state(+trk-snat),{IP}", "ct_state=+snat"),
        (f"skb_mark(0/0x4),{IP}", "pkt_mark=0x4/0x4"),
        (f"ct_tuple4(tp_dst=53),{IP}", "ct_state=+trk+est,ct_nw_proto=17,ct_tp_dst=54,ip"),
        ("eth_type(0x86dd),ipv6(label=0x5,frag=no)", "ipv6,ipv6_label=0x00009"),
    ],
)
@pytest.mark.parametrize("trace", ["missed", "passed", "unsupported"])
def test_on_plain_openflow_the_examined_rule_is_named(chassis, match, rule, trace):
    chassis.without_ovn()
    chassis.has_detrace = trace != "unsupported"
    chassis.rules["br-int"] = [f"table=5, n_packets=0, priority=9,{rule} actions=drop"]
    hits = ["priority=1 actions=resubmit(,5),output:2", *["table=5, priority=2 actions=drop"] * (trace == "passed")]
    report = chassis.check(chassis.hit(flow(1, match), *hits))
    [culprit] = culprits(report)
    assert (culprit["id"], culprit["subject"]) == ("openflow-rule", "the rule in table 5 of br-int at priority 9")
    assert "never hit it" in culprit["effect"] and PURGE in report.verdicts[0].cause.fix
    assert f"  Rule on br-int: table=5,priority=9,{rule} actions=drop" in report_lines(report, show_all=False)


def test_only_the_bridges_that_the_flow_can_reach_are_searched(chassis):
    chassis.without_ovn()

    def patch(name, peer):
        return Port(name, (Interface(name, "patch", {"peer": peer}),))

    first = replace(chassis.switch.bridges[0], ports=(*chassis.switch.bridges[0].ports, patch("out", "in")))
    chassis.switch = replace(chassis.switch, bridges=(first, Bridge("br-ex", (patch("in", "out"),)), Bridge("apart")))
    action, match = (
        "table=0, priority=3,udp actions=set_queue:1,output:2",
        "table=0, priority=9,ct_state=+dnat actions=drop",
    )
    chassis.rules = {"br-int": [], "br-ex": [action, match], "apart": [match]}
    report = chassis.check(chassis.hit(flow(1, DNAT, "set(skb_priority(0x1)),pf0vf1"), action))
    assert [[rule["bridge"] for rule in each["rules"]] for each in culprits(report)] == [["br-ex"], ["br-ex"]]


def test_a_rule_of_another_datapath_taints_only_what_is_compared_with_the_metadata(chassis):
    chassis.rule(1, "table=31, priority=9,ipv6,metadata=0x4,ipv6_label=0x00009 actions=drop")
    assert culprits(chassis.check(chassis.hit(flow(1, "eth_type(0x86dd),ipv6(label=0x5,frag=no)"), PASS))) == []


def test_two_logged_acls_get_their_own_share_owner_and_fix(chassis):
    neutron = {"neutron:security_group_rule_id": "r-1"}
    kubernetes = {"k8s.ovn.org/owner-type": "NetworkPolicy", "k8s.ovn.org/name": "shop:allow-dns"}
    flows = (
        logged(chassis, 1, 30, owner=neutron),
        logged(chassis, 2, 60, cookie=0xE, acl=0xAC2, name="", owner=kubernetes),
    )
    chassis.row("Port_Group", 9, {"neutron:security_group_id": "g-1"}, name="pg_1", acls=uuid(0xAC1))
    report = chassis.check(*flows)
    assert [(each["share"], each["subject"], each["objects"][0]["owner"]) for each in culprits(report)] == [
        (
            0.6,
            "`log` on ACL 00000ac2 (to-lport 1002 udp.dst == 53) of switch net1",
            "Kubernetes NetworkPolicy shop:allow-dns",
        ),
        (0.3, "`log` on ACL dns53 of port group pg_1", "Neutron security group rule r-1, security group g-1"),
    ]
    for verdict, acl in zip(report.verdicts, (0xAC1, 0xAC2)):
        assert f"`ovn-nbctl set ACL {uuid(acl)[1]} log=false`" in verdict.cause.fix


def test_the_southbound_database_alone_names_the_acl_and_gives_a_command_that_works(chassis):
    report = chassis.check(logged(chassis), northbound="unix:/nowhere/nb.sock")
    [culprit] = culprits(report)
    assert culprit["subject"] == "`log` on ACL dns53 of switch net1" and "set ACL 00000ac1 log=false" in culprit["fix"]
    assert culprit["objects"][0]["owner"] == "Neutron network web" and culprit["next"] is None


def test_without_a_database_the_chassis_says_what_it_knows_and_what_to_run(chassis):
    on_cpu = logged(chassis)
    on_cpu = structs.replace(on_cpu, actions=f"ct(commit,zone=3),{on_cpu.actions}")
    chassis.south.hangs = chassis.north.hangs = True
    report = chassis.check(on_cpu, timeout=0.1)
    text = "\n".join(report_lines(report, show_all=False))
    assert "`log` on ACL dns53 keeps 90%" in text and "`ovn-sbctl --no-leader-only list Logical_Flow 0d97a83d`" in text
    assert "On this chassis: pf0vf0 is logical port port-a, pf0vf1 is logical port port-b, zone 3 is port-b" in text
    assert f"Could not read OVN's southbound database: {chassis.south.remote}: no answer in time" in text
    assert exit_status(report) == 1


def test_rules_that_cannot_be_read_blame_nothing_and_call_nothing_stale(chassis, monkeypatch):
    def refuse(*_, **__):
        raise OvsUnavailable("bridge br-int did not answer")

    monkeypatch.setattr(openflow, "stream", refuse)
    document = report_json(chassis.check(chassis.hit(flow(1, DNAT), PASS)), show_all=False)
    assert (document["culprits"], document["culprit_errors"]) == ([], {"openflow": "bridge br-int did not answer"})


def test_cookies_and_hints_that_collide_are_told_apart(chassis):
    on_cpu = logged(chassis)
    twin = ["uuid", uuid(0xAC1)[1][:-1] + "1"]
    chassis.north.tables["ACL"].insert(0, {"_uuid": twin, "name": "other", "match": "tcp.dst == 22"})
    flows = chassis.south.tables["Logical_Flow"]
    elsewhere = {
        "logical_datapath": uuid(ROUTER),
        "external_ids": ids(),
        "_uuid": ["uuid", uuid(0xD97A83D)[1][:-1] + "1"],
    }
    flows.insert(0, flows[0] | elsewhere)
    assert culprits(chassis.check(on_cpu))[0]["objects"][0]["uuid"] == uuid(0xAC1)[1]


def test_other_acls_of_the_same_priority_are_not_listed(chassis):
    on_cpu = logged(chassis)
    chassis.south.tables["Logical_Flow"][0]["actions"] = 'log(name="dns53", severity=info, verdict=allow); next;'
    for number in range(0x100, 0x120):
        chassis.row("ACL", number, match=f"tcp.dst == {number}")
        chassis.rule(number, "table=51, priority=2002,metadata=0x1 actions=drop", "ls_out_acl_eval", hint=number)
    assert culprits(chassis.check(on_cpu))[0]["objects"][0]["uuid"] == uuid(0xAC1)[1]
    listed = [table for table, columns in chassis.south.rows_sent + chassis.north.rows_sent if columns == ["_uuid"]]
    assert listed == ["Logical_Flow", "ACL"]


def test_other_load_balancers_of_the_same_stage_are_not_listed(chassis):
    chassis.groups = GROUPS
    for port in range(1, 30):
        vips = ["map", [[f"10.0.9.9:{port}", "10.0.1.11:80"]]]
        chassis.row("Load_Balancer", port, south=True, name=f"lb{port}", vips=vips)
        chassis.row("Load_Balancer", port, name=f"lb{port}")
        rule = chassis.rule(
            port,
            f"table=21, priority=120,tcp,metadata=0x1,nw_dst=10.0.9.9,tp_dst={port} actions=group:1",
            *("ls_in_lb", f"ct.new && ip4.dst == 10.0.9.9 && tcp.dst == {port}", "ct_lb_mark(backends=10.0.1.11:80);"),
            hint=port,
        )
    [culprit] = culprits(chassis.check(chassis.hit(flow(1, actions="hash(l4(0)),recirc(0x3)"), rule)))
    listed = [table for table, columns in chassis.south.rows_sent + chassis.north.rows_sent if columns == ["_uuid"]]
    assert (culprit["objects"][0]["name"], listed) == ("lb29", ["Logical_Flow", "Load_Balancer", "Load_Balancer"])


def test_before_detrace_a_controller_actions_cookie_still_finds_its_rule(chassis):
    chassis.has_detrace = False
    chassis.logged_acl(cookie=0xE, acl=0xAC2, name="innocent")
    [culprit] = culprits(chassis.check(logged(chassis)))
    assert (culprit["objects"][0]["name"], culprit["confidence"]) == ("dns53", "likely")


# The cause, the flow's actions, the rule, its logical flow's stage and match, and the row that its hint names.
SETTINGS = {
    "ovn-qos-rate": (
        *("meter", "meter(0),pf0vf1", "metadata=0x1 actions=meter:1,resubmit(,20)", "ls_in_qos", "udp"),
        *("QoS", {"match": "udp"}, "clear QoS {} bandwidth"),
    ),
    "ovn-packet-mark": (
        *("unsupported-rewrite", "set(skb_mark(0x5)),pf0vf1", "metadata=0x4 actions=set_field:0x5->pkt_mark"),
        *("lr_in_policy", "ip4", "Logical_Router_Policy", {}, "remove Logical_Router_Policy {} options pkt_mark"),
    ),
    "ovn-port-qos": (
        *("unsupported-rewrite", "set(skb_priority(0x1)),pf0vf1", "metadata=0x1 actions=set_queue:1,resubmit(,9)"),
        *("ls_in_check_port_sec", 'inport == "a`b"', "Logical_Switch_Port", {"name": "a`b"}),
        "remove Logical_Switch_Port {} options qos_min_rate qos_max_rate qos_burst",
    ),
    "ovn-gateway-mtu": (
        "controller-action",
        f"check_pkt_len(size=1456,gt({CONTROLLER.format(7)}),le(pf0vf1))",
        *("reg15=0x3,metadata=0x4 actions=check_pkt_larger(1456)->OXM_OF_PKT_REG4[1]", "lr_in_chk_pkt_len"),
        *('outport == "lrpx"', "Logical_Router_Port", {"name": "lrpx"}),
        "set Logical_Router_Port lrpx 'options:gateway_mtu_bypass=\"tcp || udp\"'",
    ),
    "ovn-lb-hash": (
        *("dp-hash", "hash(l4(0)),recirc(0x3)", "metadata=0x1 actions=group:1", "ls_in_lb", "ct.new"),
        *("Load_Balancer", {"name": "lb1"}, "set Load_Balancer {} selection_fields=ip_src,ip_dst,tp_src,tp_dst"),
    ),
    "ovn-ecmp-hash": (
        *("dp-hash", "hash(l4(0)),recirc(0x3)", "metadata=0x4 actions=dec_ttl(),group:2", "lr_in_ip_routing"),
        *("reg7 == 0 && ip4.dst == 192.0.2.0/24", "Logical_Router_Static_Route", {"ip_prefix": "192.0.2.0/24"}),
        "set Logical_Router_Static_Route {} selection_fields=ip_src,ip_dst,ipv6_src,ipv6_dst",
    ),
    "ovn-acl-sample": (
        "unsupported-action",
        "userspace(pid=1,flow_sample(probability=65535,collector_set_id=1,obs_point_id=1002)),pf0vf1",
        *("metadata=0x1 actions=sample(probability=65535,collector_set_id=1),resubmit(,18)", "ls_in_acl_sample", "ip"),
        *("ACL", {"sample_est": uuid(5)}, "clear ACL {} sample_new sample_est"),
    ),
    "ovn-stateless-nat": (
        *("rewrite-before-ct", "set(ipv4(dst=10.0.1.10)),ct(zone=2),recirc(0x4)"),
        *("ip,metadata=0x4,nw_dst=172.24.4.50 actions=set_field:10.0.1.10->ip_dst,resubmit(,18)", "lr_in_dnat", "ip"),
        *("NAT", {"type": "dnat_and_snat"}, "remove NAT {} options stateless"),
    ),
    "ovn-snat-twice": (
        *("ct-zone-twice", "ct(zone=4,nat),recirc(0x4)"),
        "ip,metadata=0x4,nw_dst=10.0.1.0/24 actions=ct(table=49,zone=NXM_NX_REG12[0..15],nat)",
        *("lr_out_snat", "ip", "NAT", {}, f"set Logical_Router {uuid(ROUTER)[1]} options:ct-commit-all=true"),
    ),
    "ovn-router-uncommitted": (
        *("ct-never-committed", "ct(zone=9,nat),recirc(0x4)"),
        "udp,metadata=0x4,nw_src=10.0.2.10,tp_src=53 actions=ct(table=47,zone=NXM_NX_REG11[0..15],nat)",
        *("lr_out_undnat", "ip", "NAT", {}, f"set Logical_Router {uuid(ROUTER)[1]} options:ct-commit-all=true"),
    ),
    "ovn-nat-zones": (
        *("ct-entry-missing", "ct(zone=9,nat),recirc(0x4)"),
        "ip,metadata=0x4,nw_src=10.0.1.10 actions=ct(table=47,zone=NXM_NX_REG11[0..15],nat)",
        *("lr_out_undnat", "ip", "NAT", {}, "set NB_Global . options:use_common_zone=true"),
    ),
}
GROUPS = [
    "group_id=1,type=select,selection_method=dp_hash,bucket=bucket_id:0,actions=ct(commit,nat(dst=10.0.1.11:80))",
    "group_id=2,type=select,selection_method=dp_hash,bucket=bucket_id:0,actions=resubmit(,24)",
    "group_id=3,type=select,selection_method=hash,fields(ip_src),bucket=bucket_id:0,actions=resubmit(,24)",
]


def provoke(chassis, setting):
    cause, actions, rule, stage, match, table, columns, _ = SETTINGS[setting]
    chassis.groups = GROUPS
    chassis.north.tables["Logical_Router"][0]["static_routes"] = uuid(0xB0)
    chassis.row(table, 0xB0, **columns)
    chassis.row("Sample", 5, metadata=1002)
    chassis.row("ACL", 0xB1, sample_est=uuid(6))
    hint = None if setting in ("ovn-ecmp-hash", "ovn-acl-sample") else 0xB0
    rule = chassis.rule(0xC0, f"table=20, priority=153,{rule}", stage, match, hint=hint)
    return Verdict(chassis.hit(flow(1, actions=actions), PASS, rule), Cause(cause, "evidence", "usual", "certain"))


def blamed(chassis, *verdicts):
    return Tracer(Access()).blamed(replace(assess(*chassis.samples()), verdicts=list(verdicts)))


@pytest.mark.parametrize("setting", SETTINGS)
def test_each_setting_is_named_with_the_command_that_undoes_it(chassis, setting):
    report = blamed(chassis, provoke(chassis, setting))
    [culprit] = report.culprits
    command = culprit.advice.fix.split("`")[1]
    assert culprit.origin.setting == setting and report.verdicts[0].cause.fix == culprit.advice.fix
    assert shlex.split(command) == ["ovn-nbctl", *shlex.split(SETTINGS[setting][-1].format(uuid(0xB0)[1]))]


def test_the_lookup_ahead_of_snat_names_the_router(chassis):
    match = "ct_state=-trk,ip,reg15=0x3,metadata=0x4,nw_src=10.0.1.0/24"
    rule = chassis.rule(1, f"table=47, priority=70,{match} actions=ct(table=48,zone=NXM_NX_REG12[0..15])")
    on_cpu = chassis.hit(flow(1, actions="ct(zone=4),recirc(0x2)"), rule)
    [culprit] = blamed(chassis, Verdict(on_cpu, Cause("ct-zone-twice", "evidence", "usual", "likely"))).culprits
    assert culprit.advice.subject == "SNAT without `ct-commit-all` on router r1"


def test_a_vip_on_the_snat_address_is_named_unless_it_skips_the_zone(chassis):
    chassis.row(
        "Load_Balancer", 0xB0, {"k8s.ovn.org/kind": "Service", "k8s.ovn.org/owner": "shop/web"}, True, name="lb2"
    )
    to_vip = "metadata=0x4,nw_dst=172.24.4.1"
    unsnat = chassis.rule(1, f"table=13, priority=90,ip,{to_vip} actions=ct(table=14,zone=NXM_NX_REG12[0..15],nat)")
    chassis.rule(2, f"table=17, priority=120,udp,{to_vip},tp_dst=53 actions=group:1", "lr_in_dnat", "1", "ct_lb;", 0xB0)
    cause = Cause("ct-entry-missing", "evidence", "usual", "likely")
    verdict = Verdict(chassis.hit(flow(1, actions="ct(zone=4,nat),recirc(0x2)"), unsnat), cause)
    [culprit] = blamed(chassis, verdict).culprits
    assert culprit.advice.owners == ("Kubernetes Service shop/web",) and not culprit.certain
    assert culprit.advice.fix.startswith("Upgrade OVN to 25.03.2, or give the load balancer a VIP")
    chassis.rule(3, f"table=13, priority=120,udp,{to_vip},tp_dst=53 actions=resubmit(,14)")
    assert blamed(chassis, verdict).culprits == []


def test_an_acl_that_is_no_known_setting_is_still_named(chassis):
    chassis.row("ACL", 0xB0, name="marked", match="pkt.mark == 4")
    chassis.rule(5, "table=31, priority=1100,pkt_mark=0x4/0x4,metadata=0x1 actions=drop", "ls_in_acl_eval", hint=0xB0)
    [culprit] = culprits(chassis.check(chassis.hit(flow(1, f"skb_mark(0/0x4),{IP}"), PASS)))
    assert culprit["fix"].startswith("Take pkt_mark out of the rule for ACL marked of switch net1. Then renew")


def test_flows_beyond_those_that_are_followed_go_with_them(chassis):
    first = logged(chassis, rate=1)
    flows = [structs.replace(first, ufid=flow(number).ufid) for number in range(90)]
    chassis.traces = dict.fromkeys((each.ufid for each in flows), chassis.traces[first.ufid])
    report = chassis.check(*flows)
    assert len(report.sample.origins.looked_at) == MOST_FLOWS
    assert [(each["flows"], each["share"]) for each in culprits(report)] == [(90, 0.9)]


def test_a_healthy_host_and_an_accepted_cause_ask_nothing_of_ovs_or_ovn(chassis):
    expected = Verdict(logged(chassis), Cause("controller-action", "evidence", "usual", "certain", expected=True))
    assert blamed(chassis, expected).culprits == chassis.check().culprits == []
    assert chassis.dumps == chassis.south.requests == []


def test_a_service_asks_the_databases_once_and_logs_each_culprit_once(chassis, caplog, monkeypatch):
    monkeypatch.setattr("offload_checks.origins.tracer._SEARCH_PAUSE", 0)
    chassis.gateway_mtu()
    tainted = chassis.hit(flow(1, DNAT), PASS)
    tracer, log, asked = Tracer(Access()), CulpritLog(), []
    with caplog.at_level(logging.INFO):
        for scan in range(6):
            if scan == 3:
                chassis.rules["br-int"] = []
            log.update(tracer.blamed(assess(*chassis.samples(tainted))))
            asked.append(len(chassis.south.requests))
    assert len(set(asked)) == 1
    assert [message.partition(" keeps 90%")[0] for message in caplog.messages] == [
        "culprit: `gateway_mtu` on router port lrpx of router r1",
        "culprit: The stale match on ct_state dnat",
    ]


def test_a_slow_database_delays_no_report_and_its_answer_comes_in_a_later_one(chassis, monkeypatch):
    monkeypatch.setattr("offload_checks.origins.tracer._SEARCH_PAUSE", 10**6)
    report, answered = assess(*chassis.samples(logged(chassis))), threading.Event()
    answer = chassis.south._answer
    monkeypatch.setattr(chassis.south, "_answer", lambda **request: answered.wait() and answer(**request))
    tracer = Tracer(Access(timeout=60), patience=0.01)
    assert [tracer.blamed(report).culprits for _ in range(3)] == [[], [], []]
    answered.set()
    deadline = time.monotonic() + 30
    while not (found := tracer.blamed(report).culprits) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [each.advice.subject for each in found] == ["`log` on ACL dns53 of switch net1"]
    assert [request["method"] for request in chassis.south.requests].count("get_schema") == 1


def test_stored_origins_give_the_same_report(chassis):
    before, after = chassis.samples(logged(chassis))
    live = Tracer(Access()).blamed(assess(before, after))
    assert report_lines(assess(before, live.sample), False) == report_lines(live, False)
    assert with_origins(assess(before, after), live.sample.origins.without_text()).culprits[0].flows == 1


@pytest.mark.parametrize(
    ("table", "name", "external_ids", "owner"),
    [
        ("Logical_Switch_Port", "shop_web-1", {"namespace": "shop", "pod": "true"}, "Kubernetes pod shop/web-1"),
        ("Logical_Switch", "blue_node1", {"k8s.ovn.org/network": "blue"}, "Kubernetes network blue"),
        (
            "Logical_Switch_Port",
            "p-1",
            {"neutron:device_id": "vm", "neutron:project_id": "x"},
            "Neutron port p-1, device vm, project x",
        ),
        ("NAT", "", {"neutron:fip_id": "f-1"}, "Neutron floating IP f-1"),
        ("Logical_Router", "neutron-r-1", {}, "Neutron router r-1"),
        ("ACL", "neutron-l-1", {}, "Neutron network log l-1"),
        ("Logical_Router", "r1", {}, "None"),
    ],
)
def test_owners(table, name, external_ids, owner):
    assert str(owner_of(OvnObject(table, name=name, external_ids=external_ids))) == owner


def test_a_trace_of_ovs_4_has_bridges_and_misses():
    trace = parse_trace(
        [
            "br-int",
            "  duration=5s, n_packets=2, n_bytes=9, n_offload_packets=0, n_offload_bytes=0, in_port=1,actions=group:4",
            "  group_id=4,type=select,bucket=bucket_id:0,actions=resubmit(,8)",
            "  table_id=9, no match",
            "br-ex",
            "  cookie=0xa, table_id=3, duration=5s, n_packets=2, priority=70,conj_id=5,actions=drop",
        ]
    )
    assert [(rule.bridge, str(rule)) for rule in trace.rules] == [
        ("br-int", "table=0,priority=32768,in_port=1 actions=group:4"),
        ("br-ex", "cookie=0xa,table=3,priority=70,conj_id=5 actions=drop"),
    ]
    assert trace.depths == {0: 32768, 3: 0, 8: 0, 9: 0}
