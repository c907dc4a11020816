"""Causes provoked with real OpenFlow rules and host faults, as `inhw check` and `inhw explain` name them.

The tests share one host and change it as they go, so their order matters.
"""

import json

import pytest

from agent.cli import run
from tests.lab.causes_rig import CROWD, Case, Traffic, bridge, causes_by_ufid, check, crowded
from tests.lab.frames import arp, echo, ipv4, ipv6, ipv6_fragment, solicitation, tagged, tcp

OUT = "output:pf0vf1"
FIRST_FRAGMENT = ipv4(fragment=0x2000)

# ERSPAN is left out: its options make the openvswitch module of Debian's 6.12 log a kernel warning.
CASES = {
    "healthy": Case(None, "", f"actions={OUT}"),
    # What OVS keeps out of tc.
    "controller": Case("controller-action", "controller", f"actions={OUT},controller"),
    "select group": Case("dp-hash", "hash", "actions=group:1"),
    "truncation": Case("unsupported-action", "trunc", "actions=output(port=pf0vf1,max_len=64)"),
    "mark match": Case("unsupported-match", "skb_mark", f"pkt_mark=0/1,actions={OUT}"),
    "flow label": Case("unsupported-match", "label", f"ipv6,ipv6_label=0,actions={OUT}", ipv6()),
    "set mark": Case("unsupported-rewrite", "skb_mark", f"actions=set_field:7->pkt_mark,{OUT}"),
    "queue": Case("unsupported-rewrite", "skb_priority", f"actions=set_queue:1,{OUT}"),
    "ipv6 fragment": Case("ipv6-fragment", "frag", f"actions={OUT}", ipv6_fragment()),
    "fragment nat": Case("fragment-rewrite", "frag", f"ip,actions=mod_nw_src:192.0.2.9,{OUT}", FIRST_FRAGMENT),
    "odd protocol": Case(
        "rewrite-protocol", "proto=99", f"ip,nw_proto=99,actions=mod_nw_src:192.0.2.9,{OUT}", ipv4(99)
    ),
    "many actions": Case(
        "too-many-actions",
        "18 actions",
        "actions=" + ",".join(f"mod_dl_src:02:00:00:00:01:0{n},{OUT}" for n in range(9)),
    ),
    "ftp": Case("ct-helper", "helper=ftp", f"tcp,actions=ct(commit,alg=ftp),{OUT}", ipv4(6, tcp())),
    "vlan range": Case("vlan-mask", "vid", f"vlan_tci=0x1000/0x1f00,actions={OUT}", tagged(ipv4()), "/outer"),
    "conntrack": Case("recirc-unsupported", "recirc", f"ip,actions=ct(table={{1}})\ntable={{1}},actions={OUT}"),
    # What the NIC refuses.
    "to a tap": Case("port-off-eswitch", "vnet3", "actions=output:vnet3"),
    "from a veth": Case("port-off-eswitch", "veth0", f"actions={OUT}", source="/outer"),
    "hairpin": Case("hairpin", "pf0vf0", "actions=in_port"),
    "twice": Case("duplicate-output", "pf0vf1", f"actions={OUT},{OUT}"),
    "from the host": Case("internal-port", "br0", f"actions={OUT}", source="/br0", offline=False),
    "unknown unicast": Case("unicast-flood", "br0", f"actions={OUT},local"),
    "gre checksum": Case("gre-checksum", "csum", "actions=output:gre1"),
    "no route": Case("tunnel-route", "192.0.2.77", "actions=output:far", offline=False),
    "odd vxlan port": Case("tunnel-port-unregistered", "8472", "actions=output:odd", offline=False),
    "ipv4 fragment": Case("fragment-match", "frag=first", f"actions={OUT}", FIRST_FRAGMENT),
    "sctp": Case("sctp-match", "sctp", f"sctp,tp_dst=9,actions={OUT}", ipv4(132)),
    "mpls": Case("mpls", "push_mpls", f"ip,actions=push_mpls:0x8847,{OUT}"),
    "ecn": Case("nic-rewrite", "ECN", f"udp,actions=set_field:2->ip_ecn,{OUT}"),
    "set twice": Case("nic-rewrite", "twice", f"udp,actions=mod_tp_dst:1,{OUT},mod_tp_dst:2,output:pf0vf2"),
    "vlan priority": Case(
        "vlan-action", "priority", f"vlan_tci=0x1000/0x1000,actions=mod_vlan_pcp:3,{OUT}", tagged(ipv4())
    ),
    "icmp type": Case("nic-match", "icmp(type=8", f"icmp,icmp_type=8,actions={OUT}", ipv4(1, echo())),
    "commit": Case("ct-unavailable", "MLX5_TC_CT", f"ip,actions=ct(commit),{OUT}", offline=False),
    "meter": Case("meter", "ConnectX-5", f"actions=meter:1,{OUT}"),
    "length": Case(
        "length-check",
        "dmfs",
        f"actions=check_pkt_larger(200)->reg0[0],resubmit(,{{1}})\ntable={{1}},reg0=0,actions={OUT}",
    ),
    "silent peer": Case("tunnel-neighbour", "198.51.100.2", "actions=output:near", offline=False),
    # The host.
    "legacy port": Case("legacy-mode", "p1", "actions=output:p1", offline=False),
    "feature off": Case("tc-offload-off", "pf0vf1", "actions=output:pf0vf0", source="b/nic", offline=False),
    "no qdisc": Case("missing-qdisc", "pf0vf2", "actions=output:pf0vf0", source="c/nic", offline=False),
    # What belongs on the CPU.
    "arp": Case("arp", "ARP", f"arp,arp_op=1,actions={OUT}", arp()),
    "nd": Case("neighbour-discovery", "135", "icmp6,icmp_type=135,actions=controller", ipv6(58, solicitation())),
    "lldp": Case("link-control", "LLDP", "actions=controller", b"\x88\xcc" + bytes(46)),
    "broadcast": Case("flood", "broadcast", f"actions={OUT},local", destination="ff:ff:ff:ff:ff:ff"),
}
EXPECTED = {"arp", "nd", "lldp", "broadcast"}
# Only the driver's own words tell that the firmware lacks these.
WITHHELD = "push_vlan_2:outer_ipv4_ttl"
NEW_FLOWS, PUSH = "actions=move:udp_src->reg0[0..15]", "push_vlan:0x8100,mod_vlan_vid:5"
TRACED = {
    "vlan": Case("vlan-action", "vlan push action is not", f"udp,{NEW_FLOWS},{PUSH},{PUSH},{OUT}", varied=True),
    "ttl": Case("nic-match", "Matching on TTL", f"udp,nw_ttl=64,{NEW_FLOWS},{OUT}", varied=True),
}

