"""The syntax of a datapath flow's match and actions, as `dpctl/dump-flows` prints them.

Nothing here fails: text from a paste may be cut off anywhere, and newer releases add names.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from light import regex

_PUNCTUATION = regex(r"[(){},]")
_NUMBER = regex(r"0x[0-9a-fA-F]{1,32}|[0-9]{1,20}")
_LONGEST_QUOTE = 60


class Term(NamedTuple):
    """`name(arguments)`, `name=arguments`, or a bare name such as a port."""

    name: str
    arguments: str | None = None

    def __str__(self) -> str:
        if self.arguments is None:
            return self.name[:_LONGEST_QUOTE]
        whole = f"{self.name}({self.arguments})"
        return whole if len(whole) <= _LONGEST_QUOTE else f"{self.name[:_LONGEST_QUOTE]}(...)"


def split(text: str) -> list[str]:
    """Split at the commas that no bracket encloses."""
    if "(" not in text and "{" not in text:
        return text.split(",")
    parts = []
    depth = start = 0
    for found in _PUNCTUATION.finditer(text):
        char = found[0]
        if char in "({":
            depth += 1
        elif char != ",":
            depth = max(depth - 1, 0)
        elif depth == 0:
            parts.append(text[start : found.start()])
            start = found.end()
    parts.append(text[start:])
    return parts


def terms(text: str | None) -> list[Term]:
    return [_term(part) for part in map(str.strip, split(text or "")) if part]


def _term(text: str) -> Term:
    name, bracket, rest = text.partition("(")
    if "=" in name:
        name, _, value = text.partition("=")
        return Term(name, value)
    return Term(name, rest.removesuffix(")") if bracket else None)


def is_wildcard(value: str) -> bool:
    """Whether a field matches everything: its mask is zero, however the field spells zero."""
    _, slash, mask = value.rpartition("/")
    return not mask.strip("0x.: )}") if slash else not value


def number(text: str | None) -> int | None:
    """The value of `17` or `0x11/0xff`, without its mask."""
    value = (text or "").partition("/")[0]
    if not _NUMBER.fullmatch(value):
        return None
    return int(value, 16 if value.startswith("0x") else 10)


def mask(text: str | None, full: int) -> int:
    """The mask of a numeric field: `full` when it has none, and 0 when the field is absent."""
    if text is None:
        return 0
    _, slash, written = text.partition("/")
    return number(written) or 0 if slash else full


def depth(text: str) -> int:
    """How deeply the brackets nest."""
    level = deepest = 0
    for char in re.findall(r"[()]", text):
        level = level + 1 if char == "(" else max(level - 1, 0)
        deepest = max(deepest, level)
    return deepest
