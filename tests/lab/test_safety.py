"""`inhw apply` on a host where things go wrong: bad input, failing steps, kills, and VFs in use.

The tests build on one another's host, in the order written.
"""

import signal

import pytest

from tests.lab.bringup_rig import (
    TUNE_UPLINK,
    TUNED,
    Saboteur,
    apply,
    assert_no_table_leaked,
    configure,
    mode_sets,
    queues,
    state,
    vswitchd_pid,
)

ONE_PORT = """
[[bridge]]
name = "br0"

[[nic]]
device = "PF0"
vfs = 2
bridge = "br0"
"""
BONDED = """
[[bridge]]
name = "br0"

[[bridge]]
name = "br-phy"

[[nic]]
device = "PF0"
vfs = 2
bridge = "br0"
inline_mode = "transport"
params = {enable_remote_dev_reset = false}
vf = [{index = 0, mac = "02:00:00:00:00:10", mtu = 1400}]

[[nic]]
device = "PF1"
vfs = 1
bridge = "br0"

[[bond]]
name = "bond0"
members = ["PF0", "PF1"]
mode = "active-backup"
mtu = 1600
address = "198.51.100.1/24"
uplink_bridge = "br-phy"

[[tunnel]]
name = "vx0"
bridge = "br0"
type = "vxlan"
remote_ip = "198.51.100.2"
key = 5001
"""


@pytest.fixture(scope="module")
def inhw(hv):
    """The host has a bridge, a tunnel and filters of someone else's, and a card that needs an inline mode."""
    hv.set_firmware(capabilities="wqe_inline_mode=1")
    hv.sh(f"""
        ovs-vsctl add-br br-theirs -- add-port br-theirs vx-theirs \
            -- set interface vx-theirs type=vxlan options:remote_ip=198.51.100.9 options:key=9
        ovs-ofctl add-flow br-theirs cookie=0x77,priority=5,udp,actions=drop
        ip link add theirs type dummy
        tc qdisc add dev theirs ingress
        tc filter add dev theirs ingress protocol ip flower ip_proto udp action drop cookie {"ab" * 16}
        reload_driver
        # The driver shows inline mode "none" until its first change to switchdev, when it reads the card's.
        for pf in $LAB_PF0 $LAB_PF1; do
            for mode in switchdev legacy; do devlink dev eswitch set pci/$pf mode $mode; done
        done
        udevadm settle
        devlink dev eswitch set pci/$LAB_PF0 encap-mode none
        {TUNE_UPLINK}
    """)
    return Saboteur(hv)


@pytest.fixture(scope="module")
def first_state(hv, inhw):
    return state(hv)


def assert_rolled_back(hv, report, before):
    assert report["status"] == 1, report
    assert state(hv) == before, report
    return report["output"]


def assert_one_message(hv, config, words):
    configure(hv, config)
    result = hv.sh("inhw apply", check=False)
    assert (result.rc, result.out, len(result.err.splitlines())) == (2, "", 1), result
    assert result.err.startswith("inhw: /etc/inhw/config.toml: nic[0].")
    assert words in result.err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("PF0", "0000:09:00.0"), "has no Ethernet device 0000:09:00.0"),
        (("vfs = 2", "vfs = 12"), "12 VFs requested, but the firmware allows 8"),
        (("vfs = 2", "vfs = 2\nparams = {ct_max_offloaded_conns = 9}"), "has no such run-time parameter"),
    ],
)
def test_a_config_that_does_not_fit_gets_one_message(hv, change, words):
    assert_one_message(hv, ONE_PORT.replace(*change), words)


def test_a_port_that_may_not_manage_its_eswitch_gets_one_message(hv):
    with hv.firmware(without="eswitch_manager"):
        hv.sh("reload_driver")
        assert_one_message(hv, ONE_PORT, "offers no eswitch")


def test_a_lag_that_the_firmware_lacks_is_not_taken_for_formed(hv):
    configure(hv, BONDED.replace('inline_mode = "transport"', "").replace("vfs = 2", "vfs = 1"))
    with hv.firmware(without="lag_master"):
        hv.sh("reload_driver; ! ls /sys/kernel/debug/mlx5/*/lag")
        result = hv.sh("inhw apply", check=False)
        assert (result.rc, "firmware offers no LAG" in result.err) == (1, True), result
        hv.sh("test -e /sys/bus/pci/devices/$LAB_PF1/virtfn0/driver")
        assert [step["kind"] for step in hv.json("inhw plan --json")["steps"]] == ["lag-wait"]
        hv.sh("inhw reset")


