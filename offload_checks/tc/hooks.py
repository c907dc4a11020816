"""The places where filters hang, each named once."""

from __future__ import annotations

import struct
from collections.abc import Container, Iterable, Mapping

from offload_checks.model.host import Qdisc
from offload_checks.model.sample import Hook
from offload_checks.tc.layout import TCA_CHAIN, TCA_KIND, TCMSG
from switchdev.netlink import Damaged, attribute, attributes, number

_INGRESS_BLOCK, _EGRESS_BLOCK = 13, 14
_INGRESS, _EGRESS = 0xFFFFFFF2, 0xFFFFFFF3
_BLOCK_INDEX = -1  # in place of an interface index, says that the parent is a block


def address(hook: Hook, chain: int | None = None, priority: int = 0, handle: int = 0) -> bytes:
    """The head of a request for all of a hook's filters, for those of one chain, or for one filter."""
    index, parent = hook.index, _EGRESS if hook.egress else _INGRESS
    if hook.block is not None:
        index, parent = _BLOCK_INDEX, hook.block
    head = TCMSG.pack(0, index, handle, parent, priority << 16)
    return head if chain is None else head + attribute(TCA_CHAIN, struct.pack("=I", chain))


def decode_qdiscs(messages: Iterable[bytes]) -> dict[int, Qdisc]:
    """The ingress and clsact qdiscs, by interface index. Raises Damaged."""
    qdiscs = {}
    for message in messages:
        if len(message) < TCMSG.size:
            raise Damaged("cut-off qdisc")
        found = attributes(message, TCMSG.size)
        kind = found.get(TCA_KIND, b"").rstrip(b"\0")
        if kind in (b"ingress", b"clsact"):
            blocks = (number(found.get(key, b"")) or None for key in (_INGRESS_BLOCK, _EGRESS_BLOCK))
            qdiscs[TCMSG.unpack_from(message)[1]] = Qdisc(kind.decode(), *blocks)
    return qdiscs


def find_hooks(qdiscs: Mapping[str, Qdisc], indexes: Mapping[str, int], ovs_ports: Container[str | None]) -> list[Hook]:
    hooks, blocks = [], set()
    for name in sorted(qdiscs, key=lambda name: (name not in ovs_ports, name)):
        qdisc = qdiscs[name]
        # Asked for egress, an ingress qdisc answers with its ingress filters again.
        sides = [(False, qdisc.ingress_block)] + [(True, qdisc.egress_block)] * (qdisc.kind == "clsact")
        for egress, block in sides:
            if block is None or block not in blocks:
                blocks.add(block)
                hooks.append(Hook(name, indexes[name], egress, block))
    return hooks
