"""Two hypervisors brought to offload by `inhw apply`, judged by devlink, tc, ovs-vsctl and ovs-appctl.

The tests run in the order written, starting from fresh hosts.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.bringup_rig import (
    TUNE_UPLINK,
    TUNED,
    TUNNEL_DEVICES,
    apply,
    assert_in_hardware,
    assert_no_table_leaked,
    configure,
    eswitch,
    mode_sets,
    port,
    queues,
    state,
    vswitchd_pid,
)

CONFIG = """
[[bridge]]
name = "br0"

[[bridge]]
name = "br-ovn"
external = true

[[nic]]
device = "PF0"
vfs = 4
bridge = "br0"
address = "198.51.100.{me}/24"
mtu = 1600
vf_mtu = 1450
vm_pool = [3]
vf = [
    {{index = 0, mac = "02:00:00:00:0{me}:A0"}},
    {{index = 2, bridge = "br-ovn", trunks = [20, 10]}},
]

[[tunnel]]
name = "tun0"
bridge = "br0"
type = "{type}"
remote_ip = "198.51.100.{peer}"
key = 5001
"""
SECOND_TUNNEL = """
[[tunnel]]
name = "tun1"
bridge = "br0"
type = "gre"
remote_ip = "198.51.100.{peer}"
key = 5002
"""
BROADCAST = b"""
import socket
sender = socket.socket(type=socket.SOCK_DGRAM)
sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
sender.sendto(b"once", ("192.0.2.255", 77))
"""


def config(me, kind="vxlan", template=CONFIG):
    return template.format(me=me, peer=3 - me, type=kind)


def on_both(pair, action):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(action, pair, (1, 2)))


@pytest.fixture(scope="module")
def fresh(pair):
    """The uplinks are up and need another encap mode: set at the wrong moment, that cuts them off."""

    def prepare(host, me):
        host.sh(f"""
            ovs-vsctl add-br br-ovn -- set bridge br-ovn external_ids:owner=ovn \
                -- add-port br-ovn theirs -- set interface theirs type=internal \
                -- set Open_vSwitch . other_config:max-idle=600000
            ovs-ofctl add-flow br-ovn cookie=0x77,priority=5,udp,actions=drop
            devlink dev eswitch set pci/$LAB_PF0 encap-mode none
            {TUNE_UPLINK}
            ip link set p0 up
        """)
        configure(host, config(me))

    on_both(pair, prepare)
    return pair


@pytest.fixture(scope="module")
def first(fresh):
    """hv1's state and the process of its Open vSwitch, before inhw."""
    return state(fresh[0]), vswitchd_pid(fresh[0])


@pytest.fixture(scope="module")
def applied(fresh, first):
    on_both(fresh, lambda host, me: apply(host, config(me)))
    return fresh


@pytest.fixture(scope="module")
def hosts(applied):
    """With VF 0 of each host in namespace a, and hv1's VF 1 in b."""
    on_both(applied, lambda host, me: host.sh(f"vf_netns $LAB_PF0 0 a 192.0.2.{me}/24"))
    applied[0].sh("vf_netns $LAB_PF0 1 b 192.0.2.3/24")
    return applied


@pytest.mark.core
def test_plan_changes_nothing_and_marks_what_interrupts_traffic(fresh, first):
    hv1 = fresh[0]
    steps = hv1.json("inhw plan --json")["steps"]
    assert state(hv1) == first[0]
    hv1.sh("test ! -e /var/lib/inhw/journal.json")
    assert [step["kind"] for step in steps if step["disruptive"]] == ["eswitch-mode", "mtu"]
    order = [
        "param",
        "encap-mode",
        "vf-count",
        "eswitch-mode",
        "rx-ring",
        "vf-mac",
        "mtu",
        "address",
        "port",
        "vf-driver",
    ]
    kinds = [step["kind"] for step in steps]
    assert sorted(order, key=kinds.index) == order


@pytest.mark.core
def test_a_step_that_the_firmware_fails_is_rolled_back(fresh, first):
    hv1 = fresh[0]
    with hv1.firmware(fail="PMTU:all"):
        result = hv1.sh("inhw apply", check=False)
    assert (result.rc, state(hv1)) == (1, first[0]), result
    assert "failed: p0: set the MTU to 1600" in result.err
    assert "restored: 0000:01:00.0: set the eswitch mode to legacy" in result.err
    assert result.err.endswith("rolled back: the host is as it was.\n")


