"""Finds OVN's databases, and the keys to them, where ovn-controller does."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ovs_flows import chassis
from ovs_flows.chassis import Access
from ovs_flows.database import read_tables
from ovs_flows.errors import OvsUnavailable
from ovs_flows.model import Switch
from ovs_flows.remote import Database, Keys, split_remotes

PROC = Path("/proc")
_KEY_OPTIONS = {"private_key": "-p|--private-key", "certificate": "-c|--certificate", "ca_cert": "-C|--ca-cert"}


def run_directory() -> Path:
    return Path(os.environ.get("OVN_RUNDIR") or "/run/ovn")


def open_southbound(switch: Switch, access: Access) -> Database:
    return _open("OVN_Southbound", access.southbound or chassis.option(switch, "ovn-remote"), access)


def open_northbound(switch: Switch, access: Access) -> Database:
    """ovn-controller has no use for this one, so most chassis don't know it. A central node has its socket."""
    southbound = split_remotes(access.southbound or chassis.option(switch, "ovn-remote") or "")
    beside = [(run_directory() / each.removeprefix("unix:")).parent for each in southbound if each.startswith("unix:")]
    sockets = (directory / "ovnnb_db.sock" for directory in (*beside, run_directory()))
    local = next((f"unix:{path}" for path in sockets if os.path.exists(path)), None)
    return _open("OVN_Northbound", access.northbound or chassis.option(switch, "ovn-nb") or local, access)


def _open(name: str, remotes: str | None, access: Access) -> Database:
    if not access.connect:
        raise OvsUnavailable("the config has connect = false under [ovn]")
    if not remotes:
        raise OvsUnavailable(
            f"its address is not known. Set {name.removeprefix('OVN_').lower()} under [ovn] in the config"
        )
    secure = any(remote.startswith("ssl:") for remote in split_remotes(remotes))
    return Database(name, remotes, _keys(access) if secure else None, run_directory(), access.timeout)


def _keys(access: Access) -> Keys | None:
    """ovn-controller takes the SSL table of the local database, and without one its command line."""
    if access.private_key and access.certificate and access.ca_cert:
        return Keys(access.private_key, access.certificate, access.ca_cert)
    root, arguments = _controller()
    (rows,) = read_tables({"SSL": list(_KEY_OPTIONS)}, access.timeout)
    files = rows[0] if rows else _options(arguments)
    # ovn-controller may run in a container, with files of its own.
    found = {name: path if path == "none" else f"{root}{path}" for name in _KEY_OPTIONS if (path := files.get(name))}
    chosen = [getattr(access, name) or found.get(name, "") for name in _KEY_OPTIONS]
    return Keys(*chosen) if all(chosen) else None


def _controller() -> tuple[str, list[str]]:
    """The root directory and the arguments of the running ovn-controller."""
    try:
        process = PROC / str(int((run_directory() / "ovn-controller.pid").read_text()))
        program, *arguments = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
    except (OSError, ValueError):
        return "", []
    # A container's pid file holds a number from another namespace.
    return (f"{process}/root", arguments) if os.path.basename(program) == "ovn-controller" else ("", [])


def _options(arguments: list[str]) -> dict[str, str]:
    line = "\0".join(["", *arguments])
    found = {name: re.findall(rf"\0(?:{flags})[=\0]?(/[^\0]*|none\b)", line) for name, flags in _KEY_OPTIONS.items()}
    return {name: values[-1] for name, values in found.items() if values}
