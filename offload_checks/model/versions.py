"""Release numbers, of Open vSwitch and of Linux."""

from __future__ import annotations

from light import regex

Version = tuple[int, int, int]

_VERSION = regex(r"v?([0-9]{1,3})\.([0-9]{1,3})(?:\.([0-9]{1,4}))?")


def parse_version(text: str | None) -> Version | None:
    """Read a kernel's release, such as `6.12.0-amd64`. For Open vSwitch's, see `ovs_flows.version`."""
    found = _VERSION.match((text or "").strip())
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else None


def show_version(version: Version) -> str:
    return ".".join(map(str, version if version[2] else version[:2]))
