"""A flower filter, in the shape that `tc -j` gives it, as a Flow.

Printed values are turned back into what the kernel gave to tc. From there a pasted filter takes the same way
into OVS's datapath syntax as one that was read over netlink.
"""

from __future__ import annotations

import ipaddress
import re
import sys
from collections.abc import Iterable
from typing import Any

from offload_checks.dumps import limits
from offload_checks.model.flows import Flow, Place, ufid_from_cookie
from offload_checks.model.policer import Policer
from offload_checks.tc import actions, keys, policers
from offload_checks.tc.fields import Field, Verbatim, address, mac, native_decimal, native_hexadecimal
from ovs_flows.datapath import number
from switchdev.netlink import attribute

Record = dict[str, Any]
CLASSIFIERS = ("flower", *policers.CLASSIFIERS)  # those whose filters are read

_ETH_TYPES = {
    "ip": 0x0800,
    "ipv4": 0x0800,
    "ipv6": 0x86DD,
    "arp": 0x0806,
    "rarp": 0x8035,
    "lldp": 0x88CC,
    "slow": 0x8809,
    "802.1q": 0x8100,
    "802.1ad": 0x88A8,
    "mpls_uc": 0x8847,
    "mpls_mc": 0x8848,
    "cfm": 0x8902,
}
_PROTOCOLS = {"icmp": 1, "igmp": 2, "tcp": 6, "udp": 17, "esp": 50, "ah": 51, "icmpv6": 58, "l2tp": 115, "sctp": 132}
_NAMED_NUMBERS = _ETH_TYPES | _PROTOCOLS | {"request": 1, "reply": 2}
_DECIMAL_MASKS = ("icmp_type", "icmp_code", "arp_op")  # tc prints the others in hex, mostly without saying so
_TUNNEL_OPTIONS = {"geneve": 1, "vxlan": 2, "erspan": 3}
_HEX = re.compile(r"(?:0x)?([0-9a-f]{1,8})")
_COOKIE = re.compile(r"[0-9a-f]{32}")


def _record(value: object) -> Record:
    return value if isinstance(value, dict) else {}


def _records(value: object) -> list[Record]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _count(value: object) -> int | None:
    return number(str(value))


def _hex(value: object) -> int:
    found = _HEX.fullmatch(str(value).lower())
    return int(found[1], 16) if found else 0


def _packed(field: Field, text: str, base: int) -> bytes:
    """Raises ValueError or OverflowError."""
    if field.spell is address:
        return ipaddress.ip_address(text).packed
    if field.spell is mac or field.size == 16:
        return bytes.fromhex(text.replace(":", ""))
    value = _NAMED_NUMBERS.get(text) or int(text, 16 if text.startswith("0x") else base)
    return value.to_bytes(field.size, sys.byteorder if field.spell in (native_decimal, native_hexadecimal) else "big")


def _packed_mask(field: Field, text: str) -> bytes:
    if field.spell in (address, mac) and text.isdecimal():
        return ((1 << 8 * field.size) - (1 << 8 * field.size - int(text))).to_bytes(field.size, "big")
    return _packed(field, text, 10 if field.printed in _DECIMAL_MASKS else 16)


def _attributes(fields: Iterable[Field], record: Record) -> dict[int, bytes]:
    found: dict[int, bytes] = {}
    for field in (field for field in fields if field.printed in record):
        value, _, mask = (whole := str(record[field.printed])).partition("/")
        if field.spell is address and (":" in value) != (field.size == 16):
            continue
        try:
            found[field.value] = _packed(field, value, 16 if field.printed == "ip_proto" else 10)
            if field.mask and (mask := mask or str(record.get(f"{field.printed}_mask", ""))):
                found[field.mask] = _packed_mask(field, mask)
        except (ValueError, OverflowError):
            found[field.value] = Verbatim(whole.encode(errors="replace"))
    return found


def _tunnel_options(record: Record) -> bytes:
    printed = {name.partition("_opt")[0] for name in record if "_opt" in name}
    return b"".join(attribute(kind, b"") for name, kind in _TUNNEL_OPTIONS.items() if name in printed)


def _eth_type(value: object) -> bytes:
    """tc prints a name, a number in hex, or a decimal one in brackets."""
    text = str(value).lower()
    found = _ETH_TYPES.get(text) or (_count(text.strip("[]")) if text.startswith("[") else _hex(text))
    return found.to_bytes(2, "big") if found and found <= 0xFFFF else b""


def _flags(value: object) -> dict[str, bool]:
    """From `nofrag/firstfrag`, from `+trk-new`, or from the object that newer releases print."""
    if isinstance(value, dict):
        return {name.removeprefix("tun"): state is True for name, state in value.items()}
    return {name: not off for off, name in re.findall(r"(-|no)?(?:tun)?([a-z]+)", str(value or ""))}


def _match(protocol: object, printed: Record) -> str:
    found = _attributes((*keys.FIELDS, *keys.TRANSPORT_FIELDS.get(str(printed.get("ip_proto")), ())), printed)
    innermost = printed.get("cvlan_ethtype") or printed.get("vlan_ethtype") or printed.get("eth_type") or protocol
    found[keys.ETH_TYPE], found[keys.VLAN_ETH_TYPE] = _eth_type(innermost), _eth_type(printed.get("vlan_ethtype"))
    found[keys.TUNNEL_OPTIONS] = _tunnel_options(printed)
    if "mpls" in printed:
        found[keys.MPLS_STACK] = b""
    flags = _flags(printed.get("ip_flags")) | _flags(printed.get("enc_flags")) | _flags(printed.get("ct_state"))
    return keys.match_text(found, flags, _eth_type(protocol))


