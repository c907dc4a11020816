"""Seeded random OpenFlow rules, each with a packet that hits it, and the lab host that they are written for.

Nothing here knows what inhw, Open vSwitch or the driver will make of a rule.
"""

import itertools
import random
import re
import struct
from dataclasses import dataclass, replace

from tests.lab import frames
from tests.lab.frames import GRE, ICMP, ICMPV6, SCTP, TCP, UDP, ipv4, ipv6, tcp, udp

HOST, PEER, HOST_MAC, PEER_MAC = "198.51.100.1", "198.51.100.2", "02:00:00:00:01:01", "02:00:00:00:01:02"
BATCH = 125  # rules that fit on the bridge at once: each has two of its 254 tables
# For a lab with loop=True. What is sent on one uplink arrives on the other.
SET_UP = f"""
sysctl -qw net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1
for each in "$LAB_PF0 3 vf0" "$LAB_PF1 1 vf1"; do
    read -r pf count name <<< "$each"
    devlink dev eswitch set "pci/$pf" mode switchdev
    cd "/sys/bus/pci/devices/$pf"
    echo 0 > sriov_drivers_autoprobe; echo "$count" > sriov_numvfs; echo 1 > sriov_drivers_autoprobe
    basename "$(readlink virtfn0)" > /sys/bus/pci/drivers_probe
    udevadm settle
    ip link set "$(ls virtfn0/net)" name "$name" up
done
ip tuntap add tap0 mode tap
ip link add veth0 type veth peer name outer
ovs-vsctl set Open_vSwitch . other_config:hw-offload=true other_config:vlan-limit=2
tunnel() {{ echo "-- add-port br0 $1 -- set Interface $1 type=$2 options:remote_ip=$3 options:key=flow ${{*:4}}"; }}
ovs-vsctl add-br br0 -- set-fail-mode br0 secure -- set Bridge br0 other_config:hwaddr={HOST_MAC}
ovs-vsctl -- --id=@bridge get Bridge br0 -- --id=@ipfix create IPFIX targets='"127.0.0.1:4739"' \\
    -- create Flow_Sample_Collector_Set id=1 bridge=@bridge ipfix=@ipfix > /dev/null
ovs-vsctl $(printf -- '-- add-port br0 %s ' p0 p1 pf0vf0 pf0vf1 pf0vf2 pf1vf0 tap0 veth0) \\
    -- add-port br0 int0 -- set Interface int0 type=internal \\
    $(tunnel vxlan vxlan {PEER}) $(tunnel geneve geneve {PEER}) $(tunnel gre gre {PEER}) \\
    $(tunnel gbp vxlan {PEER} options:exts=gbp options:dst_port=4790) \\
    $(tunnel geneve6082 geneve {PEER} options:dst_port=6082) $(tunnel vxlan6 vxlan 2001:db8:1::2) \\
    $(tunnel grecsum gre 198.51.100.3 options:csum=true) $(tunnel vxlancsum vxlan 198.51.100.3 options:csum=true) \\
    $(tunnel inherit vxlan 198.51.100.4 options:tos=inherit options:ttl=inherit) \\
    $(tunnel unrouted vxlan 192.0.2.77) $(tunnel silent vxlan 198.51.100.99)
sysctl -qw net.ipv6.conf.br0.disable_ipv6=0 net.ipv6.conf.br0.accept_ra=0 net.ipv6.conf.br0.addr_gen_mode=1
{{
    printf 'link set %s up\\n' p0 p1 pf0vf0 pf0vf1 pf0vf2 pf1vf0 tap0 veth0 outer int0 br0
    printf 'address add %s dev br0\\n' {HOST}/24 '2001:db8:1::1/64 nodad'
    printf 'neighbour add %s lladdr {PEER_MAC} dev br0\\n' 198.51.100.{{2,3,4}} 2001:db8:1::2
}} | ip -batch -
for uplink in p0 p1; do
    ethtool -K $uplink hw-tc-offload on
    # What the CPU forwards from one uplink to the other would circle for ever.
    tc qdisc replace dev $uplink root pfifo limit 0
done
ovs-ofctl add-tlv-map br0 \\
    '{{class=0x102,type=0x80,len=4}}->tun_metadata0,{{class=0x102,type=0x81,len=8}}->tun_metadata1'
ovs-ofctl -O OpenFlow15 add-meter br0 'meter=1 pktps bands=type=drop rate=100000'
ovs-ofctl -O OpenFlow15 add-groups br0 - << END
group_id=1,type=all,bucket=output:pf0vf1,bucket=mod_dl_dst:02:00:00:00:00:77,output:pf0vf2
group_id=2,type=select,bucket=output:pf0vf1,bucket=output:pf0vf2
group_id=3,type=select,selection_method=hash,fields(eth_dst),bucket=output:pf0vf1,bucket=output:pf0vf2
group_id=4,type=ff,bucket=watch_port:pf0vf1,output:pf0vf1,bucket=watch_port:p0,output:p0
END
wait_for 30 grep -q 1 /sys/class/net/vf1/carrier
"""
# The port that a packet enters the bridge by, with the device to send it on, and how often it is drawn.
SOURCES = {
    "pf0vf0": ("vf0", 20),
    "pf1vf0": ("vf1", 2),
    "p0": ("p1", 6),
    "p1": ("p0", 1),
    "veth0": ("outer", 1),
    "int0": ("int0", 1),
    "vxlan": ("p1", 3),
    "geneve": ("p1", 3),
    "gre": ("p1", 2),
    "gbp": ("p1", 1),
}
TUNNELS = ("vxlan", "geneve", "gre", "gbp")
_OPENER_MAC, _LENGTH_TABLE, _METER_TABLE = "02:cb:00:00:00:01", 252, 253
# The tunnels' own packets, the packets that open a connection, and a way for each source into table 1.
COMMON_FLOWS = (
    f"in_port=p0,dl_dst={HOST_MAC},actions=local\n"
    f"in_port=veth0,dl_src={_OPENER_MAC},ip,actions=ct(commit,zone=1)\n"
    f"table={_LENGTH_TABLE},reg0=1/1,actions=output:pf0vf2\n"
    f"table={_METER_TABLE},actions=meter:1\n"  # ovs-ofctl takes a meter only as a rule's first action
) + "".join(
    f"in_port={name},dl_src=02:ca:{index:02x}:00:00:00/ff:ff:ff:00:00:00,actions=resubmit(,1)\n"
    for index, name in enumerate(SOURCES)
)