def test_status_does_not_call_a_roce_lag_active(hv, inhw):
    hv.sh("ip link add roce0 up type bond mode active-backup; ip link set p0 master roce0; ip link set p1 master roce0")
    try:
        hv.until("grep roce /sys/kernel/debug/mlx5/$LAB_PF0/lag/type", timeout=15)
        assert [nic["lag"] for nic in inhw.run("status")["output"]["nics"]] == ["roce", "roce"]
    finally:
        hv.sh("ip link del roce0; wait_for 15 grep disabled /sys/kernel/debug/mlx5/$LAB_PF0/lag/state")


def test_without_root_or_ovs_nothing_is_changed(hv, first_state):
    configure(hv, ONE_PORT)
    for command, words in (
        ("setpriv --reuid=65534 inhw apply", "sudo inhw apply"),
        ("OVS_RUNDIR=/mnt inhw apply", "is not running"),
    ):
        result = hv.sh(command, check=False)
        assert (result.rc, len(result.err.splitlines())) == (3, 1), result
        assert words in result.err
    assert state(hv) == first_state


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("vf-count", "CREATE_FLOW_TABLE"),
        ("eswitch-mode", "CREATE_FLOW_TABLE"),
        ("inline-mode", "MODIFY_NIC_VPORT_CONTEXT"),
        ("vf-mac", "MODIFY_NIC_VPORT_CONTEXT"),
    ],
)
def test_a_failure_in_the_firmware_is_rolled_back(hv, inhw, first_state, kind, command):
    configure(hv, ONE_PORT + 'inline_mode = "transport"\nvf = [{index = 0, mac = "02:00:00:00:00:10"}]\n')
    report = inhw.run("apply", refuse=(kind, command))
    assert kind in report["hit"]
    assert assert_rolled_back(hv, report, first_state)["not_restored"] == []


def test_a_steering_mode_that_was_asked_for_is_not_passed_over(hv, inhw, first_state):
    configure(hv, ONE_PORT + 'steering_mode = "smfs"\n')
    assert (
        "Software managed steering is not supported" in assert_rolled_back(hv, inhw.run("apply"), first_state)["error"]
    )


@pytest.mark.parametrize("kind", ["autoprobe", "param", "encap-mode", "rx-ring"])
def test_a_failure_around_the_eswitch_is_rolled_back(hv, inhw, first_state, kind):
    configure(hv, ONE_PORT + 'steering_mode = "dmfs"\nparams = {esw_port_metadata = false}\n')
    report = inhw.run("apply", fail=kind)
    assert kind in report["hit"]
    assert assert_rolled_back(hv, report, first_state)["not_restored"] == []


def test_the_early_stage_leaves_vfs_unbound_and_needs_no_ovs(hv, inhw, first_state):
    configure(hv, BONDED)
    hv.sh("OVS_RUNDIR=/mnt inhw apply --stage early")
    assert hv.sh("devlink dev eswitch show pci/$LAB_PF0").out.split()[1:] == [
        *("mode", "switchdev", "inline-mode", "transport", "encap-mode", "basic")
    ]
    assert hv.sh("ls -d /sys/bus/pci/devices/$LAB_PF0/virtfn*/driver", check=False).out == ""
    assert hv.sh("ovs-vsctl list-br").out.split() == ["br-theirs"]


@pytest.mark.parametrize("kind", ["ipv6", "bond", "link-up", "bond-member", "mtu"])
def test_a_failure_around_the_bond_is_rolled_back(hv, inhw, kind):
    before = state(hv)
    report = inhw.run("apply", fail=kind)
    assert kind in report["hit"]
    assert assert_rolled_back(hv, report, before)["not_restored"] == []


@pytest.mark.parametrize("kind", ["ovs-purge", "address", "vf-driver"])
def test_a_failure_after_the_transaction_is_rolled_back(hv, inhw, kind):
    before = state(hv)
    report = inhw.run("apply", fail=kind)
    assert kind in report["hit"]
    lost = assert_rolled_back(hv, report, before)["not_restored"]
    assert lost == (["Open vSwitch: it goes on offloading until its next restart"] if kind == "ovs-purge" else [])


def test_a_port_that_ovs_cannot_open_is_rolled_back(hv, inhw):
    before = state(hv)
    configure(hv, BONDED.replace('100.2"\nkey = 5001', '100.9"\nkey = 9'))
    assert "File exists" in assert_rolled_back(hv, inhw.run("apply"), before)["error"]


