"""Splits the packets that entered each port into hardware, software and unaccounted.

A port's total less its slow path is only an upper bound for hardware. Packets lost on the way to an overloaded CPU
are in it too, and not every driver counts those. So packets count as hardware only as far as one of two other counts
confirms them: tc's hardware counters, or the packets that left the eswitch without the CPU having sent them. The
second also covers flows that were born and expired between two scans.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from light import record
from offload_checks.analysis.recirculation import Pipelines, software_packets, software_rate
from offload_checks.model.flows import Verdict
from offload_checks.model.port_growth import port_growth
from offload_checks.model.sample import Counters, PortCounters, Role

UNATTRIBUTED = "unattributed"  # stands for a cause where no flow that was seen accounts for a software packet
HOST_TRAFFIC = "host-traffic"
# An uplink's slow path includes the host's own traffic, and so does an internal port.
HOST_ROLES = ("representor", "software")
CARRIED_BY_UPLINKS = ("tunnel", "stacked")
_MOST_TOLERANCE = 0.25


@record
class Paths:
    hardware: int = 0
    software: int = 0
    unaccounted: int = 0

    @property
    def total(self) -> int:
        return self.hardware + self.software + self.unaccounted

    @property
    def ratio(self) -> float | None:
        return self.hardware / self.total if self.total else None

    def __add__(self, other: Paths) -> Paths:
        return Paths(
            self.hardware + other.hardware, self.software + other.software, self.unaccounted + other.unaccounted
        )


@record
class PortTraffic:
    """What entered the switch through one port in one interval, and what left through it."""

    role: Role
    packets: Paths = Paths()
    bytes: Paths = Paths()
    dropped: int = 0  # the part of `packets.unaccounted` that the driver admits to having lost
    causes: dict[str, int] = field(default_factory=dict)  # `packets.software`, by cause id or UNATTRIBUTED
    expected: dict[str, int] = field(default_factory=dict)  # the part of `causes` that is no finding
    out: Paths | None = None  # towards the VF or the tap; None on other ports, and where the driver doesn't tell
    to_vms: Paths = Paths()  # on an uplink, the part of `packets` that was for a VF or a tap

    @property
    def unexpected(self) -> dict[str, int]:
        return dict(Counter(self.causes) - Counter(self.expected))


@dataclass
class FlowTally:
    """The packets that one port's flows counted."""

    hardware: float = 0
    hardware_bytes: float = 0
    offloaded: bool = False  # whether any of them is in hardware, even if it counted nothing
    # By cause, each packet at the stage where it left the NIC. A later stage may lack its feeders, so it is kept apart.
    first_chain: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    later_chains: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    expected: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # part of those two

    @property
    def software(self) -> float:
        return sum(self.first_chain.values()) + sum(self.later_chains.values())

    def add(self, other: FlowTally, hardware_weight: float, software_weight: float) -> None:
        self.hardware += other.hardware * hardware_weight
        self.hardware_bytes += other.hardware_bytes * hardware_weight
        self.offloaded |= other.offloaded
        pairs = (self.first_chain, other.first_chain), (self.later_chains, other.later_chains)
        for mine, theirs in (*pairs, (self.expected, other.expected)):
            for cause, packets in theirs.items():
                mine[cause] += packets * software_weight


def tally_flows(verdicts: Sequence[Verdict], rates: bool) -> dict[str, FlowTally]:
    """Add flows up by input port: in packets a second, or with `rates` false in packets."""
    tallies: defaultdict[str, FlowTally] = defaultdict(FlowTally)
    counted_once = Pipelines(verdicts).counted_once(software_rate if rates else software_packets)
    for verdict, own in zip(verdicts, counted_once):
        flow = verdict.flow
        packets = flow.rate if rates else flow.packets
        if flow.in_port is None:
            continue
        tally = tallies[flow.in_port]
        tally.offloaded |= flow.place == "hardware"
        if not packets:
            continue
        software = (flow.software_rate if rates else flow.software_packets) or 0
        # A stage that recirculates counts a packet in hardware even when the next stage sends it to the CPU.
        # Flows lack their actions only while every later stage is healthy, and then the first stands for all.
        last_stage = not flow.recirculates if flow.is_read else flow.chain == 0
        if last_stage and flow.hardware_packets:
            tally.hardware += packets - software
            tally.hardware_bytes += (packets - software) * (flow.bytes or 0) / (flow.packets or 1)
        if own:
            causes = tally.later_chains if flow.chain else tally.first_chain
            causes[verdict.cause.id if verdict.cause else UNATTRIBUTED] += own
            if verdict.cause and verdict.cause.expected:
                tally.expected[verdict.cause.id] += own
    return dict(tallies)


