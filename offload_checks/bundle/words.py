"""The words that a redacted bundle may hold, from words.toml."""

import errno
import os
import re
from functools import cache
from pathlib import Path

import msgspec

from offload_checks.causes.table import CAUSES
from switchdev.drivers import all_drivers

_PIECE = re.compile(r"[a-z0-9]+")


@cache
def listed(section: str) -> frozenset[str]:
    return frozenset(_sections()[section].split())


@cache
def vocabulary(*sections: str) -> frozenset[str]:
    """Those of the sections, and of the flow syntax, cut at each dot, dash and underscore."""
    texts = [_sections()[section] for section in ("flows", *sections)]
    if "values" in sections:
        texts += filter(None, all_drivers())
    if "messages" in sections:
        texts += map(os.strerror, errno.errorcode)
        texts += (phrase for entry in CAUSES.values() for phrase in entry.messages)
    return frozenset(_PIECE.findall(" ".join(texts).lower()))


@cache
def _sections() -> dict[str, str]:
    return msgspec.toml.decode(Path(__file__).with_name("words.toml").read_bytes(), type=dict[str, str])
