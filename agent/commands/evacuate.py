"""`inhw evacuate`"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from agent.console.exits import Exit
from agent.console.terminal import complain, show_either
from agent.options.migration import for_libvirt, migration_options
from agent.options.shared import number_option


@click.command("evacuate")
@click.argument("uris", metavar="URI...", nargs=-1, required=True)
@number_option("--parallel", click.IntRange(1, 16), 1, "Move this many VMs at a time.", "N")
@click.option("--dry-run", is_flag=True, help="Show where each VM would go, and move none.")
@migration_options
def command(
    uris: Sequence[str], parallel: int, dry_run: bool, require_vf: bool, timeout: float, as_json: bool, **options: Any
) -> Exit:
    """Live-migrate every VM off this host, to the libvirts at the URIs, such as qemu+ssh://hv2/system.

    It goes on after a VM fails, and exits 1 if any is left. After Ctrl-C or a kill, run it again.
    """
    from agent.reports.evacuation import evacuation_lines
    from agent.vms import evacuation
    from agent.vms.migration import Request
    from agent.vms.waiting import local_libvirt

    request = Request(*for_libvirt(options), require_vf, timeout)
    with local_libvirt("evacuate") as source:
        moves, stopped = evacuation.plan(source, uris, request, complain), source.stopped_names()
        if not dry_run:
            moves = evacuation.carry_out(moves, request, parallel, complain)
            moves += evacuation.newcomers(source, moves)
    document = {"schema": 1, "dry_run": dry_run, "vms": [asdict(move) for move in moves], "stopped": stopped}
    show_either(as_json, document, evacuation_lines(moves, stopped, dry_run))
    return Exit.FINE if all(move.result in ("planned", "completed") for move in moves) else Exit.FINDING
