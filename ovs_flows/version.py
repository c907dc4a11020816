"""Which release of Open vSwitch a version string, or a line of saved text, stands for."""

from __future__ import annotations

import re
from dataclasses import replace

from light import regex
from ovs_flows.model import Switch

# NVIDIA's builds lead with DOCA's number, and end with the release that they are based on.
_NVIDIA = r"(?:[0-9][0-9._-]{1,40}based[._-])?"
_RELEASE = regex(rf"v?{_NVIDIA}([0-9]{{1,3}})\.([0-9]{{1,3}})(?:\.([0-9]{{1,4}}))?")
_MENTION = regex(
    r"(?:open ?vswitch\)?|ovs)(?:[ _]version|-switch|-common|[2-4]\.[0-9]{1,2})?[\s:=\"'v-]{1,40}"
    rf"{_NVIDIA}([2-4]\.[0-9]{{1,2}}(?:\.[0-9]{{1,2}})?)(?![0-9]|\.[0-9])",
    re.IGNORECASE,
)


def parse_ovs_version(text: str | None) -> tuple[int, int, int] | None:
    """Read `3.5`, `2.17.12` or `2.9.2-0011-25.02-based-3.3.3`."""
    found = _RELEASE.match((text or "").strip())
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else None


def with_running_version(switch: Switch, answer: str) -> Switch:
    """`answer` is that of `ovs-appctl version`. The database keeps the old one until ovsdb-server is restarted too."""
    running = answer.partition("\n")[0].rpartition(") ")[2].strip()
    return replace(switch, version=running) if parse_ovs_version(running) else switch


def find_ovs_version(line: str) -> str | None:
    """The release that a command's output, a package's name or a sentence names."""
    return found[1] if (found := _MENTION.search(line)) else None
