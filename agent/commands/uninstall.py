"""`inhw uninstall`"""

from pathlib import Path

import click

from agent.console.exits import Exit
from agent.options.install import dry_run_option, force_option, root_option


@click.command("uninstall")
@root_option
@dry_run_option
@force_option
def command(root: Path, dry_run: bool, force: bool) -> Exit:
    """Stop the service and remove what `inhw install` wrote.

    Traffic keeps running, and the config stays. To undo the host's set-up as well, run `inhw reset` first.
    """
    from agent.installation.installer import uninstall

    return uninstall(click.get_current_context().find_root().command, root, dry_run, force)
