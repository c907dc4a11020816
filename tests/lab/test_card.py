"""The firmware model under the lean kernel's mlx5: devlink, forwarding, counters, refusals and its controls."""

import pytest

from tests.lab.card_rig import (
    answers,
    assert_pings_in_hardware,
    endpoint,
    ethtool_counters,
    flush,
    listen,
    offer,
    rebind,
    redirect,
    refusal,
    settled_counts,
    switchdev,
    wait_for_counts,
)

OFF_SWITCH = "devices are not on same switch HW, can't offload forwarding"
OUT = "action mirred egress redirect dev pf0vf1"
VXLAN = "action tunnel_key set id 5 src_ip 198.51.100.1 dst_ip 198.51.100.2"
DECAP = "flower enc_src_ip 198.51.100.2 enc_dst_ip 198.51.100.1 enc_key_id 5"
TCP = "protocol ip flower ip_proto tcp"
SET_TTL = "action pedit ex munge ip ttl set 9 pipe"


@pytest.fixture(scope="module")
def hv(lean):
    return lean


class TestSecondPortFromItsFirstState:
    def test_ports_share_a_switch_id_in_legacy_mode(self, hv):
        first, second = (hv.json(f"ip -d -j link show {name}")[0] for name in ("p0", "p1"))
        assert (first["phys_port_name"], second["phys_port_name"]) == ("p0", "p1")
        assert first["phys_switch_id"] == second["phys_switch_id"]
        assert "mode legacy inline-mode none encap-mode basic" in hv.sh(f"devlink dev eswitch show pci/{hv.pf1}").out
        assert f"bus-info: {hv.pf1}" in hv.sh("ethtool -i p1").out
        assert "hw-tc-offload: off\n" in hv.sh("ethtool -k p1").out

    def test_vfs_reach_each_other_in_legacy_mode(self, hv):
        hv.sh(f"echo 2 > /sys/bus/pci/devices/{hv.pf1}/sriov_numvfs; ip link set p1 up")
        hv.sh(f"vf_netns {hv.pf1} 0 x 203.0.113.1/24; vf_netns {hv.pf1} 1 y 203.0.113.2/24")
        answers(hv, "x", "203.0.113.2")
        assert hv.sh(f"ls /sys/bus/pci/devices/{hv.pf1}/net").out.split() == ["p1"]

    def test_switchdev_brings_representors_and_ends_legacy_settings(self, hv):
        to_switchdev = f"devlink dev eswitch set pci/{hv.pf1} mode switchdev"
        smfs = f"devlink dev param set pci/{hv.pf1} name flow_steering_mode value smfs cmode runtime"
        assert "Software managed steering is not supported by current device" in refusal(hv, smfs)
        with hv.firmware(fail="CREATE_FLOW_TABLE:all"):
            assert "Failed setting eswitch to offloads" in refusal(hv, to_switchdev)
        assert hv.sh(f"{to_switchdev}; udevadm settle; cat /sys/class/net/pf1vf1/phys_port_name").out == "pf1vf1\n"
        for setting in ("vlan 5", "spoofchk on", "trust on"):
            assert "not supported" in refusal(hv, f"ip link set p1 vf 0 {setting}")
        assert "Inline mode can't be set" in refusal(hv, f"devlink dev eswitch set pci/{hv.pf1} inline-mode link")

    def test_a_new_mac_waits_for_the_next_bind_and_cuts_nothing(self, hv):
        hv.sh(listen("pf1vf0", "pf1vf1") + redirect("pf1vf0", "pf1vf1") + redirect("pf1vf1", "pf1vf0"))
        hv.sh(f"devlink port function set pci/{hv.pf1}/65537 hw_addr 02:00:00:00:01:01")
        answers(hv, "x", "203.0.113.2")
        hv.sh(rebind(hv.pf1, 0))
        address = hv.sh(f"vf_netns {hv.pf1} 0 x 203.0.113.1/24; ip netns exec x cat /sys/class/net/nic/address")
        assert address.out == "02:00:00:00:01:01\n"
        answers(hv, "x", "203.0.113.2")

    def test_rules_hold_the_modes(self, hv):
        eswitch = f"devlink dev eswitch set pci/{hv.pf1}"
        assert "E-Switch is busy" in refusal(hv, f"{eswitch} mode switchdev")
        assert "when flows are configured" in refusal(hv, f"{eswitch} encap-mode none")

    @pytest.mark.parametrize(
        ("fail", "command"),
        [
            ("PMTU", "ip link set p1 mtu 1400"),
            ("MODIFY_NIC_VPORT_CONTEXT", "ip link set p1 vf 1 mac 02:00:00:00:01:02"),
            ("CREATE_SCHEDULING_ELEMENT", "ip link set p1 vf 1 max_tx_rate 100"),
            ("SET_FLOW_TABLE_ENTRY", "tc filter add dev pf1vf0 ingress protocol arp flower skip_sw action drop"),
        ],
    )
    def test_a_command_can_be_made_to_fail_once(self, hv, fail, command):
        with hv.firmware(fail=fail):
            assert refusal(hv, command)
            hv.sh(command)

    def test_a_command_can_be_made_to_fail_later(self, hv):
        changes = "firmware fail PMTU:1; for mtu in 1401 1402 1403; do ip link set p1 mtu $mtu && echo $mtu; done"
        assert hv.sh(f"{changes}; firmware fail ''").out.split() == ["1401", "1403"]

    @pytest.mark.parametrize(
        ("name", "value", "message"),
        [
            ("without", "push_vlan:wings", "no capability 'wings'"),
            ("fail", "FLY", "no command or register 'FLY'"),
            ("slow_path_keep_percent", "101", "not a number from 0 to 100"),
        ],
    )
    def test_a_wrong_control_is_refused(self, hv, name, value, message):
        assert message in refusal(hv, f"firmware {name} {value}")

    def test_reloading_under_rules_gives_the_first_state(self, hv):
        hv.sh("reload_driver")
        assert hv.sh(f"cd /sys/bus/pci/devices/{hv.pf1}; cat sriov_numvfs; ls net").out.split() == ["0", "p1"]


