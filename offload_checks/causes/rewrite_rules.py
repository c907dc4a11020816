"""Header rewrites that mlx5 refuses."""

import ipaddress
from collections.abc import Iterator
from contextlib import suppress

from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue
from offload_checks.model.shape import ICMP, ICMPV6, TCP, UDP, UDPLITE, Rewrite
from ovs_flows.datapath import mask, number

_ECN, _EVERY_BIT = 3, -1
_REWRITE_WITH_CT = (6, 4, 0)
# The NIC writes a MAC as two fields, and an IPv6 address as four. Each is (shift, width).
_PIECES = {"eth": ((16, 32), (0, 16)), "ipv6": ((96, 32), (64, 32), (32, 32), (0, 32))}
_USUAL_MOST_FIELDS = 16


def _bits(value: str) -> int:
    """The mask of an address or a number."""
    written = value.partition("/")[2]
    if not written:
        return _EVERY_BIT
    with suppress(ValueError):
        if written.count(":") == 5 and "::" not in written:
            return int(written.replace(":", ""), 16)
        if "." in written or ":" in written:
            return int(ipaddress.ip_address(written))
    return number(written) or 0


def _pieces(rewrite: Rewrite) -> Iterator[tuple[int, bool]]:
    """The mask of each field of the NIC that is written, and whether that is the whole of OVS's field."""
    for name, value in rewrite.fields.items():
        layout = _PIECES.get(rewrite.header, ()) if name in ("src", "dst") else ()
        for shift, width in layout or ((0, 32),):
            if bits := _bits(value) >> shift & (1 << width) - 1:
                yield bits, not layout


def while_parsing(subject: Subject) -> Iterator[Clue]:
    """The driver merges all rewrites of a hardware table into one, wherever the outputs stand between them."""
    protocol = subject.shape.protocol
    written: dict[tuple[int, str, str], int] = {}
    for rewrite in subject.shape.rewrites:
        for name, value in rewrite.fields.items():
            field = rewrite.table, rewrite.header, name
            if written.get(field, 0) & _bits(value):
                yield Clue("nic-rewrite", f"{rewrite.header}({name}=...) is set twice", case="twice")
            written[field] = written.get(field, 0) | _bits(value)
        if rewrite.header in ("ipv4", "ipv6") and protocol in (ICMPV6, UDPLITE):
            checksum = "icmpv6" if protocol == ICMPV6 else "udplite"
            yield Clue("nic-rewrite", f"{rewrite.term} needs an {checksum} checksum")


def after_parsing(subject: Subject) -> Iterator[Clue]:
    shape = subject.shape
    for rewrite in shape.rewrites:
        fields, term = rewrite.fields, rewrite.term
        ip = rewrite.header in ("ipv4", "ipv6")
        for bits, whole in _pieces(rewrite):
            if "0" in f"{bits:b}".strip("0"):
                # The driver skips a piece that already has its value, and a shape has no values.
                yield Clue("nic-rewrite", f"{term} sets scattered bits", "certain" if whole else "likely")
        if ip and mask(fields.get("tos") or fields.get("tclass"), 0xFF) & _ECN:
            yield Clue("nic-rewrite", f"{term} sets the ECN bits")
        if ip and fields.keys() - {"ttl", "hlimit"} and shape.protocol not in (None, TCP, UDP, ICMP):
            yield Clue("nic-rewrite", f"{term} with proto={shape.protocol}")
        if rewrite.header != "eth" and fields.keys() & {"src", "dst"}:
            yield from _with_conntrack(subject, rewrite)
    count = sum(1 for rewrite in shape.rewrites for _ in _pieces(rewrite))
    if count > _USUAL_MOST_FIELDS:
        yield Clue("nic-rewrite", f"it rewrites {count} of the NIC's fields, and the firmware has a limit", "likely")


def _with_conntrack(subject: Subject, rewrite: Rewrite) -> Iterator[Clue]:
    shape = subject.shape
    if not (needed := subject.driver_may_predate(_REWRITE_WITH_CT)):
        return
    if "ct" in shape.names:
        yield Clue("rewrite-before-ct", f"{rewrite.term} with ct(...) needs {needed}", "likely")
    elif "+trk" in shape.ct_state and not shape.ct_state & {"+est", "+rpl"} and "ct_clear" not in shape.names:
        yield Clue("rewrite-before-ct", f"{rewrite.term} with ct_state(+trk) needs {needed}", "likely")
