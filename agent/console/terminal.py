"""Printing. Names and dumps come from other people, so nothing reaches the terminal as a control code."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from typing import TextIO

from agent.console.layout import fit

_NARROWEST = 40


def width_of(stream: TextIO) -> int | None:
    """COLUMNS, or else the terminal's width. A pipe or a file has none, so that grep finds whole lines."""
    try:
        columns = int(os.environ.get("COLUMNS", ""))
    except ValueError:
        columns = (os.get_terminal_size(stream.fileno()).columns or 80) if stream.isatty() else 0
    return max(columns, _NARROWEST) if columns > 0 else None


def show(lines: Iterable[str], stream: TextIO | None = None, wrap: bool = True) -> None:
    stream = stream or sys.stdout
    width = width_of(stream) if wrap else None
    stream.writelines(part + "\n" for line in lines for part in fit(line, width))
    stream.flush()


def complain(message: str) -> None:
    show((f"inhw: {line}" for line in message.split("\n")), sys.stderr)


def show_json(document: object) -> None:
    # The default ASCII output escapes C1 and bidirectional controls too.
    sys.stdout.write(json.dumps(document) + "\n")


def show_either(as_json: bool, document: object, lines: Iterable[str]) -> None:
    if as_json:
        show_json(document)
    else:
        show(lines)
