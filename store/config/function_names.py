"""The names of subfunctions and of a DPU's host's functions, as the kernel spells them. One can stand for a range."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

NAME = re.compile(r"(?:c([0-9]{1,3}))?pf([0-9]{1,3})(?:(vf|sf)([0-9]{1,10})(?:-([0-9]{1,10}))?)?")
NUMBERED = re.compile(r"(.*[vs]f)([0-9]+)(?:-([0-9]+))?")
LONGEST_RANGE = 1024
EXAMPLES = 'Write "c1pf0" for the host\'s PF, "c1pf0vf3" or "c1pf0vf0-7" for its VFs, or "pf0sf5" for a subfunction.'


def check(text: str) -> str:
    if (found := NAME.fullmatch(text.strip().lower())) is None:
        raise ValueError(f"{text!r} is not a function's name. {EXAMPLES} `inhw status` lists them.")
    controller, pf, kind = int(found[1] or 0), int(found[2]), found[3]
    if not controller and kind != "sf":
        raise ValueError(f"{text!r} is this machine's own. {EXAMPLES} Its own VFs go in [[nic.vf]].")
    name = f"c{controller}pf{pf}" if controller else f"pf{pf}"
    if kind is None:
        return name
    first, last = int(found[4]), int(found[5] or found[4])
    if not 0 <= last - first < LONGEST_RANGE:
        raise ValueError(f"{text!r} is not a range of 1 to {LONGEST_RANGE} functions. Put the lower number first.")
    return _spell(name + kind, first, last)


def expand(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if found := NUMBERED.fullmatch(name):
            yield from (f"{found[1]}{number}" for number in range(int(found[2]), int(found[3] or found[2]) + 1))
        else:
            yield name


def contract(names: Iterable[str]) -> tuple[str, ...]:
    """The inverse of `expand`: neighbours become a range."""

    def run_of(entry: tuple[int, str]) -> tuple[str, int, int]:
        found = NUMBERED.fullmatch(entry[1])
        return (found[1], int(found[2]) - entry[0], int(found[2]) // LONGEST_RANGE) if found else (entry[1], 0, 0)

    spelled = []
    for (stem, offset, _), run in groupby(enumerate(names), run_of):
        members = list(run)
        first, last = members[0][0] + offset, members[-1][0] + offset
        spelled.append(stem if members[0][1] == stem else _spell(stem, first, last))
    return tuple(spelled)


def _spell(stem: str, first: int, last: int) -> str:
    return f"{stem}{first}" if first == last else f"{stem}{first}-{last}"
