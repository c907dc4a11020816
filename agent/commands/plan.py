"""`inhw plan`."""

from __future__ import annotations

from pathlib import Path

import click

from agent.console.exits import Exit, require_root
from agent.options.shared import config_option, json_option, required_config, stage_option


@click.command("plan")
@config_option
@stage_option
@click.option("--exit-code", is_flag=True, help="Exit with 1 if there are steps.")
@json_option
def command(config_path: Path | None, stage: str, exit_code: bool, as_json: bool) -> Exit:
    """Show what `apply` would change.

    It changes nothing, and marks the steps that interrupt traffic.
    """
    config = required_config(config_path)
    require_root("plan")
    from agent.bringup.change import show_plan

    return show_plan(config, early=stage == "early", exit_code=exit_code, as_json=as_json)
