"""Where one packet would run, given as `ofproto/trace` takes it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat

from offload_checks.dumps.trace import read_trace
from offload_checks.model.headers import Bits
from offload_checks.model.packet_fields import Headers, exact, from_openflow, in_port_of, read_bits, value_of
from offload_checks.model.shape import CT_FLAGS
from offload_checks.predict.outcome import Oracle, Outcome
from offload_checks.predict.ways import ESTABLISHED, NEW, completed, follow, once_established
from ovs_flows.model import TUNNEL_TYPES, Interface, Switch
from ovs_flows.replica import Replica
from ovs_flows.sandbox import Refused

_FRAME = re.compile(r"(.*\S)\s+((?:[0-9a-fA-F]{2}){14,})\s*", re.S)
_TUNNEL_FIELD = re.compile(r"\b(tun_(?:id|src|ipv6_src|tos|ttl|flags|gbp_id|gbp_flags|metadata[0-9]+))=([^,\s]+)")
_TAGS = (b"\x81\x00", b"\x88\xa8")
_LOCAL = 0xFFFE
_ANSWERED = ("ct_state", "ct_mark", "ct_label")
# Where the trace takes 0 for a field that was left out, and no real packet has 0.
_NEVER_ZERO = {"nw_ttl": "ttl|hlimit", "tun_ttl": "tun_ttl", "mpls_ttl": "mpls_ttl", "nw_proto": "proto"}
_UNSET_ENDS = {
    "tun_src": "192.0.2.2",
    "tun_dst": "192.0.2.1",
    "tun_ipv6_src": "2001:db8::2",
    "tun_ipv6_dst": "2001:db8::1",
}


class BadPacket(Exception):
    """The message is for the operator."""


@dataclass(frozen=True)
class PacketForecast:
    text: str
    outcome: Outcome  # of the bulk of its traffic
    first: Outcome | None = None  # of a connection's first packet, where conntrack's answer was not given


def read_state(text: str) -> Headers:
    """Reads the flags of `--ct-next`."""
    flags = set(re.split(r"[|, +]+", text.strip(" +")))
    if not flags <= CT_FLAGS.keys():
        raise BadPacket(f"{text!r} is not a state such as trk,est. The flags are {', '.join(CT_FLAGS)}.")
    return {"ct_state": exact("ct_state", sum(CT_FLAGS[flag] for flag in flags))}


def forecast_packet(
    copy: Replica, oracle: Oracle, switch: Switch, text: str, states: Sequence[Headers] = ()
) -> PacketForecast:
    try:
        in_port, packet = _parse(copy, switch, text)
        # No packet reaches the datapath tracked, so these can only be meant as what conntrack will answer.
        answer = {name: packet[name] for name in _ANSWERED if value_of(packet, name)}
        packet = {name: bits for name, bits in packet.items() if not name.startswith(("ct_", "recirc_id"))}
        if states or "ct_state" in answer:
            told = chain(states, repeat({}))
            way = follow(copy, in_port, packet, lambda _: ESTABLISHED | answer | next(told))
            return PacketForecast(text, oracle.outcome(way))
        first = follow(copy, in_port, packet, lambda _: NEW)
        if not any(value_of(step.packet, "ct_state") for step in first):
            return PacketForecast(text, oracle.outcome(first))
        later = once_established(first)
        way = follow(copy, in_port, packet, lambda zone: later(zone) | answer)
    except Refused as error:
        raise BadPacket(f"{text}: {str(error).removeprefix(f'Bad openflow flow syntax: {text}: ')}") from error
    return PacketForecast(text, oracle.outcome(way, first=first), oracle.outcome(first))


def _parse(copy: Replica, switch: Switch, text: str) -> tuple[str, Headers]:
    """OVS reads the text, and prints the packet in its own words."""
    framed = _FRAME.fullmatch(text)
    flow, *frame = framed.groups() if framed else (text.strip(),)
    if not flow or flow.startswith("-"):
        raise BadPacket(f"{text!r} is not a flow such as in_port=pf0vf0,tcp,tp_dst=443.")
    in_datapath_syntax = "in_port(" in flow
    shown = copy.trace(*([] if in_datapath_syntax else [copy.bridge]), flow, *frame)
    stage = read_trace(shown.splitlines())[0]
    packet = from_openflow(stage.packet_text)
    for name, spelling in _NEVER_ZERO.items():
        if not (frame or value_of(packet, name) or re.search(rf"(?:{spelling})=", flow)):
            packet.pop(name, None)
    # OVS prints a tunnel's fields only beside its destination, and its id only beside a flag that OpenFlow can't set.
    given = _TUNNEL_FIELD.findall(flow.replace("tunnel_id=", "tun_id="))
    packet |= {name: bits for name, value in given if (bits := read_bits(name, value))}
    packet |= dict(_tag_types(bytes.fromhex("".join(frame))))
    entry = _entry(switch, stage.bridges[0] if stage.bridges else copy.bridge, in_port_of(stage.packet_text), text)
    if entry.type in TUNNEL_TYPES:
        packet |= dict(_outer_header(entry, packet))
    return copy.device_of(entry.name), completed(packet)


def _tag_types(frame: bytes) -> Iterator[tuple[str, Bits]]:
    for name, at in (("tpid", 12), ("tpid1", 16)):
        if frame[at : at + 2] not in _TAGS:
            return
        yield name, exact(name, int.from_bytes(frame[at : at + 2], "big"))


def _entry(switch: Switch, bridge: str, number: str | None, text: str) -> Interface:
    wanted = str(_LOCAL) if number == "LOCAL" else number
    interfaces = [each for port in switch.bridge[bridge].ports for each in port.interfaces]
    found = next((each for each in interfaces if str(each.ofport) == wanted), None)
    if found is None:
        raise BadPacket(f"{text}: give an in_port that {bridge} has. `ovs-ofctl show {bridge}` lists them.")
    if found.type == "patch":
        raise BadPacket(
            f"{text}: {found.name} is a patch port, and a datapath flow begins where the packet enters the host. "
            "Give that port, and its bridge."
        )
    return found


def _outer_header(tunnel: Interface, packet: Headers) -> Iterator[tuple[str, Bits]]:
    """What the packet must have had to arrive on this port, as far as the text leaves it out."""
    options = tunnel.options
    ipv6 = ":" in options.get("remote_ip", "") or value_of(packet, "tun_ipv6_src") or value_of(packet, "tun_ipv6_dst")
    source, destination = ("tun_ipv6_src", "tun_ipv6_dst") if ipv6 else ("tun_src", "tun_dst")
    configured = {source: "remote_ip", destination: "local_ip", "tun_id": "in_key" if "in_key" in options else "key"}
    for name, option in configured.items():
        bits = read_bits(name, options.get(option, "")) or read_bits(name, _UNSET_ENDS.get(name, ""))
        if bits and not value_of(packet, name):
            yield name, bits
