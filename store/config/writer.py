"""A config's tables as TOML, without the keys that have their defaults."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
COMMENT_COLUMN = 32


def table_lines(heading: str, table: Any, comments: Mapping[str, str] | None = None) -> Iterator[str]:
    """`heading` is the table's, such as "[[nic]]". `comments` go after the values of their keys."""
    yield heading
    for key, value in _given(table).items():
        if isinstance(value, tuple) and dataclasses.is_dataclass(value[0]):
            yield from (f"{key} = [", *(f"    {_spell(_given(item))}," for item in value), "]")
        else:
            line = f"{key} = {_spell(value)}"
            yield f"{line:<{COMMENT_COLUMN}} # {comments[key]}" if comments and key in comments else line


def _given(table: Any) -> dict[str, Any]:
    return {
        field.name: value
        for field in dataclasses.fields(table)
        if (value := getattr(table, field.name)) not in (field.default, {}) or "required_unless" in field.metadata
    }


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{key if BARE_KEY.fullmatch(key) else _spell(key)} = {_spell(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_spell, value))}]"
    # TOML spells numbers, truth values and printable text as JSON does.
    return json.dumps(value, ensure_ascii=False)
