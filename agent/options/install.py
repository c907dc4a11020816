"""Options that `inhw install` and `inhw uninstall` share."""

from pathlib import Path

import click

root_option = click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default="/",
    metavar="DIR",
    help="Work below this directory, such as a mounted image, and leave the running system alone.",
)
dry_run_option = click.option("--dry-run", "-n", is_flag=True, help="Show what would change, and change nothing.")
force_option = click.option("--force", is_flag=True, help="Include files that you edited. A copy of each is kept.")
