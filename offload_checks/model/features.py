"""What an OpenFlow rule can put in a datapath flow that keeps it on the CPU, and how to tell it in each of the two."""

import re
from collections.abc import Callable
from functools import lru_cache

from light import record, regex
from offload_checks.model.flows import Flow
from offload_checks.model.shape import Shape
from ovs_flows.rules import Rule

_ZONE = regex(r"\bct\((?:[^()]*,)?zone=([0-9]{1,5})")
_COOKIE = regex(r"rule_cookie=(0x[0-9a-f]{1,16})")
_SAMPLE_POINT = regex(r"obs_point_id=([0-9]{1,10})|psample\([^()]*cookie=0x[0-9a-f]{0,8}([0-9a-f]{8})\)")


@record
class Feature:
    name: str
    causes: tuple[str, ...]  # the causes that it can be the reason for
    in_flow: Callable[[Shape], object]
    in_actions: str = ""  # a pattern for the actions of a rule that packets hit
    # A pattern for a rule's match. OVS matches on the fields of every rule that it examines, hit or not.
    in_match: str = ""
    is_match: bool = False  # it is part of the flow's mask, which outlives the rule
    filters: tuple[str, ...] = ()  # matches for dump-flows that together cover the rules
    always: bool = False  # OVS keeps every such flow out of tc, whichever cause was named first
    ordinary: bool = False  # many innocent rules have it too, so only a flow's own trace can blame one

    @property
    def is_metadata(self) -> bool:
        """The classifier compares these fields first and together, so no other match shields a flow from them."""
        return self.name.startswith(("ct_state", "pkt_mark"))

    def acts_in(self, rule: Rule) -> bool:
        return bool(self.in_actions and re.search(self.in_actions, rule.actions))

    def matches_in(self, rule: Rule) -> bool:
        return bool(self.in_match and re.search(self.in_match, rule.match))


def _read(field: str) -> str:
    """Reading a field in an action makes OVS match on it too."""
    return rf"(?:move|push):\w*{field}\w*\["


def _sets(shape: Shape, header: str) -> bool:
    return any(rewrite.header == header for rewrite in shape.rewrites)


def _nested(shape: Shape, *words: str) -> bool:
    """A metered controller action stands inside a sample action."""
    return any(word in f"{term.name}({term.arguments}" for term in shape.actions if term.arguments for word in words)


def _nat_state(flag: str) -> Feature:
    return Feature(
        f"ct_state {flag}",
        ("unsupported-match",),
        lambda shape: {f"+{flag}", f"-{flag}"} & shape.ct_state,
        _read("CT_STATE"),
        rf"ct_state=(?:[^,]*{flag}|[^-+])",  # without signs, it matches every flag
        is_match=True,
        filters=(f"ct_state=+{flag}", f"ct_state=-{flag}"),
        always=True,
    )


def _match(name: str, causes: str, in_flow: Callable[[Shape], object], in_match: str, in_actions: str = "") -> Feature:
    return Feature(name, tuple(causes.split()), in_flow, in_actions, in_match, is_match=True)


def _action(name: str, causes: str, in_flow: Callable[[Shape], object], in_actions: str, **traits: bool) -> Feature:
    return Feature(name, tuple(causes.split()), in_flow, in_actions, filters=(), in_match="", **traits)


def _router_lookup(name: str, cause: str) -> Feature:
    """OVN keeps a router's NAT zones in these two registers."""
    pattern = r"\bct\(table=[0-9]+,zone=NXM_NX_REG1[12]\["
    return _action(name, cause, lambda shape: "ct" in shape.names, pattern, ordinary=True)


