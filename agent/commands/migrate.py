"""`inhw migrate`"""

from dataclasses import asdict
from pathlib import Path

import click

from agent.console.exits import Exit, require_root
from agent.console.terminal import complain, show, show_json
from agent.options.shared import config_option, json_option, timeout_option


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
def command(
    domain: str,
    uri: str,
    require_vf: bool,
    bandwidth: int | None,
    migrate_uri: str | None,
    auto_converge: bool,
    copy_storage: bool,
    tls: bool,
    unsafe: bool,
    timeout: float,
    config_path: Path | None,
    as_json: bool,
) -> Exit:
    """Live-migrate a VM and its definition to the libvirt at URI, such as qemu+ssh://hv2/system.

    Ctrl-C or a failure leaves it here, with its VFs back.
    """
    from agent.vms.migration import Request, migrate
    from agent.vms.waiting import libvirt_failures
    from libvirt_hooks.connection import Connection

    require_root("migrate")
    flags = {"AUTO_CONVERGE": auto_converge, "NON_SHARED_DISK": copy_storage, "TLS": tls, "UNSAFE": unsafe}
    parameters = {name: value for name, value in (("BANDWIDTH", bandwidth), ("URI", migrate_uri)) if value}
    request = Request([name for name, wanted in flags.items() if wanted], parameters, require_vf, timeout)
    with libvirt_failures(), Connection() as source:
        result = migrate(source, domain, uri, request, complain)
    if as_json:
        show_json({"schema": 1, "domain": domain, **asdict(result)})
    else:
        if result.error:
            complain(result.error)
        show([f"Migration of {domain} {result.result} after {result.seconds:.1f} s."])
        show(f"{mac}: {f'VF {vf}' if vf else 'virtio'}" for mac, vf in result.vfs.items())
    return Exit.FINE if result.result == "completed" else Exit.FINDING
