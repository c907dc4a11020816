"""`--vm`, `--port` and `--match`, and the pipelines that reports list."""

import json
import re
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from agent.cli import run
from agent.console.exits import Exit
from agent.reports.check import exit_status, report_json, report_lines
from agent.reports.top import screen
from offload_checks.analysis.assessment import Notice, assess
from offload_checks.analysis.selection import NotFound, Selection, narrow
from offload_checks.analysis.traffic_match import BadMatch, parse_match
from offload_checks.check import sampler
from offload_checks.model.headers import headers
from offload_checks.model.sample import Counters, PortCounters
from ovs_flows.model import Bridge, Interface, Port
from switchdev.model import Inventory
from tests.unit import doctor_hosts as make
from tests.unit.ovn_traffic import ANY, LOGGED, TCP, UDP, A, B, Traffic
from tests.unit.test_busy_host import Filter, Host
from tests.unit.test_culprits import chassis, logged  # noqa: F401
from tests.unit.test_explain_logs import explain, failed, policed  # noqa: F401

NIC, OVS = "offloaded:yes, dp:tc", "dp:ovs"
UUID = "0a1b2c3d-0000-4000-8000-00000000beef"


def flow(chain, match, actions, marker=NIC, port=A, packets=900):
    counters = f"packets:{packets}, bytes:{64 * packets}, used:0.1s"
    return f"recirc_id({chain:#x}),in_port({port}),eth_type(0x0800),{match}, {counters}, {marker}, actions:{actions}\n"


def to(address, port=None, protocol="tcp"):
    return f"ipv4(dst={address},proto={6 if protocol == 'tcp' else 17})" + (f",{protocol}(dst={port})" if port else "")


EVERY = "ipv4(frag=no)"
BROKEN = (
    flow(2, EVERY, B, OVS)
    + flow(0, EVERY, "ct(zone=1,nat),recirc(0x1)")
    + flow(1, to("192.0.2.7", 443), "trunc(64),ct(zone=2),recirc(0x2)", OVS)
)
# DNS shares the first stage, and is the busier.
DUMP = BROKEN + flow(1, to("192.0.2.53", 53, "udp"), "pf0vf2", packets=5000) + flow(0, EVERY, "p0", port="pf0vf3")


def outline(report):
    """Each pipeline as its chains, with a star on the one that left the NIC."""
    stages = (pipeline["stages"] for pipeline in report["pipelines"])
    return [" ".join(f"{stage['chain']}{'*' * stage['left_nic']}" for stage in each) for each in stages]


HTTPS = "eth(dst=02:00:00:00:00:07),eth_type(0x0800),ipv4(src=10.0.0.0/255.0.0.0,dst=192.0.2.7,proto=6),tcp(dst=443)"
IN_TUNNEL = "tunnel(src=198.51.100.1,dst=198.51.100.2,tp_dst=4789),eth_type(0x86dd),ipv6(dst=2001:db8::7,proto=17)"
TAGGED = "eth_type(0x8100),vlan(vid=5),encap(eth_type(0x0800),ipv4(dst=192.0.2.7,proto=6),tcp(src=1024/0xfc00))"


@pytest.mark.parametrize(
    ("match", "passes", "fails"),
    [
        (HTTPS, ["tcp", "TCP, 443", "proto=6", "ip", "port=80"], ["udp", "ipv6", "arp", "tcp6", "icmp", "dport=80"]),
        (HTTPS, ["192.0.2.7", "net 192.0.2.0/24", "src=10.1.2.3"], ["192.0.2.8", "src=192.0.2.7", "2001:db8::7"]),
        (HTTPS, ["tcp and dst port 443", "nw_dst=192.0.2.7,tp_dst=0x1bb"], ["udp_dst=443", "dst host 10.0.0.1"]),
        (HTTPS, ["dst=192.0.2.7:443", "ether dst 02:00:00:00:00:07"], ["dst=192.0.2.7:80", "dl_dst=02:00:00:00:00:08"]),
        (IN_TUNNEL, ["udp6", "dst=[2001:db8::7]:53", "2001:db8::/32"], ["198.51.100.2", "dst=2001:db8::8"]),
        (TAGGED, ["ip,dst=192.0.2.7", "sport=2047"], ["arp", "sport=2048"]),
        ("eth_type(0x0806),arp(op=1)", ["arp"], ["53", "tcp"]),
        ("eth_type(0x0800),ipv4(dst=0.0.0.0/0.0.0.0,proto=1)", ["icmp,dst=192.0.2.9"], ["port=7"]),
    ],
)
def test_which_flows_can_carry_some_traffic(match, passes, fails):
    assert [text for text in passes + fails if parse_match(text).may_pass([headers(match)])] == passes


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" , ", "empty"),
        ("port=65536", "a port from 0 to 65535"),
        ("nw_dst=443", "an address"),
        ("192.0.2.300", "'192.0.2.300' is not"),
        ("192.0.2.7:99999", "a port"),
        ("tcp,dst", "dst has no value"),
        ("proto=256", "no protocol"),
        ("tcp,udp", "two protocols"),
        ("tcp or udp", "'or' is not supported"),
        ("in_port=3", "--port"),
    ],
)
def test_a_bad_match_is_named(text, words):
    with pytest.raises(BadMatch, match=re.escape(words)):
        parse_match(text)


