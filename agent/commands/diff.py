"""`inhw diff`: what changed between two bundles or dumps."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.console.exits import Exit
from agent.console.terminal import show_either
from agent.options import saved_files
from agent.options.shared import json_option

if TYPE_CHECKING:
    from agent.reports.diff import Side


@click.command("diff")
@click.argument("before")
@click.argument("after")
@json_option
@click.option("--all", "show_all", is_flag=True, help="List every setting, port and kind of flow. JSON always does.")
@click.option("--config", type=click.Path(path_type=Path, readable=False), hidden=True, expose_value=False)
def command(before: str, after: str, as_json: bool, show_all: bool) -> Exit:
    """Compare two bundles or dumps: versions, settings, ratios, causes and kinds of flow.

    Each is a file that `inhw explain` reads, and one may be - for standard input. Needs neither root nor OVS.
    Exits with 1 if offload got worse, and with 3 if one of them is too incomplete to rule that out.
    """
    from agent.reports.diff import diff_json, diff_lines, exit_status
    from offload_checks.analysis.comparison import compare

    if before == after == saved_files.STANDARD_INPUT:
        raise click.UsageError("Only one of BEFORE and AFTER can be standard input.")
    old, new = _side(before), _side(after)
    comparison = compare(old.snapshot, new.snapshot)
    show_either(as_json, diff_json(old, new, comparison), diff_lines(old, new, comparison, show_all))
    return exit_status(comparison)


def _side(path: str) -> "Side":
    from agent.reports.diff import side_of_bundle, side_of_dump

    data, name = saved_files.read(path), saved_files.name(path)
    return (
        side_of_bundle(data, name) if saved_files.is_bundle(data) else side_of_dump(saved_files.dump(data, name), name)
    )
