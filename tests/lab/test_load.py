"""A host whose flows have fallen back by the thousand. How fast it is scanned is for tests/bench/scan to say."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.lab.causes_rig import FLOWS
from tests.lab.labkit.disk import PYTHON
from tests.lab.load_rig import CPU_SHARE, INTERVAL, SET_UP, Service, datapath_ports

VARIED = Path(__file__).with_name("datapath_flows.txt").read_text().splitlines()[1:]
MACS = "020000000002020000000001"
UDP = "4500001c00010000401100000a0000010a000002" + "0007000700080000"
# What `ovs-dpctl` can't write is made by OVS itself: an OpenFlow rule, and a frame for it.
TRAFFIC = {
    "udp,vlan_tci=0,actions=push_mpls:0x8847,output:b": f"{MACS}0800{UDP}",
    "mpls,mpls_label=16,actions=pop_mpls:0x0800,output:b": f"{MACS}884700010140{UDP}",
    "dl_vlan=7,actions=output:b": f"{MACS}810060070800{UDP}",
    "dl_type=0x88cc,actions=drop": f"{MACS}88cc",
    "dl_type=0x1234,actions=group:1": f"{MACS}1234",
    "dl_type=0x05ff,actions=output:b": f"{MACS}0010424203",
    "ipv6,actions=ct(commit,zone=3),output:b": f"{MACS}86dd6000000000081140{'20010db8' * 8}0007000700080000",
    "tcp,actions=ct(commit,alg=ftp),output:b": f"{MACS}0800{UDP[:6]}28{UDP[8:18]}06{UDP[20:40]}04000015{'0' * 16}5002",
    "arp,actions=output:b,mod_dl_src:02:00:00:00:00:09,output:br0": f"{MACS}08060001080006040001",
}
BRIDGE = """
sysctl -qw net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1
for port in a b; do ip link add name $port up type veth peer name $port-peer; ip link set $port-peer up; done
ovs-vsctl add-br br0 -- set-fail-mode br0 secure -- add-port br0 a -- add-port br0 b
for type in vxlan geneve; do
    ovs-vsctl add-port br0 $type -- set Interface $type type=$type options:remote_ip=flow options:key=flow
done
ovs-ofctl -O OpenFlow15 add-group br0 group_id=1,type=select,bucket=output:b,bucket=output:br0
ovs-appctl revalidator/pause
ovs-appctl vlog/set unixctl:file:dbg
"""
READ_BOTH = """
import json
from offload_checks.collect.sources.vswitchd import Vswitchd
from offload_checks.datapath.dump import Datapath
from offload_checks.model.flows import ufid_from_cookie
from offload_checks.tc.table import COOKIE

ovs = Vswitchd(60)
datapath = Datapath({port.number: port.name for port in ovs.ports()})
rows, outlines = datapath.flows()
ours = {}
for head, tail, _, packets, size, kind in zip(*rows.keys, *rows[1:]):
    ufid = ufid_from_cookie(COOKIE.pack(head, tail))
    ours[ufid] = [*datapath.exact(ufid), outlines[kind].match, packets, size]
theirs = {
    flow.ufid: [flow.in_port, flow.chain, flow.match, flow.actions, flow.outline[0], flow.packets, flow.bytes]
    for flow in ovs.dump("ovs", 0)
}
print(json.dumps([ours, theirs]))
"""
RECORDINGS = Path(__file__).parents[1] / "unit/data"  # for test_datapath.py
RECORD = """
import json, socket, struct
from offload_checks.collect.sources.vswitchd import Vswitchd
from ovs_flows import appctl
from switchdev import netlink

