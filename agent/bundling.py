"""Puts a bundle together: the host's part, the config, and the report as this release words it."""

import os
import secrets
from dataclasses import replace
from pathlib import Path

from agent.console.layout import plain
from agent.options.config import optional_config
from agent.options.shared import DEFAULT_CONFIG
from agent.reports.bundle import bundle_lines, judge
from offload_checks.bundle import gather, redaction
from offload_checks.bundle.contents import Bundle
from store.config.reader import SIZE_LIMIT
from store.errors import ConfigError

_INTERVAL = 1


def make_bundle(config_path: Path | None, redact: bool, timeout: float) -> Bundle:
    config, failures = None, {}
    path = config_path or DEFAULT_CONFIG
    try:
        config = optional_config(config_path)
    except ConfigError as error:
        # A broken config may be the very thing to diagnose. A mistyped path is not.
        if config_path and not os.path.isfile(config_path):
            raise
        # Its errors quote it.
        failures["config"] = "it has errors, which `inhw plan` lists" if redact else str(error)
    bundle = gather.gather(_INTERVAL, timeout, [nic.device for nic in config.nics] if config else ())
    manifest = replace(bundle.manifest, failures=bundle.manifest.failures | failures)
    bundle = Bundle(manifest, bundle.samples, bundle.texts | _config_text(path))
    if redact:
        bundle = redaction.redact(bundle, config, secrets.token_bytes(32))
    report = "".join(f"{plain(line)}\n" for line in bundle_lines(bundle, *judge(bundle)))
    return replace(bundle, texts={"report.txt": report} | bundle.texts)


def _config_text(path: Path) -> dict[str, str]:
    if not os.path.isfile(path):
        return {}
    try:
        with path.open("rb") as file:
            return {redaction.CONFIG: file.read(SIZE_LIMIT).decode(errors="backslashreplace")}
    except OSError:
        return {}  # loading it failed too, and that is listed
