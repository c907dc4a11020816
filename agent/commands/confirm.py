"""`inhw confirm`."""

import click

from agent.console.exits import Exit, require_root
from agent.options.shared import checked_config_option, json_option


@click.command("confirm")
@checked_config_option
@json_option
def command(as_json: bool) -> Exit:
    """Keep a change that would be rolled back.

    That is one made by `apply --confirm-within`. It exits with 1 if none is waiting, or if it comes too late.
    """
    require_root("confirm")
    from agent.bringup.change import confirm

    return confirm(as_json)
