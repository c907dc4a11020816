"""A flow without its addresses and ids: all that a diagnosis reads.

A large host has few shapes and very many flows, so each shape is parsed and judged once.
"""

from __future__ import annotations

import re
from functools import cached_property, lru_cache

from light import record, regex
from ovs_flows.datapath import Term, is_wildcard, mask, number, terms

# Masks stay, and so does a multicast MAC, which tells a flood.
_ADDRESS = regex(
    r"=(?:(?<=src=)|(?<=dst=)(?<!tp_dst=)(?![0-9a-f][13579bdf](?::[0-9a-f]{2}){5})"
    r"|(?<=_id=)|(?<=ip=)|(?<=ha=)|(?<=zone=)|(?<=vid=)|(?<=pid=))[0-9a-fx:.]+"
)
_ID = regex(r"0x(?:(?<=_id\(0x)|(?<=irc\(0x)|(?<=hash\(0x)|(?<=zone\(0x)|(?<=len=4,0x))[0-9a-f]+")
_MASKED_TAG = regex(r"vlan\(vid=([0-9]{1,4})/0x([0-9a-f]{1,3}),pcp=([0-7])(?:/0x([0-7]))?\)")
ECHOED = "echoed"
CT_FLAGS = {"new": 1, "est": 2, "rel": 4, "rpl": 8, "inv": 0x10, "trk": 0x20, "snat": 0x40, "dnat": 0x80}
_BARE_ACTIONS = frozenset({"drop", "ct", "ct_clear", "pop_vlan", "pop_eth", "pop_nsh"})
_END_A_TABLE = frozenset({"ct", "meter"})
_SHOWN_ELSEWHERE = ("in_port", "packet_type", "eth_type")
_ZERO = regex(r"[0x]*|frag=no")
_DEEPEST = 8
_CACHED = 1 << 14

IPV4, IPV6 = 0x0800, 0x86DD
ICMP, IGMP, TCP, UDP, GRE, ICMPV6, SCTP, UDPLITE = 1, 2, 6, 17, 47, 58, 132, 136
PROTOCOL_NAMES = {ICMP: "icmp", TCP: "tcp", UDP: "udp", GRE: "gre", ICMPV6: "icmpv6", SCTP: "sctp"}
# What OVS can turn into tc actions, in its newest release.
TC_ACTIONS = _BARE_ACTIONS - {"pop_eth", "pop_nsh"} | frozenset(
    {"set", "recirc", "meter", "check_pkt_len", "push_vlan", "push_mpls", "pop_mpls"}
)


@lru_cache(1024)  # many flows share their actions, and those without addresses their match too
def skeleton(text: str) -> str:
    text = _MASKED_TAG.sub(_unless_echoed, text) if "vlan(vid=" in text else text
    return _ID.sub("...", _ADDRESS.sub("=...", text))


def _unless_echoed(tag: re.Match[str]) -> str:
    """Where OVS matches nothing of a tag, the kernel's datapath shows the tag's own bits as its mask."""
    vid, pcp = int(tag[1]), int(tag[3])
    return f"vlan({ECHOED})" if (vid or pcp) and (vid, pcp) == (int(tag[2], 16), int(tag[4] or "7", 16)) else tag[0]


def _fields(term: Term) -> dict[str, str]:
    """`ipv4(proto=6)` gives `ipv4.proto`; `skb_mark(7)` gives `skb_mark`. Wildcards are left out."""
    text = term.arguments or ""
    if term.name == "mpls" and text.startswith("("):  # OVS prints "(bad key length 0)" where no label is matched
        return {}
    if "=" not in text:
        return {} if is_wildcard(text) else {term.name: text}
    return {f"{term.name}.{name}": value for name, value in terms(text) if value and not is_wildcard(value)}


@lru_cache(_CACHED)
def match_fields(text: str, level: int = 0) -> dict[str, str]:
    fields: dict[str, str] = {}
    for term in terms(text):
        if term.name == "encap" and level < _DEEPEST:
            inner = match_fields(term.arguments or "", level + 1)
            fields |= {f"c{name}" if name.startswith("vlan") else name: value for name, value in inner.items()}
        elif term.name == "vlan" and not _fields(term):
            fields["vlan"] = term.arguments or ""
        else:
            fields |= _fields(term)
    return fields


