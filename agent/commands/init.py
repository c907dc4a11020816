"""`inhw init`."""

from __future__ import annotations

from pathlib import Path

import click

from agent.console.exits import Exit, Failure, require_root
from agent.console.terminal import complain, show
from agent.options.shared import config_option


@click.command("init")
@config_option
def command(config_path: Path | None) -> None:
    """Print a commented config for this host.

    A host that is already set up, by hand, by inhw, by OVN or by Neutron, is described as it is, so that
    `inhw plan` has nothing to do. Any other gets a proposal. It reads no config and writes no file: redirect
    its output.
    """
    require_root("init")
    from agent.bringup import survey
    from agent.bringup.writer import Machine
    from agent.reports import starter_config
    from ovs_flows.errors import OvsUnavailable
    from store import leases
    from switchdev import static_ip

    host = Machine().observe(with_switch=False)
    if not starter_config.usable(host.inventory):
        none = ["it has no PCI Ethernet device. Run inhw on the hypervisor."]
        reasons = starter_config.unusable(host.inventory) or none
        raise Failure(Exit.FINDING, "\n".join(["no NIC of this host can offload:", *reasons]))
    try:
        host = Machine().observe(with_switch=True)
    except OvsUnavailable as error:
        if survey.is_set_up(host):
            raise
        complain(f"the config takes no account of Open vSwitch: {error}")
    if survey.is_set_up(host):
        lines = starter_config.described_lines(survey.survey(host, leases.vm_by_vf(), static_ip.read_addresses()), host)
    else:
        lines = starter_config.config_lines(host.inventory, host.switch.interface if host.switch else ())
    show(list(lines), wrap=False)  # a wrapped comment is no longer TOML