FAULTS = """
ovs-vsctl set Open_vSwitch . other_config:hw-offload=true other_config:vlan-limit=2
ip tuntap add vnet3 mode tap
ip link add veth0 type veth peer name outer
for port in p0 p1 vnet3 veth0 outer br0; do ip link set $port up; done
ethtool -K p0 hw-tc-offload on
ip address add 198.51.100.1/24 dev p0
ip neighbour add 198.51.100.3 lladdr 02:00:00:00:00:33 dev p0
tunnel() { echo "-- add-port br0 $1 -- set Interface $1 type=$2 options:remote_ip=$3 options:key=$4 ${*:5}"; }
ovs-vsctl add-port br0 vnet3 -- add-port br0 veth0 -- add-port br0 p1 \\
    $(tunnel near vxlan 198.51.100.2 1) $(tunnel far vxlan 192.0.2.77 2) \\
    $(tunnel odd vxlan 198.51.100.3 3 options:dst_port=8472) \\
    $(tunnel gre1 gre 198.51.100.3 4 options:csum=true)
ovs-ofctl -O OpenFlow15 add-group br0 group_id=1,type=select,bucket=output:pf0vf1,bucket=output:pf0vf2
ovs-ofctl -O OpenFlow15 add-meter br0 'meter=1 pktps bands=type=drop rate=1000'
ethtool -K pf0vf1 hw-tc-offload off
tc qdisc del dev pf0vf2 ingress
ovs-appctl revalidator/purge
"""
SAVE = """
ovs-appctl dpctl/dump-flows -m > /run/flows
for port in pf0vf0 pf0vf1 veth0; do
    echo "# tc -s filter show dev $port ingress"; tc -s filter show dev $port ingress
    { echo "# tc -s -j filter show dev $port ingress"; tc -s -j filter show dev $port ingress; } >> /run/tc-json
done > /run/tc-text
"""


@pytest.fixture(scope="module")
def plain(hv):
    """One ordinary flow, which lasts through every test."""
    hv.set_firmware(without=WITHHELD)
    hv.sh("reload_driver")
    bridge(hv, 3)
    traffic = Traffic(hv, {"plain": CASES["healthy"]}, first=80)
    traffic.wait_for_flows()
    return traffic


