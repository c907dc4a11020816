"""A datapath flow's actions. The numbers are OVS_ACTION_ATTR_* of linux/openvswitch.h. Raises Unreadable."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from offload_checks.datapath.keys import term
from offload_checks.datapath.values import Unreadable, flags, known, listed, mpls_label, u16, u32, unpacked, vlan_tag
from offload_checks.tc.fields import address, joined, mac, masked, native_hexadecimal
from switchdev.netlink import text

Ports = Mapping[int, str]  # by their number in the datapath

_SLOW_PATHS = ("cfm", "bfd", "lacp", "stp", "lldp", "action", "match")
_HASHES = ("l4", "sym_l4")
_DIRECTIONS = {1: ",ingress", 2: ",egress"}
_NAT_FLAGS = {7: "persistent", 8: "hash", 9: "random"}


def actions_text(actions: bytes, ports: Ports) -> str:
    texts = []
    for kind, value in listed(actions):
        if kind not in _ACTIONS:
            raise Unreadable(f"action {kind}")
        texts.append(_ACTIONS[kind](value, ports))
    return ",".join(texts) or "drop"


def _port(number: int, ports: Ports) -> str:
    return ports.get(number) or str(number)


def _hex(number: int) -> str:
    return hex(number) if number else "0"


def _set(value: bytes, with_mask: bool) -> str:
    keys = list(listed(value))
    if len(keys) != 1:
        raise Unreadable(f"an action that sets {len(keys)} keys")
    kind, data = keys[0]
    half = len(data) // 2
    return f"set({term(kind, data[:half], data[half:], wildcards=False) if with_mask else term(kind, data, None)})"


def _push_vlan(value: bytes, _: Ports) -> str:
    protocol, tci = unpacked("!HH", value)
    return f"push_vlan({'' if protocol == 0x8100 else f'tpid={protocol:#06x},'}{vlan_tag(tci)})"


def _mpls(name: str, value: bytes) -> str:
    entry, protocol = unpacked("!IH2x", value)
    return f"{name}({mpls_label(entry)},eth_type={protocol:#x})"


def _hash(value: bytes, _: Ports) -> str:
    algorithm, basis = unpacked("=II", value)
    if algorithm >= len(_HASHES):
        raise Unreadable(f"the hash {algorithm}")
    return f"hash({_HASHES[algorithm]}({basis}))"


def _sample(value: bytes, ports: Ports) -> str:
    parts = known(value, (1, 2), "sample")
    return (
        f"sample(sample={100 * u32(parts.get(1)) / 0xFFFFFFFF:.1f}%,actions({actions_text(parts.get(2, b''), ports)}))"
    )


def _length_check(value: bytes, ports: Ports) -> str:
    parts = known(value, (1, 2, 3), "check_pkt_len")
    longer, others = (actions_text(parts.get(branch, b""), ports) for branch in (2, 3))
    return f"check_pkt_len(size={u16(parts.get(1))},gt({longer}),le({others}))"


def _userspace(value: bytes, ports: Ports) -> str:
    parts = known(value, (1, 2, 3, 4), "userspace")
    inner = joined(
        f"pid={u32(parts.get(1))}",
        _upcall(parts[2], ports) if 2 in parts else "",
        "actions" if 4 in parts else "",
        f"tunnel_out_port={_port(u32(parts[3]), ports)}" if 3 in parts else "",
    )
    return f"userspace({inner})"


def _upcall(cookie: bytes, ports: Ports) -> str:
    """The kernel only carries this. It is ovs-vswitchd's `struct user_action_cookie`, as it has been since 2.9."""
    kind, rest = unpacked("=H22x24s", cookie)
    if kind == 1:
        tci, output = unpacked("=2s2xI16x", rest)
        return f"sFlow(vid={int.from_bytes(tci, 'big') & 0xFFF},pcp={tci[0] >> 5},output={output})"
    if kind == 2:
        return f"slow_path({flags(_SLOW_PATHS, u32(rest[4:8]), separator=',')})"
    if kind == 3:
        probability, collectors, domain, point, port, direction = unpacked("=H2x5I", rest)
        return (
            f"flow_sample(probability={probability},collector_set_id={collectors},obs_domain_id={domain},"
            f"obs_point_id={point},output_port={_port(port, ports)}{_DIRECTIONS.get(direction, '')})"
        )
    if kind == 4:
        return f"ipfix(output_port={_port(u32(rest[:4]), ports)})"
    if kind == 5:
        silent, continued, reason, chain, rule, controller, longest = unpacked("=??HI8sHH4x", rest)
        return (
            f"controller(reason={reason},dont_send={silent:d},continuation={continued:d},recirc_id={chain},"
            f"rule_cookie={_hex(int.from_bytes(rule, 'big'))},controller_id={controller},max_len={longest})"
        )
    raise Unreadable(f"upcall {kind}")


