"""A flower filter's actions, as those of the datapath flow that Open vSwitch made it from.

The numbers are those of linux/tc_act/*.h. Steps that OVS adds by itself, such as checksums, have no text.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from offload_checks.tc.fields import (
    Attributes,
    Field,
    Spelling,
    address,
    decimal,
    hexadecimal,
    joined,
    mac,
    masked,
    native_decimal,
    native_hexadecimal,
    term,
    tunnel_options,
)
from offload_checks.tc.layout import ACT_COOKIE, ACT_KIND, ACT_OPTIONS, Span
from switchdev.netlink import attributes, every, number, spans, text

_PARAMETERS = {"ct": 1, "csum": 1, "police": 1, "pedit": 4}  # the attribute of each kind's struct; otherwise 2
_TIMES = {"ct": 2, "csum": 2, "police": 6}  # ... and of when it was last used; otherwise 1
VERDICTS = {"pass": 0, "drop": 2, "pipe": 3, "stolen": 4, "trap": 8, "jump": 1 << 28, "goto": 2 << 28}
VERDICTS["continue"] = 0xFFFFFFFF  # -1
_OPERAND = (1 << 28) - 1  # a jump's target or a goto's chain, in the low bits of its verdict
CT_FLAGS = {"commit": 1, "force": 2, "clear": 4, "nat": 8, "src": 16, "dst": 32}
CT_ACTION, CT_HELPER, NO_CHECKSUM, TUNNEL_OPTIONS, NO_FRAGMENTS = 3, 16, 10, 11, 14
_POLICE_RESULT, _TUNNEL_ID = 5, 7
_UNSET = ("0", "0/0", "0.0.0.0", "::")
# By the number in an action's struct, in the words of the tc program.
_OPERATIONS = {
    "mirred": {1: "egress", 2: "egress", 3: "ingress", 4: "ingress"},
    "tunnel_key": {1: "set"},
    "vlan": {1: "pop", 2: "push"},
    "mpls": {1: "pop", 2: "push"},
}
FIELDS = {
    "tunnel_key": (
        Field("tun_id", "key_id", hexadecimal, 4, _TUNNEL_ID),
        Field("src", "src_ip", address, 4, 3),
        Field("dst", "dst_ip", address, 4, 4),
        Field("ipv6_src", "src_ip", address, 16, 5),
        Field("ipv6_dst", "dst_ip", address, 16, 6),
        Field("tos", "tos", hexadecimal, 1, 12),
        Field("ttl", "ttl", decimal, 1, 13),
        Field("tp_dst", "dst_port", decimal, 2, 9),
    ),
    "ct": (
        Field("zone", "zone", native_decimal, 2, 4),
        Field("mark", "mark", native_hexadecimal, 4, 5, 6),
        Field("label", "label", native_hexadecimal, 16, 7, 8),
    ),
    "vlan": (Field("vid", "id", native_decimal, 2, 3), Field("pcp", "priority", decimal, 1, 6)),
    "mpls": (Field("label", "label", native_decimal, 4, 5), Field("eth_type", "protocol", hexadecimal, 2, 4)),
    "skbedit": (Field("mark", "mark", native_hexadecimal, 4, 5),),
}
NAT_ADDRESS = Field("", "addr", address, 4, 9), Field("", "addr", address, 16, 11)

_EDIT = struct.Struct("=4s4sI12x")  # the bits to keep, the value, the offset
_FIRST_EDIT, _EDITED_HEADERS, _EDITED_HEADER, _LONGEST_HEADER = 24, 5, 6, 40
_PORTS = (("src", decimal, 0, 16), ("dst", decimal, 16, 16))
# Each field's first bit and width.
_HEADERS: dict[str, tuple[tuple[str, Spelling, int, int], ...]] = {
    "eth": (("src", mac, 48, 48), ("dst", mac, 0, 48)),
    "ipv4": (("src", address, 96, 32), ("dst", address, 128, 32), ("tos", hexadecimal, 8, 8), ("ttl", decimal, 64, 8)),
    "ipv6": (
        ("src", address, 64, 128),
        ("dst", address, 192, 128),
        ("tclass", hexadecimal, 4, 8),
        ("hlimit", decimal, 56, 8),
    ),
    "tcp": _PORTS,
    "udp": _PORTS,
}
_HEADER_TYPES = dict(enumerate(_HEADERS, 1))


class Edit(NamedTuple):
    """What pedit does to one 32-bit word of a header."""

    header: str
    kept: int  # the bits that it leaves alone
    value: int
    offset: int


class Action(NamedTuple):
    """One tc action, whether netlink gave it or the tc program printed it."""

    kind: str
    options: Attributes
    has_cookie: bool
    verdict: int
    operation: str | None
    port: str = ""  # of mirred
    edits: Sequence[Edit] = ()
    mtu: str = "..."  # of police, as is the next
    conforming_verdict: int = 0


def decode_actions(listed: bytes, port_name: Callable[[int], str]) -> list[Action]:
    return [_decode(attributes(listed[start:end]), port_name) for _, start, end in spans(listed, 0, len(listed))]


def _decode(found: Attributes, port_name: Callable[[int], str]) -> Action:
    kind, options = text(found.get(ACT_KIND, b"")), attributes(found.get(ACT_OPTIONS, b""))
    parameters = options.get(_PARAMETERS.get(kind, 2), b"")

    def word(offset: int) -> int:
        return number(parameters[offset : offset + 4])

    action = Action(kind, options, ACT_COOKIE in found, word(8), _OPERATIONS.get(kind, {}).get(word(20)))
    if kind == "police":
        result = number(options.get(_POLICE_RESULT, b""))
        return action._replace(verdict=word(4), mtu=str(word(16)), conforming_verdict=result)
    if kind == "pedit":
        return action._replace(edits=list(_edits(options, parameters[_FIRST_EDIT:])))
    return action._replace(port=port_name(word(24))) if kind == "mirred" else action


def _edits(options: Attributes, packed: bytes) -> Iterator[Edit]:
    headers = every(options.get(_EDITED_HEADERS, b""), _EDITED_HEADER)
    edits = _EDIT.iter_unpack(packed[: len(packed) // _EDIT.size * _EDIT.size])
    for header, (kept, value, offset) in zip(headers, edits):
        name = _HEADER_TYPES.get(number(attributes(header).get(1, b"")), "")
        yield Edit(name, int.from_bytes(kept, "big"), int.from_bytes(value, "big"), offset)


def bookkeeping(kind: str, option: int, start: int) -> tuple[Span, ...]:
    """The parts of an action's option that differ between filters which do the same: times, index and references."""
    if option == _TIMES.get(kind, 1):
        return ((start, start + 32),)
    if option == _PARAMETERS.get(kind, 2):
        references = start + (44 if kind == "police" else 12)
        return (start, start + 4), (references, references + 8)
    return ()


