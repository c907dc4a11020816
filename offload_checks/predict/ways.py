"""Follows a packet through the copy of the switch, one stage at a time, with conntrack's answers given from outside."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from offload_checks.dumps.trace import TracedStage, read_trace
from offload_checks.model.commits import commits, translating_zones
from offload_checks.model.flows import Flow
from offload_checks.model.packet_fields import (
    TCP_FLAGS,
    TUNNEL_FLAGS,
    Headers,
    exact,
    overlaid,
    to_datapath,
    value_of,
)
from offload_checks.model.shape import CT_FLAGS, IPV6, TCP, UDP
from ovs_flows.replica import Replica

# What conntrack says of the packet in a zone. It may also give the addresses that NAT has left.
Answers = Callable[[int], Headers]

_MOST_STAGES = 64


def state(*flags: str) -> Headers:
    return {"ct_state": exact("ct_state", sum(CT_FLAGS[flag] for flag in {"trk", *flags}))}


NEW, ESTABLISHED = state("new"), state("est")


_ENDS = {
    "dl_src": 0x0200_0000_0A55,
    "dl_dst": 0x0200_0000_0B55,
    "nw_src": 0xC612_0055,
    "nw_dst": 0xC613_0055,
    "ipv6_src": 0x2001_0002_0000_000A << 64 | 0x55,
    "ipv6_dst": 0x2001_0002_0000_000B << 64 | 0x55,
    "tp_src": 49_997,
    "tp_dst": 39_313,
}
_GROUP_BIT = 1 << 40


def _packet(protocol: int, inverted: bool) -> Headers:
    values = {name: value ^ exact(name, 0).mask * inverted for name, value in _ENDS.items()}
    values |= {name: values[name] & ~_GROUP_BIT for name in ("dl_src", "dl_dst")}
    values |= {"nw_proto": protocol, "nw_ttl": 64, "tcp_flags": TCP_FLAGS["ack"], "icmp_type": 8, "arp_op": 1}
    values |= {"mpls_ttl": 64, "mpls_bos": 1, "tun_ttl": 64}
    return {name: exact(name, value) for name, value in values.items()}


# For the fields that a flow does not match. A rule about some addresses, ports or protocols can't be about both.
STAND_INS = (_packet(TCP, inverted=False), _packet(UDP, inverted=True))
_ZEROS = {
    name: exact(name, 0)
    for name in (
        *("nw_tos", "nw_frag", "ipv6_label", "icmp_code", "arp_spa", "arp_tpa", "arp_sha", "arp_tha"),
        *("mpls_label", "mpls_tc", "nd_target", "pkt_mark", "skb_priority"),
    )
}
_HASH = {"dp_hash": exact("dp_hash", 1 << 31)}  # 0 means that there is none
_OUTER = ("tun_", "tpid")  # the trace shows these as the rules have changed them, or not at all


@dataclass(frozen=True)
class Step:
    flow: Flow
    traced: TracedStage
    packet: Headers


def completed(known: Headers, stand_in: Headers = STAND_INS[0]) -> Headers:
    packet = overlaid(_ZEROS | stand_in, known)
    keyed = TUNNEL_FLAGS["key"] * bool(value_of(packet, "tun_id"))
    packet["tun_flags"] = exact("tun_flags", value_of(packet, "tun_flags") | keyed)
    return {name: bits if name.startswith("tun_metadata") else exact(name, bits.value) for name, bits in packet.items()}


def once_established(first: Iterable[Step]) -> Answers:
    """For a connection whose first packet went this way."""
    known: dict[int, Headers] = {}
    for zone, given in (each for step in first for each in commits(step.flow.actions or "")):
        known[zone] = overlaid(known.get(zone, ESTABLISHED), given)
    return lambda zone: known.get(zone, ESTABLISHED)


def follow(copy: Replica, in_port: str, packet: Headers, answers: Answers, hashed: Headers = _HASH) -> list[Step]:
    """OVS's own trace can't be told a connection's mark and ends at a hash, so each stage is traced by itself."""
    steps: list[Step] = []
    waiting = deque([packet])
    while waiting and len(steps) < _MOST_STAGES:
        current = waiting.popleft()
        text = copy.trace(to_datapath(current, current, in_port, copy.options))
        stage, *later = read_trace(text.splitlines())
        steps.append(step := Step(stage.flow(copy.ports, in_port, current, copy.options), stage, current))
        tracked = {value_of(each.packet, "recirc_id"): each.packet for each in later}
        for chain in dict.fromkeys(step.flow.next_chains):
            if chain in tracked:
                waiting.append(_after_conntrack(packet, step, tracked[chain], answers))
            else:
                resumed = overlaid(_HASH | {"recirc_id": exact("recirc_id", chain)}, hashed)
                waiting.append(_with_kept(current, stage.final_packet, (*_OUTER, "ct_")) | resumed)
    return steps


def _with_kept(earlier: Headers, shown: Headers, kept: tuple[str, ...]) -> Headers:
    packet = {name: bits for name, bits in shown.items() if not name.startswith(kept)}
    return completed(packet | {name: bits for name, bits in earlier.items() if name.startswith(kept)})


def _after_conntrack(first: Headers, step: Step, shown: Headers, answers: Answers) -> Headers:
    answer = answers(zone := value_of(shown, "ct_zone"))
    if zone not in translating_zones(step.flow.actions or ""):
        answer = {name: bits for name, bits in answer.items() if name.startswith("ct_")}
    packet = overlaid(_with_kept(first, shown, _OUTER) | state(), answer)
    packet["ct_state"] = exact("ct_state", flags := value_of(packet, "ct_state") | CT_FLAGS["trk"])
    return completed(packet if flags & CT_FLAGS["inv"] else overlaid(_original_tuple(first, flags), packet))


def _original_tuple(packet: Headers, flags: int) -> Headers:
    network = "ipv6" if value_of(packet, "dl_type") == IPV6 else "nw"
    ends = {"src": "dst", "dst": "src"} if flags & CT_FLAGS["rpl"] else {"src": "src", "dst": "dst"}
    sources = {f"ct_{layer}_{ours}": f"{layer}_{theirs}" for layer in (network, "tp") for ours, theirs in ends.items()}
    return {name: exact(name, value_of(packet, each)) for name, each in (sources | {"ct_nw_proto": "nw_proto"}).items()}
