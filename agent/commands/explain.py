"""`inhw explain`: why flows are on the CPU, from saved dumps or a bundle."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.console.exits import Exit, Failure
from agent.options.selection import selection_options
from agent.options.shared import json_option

if TYPE_CHECKING:
    from offload_checks.analysis.selection import Selection

_STANDARD_INPUT = "-"


def _version(_context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
    from ovs_flows.version import parse_ovs_version

    if value is not None and parse_ovs_version(value) is None:
        raise click.BadParameter(f"{value!r} is not a version such as 3.5 or 2.17.9. See `ovs-vswitchd --version`.")
    return value


def _name(path: str) -> str:
    return "standard input" if path == _STANDARD_INPUT else path


def _read(path: str) -> bytes:
    from offload_checks.dumps.limits import MAX_BYTES

    try:
        if path == _STANDARD_INPUT:
            return sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Failure(Exit.USAGE, f"{_name(path)}: {error.strerror}. Give a saved dump or a bundle.") from error


@click.command("explain")
@click.argument("paths", nargs=-1, required=True, metavar="FILE...")
@json_option
@click.option(
    "--all", "show_all", is_flag=True, help="List every flow, not only each cause's busiest. JSON always does."
)
@click.option(
    "--ovs-version",
    callback=_version,
    metavar="VERSION",
    help="The Open vSwitch release that made the dump.  [default: the one that the text names]",
)
@selection_options
@click.option("--config", type=click.Path(path_type=Path, readable=False), hidden=True, expose_value=False)
def command(
    paths: tuple[str, ...], as_json: bool, show_all: bool, ovs_version: str | None, selection: "Selection | None"
) -> Exit:
    """Say why flows are on the CPU, from saved dumps or a bundle.

    Reads `ovs-appctl dpctl/dump-flows -m` and `tc -s filter show` (text or JSON) as people paste them, with
    any OVS log and dmesg lines among them. A FILE of - is standard input. Needs neither root nor OVS.
    """
    from agent.reports.explain import explain_dumps
    from offload_checks.bundle import is_bundle
    from offload_checks.causes.messages import recognise
    from offload_checks.dumps.limits import BadDump
    from offload_checks.dumps.saved import read_dump

    dumps = {}
    for path in dict.fromkeys(paths):
        data = _read(path)
        if is_bundle(data[:4096]):
            if len(paths) > 1:
                raise Failure(Exit.USAGE, f"{_name(path)} is a bundle, which stands alone. Give it as the only file.")
            from agent.reports.bundle import explain_bundle

            return explain_bundle(data, _name(path), as_json, selection)
        try:
            dumps[_name(path)] = read_dump(data, recognise)
        except BadDump as error:
            raise Failure(Exit.USAGE, f"{_name(path)}: {error}") from error
        del data
    return explain_dumps(dumps, ovs_version, as_json, show_all, selection)
