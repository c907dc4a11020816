"""One line of `dpctl/dump-flows` as a Flow. The match and the actions stay text."""

from __future__ import annotations

from typing import Optional

from light import regex
from offload_checks.model.flows import Flow, Layer, Place

Placement = tuple[Place, Optional[Layer]]
UNPLACED: Placement = ("unknown", None)

_HEAD = regex(r"ufid: ?([0-9a-fA-F-]{36})?[^,\s]{0,40}[,\s]*(?:mega_ufid:[^,]{0,40},\s*)?")
_INTACT_TAIL = regex(
    r", packets:([0-9]{1,20}), bytes:([0-9]{1,20}), used:[^,]*,(?: flags:[^,]*,)?"
    r"(?: offloaded:(\w+),)?(?: dp:(\w+),)? \Z"
)
_TAIL_FIELD = regex(r"(packets|bytes|used|offloaded|dp): ?([\w.]{0,20})")
_BRACKET_OR_SPACE = regex(r"[()]|(?<![,\s])\s")
_CLOSING = regex(r"[\"'<]")  # of a JSON string or an HTML element around the dump
_CHAIN = regex(r"recirc_id\((0x[0-9a-f]{1,8}|[1-9][0-9]{0,9})[)/]")
_IN_PORT = regex(r"in_port\(([^(),/]{1,64})[)/]")


def _placement(offloaded: str | None, layer: str | None, default: Placement) -> Placement:
    # With dp:ovs, "offloaded" means that the NIC only marks the packet for the CPU.
    if layer == "ovs" or offloaded == "partial":
        return "software", "ovs"
    if offloaded == "yes":
        return "hardware", "tc" if layer in ("tc", None) else None
    if layer == "tc":
        return "software", "tc"
    return ("software", None) if offloaded == "no" else default


def _without_remark(actions: str) -> str:
    """Drop what follows the actions: dp-extra-info, or a person's note."""
    actions = actions.partition("dp-extra-info:")[0].strip()
    level = 0
    for found in _BRACKET_OR_SPACE.finditer(actions):
        if found[0] in "()":
            level += 1 if found[0] == "(" else -1
        elif level <= 0:
            actions = actions[: found.start()]
            break
    return actions.replace(", ", ",")


def parse_flow(line: str, default: Placement = UNPLACED) -> Flow | None:
    """Read a flow, placed as `default` unless it has a marker. None when too little of it is left."""
    front, found, actions = line.partition("actions:")
    if not found:
        return None
    head = _HEAD.match(front)
    start = head.end() if head else 0
    end = front.rfind(", packets:")
    if end >= 0 and (tail := _INTACT_TAIL.match(front, end)):
        packets, size, offloaded, layer = tail.groups()
    else:
        found_fields = list(_TAIL_FIELD.finditer(front, start))
        if not found_fields and "in_port(" not in front:
            return None
        end = len(front[: found_fields[0].start() if found_fields else None].rstrip(", "))
        fields = {field[1]: field[2] for field in found_fields}
        packets, size = (fields[name] if fields.get(name, "").isdecimal() else None for name in ("packets", "bytes"))
        offloaded, layer = fields.get("offloaded"), fields.get("dp")
    match = front[start:end]
    userspace = offloaded == "partial" or layer not in ("ovs", "tc", None) or "dp-extra-info:" in actions
    if " " in actions or userspace:
        actions = _without_remark(actions)
    if closing := _CLOSING.search(actions):
        actions = actions[: closing.start()]
    place, known_layer = _placement(offloaded, layer, default)
    port, chain = _IN_PORT.search(match), _CHAIN.search(match)
    return Flow(
        ufid=head[1].lower() if head and head[1] else None,
        in_port=port[1] if port else None,
        place=place,
        layer=known_layer,
        packets=int(packets) if packets else None,
        bytes=int(size) if size else None,
        chain=int(chain[1], 0) if chain else 0,
        match=match,
        actions=actions.rstrip(",.`*|\\\r") or None,
        userspace=userspace,
    )
