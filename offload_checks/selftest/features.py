"""What is tested: each feature's addresses and OpenFlow rules.

A sender VF asks and a receiver VF answers. Each feature has a subnet of its own, from the range that RFC 2544
sets aside, so it gets datapath flows of its own, and a flow's text tells whose it is.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

ROUTER_MAC = "02:69:6e:68:77:01"
VLAN = 7
ZONE = 64900
TUNNEL_KEY = 16777000
# OVN's option, in which it names a packet's logical ports. A card matches one class and type, so no other will do.
GENEVE_OPTION = "{class=0x102,type=0x80,len=4}->tun_metadata0"
_OPTION_VALUE = "0x10002"
TTL = 32  # pktgen's, so that its packets take the flows that were proved


@dataclass(frozen=True)
class Feature:
    name: str
    subnet: int
    on_cpu: bool = False
    flow_per_port: bool = False  # each UDP source port gets a datapath flow

    @property
    def is_tunnel(self) -> bool:
        return self.name in ("vxlan", "gre", "geneve")

    @property
    def is_tracked(self) -> bool:
        return self.name in ("conntrack", "nat")

    @property
    def prefix(self) -> str:
        return f"198.18.{self.subnet}."

    @property
    def sender(self) -> str:
        return f"{self.prefix}1"

    @property
    def receiver(self) -> str:
        return f"{self.prefix}2"

    @property
    def seen_sender(self) -> str:
        """The source address that the receiver should see."""
        return f"{self.prefix}3" if self.name == "nat" else self.sender

    @property
    def seen_ttl(self) -> int:
        return TTL - (self.name == "routing")

    def twin(self, on_cpu: bool = True) -> "Feature":
        """The same feature on another subnet, so that it shares no flow with this one."""
        return replace(self, subnet=self.subnet + 100, on_cpu=on_cpu)


# Two hosts must agree on these numbers.
FEATURES = {
    name: Feature(name, subnet)
    for subnet, name in enumerate(("l2", "vlan", "routing", "conntrack", "nat", "vxlan", "gre", "geneve"), 1)
}
NEW_FLOWS = Feature("l2", 200, flow_per_port=True)


@dataclass(frozen=True)
class Wiring:
    """OpenFlow port numbers, and the VFs' MACs."""

    sender: int
    receiver: int
    sender_mac: str
    receiver_mac: str
    tunnels: Mapping[str, int]


def rules(feature: Feature, wiring: Wiring) -> list[str]:
    """Lines for an OpenFlow bundle. The bridge drops whatever they don't match."""
    lines = []
    for table, match, actions in (_tunnelled if feature.is_tunnel else _local)(feature, wiring):
        # No release of OVS puts a change of the packet's mark in tc, so this keeps one flow in the kernel datapath.
        mark = f"set_field:{table + 1}->pkt_mark," * feature.on_cpu
        # Reading a field makes the datapath flow match on it.
        read = "move:NXM_OF_UDP_SRC[]->NXM_NX_REG0[0..15]," * feature.flow_per_port
        lines.append(f"flow add table={table},{match},actions={mark}{read}{actions}")
    return lines


def _local(feature: Feature, wiring: Wiring) -> Iterator[tuple[int, str, str]]:
    # Naming only the receiver's address makes one match serve before and after NAT.
    there = f"in_port={wiring.sender},udp,nw_dst={feature.receiver}"
    back = f"in_port={wiring.receiver},udp,nw_src={feature.receiver}"
    deliver, answer = f"output:{wiring.receiver}", f"output:{wiring.sender}"
    if feature.name == "vlan":
        yield 0, there, f"push_vlan:0x8100,set_field:{0x1000 | VLAN}->vlan_vid,{deliver}"
        yield 0, f"{back},dl_vlan={VLAN}", f"pop_vlan,{answer}"
    elif feature.name == "routing":
        for match, mac, output in ((there, wiring.receiver_mac, deliver), (back, wiring.sender_mac, answer)):
            yield 0, match, f"set_field:{ROUTER_MAC}->eth_src,set_field:{mac}->eth_dst,dec_ttl,{output}"
    elif feature.is_tracked:
        known, new = (",nat", f",nat(src={feature.seen_sender})") if feature.name == "nat" else ("", "")
        for match, output in ((there, deliver), (back, answer)):
            yield 0, match, f"ct(table=1,zone={ZONE}{known})"
            yield 1, f"{match},ct_state=+trk+est", output
        yield 1, f"{there},ct_state=+trk+new", f"ct(commit,zone={ZONE}{new}),{deliver}"
    else:
        yield 0, there, deliver
        yield 0, back, answer


def _tunnelled(feature: Feature, wiring: Wiring) -> Iterator[tuple[int, str, str]]:
    """Each host's sender talks to the other's receiver, whose MAC it learns by ARP."""
    tunnel = wiring.tunnels[feature.name]
    add_option, with_option = "", ""
    if feature.name == "geneve":
        add_option, with_option = f"set_field:{_OPTION_VALUE}->tun_metadata0,", f"tun_metadata0={_OPTION_VALUE},"
    for port, own, other in (
        (wiring.sender, feature.sender, feature.receiver),
        (wiring.receiver, feature.receiver, feature.sender),
    ):
        for match in ("udp,nw_src={},nw_dst={}", "arp,arp_spa={},arp_tpa={}"):
            yield 0, f"in_port={port},{match.format(own, other)}", f"{add_option}output:{tunnel}"
            yield 0, f"in_port={tunnel},{with_option}{match.format(other, own)}", f"output:{port}"
