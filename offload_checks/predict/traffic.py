"""Today's traffic, from the datapath's flows: each way that packets take from a port, through all of its stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

from offload_checks.model.flows import Flow
from offload_checks.model.packet_fields import Headers, Options, from_datapath, overlaid, overlap, value_of
from offload_checks.model.shape import CT_FLAGS
from offload_checks.model.stages import Stage, Stages, later_stages, stage_of
from offload_checks.model.tracking import tracking

_MOST_STAGES, _MOST_NEIGHBOURS = 32, 64
_UNEVEN = 0.1  # stages are counted one after another, so the same packets give numbers that differ by this share
# A later stage sees these as the stages before it have left them.
_OF_ONE_STAGE = ("recirc_id", "ct_", "vlan_", "tpid", "dp_hash", "pkt_mark", "skb_priority", "dl_type")


@dataclass(frozen=True)
class Stream:
    """The packets that pass one flow of each stage."""

    flows: tuple[Flow, ...]
    matches: tuple[Headers, ...]
    packets: int

    @property
    def in_port(self) -> str:
        return self.flows[0].in_port or ""

    @property
    def known(self) -> Headers:
        """All that its flows tell of the packets as they arrive."""
        known: Headers = {}
        for match in reversed(self.matches[1:]):
            known = overlaid(known, _lasting(match))
        return overlaid(known, self.matches[0])

    @property
    def lookups(self) -> list[tuple[int, Headers]]:
        """Each conntrack zone that it passes, with what the next stage matches."""
        zones = (tracking(flow).zones for flow in self.flows)
        return [(each[-1], match) for each, match in zip(zones, self.matches[1:]) if each]

    @property
    def hashed(self) -> Headers:
        return next(({"dp_hash": match["dp_hash"]} for match in self.matches if "dp_hash" in match), {})

    @property
    def is_new(self) -> bool:
        return any(value_of(match, "ct_state") & (CT_FLAGS["new"] | CT_FLAGS["inv"]) for match in self.matches)

    @property
    def in_hardware(self) -> bool:
        """The first packets of connections have filters in the NIC, but never reach them there."""
        placed = all(flow.place == "hardware" for flow in self.flows)
        return placed and not (self.is_new and self.flows[-1].hardware_packets == 0)


def _lasting(match: Headers) -> Headers:
    return {name: bits for name, bits in match.items() if not name.startswith(_OF_ONE_STAGE)}


def streams(every: Sequence[Flow], options: Options) -> list[Stream]:
    """The busiest first. Each flow is in at least one, unless it belongs to a stage that no flow leads to any more.

    No counter tells which flow of one stage led to which of the next. So each flow, from the least busy up, takes its
    packets from the neighbours that match the same packets and have the most left.
    """
    flows = [flow for flow in every if flow.is_read and flow.match and flow.in_port and not flow.orphaned]
    stages, left, used = Stages(flows), [flow.packets or 0 for flow in flows], set[int]()
    match = cache(lambda at: from_datapath(flows[at].match or "", options))
    lasting = cache(lambda at: _lasting(match(at)))

    @cache
    def busiest_first(stage: Stage, backwards: bool) -> list[int]:
        return sorted(stages.feeders(stage) if backwards else stages.members(stage), key=lambda at: -left[at])

    def extend(way: list[int], backwards: bool) -> None:
        while len(way) < _MOST_STAGES:
            flow = flows[way[-1]]
            onward = [stage_of(flow)] * bool(flow.chain) if backwards else later_stages(flow)[:1]
            near = [at for stage in onward for at in islice(busiest_first(stage, backwards), _MOST_NEIGHBOURS)]
            if not (near := [at for at in near if at not in way]):
                return
            # NAT and rewrites can leave no neighbour that matches the same packets.
            way.append(max(near, key=lambda at: (overlap(lasting(at), lasting(way[-1])), left[at])))

    found = []
    for start in sorted(range(len(flows)), key=left.__getitem__):
        if start in used:
            continue
        extend(way := [start], backwards=True)
        way.reverse()
        extend(way, backwards=False)
        packets = left[start]
        for at in way:
            left[at] = max(left[at] - packets, 0)
        used.update(at for at in way if left[at] <= _UNEVEN * (flows[at].packets or 0))
        if not flows[way[0]].chain:
            found.append(Stream(tuple(flows[at] for at in way), tuple(map(match, way)), packets))
    return sorted(found, key=lambda stream: -stream.packets)