request = struct.pack("=BB2xi", 3, 1, socket.if_nametoindex("ovs-system"))
messages = [each.hex() for each in netlink.replies(netlink.GENERIC, netlink.family_id("ovs_flow"), request)]
ports = {port.number: port.name for port in Vswitchd(60).ports()}
lines = appctl.call("dpctl/dump-flows", "-m").splitlines()
print(json.dumps({"ports": ports, "messages": messages, "lines": lines}, indent=0))
"""
DUMPS_ASKED = "grep -c 'request dpctl/dump-flows' /var/log/openvswitch/ovs-vswitchd.log || true"


def add_flows(host, lines, first=1):
    numbers = datapath_ports(host)
    ports = numbers | {"vxlan": numbers["vxlan_sys_4789"], "geneve": numbers["genev_sys_6081"]}
    flows = (line.format(**ports).split() for line in lines)
    commands = (
        f"ovs-dpctl add-flow 'ufid:{number:08x}-0000-0000-0000-000000000000 {match}' '{actions}'"
        for number, (match, actions) in enumerate(flows, first)
    )
    host.sh("\n".join(commands))


def causes(host, options=""):
    """What `check` finds, and how many dumps it asked of ovs-vswitchd."""
    before = int(host.sh(DUMPS_ASKED).out)
    report = host.json(f"inhw check --json --interval 0 {options}", check=False)
    assert report["status"] == "finding", report["sources"]
    found = {
        (each["id"], each["confidence"], each["fix"]): (each["flows"], each["software_packets"])
        for each in report["causes"]
    }
    return (report["summary"]["flows"], found), int(host.sh(DUMPS_ASKED).out) - before


@pytest.mark.parametrize("kernel", ["6.1", "6.12"])
def test_the_kernels_flows_read_as_ovs_prints_them_and_get_the_same_causes(labs, kernel):
    with labs.start(kernel=kernel) as (host,):
        host.sh(BRIDGE)
        host.sh("ovs-ofctl add-flows br0 -", stdin="".join(f"in_port=a,{rule}\n" for rule in TRAFFIC))
        frames = f"{FLOWS} frames a-peer {' '.join(TRAFFIC.values())}"
        host.until(f"{frames}; (($(ovs-dpctl dump-flows | grep -cv packets:0) >= {len(TRAFFIC)}))", timeout=20)
        # Debian's 6.12 logs a WARNING of its own at an action that sets tunnel options.
        varied = [line for line in VARIED if kernel == "6.1" or not re.search(r" set\(tunnel.*(geneve|gbp)\(", line)]
        add_flows(host, varied)
        ours, theirs = json.loads(host.sh(f"{PYTHON} -", stdin=READ_BOTH).out)
        assert len(theirs) >= len(varied) + len(TRAFFIC)
        assert ours == theirs
        if os.environ.get("INHW_REWRITE"):
            (RECORDINGS / f"datapath-{kernel}.json").write_text(host.sh(f"{PYTHON} -", stdin=RECORD).out)

        ports = datapath_ports(host)
        host.sh(f"{FLOWS} datapath 2500 {ports['b']} {ports['a']}")
        from_the_kernel, dumps = causes(host)
        from_ovs, more_dumps = causes(host, "--all")
        assert from_the_kernel == from_ovs
        assert dumps == more_dumps - 1

        if kernel != "6.1":
            return
        unknown = "set(tunnel(tun_id=0x1,dst=192.0.2.2,ttl=64,erspan(ver=1,idx=0x7),flags(key))),{vxlan}"
        add_flows(host, ["in_port({b}),eth(),eth_type(0x0800),ipv4(dst=10.9.9.9,frag=no) " + unknown], first=1000)
        (counts, _), dumps = causes(host)
        assert (counts["total"], dumps) == (from_ovs[0]["total"] + 1, more_dumps)


def test_a_service_whose_scans_are_rare_stays_cheap_and_does_not_go_blind(hv):
    hv.sh(SET_UP)
    hv.sh(f"SKIP_HW=1 {FLOWS} filters 20000 pf0vf1 pf0vf0")
    with Service(hv).running("cpu_share = 0.02\n") as service:
        first = service.scrape()
        assert first.total("inhw_scan_interval_seconds") > 120
        assert first.total("inhw_cause_flows", cause="tc-policy") == 20000
        with service.link_churn():
            before = service.usage()
            seconds = service.seconds_to_name_a_fallback(timeout=100)
            scans = service.scrape().total("inhw_scan_cpu_seconds_total") - first.total("inhw_scan_cpu_seconds_total")
            background = service.share_since(before) - scans / seconds
            print(f"named after {seconds:.0f} s; beside its scans, {background:.1%} of a core")
            assert background < CPU_SHARE
        assert service.seconds_to_show_a_stopped_ovs() < 2 * INTERVAL
        hv.sh("systemctl start openvswitch-switch")
        service.seconds_until("curl -fsS 127.0.0.1:9947/healthz", timeout=60)
