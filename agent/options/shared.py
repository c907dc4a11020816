"""Options that several commands share."""

import math
from pathlib import Path
from typing import Any

import click

DEFAULT_CONFIG = Path("/etc/inhw/config.toml")


class Number(click.FloatRange):
    """click's own range lets nan through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail("nan is not a number.", param, ctx)
        return number


config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help=f"The config to use.  [default: {DEFAULT_CONFIG}]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
stage_option = click.option(
    "--stage",
    type=click.Choice(["early", "all"]),
    default="all",
    show_default=True,
    help="early: only VFs and the eswitch, as at boot before the network. It needs no Open vSwitch.",
)
force_option = click.option("--force", is_flag=True, help="Go on even if it cuts off VFs in use, addresses or routes.")