def _verdict(printed: object) -> int:
    control = _record(printed)
    operand = _count(control.get("chain") or control.get("jump")) or 0
    return actions.VERDICTS.get(str(control.get("type")), actions.VERDICTS["pipe"]) | operand


def _options(kind: str, printed: Record) -> dict[int, bytes]:
    found = _attributes(actions.FIELDS.get(kind, ()), printed)
    if kind == "tunnel_key":
        found[actions.TUNNEL_OPTIONS] = _tunnel_options(printed)
        found[actions.NO_CHECKSUM] = bytes([printed.get("flag") != "csum"])
        if printed.get("nofrag"):
            found[actions.NO_FRAGMENTS] = b""
    elif kind == "ct":
        nat = ["nat", *str(printed["nat"]).split()] if "nat" in printed else []  # nat src addr FIRST-LAST
        words = [*str(printed.get("action")).split(), *nat]
        found[actions.CT_ACTION] = sum(actions.CT_FLAGS.get(word, 0) for word in set(words)).to_bytes(2, sys.byteorder)
        found[actions.CT_HELPER] = str(printed.get("helper", "")).split("-", 2)[-1].encode(errors="replace")
        found |= _attributes(actions.NAT_ADDRESS, {name: value.partition("-")[0] for name, value in zip(nat, nat[1:])})
    return found


def _action(printed: Record) -> actions.Action:
    kind = str(printed.get("kind", "unknown"))
    edits = [
        actions.Edit(str(key.get("htype")), _hex(key.get("mask")), _hex(key.get("val")), _count(key.get("offset")) or 0)
        for key in _records(printed.get("keys"))
    ]
    size = re.fullmatch(r"([0-9]{1,6})(K?)b", str(printed.get("mtu")))  # JSON leaves it out
    return actions.Action(
        kind,
        _options(kind, printed),
        "cookie" in printed,
        _verdict(printed.get("control_action")),
        str(printed.get("direction") or printed.get("mode") or printed.get(f"{kind}_action")),
        str(printed.get("to_dev", "")),
        edits,
        str(int(size[1]) << (10 if size[2] else 0)) if size else "...",
        _verdict(printed.get("conform_action", {"type": "pass"})),
    )


def _largest(stats: list[Record], name: str) -> int | None:
    return max((count for each in stats if (count := _count(each.get(name))) is not None), default=None)


def record_policer(record: Record, device: str | None) -> Policer | None:
    """Of a filter that is not flower's."""
    options = _record(record.get("options"))
    listed = list(map(_action, _records(options.get("actions"))))
    # police prints both verdicts under one key, of which a JSON tool keeps only that for packets within the rate.
    if _count(record.get("chain")) or any(each.verdict == actions.VERDICTS["continue"] for each in listed[:1]):
        return None
    port = str(record["dev"]) if "dev" in record else device
    protocol = int.from_bytes(_eth_type(record.get("protocol")) or b"", "big") or policers.EVERY_PROTOCOL
    flags = {name: bool(options.get(name)) for name in ("in_hw", "skip_sw")}
    return policers.policer(port, record["kind"], _count(record.get("pref")) or 0, protocol, listed, **flags)


def flower_flow(record: Record, device: str | None, egress: bool = False) -> Flow | None:
    """None for the line without a handle that heads each priority."""
    options = _record(record.get("options"))
    handle = _count(options.get("handle"))
    if handle is None:
        return None
    listed = _records(options.get("actions"))
    if sum(action.get("kind") == "police" for action in listed) > limits.MAX_DEPTH:  # each may nest the rest
        raise limits.too_deep()
    # Flows share a meter, and its counters with it.
    counted = [action for action in listed if action.get("kind") != "police" or "cookie" in action] or listed
    stats = [_record(action.get("stats")) for action in counted]
    packets, hardware = _largest(stats, "packets"), _largest(stats, "hw_packets")
    # tc leaves out a hardware count of zero. in_hw_count is as old as that count, so it tells zero from unsupported.
    if hardware is None and packets is not None and "in_hw_count" in options:
        hardware = 0
    place: Place = "unknown"
    if options.get("in_hw"):
        place = "hardware"
    elif options.get("not_in_hw") or options.get("skip_hw"):
        place = "software"
    elif options.get("skip_sw"):  # an old tc prints no in_hw, but the kernel keeps such a filter only if a NIC took it
        place = "hardware"
    cookie = next((text for action in listed if _COOKIE.fullmatch(text := str(action.get("cookie")))), "")
    port, chain = str(record["dev"]) if "dev" in record else device, _count(record.get("chain")) or 0
    return Flow(
        ufid=ufid_from_cookie(bytes.fromhex(cookie)),
        in_port=port,
        place=place,
        layer="tc",
        packets=packets,
        hardware_packets=hardware,
        bytes=_largest(stats, "bytes"),
        chain=chain,
        match=keys.located(_match(record.get("protocol"), _record(options.get("keys"))), chain, port),
        actions=actions.actions_text(list(map(_action, listed))) if listed else None,
        handle=handle,
        priority=_count(record.get("pref")),
        block=_count(record.get("block")),
        egress=egress,
        skip_hw=bool(options.get("skip_hw")),
    )
