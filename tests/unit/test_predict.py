"""What `inhw predict` makes of traces. The lab shows that a real Open vSwitch gives such traces."""

import json
import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from agent.cli import run
from agent.console.terminal import show
from agent.reports.predict import prediction_json, prediction_lines
from offload_checks.analysis.acceptance import Policy
from offload_checks.predict import outcome, prediction
from offload_checks.predict.change import MOST_PROBES
from offload_checks.predict.packets import BadPacket, read_state
from offload_checks.predict.traffic import streams
from ovs_flows.sandbox import Refused
from store.config.findings import AcceptConfig
from tests.unit import doctor_hosts as hosts
from tests.unit.fake_replica import BRIDGE, live, predicted
from tests.unit.test_causes import HEALTHY, OLD_KERNEL, TO_CONTROLLER, card

PLAIN = "priority=10,in_port=1 actions=pf0vf1\npriority=10,in_port=2 actions=pf0vf0\n"
FLOWS = (live("pf0vf0", "pf0vf1", packets=900), live("pf0vf1", "pf0vf0"))
FIREWALL = """
priority=10,ip actions=ct(zone=7),recirc(1)
table=1,priority=10,ct_state=+new+trk actions=ct(commit,zone=7,mark=0x1/0xffffffff),pf0vf1
table=1,priority=9,ct_state=+est+trk,ct_mark=0x1 actions=pf0vf1
"""
TRACKED = (
    live("pf0vf0", "ct(zone=7),recirc(0x1)", packets=1000),
    live("pf0vf0", "pf0vf1", "ct_state(0x22/0x23),ct_mark(0x1),ipv4(frag=no)", 990, chain=1),
    replace(live("pf0vf0", "ct(commit,zone=7),pf0vf1", "ct_state(0x21/0x21)", 10, chain=1), hardware_packets=0),
)
TAINT = "priority=99,pkt_mark=0x1/0x1,tcp,in_port=1,tp_dst=22 actions=drop"
TCP = "in_port=pf0vf0,tcp"


@pytest.fixture(autouse=True)
def no_routes(monkeypatch):
    monkeypatch.setattr(outcome, "routes_to", lambda peers: {})


def packet(rules, text=TCP, **more):
    return prediction_json(predicted(rules, packets=[text], **more))["packets"][0]


def change(today, flows, rules, **more):
    report = prediction_json(predicted(today, flows, rules=rules, **more))
    effects = report["rules"]["effects"]
    return report, [(each["in_port"], each["move"], each["cause"]["id"], each["whole"]) for each in effects]


@pytest.mark.parametrize(
    ("actions", "place", "layer", "cause"),
    [
        ("pf0vf1", "hardware", "tc", None),
        (f"pf0vf1,{TO_CONTROLLER}", "software", "ovs", "controller-action"),
        ("tap-payroll", "software", "tc", "port-off-eswitch"),
        ("p1", "software", "tc", "legacy-mode"),
    ],
)
def test_a_packet_gets_the_place_and_the_cause_that_check_would_give(actions, place, layer, cause):
    [stage] = packet(f"actions={actions}")["stages"]
    assert (stage["place"], stage["layer"], stage["cause"] and stage["cause"]["id"]) == (place, layer, cause)


def test_an_established_connection_has_the_mark_that_its_first_packet_committed():
    found = packet(FIREWALL)
    assert [(each["ct_state"], each["actions"]) for each in found["stages"][1:]] == [(["est", "trk"], "pf0vf1")]
    assert (found["runs"], found["first"]["stages"][1]["ct_state"]) == ("hardware", ["new", "trk"])


def test_a_load_balancer_hashes_only_a_connections_first_packet():
    found = packet("""
        ip actions=ct(zone=7,nat),recirc(1)
        table=1,priority=9,ct_state=+new+trk actions=hash(l4(0)),recirc(2)
        table=2 actions=ct(commit,zone=7,nat(dst=10.0.0.2:8080)),pf0vf1
        table=1,priority=8,tcp,nw_dst=10.0.0.2,tp_dst=8080 actions=pf0vf1
    """)
    assert (found["runs"], found["stages"][-1]["actions"]) == ("hardware", "pf0vf1")
    assert (found["first"]["cause"]["id"], len(found["first"]["stages"])) == ("dp-hash", 3)