_OUTPUTS = {
    "output:pf0vf1": 30,
    "output:p0": 10,
    "output:pf0vf2": 4,
    "output:pf1vf0": 4,
    "output:p1": 2,
    "in_port": 2,
    "output:vxlan": 4,
    "output:geneve": 3,
    "output:gre": 3,
    "output:veth0": 2,
    "output:tap0": 1,
    "output:int0": 2,
    **{f"output:{name}": 1 for name in ("vxlan6", "vxlancsum", "grecsum", "inherit", "unrouted", "silent")},
    **{f"group:{number}": 1 for number in range(1, 5)},
    **dict.fromkeys(("local", "controller", "flood", "normal", "output(port=pf0vf2,max_len=64)"), 1),
    "output:geneve6082": 1,
    "set_field:7->tun_gbp_id,output:gbp": 1,
    "set_field:0x1234->tun_metadata0,output:geneve": 1,
    "bundle(nw_src,0,hrw,ofport,members:pf0vf1,pf0vf2)": 1,
}
# By a trait of the packet. An action that OpenFlow allows only once, or only last, is in _LAST.
_MATCHES = {
    "any": (
        *("dl_dst=00:00:00:00:00:00/00:00:00:00:0f:00", "pkt_mark=0", "pkt_mark=0/1", "ct_state=-trk"),
        *("reg1=0", "metadata=0", "ct_zone=0"),
    ),
    "untagged": ("vlan_tci=0/0x1000", "dl_vlan=0xffff"),
    "vid": ("dl_vlan_pcp=0",),
    "ip": ("ip_dscp=0", "nw_ecn=0"),
    "whole": ("ip_frag=no", "ip_frag=not_later"),
    "ipv4": ("nw_src=203.0.113.0/24", f"nw_dst={frames.IPV4_PEER}", "nw_dst=203.0.0.200/255.0.0.255", "nw_ttl=64"),
    "ipv6": ("ipv6_src=2001:db8::/32", f"ipv6_dst={frames.IPV6_PEER}", "ipv6_label=0", "nw_ttl=255"),
    "ports": ("tp_dst=0/0xff00", "tp_src=0/0x8000"),
    "tcp": ("tp_dst=21", "tcp_flags=-fin-rst"),
    "udp": ("tp_dst=9",),
    "icmp": ("icmp_type=8", "icmp_code=0"),
    "icmp6": ("icmpv6_code=0",),
    "nd": ("icmpv6_type=135", f"icmpv6_type=135,nd_target={frames.IPV6_PEER}"),
    "arp": ("arp_op=1", "arp_tpa=0.0.0.0/8"),
    "mpls": ("mpls_label=3", "mpls_bos=1"),
    "tunnel": ("tun_id=7", f"tun_src={PEER}", f"tun_dst={HOST}", "tun_flags=-oam"),
    "geneve": ("tun_metadata0=0x1234", "tun_metadata0=0x34/0xff"),
    "gbp": ("tun_gbp_id=7",),
    "tracked": (
        *("ct_state=+trk", "ct_state=+trk-rel", "ct_state=+trk-snat", "ct_zone=1", "ct_mark=0", "ct_label=0/1"),
    ),
    "new": ("ct_state=+trk+new", "ct_state=+trk+new-est-inv"),
    "new udp": (f"ct_state=+trk+new,ct_nw_dst={frames.IPV4_PEER}",),
    "answer": ("ct_state=+trk+est", "ct_state=+trk+est+rpl-inv-rel"),
    "invalid": ("ct_state=+trk+inv",),
}
_ACTIONS = {
    "any": (
        *("mod_dl_src:02:00:00:00:00:55", "mod_dl_dst:02:00:00:00:00:66", "load:0x66->eth_dst[8..15]"),
        *("mod_vlan_vid:6", "mod_vlan_pcp:3", "push_vlan:0x8100,mod_vlan_vid:7", "push_vlan:0x88a8,mod_vlan_vid:8"),
        *("set_field:7->pkt_mark", "set_queue:1", "{meter}", "set_field:9->tun_id", "note:00.01"),
        f"check_pkt_larger(200)->reg0[0],resubmit(,{_LENGTH_TABLE})",
        "sample(probability=30000,collector_set_id=1)",
        "clone(mod_dl_dst:02:00:00:00:00:88,output:pf0vf2)",
        "clone({meter},output:pf0vf2)",
        "move:eth_src[0..15]->eth_dst[0..15]",
        "multipath(symmetric_l4,0,hrw,4,0,reg2[0..3])",
    ),
    "ip": (
        *("dec_ttl", "mod_nw_ttl:9", "mod_nw_tos:32", "mod_nw_ecn:2", "ct_clear", "ct(commit,zone=2)", "ct(zone=3)"),
        "ct(commit,zone=4,exec(set_field:1->ct_mark,set_field:2->ct_label))",
    ),
    "ipv4": (
        *("mod_nw_src:192.0.2.9", "mod_nw_dst:192.0.2.10", "load:9->ip_dst[0..7]"),
        *("set_field:1.0.1.0/255.0.255.0->ip_src", "ct(commit,zone=5,nat(src=192.0.2.11))"),
    ),
    "ipv6": ("set_field:2001:db8::9->ipv6_src", "set_field:2001:db8::a->ipv6_dst", "set_field:5->ipv6_label"),
    "ports": ("mod_tp_src:1234", "mod_tp_dst:80"),
    "tcp": ("ct(commit,zone=6,alg=ftp)", "fin_timeout(idle_timeout=600)"),
    "icmp": ("set_field:0->icmp_type",),
    "nd": ("set_field:1->icmpv6_code",),
    "arp": ("set_field:2->arp_op", "set_field:192.0.2.9->arp_spa"),
    "mpls": ("set_mpls_label:4", "dec_mpls_ttl"),
}
_LAST = {
    "any": ("encap(nsh),encap(ethernet)",),
    "ip": ("push_mpls:0x8847",),
    "mpls": ("pop_mpls:0x0800",),
}
_JUMPS = ("ct(table={next},zone=1)", "ct(table={next},zone=1,nat)", "ct(commit,table={next},zone=1)")


