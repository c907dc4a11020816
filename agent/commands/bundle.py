"""`inhw bundle`: one archive of all that a diagnosis needs."""

from __future__ import annotations

import os
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.console.exits import Exit, Failure, require_root
from agent.console.terminal import complain, show_either
from agent.options.shared import DEFAULT_CONFIG, config_option, json_option, number_option, optional_config
from store.errors import ConfigError

if TYPE_CHECKING:
    from offload_checks.bundle.contents import Bundle

_INTERVAL = 1


@click.command("bundle")
@config_option
@json_option
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="A new file to write.  [default: inhw-bundle-DATE-TIME.tar.gz]",
)
@click.option("--redact", is_flag=True, help="Replace addresses and names with consistent substitutes.")
@number_option("--timeout", click.IntRange(1, 3600), 30, "How long each tool whose output is kept may run.")
@click.option("--no-firmware", is_flag=True, help="Don't run mstconfig, which locks the card for seconds.")
def command(
    config_path: Path | None, as_json: bool, output: Path | None, redact: bool, timeout: int, no_firmware: bool
) -> Exit:
    """Write a support archive, which `inhw explain` reads on any machine.

    Changes nothing else, and needs no config. A source that fails is listed and the rest is still written.
    Exits with 3 when `inhw check` would have.
    """
    from offload_checks.bundle import BundleError
    from offload_checks.bundle.contents import encode
    from store.files import write_atomically

    path = output or Path(time.strftime("inhw-bundle-%Y%m%d-%H%M%S.tar.gz"))
    if os.path.lexists(path):
        raise Failure(Exit.USAGE, f"{path}: it exists, and a bundle replaces nothing. Give --output a new file name.")
    if not os.path.isdir(path.parent):
        raise Failure(Exit.USAGE, f"{path.parent}: no such directory. Give --output a file in one that exists.")
    require_root("bundle")
    try:
        bundle = _collect(config_path, redact, timeout, not no_firmware)
    except BundleError as error:
        raise Failure(Exit.FINDING, f"{path}: {error}") from error
    data = encode(bundle)
    try:
        write_atomically(path, data, mode=0o600)
    except OSError as error:
        raise Failure(Exit.USAGE, f"{path}: {error.strerror}. Choose another place with --output.") from error

    failures = bundle.manifest.failures
    document = {"schema": 1, "path": str(path), "bytes": len(data), "redacted": redact, "failures": failures}
    holds = "Look through it before you share it." if redact else "It holds addresses and names; see --redact."
    show_either(as_json, document, [f"Wrote {path} ({len(data):,} bytes). {holds}"])
    for source, reason in failures.items():
        complain(f"could not collect {source}: {reason}")
    blind = any(sample and sample.host.failures for sample in (bundle.samples.before, bundle.samples.after))
    return Exit.BLIND if blind else Exit.FINE


def _collect(config_path: Path | None, redact: bool, timeout: float, ask_firmware: bool) -> Bundle:
    from agent.options.ovn import access_of
    from agent.reports.bundle import with_report
    from offload_checks.bundle import gather, redaction
    from store.config.reader import SIZE_LIMIT

    config, failures = None, {}
    path = config_path or DEFAULT_CONFIG
    try:
        config = optional_config(config_path)
    except ConfigError as error:
        # A broken config may be the very thing to diagnose. A mistyped path is not.
        if config_path and not os.path.isfile(config_path):
            raise
        # The errors quote the config, so a redacted bundle leaves them out.
        failures["config"] = "it has errors, which `inhw plan` lists" if redact else str(error)
    devices = [nic.device for nic in config.nics] if config else []
    bundle = gather.gather(_INTERVAL, timeout, devices, ask_firmware, access_of(config))
    manifest = replace(bundle.manifest, failures=bundle.manifest.failures | failures)
    bundle = replace(bundle, manifest=manifest)
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:  # if it can't be read, loading it failed too, and is listed
            text = file.read(SIZE_LIMIT).decode(errors="backslashreplace")
            bundle = replace(bundle, texts=bundle.texts | {redaction.CONFIG: text})
    return with_report(redaction.redact(bundle, config, secrets.token_bytes(32)) if redact else bundle)
