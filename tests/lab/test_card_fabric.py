"""Two cards under Open vSwitch: tunnels and VF LAG."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.card_rig import assert_pings_in_hardware, counts, endpoint, ethtool_counters, rebind, redirect, switchdev

DEVICES = {"vxlan": "vxlan_sys_4789", "gre": "gre_sys", "geneve": "genev_sys_6081"}


def on_both(pair, script):
    """Run a script on both hosts at once, with $me and $peer set to their numbers."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda host, me: host.sh(f"me={me} peer={3 - me}\n{script}"), pair, (1, 2)))


def tunnel(kind, prefix="198.51.100."):
    return f"""
        ovs-vsctl --if-exists del-port tun -- add-port br0 tun -- set interface tun type={kind} \
            options:local_ip={prefix}$me options:remote_ip={prefix}$peer options:key=5001
        ovs-appctl revalidator/purge
    """


def lag_state(host):
    return f"/sys/kernel/debug/mlx5/{host.pf0}/lag/state"


def assert_tunnel_in_hardware(pair, kind):
    paths = [(host, device) for host in pair for device in ("pf0vf0", DEVICES[kind])]
    assert_pings_in_hardware(pair[0], "192.0.2.2", *paths)


@pytest.fixture(scope="module")
def fabric(pair):
    on_both(
        pair,
        switchdev("$LAB_PF0", 1)
        + endpoint("$LAB_PF0", 0, "a", "$me")
        + """
        ethtool -K p0 hw-tc-offload on
        ip link set p0 up; ip link set pf0vf0 up
        ip address add 198.51.100.$me/24 dev p0; ip address add 2001:db8::$me/64 dev p0 nodad
        ovs-vsctl set open_vswitch . other_config:hw-offload=true other_config:max-idle=600000 \
            other_config:min-revalidate-pps=0
        ovs-vsctl add-br br0 -- add-port br0 pf0vf0
        """,
    )
    return pair


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [("gre", "198.51.100."), ("geneve", "198.51.100."), ("vxlan", "2001:db8::"), ("vxlan", "198.51.100.")],
)
def test_both_ends_of_a_tunnel_run_in_hardware(fabric, kind, prefix):
    on_both(fabric, tunnel(kind, prefix))
    assert_tunnel_in_hardware(fabric, kind)


def test_the_kernel_understands_the_cards_headers(fabric):
    policy = "ovs-vsctl set open_vswitch . other_config:tc-policy={}; systemctl restart ovs-vswitchd"
    fabric[1].sh(policy.format("skip_hw"))
    try:
        for kind, device in DEVICES.items():
            on_both(fabric, tunnel(kind))
            assert_pings_in_hardware(fabric[0], "192.0.2.2", (fabric[0], "pf0vf0"), (fabric[0], device))
            assert counts(fabric[1], device)[0] == 0
    finally:
        fabric[1].sh(policy.format("none"))


def test_a_rule_without_its_neighbour_stays_in_hw_and_counts_nothing(fabric):
    host = fabric[0]
    on_both(fabric, tunnel("vxlan"))
    encap = "action tunnel_key set id 5 src_ip 198.51.100.1 dst_ip 198.51.100.9 dst_port 4789"
    host.sh(redirect("pf0vf0", DEVICES["vxlan"], encap, "prio 60000 protocol ip flower ip_proto udp"))
    host.sh("send_udp a 192.0.2.3 10")
    stats = "tc -s filter show dev pf0vf0 ingress prio 60000"
    shown = host.until(f"{stats} | grep -B99 -A9 'bytes 10 pkt'").out
    assert " in_hw " in shown
    assert "Sent hardware" not in shown
    host.sh("ip neigh replace 198.51.100.9 lladdr 02:00:00:00:00:09 dev p0; send_udp a 192.0.2.3 7")
    host.until(f"{stats} | grep 'Sent hardware .* 7 pkt'")
    host.sh("tc filter del dev pf0vf0 ingress prio 60000")