@dataclass(frozen=True)
class Kind:
    """A kind of packet. `build` takes a source port, which makes each rule's connection its own."""

    match: str
    traits: str
    weight: int
    build: object


def _datagram(port):
    return ipv4(payload=udp(port))


KINDS = {
    "udp": Kind("udp", "ip whole ipv4 ports udp new,new udp", 14, _datagram),
    "udp-answer": Kind("udp", "ip whole ipv4 ports udp answer", 6, _datagram),
    "tcp": Kind("tcp", "ip whole ipv4 ports tcp new", 10, lambda port: ipv4(TCP, tcp(source=port))),
    "tcp-invalid": Kind("tcp", "ip whole ipv4 ports tcp invalid", 1, lambda port: ipv4(TCP, tcp(0, port))),
    "icmp": Kind("icmp", "ip whole ipv4 icmp", 3, lambda _: ipv4(ICMP, frames.echo())),
    "sctp": Kind("sctp", "ip whole ipv4 ports", 2, lambda port: ipv4(SCTP, udp(port))),
    "gre": Kind("ip,nw_proto=47", "ip whole ipv4", 1, lambda _: ipv4(GRE, bytes(40))),
    "esp": Kind("ip,nw_proto=50", "ip whole ipv4", 1, lambda _: ipv4(50, bytes(40))),
    "udplite": Kind("ip,nw_proto=136", "ip whole ipv4", 1, lambda port: ipv4(136, udp(port))),
    "first-fragment": Kind("udp", "ip ipv4", 1, lambda port: ipv4(payload=udp(port), fragment=0x2000)),
    "later-fragment": Kind("ip", "ip ipv4", 1, lambda _: ipv4(fragment=0x10)),
    "udp6": Kind("udp6", "ip whole ipv6 ports udp new", 4, lambda port: ipv6(UDP, udp(port))),
    "tcp6": Kind("tcp6", "ip whole ipv6 ports tcp new", 3, lambda port: ipv6(TCP, tcp(source=port))),
    "icmp6": Kind("icmp6", "ip whole ipv6 icmp6", 1, lambda _: ipv6(ICMPV6, bytes([128]) + bytes(31))),
    "nd": Kind("icmp6", "ip whole ipv6 icmp6 nd", 1, lambda _: ipv6(ICMPV6, frames.solicitation())),
    "fragment6": Kind("ipv6", "ip ipv6", 1, lambda _: frames.ipv6_fragment()),
    "arp": Kind("arp", "arp", 1, lambda _: frames.arp()),
    "mpls": Kind("mpls", "mpls", 2, lambda _: b"\x88\x47" + struct.pack("!I", 3 << 12 | 0x140) + ipv4()[2:]),
    "other": Kind("dl_type=0x1234", "", 1, lambda _: b"\x12\x34" + bytes(46)),
}
# The tags' ethertypes, what the rule matches of them, and how often they are drawn.
_TAGS = {
    "untagged": ((), "", 30),
    "802.1q": ((0x8100,), "dl_vlan=5", 8),
    "802.1ad": ((0x88A8,), "dl_vlan=5", 1),
    "qinq": ((0x88A8, 0x8100), "dl_vlan=5", 1),
    "any-tag": ((0x8100,), "vlan_tci=0x1000/0x1000", 1),
    "some-tags": ((0x8100,), "vlan_tci=0x1000/0x1f00", 1),
}
_PLAINER = {"first-fragment": "udp", "later-fragment": "udp", "fragment6": "udp6", "p1": "p0"}
_PLAINER |= dict.fromkeys(("qinq", "any-tag", "some-tags"), "802.1q")
_PLAINER |= dict.fromkeys(("pf1vf0", "veth0", "int0"), "pf0vf0")
_DESTINATIONS = {"unicast": ("02:00:00:00:00:02", 40), "multicast": ("33:33:00:00:00:01", 1)}


