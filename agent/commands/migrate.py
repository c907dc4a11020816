"""`inhw migrate`"""

from dataclasses import asdict
from typing import Any

import click

from agent.console.exits import Exit
from agent.console.terminal import complain, show, show_json
from agent.options.shared import config_option, json_option, timeout_option

# libvirt's name for each option that is passed on to it.
_FLAGS = {"auto_converge": "AUTO_CONVERGE", "copy_storage": "NON_SHARED_DISK", "tls": "TLS", "unsafe": "UNSAFE"}
_PARAMETERS = {"bandwidth": "BANDWIDTH", "migrate_uri": "URI"}


@click.command("migrate")
@click.argument("domain")
@click.argument("uri")
@click.option("--require-vf", is_flag=True, help="Refuse a destination where the VM would run on virtio.")
@click.option("--bandwidth", type=click.IntRange(1, 1 << 40), metavar="MIB", help="At most this many MiB a second.")
@click.option("--migrate-uri", metavar="URI", help="Where the memory goes, such as tcp://10.0.0.2.")
@click.option("--auto-converge", is_flag=True, help="Slow a guest that changes its memory too fast.")
@click.option("--copy-storage", is_flag=True, help="Copy disks that the hosts don't share.")
@click.option("--tls", is_flag=True, help="Encrypt the memory on its way.")
@click.option("--unsafe", is_flag=True, help="Migrate even if libvirt doubts that the disks are shared safely.")
@timeout_option
@config_option
@json_option
def command(domain: str, uri: str, require_vf: bool, timeout: float, as_json: bool, **options: Any) -> Exit:
    """Live-migrate a VM and its definition to the libvirt at URI, such as qemu+ssh://hv2/system.

    Ctrl-C or a failure leaves it here, with its VFs back.
    """
    from agent.vms.migration import Request, migrate
    from agent.vms.waiting import local_libvirt

    flags = [name for option, name in _FLAGS.items() if options[option]]
    parameters = {name: options[option] for option, name in _PARAMETERS.items() if options[option]}
    with local_libvirt("migrate") as source:
        result = migrate(source, domain, uri, Request(flags, parameters, require_vf, timeout), complain)
    if as_json:
        show_json({"schema": 1, "domain": domain, **asdict(result)})
    else:
        if result.error:
            complain(result.error)
        show([f"Migration of {domain} {result.result} after {result.seconds:.1f} s."])
        show(f"{mac}: {f'VF {vf}' if vf else 'virtio'}" for mac, vf in result.vfs.items())
    return Exit.FINE if result.result == "completed" else Exit.FINDING