def account(before: Counters | None, after: Counters, tallies: Mapping[str, FlowTally]) -> dict[str, PortTraffic]:
    """The traffic between two readings; `tallies` are then rates, and may come from an earlier scan.

    With no `before`, the traffic since each port was created, and `tallies` are packets.
    """
    growth = port_growth(before, after)
    seconds = 1.0 if before is None else after.clock - before.clock
    seen = _tallies_by_port(growth, tallies, seconds)
    ports = {
        name: _with_totals(port, seen[name]) for name, port in growth.items() if port.role not in CARRIED_BY_UPLINKS
    }
    hardware = {name: _confirmed_by_flows(port, seen[name]) for name, port in ports.items()}
    _add_deliveries(ports, hardware)
    if before is not None and seconds > 0:
        # Ports are read one after another, so the counts that are compared cover slightly different intervals.
        tolerance = 1 + min((before.spread + after.spread) / seconds, _MOST_TOLERANCE)
        for name, port in ports.items():
            if port.cpu_rx_packets is not None:
                hardware[name] = min(_hardware_at_most(port), round(hardware[name] * tolerance))
    traffic = {name: _traffic(port, hardware[name], seen[name]) for name, port in ports.items()}
    return _with_inbound({name: replace(each, out=_outbound(growth[name])) for name, each in traffic.items()})


def host_packets(ports: Mapping[str, PortTraffic]) -> Paths:
    """The traffic of the host's VMs. A packet from one of them to another counts once."""
    return sum((port.packets if port.role in HOST_ROLES else port.to_vms for port in ports.values()), Paths())


def _outbound(port: PortCounters) -> Paths | None:
    if port.role not in HOST_ROLES or not port.has_totals or port.cpu_tx_packets is None:
        return None
    return Paths(max(port.tx_packets - port.cpu_tx_packets, 0), port.cpu_tx_packets)


def _with_inbound(ports: dict[str, PortTraffic]) -> dict[str, PortTraffic]:
    """An uplink's packets count for the VMs as far as flows switched them, and as far as the VMs got that many."""
    uplinks = {name: port for name, port in ports.items() if port.role == "uplink"}
    hardware = {name: port.packets.hardware for name, port in uplinks.items()}
    software = {
        name: sum(count for cause, count in port.causes.items() if cause not in (UNATTRIBUTED, HOST_TRAFFIC))
        for name, port in uplinks.items()
    }
    received = [port.out for port in ports.values() if port.role in HOST_ROLES]
    if None not in received:
        most = sum(filter(None, received), Paths())
        hardware, software = _share_out(most.hardware, hardware), _share_out(most.software, software)
    return ports | {name: replace(port, to_vms=Paths(hardware[name], software[name])) for name, port in uplinks.items()}


def _hardware_at_most(port: PortCounters) -> int:
    return max(port.rx_packets - (port.cpu_rx_packets or 0) - port.rx_dropped, 0)


def _with_totals(port: PortCounters, seen: FlowTally) -> PortCounters:
    """Where the driver keeps no totals, a port's traffic is its slow path plus what its flows forwarded in the NIC."""
    if port.has_totals:
        return port
    if not port.counts_flows:
        return PortCounters(port.role)
    packets = round(seen.software) if port.cpu_rx_packets is None else port.cpu_rx_packets
    size = packets * port.rx_bytes // (port.rx_packets or 1)
    totals = packets + round(seen.hardware), size + round(seen.hardware_bytes)
    return PortCounters(port.role, port.index, *totals, cpu_rx_packets=packets, cpu_rx_bytes=size)


def _confirmed_by_flows(port: PortCounters, seen: FlowTally) -> int:
    """Where offloaded filters have no counters, a port that has one is taken at its word."""
    most = _hardware_at_most(port)
    return most if seen.offloaded and not port.counts_flows else min(most, round(seen.hardware))


