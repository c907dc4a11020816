"""`inhw install`"""

from __future__ import annotations

from pathlib import Path

import click

from agent.console.exits import Exit
from agent.options.install import dry_run_option, force_option, root_option


@click.command("install")
@root_option
@click.option(
    "--executable",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The inhw that the units run.  [default: this one]",
)
@dry_run_option
@force_option
def command(root: Path, executable: Path | None, dry_run: bool, force: bool) -> Exit:
    """Install the systemd units and other system files.

    These are the units, udev rules, libvirt hook, monitoring files, man page and shell completion. Run it after
    installing or upgrading the wheel; the .deb needs no such step. It enables and starts nothing.
    """
    from agent.installation.installer import install

    return install(click.get_current_context().find_root().command, root, executable, dry_run, force)
