"""The `inhw` command: finds the subcommand and turns failures into a message and an exit status."""

from __future__ import annotations

import gc
import importlib
import io
import pkgutil
import signal
import sys

import click

from agent import commands
from agent.console import streams
from agent.console.exits import Exit, Failure
from agent.console.terminal import complain, show
from ovs_flows.errors import OvsError
from store.errors import ConfigError, LockBusy, StoreError
from switchdev.errors import HostError

# Imports and scans make very many objects and hardly a cycle, so the usual collections would find nothing.
_OBJECTS_PER_COLLECTION = 200_000


class LazyGroup(click.Group):
    """Imports only the subcommand that runs, so that each starts fast."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command


@click.group("inhw", cls=LazyGroup, context_settings={"help_option_names": ["--help", "-h"]})
@click.version_option(package_name="inhw", message="inhw %(version)s")
def cli() -> None:
    """Bring Open vSwitch to hardware offload, and say which flows run on the CPU and why.

    Exit status: 0 fine; 1 a finding or a failed change; 2 bad usage, config or input; 3 could not inspect.
    """


def run(arguments: list[str] | None = None) -> int:
    """Run a command line. A subcommand returns its exit status, or None when all is fine."""
    try:
        return int(cli.main(arguments, "inhw", standalone_mode=False) or Exit.FINE)
    except click.ClickException as error:
        error.show(text := io.StringIO())
        show(text.getvalue().splitlines(), sys.stderr)
        return Exit.USAGE
    except click.Abort:
        return 128 + signal.SIGINT
    except Failure as error:
        complain(str(error))
        return error.status
    except ConfigError as error:
        complain(str(error))
        return Exit.USAGE
    except LockBusy as error:
        complain(str(error))
        return Exit.FINDING
    except (HostError, OvsError, StoreError) as error:
        complain(str(error))
        return Exit.BLIND


def main() -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    streams.guard()
    status = run()
    if error := streams.output_fault():
        complain(f"the output is incomplete: {error.strerror}.")
        status = status or Exit.USAGE
    gc.freeze()  # spares the collections at exit
    sys.exit(status)