@pytest.fixture(scope="module")
def traffic(hv, plain):
    hv.set_firmware(fail="ADD_VXLAN_UDP_DPORT:all")
    hv.sh(FAULTS, timeout=300)
    traffic = Traffic(hv, CASES)
    traffic.wait_for_flows()
    return traffic


def check_with_leaks(hv, traffic):
    return check(hv, until=lambda report: any(traffic.causes(report, "silent peer")))


@pytest.fixture(scope="module")
def report(hv, traffic):
    report = check_with_leaks(hv, traffic)
    hv.sh(SAVE)
    return report


@pytest.fixture(scope="module")
def saved(hv, report, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    for name in ("flows", "tc-text", "tc-json"):
        (folder / name).write_text(hv.sh(f"cat /run/{name}").out)
    return folder


def assert_named(flows, case):
    assert flows
    for flow in flows:
        assert (flow["cause"] and flow["cause"]["id"]) == case.cause, flow
        assert case.cause is None or case.evidence in flow["cause"]["evidence"], flow


@pytest.mark.core
def test_offload_off(hv, plain):
    assert plain.causes(check(hv, "--interval 0"), "plain") == ["offload-off"]


def test_at_least_twenty_causes_are_provoked():
    assert len({case.cause for name, case in CASES.items() if name not in EXPECTED} - {None, "unknown"}) >= 20


@pytest.mark.core
@pytest.mark.parametrize("name", CASES)
def test_check_names_the_cause(traffic, report, name):
    flows = traffic.flows(report, name)
    assert_named(flows, CASES[name])
    assert all(flow["cause"]["expected"] == (name in EXPECTED) for flow in flows if flow["cause"])


@pytest.mark.core
@pytest.mark.parametrize("files", ["flows", "tc-text", "tc-json", "tc-text flows tc-json"])
def test_explain_agrees_with_check(traffic, report, saved, files, capsys):
    assert run(["explain", "--json", *(str(saved / name) for name in files.split())]) == 1
    explained = json.loads(capsys.readouterr().out)
    by_ufid = {flow["ufid"]: flow for flow in explained["flows"]}
    assert (len(by_ufid), explained["summary"]["skipped_lines"]) == (len(explained["flows"]), 0)
    theirs, ours = {}, {}
    for name, case in CASES.items():
        for flow in traffic.flows(report, name):
            if "flows" in files or (flow["layer"] == "tc" and flow["in_port"] != "br0"):
                for verdicts, each in ((theirs, flow), (ours, by_ufid[flow["ufid"]])):
                    cause = case.offline and each["cause"] and each["cause"]["id"]
                    verdicts[name, flow["ufid"]] = (each["in_port"], each["place"], each["layer"], each["chain"], cause)
    assert len(ours) >= 15
    assert ours == theirs


def test_a_busy_host_gets_the_same_causes_from_tc_alone(hv, traffic, report):
    with crowded(hv):
        busy = check_with_leaks(hv, traffic)
    assert busy["summary"]["flows"]["hardware"] > CROWD
    causes = causes_by_ufid(report)
    assert causes_by_ufid(busy, among=causes) == causes


def test_the_flow_limit_is_reported_for_the_host(hv, report):
    hv.sh("ovs-appctl revalidator/pause; ovs-appctl upcall/set-flow-limit 5")
    try:
        assert "flow-limit" in [finding["id"] for finding in check(hv, "--interval 0")["findings"]]
    finally:
        hv.sh("ovs-appctl upcall/set-flow-limit 200000; ovs-appctl revalidator/resume")


@pytest.mark.core
def test_a_trace_names_what_the_firmware_lacks(hv, traffic, report):
    traffic.stop()
    traffic = Traffic(hv, TRACED, first=70)
    traffic.wait_for_flows()
    traced = check(
        hv, "--trace 2", lambda traced: all("unknown" not in traffic.causes(traced, name) for name in TRACED)
    )
    traffic.stop()
    for name, case in TRACED.items():
        assert_named(traffic.flows(traced, name), case)


def test_tc_policy(hv, plain, report):
    hv.sh("ovs-vsctl set Open_vSwitch . other_config:tc-policy=skip_hw; systemctl restart ovs-vswitchd", timeout=300)
    plain.add_rules()
    hv.until(f"ovs-appctl dpctl/dump-flows -m | grep 'dst={plain.macs['plain']}.*dp:tc, actions:pf0vf1'")
    assert plain.causes(check(hv, "--interval 0"), "plain") == ["tc-policy"]