def _add_deliveries(ports: Mapping[str, PortCounters], hardware: dict[str, int]) -> None:
    """Add the packets that the NIC delivered beyond tc's count.

    No counter says which port they came from. The port with the busiest slow path is the likeliest to have lost
    packets instead, so it gets its share last. A port without a slow-path counter gets none.
    """
    told = {name: port for name, port in ports.items() if port.cpu_rx_packets is not None}
    delivered = sum(max(port.tx_packets - (port.cpu_tx_packets or 0), 0) for port in told.values())
    left = max(delivered - sum(hardware.values()), 0)
    for name in sorted(told, key=lambda name: _slow_path_at_most(told[name])):
        share = min(_hardware_at_most(told[name]) - hardware[name], left)
        hardware[name] += share
        left -= share


def _tallies_by_port(
    growth: Mapping[str, PortCounters], tallies: Mapping[str, FlowTally], seconds: float
) -> dict[str, FlowTally]:
    """In packets. Flows on tunnels and bonds go to the uplinks, in proportion to the uplinks' own counts."""
    seen = {name: FlowTally() for name in growth}
    carried = FlowTally()
    for name, port in growth.items():
        if name in tallies:
            (carried if port.role in CARRIED_BY_UPLINKS else seen[name]).add(tallies[name], seconds, seconds)
    tunnels = (name for name, port in growth.items() if port.role == "tunnel" and name in tallies)
    tunnelled = sum(sum(tallies[name].first_chain.values()) for name in tunnels) * seconds
    uplinks = {name: port for name, port in growth.items() if port.role == "uplink"}
    fast = {name: _hardware_at_most(port) if port.has_totals else 1 for name, port in uplinks.items()}
    slow = sum(map(_slow_path_at_most, uplinks.values())) or 1
    for name, port in uplinks.items():
        share = _slow_path_at_most(port) / slow
        seen[name].add(carried, fast[name] / (sum(fast.values()) or 1), share)
        # Where the uplink is on a bridge, a tunnel's packet passes the flow to the bridge's own port on its way.
        for counts in (seen[name].first_chain, seen[name].expected):
            if HOST_TRAFFIC in counts:
                counts[HOST_TRAFFIC] = max(counts[HOST_TRAFFIC] - tunnelled * share, 0)
    return seen


def _slow_path_at_most(port: PortCounters) -> int:
    return port.rx_packets if port.cpu_rx_packets is None else port.cpu_rx_packets


def _share_out(available: int, wanted: Mapping[str, float]) -> dict[str, int]:
    """Give each what it wants, or the same fraction of that when there is not enough."""
    total = sum(wanted.values())
    fraction = min(available / total, 1.0) if total else 0.0
    shares, running, given = {}, 0.0, 0
    for name, amount in wanted.items():
        # Rounding the running sum keeps the shares from adding up to more than there is.
        running += amount * fraction
        shares[name] = min(round(running), available) - given
        given += shares[name]
    return shares


def _traffic(port: PortCounters, hardware: int, seen: FlowTally) -> PortTraffic:
    software = port.cpu_rx_packets
    if software is None:
        software = min(round(seen.software), _hardware_at_most(port) - hardware)
    packets = Paths(hardware, software, max(port.rx_packets - hardware - software, 0))

    causes = Counter(_share_out(software, seen.first_chain))
    causes.update(_share_out(software - sum(causes.values()), seen.later_chains))
    causes[UNATTRIBUTED] += software - sum(causes.values())
    expected: Counter[str] = Counter()
    for cause, amount in seen.expected.items():
        if amount:
            expected[cause] = round(causes[cause] * amount / (seen.first_chain[cause] + seen.later_chains[cause]))
    if port.role not in HOST_ROLES:
        expected[UNATTRIBUTED] = causes[UNATTRIBUTED]  # the host's own traffic needs no flow
    dropped = min(port.rx_dropped, packets.unaccounted)
    return PortTraffic(port.role, packets, _bytes(port, packets), dropped, dict(+causes), dict(+expected))


def _bytes(port: PortCounters, packets: Paths) -> Paths:
    """No counter splits bytes further than the slow path, so the rest is split as the packets are."""
    software = port.cpu_rx_bytes
    if software is None:
        software = port.rx_bytes * packets.software // (packets.total or 1)
    others = packets.hardware + packets.unaccounted
    if not others:
        return Paths(software=software)
    rest = max(port.rx_bytes - software, 0)
    hardware = rest * packets.hardware // others
    return Paths(hardware, software, rest - hardware)
