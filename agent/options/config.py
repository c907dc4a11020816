"""Finding the config that a command should use."""

import os
from pathlib import Path

from agent.options.shared import DEFAULT_CONFIG
from store.config import Config, load


def required_config(path: Path | None) -> Config:
    return load(path or DEFAULT_CONFIG)


def optional_config(path: Path | None) -> Config | None:
    """None when no file was named and the default one doesn't exist. A named file must exist."""
    return required_config(path) if path or os.path.lexists(DEFAULT_CONFIG) else None
