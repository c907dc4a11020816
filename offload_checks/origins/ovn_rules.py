"""Which of OVN's settings made an OpenFlow rule. The rule alone tells, so this needs no database and no version.

Table numbers move between releases, so none is used here. OVN's registers and controller opcodes have not moved.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from light import regex
from offload_checks.model.features import FEATURES
from offload_checks.model.origins import RULE
from ovs_flows.rules import Rule

_LOG = regex(r"userdata=00\.00\.00\.07\.00\.00\.00\.00\.([0-9a-f]{2})\.[0-9a-f]{2}((?:\.[0-9a-f]{2})*)")
_VERDICT_BITS, _DROP, _REJECT = 0x3F, 1, 2
_TOO_LARGE = "0x2/0x3"  # in reg9: the length check failed
_FIRST_ACL_PRIORITY = 1000
_BYPASS_PRIORITY, _SKIP_UNSNAT_PRIORITY, _COMMIT_ALL_PRIORITY = 55, 120, 10
_DNAT_ZONE, _SNAT_ZONE = "zone=NXM_NX_REG11[", "zone=NXM_NX_REG12["
_PLAIN_SNAT_LOOKUP = regex(r"ct\(table=[0-9]+,zone=NXM_NX_REG12\[0\.\.15\]\)")
_STATELESS_NAT = regex(r"set_field:[^,]+->ip(?:v6)?_(?:src|dst),resubmit\(,[0-9]+\)")
# What `survey` reads. A full dump is mostly other rules, which need not be parsed.
SURVEYED = (
    r"ct_state=[^,]*(?:nat|inv)|check_pkt_larger|userdata=00\.00\.00\.07|sample\(|set_queue:|->pkt_mark|meter:|group:"
    r"|,ct_(?:nw|tp)_|zone=NXM_NX_REG1[12]\[|priority=(?:55|120),|->ip(?:v6)?_(?:src|dst),resubmit"
)
OF_A_ROUTER = ("ovn-router-uncommitted", "ovn-snat-twice")  # the fix is an option of the router
SURVEYED_FEATURES = (
    *("ct_state dnat", "check_pkt_len", "controller", "sample", "hash", "set_queue", "set pkt_mark", "meter"),
    *("ct tuple", "address rewrite"),
)


def datapath_key(rule: Rule) -> int | None:
    """The tunnel key of the rule's logical switch or router."""
    value = rule.value("metadata") or ""
    return int(value, 16) if re.fullmatch("0x[0-9a-f]+", value) else None


def logs(rule: Rule) -> bool:
    return bool(_LOG.search(rule.actions))


def logged_name(rule: Rule) -> str:
    """An ACL's name travels in its controller action."""
    found = _LOG.search(rule.actions)
    return bytes.fromhex(found[2].replace(".", "")).decode(errors="replace") if found else ""


def destination(rule: Rule) -> str:
    """The term that matches the destination address."""
    return next((term for term in rule.match.split(",") if term.startswith(("nw_dst=", "ipv6_dst="))), "")


def identity(setting: str, rule: Rule) -> object:
    """Rules with one identity come from one object. A router port has rules for each other port of its router."""
    if setting.startswith("ovn-gateway-mtu"):
        return rule.value("metadata"), rule.value("reg15") or rule.value("reg14")
    if setting in OF_A_ROUTER:
        return rule.value("metadata")
    return rule.cookie or rule


def setting_of(feature: str, rule: Rule, groups: Mapping[int, str]) -> str:
    """`groups` holds the bridge's dp_hash groups if the feature is a hash."""
    too_large = rule.value("reg9") == _TOO_LARGE
    if feature == "ct_state dnat" and too_large:
        return "ovn-gateway-mtu-match"
    if feature == "check_pkt_len":
        return "ovn-gateway-mtu"
    if feature == "controller" and too_large:
        return "ovn-gateway-mtu"
    if feature == "controller" and logs(rule):
        return "ovn-acl-log"
    if feature == "sample":
        return "ovn-acl-sample" if "resubmit" in rule.actions else "ovn-drop-sample"
    if feature == "hash":
        return "ovn-lb-hash" if any("nat(dst=" in groups.get(each, "") for each in rule.groups) else "ovn-ecmp-hash"
    if feature in ("set_queue", "skb_priority"):
        return "ovn-port-qos"
    if feature == "set pkt_mark":
        return "ovn-packet-mark"
    if feature == "meter":
        return "ovn-qos-rate"
    if feature == "ct tuple" and rule.priority >= _FIRST_ACL_PRIORITY and FEATURES[feature].matches_in(rule):
        return "ovn-acl-ct-translation"
    if feature == "address rewrite" and _STATELESS_NAT.fullmatch(rule.actions):
        return "ovn-stateless-nat"
    if feature == "unknown MAC":
        return "ovn-unknown-mac"
    return RULE


