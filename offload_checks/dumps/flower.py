"""A flower filter, in the shape that `tc -j` gives it, as a Flow.

Its match and actions are put into OVS's datapath syntax, so that one set of rules judges both kinds of
dump. What OVS has no word for keeps tc's: `ingress(PORT)` hands a packet to the host's own stack.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from offload_checks.model.flows import Flow, Place, ufid_from_cookie
from ovs_flows.datapath import number

Record = dict[str, Any]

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
_TRANSPORTS = {6: "tcp", 17: "udp", 132: "sctp"}
_TUNNEL = {"enc_key_id": "tun_id", "enc_src_ip": "src", "enc_dst_ip": "dst", "enc_tos": "tos", "enc_dst_port": "tp_dst"}
_ENCAP = {"key_id": "tun_id", "src_ip": "src", "dst_ip": "dst", "ttl": "ttl", "dst_port": "tp_dst"}
_ARP = {"arp_sip": "sip", "arp_tip": "tip", "arp_op": "op", "arp_sha": "sha", "arp_tha": "tha"}
_TUNNEL_FLAGS = {"tundf": "df", "tuncsum": "csum", "tunoam": "oam"}
# The fields that pedit can change, by the offset of their 32-bit word.
_REWRITTEN = {
    "eth": {0: "dst", 4: "dst", 8: "src"},
    "ipv4": {0: "tos", 8: "ttl", 12: "src", 16: "dst"},
    "ipv6": {0: "tclass", 4: "hlimit"} | {offset: "src" if offset < 24 else "dst" for offset in range(8, 40, 4)},
    "tcp": {0: "dst"},
    "udp": {0: "dst"},
}
_HEX = re.compile(r"(?:0x)?([0-9a-f]{1,8})")
_COOKIE = re.compile(r"[0-9a-f]{32}")


def _record(value: object) -> Record:
    return value if isinstance(value, dict) else {}


def _records(value: object) -> list[Record]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _count(value: object) -> int | None:
    return number(str(value))


def _hex(value: object) -> int | None:
    found = _HEX.fullmatch(str(value).lower())
    return int(found[1], 16) if found else None


def _term(name: str, source: Record, fields: dict[str, str], *more: str) -> str:
    inner = [f"{field}={source[key]}" for key, field in fields.items() if source.get(key) is not None]
    return f"{name}({','.join(filter(None, [*inner, *more]))})" if inner or any(more) else ""


def _flags(value: object) -> dict[str, bool]:
    """`nofrag/firstfrag`, or the object that newer releases print."""
    if isinstance(value, dict):
        return {name: state is True for name, state in value.items()}
    return {flag.removeprefix("no"): not flag.startswith("no") for flag in re.findall(r"[a-z]+", str(value or ""))}


def _masked(keys: Record, name: str) -> str | None:
    """tc prints a mask in hex, mostly without saying so, and in JSON under a key of its own."""
    if name not in keys:
        return None
    value, _, mask = str(keys[name]).partition("/")
    bits = _hex(mask or keys.get(f"{name}_mask"))
    return value if bits is None else f"{value}/{bits:#x}"


def _network(keys: Record, eth_type: int | None) -> Iterator[str]:
    named = str(keys.get("ip_proto"))
    protocol = _PROTOCOLS.get(named) or _hex(named)
    flags = _flags(keys.get("ip_flags"))
    fragment = None
    if flags.get("frag") or flags.get("firstfrag"):
        fragment = {True: "first", False: "later", None: "yes"}[flags.get("firstfrag")]
    elif "frag" in flags:
        fragment = "no"
    name, tos, ttl = ("ipv6", "tclass", "hlimit") if eth_type == 0x86DD else ("ipv4", "tos", "ttl")
    fields = {"src_ip": "src", "dst_ip": "dst", "ip_proto": "proto", "ip_tos": tos, "ip_ttl": ttl, "frag": "frag"}
    yield _term(name, {**keys, "ip_proto": protocol, "frag": fragment}, fields)
    yield _term(_TRANSPORTS.get(protocol or 0, "udp"), keys, {"src_port": "src", "dst_port": "dst"})
    yield _term("icmpv6" if protocol == 58 else "icmp", keys, {"icmp_type": "type", "icmp_code": "code"})


def _match(protocol: object, keys: Record) -> Iterator[str]:
    keys = keys | {name: _masked(keys, name) for name in ("ip_tos", "ip_ttl", "enc_tos")}
    flags = "".join(
        "-+"[state] + _TUNNEL_FLAGS.get(flag, flag) for flag, state in _flags(keys.get("enc_flags")).items()
    )
    options = "geneve(...)" if any(name.startswith("geneve_opt") for name in keys) else ""
    yield _term("tunnel", keys, _TUNNEL, options, flags and f"flags({flags})")
    yield from (f"{name}({keys[name]})" for name in ("ct_state", "ct_zone", "ct_mark", "tcp_flags") if name in keys)
    yield _term("eth", keys, {"src_mac": "src", "dst_mac": "dst"})
    yield _term("vlan", keys, {"vlan_id": "vid", "vlan_prio": "pcp"})
    yield _term("vlan", keys, {"cvlan_id": "vid", "cvlan_prio": "pcp"})
    innermost = keys.get("cvlan_ethtype") or keys.get("vlan_ethtype") or keys.get("eth_type") or protocol
    named = str(innermost).lower().strip("[]")
    eth_type = _ETH_TYPES.get(named) or (_count(named) if str(innermost).startswith("[") else _hex(named))
    if eth_type:
        yield f"eth_type({eth_type:#06x})"
    yield _term("arp", keys, _ARP)
    yield _term("mpls", keys, {"mpls_label": "label", "mpls_bos": "bos"})
    yield from _network(keys, eth_type)


def _rewrites(keys: Iterable[Record]) -> str:
    headers: dict[str, dict[str, str]] = {}
    for key in keys:
        header = str(key.get("htype"))
        field = _REWRITTEN.get(header, {}).get(_count(key.get("offset")) or 0, "bytes")
        changed = ~(_hex(key.get("mask")) or 0)  # pedit's mask holds the bits to keep
        tos_bits = {"tos": changed >> 16 & 0xFF, "tclass": changed >> 20 & 0xFF}.get(field)
        headers.setdefault(header if header in _REWRITTEN else "packet", {})[field] = (
            "..." if tos_bits is None else f".../{tos_bits:#x}"
        )
    return ",".join(
        f"set({header}({','.join(f'{field}={value}' for field, value in fields.items())}))"
        for header, fields in headers.items()
    )


def _action(action: Record) -> str:
    kind = str(action.get("kind", "unknown"))
    control = _record(action.get("control_action"))
    match kind:
        case "mirred" if "to_dev" in action:
            return f"ingress({action['to_dev']})" if action.get("direction") == "ingress" else str(action["to_dev"])
        case "gact" if "chain" in control:
            return f"recirc({_count(control['chain']) or 0:#x})"
        case "gact":
            return {"drop": "drop", "trap": "trap()", "pipe": ""}.get(str(control.get("type")), "accept()")
        case "tunnel_key" if action.get("mode") == "set":
            # tc prints a GRE tunnel's port as 0 or not at all.
            fields = {**action, "dst_port": _count(action.get("dst_port")) or None}
            return (
                f"set({_term('tunnel', fields, _ENCAP, 'flags(csum)' if action.get('flag') == 'csum' else 'flags()')})"
            )
        case "tunnel_key" | "csum" | "skbedit":
            return "set(skb_mark(...))" if "mark" in action else ""
        case "pedit":
            return _rewrites(_records(action.get("keys"))) or "set(packet(...))"
        case "ct" if "clear" in str(action.get("action")):
            return "ct_clear"
        case "ct":
            commit = "commit" if "commit" in str(action.get("action")) else ""
            return _term("ct", action, {"zone": "zone", "helper": "helper"}, commit, "nat" * ("nat" in action)) or "ct"
        case "vlan" | "mpls":
            return f"{action.get(f'{kind}_action', 'modify')}_{kind}()"
        case "police":
            return "meter()"
    return f"{kind}()"


def _largest(stats: list[Record], name: str) -> int | None:
    return max((count for each in stats if (count := _count(each.get(name))) is not None), default=None)


def flower_flow(record: Record, device: str | None, egress: bool = False) -> Flow | None:
    """None for the line without a handle that heads each priority."""
    options = _record(record.get("options"))
    handle = _count(options.get("handle"))
    if handle is None:
        return None
    actions = _records(options.get("actions"))
    # Flows share a meter, and its counters with it.
    counted = [action for action in actions if action.get("kind") != "police"] or actions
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
    cookie = next((text for action in actions if _COOKIE.fullmatch(text := str(action.get("cookie")))), "")
    return Flow(
        ufid=ufid_from_cookie(bytes.fromhex(cookie)),
        in_port=str(record["dev"]) if "dev" in record else device,
        place=place,
        layer="tc",
        packets=packets,
        hardware_packets=hardware,
        bytes=_largest(stats, "bytes"),
        chain=_count(record.get("chain")) or 0,
        match=",".join(filter(None, _match(record.get("protocol"), _record(options.get("keys"))))),
        actions=",".join(filter(None, map(_action, actions))) or None,
        handle=handle,
        priority=_count(record.get("pref")),
        block=_count(record.get("block")),
        egress=egress,
        skip_hw=bool(options.get("skip_hw")),
    )
