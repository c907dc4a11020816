"""Turns the service's state into Prometheus's text format."""

from collections.abc import Iterable, Iterator
from importlib.metadata import version
from typing import NamedTuple

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from agent.daemon.catalog import METRICS
from agent.daemon.state import State
from offload_checks.analysis.accounting import host_packets
from ovs_flows.vm_names import vms_by_port
from store.leases import Tally
from switchdev.model import Inventory

Series = tuple[str, tuple[object, ...], float]  # name, label values in the catalog's order, value

VERSION = version("inhw")
MIGRATION_RESULTS = ("completed", "cancelled", "failed", "unknown")


def exposition(state: State, now: float) -> bytes:
    return generate_latest(_Collector(state, now))  # type: ignore[arg-type, unused-ignore]


class _Collector(NamedTuple):
    state: State
    now: float

    def collect(self) -> Iterable[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for part in (_ports, _flows, _host, _drift, _vms, _service):
            for name, labels, value in part(self.state, self.now):
                if name not in families:
                    metric = METRICS[name]
                    family = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
                    families[name] = family(name, metric.help, labels=metric.labels)
                families[name].add_metric([_label(each) for each in labels], value)
        return [*families.values(), *ProcessCollector(registry=None).collect()]


def _label(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    # A device's name is any bytes, and one label that isn't UTF-8 would fail the whole scrape.
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()


def _ports(state: State, now: float) -> Iterator[Series]:
    for name, totals in state.totals.items():
        for metric, paths in (("inhw_port_packets_total", totals.packets), ("inhw_port_bytes_total", totals.bytes)):
            for path, count in vars(paths).items():
                yield metric, (name, path), count
        for metric, part in (
            ("inhw_port_out_packets_total", totals.out),
            ("inhw_uplink_vm_packets_total", totals.to_vms),
        ):
            if part is not None:
                yield metric, (name, "hardware"), part.hardware
                yield metric, (name, "software"), part.software
    traffic = state.traffic.get(now) or {}
    inventory, switch = state.host.inventory or Inventory(), state.host.switch
    vms = vms_by_port(switch)
    for name, port in traffic.items():
        bridge = switch.interface[name][0].name if switch and name in switch.interface else None
        on_nic = inventory.eswitch_ports.get(name)
        pf, vf = (on_nic.nic.pci, on_nic.vf and on_nic.vf.index) if on_nic else (None, None)
        yield "inhw_port_info", (name, port.role, bridge, pf, vf, vms.get(name)), 1
        if on_nic and on_nic.function:
            yield "inhw_port_function_info", (name, on_nic.function.name), 1
        if port.packets.ratio is not None:
            yield "inhw_port_offload_ratio", (name,), port.packets.ratio
        if port.out and port.out.ratio is not None:
            yield "inhw_port_out_offload_ratio", (name,), port.out.ratio
    if (ratio := host_packets(traffic).ratio) is not None:
        yield "inhw_offload_ratio", (), ratio


def _flows(state: State, now: float) -> Iterator[Series]:
    rates = state.rates.get(now)
    for key, packets in state.causes.items():
        yield "inhw_software_packets_total", key, packets
        if rates is not None:
            yield "inhw_scan_software_packet_rate", key, rates.software.get(key, 0)
    if rates is not None:
        yield "inhw_scan_connection_rate", (), rates.connections or 0
    if flows := state.flows.get(now):
        yield "inhw_config_floor_packet_rate", (), flows.policy.floor
        accepted = ((each.cause, port, each.reason) for each in flows.policy.accepted for port in each.ports or ["*"])
        for labels in dict.fromkeys(accepted):
            yield "inhw_accepted_cause_info", labels, 1
        yield "inhw_orphaned_filters", (), flows.orphaned
        for place, count in flows.places.items():
            yield "inhw_flows", (place,), count
        for cause, count in flows.causes.items():
            yield "inhw_cause_flows", cause, count


def _host(state: State, now: float) -> Iterator[Series]:
    inventory = state.host.inventory or Inventory()
    if state.versions:
        yield "inhw_host_info", tuple(map(state.versions.get, METRICS["inhw_host_info"].labels)), 1
    source = state.sources.get("inventory")
    if source is not None and now <= source.expires:
        for nic in inventory.nics:
            if nic.may_have_eswitch:
                current = nic.eswitch.mode if nic.eswitch else "legacy"
                for mode in sorted({"legacy", "switchdev", current}):
                    yield "inhw_eswitch_mode", (nic.pci, mode), mode == current
    for pf in sorted(set(inventory.addresses_of(state.nics or (), state.former_names))):
        yield "inhw_eswitch_configured", (pf,), 1
    if (findings := state.findings.get(now)) is not None:
        for severity in ("error", "warning"):
            yield "inhw_doctor_findings", (severity,), sum(finding.severity == severity for finding in findings)
        for finding in sorted(set(findings)):
            yield "inhw_doctor_finding_info", finding, 1


def _drift(state: State, now: float) -> Iterator[Series]:
    yield "inhw_repairs_total", ("done",), state.repairs_done
    yield "inhw_repairs_total", ("failed",), state.repairs_failed
    if (drift := state.drift.get(now)) is not None:
        disruptive = sum(step.state == "disruptive" for step in drift)
        yield "inhw_drift_steps", (True,), disruptive
        yield "inhw_drift_steps", (False,), len(drift) - disruptive
        for step in sorted(set(drift)):
            yield "inhw_drift_info", step, 1


def _vms(state: State, now: float) -> Iterator[Series]:
    if (vms := state.vms) is None:
        return
    yield "inhw_vm_reconcile_success", (), vms.ok
    if vms.ledger is None:
        return
    yield "inhw_vm_drained", (), vms.ledger.drained
    yield "inhw_pool_leased_vfs", (), len(vms.ledger.leases)
    for pf, count in vms.free.items():
        yield "inhw_pool_free_vfs", (pf,), count
    for guest in vms.ledger.guests.values():
        for mac, nic in guest.nics.items():
            yield "inhw_vm_nic_info", (guest.name, mac, nic.steering, nic.reason), 1
    for result in MIGRATION_RESULTS:
        tally = vms.ledger.migrations.get(result, Tally())
        yield "inhw_migrations_total", (result,), tally.count
        yield "inhw_migration_seconds_total", (result,), tally.seconds


def _service(state: State, now: float) -> Iterator[Series]:
    for name, source in state.sources.items():
        yield "inhw_source_success", (name,), source.ok
        yield "inhw_source_age_seconds", (name,), max(now - source.succeeded, 0)
        yield "inhw_source_stale", (name,), now > source.expires
        if source.last is not None:
            yield "inhw_source_duration_seconds", (name,), source.last.seconds
    yield "inhw_scans_total", (), state.scans.count
    yield "inhw_scan_cpu_seconds_total", (), state.scans.cpu_seconds
    yield "inhw_scan_interval_seconds", (), state.scans.interval or state.interval
    yield "inhw_scan_interval_stretched", (), state.scans.stretched
    yield "inhw_config_interval_seconds", (), state.interval
    yield "inhw_config_loaded", (), state.nics is not None
    yield "inhw_config_last_reload_successful", (), state.reloaded
    yield "inhw_history_success", (), state.recorded
    yield "inhw_build_info", (VERSION,), 1
