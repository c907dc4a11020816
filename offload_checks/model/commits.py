"""What a flow's ct actions leave with a connection, as its later packets come out of conntrack."""

from __future__ import annotations

import re
from collections.abc import Iterator

from offload_checks.model.headers import Bits
from offload_checks.model.packet_fields import Headers, overlaid, read_bits
from offload_checks.model.shape import CT_FLAGS, Shape
from ovs_flows.datapath import number, terms

# The first address and port of a range. An IPv6 address has brackets only if a port follows.
_NAT = re.compile(
    r"(src|dst)=(?:([0-9.]+)(?:-[0-9.]+)?|\[([0-9a-f:]+)\](?:-\[.*\])?|([0-9a-f:]+))(?::([0-9]+))?(?![0-9a-f:])"
)


def _calls(actions: str) -> Iterator[dict[str, str | None]]:
    return (dict(terms(term.arguments)) for term in Shape("", actions, later_stage=True).actions if term.name == "ct")


def translating_zones(actions: str) -> set[int]:
    return {number(call.get("zone")) or 0 for call in _calls(actions) if "nat" in call}


def commits(actions: str) -> Iterator[tuple[int, Headers]]:
    """Each zone, with the mark, the label and the translated address and port that its connection gets."""
    for call in _calls(actions):
        texts = {"ct_mark": call.get("mark"), "ct_label": call.get("label")}
        state = {}
        if nat := _NAT.match(call.get("nat") or ""):
            end, flag = nat[1], CT_FLAGS[f"{nat[1][0]}nat"]
            texts |= {f"nw_{end}": nat[2], f"ipv6_{end}": nat[3] or nat[4], f"tp_{end}": nat[5]}
            state["ct_state"] = Bits(flag, flag)
        given = {name: bits for name, text in texts.items() if text and (bits := read_bits(name, text))}
        yield number(call.get("zone")) or 0, overlaid(state, given)