@pytest.fixture(scope="module")
def wired(hv):
    hv.sh("sysctl -qw net.ipv6.conf.{all,default}.disable_ipv6=1\n" + switchdev(hv.pf0, 3))
    hv.sh("".join(endpoint(hv.pf0, vf, namespace, vf + 1) for vf, namespace in enumerate("abc")))
    hv.sh(listen("p0", "pf0vf0", "pf0vf1", "pf0vf2") + "ethtool -K p0 hw-tc-offload on")
    return hv


@pytest.fixture
def card(wired):
    yield wired
    wired.sh(flush("p0", "pf0vf0", "pf0vf1", "pf0vf2"))


def udp_received(host, namespace):
    """Datagrams that passed the checksum and found no socket."""
    return host.json(f"ip netns exec {namespace} nstat -jasz UdpNoPorts")["kernel"]["UdpNoPorts"]


class TestForwarding:
    def test_redirect_and_mirror_bypass_software(self, card):
        mirror = "action mirred egress mirror dev pf0vf2"
        card.sh(redirect("pf0vf0", "pf0vf1", mirror) + redirect("pf0vf1", "pf0vf0"))
        mirrored = ethtool_counters(card, "pf0vf2")["vport_tx_packets"]
        assert_pings_in_hardware(card, "192.0.2.2", (card, "pf0vf0"), (card, "pf0vf1"))
        assert (
            ethtool_counters(card, "pf0vf2")["vport_tx_packets"] == mirrored + settled_counts([(card, "pf0vf0")])[0][0]
        )

    def test_jumbo_frames(self, card):
        card.sh("ip -n a link set nic mtu 9000; ip -n b link set nic mtu 9000")
        card.sh(redirect("pf0vf0", "pf0vf1") + redirect("pf0vf1", "pf0vf0"))
        assert_pings_in_hardware(card, "192.0.2.2", (card, "pf0vf0"), options="-Mdo -s8972")

    def test_the_first_priority_wins_and_a_drop_is_counted(self, card):
        card.sh(redirect("pf0vf0", "pf0vf1", match="prio 2 flower"))
        card.sh("tc filter add dev pf0vf0 ingress prio 1 protocol ip flower ip_proto udp dst_port 7 action drop")
        before = udp_received(card, "b")
        card.sh("send_udp a 192.0.2.2:7 20; send_udp a 192.0.2.2:9 10")
        card.until(f"ip netns exec b nstat -asz UdpNoPorts | grep -w {before + 10}")
        wait_for_counts(card, "pf0vf0", 30, 0)

    def test_vlan_push_pop_and_change(self, card):
        card.sh("""
            ip -n b link add link nic name v7 up type vlan id 7; ip -n b address add 198.18.0.2/24 dev v7
            ip -n a link add link nic name v8 up type vlan id 8; ip -n a address add 198.18.0.1/24 dev v8
        """)
        for source, target, old, new in (("pf0vf0", "pf0vf1", 8, 7), ("pf0vf1", "pf0vf0", 7, 8)):
            change = f"action vlan modify id {new}" if old == 8 else f"action vlan pop action vlan push id {new}"
            card.sh(redirect(source, target, change, f"protocol 802.1q flower vlan_id {old}"))
        assert_pings_in_hardware(card, "198.18.0.2", (card, "pf0vf0"), (card, "pf0vf1"))
        card.sh("ip -n a link del v8; ip -n b link del v7")

    def test_a_rewritten_packet_has_right_checksums(self, card):
        rewrite = (
            "action pedit ex munge eth dst set 02:00:00:00:00:03 munge ip dst set 192.0.2.3 munge ip ttl add 255"
            " munge udp dport set 77 pipe action csum ip udp pipe"
        )
        card.sh(redirect("pf0vf0", "pf0vf2", rewrite, "protocol ip flower ip_proto udp"))
        before = udp_received(card, "c")
        card.sh("send_udp a 192.0.2.2 10")
        card.until(f"ip netns exec c nstat -asz UdpNoPorts | grep -w {before + 10}")
        wait_for_counts(card, "pf0vf0", 10, 0)

    def test_one_rule_among_thousands(self, card):
        rule = "filter add dev pf0vf0 ingress prio 1 protocol ip flower skip_sw ip_proto udp dst_port"
        card.sh("tc -batch -", stdin="".join(f"{rule} {port} action drop\n" for port in range(1000, 3000)))
        card.sh("send_udp a 192.0.2.2:2345 10")
        card.until("[ $(hw_packets pf0vf0) = 10 ]")

    def test_the_rate_limit(self, card):
        card.sh(redirect("pf0vf0", "pf0vf1"))
        before = ethtool_counters(card, "pf0vf1")["vport_tx_packets"]
        with card.firmware(rate_limit_pps=1):
            seconds = int(
                card.sh(
                    "send_udp a 192.0.2.2 200 >&2; wait_for 60 eval '(($(hw_packets pf0vf0) == 200))'; echo $SECONDS"
                ).out
            )
        assert 1 <= ethtool_counters(card, "pf0vf1")["vport_tx_packets"] - before <= seconds + 3

    def test_a_policer_on_the_representor_limits_the_vf(self, card):
        card.sh(redirect("pf0vf0", "pf0vf1", match="prio 2 flower"))
        police = "action police rate 1mbit burst 9k conform-exceed drop/continue"
        card.sh(f"tc filter add dev pf0vf0 ingress prio 1 matchall skip_sw {police}")
        before = ethtool_counters(card, "pf0vf1")["vport_tx_bytes"]
        flood = "for i in {1..1000}; do printf %1000s > /dev/udp/192.0.2.2/9; done"
        seconds = int(card.sh(f"ip netns exec a bash -c '{flood}'; echo $SECONDS").out)
        assert 0 < ethtool_counters(card, "pf0vf1")["vport_tx_bytes"] - before < (seconds + 2) * 125_000