def actions_text(actions: Sequence[Action]) -> str:
    return joined(*_sequence(actions, 0, len(actions)))


def _sequence(actions: Sequence[Action], position: int, end: int) -> Iterator[str]:
    while position < end:
        action = actions[position]
        position += 1
        if action.kind != "police" or not action.has_cookie:
            yield _action(action)
            continue
        # A length check. Short packets jump over the actions for long ones, whose last jumps over theirs or stops.
        long, short = position, _next(action.conforming_verdict, position, end)
        position = _next(actions[short - 1].verdict, short, end)
        branches = (joined(*_sequence(actions, *span)) or "drop" for span in ((long, short), (short, position)))
        yield "check_pkt_len(size={},gt({}),le({}))".format(action.mtu, *branches)


def _next(verdict: int, following: int, end: int) -> int:
    """Where a packet goes on after a verdict. The kernel counts a jump from the filter's first action."""
    if verdict & ~_OPERAND == VERDICTS["jump"]:
        return min(max(verdict & _OPERAND, following), end)
    return following if verdict == VERDICTS["pipe"] else end


def _action(action: Action) -> str:
    kind, operation = action.kind, action.operation
    if kind == "mirred" and operation == "ingress":  # OVS has no word for this: the packet goes to the host's own stack
        return f"ingress({action.port})"
    if kind == "mirred" and operation == "egress":
        return action.port
    if kind == "gact" and action.verdict & ~_OPERAND == VERDICTS["goto"]:
        return f"recirc({action.verdict & _OPERAND:#x})"
    if kind == "gact":
        texts = {VERDICTS["pass"]: "accept()", VERDICTS["drop"]: "drop", VERDICTS["trap"]: "trap()"}
        return texts.get(action.verdict, "")
    if kind == "tunnel_key" and operation == "set":
        return _encapsulation(action)
    if kind == "pedit":
        return joined(*_rewrites(action.edits)) or "set(packet(...))"
    if kind == "ct":
        return _conntrack(action)
    if kind == "vlan" and operation == "pop":
        return "pop_vlan"
    if kind == "vlan":
        tag = (f"{field.name}={field.read(action.options) or 0}" for field in FIELDS["vlan"])
        return term("push_vlan" if operation == "push" else "modify_vlan", *tag)
    if kind == "mpls" and operation in ("pop", "push"):
        return f"{action.operation}_mpls({_fields(action)})"
    if kind == "mpls":
        return f"set(mpls({_fields(action)}))"
    if kind == "police":
        return "meter(...)"
    if kind == "skbedit":
        return term("set", term("skb_mark", FIELDS["skbedit"][0].read(action.options)))
    if kind in ("csum", "tunnel_key"):
        return ""
    return f"{action.kind}()"


