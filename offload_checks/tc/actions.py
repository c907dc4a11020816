"""A flower filter's actions, as those of the datapath flow that Open vSwitch made it from.

The numbers are those of linux/tc_act/*.h. Steps that OVS adds by itself, such as checksums, have no text.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from offload_checks.tc.fields import (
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
_OK, _SHOT, _TRAP, _JUMP, _GOTO_CHAIN, _OPERAND = 0, 2, 8, 1, 2, (1 << 28) - 1
_COMMIT, _FORCE, _CLEAR, _NAT, _NAT_SOURCE, _NAT_DESTINATION = 1, 2, 4, 8, 16, 32
_POLICE_RESULT = 5

_ENCAPSULATION: tuple[tuple[str, Spelling, int], ...] = (
    ("src", address, 3),
    ("dst", address, 4),
    ("ipv6_src", address, 5),
    ("ipv6_dst", address, 6),
    ("tos", hexadecimal, 12),
    ("ttl", decimal, 13),
    ("tp_dst", decimal, 9),
)
_TUNNEL_ID, _NO_CHECKSUM, _TUNNEL_OPTIONS, _NO_FRAGMENTS = 7, 10, 11, 14

_EDIT = struct.Struct("=4s4sI12x")  # the bits to keep, the value, the offset
_FIRST_EDIT, _EDITED_HEADERS, _EDITED_HEADER, _LONGEST_HEADER = 24, 5, 6, 40
_PORTS = (("src", decimal, 0, 16), ("dst", decimal, 16, 16))
# Each field's first bit and width.
_HEADERS: dict[int, tuple[str, tuple[tuple[str, Spelling, int, int], ...]]] = {
    1: ("eth", (("src", mac, 48, 48), ("dst", mac, 0, 48))),
    2: (
        "ipv4",
        (("src", address, 96, 32), ("dst", address, 128, 32), ("tos", hexadecimal, 8, 8), ("ttl", decimal, 64, 8)),
    ),
    3: (
        "ipv6",
        (
            ("src", address, 64, 128),
            ("dst", address, 192, 128),
            ("tclass", hexadecimal, 4, 8),
            ("hlimit", decimal, 56, 8),
        ),
    ),
    4: ("tcp", _PORTS),
    5: ("udp", _PORTS),
}


@dataclass(frozen=True)
class _Action:
    kind: str
    options: dict[int, bytes]
    has_cookie: bool

    @property
    def parameters(self) -> bytes:
        return self.options.get(_PARAMETERS.get(self.kind, 2), b"")

    def word(self, offset: int) -> int:
        return number(self.parameters[offset : offset + 4])

    @property
    def verdict(self) -> int:
        return self.word(4 if self.kind == "police" else 8)

    def field(self, name: str, spell: Spelling, value: int, mask: int | None = None) -> str:
        """Nothing when it is absent or zero."""
        found = self.options.get(value, b"")
        bits = self.options.get(mask) if mask else None
        return f"{name}={masked(spell, found, bits)}" if any(found) or any(bits or b"") else ""


def actions_text(listed: bytes, port_name: Callable[[int], str]) -> str:
    found = (attributes(listed[start:end]) for _, start, end in spans(listed, 0, len(listed)))
    actions = [
        _Action(text(each.get(ACT_KIND, b"")), attributes(each.get(ACT_OPTIONS, b"")), ACT_COOKIE in each)
        for each in found
    ]
    return joined(*_sequence(actions, port_name))


def bookkeeping(kind: str, option: int, start: int) -> tuple[Span, ...]:
    """The parts of an action's option that differ between filters which do the same: times, index and references."""
    if option == _TIMES.get(kind, 1):
        return ((start, start + 32),)
    if option == _PARAMETERS.get(kind, 2):
        references = start + (44 if kind == "police" else 12)
        return (start, start + 4), (references, references + 8)
    return ()


def _sequence(actions: Sequence[_Action], port_name: Callable[[int], str]) -> Iterator[str]:
    position = 0
    while position < len(actions):
        action = actions[position]
        position += 1
        if action.kind != "police" or not action.has_cookie:
            yield _action(action, port_name)
            continue
        # A length check. Short packets jump over the actions for long ones, whose last jumps over theirs or stops.
        result = number(action.options.get(_POLICE_RESULT, b""))
        long = actions[position:][: _skipped(result)]
        position += len(long)
        short = actions[position:][: _skipped((long[-1] if long else action).verdict)]
        position += len(short)
        branches = (joined(*_sequence(branch, port_name)) or "drop" for branch in (long, short))
        yield "check_pkt_len(size={},gt({}),le({}))".format(action.word(16), *branches)


