"""Every metric that the service exports. docs/metrics.md is held to this table by a test."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    kind: Literal["counter", "gauge"]
    labels: tuple[str, ...]
    help: str


def _counter(labels: str, text: str) -> Metric:
    return Metric("counter", tuple(labels.split()), text)


def _gauge(labels: str, text: str) -> Metric:
    return Metric("gauge", tuple(labels.split()), text)


METRICS = {
    "inhw_port_packets_total": _counter("port path", "Packets that entered the switch at a port, by path."),
    "inhw_port_bytes_total": _counter("port path", "Bytes that entered the switch at a port, by path."),
    "inhw_port_out_packets_total": _counter("port path", "Packets that left the switch for a VF or a tap, by path."),
    "inhw_uplink_vm_packets_total": _counter("port path", "Packets that entered at an uplink for a VF or a tap."),
    "inhw_port_info": _gauge("port role bridge pf vf vm", "What is behind a port. Always 1."),
    "inhw_port_function_info": _gauge(
        "port function", "The subfunction, or the function of a DPU's host, that is behind a port. Always 1."
    ),
    "inhw_offload_ratio": _gauge("", "Hardware packets over all packets from and to VMs in the last interval."),
    "inhw_port_offload_ratio": _gauge("port", "A port's hardware packets over all its packets in the last interval."),
    "inhw_port_out_offload_ratio": _gauge("port", "The same for the packets that left the switch at a port."),
    "inhw_flows": _gauge("place", "Datapath flows by where they run."),
    "inhw_orphaned_filters": _gauge("", "tc filters that Open vSwitch left behind and no longer manages."),
    "inhw_cause_flows": _gauge("cause expected", "Flows that run or leak on the CPU, by cause."),
    "inhw_software_packets_total": _counter("port cause expected", "Packets that the CPU switched, by cause."),
    "inhw_scan_software_packet_rate": _gauge(
        "port cause expected", "Packets a second that the CPU switched between the last two scans, by cause."
    ),
    "inhw_scan_connection_rate": _gauge(
        "", "Connections opened a second through conntrack between the last two scans."
    ),
    "inhw_accepted_cause_info": _gauge("cause port reason", "A cause that the config accepts. Always 1."),
    "inhw_config_floor_packet_rate": _gauge("", "Packets a second below which a cause counts as expected."),
    "inhw_host_info": _gauge("kernel driver firmware ovs", "The versions that offload depends on. Always 1."),
    "inhw_eswitch_mode": _gauge("pf mode", "1 for the mode that a PF's eswitch is in, 0 for the other."),
    "inhw_eswitch_configured": _gauge("pf", "1 for each PF that the config puts in switchdev mode."),
    "inhw_doctor_findings": _gauge("severity", "Findings of the host checks."),
    "inhw_doctor_finding_info": _gauge("finding severity subject", "One finding of the host checks. Always 1."),
    "inhw_drift_steps": _gauge("disruptive", "Steps that stand between the host and its config."),
    "inhw_drift_info": _gauge("kind target state", "A step that is still to do, and why it waits. Always 1."),
    "inhw_repairs_total": _counter("result", "Repairs of drift that were attempted."),
    "inhw_vm_nic_info": _gauge(
        "vm mac steering reason", "Where a pair is delivered to, and why it has no VF. Always 1."
    ),
    "inhw_vm_drained": _gauge("", "1 between `inhw vm drain` and `undrain`."),
    "inhw_vm_reconcile_success": _gauge("", "1 if the last pass over the VMs met no failure."),
    "inhw_pool_free_vfs": _gauge("pf", "VFs that a VM could be given now."),
    "inhw_pool_leased_vfs": _gauge("", "VFs that are leased to VMs."),
    "inhw_migrations_total": _counter("result", "Migrations of VMs with pairs away from this host."),
    "inhw_migration_seconds_total": _counter("result", "Time that those migrations took."),
    "inhw_source_success": _gauge("source", "1 if the last read of a source succeeded."),
    "inhw_source_duration_seconds": _gauge("source", "How long the last read of a source took."),
    "inhw_source_age_seconds": _gauge("source", "Time since a source was last read with success."),
    "inhw_source_stale": _gauge("source", "1 if a source has missed three reads in a row."),
    "inhw_scans_total": _counter("", "Scans that have finished."),
    "inhw_scan_cpu_seconds_total": _counter("", "CPU time spent on scans."),
    "inhw_scan_interval_seconds": _gauge("", "The present time between scans."),
    "inhw_scan_interval_stretched": _gauge("", "1 while scans are spaced out to stay under the CPU share."),
    "inhw_config_interval_seconds": _gauge("", "The configured interval, at which port counters are always read."),
    "inhw_config_loaded": _gauge("", "1 with a config, 0 when the service only observes."),
    "inhw_config_last_reload_successful": _gauge("", "0 if the last reload was refused and the old config runs on."),
    "inhw_history_success": _gauge("", "0 while the history can't be written, or since a bundle could not be saved."),
    "inhw_build_info": _gauge("version", "The version of inhw. Always 1."),
}
