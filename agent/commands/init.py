"""`inhw init`."""

from pathlib import Path

import click

from agent.console.exits import Exit, Failure, require_root
from agent.console.terminal import show
from agent.options.shared import config_option


@click.command("init")
@config_option
def command(config_path: Path | None) -> None:
    """Print a commented config for this host's NICs.

    It reads no config and writes no file: redirect its output.
    """
    require_root("init")
    from agent.bringup.observe import observe_nics
    from agent.reports import starter_config

    inventory = observe_nics()
    if not starter_config.usable(inventory):
        reasons = starter_config.unusable(inventory) or ["it has no PCI Ethernet device. Run inhw on the hypervisor."]
        raise Failure(Exit.FINDING, "\n".join(["no NIC of this host can offload:", *reasons]))
    show(starter_config.config_lines(inventory), wrap=False)  # a wrapped comment is no longer TOML