@dataclass(frozen=True)
class Part:
    stage: int
    role: str  # "match", "action", "output" or "jump"
    text: str


@dataclass(frozen=True)
class Rule:
    """One OpenFlow rule, or two if the first jumps to a second stage through conntrack."""

    source: str
    kind: str
    tags: str
    destination: str
    ecn: int  # of a tunnel's outer header
    parts: tuple[Part, ...]

    def __str__(self):
        packet = f"{self.destination} {self.tags} {self.kind}"
        return f"from {self.source}, {packet}: {' '.join(part.text for part in self.parts)}"

    def address(self, number):
        """The source MAC that tells this rule's packets from those of the others."""
        return f"02:ca:{list(SOURCES).index(self.source):02x}:00:{number.to_bytes(2).hex(':')}"

    def flows(self, number):
        """For ovs-ofctl. Fields that any rule of a table matches end up in all its flows, so each gets its own."""
        table = 2 + 2 * (number % BATCH)
        lines = [f"table=1,dl_src={self.address(number)},actions=resubmit(,{table})"]
        for stage in range(1 + any(part.role == "jump" for part in self.parts)):
            parts = [part for part in self.parts if part.stage == stage]
            match = [KINDS[self.kind].match, "" if stage else _TAGS[self.tags][1]]
            match += [part.text for part in parts if part.role == "match"]
            actions = ",".join(part.text for part in parts if part.role != "match")
            actions = actions.format(next=table + 1, meter=f"resubmit(,{_METER_TABLE})")
            lines.append(f"table={table + stage},{','.join(filter(None, match))},actions={actions or 'drop'}")
        return "".join(f"{line}\n" for line in lines)

    def frame(self, number):
        """The device to send on, and the frame."""
        frame = self._inner_frame(number)
        return SOURCES[self.source][0], self._encapsulated(frame) if self.source in TUNNELS else frame

    def packet(self, number):
        """The same for ofproto/trace, with what conntrack is meant to say of it."""
        state = {"udp-answer": "est|rpl", "tcp-invalid": "inv"}.get(self.kind, "new")
        fields = [f"in_port={self.source}", f"ct_state=trk|{state}"]
        if self.source in TUNNELS:
            fields.append(f"tun_id=7,tun_src={PEER},tun_dst={HOST},tun_tos={self.ecn},tun_ttl=64")
            fields += {"geneve": ["tun_metadata0=0x1234"], "gbp": ["tun_gbp_id=7"]}.get(self.source, [])
        return f"{','.join(fields)} {self._inner_frame(number).hex()}"

    def _inner_frame(self, number):
        packet = KINDS[self.kind].build(1024 + number)
        for tpid in reversed(_TAGS[self.tags][0]):
            packet = frames.tagged(packet, tpid=tpid)
        return frames.frame(_DESTINATIONS[self.destination][0], self.address(number), packet)

    def opener(self, number):
        """What must be sent first to make the frame an answer, or None."""
        if self.kind != "udp-answer":
            return None
        packet = ipv4(payload=udp(9, 1024 + number), source=frames.IPV4_PEER, destination="203.0.113.1")
        return "outer", frames.frame(_DESTINATIONS["unicast"][0], _OPENER_MAC, packet)

    def _encapsulated(self, frame):
        key = (7 << 8).to_bytes(4)
        protocol, payload = {
            "vxlan": (UDP, udp(50000, 4789, b"\x08\0\0\0" + key + frame)),
            "gbp": (UDP, udp(50000, 4790, b"\x88\0\0\7" + key + frame)),
            "geneve": (UDP, udp(50000, 6081, b"\2\0\x65\x58" + key + b"\1\2\x80\1\0\0\x12\x34" + frame)),
            "gre": (GRE, b"\x20\0\x65\x58\0\0\0\7" + frame),
        }[self.source]
        outer = ipv4(protocol, payload, source=PEER, destination=HOST, tos=self.ecn, checksum=False)
        return frames.frame(HOST_MAC, PEER_MAC, outer)

    def reductions(self, size):
        """The rules that keep only so many of this one's parts, and otherwise forward to a VF."""
        yield from self._reductions(size)
        # The packet, its port or a meter inside a part may be an obstacle too, and be named first.
        plain = replace(
            self, **{key: _PLAINER.get(each := getattr(self, key), each) for key in ("source", "kind", "tags")}
        )
        plain = replace(
            plain, parts=tuple(replace(part, text=part.text.replace("({meter},", "(")) for part in self.parts)
        )
        if size and plain != self:
            yield from plain._reductions(size)

    def _reductions(self, size):
        jump = [part for part in self.parts if part.role == "jump"]
        for chosen in itertools.combinations(self.parts, size):
            stage = max((part.stage + (part.role == "jump") for part in chosen), default=0)
            parts = [part for part in self.parts if any(part is each for each in (*chosen, *jump * stage))]
            if not any(part.role == "output" and part.stage == stage for part in parts):
                parts.append(Part(stage, "output", "output:pf1vf0" if self.source == "p1" else "output:pf0vf1"))
            yield replace(self, parts=tuple(parts))


