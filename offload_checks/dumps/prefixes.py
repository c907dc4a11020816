"""Takes off what pdsh, the journal, `cat -n` or `grep -n` put before each line of tc's output.

A filter's first line shows where the prefix ends. The lines that follow are known by having the same one, apart from
its times, line numbers and process ids.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from offload_checks.dumps.context import read_command
from offload_checks.dumps.tc_text import HEADER
from offload_checks.dumps.unwrap import flow_start

_FIELD = re.compile(r"\s*((?:\[[^\]]{0,60}\]|\S)\S*)")  # dmesg pads its time inside the brackets
_VARYING = re.compile(
    r"(?![0-9]+(?:\.[0-9]+){3})(?:[-+0-9:.,/TZ|()\[\] ]|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
    r"|Mon|Tue|Wed|Thu|Fri|Sat|Sun|[AP]M)*"
)
# grep puts a colon on a line that matched and a dash on those around it. `logger` has a new pid for each line.
_LAST_NUMBER = re.compile(r"(?:[:-][0-9]+|\[[0-9]+\])?[:-]$")
_GLUED = re.compile(r"(?<=[:|+\]-])(?=filter\s)")
_JSON_OPENING = re.compile(r"(?<=[\s:])\[ ?\{?$")
_LONGEST = 200
_MOST_FIELDS = 12

Speaker = tuple[str, ...]  # a prefix without its times and line numbers


def _fields(line: str) -> Iterator[tuple[Speaker, int]]:
    """Each way to take the line's first words for a prefix, and where that one ends."""
    speaker: Speaker = ()
    end = 0
    while len(speaker) < _MOST_FIELDS and (found := _FIELD.match(line, end, _LONGEST + 1)):
        speaker += ("" if _VARYING.fullmatch(found[1]) else _LAST_NUMBER.sub("", found[1]),)
        yield speaker, (end := found.end())


def _opening(line: str) -> tuple[Speaker, str] | None:
    """The prefix and the rest of a line that begins tc's output after a prefix."""
    if "filter " in line:
        line = _GLUED.sub(" ", line, count=1)
        found = HEADER.search(line)
    else:
        found = _JSON_OPENING.search(line) if line.endswith(("[", "{")) else None
    prefix = line[: found.start()] if found and found.start() <= _LONGEST else ""
    if not prefix or '"' in prefix or read_command(prefix) or flow_start(prefix) is not None:
        return None
    *_, (speaker, _) = _fields(prefix)
    return speaker, line[len(prefix) :]


def without_prefixes(lines: Iterable[str]) -> Iterator[str]:
    """pdsh mixes the lines of its hosts. All but the first host's are held back until the next command."""
    speakers: set[Speaker] = set()
    most_fields = 0
    held: dict[Speaker | None, list[str]] = {}
    first = last = None
    for line in lines:
        known = _known(line, speakers, most_fields) if speakers else None
        text = line
        if spoken := known or _opening(line):
            last, text = spoken
            speakers.add(last)
            first, most_fields = first or last, max(most_fields, len(last))
        elif first and read_command(line):
            yield from (each for waiting in held.values() for each in waiting)
            held, first, last = {}, None, None
        if last == first:
            yield text
        else:
            held.setdefault(last, []).append(text)
    yield from (each for waiting in held.values() for each in waiting)


def _known(line: str, speakers: set[Speaker], most_fields: int) -> tuple[Speaker, str] | None:
    line = _GLUED.sub(" ", line, count=1) if "filter " in line else line
    found = None
    for speaker, end in _fields(line):
        if speaker in speakers:
            found = speaker, line[end:].lstrip()
        if len(speaker) == most_fields:
            break
    return found
