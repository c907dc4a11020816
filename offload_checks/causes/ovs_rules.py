"""What Open vSwitch keeps out of tc."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import dropwhile

from offload_checks.causes.table import Clue
from offload_checks.model.shape import (
    ECHOED,
    GRE,
    ICMP,
    ICMPV6,
    IGMP,
    IPV6,
    SCTP,
    TC_ACTIONS,
    TCP,
    UDP,
    UDPLITE,
    Shape,
)
from offload_checks.model.versions import Version, show_version
from ovs_flows.datapath import Term, mask, number

_MOST_ACTIONS = 16
_REFUSED_ACTIONS = frozenset(
    {"sample", "psample", "trunc", "clone", "dec_ttl", "add_mpls", "push_eth", "pop_eth", "push_nsh", "pop_nsh"}
)
# What a sample is for, with the case of its fix.
_SAMPLERS = {"sFlow": "sample", "ipfix": "sample", "flow_sample": "flow_sample", "psample": "flow_sample"}
_USERSPACE_ACTIONS = frozenset({"tnl_push", "tnl_pop", "lb_output"})
_REFUSED_KEYS = ("ct_tuple4", "ct_tuple6", "nd", "nd_ext", "nsh")
_REWRITABLE = {
    "eth": {"src", "dst"},
    "ipv4": {"src", "dst", "ttl", "tos"},
    "ipv6": {"src", "dst", "hlimit", "tclass"},
    "tcp": {"src", "dst"},
    "udp": {"src", "dst"},
}
_IP_AND_ABOVE = ("ipv4", "ipv6", "tcp", "udp")
_CHECKSUM_RULES = (TCP, UDP, ICMP, ICMPV6)
_CHECKSUM_RULES_FROM_3_3 = (IGMP, SCTP, 4, GRE, UDPLITE)
_FIRST_ETHERTYPE = 0x600


def refusals(shape: Shape, version: Version | None, kernel: Version | None) -> Iterator[Clue]:
    """Actions come first: setting a field makes OVS match on it too, and the action is the reason."""
    yield from _actions(shape)
    yield from _matches(shape)
    yield from _newly_refused(shape, version, kernel)
    for since, what in _late_features(shape, version):
        if version and version < since:
            evidence = f"{what} goes to tc from OVS {show_version(since)}, and this is {show_version(version)}"
            yield Clue("ovs-too-old", evidence)


def version_doubts(shape: Shape) -> Iterator[str]:
    """What an older OVS would have refused. Without the version, blaming it would be a guess."""
    for since, what in _late_features(shape, None):
        yield f"{what} stays out of tc before OVS {show_version(since)}"


def _actions(shape: Shape) -> Iterator[Clue]:
    refused = shape.names - TC_ACTIONS
    for term in sorted((term for term in shape.actions if term.name in refused), key=lambda term: term.name):
        yield from _refused_action(term)
    for rewrite in shape.rewrites:
        if rewrite.header not in (*_REWRITABLE, "mpls", "eth_type"):
            yield Clue("unsupported-rewrite", str(rewrite.term), case=rewrite.header)
        elif "label" in rewrite.fields and rewrite.header == "ipv6":
            yield Clue("unsupported-rewrite", "set(ipv6(label=...))")
    if _rewrites_ip(shape) and shape.protocol not in (None, *_CHECKSUM_RULES, *_CHECKSUM_RULES_FROM_3_3):
        yield Clue("rewrite-protocol", f"{_rewrites_ip(shape)} with proto={shape.protocol}")
    if len(shape.actions) > _MOST_ACTIONS:
        yield Clue("too-many-actions", f"{len(shape.actions)} actions, and OVS puts at most {_MOST_ACTIONS} in tc")
    if any("tp_src" in (output.tunnel or ()) for output in shape.outputs):
        yield Clue("tunnel-option", "set(tunnel(tp_src=...))")
    if shape.decap and shape.outputs:
        after = [term.name for term in dropwhile(lambda term: not shape.is_port(term), shape.actions)]
        # OVS makes the same tc action of both.
        for name in sorted({"recirc", "drop"}.intersection(after)):
            evidence = f"output to {shape.outputs[0].port} ahead of {name}, from a tunnel"
            yield Clue("tunnel-mirror-recirc", evidence, "certain" if name == "recirc" else "likely")


def _refused_action(term: Term) -> Iterator[Clue]:
    name, text = term.name, term.arguments or ""
    sampler = next((word for word in _SAMPLERS if word in text or word == name), "")
    if sampler and name in ("userspace", "sample", "psample", "clone"):
        inner = f"userspace({sampler}(...))" if name == "userspace" else f"{name}(...) for {sampler}"
        yield Clue("unsupported-action", "psample(...)" if name == "psample" else inner, case=_SAMPLERS[sampler])
    elif name == "userspace" or (name in ("sample", "clone") and "userspace(" in text):
        # OVS wraps a metered controller action in a sample of 100%, so that the meter drops only the copy.
        target = next((word for word in ("controller", "slow_path") if word in text), "")
        metered = " behind a meter" if "meter(" in text else ""
        yield Clue("controller-action", f"userspace({target and f'{target}(...)'}){metered}", case=target)
    elif name == "sample" and text.startswith("sample=100"):
        yield Clue("unsupported-action", "sample(...) of every packet, which stands for clone", "likely", "clone")
    elif name == "hash":
        yield Clue("dp-hash", str(term))
    elif name in _USERSPACE_ACTIONS:
        yield Clue("userspace-datapath", f"{name}(...)")
    elif name in _REFUSED_ACTIONS:
        yield Clue("unsupported-action", f"{name}(...)", case=name)
    elif name.isidentifier():
        yield Clue("unsupported-action", f"{name[:32]}(...), which no known OVS release puts in tc", "likely")


def _rewrites_ip(shape: Shape) -> str | None:
    return next((str(rewrite.term) for rewrite in shape.rewrites if rewrite.header in _IP_AND_ABOVE), None)


def _matches(shape: Shape) -> Iterator[Clue]:
    fields = shape.fields
    if fields.get("skb_mark", "0") not in ("0", "0x0", "0/0xffffffff"):
        yield Clue("unsupported-match", f"{shape.quote('skb_mark')}, which OpenFlow calls pkt_mark", case="pkt_mark")
    for key, cause in (("dp_hash", "dp-hash"), ("skb_priority", "unsupported-match")):
        if key in fields:
            # Old releases print an exact 0 whether or not they match on it.
            yield Clue(cause, shape.quote(key), "likely" if fields[key] == "0" else "certain")
    if translated := sorted(flag for flag in shape.ct_state if flag.endswith("nat")):
        yield Clue("unsupported-match", f"ct_state({''.join(translated)})", case="nat")
    yield from (Clue("unsupported-match", shape.quote(key)) for key in _REFUSED_KEYS if key in shape.keys)
    if "ipv6.label" in fields:
        yield Clue("unsupported-match", f"ipv6(label={fields['ipv6.label'][:32]})")
    if number(fields.get("packet_type.ns")):
        yield Clue("unsupported-match", f"{shape.quote('packet_type')}, which is not Ethernet")
    if "mpls.lse1" in fields:
        yield Clue("unsupported-match", "a second mpls label")
    if shape.eth_type is not None and shape.eth_type < _FIRST_ETHERTYPE:
        yield Clue("unsupported-match", "an 802.3 frame, which has no ethertype")
    for tag in ("vlan", "cvlan"):
        if any(mask(fields.get(f"{tag}.{name}"), full) not in (0, full) for name, full in (("vid", 0xFFF), ("pcp", 7))):
            yield Clue("vlan-mask", shape.quote(tag))
        elif fields.get(tag) == ECHOED:
            yield Clue("vlan-mask", f"{tag}(...) has a mask that equals its value", "likely", rare=True)
        elif tag in fields:
            yield Clue("vlan-mask", f"{tag}() matches a tag, but neither its id nor its priority", "likely")


def _newly_refused(shape: Shape, version: Version | None, kernel: Version | None) -> Iterator[Clue]:
    """What old releases put in tc, wrongly. Backports blur the line, so an older version only lowers the confidence."""

    def since(first: Version, backport: Version | None, cause: str, evidence: str) -> Iterator[Clue]:
        if version is None:
            yield Clue(cause, evidence, "likely")
        elif version >= first or (backport and version[:2] == backport[:2] and version >= backport):
            yield Clue(cause, evidence)
        elif version >= (2, 17, 1) and version[2]:
            yield Clue(cause, evidence, "likely")

    strict, backport = (3, 1, 0), (2, 17, 12)
    if shape.eth_type == IPV6 and (shape.fragment or shape.protocol == 44):
        yield from since(strict, backport, "ipv6-fragment", f"ipv6(frag={shape.fragment or 'later'})")
    if shape.helper:
        yield from since(strict, backport, "ct-helper", shape.helper)
    if shape.fragment and (rewrite := _rewrites_ip(shape)) and shape.protocol in (None, TCP, UDP, ICMPV6, UDPLITE):
        yield from since((3, 5, 0), None, "fragment-rewrite", f"{rewrite} with frag={shape.fragment}")
    options = _tunnel_options(shape)
    for option in sorted(options & {"erspan", "gtpu"}):
        yield from since(strict, backport, "tunnel-option", f"tunnel({option}(...))")
    if version and "vxlan" in options and version[:2] == (3, 1):
        yield Clue("tunnel-option", "tunnel(vxlan(gbp(...))), which OVS 3.1 keeps out of tc")
    oam_refused = version and version >= strict and (version < (3, 5, 0) or (kernel and kernel < (6, 11, 0)))
    if oam_refused and ("oam" in shape.fields.get("tunnel.flags", "") or shape.matches_every_tunnel_flag):
        yield Clue("tunnel-option", "a match on the tunnel's oam flag")


def _tunnel_options(shape: Shape) -> set[str]:
    matched = {name.removeprefix("tunnel.") for name in shape.fields if name.startswith("tunnel.")}
    return matched.union(*(output.tunnel or () for output in shape.outputs))


def _late_features(shape: Shape, version: Version | None) -> Iterator[tuple[Version, str]]:
    """What the flow uses that came to tc late, with the release that brought it."""
    for name in ("meter", "check_pkt_len"):
        if name in shape.names:
            yield (3, 0, 0), f"{name}(...)"
    if (rewrite := _rewrites_ip(shape)) and shape.protocol in _CHECKSUM_RULES_FROM_3_3:
        yield (3, 3, 0), f"{rewrite} with proto={shape.protocol}"
    states = sorted(flag for flag in shape.ct_state if flag[1:] in ("rpl", "inv", "rel"))
    if states and not (version and (2, 13, 11) <= version < (2, 17, 0)):
        yield (2, 17, 0), f"ct_state({''.join(states)})"
    for key, since in (("icmp", (2, 16, 0)), ("icmpv6", (2, 16, 0)), ("arp", (2, 14, 0))):
        if key in shape.keys:
            yield since, shape.quote(key)
    if version is None:
        return  # the rest is so old that it is not worth a doubt
    if shape.staged or "ct" in shape.names or "ct_state" in shape.keys:
        yield (2, 13, 0), "conntrack or recirculation"
    if shape.names & {"push_mpls", "pop_mpls"}:
        yield (2, 13, 0), "an mpls action"
    if "geneve" in _tunnel_options(shape):
        yield (2, 11, 0), "a geneve option"