@pytest.mark.parametrize("told", [{"text": f"{TCP},ct_state=trk|new"}, {"states": [read_state("trk,new")]}])
def test_conntracks_answer_can_be_given(told):
    found = packet(FIREWALL, **told)
    assert ([each["ct_state"] for each in found["stages"]], found["first"]) == ([[], ["new", "trk"]], None)


def test_first_packets_that_an_old_driver_refuses_are_no_finding():
    report = prediction_json(predicted(FIREWALL, sample=OLD_KERNEL, packets=[TCP]))
    assert (report["status"], report["packets"][0]["first"]["cause"]["id"]) == ("fine", "ct-state-new")


def test_a_stage_follows_the_one_that_fell_back():
    found = packet(FIREWALL.replace("ct(zone=7),", "trunc(64),ct(zone=7),"))
    assert [each["cause"]["id"] for each in found["stages"]] == ["unsupported-action", "earlier-stage"]


def test_connections_that_the_nic_never_holds():
    assert packet(FIREWALL, "in_port=pf0vf0,icmp")["cause"]["id"] == "ct-protocol"
    never = "ip actions=ct(zone=7),recirc(1)\ntable=1 actions=pf0vf1"
    assert packet(never)["cause"]["id"] == "ct-never-committed"
    assert packet(never, flows=TRACKED)["runs"] == "hardware"  # the other direction commits it


def test_it_says_what_depends_on_the_card_until_a_flow_has_shown_it():
    actions = "push_vlan(vid=5,pcp=0),pf0vf1"
    assert packet(f"actions={actions}")["depends_on"] == ["support for VLAN actions"]
    assert packet(f"actions={actions}", flows=[live("pf0vf1", "pop_vlan,pf0vf0")])["depends_on"] == []

    rules, ping = "icmp,icmp_type=8 actions=pf0vf1", "in_port=pf0vf0,icmp,icmp_type=8"
    doubtful = packet(rules, ping)
    assert (doubtful["runs"], doubtful["cause"]["confidence"]) == ("software", "likely")
    assert "flex parser" in doubtful["depends_on"][0]
    assert packet(rules, ping, flows=[live("pf0vf1", "pf0vf0", "ipv4(proto=1),icmp(type=8)")])["runs"] == "hardware"


def test_a_certain_refusal_depends_on_nothing():
    found = packet("actions=check_pkt_len(size=9,gt(pf0vf1),le(drop))", sample=card(0x1017, "dmfs"))
    assert (found["cause"]["id"], found["depends_on"]) == ("length-check", [])


def test_a_tunnels_packet_gets_the_outer_header_of_its_port():
    [stage] = packet("actions=pf0vf0", "in_port=vxlan0,tcp")["stages"]
    assert f"tunnel(tun_id=0x1389,src={hosts.PEER}," in stage["match"]
    assert stage["in_port"] == "vxlan_sys_4789"


@pytest.mark.parametrize(
    ("text", "words"), [("tcp", "give an in_port"), ("in_port=to-ex", "patch port"), ("--generate", "not a flow")]
)
def test_a_packet_must_enter_the_host_somewhere(text, words):
    with pytest.raises(BadPacket, match=words):
        packet(PLAIN, text)


def test_traffic_that_only_gets_a_rules_mask_leaves():
    report, effects = change(PLAIN, FLOWS, TAINT)
    assert (report["status"], effects) == ("finding", [("pf0vf0", "leaves", "unsupported-match", True)])
    assert report["rules"]["packets"] == {
        **dict.fromkeys(("may_leave", "enter", "may_enter"), 0),
        "total": 1000,
        "hardware": 1000,
        "leave": 900,
    }
    [effect] = report["rules"]["effects"]
    assert (effect["hits"], effect["rules"]) == (False, [f"table=0,{TAINT}"])


