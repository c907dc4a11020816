"""What a command takes for a finding: the config's accepted causes and floor, and `--floor`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.options.shared import Number, required_config

if TYPE_CHECKING:
    from offload_checks.analysis.acceptance import Policy

floor_option = click.option(
    "--floor",
    type=Number(0, 10**9),
    metavar="PPS",
    help="A cause with fewer packets a second on the CPU is no finding.  [default: the config's check.floor, or 0]",
)


def chosen_policy(config_path: Path | None, floor: float | None) -> "Policy":
    from offload_checks.analysis.acceptance import Policy

    if config_path:
        required_config(config_path)
    return Policy(floor=floor or 0)
