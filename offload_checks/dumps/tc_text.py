"""The text of `tc filter show`, read into the records that `tc -j` would have printed.

Layout carries no meaning here: pastes lose indentation and gain line breaks, so a filter is a run of words.
"""

from __future__ import annotations

import re

from offload_checks.dumps.flower import CLASSIFIERS, Record
from offload_checks.tc import keys

HEADER = re.compile(
    r"(?:^|(?<=\s))(?:deleted\s)?filter\s+(?:(?:dev|parent|block|protocol)\s+\S{1,32}\s+|(?:ingress|egress|root)\s+){0,6}"
    r"(?:pref\s+[0-9]|flower\b|(?:pref\s*)?$)"
)
_KEYS = frozenset(
    {field.printed for fields in (keys.FIELDS, *keys.TRANSPORT_FIELDS.values()) for field in fields}
    | {"eth_type", "vlan_ethtype", "cvlan_ethtype", "mpls", "ip_flags", "enc_flags", "ct_state"}
    | {"geneve_opt", "geneve_opts", "vxlan_opts", "erspan_opts"}
)
_FLAGS = ("in_hw", "not_in_hw", "skip_hw", "skip_sw", "in_hw_count")
_FIRST_WORDS = _KEYS | {*_FLAGS, "action", "Action", "index", "Sent", "backlog", "cookie", "key", "random", "ref"}
_HEADER_WORDS = frozenset({"protocol", "pref", "flower", "chain", "handle"})
_INNER_WORDS = frozenset({"Sent", "pkt", "pipe", "stolen", "mask", "goto"})
_ACTION = re.compile(r"action\s+order\s+[0-9]+\s*:")
_SENT = re.compile(r"Sent (hardware )?([0-9]{1,20}) bytes ([0-9]{1,20}) pkt")
_MIRRED = re.compile(r"(Ingress|Egress) \w{1,10} to device ([^\s()]{1,64})")
_PEDIT = re.compile(r" at (?P<htype>\w{1,8})\+(?P<offset>\d{1,5}): (?:val|add) (?P<val>\w{1,8}) mask (?P<mask>\w{1,8})")
_CONTROL = re.compile(
    r"(?<=[ /])(pass|drop|pipe|stolen|trap|continue|reclassify|goto|jump)(?![^ /])(?: (?:chain )?([0-9]{1,9}))?"
)
_COOKIE = re.compile(r"cookie (?:len 16 )?([0-9a-f]{32})\b")
_MOST_UNKNOWN_WORDS = 4


def is_body(line: str) -> bool:
    """Whether the line is surely part of a filter."""
    return line.partition(" ")[0] in _FIRST_WORDS and not line.endswith(("?", "."))


def may_be_body(line: str) -> bool:
    """Whether the line could be a key that is new to us, or the end of a wrapped line, rather than prose."""
    words = line.split()
    if not words or line.endswith(("?", ".", "!")):
        return False
    known = words[0] in _FIRST_WORDS or words[0] in _HEADER_WORDS or not _INNER_WORDS.isdisjoint(words)
    return known or len(words) <= _MOST_UNKNOWN_WORDS


def opens_action(line: str) -> bool:
    return _ACTION.search(line) is not None


def _following(words: list[str]) -> dict[str, str]:
    """Each word's successor, where it first occurs."""
    return dict(reversed(list(zip(words, words[1:]))))


def _action(text: str) -> Record:
    words = text.split()
    if not words:
        return {}
    kind, text = words[0], " ".join(words)
    after = _following(words)
    # Most of an action is pairs of a name and a value, under the same names as in JSON.
    action: Record = after | {"kind": kind, "stats": {}, "mode": after.get(kind)}
    for hardware, size, packets in _SENT.findall(text):
        for name, count in ({"hw_packets": packets} if hardware else {"bytes": size, "packets": packets}).items():
            action["stats"].setdefault(name, count)
    if cookie := _COOKIE.search(text):
        action["cookie"] = cookie[1]
    for name, (verdict, operand) in zip(("control_action", "conform_action"), _CONTROL.findall(text)):
        action[name] = {"type": verdict, "chain": operand}
    if kind == "mirred" and (found := _MIRRED.search(text)):
        action |= {"direction": found[1].lower(), "to_dev": found[2]}
    elif kind == "tunnel_key":
        action |= {"flag": "csum" if "csum" in words else "nocsum", "nofrag": "nofrag" in words}
    elif kind == "pedit":
        action["keys"] = [key.groupdict() for key in _PEDIT.finditer(text)]
    elif kind == "ct":
        action["action"] = " ".join(word for word in words if word in ("commit", "force", "clear"))
        if "nat" in words:
            action["nat"] = " ".join(words[words.index("nat") + 1 :][:3])
    return action


def parse_filter(text: str) -> Record | None:
    """Read one filter, from the word `filter` on. None for u32 and the like, and for `tc monitor`'s deletions."""
    head, *actions = _ACTION.split(text)
    words = head.split()
    kind = next((word for word in words[:16] if word in CLASSIFIERS), None)
    if kind is None or words[0] == "deleted":
        return None
    after = _following(words)
    options: Record = {flag: True for flag in _FLAGS if flag in words}
    options |= {"keys": {key: after[key] for key in _KEYS & after.keys()}, "actions": list(map(_action, actions))}
    options["handle"] = after.get("handle")
    before_kind = _following(words[: words.index(kind) + 1])
    header = {name: before_kind[name] for name in ("dev", "block", "protocol", "pref") if name in before_kind}
    return header | {"kind": kind, "chain": after.get("chain"), "options": options}