def kill_after_each_step(inhw, command):
    """Each run dies after one new step, and the next starts from the host that it left."""
    tried = []
    while (report := inhw.run(command, kill_unless=tried))["status"] == -signal.SIGKILL:
        tried.append(report["hit"])
    assert report["status"] == 0, report
    return " ".join(tried)


def test_apply_recovers_from_a_kill_after_each_step(hv, inhw, first_state):
    assert inhw.run("reset")["status"] == 0
    assert state(hv) == first_state
    configure(hv, BONDED)
    tried = kill_after_each_step(inhw, "apply")
    for kind in ("param", "vf-count", "eswitch-mode", "vf-mac", "bond-member", "vf-driver", "ovs-option", "address"):
        assert kind in tried
    assert hv.sh("cat /sys/kernel/debug/mlx5/*/lag/state").out.split() == ["active", "active"]
    assert hv.sh("cat /sys/bus/pci/devices/$LAB_PF0/virtfn0/net/*/{address,mtu}").out.split() == [
        *("02:00:00:00:00:10", "1400")
    ]
    assert queues(hv) == TUNED
    assert "br-phy" in hv.sh("ip -o address show to 198.51.100.1").out
    assert hv.sh("cat /sys/class/net/br-phy/mtu").out.split() == ["1600"]


def test_apply_mends_a_vf_that_has_a_driver_and_no_netdev(hv):
    vf = "/sys/bus/pci/devices/$LAB_PF0/virtfn0"
    hv.sh(f"cd {vf}; part=$(echo mlx5_core.eth.*); echo $part > $part/driver/unbind")
    assert [step["kind"] for step in hv.json("inhw apply --json")["steps"]] == ["vf-netdev", "mtu"]
    assert hv.sh(f"cat {vf}/net/*/mtu").out.split() == ["1400"]


def test_apply_raises_an_endpoint_that_ovs_left_below_its_uplinks_mtu(hv):
    hv.sh("ip link set br-phy mtu 1500")
    assert [step["kind"] for step in hv.json("inhw apply --json")["steps"]] == ["internal-mtu"]
    assert hv.sh("cat /sys/class/net/br-phy/mtu").out.split() == ["1600"]


def test_vfs_of_both_bonded_ports_talk_in_hardware(hv):
    hv.sh("vf_netns $LAB_PF0 0 a 192.0.2.1/24; vf_netns $LAB_PF1 0 b 192.0.2.2/24")
    counted = "(( $(hw_packets pf0vf0) >= 4 && $(hw_packets pf1vf0) >= 4 ))"
    hv.until(f"ip netns exec a ping -c5 -A -W2 192.0.2.2; {counted}", timeout=20)
    assert hv.sh("tc qdisc show ingress | grep -c ingress_block").out.strip() == "3"


def test_apply_refuses_to_cut_off_vfs_in_use(hv, inhw):
    hv.sh("""
        vf=$(basename $(readlink /sys/bus/pci/devices/$LAB_PF0/virtfn1))
        modprobe vfio-pci
        cd /sys/bus/pci/devices/$vf
        echo vfio-pci > driver_override; echo $vf > driver/unbind; echo $vf > /sys/bus/pci/drivers_probe
        qemu-system-x86_64 -name guest=web1 -S -M q35 -m 16 -nodefaults -display none -device vfio-pci,host=$vf \
            -daemonize -pidfile /root/vm.pid
        ip netns exec a ping -q -i.2 192.0.2.2 > /root/ping.out & echo $! > /root/ping.pid
    """)
    before = state(hv), mode_sets(hv), vswitchd_pid(hv)
    for change, step in (
        (("vfs = 2", "vfs = 3"), "set the number of VFs"),
        (("enable_remote_dev_reset", "esw_port_metadata"), "set the eswitch mode"),
        (("key = 5001", 'key = 5001\n[ovs]\ntc_policy = "skip_sw"'), "restart"),
    ):
        configure(hv, BONDED.replace(*change))
        report = inhw.run("apply")
        in_namespace, in_vm = report["output"]["refusals"][:2]
        assert report["status"] == 1
        assert "is in network namespace a" in in_namespace
        assert "is held by VM web1" in in_vm
        assert step in in_vm
    assert inhw.run("reset")["status"] == 1
    assert (state(hv), mode_sets(hv), vswitchd_pid(hv)) == before
    hv.sh("kill -INT $(cat /root/ping.pid); kill $(cat /root/vm.pid)")
    summary = hv.until("grep transmitted /root/ping.out").out.split()
    assert int(summary[3]) >= int(summary[0]) - 1 > 0  # the last may have been on its way