@pytest.mark.parametrize("command", [["check"], ["top"], ["explain", "-"]])
@pytest.mark.parametrize("option", [["--match", "web"], ["--match", ""], ["--vm", ""], ["--port", ""]])
def test_bad_options_are_refused_before_anything_is_read(command, option, capsys):
    assert run([*command, *option]) == Exit.USAGE
    assert option[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "pipelines", "flows", "status"),
    [
        ("", ["0 1* 2"], 5, "finding"),
        ("--match tcp,443 --port pf0vf0", ["0 1* 2"], 3, "finding"),
        ("--match udp", ["0 1", "0"], 3, "fine"),
        ("--port pf0vf0", ["0 1* 2", "0 1"], 4, "finding"),
        ("--port pf0vf1", ["0 1* 2"], 3, "finding"),
        ("--port pf0vf2", ["0 1"], 2, "fine"),
        ("--port pf0vf2 --port p0", ["0 1", "0"], 3, "fine"),
        ("--port pf0vf0 --match tcp --match dport=22", [], 0, "inconclusive"),
    ],
)
def test_a_dump_is_narrowed_to_whole_pipelines(explain, options, pipelines, flows, status):  # noqa: F811
    code, report = explain(DUMP, "--json", *options.split())
    assert (outline(report), len(report["flows"]), report["status"]) == (pipelines, flows, status)
    assert code == (status == "finding")
    assert ("Other traffic has a finding." in explain(DUMP, *options.split())[1]) == (status != "finding")


def test_the_manual_shows_a_real_pipeline(explain):  # noqa: F811
    page = (Path(__file__).parents[2] / "docs/narrowing.md").read_text()
    assert re.search(r"Pipeline from .*?(?=```)", page, re.DOTALL)[0] in explain(BROKEN)[1]


@pytest.mark.parametrize(
    ("match", "pipelines"), [("dst=203.0.113.1", ["0 1*", "0 1"]), ("10.0.0.1", ["0 1"]), ("dst=10.0.0.9", [])]
)
def test_either_side_of_a_translation_finds_the_pipeline(explain, match, pipelines):  # noqa: F811
    balanced = flow(0, to("203.0.113.1"), "ct(zone=1,nat),recirc(0x1)")
    balanced += flow(1, to("10.0.0.1").replace("(", "(src=192.0.2.1,"), B)
    balanced += flow(1, to("10.0.0.2").replace("(", "(src=192.0.2.1,"), f"trunc(64),{B}", OVS, packets=5)
    assert outline(explain(balanced, "--json", "--match", match)[1]) == pipelines


def test_each_connection_of_a_crowded_stage_keeps_its_own_flows(explain):  # noqa: F811
    first = (flow(0, to(f"10.0.0.{n}"), "ct(zone=1,nat),recirc(0x1)", packets=n) for n in range(200))
    second = (flow(1, to(f"10.0.0.{n}", 80), f"trunc(64),{B}", OVS, packets=200 - n) for n in range(200))
    text = "".join([*first, *second])
    assert [each["packets"] for each in explain(text, "--json", "--match", "dst=10.0.0.7")[1]["flows"]] == [193, 7]
    pipelines = explain(text, "--json", "--all")[1]["pipelines"]
    assert [[stage["packets"] for stage in each["stages"]] for each in pipelines] == [[n, 200 - n] for n in range(200)]


