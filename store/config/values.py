"""Checks for single config values. Each returns the value in its one spelling, or raises ValueError."""

from __future__ import annotations

import difflib
import ipaddress
import re
from collections.abc import Callable, Iterable, Mapping

PCI_ADDRESS = re.compile(r"(?:pci/)?(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[01][0-9a-f]\.[0-7])")
MAC_ADDRESS = re.compile(r"[0-9a-f]{2}([:-])(?:[0-9a-f]{2}\1){4}[0-9a-f]{2}|(?:[0-9a-f]{4}\.){2}[0-9a-f]{4}")
# What every tool from udev to ovs-ofctl takes without quoting.
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
NAME_LENGTH = 15
ALTNAME_LENGTH = 127
OFFLOADED_BOND_MODES = ("active-backup", "balance-xor", "802.3ad")


def suggest(word: str, choices: Iterable[str], otherwise: str) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f"Did you mean {close[0]!r}?" if close else otherwise


def one_of(*choices: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if (word := text.strip().lower()) in choices:
            return word
        raise ValueError(f"{text!r} is not one of {', '.join(choices)}. {suggest(word, choices, 'Use one of them.')}")

    return check


def within(low: float, high: float) -> Callable[[float], float]:
    def check(number: float) -> float:
        if not low <= number <= high:
            raise ValueError(f"{number} is out of range. Use {low} to {high}.")
        return number

    return check


def format_version(number: int) -> int:
    if number != 1:
        raise ValueError(f"this inhw reads version 1, not {number}. Upgrade inhw, or write version = 1.")
    return number


def name(text: str) -> str:
    text = text.strip()
    if not NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not an interface name. Use letters, digits, '_', '-' and '.', such as \"br0\".")
    if len(text) > NAME_LENGTH:
        raise ValueError(f"{text!r} has {len(text)} characters. Shorten it to {NAME_LENGTH}, the kernel's limit.")
    return text


def device(text: str) -> str:
    text = text.strip()
    if found := PCI_ADDRESS.fullmatch(text.lower()):
        return f"{found[1] or '0000'}:{found[2]}"
    if not NAME.fullmatch(text) or len(text) > ALTNAME_LENGTH:
        raise ValueError(
            f'{text!r} is neither a PCI address such as "0000:03:00.0" nor an interface name. `inhw init` lists both.'
        )
    return text


def mac(text: str) -> str:
    if not MAC_ADDRESS.fullmatch(text.strip().lower()):
        raise ValueError(f'{text!r} is not a MAC address. Write six bytes, such as "02:00:00:00:00:10".')
    raw = bytes.fromhex(re.sub(r"[:.-]", "", text.strip()))
    if raw[0] & 1 or not any(raw):
        raise ValueError(f"{text!r} is a multicast or zero address. Use a unicast one: start it with 02.")
    return raw.hex(":")


def address(text: str) -> str:
    try:
        parsed = ipaddress.ip_interface(text.strip())
    except ValueError:
        raise ValueError(f'{text!r} is not an IP address. Write it like "198.51.100.1/24".') from None
    if "/" not in text:
        example = f"{parsed.ip}/{24 if parsed.version == 4 else 64}"
        raise ValueError(f'{text!r} has no prefix length. Add it, such as "{example}".')
    host(str(parsed.ip))
    return str(parsed)


def host(text: str, role: str = "a tunnel endpoint") -> str:
    try:
        parsed = ipaddress.ip_address(text.strip())
    except ValueError:
        raise ValueError(f'{text!r} is not an IP address. Write it without a prefix, like "198.51.100.2".') from None
    if parsed.is_multicast or parsed.is_unspecified or "%" in text:
        raise ValueError(f"{text!r} can't be {role}. Use a unicast address without a zone.")
    return str(parsed)


def gateway(text: str) -> str:
    return host(text, "a gateway")


def network(text: str) -> str:
    if text.strip().lower() == "default":
        return "default"
    try:
        parsed = ipaddress.ip_interface(text.strip())
    except ValueError:
        raise ValueError(f'{text!r} is not a network. Write it like "198.51.101.0/24", or "default".') from None
    if parsed.ip != parsed.network.network_address or "%" in text:
        raise ValueError(f'{text!r} is an address within a network. Did you mean "{parsed.network}"?')
    return str(parsed.network)


def external_ids(table: Mapping[str, object]) -> dict[str, str]:
    """Open vSwitch stores only text, so a number or a truth value becomes the text that ovs-vsctl would store."""
    for key, value in table.items():
        if key == "inhw" or key.startswith("inhw-"):
            raise ValueError(f"{key!r} is one of inhw's own marks. Choose another key.")
        if not isinstance(value, (str, int)):
            raise ValueError(f"{key!r} is {value!r}. Put the value in double quotes, and a key that has a dot too.")
        if not key or not f"{key}{value}".isprintable():
            raise ValueError(f"{key!r} = {value!r} has an empty key or a control character. Remove it.")
    return {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in table.items()}


def host_or_flow(text: str) -> str:
    return "flow" if text.strip().lower() == "flow" else host(text)


def tunnel_key(value: int | str) -> int | str:
    if isinstance(value, int):
        return value
    if value.strip().lower() == "flow":
        return "flow"
    try:
        return int(value, 0)
    except ValueError:
        raise ValueError(f'{value!r} is not a tunnel key. Write a number such as 5001, or "flow".') from None


def bond_mode(text: str) -> str:
    if (word := text.strip().lower()) in ("balance-rr", "broadcast", "balance-tlb", "balance-alb"):
        raise ValueError(f"the NIC can't offload a {word} bond. Use one of {', '.join(OFFLOADED_BOND_MODES)}.")
    return one_of(*OFFLOADED_BOND_MODES)("802.3ad" if word == "lacp" else word)


def listen(text: str) -> str:
    found = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9.-]*):([0-9]{1,5})", text.strip())
    if not found or not 0 < int(found[2]) < 65536:
        raise ValueError(f'{text!r} is not an address and a port. Write it like "127.0.0.1:9947" or "[::1]:9947".')
    return found[0]


def path(text: str) -> str:
    if not text.startswith("/") or "\0" in text:
        raise ValueError(f"{text!r} is not an absolute path. Start it with '/'.")
    return text


def argument(value: str) -> str:
    if not value or not value.isprintable():
        raise ValueError(f"found {value!r}. Write the program and each argument as printable text of its own.")
    return value