def test_force_restarts_ovs_and_a_failed_restart_is_rolled_back(hv, inhw):
    before, pid = state(hv), vswitchd_pid(hv)
    assert_rolled_back(hv, inhw.run("apply --force", fail="ovs-restart"), before)
    assert vswitchd_pid(hv) != pid
    assert "cookie=0x77" in hv.sh("ovs-ofctl dump-flows br-theirs").out


def test_reset_returns_the_host_to_its_first_state_even_if_killed(hv, inhw, first_state):
    hv.until("ip netns exec a ping -c3 -A -W2 192.0.2.2", timeout=20)
    filters = hv.sh("tc filter show dev theirs ingress").out
    tried = kill_after_each_step(inhw, "reset --force")
    assert "tc-sweep" in tried
    assert state(hv) == first_state
    assert hv.sh("tc filter show dev theirs ingress").out == filters
    assert "cookie=0x77" in hv.sh("ovs-ofctl dump-flows br-theirs").out
    assert hv.sh("tc qdisc show ingress | grep -oP 'ffff: dev \\K\\S+'").out.split() == ["theirs"]


def test_two_runs_take_turns(hv):
    configure(hv, ONE_PORT.replace("PF0", "p0"))
    hv.sh("echo 1 > /sys/bus/pci/devices/$LAB_PF0/sriov_numvfs; udevadm settle")
    result = hv.sh("inhw apply > /root/one & inhw apply > /root/two; wait $!; cat /root/one /root/two", timeout=240)
    assert "waiting for another inhw" in result.err
    assert result.out.count("Nothing to do.") == result.out.count("set the eswitch mode") == 1


def test_a_parameter_that_needs_legacy_mode_takes_the_port_through_it(hv):
    before = mode_sets(hv)
    apply(hv, ONE_PORT.replace("PF0", "p0") + "params = {esw_port_metadata = false}\n")
    assert "value false" in hv.sh("devlink dev param show pci/$LAB_PF0 name esw_port_metadata").out
    assert (mode_sets(hv), queues(hv)) == (before + 2, TUNED)
    apply(hv, ONE_PORT.replace("PF0", "p0"))
    assert "value true" in hv.sh("devlink dev param show pci/$LAB_PF0 name esw_port_metadata").out
    assert_no_table_leaked(hv)


def test_a_renamed_pf_is_still_found_and_a_dropped_port_leaves_no_filter(hv, inhw):
    hv.sh("vf_netns $LAB_PF0 0 c 192.0.2.1/24; vf_netns $LAB_PF0 1 d 192.0.2.2/24")
    hv.until("ip netns exec c ping -c3 -A -W2 192.0.2.2", timeout=20)
    hv.sh("ip link set p0 down; ip link set p0 name uplink0 up")
    configure(hv, ONE_PORT.replace("PF0", "p0").replace('vfs = 2\nbridge = "br0"', "vfs = 2"))
    assert_rolled_back(hv, inhw.run("apply", fail="tc-sweep"), state(hv))
    hv.until("ip netns exec c ping -c3 -A -W2 192.0.2.2", timeout=20)
    assert inhw.run("apply")["status"] == 0
    assert (
        hv.sh("ovs-vsctl list-ports br0; tc filter show dev pf0vf0 ingress; tc filter show dev pf0vf1 ingress").out
        == ""
    )
    assert hv.sh("ip netns exec c ping -c1 -W1 192.0.2.2", check=False).rc == 1


def test_apply_completes_after_a_power_cut(hv, inhw):
    hv.sh("ip -n c link set nic netns 1 name vf0; ip -n d link set nic netns 1 name vf1")
    assert apply(hv, ONE_PORT)["steps"]
    configure(hv, ONE_PORT.replace("vfs = 2", "vfs = 1"))
    hv.sh("sync")
    assert inhw.run("apply", kill_unless=[])["status"] == -signal.SIGKILL
    hv.power_cut()
    assert hv.sh("ovs-vsctl list-ports br0").out.split() == ["pf0vf0", "pf0vf1"]
    hv.sh("inhw apply", timeout=240)
    assert hv.sh("ovs-vsctl list-ports br0").out.split() == ["pf0vf0"]
    assert "switchdev" in hv.sh("devlink dev eswitch show pci/$LAB_PF0").out
    hv.until("ovs-vsctl get interface pf0vf0 link_state | grep up")