def test_traffic_enters_when_the_rule_goes():
    tainted = live("pf0vf0", "pf0vf1", "skb_mark(0/0x1),ipv4(frag=no)", marker="dp:ovs")
    report, effects = change(PLAIN + TAINT, [tainted], f"-{TAINT}")
    assert (report["status"], effects) == ("fine", [("pf0vf0", "enters", "unsupported-match", True)])


@pytest.mark.parametrize("match", ["tcp,tp_dst=22", "udp", "tcp", "ip,nw_dst=10.0.0.0/8", "sctp"])
def test_a_flow_that_a_rule_splits_may_leave(match):
    rule = f"priority=99,{match},in_port=1 actions={TO_CONTROLLER}"
    report, effects = change(PLAIN, FLOWS, rule)
    assert (report["status"], effects) == ("finding", [("pf0vf0", "leaves", "controller-action", False)])
    assert (report["rules"]["packets"]["may_leave"], report["rules"]["effects"][0]["hits"]) == (900, True)


def test_a_rule_that_todays_flows_rule_out_is_only_listed():
    udp = live("pf0vf0", "pf0vf1", "ipv4(proto=17,frag=no)")
    report, effects = change(PLAIN, [udp], rule := f"priority=99,tcp actions={TO_CONTROLLER}")
    assert (report["status"], effects, report["rules"]["unreached"]) == ("fine", [], [f"table=0,{rule}"])


def test_what_is_on_the_cpu_today_is_no_finding():
    rules = f"priority=10 actions={TO_CONTROLLER}"
    report, effects = change(rules, [live("pf0vf0", TO_CONTROLLER, marker="dp:ovs")], TAINT)
    assert (report["status"], effects) == ("fine", [])


def test_a_flow_in_the_nic_overrules_what_inhw_holds_against_it():
    flow = live("pf0vf0", "pf0vf1,pf0vf1")
    assert change("priority=1 actions=pf0vf1,pf0vf1", [flow], "priority=9,udp actions=pf0vf1,pf0vf1")[1] == []


def test_a_later_stage_is_traced_with_todays_state_and_weighed_once():
    report, effects = change(FIREWALL, TRACKED, "table=1,priority=99,ct_state=+trk+dnat,udp actions=drop")
    assert (effects, report["notes"]) == ([("pf0vf0", "leaves", "unsupported-match", True)], [])
    assert [report["rules"]["packets"][key] for key in ("total", "leave")] == [1000, 990]


def test_new_conntrack_needs_a_commit():
    lookup = "priority=99,ip,in_port=2 actions=ct(zone=7),recirc(1)\n"
    assert change(PLAIN, FLOWS, lookup + "table=1 actions=pf0vf0")[1][0][2] == "ct-never-committed"
    assert change(PLAIN, FLOWS, lookup + "table=1 actions=ct(commit,zone=7),pf0vf0")[1] == []


def test_an_accepted_cause_passes_the_gate():
    policy = Policy((AcceptConfig(cause="unsupported-match", reason="ticket 7"),))
    report, _ = change(PLAIN, FLOWS, TAINT, policy=policy)
    assert (report["status"], report["rules"]["effects"][0]["cause"]["accepted"]) == ("fine", "ticket 7")


@pytest.mark.parametrize(
    ("flows", "rules", "more", "note"),
    [
        ((), TAINT, {}, "No traffic passes"),
        (FLOWS, "table=9 actions=drop", {"most_flows": 1}, "1 flow with 100 packets"),
        ([live("pf0vf0", "p0")], "table=9 actions=drop", {}, "does not forward 1 flow"),
        ([*FLOWS, live("gone0", "p0")], "table=9 actions=drop", {}, "does not forward 1 flow"),
        (FLOWS, "".join(f"udp,tp_dst={n} actions=port{n}\n" for n in range(MOST_PROBES)), {}, "split 2 flows"),
    ],
    ids=["idle", "limit", "unlike", "port gone", "crowded"],
)
def test_what_was_not_traced_is_never_called_fine(flows, rules, more, note):
    report, _ = change(PLAIN, flows, rules, **more)
    assert report["status"] == "inconclusive"
    assert note in report["notes"][0]


