"""Conntrack and NAT pipelines on the lean kernel, where OVS can put recirculation in tc."""

import json

import pytest

from agent.cli import run
from tests.lab.causes_rig import Case, Traffic, bridge, causes_by_ufid, check, crowded
from tests.lab.frames import echo, ipv4, tcp

# A firewall that translates a's address. Traffic of the cases below never gets here: their rules rank higher.
FIREWALL = """
priority=1,ip,actions=ct(table=200,zone=7,nat)
table=200,in_port=pf0vf0,ip,ct_state=+trk+new,actions=ct(commit,zone=7,nat(src=192.0.2.3)),output:pf0vf1
table=200,in_port=pf0vf0,ip,ct_state=+trk+est,actions=output:pf0vf1
table=200,in_port=pf0vf1,ip,ct_state=+trk+est,actions=mod_dl_dst:02:00:00:00:00:01,output:pf0vf0
"""
SERVER = """
import socket
connection, (peer, _) = socket.create_server(("", 5000)).accept()
open("/run/peer", "w").write(peer)
while connection.recv(1):
    connection.sendall(b"!")
"""
CLIENT = """
import socket, time
connection = socket.create_connection(("192.0.2.2", 5000))
while connection.send(b"?") and connection.recv(1):
    time.sleep(0.05)
"""


def pipeline(first="", second="", last="ip"):
    """Three stages. Each matches the destination, so that its flow shows which case it belongs to."""
    keep = "move:eth_dst[0..31]->reg0,move:eth_dst[32..47]->reg1[0..15]"
    return f"""
        ip,actions={first}ct(table={{1}},zone=1)
        table={{1}},ip,actions={keep},{second}ct(table={{2}},zone=2,commit)
        table={{2}},{last},actions={keep},output:pf0vf1
    """


TRUNCATE = "output(port=pf0vf1,max_len=64),"
CASES = {
    "first stage": Case("unsupported-action", "trunc", pipeline(first=TRUNCATE), ipv4(source="203.0.113.2")),
    "second stage": Case("unsupported-action", "trunc", pipeline(second=TRUNCATE), ipv4(source="203.0.113.3")),
    "invalid": Case("ct-state", "+inv", pipeline(last="ip,ct_state=+trk+inv"), ipv4(6, tcp(flags=0))),
    "ping": Case("ct-protocol", "icmp", "icmp,actions=ct(commit,zone=3),output:pf0vf1", ipv4(1, echo())),
    "one way": Case("ct-one-way-udp", "udp", "udp,actions=ct(zone=4),output:pf0vf1"),
    "no module": Case("kernel-module", "act_mpls", "ip,actions=push_mpls:0x8847,output:pf0vf1"),
    "no verdict": Case("nic-action", "no output", "ip,actions=ct(commit,zone=8),ct_clear"),
    "bare commit": Case("nic-action", "no output", "udp,actions=ct(commit,zone=6)"),
    # Older drivers refuse these, or keep their packets on the CPU.
    "committed one way": Case(None, "", "udp,actions=ct(commit,zone=5),output:pf0vf1"),
    "rewrite first": Case(None, "", "udp,actions=mod_tp_dst:10,ct(commit,zone=9),output:pf0vf1"),
}


@pytest.fixture(scope="module")
def host(lean):
    bridge(lean, 2)
    lean.sh("ovs-vsctl set Open_vSwitch . other_config:hw-offload=true")
    lean.sh("ovs-ofctl add-flows br0 -", stdin=FIREWALL)
    return lean


@pytest.fixture(scope="module")
def traffic(host):
    traffic = Traffic(host, CASES)
    traffic.wait_for_flows()
    return traffic


@pytest.fixture(scope="module")
def report(host, traffic):
    def settled(report):
        stages = [len(traffic.flows(report, name)) for name in CASES]
        as_meant = (any(traffic.causes(report, name)) == bool(case.cause) for name, case in CASES.items())
        return stages[:3] == [3, 3, 3] and set(stages[3:]) == {1} and all(as_meant)

    return check(host, until=settled)


def busy(report):
    return [flow for flow in report["flows"] if flow["rate"]]


@pytest.mark.core
def test_a_translated_connection_runs_in_hardware_at_every_stage(host):
    host.write("/run/server.py", SERVER)
    host.write("/run/client.py", CLIENT)
    host.sh("ip netns exec b python3 -IS /run/server.py &> /dev/null &")
    host.until("ip netns exec b ss -ltn | grep :5000")
    client = host.sh("ip netns exec a python3 -IS /run/client.py &> /dev/null & echo $!").out
    host.until(f"(($(cat /sys/kernel/debug/mlx5/{host.pf0}/ct/offloaded) == 2))")
    report = check(host, until=lambda report: len(busy(report)) == 4 and not report["causes"])
    filters = [each for port in (0, 1) for each in host.json(f"tc -j filter show dev pf0vf{port} ingress")]
    host.sh(f"kill {client}")

    assert host.sh("cat /run/peer").out == "192.0.2.3"
    assert all(each["options"].get("in_hw") for each in filters if "options" in each)
    assert "dp:ovs" not in host.sh("ovs-appctl dpctl/dump-flows -m").out
    stages = sorted((flow["in_port"], flow["chain"] > 0, flow["place"], flow["software_rate"]) for flow in busy(report))
    assert stages == [(f"pf0vf{port}", later, "hardware", 0) for port in (0, 1) for later in (False, True)]
    assert (report["status"], report["causes"]) == ("fine", [])


