"""Turns samples into the report that `check`, `top` and the metrics show. Nothing here touches the host."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from offload_checks.analysis import slow_path
from offload_checks.analysis.accounting import (
    UNATTRIBUTED,
    FlowTally,
    Paths,
    PortTraffic,
    account,
    host_packets,
    tally_flows,
)
from offload_checks.analysis.summary import has_finding
from offload_checks.causes.diagnosis import diagnose
from offload_checks.causes.host_rules import flow_limit
from offload_checks.model.flows import Verdict
from offload_checks.model.host import HostState
from offload_checks.model.rates import periods, with_rates
from offload_checks.model.sample import Sample

# Ports are not all read in the same instant, and a flow's first packets always take the slow path.
# So packets that nothing explains are a finding only above both of these.
_FLOOR_RATE = 100
_FLOOR_SHARE = 0.25


@dataclass(frozen=True)
class Notice:
    """A finding that no single flow shows."""

    id: str
    subject: str
    evidence: str
    fix: str


@dataclass(frozen=True)
class Report:
    sample: Sample  # the later one
    seconds: float | None  # None: there was one sample, and every figure is a total
    verdicts: list[Verdict]
    tallies: dict[str, FlowTally]  # rates, unless `seconds` is None
    ports: dict[str, PortTraffic]
    notices: tuple[Notice, ...]
    failures: dict[str, str]  # by source, from either sample

    @property
    def packets(self) -> Paths:
        return host_packets(self.ports)

    @property
    def has_finding(self) -> bool:
        return bool(self.notices) or has_finding(self.verdicts)


def assess(before: Sample | None, after: Sample) -> Report:
    if before is not None and after.clock <= before.clock:
        before = None
    flows, seconds, failures = after.flows, None, after.host.failures
    if before is not None:
        seconds = after.clock - before.clock
        complete = not {"tc", "datapath_flows"} & before.host.failures.keys()
        flows = list(with_rates(after.baseline(before), flows, periods(before, after), complete))
        failures = before.host.failures | failures
    verdicts = diagnose(flows, after.host, list(after.messages or ()))
    tallies = tally_flows(verdicts, rates=before is not None)
    ports = account(before.counters if before else None, after.counters, tallies)
    notices = [Notice(slow_path.ID, *broken) for broken in slow_path.broken_slow_paths(before, after)]
    notices += _host_notices(after.host)
    if seconds is not None:
        notices += _port_notices(ports, seconds, flows_known=not failures)
    return Report(after, seconds, verdicts, tallies, ports, tuple(notices), failures)


def rests_on_fresh_counters(before: Sample | None, report: Report) -> bool:
    """Whether the verdict could be wrong if traffic changed since the driver last refreshed its flow counters."""
    offloaded = [verdict for verdict in report.verdicts if verdict.flow.place == "hardware"]
    if before is None or report.seconds is None:
        # A young filter's first packets took the CPU, and look like a leak until the NIC's share is counted.
        return any(verdict.cause and verdict.flow.software_packets for verdict in offloaded)
    # Only flow counters tell a rule that drops packets from a slow path that does.
    by_ports_alone = account(before.counters, report.sample.counters, {})
    return any(
        _is_unaccounted(by_ports_alone[name], report.seconds)
        for name in by_ports_alone.keys() & {verdict.flow.in_port for verdict in offloaded}
    )


def _floor(port: PortTraffic, seconds: float) -> float:
    return max(_FLOOR_RATE * seconds, _FLOOR_SHARE * port.packets.total)


def _is_unaccounted(port: PortTraffic, seconds: float) -> bool:
    return port.role == "representor" and port.packets.unaccounted - port.dropped >= _floor(port, seconds)


def _host_notices(host: HostState) -> Iterator[Notice]:
    if host.inventory is not None:
        nics = [nic for nic in host.inventory.nics if nic.may_have_eswitch]
        if not nics and not any(nic.eswitch_error for nic in host.inventory.nics):
            yield Notice(
                "no-eswitch",
                "host",
                "no NIC has an eswitch, so nothing can be offloaded",
                "Run `inhw status` to see the NICs. On a card that has one, turn SR-IOV on in its firmware.",
            )
        elif nics and not any(nic.switchdev for nic in nics):
            yield Notice(
                "legacy-mode",
                "host",
                f"no eswitch is in switchdev mode ({', '.join(nic.pci for nic in nics)})",
                "Write a config with `inhw init`, then run `inhw plan` and `inhw apply`.",
            )
        for nic in nics:
            if nic.switchdev and nic.tc_offload == "unsupported":
                yield Notice(
                    "driver-without-offload",
                    nic.pci,
                    f"its driver, {nic.driver}, was built without tc offload",
                    "Boot a kernel whose driver has it; mlx5 needs CONFIG_MLX5_CLS_ACT.",
                )
    if host.switch is not None and not host.switch.hw_offload:
        yield Notice(
            "offload-off",
            "ovs",
            "other_config:hw-offload is not true",
            "Run `inhw apply`, or `ovs-vsctl set Open_vSwitch . other_config:hw-offload=true` and restart OVS.",
        )
    if limit := flow_limit(host):
        yield Notice(limit.id, "ovs", limit.evidence, limit.fix)


def _port_notices(ports: Mapping[str, PortTraffic], seconds: float, flows_known: bool) -> Iterator[Notice]:
    for name, port in ports.items():
        total = port.packets.total
        if port.dropped:
            yield Notice(
                "slow-path-drops",
                name,
                f"{port.dropped} of {total} packets were dropped on the way to the CPU",
                "The slow path is overloaded. Get this port's busiest software flow offloaded.",
            )
        if port.role != "representor":
            continue
        if _is_unaccounted(port, seconds):
            yield Notice(
                "unaccounted-traffic",
                name,
                f"{port.packets.unaccounted} of {total} packets neither reached the CPU nor show as forwarded",
                "An overloaded slow path drops packets uncounted. Get this port's busiest software flow offloaded.",
            )
        if flows_known and port.causes.get(UNATTRIBUTED, 0) >= _floor(port, seconds):
            yield Notice(
                "unattributed-software",
                name,
                f"{port.causes[UNATTRIBUTED]} of {total} packets reached the CPU through no flow that was seen",
                "Check again. If it stays, flows are short-lived or the port is on no bridge: run `inhw doctor`.",
            )
