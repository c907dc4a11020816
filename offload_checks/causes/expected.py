"""Traffic that belongs on the CPU. It is never alarmed on, so only what the flow provably matches counts."""

from __future__ import annotations

from light import regex
from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue
from offload_checks.model.shape import ICMPV6, IGMP, Shape
from ovs_flows.datapath import mask, number

_ETH_TYPES = {
    0x0806: ("arp", "ARP"),
    0x8035: ("arp", "RARP"),
    0x88CC: ("link-control", "LLDP"),
    0x8809: ("link-control", "LACP"),
    0x8902: ("link-control", "CFM"),
    0x888E: ("link-control", "802.1X"),
}
_DISCOVERY_TYPES = frozenset({*range(130, 138), 143})
_CONTROL_PATH = regex(r"slow_path\((cfm|bfd|lacp|stp|lldp)")
# The group bit is set in the address, and in the mask if there is one.
_GROUP_MAC = regex(r"[0-9a-f][13579bdf](?::[0-9a-f]{2}){5}(?:/[0-9a-f][13579bdf](?::[0-9a-f]{2}){5})?")
_LINK_LOCAL = (
    "ff:ff:ff:ff:ff:ff",
    "01:00:5e:00:00:",
    "33:33:00:00:00:",
    "33:33:00:01:00:",
    "33:33:ff:",
    "01:00:0c:cc:",
)


def expected(subject: Subject) -> Clue | None:
    return _protocol(subject.shape) or _flood(subject.shape) or _host_traffic(subject)


def _protocol(shape: Shape) -> Clue | None:
    if shape.eth_type in _ETH_TYPES and mask(shape.fields["eth_type"], 0xFFFF) == 0xFFFF:
        return Clue(*_ETH_TYPES[shape.eth_type])
    kind = shape.fields.get("icmpv6.type")
    if shape.protocol == ICMPV6 and number(kind) in _DISCOVERY_TYPES and mask(kind, 0xFF) & 0xF0 == 0xF0:
        return Clue("neighbour-discovery", f"icmpv6 type {number(kind)}")
    if shape.protocol == IGMP:
        return Clue("link-control", "IGMP")
    userspace = shape.action("userspace")
    if userspace and (found := _CONTROL_PATH.search(userspace.arguments or "")):
        return Clue("link-control", found[1].upper())
    return None


def _flood(shape: Shape) -> Clue | None:
    destination = shape.fields.get("eth.dst", "")
    if not _GROUP_MAC.fullmatch(destination):
        return None
    if destination.startswith("01:80:c2:00:00:"):
        return Clue("link-control", f"bridge group address {destination}")
    stream = len(shape.outputs) == 1 or "recirc" in shape.names or not shape.actions
    if destination.startswith(_LINK_LOCAL) or "/" in destination or not stream:
        return Clue("flood", f"{'broadcast' if destination.startswith('ff:') else 'multicast'} to {destination}")
    return None


def _host_traffic(subject: Subject) -> Clue | None:
    switch = subject.host.switch
    if switch is None or len(subject.targets) != 1:
        return None
    ends = {port.kind: port.name for port in (subject.source, subject.targets[0][1])}
    if ends.get("internal") in switch.bridge and (wire := ends.get("uplink") or ends.get("foreign")):
        return Clue("host-traffic", f"between {wire} and the bridge's own port {ends['internal']}")
    return None
