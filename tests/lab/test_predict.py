"""`inhw predict`, held against what OVS and the driver do once the rules are added. The tests share one host."""

import json

import pytest

from agent.cli import run
from tests.lab.causes_rig import bridge

# A firewall between a and b. c's stream to b takes another table, without conntrack.
RULES = """
priority=20,in_port=pf0vf2,actions=resubmit(,5)
priority=10,ip,actions=ct(table=1,zone=7)
table=1,priority=10,in_port=pf0vf0,ip,ct_state=+trk+new,actions=ct(commit,zone=7,exec(set_field:1->ct_mark)),pf0vf1
table=1,priority=10,in_port=pf0vf0,ip,ct_state=+trk+est,ct_mark=1,actions=pf0vf1
table=1,priority=10,in_port=pf0vf1,ip,ct_state=+trk+est,ct_mark=1,actions=pf0vf0
table=5,priority=10,actions=mod_vlan_vid:9,pf0vf1
"""
TRAFFIC = """
cat > /run/server.py << 'END'
import socket
connection, _ = socket.create_server(("", 5000)).accept()
while connection.recv(1):
    connection.sendall(b"!")
END
cat > /run/client.py << 'END'
import socket, time
connection = socket.create_connection(("192.0.2.2", 5000))
while connection.send(b"?") and connection.recv(1):
    time.sleep(0.05)
END
ip netns exec b python3 -IS /run/server.py &> /run/server.log &
wait_for 30 sh -c 'ip netns exec b ss -ltn | grep -q :5000'
ip netns exec a python3 -IS /run/client.py &> /run/client.log &
send_udp c 192.0.2.2:9 1000000 100 &> /run/udp.log &
"""
# No packet here has a mark or goes to port 22, and none is translated.
MARK = "table=5,priority=100,tcp,tp_dst=22,pkt_mark=1/1"
DNAT = "table=1,priority=100,udp,tp_dst=22,ct_state=+trk+dnat"
# All that OVS and the kernel hold, without the counters.
STATE = r"""
ovs-ofctl --no-stats --sort dump-flows br0
ovs-appctl dpctl/dump-flows -m | sed 's/packets:.* used:[^,]*,//; s/ flags:[^,]*,//' | sort
for port in pf0vf{0,1,2}; do tc -j filter show dev $port ingress | jq -c '.[] | [.chain, .pref, .options.handle]'; done
ovs-vsctl get Open_vSwitch . next_cfg; ovs-dpctl show | grep port; ip -br link
"""
LEFT_OVER = r"""
pgrep -l '^ovs|^unshare' | sort; readlink /proc/[0-9]*/ns/{mnt,net,pid} 2> /dev/null | sort -u || true
find /run /tmp /var/tmp /dev/shm -xdev \( -iname '*sandbox*' -o -name '*.ctl' -o -name '*.mgmt' -o -name 'conf.db*' \)
"""


def flows_of(port):
    return f"ovs-appctl dpctl/dump-flows -m | grep -F 'in_port({port})'"


def wait_for_hardware(host):
    established = "ct_state(0x2[2a]/.*packets:[1-9][0-9].*offloaded:yes"
    host.until(f"{flows_of('pf0vf2')} | grep 'packets:[1-9][0-9].*offloaded:yes'")
    host.until(f"{flows_of('pf0vf0')} | grep '{established}' && {flows_of('pf0vf1')} | grep '{established}'")


@pytest.fixture(scope="module")
def host(lean):
    bridge(lean, 3)
    lean.sh("ovs-vsctl set Open_vSwitch . other_config:hw-offload=true")
    lean.sh("ovs-ofctl add-flows br0 -", stdin=RULES)
    lean.sh(TRAFFIC)
    wait_for_hardware(lean)
    return lean


def predict(host, arguments, rules=""):
    result = host.sh(f"inhw predict {arguments} --json", stdin=rules, check=False)
    assert result.rc in (0, 1) and result.out, result.err
    return result.rc, json.loads(result.out)


def moves(report):
    return {(each["in_port"], each["move"], each["cause"]["id"]) for each in report["rules"]["effects"]}


@pytest.mark.core
def test_a_rule_that_taints_other_traffic_is_caught_and_the_switch_is_untouched(host):
    before = host.sh(STATE).out
    status, report = predict(host, "br0 --rules -", f"{MARK},actions=drop")
    assert host.sh(STATE).out == before
    assert (status, report["notes"], moves(report)) == (1, [], {("pf0vf2", "leaves", "unsupported-match")})
    [effect], packets = report["rules"]["effects"], report["rules"]["packets"]
    assert (effect["whole"], effect["hits"]) == (True, False)
    assert "pkt_mark=0x1/0x1" in effect["rules"][0]
    assert 10 <= packets["leave"] == effect["packets"] < packets["total"]

    host.sh(f"ovs-ofctl add-flow br0 {MARK},actions=drop")
    host.until(f"{flows_of('pf0vf2')} | grep -F 'skb_mark(0/0x1)' | grep dp:ovs")
    assert "dp:ovs" not in host.sh(flows_of("pf0vf0")).out


def test_taking_it_away_brings_the_traffic_back(host):
    host.sh(f"ovs-ofctl add-flow br0 {MARK},actions=drop")
    host.until(f"{flows_of('pf0vf2')} | grep 'packets:[1-9].*dp:ovs'")
    status, report = predict(host, "br0 --rules -", f"delete_strict {MARK}")
    assert (status, moves(report)) == (0, {("pf0vf2", "enters", "unsupported-match")})
    # OVS keeps a flow that matches more than it must, until it expires.
    host.sh(f"ovs-ofctl --strict del-flows br0 {MARK}; ovs-appctl revalidator/purge")
    wait_for_hardware(host)


