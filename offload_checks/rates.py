"""Packets a second for each flow, from two samples."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from offload_checks.flows import Crowd, Flow

# Packets that were already queued for the CPU when a filter reached the NIC pass its software copy.
INSTALL_ALLOWANCE = 8
_WRAP = 1 << 32

Identity = tuple[str | None, int | None]


def by_identity(flows: Iterable[Flow]) -> dict[Identity, Flow]:
    """A UFID alone won't do: a flow that moves between tc and OVS keeps it, and starts counting again."""
    return {(flow.ufid, flow.handle): flow for flow in flows if flow.count == 1}


def growth(old: Flow | None, new: Flow) -> tuple[int, int]:
    """The packets since `old`, and how many of them show that the flow runs on the CPU."""
    if isinstance(new, Crowd):
        return new.grown, new.grown if new.place == "software" else 0
    packets, in_hardware = new.packets or 0, new.hardware_packets or 0
    if old is not None and (new.bytes or 0) < (old.bytes or 0):
        old = None  # it expired and came back
    if old is not None:
        # Before Linux 5.5 a packet count has 32 bits. Bytes always have 64.
        packets = _since(old.packets or 0, packets)
        in_hardware = _since(old.hardware_packets or 0, in_hardware)
        if packets > (new.bytes or 0) - (old.bytes or 0) and new.bytes is not None:
            old, packets, in_hardware = None, new.packets or 0, new.hardware_packets or 0
    software = max(packets - in_hardware, 0)
    if new.place == "hardware" and software:
        settled = old is not None and new.hardware_packets is not None
        if not settled or max(new.software_packets or 0, software) <= INSTALL_ALLOWANCE:
            software = 0
    return packets, software


def with_rates(before: Iterable[Flow], after: Iterable[Flow], seconds: float, complete: bool) -> Iterator[Flow]:
    """When `before` is not `complete`, a flow that it lacks may be of any age, and gets no rate."""
    earlier = by_identity(before)
    for flow in after:
        old = earlier.get((flow.ufid, flow.handle))
        if old is None and not complete:
            yield flow
        else:
            packets, software = growth(old, flow)
            yield replace(flow, rate=packets / seconds, software_rate=software / seconds)


def _since(then: int, now: int) -> int:
    return now - then if now >= then else (now - then) % _WRAP