@lru_cache(_CACHED)
def _flat_actions(text: str, level: int = 0) -> tuple[Term, ...]:
    """The actions, with both branches of each length check in line, as tc holds them."""
    flat = []
    for term in terms(text):
        flat.append(term)
        if term.name == "check_pkt_len" and level < _DEEPEST:
            for branch in terms(term.arguments):
                if branch.name in ("gt", "le"):
                    flat += _flat_actions(branch.arguments or "", level + 1)
    return tuple(flat)


def brief_match(match: str | None) -> str:
    """The match without its wildcards, which are most of what `dump-flows -m` prints."""
    kept = []
    eth_type = ""
    for name, arguments in terms(match):
        fields = [
            field
            for field in (arguments or "").split(",")
            if not is_wildcard(field.partition("=")[2].rstrip(")") or field) and not _ZERO.fullmatch(field)
        ]
        if name == "eth_type":
            eth_type = "" if arguments in ("0x0800", "0x86dd", "0x0806") else f"eth_type({arguments})"
        if name == "encap":
            kept.append(brief_match(arguments) if (arguments or "").count("encap(") < 2 else "encap(...)")
        elif name not in _SHOWN_ELSEWHERE and (fields or name in ("ipv4", "ipv6", "arp")):
            kept.append(f"{name}({','.join(fields)})" if fields else name)
    return ",".join(filter(None, [*kept, eth_type])) or "any"


@record
class Output:
    port: str
    tunnel: dict[str, str] | None  # the header that was last set
    to_host: bool  # tc said that this is an internal port
    changes: int  # how many actions before it have changed the packet
    fresh_header: bool  # the tunnel header was set since the output before

    @property
    def tunnel_flags(self) -> list[str]:
        return (self.tunnel or {}).get("flags", "").split("|")


@record
class Rewrite:
    header: str
    fields: dict[str, str]
    term: Term
    table: int  # its place in `Shape.tables`


