"""`inhw run`"""

from __future__ import annotations

from pathlib import Path

import click

from agent.console.exits import require_root
from agent.options.shared import config_option


@click.command("run")
@config_option
def command(config_path: Path | None) -> None:
    """Run the service: serve metrics and repair drift.

    With no config it only observes. SIGHUP reloads the config. Stopping it never touches forwarding.
    """
    from agent.daemon.log import start_logging
    from agent.daemon.service import Service

    service = Service(config_path)
    require_root("run")
    start_logging()
    service.run()