class TestCounters:
    def test_totals_slow_path_and_its_losses(self, card):
        card.sh(redirect("pf0vf0", "pf0vf1", match="protocol ip flower ip_proto udp dst_port 9"))
        before = ethtool_counters(card, "pf0vf0")
        with card.firmware(slow_path_keep_percent=25):
            card.sh("send_udp a 192.0.2.2:9 60; send_udp a 192.0.2.2:7 40")
            card.until(f"ethtool -S pf0vf0 | grep -w 'vport_rx_packets: {before['vport_rx_packets'] + 100}'")
        after = ethtool_counters(card, "pf0vf0")
        assert after["rx_packets"] - before["rx_packets"] == 10
        wait_for_counts(card, "pf0vf0", 60, 0)
        link = card.json("ip -s link show pf0vf0 > /dev/null; sleep 0.5; ip -s -j link show pf0vf0")[0]["stats64"]["rx"]
        assert link["packets"] == after["vport_rx_packets"]
        cpu_hit = card.json("ip -j stats show dev pf0vf0 group offload subgroup cpu_hit")[0]
        assert cpu_hit["stats64"]["rx"]["packets"] == after["rx_packets"]

    def test_the_uplink_keeps_tc_offload_while_it_has_rules(self, card):
        card.sh(redirect("p0", "pf0vf0"))
        refusal(card, "ethtool -K p0 hw-tc-offload off")
        assert "hw-tc-offload: on" in card.sh("ethtool -k p0; ethtool -K p0 hw-tc-offload on").out