@pytest.mark.parametrize(("rewrite", "stages"), [("ipv4(ttl=63)", ["1*"]), ("ipv4(dst=10.0.0.2)", ["0 1*"])])
def test_only_a_rewritten_field_may_differ_between_stages(explain, rewrite, stages):  # noqa: F811
    text = flow(0, to("10.0.0.1"), f"set({rewrite}),recirc(0x1)") + flow(1, to("10.0.0.2"), f"trunc(64),{B}", OVS)
    assert outline(explain(text, "--json", "--match", "dst=10.0.0.2")[1]) == stages


def test_missing_stages_are_admitted_and_a_loop_ends(explain):  # noqa: F811
    looped = flow(1, EVERY, "trunc(64),recirc(0x2)", OVS) + flow(2, EVERY, "recirc(0x1)", OVS)
    assert "Pipeline from pf0vf0, whose first and last stages were not seen:" in explain(looped)[1]


def test_log_lines_and_policers_of_other_ports_are_left_out(explain):  # noqa: F811
    text = DUMP + failed("pf0vf9") + policed("drop/pipe").replace("pf0vf2", "pf0vf8").replace("pf0vf3", "pf0vf7")
    found = {port: explain(text, "--json", "--port", port)[1]["causes"] for port in ("pf0vf3", "pf0vf8", "pf0vf9")}
    ids = {port: [cause["id"] for cause in causes] for port, causes in found.items()}
    assert ids == {"pf0vf3": [], "pf0vf8": ["policer-ahead"], "pf0vf9": ["tc-add-failed"]}


def test_a_port_is_found_by_its_number_and_by_its_name(explain):  # noqa: F811
    text = "port 2: pf0vf0\nport 3: pf0vf1\n" + flow(0, EVERY, "3", port="2") + flow(0, EVERY, "5", port="4")
    assert [len(explain(text, "--json", "--port", name)[1]["flows"]) for name in ("2", "pf0vf1", "5")] == [1, 1, 1]


@pytest.mark.parametrize(("option", "words"), [("--vm", "bundle"), ("--port", "pf0vf0, pf0vf3")])
def test_a_name_that_a_dump_lacks_is_an_error(option, words, tmp_path, capsys):
    (tmp_path / "dump").write_text(DUMP)
    assert run(["explain", option, "pf0", str(tmp_path / "dump")]) == Exit.USAGE
    assert words in capsys.readouterr().err


C = "pf0vf2"
OWNERS = {A: {"vm-name": "web"}, B: {"vm-name": "db", "vm-id": UUID}, C: {"vm-name": "idle", "iface-id": "lsp-7"}}


def samples():
    """web sends UDP to db in the NIC and TCP on the CPU."""
    traffic = Traffic().flow(A, 0, ANY, "ct(zone=1),recirc(0x1)", hardware=400).flow(A, 1, UDP, B, hardware=300)
    traffic.flow(A, 1, TCP, LOGGED + B, software=100, layer="ovs")
    traffic.cpu[A] = 100
    for sample in map(traffic.sample, (0, 2)):
        ports = tuple(Port(name, (Interface(name, external_ids=ids),)) for name, ids in OWNERS.items())
        switch = replace(sample.host.switch, bridges=(Bridge("br0", ports),))
        counters = replace(sample.counters, ports=sample.counters.ports | {C: PortCounters("representor")})
        yield replace(make.host(sample, switch=switch), counters=counters)


REPORT = assess(*samples())


@pytest.mark.parametrize(
    ("selection", "pipelines", "ports", "ratio", "status"),
    [
        (Selection(vms=("web",)), ["0 1*", "0 1"], [A], 0.75, Exit.FINDING),
        (Selection(vms=(UUID.upper(),)), ["0 1*", "0 1"], [B], 0.75, Exit.FINDING),
        (Selection(vms=("db",), match=parse_match("udp")), ["0 1"], [B], 0.75, Exit.FINE),
        (Selection(ports=("lsp-7",)), [], [C], None, Exit.FINE),
        (Selection(match=parse_match("tcp")), ["0 1*"], [A], 0.75, Exit.FINDING),
    ],
)
def test_a_live_report_is_narrowed(selection, pipelines, ports, ratio, status):
    report = narrow(REPORT, selection)
    document = report_json(report, False)
    assert (outline(document), [port["name"] for port in document["ports"]]) == (pipelines, ports)
    assert (document["summary"]["offload_ratio"], exit_status(report)) == (ratio, status)
    assert document["selection"]["any_finding"]
    assert report_lines(report, False)[-1].endswith("Other traffic has a finding.") == (status == Exit.FINE)


