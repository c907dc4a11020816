"""`inhw check`: where flows run, and why."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.console.exits import Exit, require_root
from agent.console.terminal import complain, show, show_json
from agent.options.policy import chosen_policy, floor_option
from agent.options.selection import selection_options
from agent.options.shared import Number, config_option, json_option, number_option, usable_config

if TYPE_CHECKING:
    from offload_checks.analysis.selection import Selection

_SECONDS = Number(0, 3600)


@click.command("check")
@config_option
@json_option
@click.option("--all", "show_all", is_flag=True, help="List every flow, not only the busiest.")
@number_option(
    "--interval", _SECONDS, 1.0, "Time between the two samples that give rates. 0 takes one sample and prints totals."
)
@click.option(
    "--trace",
    type=_SECONDS,
    metavar="SECONDS",
    help="For this long, collect the driver's reasons for refusing new flows; also name the OpenFlow rules.",
)
@floor_option
@selection_options
def command(
    config_path: Path | None,
    as_json: bool,
    show_all: bool,
    interval: float,
    trace: float | None,
    floor: float | None,
    selection: Selection | None,
) -> Exit:
    """Show the offload ratio, and the flows that run on the CPU with their causes.

    Changes nothing, and needs no config, though one can accept causes. Exits with 1 on a finding, and with 3
    when any part of the host could not be inspected.
    """
    from agent.options.ovn import access_of
    from agent.reports.check import exit_status, failure_messages, report_json, report_lines
    from offload_checks.check import watch

    if floor and not interval:
        raise click.UsageError("--floor is a rate, and --interval 0 gives none. Leave out one of them.")
    config = usable_config(config_path)
    policy, access = chosen_policy(config, floor), access_of(config)
    require_root("check")
    report = watch(interval, trace, aggregate=not show_all, policy=policy, access=access, selection=selection)
    if as_json:
        show_json(report_json(report, show_all))
    else:
        show(report_lines(report, show_all))
    for message in failure_messages(report):
        complain(message)
    return exit_status(report)
