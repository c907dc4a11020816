"""Every check, in the order in which to fix what they find. Ids are published: never rename or reuse one."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from offload_checks.causes import host_rules
from offload_checks.doctor import bonds, firmware, load, nic, ovn, ovs, slow_path, software, tunnels, underlay
from offload_checks.doctor.facts import Facts, Problems

# "error": traffic is lost or stays on the CPU. "warning": some traffic may, depending on what the host carries.
# `inhw check` reports the errors too. "note": few hosts suffer from it, so it is shown but is no finding.
Severity = Literal["error", "warning", "note"]


class Check(NamedTuple):
    id: str
    severity: Severity
    run: Callable[[Facts], Problems]


CHECKS = (
    Check("nic-missing", "error", nic.missing),
    Check("nic-unhealthy", "warning", firmware.unhealthy),
    Check("no-eswitch", "error", nic.no_eswitch),
    Check("iommu-off", "warning", nic.iommu_off),
    Check("sriov-off", "error", nic.sriov_off),
    Check("firmware-change-pending", "warning", firmware.change_pending),
    Check("no-vfs", "warning", nic.no_vfs),
    Check("legacy-mode", "error", nic.on_each(host_rules.legacy_mode)),
    Check("slow-path-broken", "error", slow_path.broken_slow_path),
    Check("encap-off", "error", nic.encap_off),
    Check("inline-mode-shallow", "warning", nic.on_each(host_rules.shallow_inline_mode)),
    Check("hw-tc-offload-off", "error", nic.tc_offload_off),
    Check("driver-without-offload", "error", nic.driver_without_offload),
    Check("driver-without-conntrack", "warning", nic.driver_without_conntrack),
    Check("kernel-option-missing", "error", software.missing_options),
    Check("kernel-without-skb-ext", "warning", software.no_skb_extension),
    Check("ovs-too-old", "warning", software.old_ovs),
    Check("ovs-matches-tunnel-flags", "warning", software.tunnel_flags),
    Check("offload-off", "error", ovs.offload_off),
    Check("tc-policy-skip-hw", "error", ovs.skip_hw_policy),
    Check("tc-policy-skip-sw", "warning", ovn.skip_sw_policy),
    Check("bridge-samples", "warning", ovn.sampling_bridges),
    Check("flow-limit-near", "warning", ovs.flow_limit),
    Check("port-without-qdisc", "error", ovs.port_without_qdisc),
    Check("policer-ahead", "error", ovs.policer_ahead),
    Check("stale-port", "warning", ovs.stale_ports),
    Check("orphaned-filters", "error", ovs.orphaned_filters),
    Check("bond-mode-unoffloadable", "error", bonds.unoffloadable_mode),
    Check("bond-members-wrong", "error", bonds.wrong_members),
    Check("lag-inactive", "error", bonds.lag_inactive),
    Check("bond-without-shared-block", "error", bonds.no_shared_block),
    Check("tunnel-no-route", "error", underlay.no_route),
    Check("tunnel-route-off-eswitch", "error", underlay.route_off_eswitch),
    Check("tunnel-neighbour-unresolved", "warning", underlay.unresolved_neighbour),
    Check("mtu-headroom", "warning", underlay.mtu_headroom),
    Check("vxlan-port-unregistered", "error", tunnels.vxlan_port_unregistered),
    Check("decap-not-offloaded", "error", tunnels.decap_not_offloaded),
    Check("tunnel-drops-tc-packets", "error", tunnels.device_drops_tc_packets),
    Check("tunnel-without-qdisc", "error", ovs.tunnel_without_qdisc),
    Check("gre-checksum-unasked", "error", tunnels.unasked_gre_checksum),
    Check("gre-options-unoffloadable", "warning", tunnels.gre_options),
    Check("ovn-gateway-mtu-match", "warning", ovn.setting("ovn-gateway-mtu-match")),
    Check("ovn-gateway-mtu", "warning", ovn.setting("ovn-gateway-mtu")),
    Check("ovn-acl-log", "warning", ovn.setting("ovn-acl-log")),
    Check("ovn-acl-sample", "warning", ovn.setting("ovn-acl-sample")),
    Check("ovn-drop-sample", "warning", ovn.setting("ovn-drop-sample")),
    Check("ovn-acl-ct-translation", "warning", ovn.setting("ovn-acl-ct-translation")),
    Check("ovn-qos-rate", "warning", ovn.setting("ovn-qos-rate")),
    Check("ovn-port-qos", "warning", ovn.setting("ovn-port-qos")),
    Check("ovn-packet-mark", "warning", ovn.setting("ovn-packet-mark")),
    Check("ovn-ecmp-hash", "warning", ovn.setting("ovn-ecmp-hash")),
    Check("ovn-snat-twice", "warning", ovn.setting("ovn-snat-twice")),
    Check("ovn-lb-snat", "warning", ovn.setting("ovn-lb-snat")),
    Check("ovn-router-uncommitted", "warning", ovn.setting("ovn-router-uncommitted")),
    Check("ovn-nat-zones", "warning", ovn.setting("ovn-nat-zones")),
    Check("ovn-unknown-mac", "warning", ovn.setting("ovn-unknown-mac")),
    Check("ovn-internal-port", "warning", ovn.internal_port),
    Check("ml2-egress-flood", "warning", ovn.setting("ml2-egress-flood")),
    Check("cpu-saturated", "warning", load.saturated_cpu),
    Check("ovn-lb-hash", "note", ovn.setting("ovn-lb-hash")),
    Check("ovn-stateless-nat", "note", ovn.setting("ovn-stateless-nat")),
    Check("ovn-acl-label", "note", ovn.setting("ovn-acl-label")),
    Check("ovn-ct-inv", "note", ovn.setting_that_mlx5_takes("ovn-ct-inv")),
    Check("ovn-database-unread", "note", ovn.unread_database),
)
FINDING_IDS = tuple(check.id for check in CHECKS)