def test_a_harmless_rule_passes_the_gate(host):
    status, report = predict(host, "br0 --rules -", "table=5,priority=100,tcp,tp_dst=22,actions=drop")
    assert (status, report["status"], report["rules"]["effects"]) == (0, "fine", [])


def test_a_packet_is_followed_through_conntrack(host):
    status, report = predict(host, "br0 --packet in_port=pf0vf0,tcp,tp_dst=5000 --packet in_port=pf0vf0,icmp")
    tcp, ping = report["packets"]
    stages = [(each["place"], each["ct_state"], each["actions"].partition(",recirc")[0]) for each in tcp["stages"]]
    assert stages == [("hardware", [], "ct(zone=7)"), ("hardware", ["est", "trk"], "pf0vf1")]
    assert (tcp["runs"], tcp["depends_on"]) == ("hardware", [])
    assert "ct(commit" in tcp["first"]["stages"][1]["actions"]
    assert (status, ping["runs"], ping["cause"]["id"]) == (1, "software", "ct-protocol")


def test_a_taint_behind_conntrack(host):
    status, report = predict(host, "br0 --rules -", f"{DNAT},actions=drop")
    assert (status, moves(report)) == (1, {(port, "leaves", "unsupported-match") for port in ("pf0vf0", "pf0vf1")})
    assert not any(each["hits"] for each in report["rules"]["effects"])

    host.sh(f"ovs-ofctl add-flow br0 {DNAT},actions=drop")
    for port in ("pf0vf0", "pf0vf1"):
        host.until(f"{flows_of(port)} | grep 'recirc_id(0x.*dp:ovs'")
    assert "offloaded:yes" in host.sh(flows_of("pf0vf2")).out


def test_explain_reads_the_switchs_own_trace(host, tmp_path, capsys):
    host.sh(f"ovs-ofctl add-flow br0 {DNAT},actions=drop")
    saved = tmp_path / "trace"
    saved.write_text(host.sh("ovs-appctl ofproto/trace br0 in_port=pf0vf0,tcp --ct-next trk,est").out)
    assert run(["explain", "--json", str(saved)]) == 1
    assert [each["id"] for each in json.loads(capsys.readouterr().out)["causes"]] == ["unsupported-match"]


def test_the_copy_forwards_as_the_switch_does(host):
    host.sh("""
        for vm in vm1 vm2 vm3 m1 m2; do ip link add $vm type veth peer name $vm-end; ip link set $vm-end up; done
        ovs-vsctl add-br br1 -- add-port br1 vm1 tag=5 -- add-port br1 vm2 tag=5 -- add-port br1 vm3 tag=5 \
            -- add-port br1 down -- set Interface down type=patch options:peer=up -- add-br br2 \
            -- add-port br2 up -- set Interface up type=patch options:peer=down -- add-bond br2 bond m1 m2 \
            -- add-port br2 far -- set Interface far type=vxlan options:remote_ip=198.51.100.2 options:key=9 \
            -- add-port br2 missing 2> /dev/null || true
        for vm in vm1 vm2 vm3 m1; do ip link set $vm up; done
        wait_for 30 sh -c 'ovs-appctl bond/show | grep -q "m1: enabled"'
        ovs-appctl fdb/add br1 down 5 02:00:00:00:00:0a; ovs-appctl fdb/add br2 m1 5 02:00:00:00:00:0a
        for port in vm3 down br1; do ovs-ofctl mod-port br1 $port no-flood; done
        ovs-ofctl add-flow br2 priority=9,in_port=up,udp,actions=mod_vlan_vid:6,far
    """)
    base = "in_port=vm1,dl_src=02:00:00:00:00:01,dl_dst=02:00:00:00:00:0"
    packets = [f"{base}a,tcp", f"{base}a,udp", f"{base}b,tcp"]
    _, report = predict(host, "br1 " + " ".join(f"--packet {each}" for each in packets))
    live = [host.sh(f"ovs-appctl ofproto/trace --names br1 {each} | tail -1").out.split()[-1] for each in packets]
    assert [each["stages"][0]["actions"] for each in report["packets"]] == live
    assert [each.rpartition(",")[2] for each in live] == ["m1", "vxlan_sys_4789", "vm2"]


def test_rules_that_ovs_refuses_are_a_usage_error(host):
    result = host.sh("inhw predict br0 --rules -", stdin="actions=drop\r\nactions=output:nowhere\r\n", check=False)
    assert (result.rc, result.out) == (2, "")
    assert "standard input, line 2" in result.err and "nowhere" in result.err


@pytest.mark.parametrize(("signal", "moment"), [("KILL", "ovsdb-server"), ("KILL", "ovs-ofctl"), ("TERM", "ovs-ofctl")])
def test_nothing_is_left_behind(host, signal, moment):
    """It is killed as the private switch starts, and while that takes the rules."""
    host.sh(f"({LEFT_OVER}) > /run/before")
    host.sh(f"""
        seq 20000 | sed 's/.*/table=9,reg0=&,actions=drop/' > /run/many
        inhw predict br0 --rules /run/many &> /run/predict.log &
        wait_for 60 pgrep -f '{"^ovs-ofctl .*add-flows unix:/proc" if moment == "ovs-ofctl" else "^ovsdb-server conf"}'
        private=/proc/$(pgrep -x unshare)
        [[ $(readlink $private/ns/net) != $(readlink /proc/1/ns/net) && ! -e $private/root/run/openvswitch ]]
        kill -{signal} $!
        wait $! || [[ $? -gt 128 ]]
    """)
    host.until(f"({LEFT_OVER}) > /run/after; ! grep -vxFf /run/before /run/after", timeout=30)
