"""`inhw status`."""

import click

from agent.console.exits import Exit, require_root
from agent.console.terminal import complain, show_either
from agent.options.shared import checked_config_option, json_option
from ovs_flows.errors import OvsError


@click.command("status")
@checked_config_option
@json_option
def command(as_json: bool) -> Exit:
    """Show NICs, VFs, representors, bridges, tunnels and VMs."""
    require_root("status")
    from agent.reports.status import status_json, status_lines
    from ovs_flows import appctl, database
    from ovs_flows.version import with_running_version
    from ovs_flows.vm_names import vms_by_port
    from store import leases
    from switchdev import inventory, usage

    host = inventory.observe()
    errors = [nic.eswitch_error for nic in host.nics if nic.eswitch_error]
    switch = None
    try:
        switch = database.read_switch()
        # The database alone says nothing of whether anything forwards.
        switch = with_running_version(switch, appctl.call("version"))
    except OvsError as error:
        errors.append(str(error))
    users = usage.users(host, [vf for nic in host.nics for vf in nic.vfs], leases.vm_by_vf())
    status = status_json(host, switch, vms_by_port(switch), users)
    show_either(as_json, {"schema": 1, **status, "errors": errors}, status_lines(status))
    for text in errors:
        complain(text)
    return Exit.BLIND if errors else Exit.FINE