def _skipped(verdict: int) -> int | None:
    """How many of the actions that follow are passed over. None: all."""
    if verdict >> 28 == _JUMP:
        return verdict & _OPERAND
    return 0 if verdict == 3 else None  # TC_ACT_PIPE


def _action(action: _Action, port_name: Callable[[int], str]) -> str:
    operation = action.word(20)
    match action.kind:
        case "mirred":
            return port_name(action.word(24))
        case "gact" if action.verdict >> 28 == _GOTO_CHAIN:
            return f"recirc({action.verdict & _OPERAND:#x})"
        case "gact":
            return {_OK: "accept()", _SHOT: "drop", _TRAP: "trap()"}.get(action.verdict, "")
        case "tunnel_key":
            return _encapsulation(action) if operation == 1 else ""
        case "pedit":
            return joined(*_rewrites(action)) or "set(packet(...))"
        case "ct":
            return _conntrack(action)
        case "vlan" if operation == 1:
            return "pop_vlan"
        case "vlan":
            tag = f"vid={number(action.options.get(3, b''))},pcp={number(action.options.get(6, b''))}"
            return f"{'push' if operation == 2 else 'modify'}_vlan({tag})"
        case "mpls":
            fields = joined(action.field("label", native_decimal, 5), action.field("eth_type", hexadecimal, 4))
            return {1: "pop_mpls({})", 2: "push_mpls({})"}.get(operation, "set(mpls({}))").format(fields)
        case "police":
            return "meter(...)"
        case "csum" | "skbedit":
            return ""
    return f"{action.kind}()"


def _encapsulation(action: _Action) -> str:
    options = action.options
    flags = {"df": _NO_FRAGMENTS in options, "csum": options.get(_NO_CHECKSUM) == b"\0", "key": _TUNNEL_ID in options}
    header = joined(
        f"tun_id={hexadecimal(options[_TUNNEL_ID])}" if _TUNNEL_ID in options else "",
        *(action.field(*field) for field in _ENCAPSULATION),
        tunnel_options(options.get(_TUNNEL_OPTIONS, b"")),
        f"flags({'|'.join(flag for flag, is_set in flags.items() if is_set)})",
    )
    return f"set(tunnel({header}))"


def _conntrack(action: _Action) -> str:
    flags = number(action.options.get(3, b""))
    if flags & _CLEAR:
        return "ct_clear"
    side = "src" if flags & _NAT_SOURCE else "dst" if flags & _NAT_DESTINATION else None
    translation = side and (action.field(side, address, 9) or action.field(side, address, 11) or side)
    parts = joined(
        "force_commit" if flags & _FORCE else "commit" if flags & _COMMIT else "",
        action.field("zone", native_decimal, 4),
        action.field("mark", native_hexadecimal, 5, 6),
        action.field("label", native_hexadecimal, 7, 8),
        action.field("helper", text, 16),
        f"nat({translation})" if translation else "nat" if flags & _NAT else "",
    )
    return term("ct", parts) or "ct"


def _rewrites(action: _Action) -> Iterator[str]:
    """pedit changes 32 bits at a time, so its edits are first laid over a blank header."""
    edits = action.parameters[_FIRST_EDIT:]
    kinds = (
        number(attributes(each).get(1, b"")) for each in every(action.options.get(_EDITED_HEADERS, b""), _EDITED_HEADER)
    )
    headers: dict[int, tuple[int, int]] = {}
    for kind, (kept, value, offset) in zip(kinds, _EDIT.iter_unpack(edits[: len(edits) // 24 * 24]), strict=False):
        if kind in _HEADERS and offset + 4 <= _LONGEST_HEADER:
            shift, (values, masks) = 8 * (_LONGEST_HEADER - 4 - offset), headers.get(kind, (0, 0))
            changed = ~int.from_bytes(kept) & 0xFFFFFFFF
            headers[kind] = values | (int.from_bytes(value) & changed) << shift, masks | changed << shift
    for kind, (values, masks) in headers.items():
        name, fields = _HEADERS[kind]
        parts = (
            f"{field}={masked(spell, _bits(values, first, width), mask)}"
            for field, spell, first, width in fields
            if any(mask := _bits(masks, first, width))
        )
        yield term("set", term(name, *parts))


def _bits(header: int, first: int, width: int) -> bytes:
    return (header >> 8 * _LONGEST_HEADER - first - width & (1 << width) - 1).to_bytes(width // 8)
