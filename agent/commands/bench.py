"""`inhw bench`: how fast this card forwards, with offload on and off."""

from __future__ import annotations

import json
import os
import time
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from agent.console.exits import Exit, Failure
from agent.console.terminal import show_either, show_json
from agent.options.selftest import progress, vf_options, vf_request
from agent.options.shared import Number, config_option, json_option, number_option
from offload_checks.selftest.features import FEATURES

_SIZES = (64, 128, 256, 512, 1024, 1280, 1518)
_MODES = {"both": (True, False), "on": (True,), "off": (False,)}


@click.command("bench")
@config_option
@json_option
@click.option(
    "--feature", type=click.Choice(list(FEATURES)), default="l2", show_default=True, help="The path to measure."
)
@click.option(
    "--size",
    "sizes",
    type=click.IntRange(_SIZES[0], _SIZES[-1]),
    multiple=True,
    default=_SIZES,
    show_default=True,
    metavar="BYTES",
    help="A frame size, with the FCS. May be repeated.",
)
@click.option("--offload", type=click.Choice(list(_MODES)), default="both", show_default=True, help="What to measure.")
@number_option("--duration", Number(0.5, 60), 3, "The length of one trial.")
@number_option("--loss", Number(0, 50), 0.5, "The loss that the partial-drop rate allows.", "PERCENT")
@number_option("--precision", Number(0.1, 50), 2, "Stop searching when the rate is known this closely.", "PERCENT")
@number_option("--attempts", click.IntRange(1, 20), 2, "Trials before a rate has failed.", None)
@click.option("--max-rate", type=click.IntRange(10, 10**9), metavar="PPS", help="Never send faster than this.")
@number_option("--flows", click.IntRange(0, 60000), 10000, "New flows to time; 0 for none.", None)
@click.option("--threads", type=click.IntRange(1, 1024), help="Generator threads.  [default: half the CPUs, at most 4]")
@click.option("--output", metavar="PREFIX", help="Write PREFIX.json and PREFIX.svg.  [default: inhw-bench-DATE-TIME]")
@vf_options
@click.option("--serve", is_flag=True, help="Receive the tunnel benchmark that the --peer runs.")
def command(config_path: Path | None, as_json: bool, peer: str | None, serve: bool, **options: Any) -> Exit:
    """Measure packet rates between two free VFs with offload on and off, and how fast new flows are offloaded.

    It loads the card and the CPUs as far as they go, which slows every VM on the host. Exits with 1 when the path
    is not offloaded or no rate is within the allowed loss.
    """
    from agent.reports.bench import exit_status, report_json, report_lines
    from agent.reports.bench_plot import plot
    from offload_checks.bench import campaign
    from offload_checks.bench.search import Goal

    feature = FEATURES[options["feature"]]
    if bool(peer) != (serve or feature.is_tunnel):
        raise click.UsageError(
            "--peer goes with --feature vxlan, gre or geneve on one host, and with --serve on the other."
        )
    choice = vf_request("bench", config_path, options["nic"], options["vfs"], peer)
    if serve:
        with choice as wish:
            if not campaign.serve(wish, options["wait"], progress):
                raise Failure(Exit.BLIND, f"{peer} was silent for {options['wait']} s. Start again on both hosts.")
        if as_json:
            show_json({"schema": 1, "served": peer})
        return Exit.FINE
    prefix = options["output"] or time.strftime("inhw-bench-%Y%m%d-%H%M%S")
    files = [Path(f"{prefix}.json"), Path(f"{prefix}.svg")]
    _require_writable(files)
    cpus = len(os.sched_getaffinity(0))
    plan = campaign.Plan(
        feature=feature,
        sizes=tuple(sorted(set(options["sizes"]))),
        modes=_MODES[options["offload"]],
        seconds=options["duration"],
        flows=options["flows"],
        threads=min(options["threads"] or min(max(cpus // 2, 1), 4), cpus),
        peer_seconds=options["wait"],
        goal=Goal(
            options["max_rate"], Fraction(str(options["loss"])) / 100, options["precision"] / 100, options["attempts"]
        ),
    )
    with choice as wish:
        benchmark = campaign.run(wish, plan, progress)
    document = report_json(benchmark)
    show_either(as_json, document, report_lines(benchmark))
    if benchmark.cases:
        _write(files[0], json.dumps(document, indent=1) + "\n")
        _write(files[1], plot(benchmark))
    return exit_status(benchmark)


def _require_writable(files: list[Path]) -> None:
    """Before the run, which takes minutes."""
    for file in files:
        if os.path.isdir(file) or not os.path.isdir(file.parent) or not os.access(file.parent, os.W_OK):
            raise Failure(Exit.USAGE, f"can't write {file}. Give --output a name in a folder that you may write to.")


def _write(file: Path, text: str) -> None:
    from store.files import write_atomically

    try:
        write_atomically(file, text.encode(), 0o644)
    except OSError as error:
        raise Failure(Exit.USAGE, f"writing {file}: {error.strerror}. The results are above.") from error
    progress(f"wrote {file}")
