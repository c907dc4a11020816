"""`inhw migrate`"""

from dataclasses import asdict
from typing import Any

import click

from agent.console.exits import Exit, require_root
from agent.console.terminal import complain, show, show_json
from agent.options.migration import for_libvirt, migration_options


@click.command("migrate")
@click.argument("domain")
@click.argument("uri")
@click.option("--migrate-uri", metavar="URI", help="Where the memory goes, such as tcp://10.0.0.2.")
@migration_options
def command(domain: str, uri: str, require_vf: bool, timeout: float, as_json: bool, **options: Any) -> Exit:
    """Live-migrate a VM and its definition to the libvirt at URI, such as qemu+ssh://hv2/system.

    Ctrl-C or a failure leaves it here, with its VFs back.
    """
    from agent.console.progress import Bars
    from agent.vms import detached
    from agent.vms.migration import Request

    require_root("migrate")
    order = detached.Order(domain, uri, Request(*for_libvirt(options), require_vf, timeout), may_prompt=True)
    with detached.Interrupts() as interrupts, Bars() as bars, bars.bar(domain) as advance:
        result = detached.migrate(order, interrupts, complain, advance)
    if as_json:
        show_json({"schema": 1, "domain": domain, **asdict(result)})
    else:
        if result.error:
            complain(result.error)
        show([f"Migration of {domain} {result.result} after {result.seconds:.1f} s."])
        show(f"{mac}: {f'VF {vf}' if vf else 'virtio'}" for mac, vf in result.vfs.items())
    return Exit.FINE if result.result == "completed" else Exit.FINDING