def is_unsnat(rule: Rule) -> bool:
    """It looks a packet for one of the router's own addresses up in the SNAT zone."""
    return _looks_up_snat(rule) and rule.priority <= _SKIP_UNSNAT_PRIORITY


def _looks_up_snat(rule: Rule) -> bool:
    return rule.actions.startswith("ct(table=") and _SNAT_ZONE in rule.actions and bool(destination(rule))


def balancers_behind(unsnat: Rule, neighbours: Iterable[Rule]) -> list[Rule]:
    """The rules of the load balancers whose VIP is that address, unless a rule lets their packets skip the zone."""
    same = [
        each
        for each in neighbours
        if (datapath_key(each), destination(each)) == (datapath_key(unsnat), destination(unsnat))
    ]
    skipped = {
        each.value("tp_dst") for each in same if (each.table, each.priority) == (unsnat.table, _SKIP_UNSNAT_PRIORITY)
    }
    return [each for each in same if each.groups and each.table > unsnat.table and each.value("tp_dst") not in skipped]


def conntrack_setting(rule: Rule) -> str | None:
    """For a router's lookup that the NIC finds no connection for."""
    if _looks_up_snat(rule) and rule.priority > _SKIP_UNSNAT_PRIORITY:
        return "ovn-snat-twice"  # in the egress pipeline, after the ingress one has translated the packet
    # Packets from a backend or a floating IP pass the DNAT zone, also those of connections that it never saw open.
    source = rule.value("nw_src") or rule.value("ipv6_src")
    if source and _PLAIN_SNAT_LOOKUP.fullmatch(rule.actions):
        return "ovn-snat-twice"  # ahead of the translation, to let the replies to a direct connection skip it
    if source and rule.actions.startswith("ct(table=") and _DNAT_ZONE in rule.actions:
        return "ovn-router-uncommitted" if rule.value("tp_src") else "ovn-nat-zones"
    return None


def survey(rules: Iterable[Rule], groups: Mapping[int, str]) -> Iterator[tuple[str, Rule]]:
    """Each setting that has put a rule on this chassis, whether or not a packet has met it."""
    checks, lookups, unsnats = [], [], []
    by_address: defaultdict[object, list[Rule]] = defaultdict(list)
    bypassed, committing, one_zone = set(), set(), set()
    for rule in rules:
        key = datapath_key(rule)
        for name in SURVEYED_FEATURES:
            present = FEATURES[name].acts_in(rule) or FEATURES[name].matches_in(rule)
            if present and (setting := setting_of(name, rule, groups)) != RULE:
                if name == "check_pkt_len":
                    checks.append(rule)
                elif _harms_bulk_traffic(setting, rule, groups):
                    yield setting, rule
        if "inv" in (rule.value("ct_state") or ""):
            yield "ovn-ct-inv", rule
        if is_unsnat(rule):
            unsnats.append(rule)
        elif destination(rule) and (rule.groups or rule.priority == _SKIP_UNSNAT_PRIORITY):
            by_address[key, destination(rule)].append(rule)
        elif conntrack_setting(rule):
            lookups.append(rule)
        if rule.priority == _BYPASS_PRIORITY:
            bypassed.add((rule.table, identity("ovn-gateway-mtu", rule)))
        elif rule.actions.startswith("ct(commit") and _DNAT_ZONE in rule.actions:
            committing.update([key] * (rule.priority == _COMMIT_ALL_PRIORITY))
            one_zone.update([key] * ("nat(src=" in rule.actions))
    for rule in checks:
        if (rule.table, identity("ovn-gateway-mtu", rule)) not in bypassed:
            yield "ovn-gateway-mtu", rule
    for rule in unsnats:
        for balancer in balancers_behind(rule, by_address[datapath_key(rule), destination(rule)]):
            yield "ovn-lb-snat", balancer
    for rule in lookups:
        found = conntrack_setting(rule)
        if found and datapath_key(rule) not in (one_zone if found == "ovn-nat-zones" else committing):
            yield found, rule


def _harms_bulk_traffic(setting: str, rule: Rule, groups: Mapping[int, str]) -> bool:
    if setting == "ovn-acl-log":
        found = _LOG.search(rule.actions)
        return bool(found and int(found[1], 16) & _VERDICT_BITS not in (_DROP, _REJECT))
    if setting.endswith("-hash"):
        return bool(groups.keys() & rule.groups)
    return setting != "ovn-gateway-mtu"  # the rule that answers a packet that is too large
