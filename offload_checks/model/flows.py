"""The one model of a flow, whether it came from netlink, from ovs-vswitchd or from a saved dump.

A host holds up to 200,000 of these, so they are msgspec structs, and match and actions stay text.
Only this package looks inside that text. Others ask a Flow, or a Shape for the whole of it.
Support bundles store flows, so a new field needs a default and an old one keeps its name.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from light import regex
from offload_checks.model.shape import Output, Shape, match_fields, skeleton

Place = Literal["hardware", "software", "unknown"]
Layer = Literal["tc", "ovs"]
Confidence = Literal["certain", "likely", "unknown"]
K = TypeVar("K")

_RECIRC = regex(r"recirc\((0x[0-9a-f]{1,8}|[1-9][0-9]{0,9})\)")
_PEER = regex(r"set\(tunnel\((?:[^()]{0,200}?,)?(?:ipv6_)?dst=([0-9a-f:.]+)")
_CONNTRACK = regex(r"ct(?<![^,(]ct)(?:_clear)?(?![^,()])")
_PORT_NUMBER = regex(r"(?:(?<![^,])|(?<=\bgt\()|(?<=\ble\()|(?<=clone\()|(?<=actions\())[0-9]+(?![^,)])")


class NotRead(Exception):
    """Something was asked about the actions of a flow whose actions were never read."""


class Flow(Struct, frozen=True, gc=False, omit_defaults=True):
    """A flower filter, a datapath flow, or the two joined."""

    ufid: str | None = None
    in_port: str | None = None  # a name, or a datapath port number when the dump had no names
    place: Place = "unknown"
    layer: Layer | None = None
    packets: int | None = None  # hardware and software together
    hardware_packets: int | None = None  # None when the source doesn't split its count
    bytes: int | None = None
    chain: int = 0  # the tc chain, which is OVS's recirc_id
    # Both in OVS's datapath syntax, into which tc filters are translated. None means not read, and never empty.
    match: str | None = None
    actions: str | None = None
    # Where the filter hangs. `handle` is None for a flow that only OVS reported.
    handle: int | None = None
    priority: int | None = None
    block: int | None = None
    egress: bool = False
    skip_hw: bool = False
    orphaned: bool = False
    userspace: bool = False  # held by the userspace (DPDK) datapath, which never uses tc
    # Packets a second between two samples. None when there was one sample.
    rate: float | None = None
    software_rate: float | None = None
    count: int = 1  # above one in an Aggregate

    @property
    def software_packets(self) -> int | None:
        """How many packets the CPU handled, or None when the source can't tell."""
        if self.packets is None:
            return None
        if self.hardware_packets is not None:
            return max(self.packets - self.hardware_packets, 0)
        return self.packets if self.place == "software" else None

    @property
    def outline(self) -> tuple[str, str]:
        """The match and the actions without addresses and ids. Flows with one outline have one Shape."""
        return skeleton(self.match or ""), skeleton(self.actions or "")

    def matches(self, field: str, value: str) -> bool:
        return self.match is not None and value in self.match and match_fields(self.match).get(field) == value

    @property
    def is_read(self) -> bool:
        """Healthy filters of a large host are only counted. The questions below raise NotRead for those."""
        return self.actions is not None

    def _actions(self) -> str:
        if self.actions is None:
            raise NotRead(f"the actions of the flows from {self.in_port} were not read")
        return self.actions

    @property
    def next_chains(self) -> list[int]:
        return [int(chain, 0) for chain in _RECIRC.findall(self._actions())]

    @property
    def recirculates(self) -> bool:
        return "recirc(" in self._actions()

    @property
    def uses_conntrack(self) -> bool:
        return _CONNTRACK.search(self._actions()) is not None

    @property
    def peers(self) -> list[str]:
        """The addresses that it encapsulates to."""
        return _PEER.findall(self._actions())

    @property
    def outputs(self) -> tuple[Output, ...]:
        return Shape("", self._actions(), later_stage=False).outputs

    def sends_to(self, port: str) -> bool:
        return port in self._actions() and port in re.split("[,()]", self._actions())


class Aggregate(Flow, frozen=True, gc=False):
    """Filters of one port that share a verdict, with their counters added up. Reports count it, and never list it."""

    grown: int = 0  # packets since the sample before


class Cause(Struct, frozen=True, gc=False):
    """Why a flow's packets reach the CPU."""

    id: str
    evidence: str
    fix: str
    confidence: Confidence
    expected: bool = False


class Verdict(Struct, frozen=True, gc=False):
    flow: Flow
    cause: Cause | None  # None for a healthy flow, and for one that could be healthy


def count_by_key(keyed: Iterable[tuple[K, Flow]]) -> Counter[K]:
    """How many flows have each key, counting each filter of an aggregate."""
    counts: Counter[K] = Counter()
    for key, flow in keyed:
        counts[key] += flow.count
    return counts


def ufid_from_cookie(cookie: bytes) -> str | None:
    """OVS stores a UFID as four host-order words. Any other length is somebody else's cookie."""
    if len(cookie) != 16:
        return None
    digits = cookie[::-1].hex()
    return f"{digits[24:]}-{digits[16:20]}-{digits[20:24]}-{digits[8:12]}-{digits[12:16]}{digits[:8]}"


def cookie_from_ufid(ufid: str) -> bytes:
    words = bytes.fromhex(ufid.replace("-", ""))
    return b"".join(words[start : start + 4][::-1] for start in range(0, len(words), 4))


def merge(tc_filter: Flow, datapath_flow: Flow) -> Flow:
    """tc knows the place and splits the counters; OVS knows the whole match and the input port."""
    named = datapath_flow.in_port is not None and not datapath_flow.in_port.isdigit()
    counted = tc_filter if tc_filter.packets is not None else datapath_flow
    return replace(
        tc_filter,
        in_port=datapath_flow.in_port if named else tc_filter.in_port or datapath_flow.in_port,
        place=datapath_flow.place if tc_filter.place == "unknown" else tc_filter.place,
        packets=counted.packets,
        bytes=counted.bytes,
        match=datapath_flow.match or tc_filter.match,
        actions=datapath_flow.actions or tc_filter.actions,
    )


def with_port_names(flow: Flow, names: Mapping[str, str]) -> Flow:
    """`names` is by datapath port number."""
    if flow.in_port is None or flow.in_port not in names:
        return flow
    return replace(flow, in_port=names[flow.in_port], actions=flow.actions and named_outputs(flow.actions, names))


def named_outputs(actions: str, names: Mapping[str, str]) -> str:
    return _PORT_NUMBER.sub(lambda found: names.get(found[0], found[0]), actions)


def join(tc_filters: Iterable[Flow], datapath_flows: Iterable[Flow]) -> list[Flow]:
    """Give one flow for each UFID that both sources report, and keep the others as they are."""
    flows = list(tc_filters)
    positions = {flow.ufid: position for position, flow in enumerate(flows) if flow.ufid}
    for flow in datapath_flows:
        # A flow that OVS holds in its own datapath has no filter: one with the same UFID is a leftover.
        position = positions.get(flow.ufid or "") if flow.layer != "ovs" else None
        if position is None:
            flows.append(flow)
        else:
            flows[position] = merge(flows[position], flow)
    return flows