def _draw(chance, table):
    """A key, by the weight that is its value or the last item of its value."""
    weights = [each if isinstance(each, int) else getattr(each, "weight", None) or each[-1] for each in table.values()]
    return chance.choices(list(table), weights)[0]


def _some(chance, table, traits, counts):
    """Texts for the packet's traits, with no field matched twice, and no more pushed tags than OpenFlow allows."""
    texts = [text for trait in traits for text in table.get(trait, ())]
    chosen = chance.sample(texts, min(chance.choice(counts), len(texts)))
    return list({re.match(r"push_vlan|\w+=|.*", text)[0]: text for text in chosen}.values())


def _stage(chance, stage, traits, jumps):
    parts = [Part(stage, "match", text) for text in _some(chance, _MATCHES, traits, (0, 1, 1, 2))]
    counts = (0, 0, 1) if jumps else (0, 1, 1, 1, 2, 2, 3)
    steps = [Part(stage, "action", text) for text in _some(chance, _ACTIONS, traits, counts)]
    if "tagged" in traits and chance.random() < 0.5:
        steps.insert(0, Part(stage, "action", "pop_vlan"))
    if chance.random() < 0.2:
        steps.insert(chance.randint(0, len(steps)), Part(stage, "output", _draw(chance, _OUTPUTS)))
    if jumps:
        return [*parts, *steps, Part(stage, "jump", chance.choice(_JUMPS))]
    if chance.random() < (0.4 if "mpls" in traits else 0.06):
        steps += [Part(stage, "action", text) for text in _some(chance, _LAST, traits, (1,))]
    outputs = chance.choice((0, *[1] * 12, 2, 2, 3))
    return [*parts, *steps, *(Part(stage, "output", _draw(chance, _OUTPUTS)) for _ in range(outputs))]


