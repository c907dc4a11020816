"""The keys that say what counts as a finding. They change nothing on the host."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated

from store.config import values

MOST_FLOOR = 10**9
_PATTERN = re.compile(r"[^\s/,]+")


def _cause(text: str) -> str:
    return text.strip().lower()


def _port_pattern(text: str) -> str:
    if not _PATTERN.fullmatch(text.strip()) or not text.isprintable():
        raise ValueError(f'{text!r} is not a port\'s name. List each port by itself, like ["pf0vf1", "vnet*"].')
    return text.strip()


def _reason(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty. Say why the cause is accepted, for whoever reads a report.")
    return " ".join(text.split())


@dataclass(frozen=True)
class AcceptConfig:
    cause: Annotated[str, _cause]  # only the table of causes can tell whether it exists
    reason: Annotated[str, _reason]
    ports: tuple[Annotated[str, _port_pattern], ...] | None = None  # None: every port


@dataclass(frozen=True)
class CheckConfig:
    floor: Annotated[float, values.within(0, MOST_FLOOR)] = 0.0  # packets a second
