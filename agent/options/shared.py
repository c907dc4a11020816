"""Options that several commands share, and the config that `--config` stands for."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from agent.console.terminal import complain
from store.errors import ConfigError

if TYPE_CHECKING:
    from store.config import Config

DEFAULT_CONFIG = Path("/etc/inhw/config.toml")

Command = TypeVar("Command", bound=Callable[..., object])


class Number(click.FloatRange):
    """click's own range lets nan through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail("nan is not a number.", param, ctx)
        return number


def number_option(
    flag: str, limits: Number | click.IntRange, default: float, text: str, unit: str | None = "SECONDS"
) -> Callable[[Command], Command]:
    return click.option(flag, type=limits, default=default, show_default=True, metavar=unit, help=text)


def required_config(path: Path | None) -> Config:
    from store.config import load

    return load(path or DEFAULT_CONFIG, _unknown_causes)


def _unknown_causes(config: Config) -> Iterator[tuple[str, str]]:
    if config.accepted:  # most configs don't, and need not load the causes
        from offload_checks.analysis.acceptance import unknown_causes

        yield from unknown_causes(config)


def optional_config(path: Path | None) -> Config | None:
    """None when no file was named and the default one doesn't exist. A named file must exist."""
    return required_config(path) if path or os.path.lexists(DEFAULT_CONFIG) else None


def usable_config(path: Path | None) -> Config | None:
    """A host must stay open to inspection while its config is broken. A file that was named must be right."""
    try:
        return optional_config(path)
    except ConfigError as error:
        if path:
            raise
        complain(f"{error}\ngoing on without the config.")
        return None


_CONFIG: dict[str, Any] = {
    "type": click.Path(path_type=Path, readable=False),
    "metavar": "FILE",
    "help": f"The config to use.  [default: {DEFAULT_CONFIG}]",
}
config_option = click.option("--config", "config_path", **_CONFIG)
# For a command that needs nothing from the config. A mistyped path should still not pass.
checked_config_option = click.option(
    "--config", callback=lambda _context, _option, path: path and required_config(path), expose_value=False, **_CONFIG
)
timeout_option = number_option(
    "--timeout", click.IntRange(1, 86400), 120, "How long to wait for VFs to be unplugged or plugged."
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