def _conntrack(value: bytes, _: Ports) -> str:
    parts = known(value, range(1, 10), "ct")  # Open vSwitch does not print 8, which says what events are reported
    zone = u16(parts[2]) if 2 in parts else 0
    inner = joined(
        "commit" if 1 in parts else "",
        "force_commit" if 7 in parts else "",
        f"zone={zone}" if zone else "",
        "mark={}/{}".format(*map(_hex, unpacked("=II", parts[3]))) if 3 in parts else "",
        f"label={masked(native_hexadecimal, *unpacked('16s16s', parts[4]))}" if 4 in parts else "",
        f"helper={text(parts[5])}" if 5 in parts else "",
        f"timeout={text(parts[9])}" if 9 in parts else "",
        _nat(parts[6]) if 6 in parts else "",
    )
    return f"ct({inner})" if inner else "ct"


def _nat(value: bytes) -> str:
    parts = known(value, range(1, 10), "nat")
    if not parts:
        return "nat"
    if (1 in parts) == (2 in parts) or (3 not in parts and parts.keys() & {4, 5, 6}):
        raise Unreadable("a NAT without its side or its address")
    ports = [u16(parts[kind]) for kind in (5, 6) if kind in parts]
    bracketed = any(ports[:1]) and len(parts.get(3, b"")) == 16
    addresses = (address(parts[kind]) for kind in (3, 4) if kind == 3 in parts or any(parts.get(kind, b"")))
    target = "-".join(f"[{each}]" if bracketed else each for each in dict.fromkeys(addresses))
    if any(ports[:1]):
        target += ":" + "-".join(map(str, dict.fromkeys(filter(None, ports))))
    side = ("src" if 1 in parts else "dst") + (target and f"={target}")
    return f"nat({joined(side, *(name for kind, name in _NAT_FLAGS.items() if kind in parts))})"


_ACTIONS: dict[int, Callable[[bytes, Ports], str]] = {
    1: lambda value, ports: _port(u32(value), ports),
    2: _userspace,
    3: lambda value, _: _set(value, with_mask=False),
    4: _push_vlan,
    5: lambda *_: "pop_vlan",
    6: _sample,
    7: lambda value, _: f"recirc({_hex(u32(value))})",
    8: _hash,
    9: lambda value, _: _mpls("push_mpls", value),
    10: lambda value, _: f"pop_mpls(eth_type={unpacked('!H', value)[0]:#x})",
    11: lambda value, _: _set(value, with_mask=True),
    12: _conntrack,
    13: lambda value, _: f"trunc({u32(value)})",
    14: lambda value, _: "push_eth(src={},dst={})".format(*map(mac, unpacked("6s6s", value))),
    15: lambda *_: "pop_eth",
    16: lambda *_: "ct_clear",
    19: lambda value, _: f"meter({u32(value)})",
    20: lambda value, ports: f"clone({actions_text(value, ports)})",
    21: _length_check,
    22: lambda value, _: _mpls("add_mpls", value),
    24: lambda *_: "drop",
}
