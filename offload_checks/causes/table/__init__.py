"""The one table of causes, a file for each section. An id is never renamed: scripts and alerts name it.

An entry's `fixes` holds sharper advice for some of its cases. Its `messages` maps words from a log line
to the traits that a flow must have for the line to be about it (see `Shape.traits`). Among the traits may stand:

    routine    healthy hosts print the line too
    vague      a better line usually comes with it
    any-card   a card also says it of a tunnel's filter that another card takes
    fix=CASE   the line picks this one of `fixes`

`syndromes` does the same for the codes of mlx5's firmware, each of which picks the fix that is named after it.
The section `nic` holds what mlx5 refuses, unless an entry has `any_driver`.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from offload_checks.model.flows import Cause, Confidence

Section = Literal["ovs", "nic", "cpu", "host", "expected"]
SECTIONS: tuple[Section, ...] = ("ovs", "nic", "cpu", "host", "expected")


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    when: str
    fix: str
    fixes: dict[str, str] = {}
    messages: dict[str, str] = {}
    syndromes: dict[str, str] = {}
    any_driver: bool = False
    section: Section = "host"

    @property
    def expected(self) -> bool:
        return self.section == "expected"


@cache
def _load(section: Section) -> dict[str, Entry]:
    entries = msgspec.toml.decode(Path(__file__).with_name(f"{section}.toml").read_bytes(), type=dict[str, Entry])
    return {name: msgspec.structs.replace(entry, section=section) for name, entry in entries.items()}


class _Table(Mapping[str, Entry]):
    """Reads a file when it is first needed: parsing them all is a tenth of a check's start."""

    def __getitem__(self, name: str) -> Entry:
        for entries in map(_load, reversed(SECTIONS)):  # most hosts have only expected causes
            if name in entries:
                return entries[name]
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (name for section in SECTIONS for name in _load(section))

    def __len__(self) -> int:
        return sum(len(_load(section)) for section in SECTIONS)

    def read(self) -> None:
        for section in SECTIONS:
            _load(section)


CAUSES = _Table()


class Clue(NamedTuple):
    """What one rule found."""

    id: str
    evidence: str
    confidence: Confidence = "certain"
    case: str = ""  # picks from the entry's `fixes`
    rare: bool = False  # it can explain a refusal, but most hosts take such a flow

    def cause(self) -> Cause:
        entry = CAUSES[self.id]
        return Cause(self.id, self.evidence, entry.fixes.get(self.case, entry.fix), self.confidence, entry.expected)
