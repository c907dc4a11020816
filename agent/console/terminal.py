"""Printing. Names and dumps come from other people, so nothing reaches the terminal as a control code."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO


def plain(text: str) -> str:
    """Spell out every character that a terminal would act on, line breaks included."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def show(lines: Iterable[str], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    stream.writelines(plain(line) + "\n" for line in lines)
    stream.flush()


def complain(message: str) -> None:
    show((f"inhw: {line}" for line in message.split("\n")), sys.stderr)


def show_json(document: object) -> None:
    # The default ASCII output escapes C1 and bidirectional controls too.
    sys.stdout.write(json.dumps(document) + "\n")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> list[str]:
    """Lay out columns; those whose index is in `right` hold numbers. None shows as a dash."""
    cells = [list(header), *([plain("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    justify = [str.rjust if index in right else str.ljust for index in range(len(header))]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(justify, row, widths, strict=True)).rstrip()
        for row in cells
    ]
