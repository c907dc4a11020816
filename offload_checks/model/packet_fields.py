"""Packets and matches as numbers, between OpenFlow's syntax, in which OVS traces, and that of the datapath.

Fields have their OpenFlow names. As elsewhere in the model, what can't be read is left out and nothing fails.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable, Iterator, Mapping

from offload_checks.model.headers import Bits, mac_number
from offload_checks.model.shape import CT_FLAGS, ICMP, ICMPV6, IPV4, IPV6, SCTP, TCP, UDP, match_fields
from ovs_flows.datapath import split, terms

Options = Mapping[int, tuple[int, int, int]]  # the class, type and length of the Geneve option in each tun_metadata
Headers = dict[str, Bits]

ARP, RARP, MPLS, MPLS_MULTICAST, DOT1Q = 0x0806, 0x8035, 0x8847, 0x8848, 0x8100
TAGGED, _VID, _PCP = 0x1000, 0x0FFF, 0xE000
TUNNEL_FLAGS = {"oam": 1, "df": 2, "csum": 4, "key": 8}
TCP_FLAGS = {name: 1 << bit for bit, name in enumerate(("fin", "syn", "rst", "psh", "ack", "urg", "ece", "cwr", "ns"))}
_FLAGS = {"ct_state": CT_FLAGS, "tun_flags": TUNNEL_FLAGS, "tcp_flags": TCP_FLAGS}
_FRAGMENTS = {"no": Bits(0, 3), "first": Bits(1, 3), "later": Bits(3, 3), "yes": Bits(1, 1), "not_later": Bits(0, 2)}
_WIDTHS = {
    name: width
    for width, names in {
        1: "mpls_bos",
        2: "nw_frag",
        3: "mpls_tc",
        4: "tun_flags",
        8: "ct_state ct_nw_proto nw_proto nw_tos nw_ttl icmp_type icmp_code mpls_ttl arp_op "
        "tun_tos tun_ttl tun_gbp_flags",
        12: "tcp_flags",
        16: "ct_zone ct_tp_src ct_tp_dst dl_type tp_src tp_dst tun_gbp_id vlan_tci vlan_tci1 tpid tpid1",
        20: "ipv6_label mpls_label",
        32: "pkt_mark skb_priority dp_hash recirc_id ct_mark ct_nw_src ct_nw_dst nw_src nw_dst arp_spa arp_tpa "
        "tun_src tun_dst packet_type mpls_lse1 nsh_spi",
        48: "dl_src dl_dst arp_sha arp_tha nd_sll nd_tll",
        64: "tun_id",
        128: "ct_label ct_ipv6_src ct_ipv6_dst ipv6_src ipv6_dst nd_target tun_ipv6_src tun_ipv6_dst",
    }.items()
    for name in names.split()
}
_ADDRESS = re.compile(r"(?:nw|ipv6|tun)_(?:src|dst)$|arp_[st]pa|nd_target")
_HEX = re.compile(r"ct_(?:zone|label)|.*_(?:mark|tos|id|hash|priority)|ipv6_label|tcp_flags|mpls_lse1")
_SHORTHANDS = {
    **{name: (kind, None) for name, kind in (("ip", IPV4), ("ipv6", IPV6), ("arp", ARP), ("rarp", RARP))},
    **{name: (kind, None) for name, kind in (("mpls", MPLS), ("mplsm", MPLS_MULTICAST))},
    **{name: (IPV4, protocol) for name, protocol in (("tcp", TCP), ("udp", UDP), ("sctp", SCTP), ("icmp", ICMP))},
    **{name: (IPV6, protocol) for name, protocol in (("tcp6", TCP), ("udp6", UDP), ("sctp6", SCTP), ("icmp6", ICMPV6))},
}
# Names for a part of another field: that field, the part's mask, and its shift.
_PARTS = {
    "nw_tos": ("nw_tos", 0xFC, 0),
    "nw_ecn": ("nw_tos", 3, 0),
    **{f"dl_vlan{inner}": (f"vlan_tci{inner}", _VID, 0) for inner in ("", "1")},
    **{f"dl_vlan_pcp{inner}": (f"vlan_tci{inner}", _PCP, 13) for inner in ("", "1")},
}
_PORTS = "src=tp_src dst=tp_dst"
_TUPLE = "proto=ct_nw_proto tp_src=ct_tp_src tp_dst=ct_tp_dst"
# Each key of the datapath, with the name of each of its fields there and here.
_KEYS = {
    key: dict(pair.split("=") for pair in pairs.split())
    for key, pairs in {
        **{key: f"={key}" for key in ("recirc_id", "dp_hash", "skb_priority", "ct_state", "ct_zone", "ct_mark")},
        "ct_label": "=ct_label",
        "skb_mark": "=pkt_mark",
        "ct_tuple4": f"src=ct_nw_src dst=ct_nw_dst {_TUPLE}",
        "ct_tuple6": f"src=ct_ipv6_src dst=ct_ipv6_dst {_TUPLE}",
        "tunnel": "tun_id=tun_id src=tun_src dst=tun_dst ipv6_src=tun_ipv6_src ipv6_dst=tun_ipv6_dst tos=tun_tos "
        "ttl=tun_ttl flags=tun_flags",
        "gbp": "id=tun_gbp_id flags=tun_gbp_flags",
        "eth": "src=dl_src dst=dl_dst",
        "eth_type": "=dl_type",
        "ipv4": "src=nw_src dst=nw_dst proto=nw_proto tos=nw_tos ttl=nw_ttl frag=nw_frag",
        "ipv6": "src=ipv6_src dst=ipv6_dst label=ipv6_label proto=nw_proto tclass=nw_tos hlimit=nw_ttl frag=nw_frag",
        "arp": "sip=arp_spa tip=arp_tpa op=arp_op sha=arp_sha tha=arp_tha",
        "mpls": "label=mpls_label tc=mpls_tc ttl=mpls_ttl bos=mpls_bos lse1=mpls_lse1",
        "nsh": "spi=nsh_spi",
        **dict.fromkeys(("tcp", "udp", "sctp"), _PORTS),
        **dict.fromkeys(("icmp", "icmpv6"), "type=icmp_type code=icmp_code"),
        "tcp_flags": "=tcp_flags",
        "nd": "target=nd_target sll=nd_sll tll=nd_tll",
    }.items()
}
_METADATA = ("dp_hash", "skb_priority", "skb_mark", "ct_state", "ct_zone", "ct_mark", "ct_label")
_NETWORK = {IPV4: "ipv4", IPV6: "ipv6", ARP: "arp", RARP: "arp", MPLS: "mpls", MPLS_MULTICAST: "mpls", 0x894F: "nsh"}
_TRANSPORT = {TCP: ("tcp", "tcp_flags"), UDP: ("udp",), SCTP: ("sctp",), ICMP: ("icmp",), ICMPV6: ("icmpv6",)}
_OPTION = re.compile(r"\{class=(\w+)[^,]*,type=(\w+)[^,]*,(?:crit,)?len=([0-9]+)[^,]*,(\w+(?:/\w+)?)\}")
_OPTION_FIELD = re.compile(r"tun_metadata([0-9]{1,2})")


def exact(name: str, value: int) -> Bits:
    return Bits(value, (1 << _WIDTHS[name]) - 1)


def value_of(headers: Headers, name: str) -> int:
    return headers[name].value if name in headers else 0


def protocol_of(packet: Headers) -> int | None:
    """A trace has 0 where none was given."""
    return value_of(packet, "nw_proto") or None if value_of(packet, "dl_type") in (IPV4, IPV6) else None


def overlaid(under: Headers, over: Headers) -> Headers:
    """Every bit of `over`, and the other bits of `under`."""
    merged = dict(under)
    for name, (value, mask) in over.items():
        old = merged.get(name, Bits(0, 0))
        merged[name] = Bits(old.value & ~mask | value & mask, old.mask | mask)
    return merged


def overlap(one: Headers, other: Headers) -> bool:
    """Whether some packet matches both."""
    return all(bits.overlaps(other[name]) for name, bits in one.items() if name in other)


def covers(wide: Headers, narrow: Headers) -> bool:
    """Whether every packet that matches `narrow` matches `wide`."""
    return all(narrow.get(name, Bits(0, 0)).within(bits) for name, bits in wide.items())


def _integer(text: str) -> int:
    if (mac := mac_number(text)) is not None:
        return mac
    if "." in text or ":" in text:
        return int(ipaddress.ip_address(text))
    return int(text, 16 if text.startswith("0x") else 10)


def read_bits(name: str, text: str) -> Bits | None:
    value, _, mask = text.partition("/")
    if name == "nw_frag":
        return _FRAGMENTS.get(value)
    if name in _FLAGS and not value[:1].isdigit():
        signed = [(sign, _FLAGS[name].get(flag, 0)) for sign, flag in re.findall(r"([-+]?)([a-z]+)", text)]
        bits = exact(name, sum({bit for sign, bit in signed if sign != "-"}))
        return bits._replace(mask=sum({bit for _, bit in signed})) if text.startswith(("+", "-")) else bits
    try:
        integer = _integer(value)
        # No field tells the length of an option but the bridge's map, so a value's own length has to do.
        whole = (1 << _WIDTHS.get(name, max(-(-integer.bit_length() // 32), 1) * 32)) - 1
        if mask.isdigit() and _ADDRESS.search(name):
            return Bits(integer, whole & ~(whole >> int(mask)))
        return Bits(integer, _integer(mask) & (whole if name in _WIDTHS else -1) if mask else whole)
    except ValueError:
        return None


def _openflow_term(name: str, text: str) -> Iterator[tuple[str, Bits | None]]:
    if name in _SHORTHANDS:
        kind, protocol = _SHORTHANDS[name]
        yield "dl_type", exact("dl_type", kind)
        yield "nw_proto", None if protocol is None else exact("nw_proto", protocol)
    elif name in _PARTS and text.isdecimal() and len(text) < 6:
        field, mask, shift = _PARTS[name]
        present = TAGGED * name.startswith("dl_")
        yield field, Bits(int(text) << shift | present, mask | present)
    elif name == "packet_type" and (kind_of := re.fullmatch(r"\(1,(0x[0-9a-f]{1,4})\)", text)):
        yield name, exact(name, 1 << 16 | int(kind_of[1], 16))
    elif name == "tun_tos":  # OVS prints it in hexadecimal, without a prefix
        yield name, read_bits(name, f"0x{text}")
    elif name.startswith("nsh_"):  # no field of NSH is offloaded, so any one stands for all
        yield "nsh_spi", exact("nsh_spi", 0)
    elif name in _WIDTHS or _OPTION_FIELD.fullmatch(name):
        yield name, read_bits(name, text)


def from_openflow(text: str) -> Headers:
    """Reads what OVS prints. Registers and the input port are left out."""
    headers: Headers = {}
    for term in split(text):
        name, _, value = term.strip().partition("=")
        headers = overlaid(headers, {field: bits for field, bits in _openflow_term(name, value) if bits and bits.mask})
    return headers


def from_datapath(match: str, options: Options) -> Headers:
    fields = match_fields(match)
    gbp = match_fields(fields.get("tunnel.vxlan", ""))
    found: dict[str, Bits | None] = {}
    for dotted, text in (fields | gbp).items():
        key, _, field = dotted.partition(".")
        if name := _KEYS.get(key, {}).get(field):
            found[name] = read_bits(name, text)
    for *option, data in _OPTION.findall(fields.get("tunnel.geneve", "")):
        for index in (index for index, each in options.items() if each == tuple(map(_integer, option))):
            found[f"tun_metadata{index}"] = read_bits("tun_metadata", data)
    if fields.get("packet_type.ns") == "1" and (kind := read_bits("dl_type", fields.get("packet_type.id", ""))):
        found |= {"packet_type": exact("packet_type", 1 << 16 | kind.value), "dl_type": kind}
    for inner, tag, tpid in zip(("", "1"), ("vlan", "cvlan"), re.findall(r"eth_type\((\w+)\),vlan", match)):
        vid, pcp = (read_bits("vlan_tci", fields.get(f"{tag}.{name}", "")) or Bits(0, 0) for name in ("vid", "pcp"))
        tci = Bits(TAGGED | vid.value | pcp.value << 13, TAGGED | vid.mask & _VID | pcp.mask << 13 & _PCP)
        found |= {f"tpid{inner}": read_bits("tpid", tpid), f"vlan_tci{inner}": tci}
    # A flow always tells whether its packets have a tag.
    found.setdefault("vlan_tci1" if "vlan_tci" in found else "vlan_tci", exact("vlan_tci", 0))
    return overlaid({}, {name: bits for name, bits in found.items() if bits and bits.mask})


def _formatter(name: str) -> Callable[[int], str]:
    if _ADDRESS.search(name):
        return lambda value: str((ipaddress.IPv4Address if _WIDTHS[name] == 32 else ipaddress.IPv6Address)(value))
    if _WIDTHS[name] == 48:
        return lambda value: value.to_bytes(6, "big").hex(":")
    if name == "dl_type":
        return "0x{:04x}".format
    return (lambda value: f"{value:#x}" if value else "0") if _HEX.fullmatch(name) else str


def _text(name: str, bits: Bits) -> str:
    whole = exact(name, 0).mask
    if name == "nw_frag":
        return {0: "no", 1: "first"}.get(bits.value, "later")
    if name in ("tun_flags", "ct_state"):
        signs = ("-+"[bool(bits.value & bit)] + flag for flag, bit in _FLAGS[name].items() if bits.mask & bit)
        return "".join(signs)
    write = _formatter(name)
    mask = write(bits.mask) if write is not str else f"{bits.mask:#x}"
    return write(bits.value & whole) + (f"/{mask}" if bits.mask != whole else "")


def _key(key: str, headers: Headers, *more: str) -> list[str]:
    parts = [
        f"flags({text})" if name == "tun_flags" else f"{field}={text}".removeprefix("=")
        for field, name in _KEYS[key].items()
        if name in headers and (text := _text(name, headers[name]))
    ]
    return [f"{key}({','.join([*parts, *more])})"] if parts else []


def _tunnel(headers: Headers, options: Options) -> list[str]:
    geneve = ""
    for name, (value, mask) in headers.items():
        if field := _OPTION_FIELD.fullmatch(name):
            known = options.get(int(field[1]))
            length = known[2] if known else -(-mask.bit_length() // 32) * 4
            head = f"class={known[0]:#x},type={known[1]:#x}," if known else ""
            data = f"{value:#x}" + f"/{mask:#x}" * (mask != (1 << 8 * length) - 1)
            geneve += f"{{{head}len={length},{data}}}"
    more = [*(f"vxlan({each})" for each in _key("gbp", headers)), *[f"geneve({geneve})"] * bool(geneve)]
    return _key("tunnel", headers, *more) if headers.keys() & {"tun_dst", "tun_ipv6_dst"} else []


def _above_ethernet(headers: Headers, packet: Headers) -> list[str]:
    network = _NETWORK.get(value_of(packet, "dl_type"))
    keys = [network] if network else []
    if network in ("ipv4", "ipv6") and value_of(packet, "nw_frag") < 2:
        keys += _TRANSPORT.get(value_of(packet, "nw_proto"), ())
        keys += ["nd"] * ("icmpv6" in keys and value_of(packet, "icmp_type") in (135, 136))
    return [text for key in keys for text in _key(key, headers) or ["arp()"] * (key == "arp")]


def _ethernet(headers: Headers, packet: Headers) -> list[str]:
    inside = [*_key("eth_type", headers), *_above_ethernet(headers, packet)]
    if kind := value_of(packet, "packet_type"):
        return [f"packet_type(ns=1,id={kind & 0xFFFF:#x})", *inside]
    for inner in ("1", ""):
        if value_of(packet, f"vlan_tci{inner}") & TAGGED:
            tag = [f"eth_type({value_of(packet, f'tpid{inner}') or DOT1Q:#06x})"]
            if tci := headers.get(f"vlan_tci{inner}"):
                vid = f"{tci.value & _VID}" + f"/{tci.mask & _VID:#x}" * (tci.mask & _VID != _VID)
                pcp = f"{tci.value >> 13}" + f"/{tci.mask >> 13:#x}" * (tci.mask & _PCP != _PCP)
                tag.append(f"vlan(vid={vid},pcp={pcp})")
            inside = [*tag, f"encap({','.join(inside)})"]
    return [*_key("eth", headers), *inside]


def to_datapath(headers: Headers, packet: Headers, in_port: str, options: Options) -> str:
    """Write a match, or a whole packet. `packet` is one that it matches, and tells which headers there are."""
    tracked = "ct_tuple6" if value_of(packet, "dl_type") == IPV6 else "ct_tuple4"
    keys = [
        *_key("recirc_id", headers),
        *_tunnel(headers, options),
        f"in_port({in_port})",
        *(text for key in (*_METADATA, tracked) for text in _key(key, headers)),
        *_ethernet(headers, packet),
    ]
    return ",".join(keys)


def in_port_of(text: str) -> str | None:
    """Of a packet or a match in OpenFlow's syntax."""
    return next(((value or "").strip('"') for name, value in terms(text) if name == "in_port"), None)
