"""What `selftest` and `bench` share: the options that pick VFs and a peer, and the errors of that choice."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.console.exits import Exit, Failure, require_root
from agent.console.terminal import show
from agent.options.shared import Command, number_option, optional_config

if TYPE_CHECKING:
    from offload_checks.selftest.choice import Wish
    from store.config import Config


def _peer(_context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    try:
        address = ip_address(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is not an IP address. Give the other host's tunnel endpoint.") from None
    special = address.is_multicast or address.is_unspecified or address.is_loopback or address.is_link_local
    if special or "%" in value:
        raise click.BadParameter(f"{value} can't be another host's tunnel endpoint.")
    return str(address)


def _pair(_context: click.Context, _option: click.Parameter, value: tuple[str, ...]) -> tuple[str, ...]:
    if len(value) not in (0, 2):
        raise click.BadParameter("give it twice: the sender, then the receiver.")
    return value


def vf_options(command: Command) -> Command:
    options = (
        click.option("--nic", metavar="DEVICE", help="The port to test, by PCI address or uplink name."),
        click.option(
            "--vf",
            "vfs",
            multiple=True,
            callback=_pair,
            metavar="VF",
            help="A VF to use, by PCI address, netdev or representor. Give it twice.  [default: two free ones]",
        ),
        click.option("--peer", callback=_peer, metavar="ADDRESS", help="The other host's tunnel endpoint."),
        number_option("--wait", click.IntRange(1, 86400), 120, "How long to wait for the peer."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def progress(message: str) -> None:
    show([message], sys.stderr)


def _reserved(config: Config, named: bool) -> dict[str, str]:
    """An orchestrator may hand out a free VF at any moment, so only the operator can say that one is to spare."""
    from libvirt_hooks.vfs import pool
    from store.journal import former_names
    from switchdev.inventory import observe

    if not any(each.vm_pool or each.external_vfs for each in config.nics):
        return {}
    inventory = observe()
    marked = (inventory.find_nic(each.device, former_names()) for each in config.nics if each.external_vfs)
    theirs = () if named else (vf.pci for nic in marked if nic for vf in nic.vfs)
    reserved = dict.fromkeys(theirs, "is an orchestrator's, and is used only if named with --vf")
    return reserved | {vf.pci: "is in the vm_pool" for _, _, vf in pool(config, inventory)}


@contextmanager
def vf_request(
    command: str, config_path: Path | None, nic: str | None, vfs: tuple[str, ...], peer: str | None
) -> Iterator[Wish]:
    from offload_checks.selftest.choice import BadChoice, NoVfs, Wish

    config = optional_config(config_path)
    require_root(command)
    reserved = _reserved(config, named=bool(vfs)) if config else {}
    try:
        yield Wish(nic, vfs, peer, reserved)
    except BadChoice as error:
        raise Failure(Exit.USAGE, str(error)) from error
    except NoVfs as error:
        raise Failure(Exit.BLIND, str(error)) from error