def random_rule(chance):
    source, kind, tags, destination = (_draw(chance, each) for each in (SOURCES, KINDS, _TAGS, _DESTINATIONS))
    ecn = chance.choice((0, 0, 0, 0, 1, 2)) if source in TUNNELS else 0
    words, _, phrase = KINDS[kind].traits.partition(",")
    own = ["any", *words.split(), phrase, *(("tunnel", source) if source in TUNNELS else ())]
    states = [trait for trait in own if trait in ("new", "new udp", "answer", "invalid")]
    plain = [trait for trait in own if trait not in states]
    tag_traits = {"untagged": ["untagged"], "any-tag": ["tagged"], "some-tags": ["tagged"]}.get(tags, ["tagged", "vid"])
    jumps = "whole" in own and chance.random() < 0.2
    parts = _stage(chance, 0, plain + tag_traits, jumps)
    if jumps:
        # The first stage may have changed what else the packet holds, so the second matches only on its state.
        state = _some(chance, _MATCHES, ["tracked", *states * 3], (0, 1, 1, 2))
        later = [part for part in _stage(chance, 1, plain, jumps=False) if part.role != "match"]
        parts += [*(Part(1, "match", text) for text in state), *later]
    return Rule(source, kind, tags, destination, ecn, tuple(parts))


def random_rules(seed, count):
    chance = random.Random(seed)
    return [random_rule(chance) for _ in range(count)]
