"""`inhw reset`."""

from __future__ import annotations

from pathlib import Path

import click

from agent.console.exits import Exit, require_root
from agent.options.shared import config_option, force_option, json_option


@click.command("reset")
@config_option
@click.option("--dry-run", is_flag=True, help="Show the steps, and change nothing.")
@force_option
@json_option
def command(config_path: Path | None, dry_run: bool, force: bool, as_json: bool) -> Exit:
    """Undo all that inhw set up.

    Ports, tunnels, bonds, VFs, the eswitch mode and left-over tc filters go. What others made stays. It works
    from inhw's journal and its marks in Open vSwitch, so the config is not read.
    """
    require_root("reset")
    from agent.bringup.change import change, show_plan
    from store.config import Config

    if dry_run:
        return show_plan(Config(), resetting=True, as_json=as_json)
    return change(Config(), resetting=True, force=force, as_json=as_json)
