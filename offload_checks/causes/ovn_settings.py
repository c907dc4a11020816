"""OVN's settings that keep traffic on the CPU: what each does, and how to undo it. An id is never renamed."""

from collections.abc import Mapping
from dataclasses import field

from light import record

PURGE = "`ovs-appctl revalidator/purge`"
_THEN_PURGE = f" Then renew the flows, which keep their old match, with {PURGE} on this host."
_VF_RATE = "Limit the VF in the NIC instead, with the max_tx_rate of `ip link set`."
_COMMIT_ALL = {"Logical_Router": "set Logical_Router {} options:ct-commit-all=true"}
_COMMIT_ALL_RISK = "That can break connections from outside to the own address of a VM behind the router's SNAT."
_LIST_FLOWS = "`ovn-sbctl --no-leader-only list Logical_Flow {cookies}`"
BY_HINT = f"{_LIST_FLOWS} shows its match, and a stage-hint that starts the object's UUID."
_BY_PORT = f"{_LIST_FLOWS} names the port in its match: as outport, or else as inport."
_BY_DATAPATH = f"{_LIST_FLOWS} shows its logical_datapath, which `ovn-sbctl list Datapath_Binding` names."
_ADDRESSES = "ip_src,ip_dst,ipv6_src,ipv6_dst"
_NO_MTU = {"Logical_Router_Port": "remove Logical_Router_Port {} options gateway_mtu"}
_NEUTRON_MTU = "Neutron sets it from the networks' MTUs; where it still has ovn_emit_need_to_frag, set that to false."


@record
class Setting:
    subject: str  # {} stands for the objects
    effect: str
    fix: str  # {command} stands for an ovn-nbctl command, and {upgrade} for the release that has the fix
    # By the object's table, the part of that command for one object. Under "", one that needs no object.
    commands: Mapping[str, str] = field(default_factory=dict)
    fixed_in: tuple[str, ...] = ()  # the first good release of each branch
    owners: Mapping[str, str] = field(default_factory=dict)  # what to do in Neutron or in Kubernetes
    # How to find the object without a database here. {cookies} stands for those of its rules.
    lookup: str = BY_HINT


