"""OVN's settings that keep traffic on the CPU, each as a change to the network of `ovn_rig.py`."""

from typing import NamedTuple

from tests.lab.ovn_rig import OUTSIDE, A, B, C

GATEWAY, SPARE_VIP, BEHIND_X, NOWHERE = "172.24.4.1", "172.24.4.9", "192.0.2.1", "203.0.113.1"
# What some cases need on the host: a collector for samples, a port that is no VF, a second next hop, and an address
# that a may not send from.
PREPARATION = f"""
    ip link add spare type veth peer name spare-peer
    ip link set spare up
    ip link set spare-peer up
    ovs-vsctl add-port br-int spare -- set Interface spare external_ids:iface-id=port-d \\
        -- --id=@bridge get Bridge br-int -- --id=@ipfix create IPFIX 'targets="127.0.0.1:4739"' \\
        -- create Flow_Sample_Collector_Set id=1 bridge=@bridge ipfix=@ipfix
    printf 'address add %s dev nic\\n' 172.24.4.101/24 {BEHIND_X}/32 | ip -n x -batch -
    printf '%s\\n' 'address add 10.0.1.99/24 dev nic' 'route add {NOWHERE} via 10.0.1.1 src 10.0.1.99' \\
        'neighbour replace 10.0.1.1 lladdr fa:16:3e:00:01:01 dev nic' | ip -n a -batch -
"""


class Case(NamedTuple):
    change: str  # ovn-nbctl commands, one a line
    undo: str  # of the change and of its fix
    target: str  # of the traffic that suffers, as for `Rig.traffic`
    words: tuple[str, ...]  # that name the object and its owner
    source: str = "a"
    through_snat: bool = False  # so the router must commit all, or its traffic has a second culprit
    also: tuple = ()  # other settings that hold up the same packets, and that the same fix ends


# By the setting's id, with a word after it where one setting has two cases.
CASES = {
    "ovn-gateway-mtu-match": Case(
        "set Logical_Router_Port lrpx options:gateway_mtu=1442",
        "remove Logical_Router_Port lrpx options gateway_mtu gateway_mtu_bypass",
        f"tcp@{C}",
        ("`gateway_mtu` on router port lrpx of router r1", "Neutron router edge", "Upgrade OVN to 25.03.1"),
    ),
    "ovn-acl-log": Case(
        "meter-add logs drop 10 pktps\nset ACL dns53 log=true meter=logs",
        "set ACL dns53 log=false\nmeter-del logs",
        f"udp@{B}",
        ("`log` on ACL dns53 of port group sg_web", "Neutron security group rule rule-dns"),
    ),
    "ovn-acl-sample": Case(
        """
        --all destroy Sample_Collector
        --all destroy Sampling_App
        --id=@collector create Sample_Collector id=1 name=flows probability=65535 set_id=1
        --id=@sample create Sample metadata=1002 collectors=@collector
        set ACL web80 sample_est=@sample
        create Sampling_App type=acl-est id=43
        """,
        "clear ACL web80 sample_est",
        f"tcp@{B}",
        ("sampling on ACL web80 of port group sg_web",),
    ),
    "ovn-drop-sample": Case(
        "set NB_Global . options:debug_drop_collector_set=1",
        "remove NB_Global . options debug_drop_collector_set",
        f"lost@{NOWHERE}",
        ("`debug_drop_collector_set` in NB_Global",),
    ),
    "ovn-qos-rate": Case(
        """qos-add net1 from-lport 100 'inport == "port-a" && tcp' rate=100000""",
        "qos-del net1",
        f"tcp@{B}",
        ("the rate limit of QoS rule", "from-lport 100 inport ==", "Neutron network frontend"),
    ),
    "ovn-port-qos": Case(
        "set Logical_Switch_Port port-a options:qos_max_rate=100000000",
        "remove Logical_Switch_Port port-a options qos_max_rate",
        f"tcp@{OUTSIDE}",
        ("`qos_min_rate` on port port-a", "Neutron port port-a, device vm-a, project acme"),
        through_snat=True,
    ),
    "ovn-packet-mark policy": Case(
        f"lr-policy-add r1 100 'ip4.src == {A}' allow pkt_mark=1008",
        "lr-policy-del r1",
        f"tcp@{C}",
        ("the packet mark of router policy", f"ip4.src == {A}", "Neutron router edge"),
    ),
    "ovn-packet-mark qos": Case(
        """qos-add net2 to-lport 100 'outport == "port-c"' mark=7""",
        "qos-del net2",
        f"tcp@{C}",
        ("the packet mark of QoS rule", "of switch net2"),
    ),
    "ovn-ecmp-hash": Case(
        f"--ecmp lr-route-add r1 192.0.2.0/24 {OUTSIDE}\n--ecmp lr-route-add r1 192.0.2.0/24 172.24.4.101",
        "lr-route-del r1",
        f"tcp@{BEHIND_X}",
        ("the choice among route", "Neutron router edge"),
        through_snat=True,
    ),
    "ovn-snat-twice": Case(
        "remove Logical_Router r1 options ct-commit-all",
        "remove Logical_Router r1 options ct-commit-all",
        f"tcp@{OUTSIDE}",
        ("SNAT without `ct-commit-all` on router r1", "Neutron router edge"),
    ),
    "ovn-router-uncommitted": Case(
        f"lb-add lb2 {SPARE_VIP}:80 {C}:80 tcp\nlr-lb-add r1 lb2",
        "remove Logical_Router r1 options ct-commit-all\nlb-del lb2",
        f"tcp@{C}",
        ("the lack of `ct-commit-all` on router r1", "Neutron router edge"),
        source="x",
    ),
    "ovn-lb-snat": Case(
        f"lb-add lb3 {GATEWAY}:80 {C}:80 tcp\nlr-lb-add r1 lb3",
        "lb-del lb3",
        f"tcp@{GATEWAY}",
        ("the SNAT address as the VIP of load balancer lb3", "Upgrade OVN to 25.03.2"),
        source="x",
    ),
    "ovn-nat-zones": Case(
        f"lr-nat-add r1 dnat_and_snat 172.24.4.50 {A}",
        "lr-nat-del r1 dnat_and_snat 172.24.4.50\nremove NB_Global . options use_common_zone",
        f"tcp@{OUTSIDE}",
        ("the separate DNAT zone of NAT rule", "dnat_and_snat 172.24.4.50"),
        also=("ovn-snat-twice",),
    ),
    "ovn-unknown-mac": Case(
        "lsp-add public port-d\nlsp-set-addresses port-d unknown",
        "lsp-del port-d\nremove Logical_Switch_Port ln options localnet_learn_fdb",
        f"tcp@{OUTSIDE}",
        ("the lack of `localnet_learn_fdb` on port ln of switch public",),
        through_snat=True,
    ),
}
# Other drivers or older kernels refuse these. The lab's driver takes them.
HARMLESS = {
    "ovn-stateless-nat": Case(
        f"--stateless lr-nat-add r1 dnat_and_snat 172.24.4.51 {B}",
        "lr-nat-del r1 dnat_and_snat 172.24.4.51",
        "tcp@172.24.4.51",
        ("`stateless` on NAT rule", "172.24.4.51"),
        source="x",
    ),
    "ovn-acl-label": Case("set ACL dns53 label=7", "set ACL dns53 label=0", f"udp@{B}", ("`label` on ACL dns53",)),
}
