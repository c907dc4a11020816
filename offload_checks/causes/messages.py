"""Causes from the OVS log, from dmesg and from the extack tracepoint.

None of these lines names a flow. One is taken to be about a flow only if the flow has the traits that
could provoke it, and even then it is no more than likely.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from dataclasses import replace

from light import record, regex
from offload_checks.causes.ports import may_be_one_port
from offload_checks.causes.subject import Subject
from offload_checks.causes.table import CAUSES, Clue
from switchdev.drivers import all_drivers

LAYERS = frozenset({"ovs", "tc"})
_SECTION_LAYERS = {"ovs": {"ovs"}, "nic": {"tc"}}
_FAILED = regex(
    r"failed to offload flow: (Operation not supported|No such (?:file or directory|device)|Invalid argument"
    r"|File exists|No space left on device|Cannot allocate memory|Device or resource busy|[\w ]{1,40}(?=: ))"
    r"(?:: ([\w.@-]{0,31}\w))?"
)
_PUT_FAILED = regex(r"\|dpif_offload[\w()]{0,40}\|\w{3,4}\|\S{1,40}: (failed to put\S{0,30} \(([\w ]{1,40})\))")
_DRIVERS = frozenset({"nfp", "sfc", "cxgb4", "rvu_nicpf", "i40e", "mlxsw_spectrum", *filter(None, all_drivers())})
DRIVER_NAME = regex(rf"\b({'|'.join(_DRIVERS)})(?::| [0-9a-f]{{4}}:)")  # as extack and dmesg give it
_EXTACK = regex(r"(?:^|(?<=msg=)|(?<= - )|(?<=Error: )|(?<=Warning: ))(\w{1,20}): (?![0-9])(?=\S)")
# What a driver prints as it loads looks the same once dmesg's time is gone.
_LOADING = regex(r"loading out-of-tree|module verification|unknown parameter|probe of|Copyright|\bDriver\b(?! su)")
_ANSWER = regex(r"(?:^|\s)Error: ")
_SYNDROME = regex(r"syndrome\W{1,3}0x0*([0-9a-f]{1,8})\b", re.IGNORECASE)
_NO_ROOM = regex(r"status (?:limits exceeded|no resources)")
_OUTPUT = regex(r"devices \S{1,15} (\S{1,15}) not on same switch")
_LONGEST = 200


@record
class Message:
    text: str  # from the telling words on, so that repeats compare equal
    cause: str
    needs: frozenset[str] = frozenset()
    port: str | None = None
    routine: bool = False
    vague: bool = False  # it follows a better message, if there is one
    case: str = ""
    output: str | None = None
    any_card: bool = False  # a card says it of a filter that was meant for another

    def clue(self) -> Clue:
        return Clue(self.cause, f'"{self.text}"', "likely", self.case)

    def fits(self, subject: Subject, devices: Collection[str]) -> bool:
        """`devices` has the input ports of all flows."""
        return self.needs <= subject.traits and self.names_its_ports(subject, devices)

    def names_its_ports(self, subject: Subject, devices: Collection[str]) -> bool:
        if self.port and not may_be_one_port(self.port, subject.source, subject.shape.decap, devices):
            return False
        return not self.output or any(port.name == self.output or port.name.isdigit() for _, port in subject.targets)


def _template(cause: str, notes: str, case: str = "") -> Message:
    words = set(notes.split())
    marks = {word for word in words if word in ("routine", "vague", "any-card") or word.startswith("fix=")}
    needs = frozenset(words - marks) | _SECTION_LAYERS.get(CAUSES[cause].section, set())
    case = next((mark.removeprefix("fix=") for mark in marks if mark.startswith("fix=")), case)
    return Message("", cause, needs, None, "routine" in marks, "vague" in marks, case, None, "any-card" in marks)


@functools.cache
def _phrases() -> dict[str, Message]:
    return {words: _template(name, notes) for name, entry in CAUSES.items() for words, notes in entry.messages.items()}


@functools.cache
def _syndromes() -> dict[str, Message]:
    return {
        code: _template(name, notes, code) for name, entry in CAUSES.items() for code, notes in entry.syndromes.items()
    }


@functools.cache
def _any_phrase() -> re.Pattern[str]:
    """The longest first, and no digit after a number: action type 2 is not type 20. Most commands never need it."""
    phrases = sorted(_phrases(), key=len)[::-1]
    return re.compile("|".join(re.escape(phrase) + r"(?![0-9])" * phrase[-1].isdigit() for phrase in phrases))


def recognise(line: str, drivers: Collection[str] = ()) -> Message | None:
    """`drivers` names more drivers whose own words count as a refusal."""
    if "failed to " in line and (message := _failed_add(line)):
        return message
    found = _any_phrase().search(line)
    syndrome = _SYNDROME.search(line) if "yndrome" in line else None
    if syndrome and (known := _syndromes().get(f"0x{syndrome[1].lower()}")):
        return replace(known, text=_quoted(line, (found or syndrome).start()))
    if found:
        return _refined(replace(_phrases()[found[0]], text=_quoted(line, found.start())), line)
    for found in _EXTACK.finditer(line) if ": " in line else ():
        if (found[1] in _DRIVERS or found[1] in drivers) and (found.start() or not _LOADING.search(line)):
            return Message(line[found.start() :][:_LONGEST], "driver-refusal", frozenset({"tc"}), vague=True)
    return None


def _failed_add(line: str) -> Message | None:
    if found := _FAILED.search(line):
        text, error, port = found[0], found[1], found[2]
    elif found := _PUT_FAILED.search(line):
        text, error, port = found[1], found[2], None
    else:
        return None
    refused = error == "Operation not supported"
    cause, case = ("unknown", "ovs") if refused else ("tc-add-failed", error)
    return Message(text, cause, frozenset({"ovs"}), port, routine=refused, vague=True, case=case)


def _refined(message: Message, line: str) -> Message:
    """By what else the line says."""
    if "received NAK" in line:  # under skip_sw a driver's refusal leaves the flow in the OVS datapath
        message = replace(message, needs=message.needs - {"tc"}, any_card=False)
    if _ANSWER.search(line):  # somebody's command failed, whatever else is well on the host
        message = replace(message, routine=False, any_card=False)
    if message.cause == "driver-refusal" and _NO_ROOM.search(line):
        message = replace(message, case="full")
    output = _OUTPUT.search(line)
    return replace(message, output=output[1]) if output else message


def _quoted(line: str, start: int) -> str:
    """The message without the time, thread and device in front, which end in a bar, a colon or `msg=`."""
    if (nak := line.find("received NAK", 0, start)) >= 0:
        return line[nak:][:_LONGEST]
    cut = max(
        (at + len(mark) for mark in ("|", ": ", "msg=", "] ") if (at := line.rfind(mark, 0, start)) >= 0), default=0
    )
    return line[max(cut, start - _LONGEST // 2) :][:_LONGEST].strip()
