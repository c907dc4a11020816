"""What a flow's counters say: its packets a second between two samples, and whether any reach the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Optional

from msgspec.structs import replace

from offload_checks.model.flows import Aggregate, Flow
from offload_checks.model.sample import Reading, Sample

# Packets that were already queued for the CPU when a filter reached the NIC pass its software copy.
INSTALL_ALLOWANCE = 8
# A flow's first packets pass before the NIC has its rule, so a total must be well above that.
_FEWEST_PACKETS = 20
_SMALLEST_SHARE = 0.05
REFRESH_SECONDS = 1.0  # how often mlx5 fetches its flow counters from the NIC
_SAME_REFRESH = 0.05  # seconds
_WRAP = 1 << 32

Identity = tuple[Optional[str], Optional[int]]


class Period(NamedTuple):
    """The seconds over which a flow's counters grew between two samples."""

    hardware: float
    software: float


def by_identity(flows: Iterable[Flow]) -> dict[Identity, Flow]:
    """A UFID alone won't do: a flow that moves between tc and OVS keeps it, and starts counting again."""
    return {(flow.ufid, flow.handle): flow for flow in flows if flow.count == 1}


def counted_since(old: Flow | None, new: Flow) -> tuple[int, int] | None:
    """All packets since `old`, and those in hardware. None if the flow is new, or expired and came back."""
    if old is None:
        return None
    # Before Linux 5.5 a packet count has 32 bits. Bytes always have 64.
    counted = _since(old.packets, new.packets), _since(old.hardware_packets, new.hardware_packets)
    return counted if new.bytes is None or max(counted) <= new.bytes - (old.bytes or 0) else None


def growth(old: Flow | None, new: Flow) -> tuple[int, int]:
    """The packets since `old`, and how many of them show that the flow runs on the CPU."""
    if isinstance(new, Aggregate):
        return new.grown, new.grown if new.place == "software" else 0
    counted = counted_since(old, new)
    packets, in_hardware = counted or (new.packets or 0, new.hardware_packets or 0)
    software = max(packets - in_hardware, 0)
    if new.place == "hardware" and software:
        settled = counted is not None and new.hardware_packets is not None
        if not settled or max(new.software_packets or 0, software) <= INSTALL_ALLOWANCE:
            software = 0
    return packets, software


def leaks(flow: Flow) -> bool | None:
    """Whether an `in_hw` flow's packets reach the CPU. None when its counters can't tell."""
    if flow.software_rate is not None:
        return flow.software_rate > 0
    software = flow.software_packets
    if software is None:
        return None
    return software >= max(_FEWEST_PACKETS * flow.count, _SMALLEST_SHARE * (flow.packets or 0))


def periods(before: Sample, after: Sample) -> Callable[[Flow], Period]:
    """Each source is read at a time of its own, and the NIC's counters are older than their reading."""
    seconds = in_ovs = after.clock - before.clock
    if before.datapath_clock is not None and after.datapath_clock is not None:
        in_ovs = after.datapath_clock - before.datapath_clock
    earlier = {reading.hook: reading for reading in before.readings}
    in_tc: dict[tuple[str | None, bool], Period] = {
        (new.hook.port, new.hook.egress): _period(earlier.get(new.hook) or Reading(new.hook, before.clock), new)
        for new in after.readings
    }
    datapath, undated = Period(in_ovs, in_ovs), Period(seconds, seconds)
    return lambda flow: datapath if flow.layer == "ovs" else in_tc.get((flow.in_port, flow.egress), undated)


def _period(old: Reading, new: Reading) -> Period:
    """Counters that were not growing have no refresh, and were up to date when they were read."""
    software = new.clock - old.clock
    hardware = (new.refresh or new).clock - (old.refresh or old).clock
    if new.refresh and not old.refresh:
        # The traffic may have begun just before the first reading, unseen, and a refresh brings all of it.
        hardware = max(hardware, REFRESH_SECONDS)
    return Period(hardware if hardware > _SAME_REFRESH else software, software)


def with_rates(
    before: Iterable[Flow], after: Iterable[Flow], period_of: Callable[[Flow], Period], complete: bool
) -> Iterator[Flow]:
    """When `before` is not `complete`, a flow that it lacks may be of any age, and gets no rate."""
    earlier = by_identity(before)
    for flow in after:
        old = earlier.get((flow.ufid, flow.handle))
        if old is None and not complete:
            yield flow
        else:
            packets, software = growth(old, flow)
            period = period_of(flow)
            software_rate = software / period.software
            yield replace(
                flow, rate=(packets - software) / period.hardware + software_rate, software_rate=software_rate
            )


def _since(then: int | None, now: int | None) -> int:
    grown = (now or 0) - (then or 0)
    return grown if grown >= 0 else grown % _WRAP
