"""`inhw doctor`: what on this host will keep traffic out of the NIC."""

from __future__ import annotations

from pathlib import Path

import click

from agent.console.exits import Exit, require_root
from agent.console.terminal import show_either
from agent.options.shared import config_option, json_option, optional_config

_LOAD_SECONDS, _FIRMWARE_SECONDS = 1, 60


@click.command("doctor")
@config_option
@json_option
def command(config_path: Path | None, as_json: bool) -> Exit:
    """Check the NIC, the kernel, Open vSwitch, OVN and the tunnels for what stops offload.

    Changes nothing, and needs no config. Exits with 1 on a finding, and with 3 when any check could not run.
    """
    from agent.options.ovn import access_of
    from agent.reports.doctor import examination_json, examination_lines, exit_status
    from offload_checks.check import take_samples
    from offload_checks.collect.commands import run_all
    from offload_checks.collect.sources.cards import firmware_queries, with_firmware, with_health
    from offload_checks.doctor import examine
    from offload_checks.origins.tracer import Tracer
    from store.journal import former_names
    from switchdev.model import Inventory

    config = optional_config(config_path)
    require_root("doctor")
    before, after = take_samples(_LOAD_SECONDS, tunnels=True)
    queries = firmware_queries(after.host.inventory)
    after = with_firmware(with_health(after), queries, run_all(list(queries.values()), _FIRMWARE_SECONDS))
    after = Tracer(access_of(config)).surveyed(after)
    devices = [nic.device for nic in config.nics] if config else []
    examination = examine(before, after, (after.host.inventory or Inventory()).addresses_of(devices, former_names()))
    show_either(as_json, examination_json(examination), examination_lines(examination))
    return exit_status(examination)
