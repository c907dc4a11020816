"""Fits lines and tables to a width, and drops nothing. A width of None means that there is no limit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial

from light import regex

_HANGING_INDENT = 4
# A command stands between backticks, or follows a colon as in "Run: sudo inhw check".
_COMMAND = r"`[^`]*`|(?<=: )(?:sudo|inhw|virsh|systemctl|ovs-vsctl|devlink|tc|modprobe|apt)(?: [^ (`]+){1,6}"
_WORD = regex(rf"( *)((?:-> )?(?:{_COMMAND}|[^ ])+)")
_SHELL_WORD = regex(r"""(?:'[^']*'|"[^"]*"|[^ ])+""")
_FLOW_BREAK = regex(r"(?<=,)|(?=/(?:ffff|0x)[0-9a-f:]{16})")  # after a comma, or before a long mask


def plain(text: str) -> str:
    """Spell out every character that a terminal would act on, line breaks included."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def cell_len(text: str) -> int:
    """Of plain text. rich is loaded only for what is not ASCII, since that takes longer than most reports."""
    if text.isascii():
        return len(text)
    from rich import cells

    return cells.cell_len(text)


class Row(str):
    """One line of a table at its full width. `narrowed` lays the same cells out for a smaller width."""

    narrowed: Callable[[int], list[str]]


def fit(line: str, width: int | None) -> list[str]:
    if width is None:
        return [plain(line)]
    parts = line.narrowed(width) if isinstance(line, Row) else [plain(line)]
    return [wrapped for part in parts for wrapped in _wrap(part, width)]


def _wrap(line: str, width: int) -> list[str]:
    if cell_len(line) <= width:
        return [line]
    indent = " " * min(len(line) - len(line.lstrip()) + _HANGING_INDENT, width // 2)
    lines = [""]
    for gap, word in _WORD.findall(line.rstrip()):
        pieces, separator, continuation = _split(word, width - len(indent))
        for number, piece in enumerate(pieces):
            longer = lines[-1] + (separator if number else gap) + piece
            if lines[-1] and cell_len(longer + continuation) > width:
                lines[-1] += continuation if number else ""
                lines.append(indent + piece)
            else:
                lines[-1] = longer
    return lines


def _split(word: str, room: int) -> tuple[list[str], str, str]:
    """The pieces of a word, what stands between them on one line, and what ends a line that breaks between them."""
    if cell_len(word) <= room or word.startswith("/"):  # a path has to stay whole to be pasted
        return [word], "", ""
    if word.count("`") > 1:
        return _SHELL_WORD.findall(word), " ", " \\"
    from rich.cells import chop_cells

    return [piece for part in _FLOW_BREAK.split(word) for piece in chop_cells(part, room)], "", ""


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int] = (), indent: str = ""
) -> list[str]:
    """Lay out columns; those whose index is in `right` hold numbers. None shows as a dash.

    Where the table is too wide, its widest columns move to a line below each row, or the first to a line above it.
    """
    cells = [header, *([plain("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]
    columns = range(len(header))

    def aligned(row: Sequence[str], kept: Iterable[int]) -> str:
        pads = ((index, " " * (widths[index] - cell_len(row[index]))) for index in kept)
        return "  ".join(pad + row[index] if index in right else row[index] + pad for index, pad in pads).rstrip()

    @cache
    def kept_in(width: int) -> list[int]:
        empty = {index for index in columns if all(row[index] in ("-", "") for row in cells[1:])}
        kept = sorted(columns, key=lambda index: (index in empty, widths[index]))
        while len(kept) > 1 and len(indent) + sum(widths[index] + 2 for index in kept) - 2 * (0 in kept) > width:
            kept.pop()
        return sorted(kept)

    def narrowed(row: Sequence[str], width: int) -> list[str]:
        kept, whole = kept_in(width), indent + aligned(row, columns)
        if kept == list(columns[:-1]) and cell_len(whole) <= width:  # one long last cell need not move the others
            return [whole]
        lines = [aligned(row, kept)] if 0 in kept else [row[0], f"  {aligned(row, kept)}"]
        moved = [f"{header[i]}: {row[i]}" for i in columns[1:] if i not in kept and row[i] not in ("-", "")]
        if moved and row is not header:
            lines.append("  " + "  ".join(moved))
        return [indent + line for line in lines]

    def line(row: Sequence[str]) -> Row:
        whole = Row(indent + aligned(row, columns))
        whole.narrowed = partial(narrowed, row)
        return whole

    return list(map(line, cells))


def paragraphs(*sections: Iterable[str]) -> Iterator[str]:
    """The sections that are not empty, with a blank line between each two."""
    for number, section in enumerate(filter(None, map(list, sections))):
        yield from ["", *section] if number else section
