"""Copies a stored value with each of its strings rewritten, so that a field added later is never missed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import msgspec

from store.annotations import field_types

T = TypeVar("T")


class Place(NamedTuple):
    """Where a string is stored."""

    owner: str = ""  # the class
    field: str = ""
    key: str | None = None  # for a map's value
    is_key: bool = False

    def is_one_of(self, fields: frozenset[str]) -> bool:
        """Each is written as "field", or as "Class.field"."""
        return self.field in fields or f"{self.owner}.{self.field}" in fields


Rewrite = Callable[[str, Place], str]
_TOP = Place()


def walk(value: T, rewrite: Rewrite, place: Place = _TOP, literals: frozenset[str] = frozenset()) -> T:
    copy: Any = value
    if isinstance(value, str):
        copy = value if value in literals else rewrite(value, place)
    elif isinstance(value, dict):
        copy = {
            walk(key, rewrite, place._replace(is_key=True), literals): walk(
                each, rewrite, place._replace(key=key), literals
            )
            for key, each in value.items()
        }
    elif fields := _fields(copy.__class__):
        copy = type(copy)(**{at.field: walk(getattr(value, at.field), rewrite, at, fixed) for at, fixed in fields})
    elif isinstance(value, (list, tuple, set, frozenset)):
        copy = type(value)(walk(each, rewrite, place, literals) for each in value)
    rewritten: T = copy
    return rewritten


@cache
def _fields(kind: Any) -> list[tuple[Place, frozenset[str]]]:
    """Each field, with the strings that its type spells out. Those are inhw's own, and no other could be read back."""
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    else:
        names = getattr(kind, "__struct_fields__" if issubclass(kind, msgspec.Struct) else "_fields", [])
    hints = field_types(kind) if names else {}
    return [(Place(kind.__name__, name), _literals(hints[name])) for name in names]


def _literals(hint: object) -> frozenset[str]:
    arguments = get_args(hint)
    return frozenset(arguments) if get_origin(hint) is Literal else frozenset().union(*map(_literals, arguments))