SETTINGS = {
    "ovn-gateway-mtu-match": Setting(
        "`gateway_mtu` on {}",
        "Its rule matches ct_state dnat. OVS then matches on that for every switch and router on this chassis, "
        "and can put no such flow in tc.",
        "Upgrade OVN to {upgrade}, or remove it: {command}." + _THEN_PURGE,
        _NO_MTU,
        ("24.03.6", "24.09.3", "25.03.1"),
        {"Neutron": _NEUTRON_MTU},
        _BY_PORT,
    ),
    "ovn-gateway-mtu": Setting(
        "`gateway_mtu` on {}",
        "Each packet's length is checked, and the branch for large packets goes to ovn-controller, which tc can't do.",
        "Let bulk traffic bypass the check, which leaves its large packets without an ICMP answer: {command}. "
        "Or remove the option.",
        {"Logical_Router_Port": "set Logical_Router_Port {} 'options:gateway_mtu_bypass=\"tcp || udp\"'"},
        owners={"Neutron": _NEUTRON_MTU, "Kubernetes": "ovn-kubernetes leaves it out on a node that has hw-offload."},
        lookup=_BY_PORT,
    ),
    "ovn-acl-log": Setting(
        "`log` on {}",
        "Every packet that it admits is copied to ovn-controller, with or without a meter.",
        "Log only the ACLs that drop: {command}.",
        {"ACL": "set ACL {} log=false"},
        owners={
            "Neutron": "In Neutron, give the security group's network log the event DROP.",
            "Kubernetes": "In Kubernetes, take allow out of the namespace's k8s.ovn.org/acl-logging annotation.",
        },
    ),
    "ovn-acl-sample": Setting(
        "sampling on {}",
        "tc has no form of the sample action.",
        "Turn it off: {command}." + _THEN_PURGE,
        {"ACL": "clear ACL {} sample_new sample_est"},
        owners={"Kubernetes": "In ovn-kubernetes, turn observability off."},
        lookup="`ovn-nbctl --no-leader-only find ACL 'sample_est!=[]'` lists the ACLs that sample.",
    ),
    "ovn-drop-sample": Setting(
        "`debug_drop_collector_set` in NB_Global",
        "Dropped packets are sampled, and tc has no form of the sample action.",
        "Turn it off: {command}.",
        {"": "remove NB_Global . options debug_drop_collector_set"},
    ),
    "ovn-acl-ct-translation": Setting(
        "`acl_ct_translation` in NB_Global",
        "ACLs match on a connection's original tuple, which tc can't do.",
        "Turn it off: {command}." + _THEN_PURGE,
        {"": "remove NB_Global . options acl_ct_translation"},
    ),
    "ovn-qos-rate": Setting(
        "the rate limit of {}",
        "It is an OpenFlow meter, which only a ConnectX-6 Dx or later can hold, from Linux 6.0.",
        f"Remove it: {{command}}. {_VF_RATE}",
        {"QoS": "clear QoS {} bandwidth"},
        owners={"Neutron": "In Neutron, it is the bandwidth limit of the port's or the floating IP's QoS policy."},
    ),
    "ovn-port-qos": Setting(
        "`qos_max_rate` or `qos_min_rate` on {}",
        "It puts packets in a queue by their skb_priority, which tc can't set.",
        f"Remove it: {{command}}.{_THEN_PURGE} {_VF_RATE}",
        {"Logical_Switch_Port": "remove Logical_Switch_Port {} options qos_min_rate qos_max_rate qos_burst"},
        owners={"Neutron": "Neutron's OVN agent sets VF rates itself if it has the qos_hwol extension."},
    ),
    "ovn-packet-mark": Setting(
        "the packet mark of {}",
        "It sets skb_mark, which tc can't do.",
        "No form of it is offloaded. If nothing on the host reads the mark, remove it: {command}.",
        {
            "QoS": "remove QoS {} action mark",
            "Logical_Router_Policy": "remove Logical_Router_Policy {} options pkt_mark",
        },
        owners={"Kubernetes": "An EgressIP needs its mark, so keep the pods that need offload out of its selector."},
    ),
    "ovn-ecmp-hash": Setting(
        "the choice among {}",
        "Every packet's next hop is chosen by dp_hash, which tc can't compute.",
        "Let OVS choose by address instead, which routes can from OVN 25.03: {command}.",
        {"Logical_Router_Static_Route": f"set Logical_Router_Static_Route {{}} selection_fields={_ADDRESSES}"},
        lookup="`ovn-nbctl --no-leader-only list Logical_Router_Static_Route` has the routes with its prefix.",
    ),
    "ovn-lb-snat": Setting(
        "the SNAT address as the VIP of {}",
        "Packets for the VIP pass the router's SNAT zone, where nothing commits them, so the NIC never finds them.",
        "Upgrade OVN to {upgrade}, or give the load balancer a VIP that is not an address of the router's NAT.",
        fixed_in=("24.03.7", "25.03.2"),
        owners={"Kubernetes": "After the upgrade, keep --ephemeral-port-range clear of the node ports."},
    ),
    "ovn-lb-hash": Setting(
        "the choice of a backend by {}",
        "It is made by dp_hash, so the first packets of each connection take the CPU. Later ones are offloaded.",
        "If many packets belong to new connections, let OVS choose by address and port: {command}.",
        {"Load_Balancer": "set Load_Balancer {} selection_fields=ip_src,ip_dst,tp_src,tp_dst"},
    ),
    "ovn-snat-twice": Setting(
        "SNAT without `ct-commit-all` on {}",
        "Each packet passes the SNAT zone twice, and for one of the two lookups the NIC has no entry.",
        f"From OVN 25.03, set it: {{command}}. {_COMMIT_ALL_RISK} On an older OVN, "
        "use_common_zone=true in NB_Global's options does the same, but breaks a router that also has a load balancer.",
        _COMMIT_ALL,
        lookup=_BY_DATAPATH,
    ),
    "ovn-router-uncommitted": Setting(
        "the lack of `ct-commit-all` on {}",
        "Connections that reach a load balancer's backend directly pass the DNAT zone, where nothing commits them.",
        f"From OVN 25.03, set it: {{command}}. {_COMMIT_ALL_RISK}",
        _COMMIT_ALL,
        lookup=_BY_DATAPATH,
        owners={"Kubernetes": "ovn-kubernetes found that option slow in shared gateway mode."},
    ),
    "ovn-nat-zones": Setting(
        "the separate DNAT zone of {}",
        "Connections that the inside opens pass the DNAT zone, and are committed only in the SNAT zone.",
        "Unless a router has both a load balancer and SNAT, which this breaks, use one zone: {command}.",
        {"": "set NB_Global . options:use_common_zone=true"},
    ),
    "ovn-stateless-nat": Setting(
        "`stateless` on {}",
        "It rewrites addresses ahead of the ACLs' conntrack, which drivers before Linux 6.4 refuse.",
        "If its flows stay on the CPU, make it stateful: {command}.",
        {"NAT": "remove NAT {} options stateless"},
        owners={"Neutron": "In Neutron, set stateless_nat_enabled to false."},
    ),
    "ovn-unknown-mac": Setting(
        "the lack of `localnet_learn_fdb` on {}",
        "Packets for the physical network are copied to every port that takes unknown addresses.",
        "Let the port learn addresses: {command}.",
        {"Logical_Switch_Port": "set Logical_Switch_Port {} options:localnet_learn_fdb=true"},
        owners={"Neutron": "In Neutron, set localnet_learn_fdb to true."},
    ),
    "ovn-acl-label": Setting(
        "`label` on {}",
        "It sets part of ct_label. Some NICs and older drivers can't hold such connections.",
        "If their connections stay on the CPU, remove it: {command}.",
        {"ACL": "set ACL {} label=0"},
        owners={"Neutron": "Neutron sets it for a security group's network log."},
    ),
    "ovn-ct-inv": Setting(
        "`use_ct_inv_match` in NB_Global",
        "Stateful ACLs match on ct_state inv, which mlx5 takes and some other drivers refuse.",
        "If this driver refuses such flows, turn it off, which lets invalid packets through: {command}.",
        {"": "set NB_Global . options:use_ct_inv_match=false"},
    ),
    "ovn-internal-port": Setting(
        "ovn-kubernetes' internal port ovn-k8s-mp0",
        "Traffic between pods and the node passes an OVS internal port, which is on the CPU.",
        "Give the management port a VF with --ovnkube-node-mgmt-port-netdev, and the gateway one with "
        "--gateway-accelerated-interface.",
    ),
    "ml2-egress-flood": Setting(
        "the lack of `explicitly_egress_direct` in Neutron's OVS agent",
        "Its firewall leaves accepted packets to NORMAL, which floods those whose destination it has not learned.",
        "Set explicitly_egress_direct to true under [agent] in openvswitch_agent.ini.",
    ),
}
MANAGEMENT_PORT = "ovn-k8s-mp0"