@pytest.mark.core
def test_apply_brings_the_card_to_switchdev_without_restarting_ovs(applied, first):
    hv1, pid = applied[0], first[1]
    assert eswitch(hv1) == {"mode": "switchdev", "inline-mode": "none", "encap-mode": "basic"}
    assert_no_table_leaked(hv1)
    assert queues(hv1) == TUNED
    assert "legacy" in hv1.sh("devlink dev eswitch show pci/$LAB_PF1").out
    # This firmware has no software steering, so the default is passed over.
    assert "value dmfs" in hv1.sh("devlink dev param show pci/$LAB_PF0 name flow_steering_mode").out
    assert "hw-tc-offload: on" in hv1.sh("ethtool -k p0").out
    assert hv1.sh("cd /sys/bus/pci/devices/$LAB_PF0; echo virtfn*/driver").out.split() == [
        f"virtfn{index}/driver" for index in range(3)
    ]
    assert hv1.sh("cd /sys/bus/pci/devices/$LAB_PF0; cat sriov_numvfs virtfn0/net/*/{address,mtu}").out.split() == [
        "4",
        "02:00:00:00:01:a0",
        "1450",
    ]
    (uplink,) = hv1.json("ip -j -4 address show p0")
    assert (uplink["mtu"], uplink["addr_info"][0]["local"]) == (1600, "198.51.100.1")
    assert hv1.sh("ovs-vsctl list-ports br0").out.split() == ["pf0vf0", "pf0vf1", "tun0"]
    assert port(hv1, "tun0")["protected"] is True
    assert port(hv1, "pf0vf2")["trunks"] == ["set", [10, 20]]
    assert vswitchd_pid(hv1) == pid


@pytest.mark.core
def test_another_tools_bridge_is_joined_and_not_rebuilt(applied):
    hv1 = applied[0]
    assert hv1.sh("ovs-vsctl list-ports br-ovn").out.split() == ["pf0vf2", "theirs"]
    assert hv1.sh("ovs-vsctl br-get-external-id br-ovn").out.split() == ["owner=ovn"]
    assert "cookie=0x77" in hv1.sh("ovs-ofctl dump-flows br-ovn").out


@pytest.mark.core
def test_vf_to_vf_on_one_host_runs_in_hardware_both_ways(hosts):
    hv1 = hosts[0]
    assert_in_hardware(hv1, "192.0.2.3", (hv1, "pf0vf0"), (hv1, "pf0vf1"))
    flows = hv1.sh("ovs-appctl dpctl/dump-flows -m type=offloaded").out
    assert "in_port(pf0vf0)" in flows
    assert "in_port(pf0vf1)" in flows


@pytest.mark.core
def test_a_second_apply_has_no_effect(hosts):
    hv1 = hosts[0]
    traces = "ovs-vsctl get Open_vSwitch . next_cfg; ip -o link | cut -d: -f1,2; stat -c %y /var/lib/inhw/journal.json"

    def everything():
        return state(hv1), mode_sets(hv1), vswitchd_pid(hv1), hv1.sh(traces).out

    before = everything()
    assert hv1.sh("inhw apply").out == "Nothing to do.\n"
    assert everything() == before


@pytest.mark.core
def test_status_agrees_with_devlink(hosts):
    hv1 = hosts[0]
    status = hv1.json("inhw status --json")
    ports = hv1.json("devlink -j port show")["port"].values()
    expected = {entry["vfnum"]: entry["netdev"] for entry in ports if entry["flavour"] == "pcivf"}
    vfs = status["nics"][0]["vfs"]
    assert {vf["index"]: vf["representor"] for vf in vfs} == expected
    assert [vf["bridge"] for vf in vfs] == ["br0", "br0", "br-ovn", None]
    assert [vf["in_use"] for vf in vfs] == ["is in network namespace a", "is in network namespace b", None, None]
    assert {bridge["name"]: bridge["ours"] for bridge in status["bridges"]} == {"br0": True, "br-ovn": False}


