"""The traffic that `--match` describes, in the words of ovs-ofctl or of tcpdump."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from light import record, regex
from offload_checks.model.headers import Bits, Headers, mac_number
from offload_checks.model.shape import IPV4, IPV6, PROTOCOL_NAMES, SCTP, TCP, UDP
from ovs_flows.datapath import number

_PROTOCOLS = {name: protocol for protocol, name in PROTOCOL_NAMES.items()} | {"icmp6": 58}
_ETH_TYPES = {"ip": IPV4, "ip4": IPV4, "ipv4": IPV4, "ip6": IPV6, "ipv6": IPV6, "arp": 0x0806}
_KEY = regex(r"(?:(dl|eth|nw|ip|ipv6|tp|tcp|udp|sctp)_)?(src|dst)")
_ENDPOINT = regex(r"(?:([0-9]+\.[0-9.]+)|\[([0-9a-f:.]+)\]):([0-9]+)")
_KINDS = {"dl": "mac", "eth": "mac", "nw": "ip", "ip": "ip", "ipv6": "ip", "tp": "port", "host": "ip", "net": "ip"}
_WANTED = {"ip": "an address or a network", "mac": "a MAC address", "port": "a port from 0 to 65535"}
_EXAMPLE = "Write it like `tcp,dst=192.0.2.0/24,port=443`."
_EVERY_BIT = 0xFFFF


class BadMatch(ValueError):
    """The message is for the operator."""


class _Term(NamedTuple):
    fields: tuple[str, ...]  # any one of them will do
    bits: Bits
    eth_types: tuple[int, ...] = ()  # of the packets that have such a field, as is the next
    protocols: tuple[int, ...] = ()

    def holds(self, stages: Sequence[Headers]) -> bool:
        for name, allowed in (("eth_type", self.eth_types), ("proto", self.protocols)):
            for bits in (stage[name] for stage in stages if allowed and name in stage):
                if not any(bits.overlaps(Bits(value, _EVERY_BIT)) for value in allowed):
                    return False
        for name in self.fields:
            matched = [stage[name] for stage in stages if name in stage]
            # A stage may translate the field, so one that names this very value outweighs the others.
            if all(bits.overlaps(self.bits) for bits in matched) or any(bits.within(self.bits) for bits in matched):
                return True
        return False


@record
class TrafficMatch:
    text: str
    terms: tuple[_Term, ...]

    def may_pass(self, stages: Sequence[Headers]) -> bool:
        """Whether some of this traffic can take these stages. One that ignores a field lets any value through."""
        return all(term.holds(stages) for term in self.terms)


def parse_match(text: str) -> TrafficMatch:
    """Raises BadMatch."""
    words = [word for word in re.split(r"[\s,=]+", text.lower()) if word not in ("", "and")]
    if not words:
        raise BadMatch(f"it is empty. {_EXAMPLE}")
    terms = tuple(_terms(iter(words)))
    for name in ("proto", "eth_type"):
        if len({term.bits for term in terms if term.fields == (name,)}) > 1:
            raise BadMatch(f"{text!r} names two protocols, and a packet has one. All of its terms must hold.")
    return TrafficMatch(text, terms)


def _terms(words: Iterator[str]) -> Iterator[_Term]:
    for word in words:
        if word in _PROTOCOLS:
            yield _protocol(word)
        elif word in ("tcp6", "udp6", "sctp6"):
            yield from _terms(iter([word[:-1], "ipv6"]))
        elif word in ("or", "not", "in_port"):
            hint = "Use --port." if word == "in_port" else "All terms must hold, so give one kind of traffic at a time."
            raise BadMatch(f"{word!r} is not supported. {hint}")
        elif word in ("ether", "eth"):
            continue  # as in tcpdump's `ether dst`; a MAC address is known by its form
        elif word in _ETH_TYPES:
            yield _Term(("eth_type",), Bits(_ETH_TYPES[word], _EVERY_BIT))
        elif word in ("proto", "nw_proto", "ip_proto"):
            yield _protocol(_value_of(word, words))
        elif word in ("port", "host", "net"):
            yield _field(_value_of(word, words), _KINDS.get(word, word), ("src", "dst"))
        elif word in ("sport", "dport"):
            yield _field(_value_of(word, words), "port", ("src" if word == "sport" else "dst",))
        elif key := _KEY.fullmatch(word):
            layer, value = key[1], _value_of(word, words)
            if layer in _PROTOCOLS:
                yield _protocol(layer)
                layer = "tp"
            elif value in ("port", "host", "net"):
                layer, value = value, _value_of(value, words)
            yield from _fields(value, layer and _KINDS.get(layer, layer), (key[2],))
        else:
            yield from _fields(word, None, ("src", "dst"))


def _value_of(key: str, words: Iterator[str]) -> str:
    if (value := next(words, None)) is None:
        raise BadMatch(f"{key} has no value. {_EXAMPLE}")
    return value


def _protocol(word: str) -> _Term:
    protocol = _PROTOCOLS.get(word, _whole_number(word))
    if protocol is None or protocol > 0xFF:
        raise BadMatch(f"{word!r} is no protocol. Give one of {', '.join(_PROTOCOLS)}, or a number up to 255.")
    return _Term(("proto",), Bits(protocol, 0xFF), (IPV4, IPV6))


def _whole_number(word: str) -> int | None:
    return None if "/" in word else number(word)


def _fields(value: str, kind: str | None, sides: tuple[str, ...]) -> list[_Term]:
    if kind is None and (found := _ENDPOINT.fullmatch(value)):
        return [_field(found[1] or found[2], "ip", sides), _field(found[3], "port", sides)]
    return [_field(value, kind, sides)]


def _field(value: str, kind: str | None, sides: tuple[str, ...]) -> _Term:
    """Without a `kind`, the value's own form tells."""

    def fields(layer: str) -> tuple[str, ...]:
        return tuple(f"{layer}.{side}" for side in sides)

    if kind in (None, "mac") and (mac := mac_number(value)) is not None:
        return _Term(fields("mac"), Bits(mac, (1 << 48) - 1))
    if kind in (None, "port") and (port := _whole_number(value)) is not None and port <= _EVERY_BIT:
        return _Term(fields("port"), Bits(port, _EVERY_BIT), (IPV4, IPV6), (TCP, UDP, SCTP))
    if kind in (None, "ip") and (network := _network(value)):
        bits = Bits(int(network.network_address), int(network.netmask))
        return _Term(fields("ip"), bits, (IPV4 if network.version == 4 else IPV6,))
    raise BadMatch(f"{value!r} is not {_WANTED[kind] if kind else 'an address, a protocol or a port'}. {_EXAMPLE}")


def _network(value: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(value, strict=False)
    except ValueError:
        return None
