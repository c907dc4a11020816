"""`inhw apply`."""

from __future__ import annotations

from pathlib import Path

import click

from agent.console.exits import Exit, require_root
from agent.options.shared import config_option, force_option, json_option, required_config, stage_option


@click.command("apply")
@config_option
@stage_option
@force_option
@click.option(
    "--confirm-within",
    type=click.IntRange(1, 3600),
    metavar="SECONDS",
    help="Roll the change back unless it is confirmed in this time, at the prompt or by `inhw confirm`.",
)
@json_option
def command(config_path: Path | None, stage: str, force: bool, confirm_within: int | None, as_json: bool) -> Exit:
    """Bring the host to the config.

    Each step is read back, and if one fails those before it are undone. It refuses to cut off a VF in use,
    or a device, address or route of someone else's.
    """
    config = required_config(config_path)
    require_root("apply")
    from agent.bringup.change import change

    return change(config, early=stage == "early", force=force, confirm_within=confirm_within, as_json=as_json)