@pytest.fixture(scope="module")
def devices(wired):
    wired.sh("""
        ip address add 198.51.100.1/24 dev p0
        ip link add veth0 type veth peer name veth1
        ip link add vx type vxlan external dstport 4789
        ip link add gnv type geneve external dstport 6082
        ip link add gt type gretap external
        ovs-vsctl add-br br0
        tc qdisc add dev br0 clsact
    """)
    wired.sh(listen("vx", "gnv"))
    return wired


def encap(options, device):
    return f"flower {VXLAN} {options} action mirred egress redirect dev {device}"


REFUSED = [
    ("pf0vf0", f"protocol arp flower arp_op request {OUT}", "Unsupported key"),
    (
        "pf0vf0",
        f"protocol ip flower ip_proto sctp dst_port 9 {OUT}",
        "Only UDP and TCP transports are supported for L4 matching",
    ),
    ("pf0vf0", f"protocol ip flower ip_flags frag/firstfrag {OUT}", "Unsupported match on control.flags 0x3"),
    (
        "pf0vf0",
        f"protocol mpls_uc flower mpls_label 5 {OUT}",
        "Matching on MPLS is supported only for MPLS over UDP",
    ),
    ("pf0vf0", "flower action mirred egress redirect dev veth0", OFF_SWITCH),
    ("pf0vf0", "flower action mirred egress redirect dev p1", OFF_SWITCH),
    ("p0", "flower action mirred egress redirect dev p1", OFF_SWITCH),
    ("pf0vf1", f"flower {OUT}", "can't forward from a VF to itself"),
    ("pf0vf0", f"flower action mirred egress mirror dev pf0vf1 {OUT}", "can't duplicate output to same device"),
    ("pf0vf0", encap("csum", "gt"), ""),
    ("pf0vf0", encap("dst_port 4790", "vx"), "vxlan udp dport was not registered with the HW"),
    ("pf0vf0", encap("dst_port 4789", "vx").replace("198.51.100.1", "203.0.113.9"), ""),
    ("pf0vf0", encap("", "veth0"), "Unsupported tunnel"),
    ("gnv", f"{DECAP} enc_dst_port 6082 {OUT}", "Failed to parse tunnel attributes"),
    ("pf0vf0", f"{TCP} {SET_TTL} action drop", "Drop with modify header action is not supported"),
    ("pf0vf0", f"{TCP} action pedit ex munge ip tos set 3 pipe {OUT}", "attempt to offload an unsupported field"),
    (
        "pf0vf0",
        f"protocol ip flower ip_proto 47 action pedit ex munge ip src set 192.0.2.9 pipe {OUT}",
        "can't offload re-write of non TCP/UDP",
    ),
    ("pf0vf0", f"{TCP} {SET_TTL}", "Rule must have at least one forward/drop action"),
    ("pf0vf0", f"flower action skbedit mark 1 {OUT}", "Not implemented offload action"),
    ("pf0vf0", f"flower action police rate 1mbit burst 9k conform-exceed drop/pipe {OUT}", ""),
    ("vx", f"{DECAP} enc_dst_port 4789 enc_flags tuncsum {OUT}", "Failed to parse tunnel attributes"),
]

TO_THE_HOST = "action skbedit ptype host action mirred ingress redirect dev br0"
SET_TWO = "action pedit ex munge ip src set 192.0.2.9 munge ip dst set 192.0.2.10 pipe"

# For a capability, a rule that needs it, and what the driver says without it.
WITHHELD = {
    "push_vlan_2": (
        f"flower action vlan push id 5 action vlan push id 6 {OUT}",
        "firmware vlan actions is not supported",
    ),
    "max_modify_header_actions": (f"{TCP} {SET_TWO} {OUT}", "too many pedit actions, can't offload"),
    "ignore_flow_level": ("flower action goto chain 9", "Requested destination chain is out of supported range"),
}
BY_PORT = f"{TCP} dst_port 9 {OUT}"


