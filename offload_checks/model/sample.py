"""One look at the host, as plain values.

Support bundles store these, so a new field needs a default and an old one keeps its name.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import field
from typing import Literal

from light import record
from offload_checks.model.census import Census
from offload_checks.model.flows import Flow
from offload_checks.model.host import HostState
from offload_checks.model.origins import Origins

# "software" is a tap, a veth or the like; "stacked" is a bond or VLAN device, whose packets its members count.
Role = Literal["representor", "uplink", "software", "internal", "tunnel", "stacked"]


@record
class PortCounters:
    """A port's counters since it was created, from the switch's side: rx enters the switch."""

    role: Role
    index: int = 0
    rx_packets: int = 0
    rx_bytes: int = 0
    tx_packets: int = 0
    # The part of the above that crossed the CPU. None when the driver doesn't tell.
    cpu_rx_packets: int | None = None
    cpu_rx_bytes: int | None = None
    cpu_tx_packets: int | None = None
    rx_dropped: int = 0  # counted in rx_packets, then lost on the way to the CPU
    tx_dropped: int = 0
    tx_errors: int = 0
    has_totals: bool = True  # False: rx and tx may leave out what the NIC forwarded by itself
    counts_flows: bool = True  # False: the driver gives tc no counters for offloaded filters


@record
class Counters:
    clock: float = 0.0  # monotonic seconds
    ports: dict[str, PortCounters] = field(default_factory=dict)
    spread: float = 0.0  # seconds from reading the first port to reading the last


@record
class Hook:
    """Where tc filters hang: a device's ingress or egress, or a block that devices share."""

    port: str  # of the devices that share a block, the one that OVS knows
    index: int
    egress: bool = False
    block: int | None = None


@record
class Refresh:
    """When the driver last fetched flow counters from the NIC, and the filter that showed it."""

    clock: float
    chain: int = 0
    priority: int = 0
    handle: int = 0
    packets: int = 0  # the filter's, in hardware


@record
class Reading:
    """When the counters of one hook's filters were current."""

    hook: Hook
    clock: float  # of the dump, and so of the software counters
    refresh: Refresh | None = None


@record
class Source:
    seconds: float = 0.0
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.error is None


@record
class Sample:
    host: HostState = field(default_factory=HostState)
    flows: list[Flow] = field(default_factory=list)  # tc and OVS joined, with `orphaned` set and no rates
    counters: Counters = field(default_factory=Counters)
    sources: dict[str, Source] = field(default_factory=dict)
    time: float = 0.0  # seconds since the epoch
    clock: float = 0.0  # monotonic seconds, when the reading of flows began
    skipped_lines: int = 0
    # Only `check --trace` fills these two.
    messages: dict[str, int] | None = None  # how often the kernel gave each refusal
    openflow: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the rules behind a flow, by UFID
    readings: tuple[Reading, ...] = ()
    datapath_clock: float | None = None  # when the flows of the Open vSwitch datapath were read
    leaked_tables: tuple[str, ...] = ()  # the PFs whose driver has logged a flow table that it could not destroy
    census: Census | None = None  # read only when some flow uses conntrack
    origins: Origins | None = None  # the rules and OVN objects behind its faults; None if they were not sought
    survey: Origins | None = None  # OVN's settings on this chassis, whatever the traffic

    def baseline(self, before: Sample) -> Iterable[Flow]:
        """The flows that this sample's counters have grown from."""
        return before.flows