def _fields(action: Action) -> str:
    """The kernel reports zero for a field that was never set. Only a tunnel's id is absent then."""
    values = ((field.name, field.read(action.options)) for field in FIELDS[action.kind])
    return joined(*(f"{name}={value}" for name, value in values if value and (value not in _UNSET or name == "tun_id")))


def _encapsulation(action: Action) -> str:
    options = action.options
    flags = {"df": NO_FRAGMENTS in options, "csum": options.get(NO_CHECKSUM) == b"\0", "key": _TUNNEL_ID in options}
    header = joined(
        _fields(action),
        tunnel_options(options.get(TUNNEL_OPTIONS, b"")),
        f"flags({'|'.join(flag for flag, is_set in flags.items() if is_set)})",
    )
    return f"set(tunnel({header}))"


def _conntrack(action: Action) -> str:
    options = action.options
    flags = {name for name, bit in CT_FLAGS.items() if number(options.get(CT_ACTION, b"")) & bit}
    if "clear" in flags:
        return "ct_clear"
    side = next((side for side in ("src", "dst") if side in flags), "")
    translated = joined(*(value for field in NAT_ADDRESS if (value := field.read(options)) not in _UNSET))
    parts = joined(
        "force_commit" if "force" in flags else "commit" * ("commit" in flags),
        _fields(action),
        f"helper={text(options[CT_HELPER])}" if options.get(CT_HELPER) else "",
        term("nat", f"{side}={translated}" if side and translated else side) or "nat" * ("nat" in flags),
    )
    return term("ct", parts) or "ct"


def _rewrites(edits: Sequence[Edit]) -> Iterator[str]:
    """pedit changes 32 bits at a time, so its edits are first laid over a blank header."""
    headers: dict[str, tuple[int, int]] = {}
    for name, kept, value, offset in edits:
        if name in _HEADERS and offset + 4 <= _LONGEST_HEADER:
            shift, (values, masks) = 8 * (_LONGEST_HEADER - 4 - offset), headers.get(name, (0, 0))
            changed = ~kept & 0xFFFFFFFF
            headers[name] = values | (value & changed) << shift, masks | changed << shift
    for name, (values, masks) in headers.items():
        parts = (
            f"{field}={masked(spell, _bits(values, first, width), mask)}"
            for field, spell, first, width in _HEADERS[name]
            if any(mask := _bits(masks, first, width))
        )
        yield term("set", term(name, *parts))


def _bits(header: int, first: int, width: int) -> bytes:
    return (header >> 8 * _LONGEST_HEADER - first - width & (1 << width) - 1).to_bytes(width // 8, "big")
