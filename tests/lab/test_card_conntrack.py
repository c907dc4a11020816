"""Chains and connection tracking on the firmware model, which need the lean kernel."""

import pytest

from tests.lab.card_rig import endpoint, ethtool_counters, listen, offer, switchdev

FIREWALL = """
table=0,ip,ct_state=-trk,actions=ct(table=1,zone=7,nat)
table=1,in_port=pf0vf0,ip,ct_state=+trk+new,actions=ct(commit,zone=7,nat(src=192.0.2.3:50000-50100)),output:pf0vf1
table=1,in_port=pf0vf0,ip,ct_state=+trk+est,actions=output:pf0vf1
table=1,in_port=pf0vf1,ip,ct_state=+trk+est,actions=mod_dl_dst:02:00:00:00:00:01,output:pf0vf0
"""

SERVER = """
import socket
tcp = socket.create_server(("", 5000))
connection, (peer, _) = tcp.accept()
while connection.recv(1):
    connection.sendall(peer[-1].encode())
"""

# Talks until 200 exchanges in a row have passed the CPU by.
CLIENT = """
import socket, subprocess
def slow_path():
    return subprocess.check_output(
        "nsenter -t1 -n sh -c 'ethtool -S pf0vf0; ethtool -S pf0vf1' | grep -w rx_packets", shell=True)
connection = socket.create_connection(("192.0.2.2", 5000))
before = None
while before != (before := slow_path()):
    for _ in range(200):
        connection.sendall(b"?")
        seen = connection.recv(1)
print(seen.decode())
"""


@pytest.fixture(scope="module")
def card(lean):
    lean.sh(switchdev(lean.pf0, 3) + endpoint(lean.pf0, 0, "a", 1) + endpoint(lean.pf0, 1, "b", 2) + listen("pf0vf2"))
    lean.sh("""
        ip link set pf0vf0 up; ip link set pf0vf1 up
        ovs-vsctl set open_vswitch . other_config:hw-offload=true other_config:max-idle=600000 \
            other_config:min-revalidate-pps=0
        ovs-vsctl add-br br0 -- set bridge br0 fail_mode=secure -- add-port br0 pf0vf0 -- add-port br0 pf0vf1
    """)
    lean.sh("ovs-ofctl add-flows br0 -", stdin=FIREWALL)
    return lean


def test_an_established_connection_is_translated_in_hardware(card):
    card.write("/run/server.py", SERVER)
    card.sh("ip netns exec b python3 /run/server.py &")
    card.until("ip netns exec b ss -ltn | grep :5000")
    assert card.sh("ip netns exec a python3 -", stdin=CLIENT).out == "3\n"
    both_stages = (
        "[.[] | select(any(.options.actions[]?; .stats.hw_packets >= 200)) | .chain > 0] | sort == [false, true]"
    )
    for device in ("pf0vf0", "pf0vf1"):
        card.until(f"tc -s -j filter show dev {device} ingress | jq -e 'debug | {both_stages}'", timeout=15)


def test_icmp_is_never_tracked_in_hardware(card):
    before = ethtool_counters(card, "pf0vf0")["rx_packets"]
    card.sh("ip netns exec a ping -c10 -A -w30 192.0.2.2")
    assert ethtool_counters(card, "pf0vf0")["rx_packets"] >= before + 10


def test_a_miss_in_a_later_chain_resumes_there_in_software(card):
    card.sh("ovs-vsctl del-br br0; tc qdisc del dev pf0vf0 ingress || true\n" + listen("pf0vf0"))
    card.sh("""
        tc filter add dev pf0vf0 ingress chain 4 protocol ip flower skip_hw action drop
        tc filter add dev pf0vf0 ingress protocol ip flower skip_sw ip_proto udp action goto chain 4
        send_udp a 192.0.2.2 10
    """)
    card.until("(($(sw_packets pf0vf0) >= 10))")
    card.until("[ $(hw_packets pf0vf0) = 10 ]", timeout=10)


@pytest.mark.parametrize("state", ["rel", "inv"])
def test_states_that_mlx5_cannot_match(card, state):
    rule = f"protocol ip flower ct_state +trk+{state} action drop"
    assert offer(card, "pf0vf2", rule) == (False, f"matching on ct_state +{state} isn't supported")


def test_a_card_without_conntrack(card):
    rule = "protocol ip flower action ct pipe action goto chain 2"
    assert offer(card, "pf0vf2", rule) == (True, "")
    with card.firmware(without="fdb_modify_header_fwd_to_table"):
        card.sh("reload_driver\n" + switchdev(card.pf0, 1) + "udevadm settle\n" + listen("pf0vf0"))
    assert offer(card, "pf0vf0", rule) == (False, "offload of ct action isn't available")
