"""`--vm`, `--port` and `--match`, which narrow a report."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from agent.console.exits import Exit, Failure

if TYPE_CHECKING:
    from offload_checks.analysis.selection import Selection

_OPTIONS = (
    click.option("--vm", "vms", multiple=True, metavar="NAME", help="Show only what this VM sends and receives."),
    click.option(
        "--port", "ports", multiple=True, metavar="NAME", help="Show only what enters or leaves at this port."
    ),
    click.option(
        "--match",
        "matches",
        multiple=True,
        metavar="TERMS",
        help="Show only the flows that can carry this traffic, such as tcp,dst=192.0.2.7,port=443.",
    ),
)


def selection_options(command: Callable[..., Exit]) -> Callable[..., Exit]:
    """Gives the command a `selection`, which is None when it is to show everything."""

    @functools.wraps(command)
    def with_selection(vms: tuple[str, ...], ports: tuple[str, ...], matches: tuple[str, ...], **rest: Any) -> Exit:
        if not (vms or ports or matches):
            return command(selection=None, **rest)
        from offload_checks.analysis.selection import NotFound

        try:
            return command(selection=_selection(vms, ports, matches), **rest)
        except NotFound as error:
            raise Failure(Exit.USAGE, str(error)) from error

    return functools.reduce(lambda function, option: option(function), reversed(_OPTIONS), with_selection)


def _selection(vms: tuple[str, ...], ports: tuple[str, ...], matches: tuple[str, ...]) -> "Selection":
    from offload_checks.analysis.selection import Selection
    from offload_checks.analysis.traffic_match import BadMatch, parse_match

    for flag, names in (("--vm", vms), ("--port", ports)):
        if "" in names:
            raise click.BadParameter("the name is empty.", param_hint=flag)
    try:
        return Selection(vms, ports, parse_match(",".join(matches)) if matches else None)
    except BadMatch as error:
        raise click.BadParameter(str(error), param_hint="--match") from error
