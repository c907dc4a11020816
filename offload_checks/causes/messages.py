"""Causes from the OVS log, from dmesg and from the extack tracepoint.

None of these lines names a flow. One is taken to be about a flow only if the flow has the traits that
could provoke it, and even then it is no more than likely.
"""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass

from offload_checks.causes.table import CAUSES
from switchdev.drivers import all_drivers

_LAYERS = {"ovs": {"ovs"}, "nic": {"tc"}}
_FAILED = re.compile(
    r"failed to offload flow: (Operation not supported|No such (?:file or directory|device)|Invalid argument"
    r"|File exists|No space left on device|Cannot allocate memory|Device or resource busy|[\w ]{1,40}(?=: ))"
    r"(?:: (\S{1,32}))?"
)
_EXTACK = re.compile(r"(?:^(?!Error: )|msg=|NAK error=.{1,60} - |Error: )(\w{1,20}): (?![0-9])(\S.*)")
_DRIVERS = frozenset({"nfp", "sfc", "cxgb4", "rvu_nicpf", *filter(None, all_drivers())})
DRIVER_NAME = re.compile(rf"\b({'|'.join(_DRIVERS)})(?::| [0-9a-f]{{4}}:)")  # as extack and dmesg give it
_LONGEST = 200


@dataclass(frozen=True)
class Message:
    text: str  # from the telling words on, so that repeats compare equal
    cause: str
    needs: frozenset[str] = frozenset()
    port: str | None = None
    routine: bool = False
    vague: bool = False  # it follows a better message, if there is one

    def fits(self, traits: frozenset[str], port: str) -> bool:
        return self.needs <= traits and self.port in (None, port)


@functools.cache
def _phrases() -> dict[str, tuple[str, frozenset[str]]]:
    return {
        phrase: (cause, frozenset(needs.split()) | _LAYERS.get(entry.section, set()))
        for cause, entry in CAUSES.items()
        for phrase, needs in entry.messages.items()
    }


@functools.cache
def _any_phrase() -> re.Pattern[str]:
    """The longest first, and no digit after a number: action type 2 is not type 20. Most commands never need it."""
    phrases = sorted(_phrases(), key=len)[::-1]
    return re.compile("|".join(re.escape(phrase) + r"(?![0-9])" * phrase[-1].isdigit() for phrase in phrases))


def recognise(line: str, drivers: Collection[str] = ()) -> Message | None:
    """`drivers` names more drivers whose own words count as a refusal."""
    if found := _FAILED.search(line):
        refused = found[1] == "Operation not supported"
        cause = "unknown" if refused else "tc-add-failed"
        return Message(found[0], cause, frozenset({"ovs"}), found[2], routine=refused, vague=True)
    if found := _any_phrase().search(line):
        cause, needs = _phrases()[found[0]]
        if "received NAK" in line and "tc" in needs:
            needs -= {"tc"}  # under skip_sw a driver's refusal leaves the flow in the OVS datapath
        text = _quoted(line, found.start())
        return Message(text, cause, needs - {"routine", "vague"}, routine="routine" in needs, vague="vague" in needs)
    if (found := _EXTACK.search(line)) and (found[1] in _DRIVERS or found[1] in drivers):
        return Message(f"{found[1]}: {found[2]}"[:_LONGEST], "driver-refusal", frozenset({"tc"}), vague=True)
    return None


def _quoted(line: str, start: int) -> str:
    """The message without the time, thread and device in front, which end in a bar, a colon or `msg=`."""
    if (nak := line.find("received NAK", 0, start)) >= 0:
        return line[nak:][:_LONGEST]
    cut = max(
        (at + len(mark) for mark in ("|", ": ", "msg=", "] ") if (at := line.rfind(mark, 0, start)) >= 0), default=0
    )
    return line[max(cut, start - _LONGEST // 2) :][:_LONGEST].strip()