# Where several explain one cause, the first is named first.
_ALL = (
    _nat_state("dnat"),
    _nat_state("snat"),
    _action(
        "check_pkt_len",
        "length-check controller-action ovs-too-old nic-action unknown",
        lambda shape: "check_pkt_len" in shape.names,
        r"check_pkt_larger\(",
    ),
    _action(
        "controller",
        "controller-action unsupported-action",
        lambda shape: _nested(shape, "controller("),
        r"(?i)\bcontroller\b",
        always=True,
    ),
    _action(
        "sample",
        "unsupported-action",
        lambda shape: _nested(shape, "flow_sample(", "psample("),
        r"\bsample\(",
        always=True,
    ),
    _action("hash", "dp-hash", lambda shape: "hash" in shape.names, r"\bgroup:", always=True),
    _action("trunc", "unsupported-action", lambda shape: "trunc" in shape.names, r"output\(port=", always=True),
    _action("alg", "ct-helper", lambda shape: shape.helper, r"\balg="),
    _action(
        "set_queue",
        "unsupported-rewrite",
        lambda shape: _sets(shape, "skb_priority"),
        r"\b(?:set_queue|enqueue):",
        always=True,
    ),
    _action(
        "set pkt_mark",
        "unsupported-rewrite",
        lambda shape: _sets(shape, "skb_mark"),
        r"->(?:pkt_mark|NXM_NX_PKT_MARK)",
        always=True,
    ),
    _action("meter", "meter ovs-too-old nic-action unknown", lambda shape: "meter" in shape.names, r"\bmeter:"),
    _action(
        "address rewrite",
        "rewrite-before-ct",
        lambda shape: any(
            each.header in ("ipv4", "ipv6") and {"src", "dst"} & {*each.fields} for each in shape.rewrites
        ),
        r"->ip(?:v6)?_(?:src|dst)\b|mod_nw_(?:src|dst):",
        ordinary=True,
    ),
    _router_lookup("uncommitted lookup", "ct-never-committed"),
    _router_lookup("second lookup", "ct-zone-twice"),
    _router_lookup("missed lookup", "ct-entry-missing ct-handshake unknown"),
    # 0x8001 is OVN's group of the ports that take unknown addresses.
    _action(
        "unknown MAC",
        "unicast-flood port-off-eswitch mirror-limit too-many-actions",
        lambda shape: len(shape.outputs) > 1,
        r"^(?:set_field|load):0x8001->(?:reg15|NXM_NX_REG15\[\]),resubmit",
        ordinary=True,
    ),
    _match(
        "pkt_mark",
        "unsupported-match",
        lambda shape: "skb_mark" in shape.fields and not _sets(shape, "skb_mark"),
        r"\bpkt_mark=",
        _read("PKT_MARK") + r"|->(?:pkt_mark|NXM_NX_PKT_MARK)",
    ),
    _match(
        "skb_priority",
        "unsupported-match",
        lambda shape: "skb_priority" in shape.fields and not _sets(shape, "skb_priority"),
        "",
        r"\b(?:set_queue|enqueue):",
    ),
    _match(
        "ct tuple",
        "unsupported-match",
        lambda shape: shape.keys & {"ct_tuple4", "ct_tuple6"},
        r"\bct_(?:nw|ipv6|tp)_",
        _read("CT_(?:NW|IPV6|TP)_") + r"|resubmit\([^()]*,ct\)",
    ),
    _match(
        "ipv6_label",
        "unsupported-match",
        lambda shape: "ipv6.label" in shape.fields,
        r"\bipv6_label=",
        r"(?i)ipv6_label",
    ),
    _match("nsh", "unsupported-match", lambda shape: "nsh" in shape.keys, r"\bnsh_", r"(?i)nsh"),
    _match(
        "SCTP ports",
        "sctp-match",
        lambda shape: "sctp" in shape.keys,
        r"\bsctp6?,.*\btp_(?:src|dst)=",
        r"(?i)sctp_(?:src|dst)|mod_tp_|\bgroup:|multipath\(|bundle",
    ),
    _match(
        "ICMP type",
        "nic-match",
        lambda shape: shape.keys & {"icmp", "icmpv6"},
        r"\bicmp(?:v6)?_(?:type|code)=",
        r"(?i)icmp(?:v6)?_(?:type|code)|\bNORMAL\b",
    ),
)
FEATURES = {feature.name: feature for feature in _ALL}


def features_of(flow: Flow, cause: str) -> tuple[Feature, ...]:
    """What keeps this flow on the CPU. Those that can be the reason for its cause come first."""
    return _features(*flow.outline, cause) if flow.is_read else ()


@lru_cache(1024)
def _features(match: str, actions: str, cause: str) -> tuple[Feature, ...]:
    shape = Shape(match, actions, later_stage=False)
    present = (each for each in _ALL if (each.always or cause in each.causes) and each.in_flow(shape))
    return tuple(sorted(present, key=lambda each: cause not in each.causes))


def zones_of(flow: Flow) -> list[int]:
    return [int(zone) for zone in _ZONE.findall(flow.actions or "")]


def controller_cookies(flow: Flow) -> set[int]:
    """A controller action carries the cookie of its rule."""
    return {int(cookie, 16) for cookie in _COOKIE.findall(flow.actions or "")}


def sample_points(flow: Flow) -> set[int]:
    return {int(point) if point else int(cookie, 16) for point, cookie in _SAMPLE_POINT.findall(flow.actions or "")}