class TestRefusals:
    @pytest.mark.parametrize(("device", "rule", "message"), REFUSED, ids=range(len(REFUSED)))
    def test_what_mlx5_refuses(self, devices, device, rule, message):
        assert offer(devices, device, rule) == (False, message)

    @pytest.mark.parametrize("rule", [*(rule for rule, _ in WITHHELD.values()), BY_PORT], ids=[*WITHHELD, "inline"])
    def test_what_it_takes_with_every_capability(self, devices, rule):
        assert offer(devices, "pf0vf0", rule) == (True, "")

    def test_a_vxlan_port_that_the_firmware_refuses(self, devices):
        rule = encap("dst_port 8472", "vx2")
        with devices.firmware(fail="ADD_VXLAN_UDP_DPORT:all"):
            devices.sh("ip link add vx2 up type vxlan external dstport 8472; sleep 0.5")
            assert offer(devices, "pf0vf0", rule) == (False, "vxlan udp dport was not registered with the HW")
        # The kernel asks again at the next change of ports. Deleting the refused port would make the driver warn.
        devices.sh("ip link add vx3 up type vxlan external dstport 8473; sleep 0.5")
        assert offer(devices, "pf0vf0", rule) == (True, "")


def start_afresh(host, eswitch="", **controls):
    with host.firmware(**controls):
        host.sh("reload_driver")
        if eswitch:
            host.sh(f"devlink dev eswitch set pci/{host.pf0} {eswitch}")
        host.sh(f"echo 0 > /sys/bus/pci/devices/{host.pf0}/sriov_drivers_autoprobe; {switchdev(host.pf0, 2)}")
    host.sh("udevadm settle; ip address add 198.51.100.1/24 dev p0\n" + listen("p0", "pf0vf0", "pf0vf1"))
    return host


class TestOtherCards:
    def test_withheld_capabilities(self, devices):
        # The driver needs one rewrite for itself, to enter switchdev mode.
        lacking = ":".join(WITHHELD.keys() - {"max_modify_header_actions"})
        start_afresh(devices, without=lacking, capabilities="max_modify_header_actions=1")
        # Without ignore_flow_level it has few priorities, and tc's default is not one of them.
        said = {name: offer(devices, "pf0vf0", f"pref 1 {rule}") for name, (rule, _) in WITHHELD.items()}
        assert said == {name: (False, message) for name, (_, message) in WITHHELD.items()}

    def test_a_card_without_gre_refuses_to_decapsulate_and_says_nothing(self, devices):
        rule = f"{DECAP} action tunnel_key unset {OUT}"
        for controls, taken in (({}, True), ({"without": "nvgre_encap_decap"}, False)):
            start_afresh(devices, **controls).sh(f"tc qdisc del dev gt ingress || true\n{listen('gt')}")
            assert offer(devices, "gt", rule) == (taken, "")

    def test_a_card_that_needs_an_inline_mode(self, devices):
        start_afresh(devices, capabilities="wqe_inline_mode=1")
        assert offer(devices, "pf0vf0", BY_PORT) == (False, "Flow is not offloaded due to min inline setting")
        devices.sh(f"devlink dev eswitch set pci/{devices.pf0} inline-mode transport")
        assert offer(devices, "pf0vf0", BY_PORT) == (True, "")

    def test_a_card_that_offloads_internal_ports(self, devices):
        start_afresh(devices, capabilities="reg_c_preserve=1")
        mirrored = offer(devices, "br0", f"flower action mirred egress mirror dev pf0vf0 {OUT}", "egress")
        assert mirrored == (False, "Rules with internal port can have only one destination")
        decapsulated = offer(devices, "vx", f"{DECAP} enc_dst_port 4789 {TO_THE_HOST}")
        assert decapsulated == (False, "Forwarding from tunnel/internal port to internal port is not supported")

    def test_no_tunnels_in_encap_mode_none(self, devices):
        start_afresh(devices, eswitch="encap-mode none")
        # Without its neighbour the rule would only lead to the slow path, which the firmware takes.
        devices.sh("ip neighbour add 198.51.100.2 lladdr 02:00:00:00:00:22 dev p0")
        assert offer(devices, "pf0vf0", encap("dst_port 4789", "vx")) == (False, "")

    def test_a_pf_that_manages_no_eswitch_and_forwards_nothing_in_legacy_mode(self, devices):
        with devices.firmware(without="eswitch_manager"):
            devices.sh("reload_driver")
        assert "not supported" in refusal(devices, f"devlink dev eswitch set pci/{devices.pf0} mode switchdev")
        devices.sh(listen("p0") + "ethtool -K p0 hw-tc-offload on")
        assert offer(devices, "p0", "flower action mirred egress redirect dev p1") == (
            False,
            "hairpin is not supported",
        )