@pytest.mark.core
def test_another_encap_mode_is_refused_under_vfs_in_use(hosts):
    hv1 = hosts[0]
    before = state(hv1), mode_sets(hv1)
    configure(hv1, config(1).replace("vfs = 4", 'vfs = 4\nencap_mode = "none"'))
    result = hv1.sh("inhw apply", check=False)
    configure(hv1, config(1))
    assert (result.rc, (state(hv1), mode_sets(hv1))) == (1, before), result
    assert "is in network namespace a. Step: 0000:01:00.0: set the eswitch mode to legacy" in result.err


@pytest.mark.core
@pytest.mark.parametrize("kind", TUNNEL_DEVICES)
def test_vf_to_vf_across_hosts_runs_in_hardware_both_ways(hosts, kind):
    if kind != "vxlan":
        on_both(hosts, lambda host, me: apply(host, config(me, kind)))
    paths = [(host, device) for host in hosts for device in ("pf0vf0", TUNNEL_DEVICES[kind])]
    assert_in_hardware(hosts[0], "192.0.2.2", *paths)


def test_a_broadcast_does_not_loop_with_two_tunnels_up(hosts):
    hv1, hv2 = hosts
    on_both(hosts, lambda host, me: apply(host, config(me, template=CONFIG + SECOND_TUNNEL)))
    hv1.until("ip netns exec a ping -c1 -W2 192.0.2.2", timeout=20)
    for host in hosts:
        host.sh("""ip netns exec a nft 'add table t; add chain t c { type filter hook prerouting priority 0; }
            add rule t c udp dport 77 iifname nic ip saddr 192.0.2.3 counter'""")
    hv1.sh("ip netns exec b python3", stdin=BROADCAST)
    hv2.until("ip netns exec a nft list table t | grep 'packets [2-9]'", timeout=20)
    # A loop would keep adding to the counts while these cross the same tunnels.
    hv1.sh("ip netns exec a ping -c10 -i.2 -w60 192.0.2.2")
    assert "packets 1 " in hv1.sh("ip netns exec a nft list table t").out
    assert "packets 2 " in hv2.sh("ip netns exec a nft list table t").out  # one through each tunnel


@pytest.mark.core
def test_reset_returns_the_host_to_its_first_state(hosts, first):
    hv1 = hosts[0]
    hv1.sh("inhw reset --force")
    assert state(hv1) == first[0]
    assert_no_table_leaked(hv1)
    assert "cookie=0x77" in hv1.sh("ovs-ofctl dump-flows br-ovn").out


def test_an_uplink_on_a_bridge_moves_its_address_and_still_offloads(hosts):
    """A tunnel that ends on a bridge's internal port is offloaded only by a card with `reg_c_preserve`."""
    hv1 = hosts[0]
    hv1.sh("inhw reset --force")
    hv1.set_firmware(capabilities="reg_c_preserve=1")
    hv1.sh("reload_driver")
    on_both(hosts, lambda host, me: apply(host, config(me)))
    hv1.sh("vf_netns $LAB_PF0 0 a 192.0.2.1/24")
    moved = CONFIG.replace("mtu = 1600", 'mtu = 1600\nuplink_bridge = "br-phy"') + '[[bridge]]\nname = "br-phy"\n'
    done = apply(hv1, config(1, template=moved).replace("trunks = [20, 10]", "vlan = 30"))["steps"]
    assert "p0: remove address 198.51.100.1/24" in [step["description"] for step in done if step["disruptive"]]
    assert hv1.sh("ip -o address show to 198.51.100.1 | cut -d' ' -f2").out.split() == ["br-phy"]
    assert hv1.sh("ovs-vsctl list-ports br-phy; ovs-vsctl list-ports br0").out.split() == [
        "p0",
        "pf0vf0",
        "pf0vf1",
        "tun0",
    ]
    assert (port(hv1, "pf0vf2")["tag"], port(hv1, "pf0vf2")["trunks"]) == (30, ["set", []])
    assert_in_hardware(hv1, "192.0.2.2", (hv1, "pf0vf0"), (hv1, "vxlan_sys_4789"))
