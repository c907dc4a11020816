"""`inhw top`"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.console.exits import Exit, require_root
from agent.console.streams import output_error
from agent.console.terminal import show, show_json, width_of
from agent.options.policy import chosen_policy, floor_option
from agent.options.selection import selection_options
from agent.options.shared import Number, config_option, json_option, number_option, usable_config

if TYPE_CHECKING:
    from offload_checks.analysis.acceptance import Policy
    from offload_checks.analysis.assessment import Report
    from offload_checks.analysis.selection import Selection
    from offload_checks.origins.tracer import Tracer

_PLAIN_HEIGHT = 60


@click.command("top")
@number_option("--interval", Number(0.1, 3600), 2.0, "The pause between two samples.")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after N frames, with check's exit status.")
@json_option
@floor_option
@selection_options
@config_option
def command(
    interval: float,
    count: int | None,
    as_json: bool,
    floor: float | None,
    config_path: Path | None,
    selection: Selection | None,
) -> Exit:
    """Watch the offload ratio by port and VM, and the busiest software flows.

    Press q to quit. When the output is not a terminal, frames follow one another; with --json, one a line.
    """
    from agent.options.ovn import access_of
    from agent.reports.check import exit_status, report_json
    from agent.reports.top import screen
    from offload_checks.origins.tracer import PATIENCE, Tracer

    config = usable_config(config_path)
    policy, access = chosen_policy(config, floor), access_of(config)
    require_root("top")
    reports = _reports(policy, Tracer(access, None if count else PATIENCE), selection)
    report = next(reports)
    if sys.stdout.isatty() and not as_json and count is None and os.environ.get("TERM") != "dumb":
        _watch(reports, interval)
        return Exit.FINE
    for _ in range(count) if count else itertools.count():
        time.sleep(interval)
        report = next(reports)
        if as_json:
            show_json(report_json(report, False))
        else:
            show([*screen(report, _PLAIN_HEIGHT, width_of(sys.stdout)), ""])
        if output_error():
            break
    return exit_status(report)


def _reports(policy: Policy, tracer: Tracer, selection: Selection | None) -> Iterator[Report]:
    from offload_checks.analysis.assessment import assess
    from offload_checks.analysis.selection import narrow
    from offload_checks.check import sampler

    sample, take_sample = None, sampler(selection)
    while True:
        before, sample = sample, take_sample(sample)
        yield narrow(tracer.blamed(assess(before, sample, policy)), selection, strict=before is None)


def _watch(reports: Iterator[Report], interval: float) -> None:
    from agent.console.full_screen import full_screen
    from agent.reports.top import screen

    with full_screen() as present:
        watching = present(lambda *_: ["Measuring. Press q to quit."], min(interval, 1))
        while watching and not output_error():
            watching = present(functools.partial(screen, next(reports)), interval)
