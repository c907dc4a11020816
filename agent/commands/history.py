"""`inhw history`: what the service has recorded."""

import click

from agent.options.shared import checked_config_option, json_option


@click.command("history")
@checked_config_option
@json_option
@click.option("--all", "show_all", is_flag=True, help="List every event, not only the latest. JSON always does.")
def command(as_json: bool, show_all: bool) -> None:
    """List past fallbacks with their bundles, and changes of version.

    The service records them, and need not be running. `inhw explain` reads a bundle.
    """
    from agent.console.terminal import show_either
    from agent.reports.history import Recorded, history_json, history_lines
    from store import history

    found = history.load()
    names = {each.bundle for each in found.fallbacks if each.bundle} if found else set()
    bundles = {name: path for name in names if (path := history.DIRECTORY / name).exists()}
    recorded = Recorded(found, bundles, history.recorder_trouble())
    show_either(as_json, history_json(recorded), history_lines(recorded, show_all))
