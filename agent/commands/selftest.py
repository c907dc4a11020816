"""`inhw selftest`: prove offload on this card, feature by feature."""

from __future__ import annotations

from typing import Any

import click

from agent.console.exits import Exit, require_root
from agent.console.terminal import show_either
from agent.options.selftest import progress, vf_options, vf_request
from agent.options.shared import config_option, json_option
from offload_checks.selftest.features import FEATURES


@click.command("selftest")
@config_option
@json_option
@click.option(
    "--feature", "names", multiple=True, type=click.Choice(list(FEATURES)), help="Test only this. May be repeated."
)
@vf_options
@click.option("--clean", is_flag=True, help="Only remove what a killed run has left.")
def command(as_json: bool, names: tuple[str, ...], peer: str | None, wait: int, clean: bool, **choice: Any) -> Exit:
    """Send traffic between two free VFs, and show which features the hardware counters prove offloaded.

    For VXLAN, GRE and Geneve, run it on two hosts, each with the other's address as --peer. Exits with 1 when a
    feature is not offloaded, and with 3 when one could not be tested.
    """
    from agent.reports.selftest import exit_status, report_json, report_lines
    from offload_checks.selftest import proof, rig
    from offload_checks.selftest.judge import Row

    if clean:
        require_root("selftest")
        cleaned = rig.clean(progress)
        outcome = "Cleaned up after an earlier run." if cleaned else "Nothing to clean up."
        show_either(as_json, {"schema": 1, "cleaned": cleaned}, [outcome])
        return Exit.FINE
    if not peer and (tunnels := [name for name in names if FEATURES[name].is_tunnel]):
        raise click.UsageError(f"--feature {tunnels[0]} needs --peer, the other host of the tunnel.")
    asked = [feature for name, feature in FEATURES.items() if name in names or not names]
    features = [feature for feature in asked if peer or not feature.is_tunnel]
    with vf_request("selftest", peer=peer, **choice) as wish, rig.set_up(wish, features, progress) as ready:
        with ready.echo.answering():
            rows = proof.prove(ready, features, wait, progress)
            if reached := [FEATURES[row.feature] for row in rows if FEATURES[row.feature].is_tunnel and row.delivered]:
                progress(f"waiting for {peer} to finish")
                ready.echo.say_done(reached)
                ready.echo.wait_for_peer(wait)
        rows += [Row(feature.name, "skipped", reason="needs --peer") for feature in asked if feature not in features]
        # Before the clean-up, whose failure should not cost the result.
        show_either(as_json, report_json(ready.subject, rows), report_lines(ready.subject, rows))
    return exit_status(rows)
