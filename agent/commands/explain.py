"""`inhw explain`: why flows are on the CPU, from saved dumps or a bundle."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.console.exits import Exit, Failure
from agent.options import saved_files
from agent.options.selection import selection_options
from agent.options.shared import json_option

if TYPE_CHECKING:
    from offload_checks.analysis.selection import Selection


def _version(_context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
    from ovs_flows.version import parse_ovs_version

    if value is not None and parse_ovs_version(value) is None:
        raise click.BadParameter(f"{value!r} is not a version such as 3.5 or 2.17.9. See `ovs-vswitchd --version`.")
    return value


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
    paths: tuple[str, ...], as_json: bool, show_all: bool, ovs_version: str | None, selection: Selection | None
) -> Exit:
    """Say why flows are on the CPU, from saved dumps or a bundle.

    Reads `ovs-appctl dpctl/dump-flows -m`, `ofproto/trace` and `tc -s filter show` (text or JSON) as pasted, with
    any OVS log and dmesg lines among them. A FILE of - is standard input. Needs neither root nor OVS.
    """
    from agent.reports.explain import explain_dumps

    dumps = {}
    for path in dict.fromkeys(paths):
        data, name = saved_files.read(path), saved_files.name(path)
        if saved_files.is_bundle(data):
            if len(paths) > 1:
                raise Failure(Exit.USAGE, f"{name} is a bundle, which stands alone. Give it as the only file.")
            from agent.reports.bundle import explain_bundle

            return explain_bundle(data, name, as_json, selection)
        dumps[name] = saved_files.dump(data, name)
        del data
    return explain_dumps(dumps, ovs_version, as_json, show_all, selection)
