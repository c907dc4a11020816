"""`inhw plan`."""

from pathlib import Path

import click

from agent.console.exits import Exit, require_root
from agent.options.shared import config_option, json_option, required_config, stage_option


@click.command("plan")
@config_option
@stage_option
@json_option
def command(config_path: Path | None, stage: str, as_json: bool) -> Exit:
    """Show what `apply` would change.

    It changes nothing, and marks the steps that interrupt traffic.
    """
    config = required_config(config_path)
    require_root("plan")
    from agent.bringup.change import show_plan

    return show_plan(config, early=stage == "early", as_json=as_json)