def test_each_packet_is_in_one_stream():
    first = [live("pf0vf0", "ct,recirc(0x1)", f"ipv4(dst=10.0.0.{n})", 100 * n) for n in (1, 2, 3)]
    later = [live("pf0vf0", "pf0vf1", f"ipv4(dst=10.0.0.{n})", 100 * n, chain=1) for n in (3, 2, 1)]
    stale = live("pf0vf0", "pf0vf1", chain=9)
    found = streams([*first, *later, stale], {})
    assert [(each.packets, each.flows) for each in found] == [
        (100 * (n + 1), (first[n], later[2 - n])) for n in (2, 1, 0)
    ]


def test_the_whole_report(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    flows = [*TRACKED, live("pf0vf1", "pf0vf0", packets=400)]
    rules = f"{TAINT}\npriority=99,udp,in_port=2,tp_dst=53 actions=pf0vf0,{TO_CONTROLLER}"
    today = FIREWALL + "priority=20,in_port=2 actions=pf0vf0"
    show(prediction_lines(predicted(today, flows, rules=rules, packets=[TCP])))
    stored, text = Path(__file__).with_name("reports") / "predict.txt", capsys.readouterr().out
    if os.environ.get("INHW_REWRITE"):
        stored.write_text(text)
    assert text == stored.read_text()
    assert max(map(len, text.splitlines())) <= 80


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    asked = []

    def predict(question, policy):
        asked.append(question)
        if "refuse" in (question.rules or ""):
            raise Refused("ovs-ofctl: -:2: unknown action refuse")
        return predicted(PLAIN, FLOWS, rules=question.rules, packets=question.packets)

    def command(*arguments, rules=None):
        if rules is not None:
            (tmp_path / "rules").write_bytes(rules)
        status = run(["predict", BRIDGE, *arguments, *["--rules", str(tmp_path / "rules")] * (rules is not None)])
        return status, *capsys.readouterr(), asked

    monkeypatch.setattr(prediction, "predict", predict)
    monkeypatch.setattr("os.geteuid", lambda: 0)
    return command


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_rules_as_people_save_it(command, encoding):
    status, out, _, asked = command("--json", rules=f"NXST_FLOW reply (xid=0x4):\r\n  {TAINT}".encode(encoding))
    assert (status, json.loads(out)["status"], asked[0].rules) == (1, "finding", f"\n{TAINT}\n")


@pytest.mark.parametrize(
    ("arguments", "rules", "words"),
    [
        ((), None, "--packet FLOW, --rules FILE or both"),
        (("--rules", "/nonexistent"), None, "No such file"),
        ((), b"# nothing yet\n\n", "holds no rule"),
        ((), b"\nactions=refuse", "rules, line 2: unknown action refuse"),
        (("--ct-next", "trk"), b"actions=drop", "Give --packet too"),
        (("--packet", TCP, "--ct-next", "established"), None, "not a state"),
        (("--packet", "tcp"), None, "give an in_port"),
    ],
)
def test_bad_input_is_a_usage_error(command, arguments, rules, words):
    status, out, err, _ = command(*arguments, rules=rules)
    assert (status, out) == (2, "")
    assert words in err


def test_a_host_that_could_not_be_read_gets_no_answer(monkeypatch, capsys):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr(prediction, "take_sample", lambda **_: hosts.host(HEALTHY, failures={"tc": "tc broke"}))
    assert (run(["predict", BRIDGE, "--packet", TCP]), capsys.readouterr().err) == (3, "inhw: tc broke\n")
    monkeypatch.setattr(prediction, "take_sample", lambda **_: HEALTHY)
    assert run(["predict", "br9", "--packet", TCP]) == 2
    assert f"no bridge br9. The bridges are {BRIDGE}" in capsys.readouterr().err
