"""The man page and shell completion, made from the commands themselves so that they can't go stale.

click-man writes a page for each subcommand, and every host would need it, since `inhw install` makes the page.
"""

import inspect
from collections.abc import Iterator
from importlib.metadata import version

import click
from click.shell_completion import get_completion_class

from agent.options.shared import DEFAULT_CONFIG

FILES = {
    str(DEFAULT_CONFIG): "The config. inhw init prints one to start from.",
    "/var/lib/inhw": "What inhw changed and what it found there, VF leases, and the history with its bundles.",
    "/run/inhw": "Locks.",
}


def completion(cli: click.Command, shell: str) -> str:
    """A script that asks inhw for the candidates."""
    writer = get_completion_class(shell)
    assert writer is not None
    script = writer(cli, {}, "inhw", "_INHW_COMPLETE")
    # Not source(), which runs this machine's bash to check its version.
    return script.source_template % script.source_vars()


def man_page(cli: click.Command) -> str:
    top = click.Context(cli, info_name="inhw", **cli.context_settings)
    lines = [
        f'.TH INHW 8 "" "inhw {version("inhw")}" "System Administration"',
        ".nh",
        ".ad l",
        ".SH NAME",
        "inhw \\- " + _escape(cli.get_short_help_str(200)),
        ".SH SYNOPSIS",
        _usage(top),
        ".SH DESCRIPTION",
        *_paragraphs(cli.help or ""),
        ".SH OPTIONS",
        *_options(top),
        ".SH COMMANDS",
    ]
    for context in _subcommands(top):
        lines += [f'.SS "{_escape(context.command_path)}"', _usage(context)]
        lines += [*_paragraphs(context.command.help or ""), *_options(context)]
    lines.append(".SH FILES")
    for path, purpose in FILES.items():
        lines += [".TP", f".I {path}", purpose]
    lines += [".SH SEE ALSO", ".BR devlink (8),", ".BR tc\\-flower (8),", ".BR ovs\\-vswitchd (8)"]
    return "\n".join(lines) + "\n"


def _subcommands(parent: click.Context) -> Iterator[click.Context]:
    if not isinstance(group := parent.command, click.Group):
        return
    for name in group.list_commands(parent):
        if (command := group.get_command(parent, name)) and not command.hidden:
            context = click.Context(command, parent, name)
            yield context
            yield from _subcommands(context)


def _usage(context: click.Context) -> str:
    return f"\\fB{_escape(context.command_path)}\\fR {_escape(' '.join(context.command.collect_usage_pieces(context)))}"


def _paragraphs(text: str) -> Iterator[str]:
    """As in click's help, a form feed ends the text and a backspace keeps a paragraph's lines."""
    for paragraph in inspect.cleandoc(text).partition("\f")[0].split("\n\n"):
        first, *rest = map(_escape, paragraph.split("\n"))
        yield from (".PP", ".nf", *rest, ".fi") if first == "\b" else (".PP", first, *rest)


def _options(context: click.Context) -> Iterator[str]:
    """--help is listed once, at the top."""
    for option in context.command.params if context.parent else context.command.get_params(context):
        if record := option.get_help_record(context):
            yield from (".TP", f"\\fB{_escape(record[0])}\\fR", _escape(" ".join(record[1].split())))


def _escape(line: str) -> str:
    special = {"\\": "\\e", "-": "\\-", "'": "\\(aq", "`": "\\(ga", '"': "\\(dq"}
    text = "".join(special.get(char, char) if char.isascii() else f"\\[u{ord(char):04X}]" for char in line)
    return "\\&" + text if text.startswith(".") else text
