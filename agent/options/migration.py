"""The options of `migrate` and `evacuate` that are passed on to libvirt."""

from collections.abc import Mapping
from typing import Any

import click

from agent.options.shared import Command, config_option, json_option, timeout_option

# libvirt's name for each.
_FLAGS = {"auto_converge": "AUTO_CONVERGE", "copy_storage": "NON_SHARED_DISK", "tls": "TLS", "unsafe": "UNSAFE"}
_PARAMETERS = {"bandwidth": "BANDWIDTH", "migrate_uri": "URI"}
_OPTIONS = (
    click.option("--require-vf", is_flag=True, help="Refuse a destination where the VM would run on virtio."),
    click.option("--bandwidth", type=click.IntRange(1, 1 << 40), metavar="MIB", help="At most this many MiB a second."),
    click.option("--auto-converge", is_flag=True, help="Slow a guest that changes its memory too fast."),
    click.option("--copy-storage", is_flag=True, help="Copy disks that the hosts don't share."),
    click.option("--tls", is_flag=True, help="Encrypt the memory on its way."),
    click.option("--unsafe", is_flag=True, help="Migrate even if libvirt doubts that the disks are shared safely."),
    timeout_option,
    config_option,
    json_option,
)


def migration_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def for_libvirt(options: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Its flags and its parameters."""
    flags = [name for option, name in _FLAGS.items() if options[option]]
    return flags, {name: options[option] for option, name in _PARAMETERS.items() if options.get(option)}