def test_the_endpoint_may_be_an_internal_port(fabric):
    move = "ip address flush dev p0; ip link set phy up; ip address add 198.51.100.$me/24 dev phy"
    on_both(fabric, f"ovs-vsctl add-br phy -- add-port phy p0; {move}" + tunnel("vxlan"))
    assert_tunnel_in_hardware(fabric, "vxlan")
    before = ethtool_counters(fabric[0], "p0")
    fabric[0].sh("ip netns exec a ping -c200 -A -w60 192.0.2.2")
    after = ethtool_counters(fabric[0], "p0")
    for way in ("rx", "tx"):
        assert after[f"{way}_packets_phy"] - before[f"{way}_packets_phy"] >= 200
        assert after[f"{way}_packets"] - before[f"{way}_packets"] < 100


@pytest.fixture(scope="module")
def bonded(fabric):
    """An active LAG. The bond is built under a bound VF, which has to go before the LAG comes."""
    state = lag_state(fabric[0])
    on_both(
        fabric,
        f"""
        ovs-vsctl --if-exists del-br phy -- del-br br0
        # Filters that outlive their bridge would keep the eswitch busy.
        for port in p0 pf0vf0; do tc qdisc del dev $port ingress || true; done
        ip address flush dev p0
        devlink dev eswitch set pci/$LAB_PF1 mode switchdev; ethtool -K p1 hw-tc-offload on
        ip link add lag type bond mode active-backup miimon 100
        for port in p0 p1; do ip link set $port down; ip link set $port master lag; done
        ip link set lag up; ip address add 198.51.100.$me/24 dev lag
        wait_for 60 eval '[[ $(dmesg) == *"Make sure all VFs are unbound"* ]]'
        grep disabled {state}
        """
        + rebind(
            "$LAB_PF0", 0, f"devlink dev eswitch set pci/$LAB_PF0 mode switchdev; wait_for 60 grep -q active {state}"
        )
        + "ovs-vsctl add-br br0 -- add-port br0 pf0vf0"
        + endpoint("$LAB_PF0", 0, "a", "$me"),
    )
    return fabric


def test_a_tunnel_over_the_lag_survives_either_link(bonded):
    on_both(bonded, tunnel("vxlan"))
    for port in (0, 1):
        bonded[0].link(port, up=False)
        on_both(bonded, f"wait_for 60 grep -qx p{1 - port} /sys/class/net/lag/bonding/active_slave")
        assert_tunnel_in_hardware(bonded, "vxlan")
        bonded[0].link(port, up=True)


def test_the_bonds_members_share_a_block(bonded):
    # OVS gives a member the bond's block only when it sees that member change.
    on_both(
        bonded,
        """
        ip address flush dev lag; ovs-vsctl --if-exists del-port tun -- add-port br0 lag
        for port in p0 p1; do ip link set $port promisc on; done
        wait_for 60 eval '[[ $(tc qdisc show dev p0; tc qdisc show dev p1) == *ingress_block*ingress_block* ]]'
        ovs-appctl revalidator/purge
        """,
    )
    assert_pings_in_hardware(bonded[0], "192.0.2.2", (bonded[0], "pf0vf0"), (bonded[0], "p1"))
    assert "in_hw_count 2" in bonded[0].sh("tc filter show dev p0 ingress").out


def test_which_bond_modes_get_a_lag(bonded):
    host = bonded[0]
    host.sh(f"ovs-vsctl del-br br0; echo 0 > /sys/bus/pci/devices/{host.pf0}/sriov_numvfs")
    for mode in ("balance-xor", "802.3ad", "balance-rr"):
        said = host.sh(f"""
            ip link del lag; wait_for 60 grep -q disabled {lag_state(host)}
            ip link add lag up type bond mode {mode} miimon 100
            for port in p0 p1; do ip link set $port down; ip link set $port master lag; done
        """).err
        if mode == "balance-rr":
            assert "Can't activate LAG offload, TX type isn't supported" in said
        else:
            host.until(f"grep active {lag_state(host)}")