@pytest.mark.core
@pytest.mark.parametrize(("name", "broken"), [("first stage", 0), ("second stage", 1)])
def test_later_stages_name_the_one_that_broke(traffic, report, name, broken):
    flows = traffic.flows(report, name)
    culprit, *later = flows[broken:]
    assert (culprit["layer"], culprit["cause"]["id"]) == ("ovs", "unsupported-action"), flows
    assert traffic.causes(report, name)[broken + 1 :] == ["earlier-stage"] * (2 - broken), flows
    assert all(culprit["ufid"] in flow["cause"]["evidence"] and "trunc" in flow["cause"]["evidence"] for flow in later)
    (stages,) = (each["stages"] for each in report["pipelines"] if each["stages"][-1]["ufid"] == flows[-1]["ufid"])
    assert [stage["ufid"] for stage in stages] == [flow["ufid"] for flow in flows]
    # No connection is committed in the first zone, so packets may leave the NIC there already.
    left = next(flow for flow in flows if flow["cause"] and not flow["cause"]["expected"])
    assert [stage["ufid"] for stage in stages if stage["left_nic"]] == [left["ufid"]]


@pytest.mark.core
def test_a_state_that_the_card_refuses_is_named_with_its_stage(traffic, report):
    last = traffic.flows(report, "invalid")[-1]
    assert (last["place"], last["layer"], last["cause"]["id"]) == ("software", "tc", "ct-state"), last
    assert last["cause"]["evidence"] == f"stage recirc_id({last['chain']:#x}): ct_state(+inv)"


@pytest.mark.core
@pytest.mark.parametrize("name", ["ping", "one way"])
def test_a_connection_that_is_not_in_the_card(traffic, report, name):
    (flow,) = traffic.flows(report, name)
    assert (flow["place"], flow["cause"]["id"]) == ("hardware", CASES[name].cause), flow
    assert CASES[name].evidence in flow["cause"]["evidence"]


@pytest.mark.core
def test_an_action_whose_module_is_missing(traffic, report):
    (flow,) = traffic.flows(report, "no module")
    assert (flow["place"], flow["cause"]["id"]) == ("software", "kernel-module"), flow
    assert CASES["no module"].evidence in flow["cause"]["evidence"]


@pytest.mark.core
@pytest.mark.parametrize(("name", "zone"), [("bare commit", 6), ("no verdict", 8)])
def test_the_driver_takes_a_flow_that_ends_in_ct_yet_its_packets_reach_the_cpu(host, traffic, report, name, zone):
    (flow,) = traffic.flows(report, name)
    assert "HW_OFFLOAD" in host.sh(f"conntrack -L --zone {zone}").out
    assert (flow["place"], flow["software_rate"] > 0, flow["cause"]["id"]) == ("hardware", True, "nic-action"), flow
    assert CASES[name].evidence in flow["cause"]["evidence"]


@pytest.mark.core
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.cause is None])
def test_what_this_driver_offloads_is_not_blamed(traffic, report, name):
    (flow,) = traffic.flows(report, name)
    assert (flow["place"], flow["software_rate"], flow["cause"]) == ("hardware", 0, None), flow
    assert flow["packets"] > flow["software_packets"]


def test_a_busy_host_follows_the_same_chains_from_tc_alone(host, traffic, report):
    causes = causes_by_ufid(report)
    with crowded(host):
        busy = check(host, until=lambda busy: causes.keys() <= causes_by_ufid(busy).keys())
    assert causes_by_ufid(busy, among=causes) == causes


def test_explain_follows_the_same_chains(host, traffic, report, tmp_path, capsys):
    dump = tmp_path / "dump"
    dump.write_text(host.sh("ovs-appctl dpctl/dump-flows -m; tc -s filter show dev pf0vf0 ingress").out)
    assert run(["explain", "--json", str(dump)]) == 1
    explained = json.loads(capsys.readouterr().out)
    assert traffic.causes(explained, "first stage") == ["unsupported-action", "earlier-stage", "earlier-stage"]
    assert traffic.causes(explained, "second stage")[1:] == ["unsupported-action", "earlier-stage"]
    assert traffic.causes(explained, "invalid")[-1] == "ct-state"