def test_faults_of_the_host_stay_and_those_of_other_vms_go():
    notices = tuple(Notice("x", subject, "", "") for subject in ("ovs", A, C))
    kept = {vm: narrow(replace(REPORT, notices=notices), Selection((vm,))).notices for vm in ("idle", "db")}
    assert {vm: [each.subject for each in found] for vm, found in kept.items()} == {
        "idle": ["ovs", C],
        "db": ["ovs", A],
    }


def test_an_unknown_name_is_an_error_unless_the_host_could_not_be_read():
    with pytest.raises(NotFound, match="db, idle, web"):
        narrow(REPORT, Selection(vms=("wbe",)))
    assert exit_status(narrow(replace(REPORT, failures={"ovsdb": "down"}), Selection(vms=("wbe",)))) == Exit.BLIND


def test_a_culprit_goes_with_its_flows_and_keeps_its_share_of_the_host(chassis):  # noqa: F811
    report = chassis.check(logged(chassis))
    whole = report_json(report, False)["culprits"]
    found = [
        report_json(narrow(report, Selection(match=parse_match(text))), False)["culprits"] for text in ("ip", "arp")
    ]
    assert whole and found == [whole, []]


def test_a_busy_hosts_healthy_flows_are_read_or_said_to_be_left_out(monkeypatch):
    Host(monkeypatch).filters = [Filter(number, hardware=number) for number in range(1, 301)]
    selection = Selection(ports=(socket.if_indextoname(1),))  # where every filter sends
    monkeypatch.setattr(
        "offload_checks.collect.scan.read_counters",
        lambda _: Counters(0, {selection.ports[0]: PortCounters("representor")}),
    )
    samples = (sampler(each)(dated=False, read_inventory=Inventory) for each in (selection, None))
    documents = [report_json(narrow(assess(None, sample), selection), False) for sample in samples]
    counts = [(each["summary"]["flows"]["total"], each["selection"]["unread_flows"]) for each in documents]
    assert counts == [(300, 0), (0, 300)]


def test_a_bundle_is_narrowed(capsys):
    def explained(*options):
        run(["explain", "--json", *options, str(Path(__file__).parent / "data/bundle-v1.tar.gz")])
        return json.loads(capsys.readouterr().out)["flows"]

    flows = explained()
    port = next(each["in_port"] for each in flows if each["place"] == "hardware")
    expected = [each for each in flows if port in (each["in_port"], *(each["actions"] or "").split(","))]
    assert explained("--port", port) == expected != flows


def test_handshakes_at_a_shared_stage_do_not_take_the_mark_from_a_fault():
    traffic = Traffic().connections(30).flow(A, 1, UDP, LOGGED + B, software=500, layer="ovs")
    assert outline(report_json(traffic.report(), False)) == ["0 1*"]


@pytest.mark.parametrize("selection", [None, Selection(vms=("web",))])
def test_top_marks_the_stage_and_keeps_to_its_screen(selection):
    report = narrow(REPORT, selection)
    assert sum("<- left the NIC here" in line for line in screen(report, 24, 80)) == 1
    assert all(len(screen(report, height, 80)) <= height for height in range(30))


@pytest.mark.parametrize("command", [["check"], ["top", "--count", "1", "--interval", "0.1"]])
def test_the_commands_take_the_options(command, monkeypatch, capsys):
    def take_sample(previous=None, **_):
        return list(samples())[previous is not None]

    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("offload_checks.collect.extack.sweep", lambda: None)
    monkeypatch.setattr("offload_checks.check.take_sample", take_sample)
    monkeypatch.setattr("offload_checks.origins.tracer.Tracer.blamed", lambda _, report: report)
    assert run([*command, "--json", "--vm", "db", "--match", "udp"]) == Exit.FINE
    assert outline(json.loads(capsys.readouterr().out)) == ["0 1"]
    assert run([*command, "--port", "pf0vf9"]) == Exit.USAGE
    assert "no port 'pf0vf9'" in capsys.readouterr().err
