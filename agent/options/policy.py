"""What a command takes for a finding: the config's accepted causes and floor, and `--floor`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import click

from agent.options.shared import Number

if TYPE_CHECKING:
    from offload_checks.analysis.acceptance import Policy
    from store.config import Config

floor_option = click.option(
    "--floor",
    type=Number(0, 10**9),
    metavar="PPS",
    help="A cause with fewer packets a second on the CPU is no finding.  [default: the config's check.floor, or 0]",
)


def chosen_policy(config: Config | None, floor: float | None) -> Policy:
    from offload_checks.analysis.acceptance import Policy

    policy = Policy.of(config)
    return policy if floor is None else replace(policy, floor=floor)
