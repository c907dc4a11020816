"""Options that the VM commands share."""

import click

timeout_option = click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for VFs to be unplugged or plugged.",
)