class Shape:
    """OVS writes `drop` for no actions, so a shape without `actions` is one whose actions are not known."""

    def __init__(self, match: str, actions: str, later_stage: bool) -> None:
        self.fields = match_fields(match)
        self.actions = _flat_actions(actions)
        self.later_stage = later_stage
        self.names = frozenset(term.name for term in self.actions if not self.is_port(term))
        self.keys = frozenset(name.partition(".")[0] for name in self.fields)
        self.eth_type = number(self.fields.get("eth_type"))
        self.outer_eth_type = next((number(term.arguments) for term in terms(match) if term.name == "eth_type"), None)
        protocol = self.ip("proto", "proto")
        self.protocol = number(protocol) if mask(protocol, 0xFF) == 0xFF else None

    @staticmethod
    def is_port(term: Term) -> bool:
        return term.name not in _BARE_ACTIONS if term.arguments is None else term.name == "ingress"

    def ip(self, v4: str, v6: str) -> str | None:
        return self.fields.get(f"ipv4.{v4}") or self.fields.get(f"ipv6.{v6}")

    def quote(self, key: str) -> str:
        """The matched part of one key, to serve as evidence."""
        parts = [
            f"{name.partition('.')[2]}={value}".removeprefix("=")
            for name, value in self.fields.items()
            if name.partition(".")[0] == key
        ]
        return str(Term(key, ",".join(parts)))

    def action(self, name: str) -> Term | None:
        return next((term for term in self.actions if term.name == name and not self.is_port(term)), None)

    @cached_property
    def fragment(self) -> str | None:
        value = (self.ip("frag", "frag") or "no").partition("/")[0]
        return None if value in ("no", "0", "0x0") else value

    @cached_property
    def ct_state(self) -> frozenset[str]:
        """The flags that are matched, each with its sign: `+trk`, `-new`."""
        text = self.fields.get("ct_state", "")
        value = number(text)
        if value is None:
            signed = re.findall(r"([-+]?)([a-z]+)", text)
            return frozenset((sign or "+") + flag for sign, flag in signed)
        bits = mask(text, value | 0x3F)
        return frozenset("-+"[bool(value & bit)] + flag for flag, bit in CT_FLAGS.items() if bits & bit)

    @cached_property
    def outputs(self) -> tuple[Output, ...]:
        outputs = []
        tunnel, changes, fresh = None, 0, False
        for term in self.actions:
            if self.is_port(term):
                to_host = term.arguments is not None
                outputs.append(Output(term.arguments or "" if to_host else term.name, tunnel, to_host, changes, fresh))
                fresh = False
            elif term.name == "set" and (term.arguments or "").startswith("tunnel("):
                header = terms(term.arguments)[0].arguments
                # A key that the printing program did not know runs into the next one.
                header = re.sub(r"key[0-9]{1,3}\([^()]*\)\([^()]*\)", "", header or "")
                tunnel, fresh = {name: value or "" for name, value in terms(header)}, True
            else:
                changes += 1
        return tuple(outputs)

    @cached_property
    def tables(self) -> list[list[Term]]:
        """The actions as mlx5 spreads them over hardware tables. The last is empty if nothing follows a ct."""
        tables: list[list[Term]] = [[]]
        for term in self.actions:
            tables[-1].append(term)
            if term.name in _END_A_TABLE:
                tables.append([])
        # Only one branch of a length check runs, and the flat list doesn't show where each ends.
        return [[term] for term in self.actions] if "check_pkt_len" in self.names else tables

    @cached_property
    def rewrites(self) -> tuple[Rewrite, ...]:
        return tuple(
            Rewrite(inner.name, {name: value or "" for name, value in terms(inner.arguments)}, term, table)
            for table, actions in enumerate(self.tables)
            for term in actions
            if term.name == "set"
            for inner in terms(term.arguments)[:1]
            if inner.name != "tunnel"
        )

    @cached_property
    def helper(self) -> str | None:
        options = (option for term in self.actions if term.name == "ct" for option in terms(term.arguments))
        return next((f"ct({name}={(value or '')[:32]})" for name, value in options if name in ("helper", "alg")), None)

    @property
    def decap(self) -> bool:
        return "tunnel" in self.keys

    @property
    def matches_every_tunnel_flag(self) -> bool:
        """OVS then prints only those that are set, without signs."""
        return self.fields.get("tunnel.flags", "")[:1].isalpha()

    @property
    def encap(self) -> bool:
        return any(output.tunnel is not None for output in self.outputs)

    @property
    def staged(self) -> bool:
        return self.later_stage or "recirc" in self.names

    @cached_property
    def traits(self) -> frozenset[str]:
        """Words for what the flow does. Messages name no flow, so these decide which flows one can be about."""
        facts = {
            "decap": self.decap,
            "encap": self.encap,
            "tunnel": self.decap or self.encap,
            "geneve": "tunnel.geneve" in self.fields,
            "conntrack": any(name.startswith("ct") for name in self.keys | self.names),
            "staged": self.staged,
            "later-stage": self.later_stage,
            "rewrite": bool(self.rewrites),
            "output": bool(self.outputs),
            "no-output": bool(self.actions) and not self.outputs and "recirc" not in self.names,
            "mirror": len(self.outputs) > 1,
            "fragment": self.fragment is not None,
            "not-ip": self.eth_type not in (IPV4, IPV6),
            "igmp": self.protocol == IGMP,
            "icmp": "icmpv6" in self.keys,
            "ttl": bool(self.ip("ttl", "hlimit") or self.fields.get("tunnel.ttl")),
            "vlan-action": any(name.endswith("_vlan") for name in self.names),
            "mpls": any(name.endswith("_mpls") for name in self.names),
            "odd-action": bool(self.names - TC_ACTIONS or self.names & {"meter", "check_pkt_len"}),
        }
        # A wildcarded key or an absent action must not count, so these three sets hold only what is in use.
        return self.keys | self.names | self.ct_state | {trait for trait, holds in facts.items() if holds}
