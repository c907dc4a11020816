"""Single measurements on a rig: one rate for a while, and how fast new flows reach the NIC."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from offload_checks.bench.pktgen import Generator, Stream
from offload_checks.bench.search import Trial
from offload_checks.collect.sources.kernel import read_cpus
from offload_checks.model.host import Cpu
from offload_checks.model.sample import Hook
from offload_checks.selftest import endpoints
from offload_checks.selftest.echo import ECHO_PORT, SINK_PORT, Kind
from offload_checks.selftest.features import NEW_FLOWS, Feature
from offload_checks.selftest.rig import Rig
from offload_checks.tc.dump import read_filters
from switchdev.errors import HostError

_QUIET_SECONDS = 0.3
_DRAIN_SECONDS = 5
_PEER_SECONDS = 30
_FIRST_PORT = 1024
_SWEEPS_A_SECOND = 5
_STALLED_SECONDS = 10
_NEAR_OFFERED = 0.8


@dataclass(frozen=True)
class FlowRate:
    requested: int
    offloaded: int
    seconds: float  # from the first packet until the last of them was seen in hardware
    offered: float  # packets a second, each of another flow

    @property
    def per_second(self) -> float:
        return self.offloaded / self.seconds

    @property
    def generator_limited(self) -> bool:
        return self.per_second >= _NEAR_OFFERED * self.offered


def stream_of(rig: Rig, feature: Feature) -> Stream:
    """Under conntrack the packets continue the connection that the echo has established."""
    mac = endpoints.learned_mac(rig.sender, feature) if feature.is_tunnel else endpoints.next_hop(feature, rig.receiver)
    port = ECHO_PORT if feature.is_tracked else SINK_PORT
    return Stream(mac, feature.sender, feature.receiver, rig.echo.source_port(feature), port)


def run_trial(rig: Rig, generator: Generator, feature: Feature, size: int, seconds: float, rate: int | None) -> Trial:
    stream = stream_of(rig, feature)
    start = _delivered(rig, feature)
    port, cpus, clock = rig.counters()[0], read_cpus(), time.monotonic()
    sent = generator.send(stream, size, rate, seconds)
    # pktgen's own time leaves out the gap after the last packet.
    elapsed = max(sent.seconds, sent.packets / rate if rate else 1e-6)
    busy, softirq = cores(cpus, read_cpus(), (time.monotonic() - clock) / elapsed)
    received, previous, deadline = _delivered(rig, feature) - start, None, time.monotonic() + _DRAIN_SECONDS
    while received < sent.packets and received != previous and time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        received, previous = _delivered(rig, feature) - start, received
    slow_path = rig.counters()[0].cpu_rx_packets
    crossed = None if slow_path is None or port.cpu_rx_packets is None else slow_path - port.cpu_rx_packets
    return Trial(rate, elapsed, sent.packets, received, crossed, busy, softirq)


def cores(before: Sequence[Cpu], after: Sequence[Cpu], stretch: float) -> tuple[float, float]:
    """How many cores were busy, and how many in softirq. The readings are `stretch` times the trial apart."""
    earlier = {cpu.index: cpu for cpu in before}
    busy = softirq = 0.0
    for cpu in after:
        if (old := earlier.get(cpu.index)) and (ticks := cpu.total - old.total) > 0:
            busy += min(max(ticks - (cpu.idle - old.idle), 0) / ticks * stretch, 1)
            softirq += min((cpu.softirq - old.softirq) / ticks * stretch, 1)
    return busy, softirq


def _delivered(rig: Rig, feature: Feature) -> int:
    """The eswitch's own count, so that a receiver whose CPU can't keep up is not taken for loss in the switch."""
    if not feature.is_tunnel:
        return rig.counters()[1].tx_packets
    if (answer := rig.echo.reach(feature, _PEER_SECONDS, Kind.COUNT)) is None:
        raise HostError(f"{rig.subject.peer} has stopped answering. Start the benchmark again on both hosts.")
    return answer.delivered


def new_flows(rig: Rig, generator: Generator, count: int, max_rate: int | None) -> FlowRate:
    hook = Hook(rig.sender.representor.name, rig.sender.representor.index, False, None)
    known = {flow.ufid for flow in read_filters(hook).flows}
    stream = Stream(rig.receiver.mac, NEW_FLOWS.sender, NEW_FLOWS.receiver, _FIRST_PORT, SINK_PORT, count)
    # Each flow is sent again and again, since a full upcall queue drops packets.
    rate = min(count * _SWEEPS_A_SECOND, max_rate or count * _SWEEPS_A_SECOND)
    offloaded, grew_at = 0, time.monotonic()
    with generator.sending(stream, 64, rate):
        while offloaded < count and (start := time.monotonic()) < grew_at + _STALLED_SECONDS:
            found = sum(flow.place == "hardware" and flow.ufid not in known for flow in read_filters(hook).flows)
            if found > offloaded:
                offloaded, grew_at = found, time.monotonic()
            # A dump holds the lock that OVS needs to add a filter.
            time.sleep(max(0.05, 4 * (time.monotonic() - start)) if offloaded < count else 0)
    sent = generator.finished()
    # Every thread walks the same ports.
    offered = sent.packets / max(sent.seconds, 1e-6) / generator.threads
    return FlowRate(count, min(offloaded, count), max(grew_at - sent.started, 1e-6), offered)
