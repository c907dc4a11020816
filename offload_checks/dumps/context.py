"""What the lines around a dump say about it: the command that took it, and port names."""

from __future__ import annotations

import re
from typing import NamedTuple

from offload_checks.dumps.datapath import UNPLACED, Placement

_PROGRAMS = r"(?:ovs-\w+|ovn-\w+|tc|ip|cat|tail|less|grep|dmesg|journalctl|ethtool|devlink|conntrack|sudo|watch|ping)"
_PROMPT = re.compile(
    rf"(?:\(\S{{1,40}}\) ?)?\[?[\w.-]{{1,40}}@[^#$%]{{1,120}}[#$%](?:\s|$|{_PROGRAMS})"
    rf"|\S{{0,60}}\$\s|\S{{0,60}}[#%]\s*{_PROGRAMS}\s|(?:sudo\s+)?ovs-\w{{1,10}}ctl\s(?!\()|sh-[0-9.]{{1,6}}[#$]"
)
_DUMP_FLOWS = re.compile(r"(?:appctl|dpctl|dpif)\b.{0,120}?dump-flows|dump-flows (?:-m )?type=")
_LISTED = re.compile(r"(?:sudo\s+)?ovs-\w{1,10}ctl\s")
_PIPE = re.compile(r"\|\s?(e?grep|head|tail|awk|sed)\b")
_PRINTS_NO_FLOW = re.compile(r"\|\s?(?:wc\b|e?grep\s+(?:-\w+\s+){0,3}(?:-\w{0,4}c|--count))|\s1?>>?\s?[\w/~.$]")
_TYPE = re.compile(r"(?<![\w-])type=[\"']?([a-z,-]{1,80})")
_TC = re.compile(r"(?<![\w-])tc\s+(?:-\S{1,20}\s+(?:\w{1,20}\s+)?){0,8}(?:f|fil\w{0,3}|monitor)\b")
_DEVICE = re.compile(r"\bdev\s+([\w.-]{1,15})(?![\w.-])")
_PORT = re.compile(r"port ([0-9]{1,5}): ([\w.-]{1,15})(?: \(|$)")
_NO_OUTPUT = re.compile(r"\b(?:nothing|empty|no (?:output|flows?|results?))\b", re.IGNORECASE)
_ANOTHER_DUMP = re.compile(r"offload|software|\bdump\b", re.IGNORECASE)
_TYPES: dict[str, Placement] = {
    "offloaded": ("hardware", "tc"),
    "non-offloaded": ("software", None),
    "ovs": ("software", "ovs"),
    "tc": ("unknown", "tc"),
}


class Command(NamedTuple):
    """What a command line says about the output below it."""

    types: str | None = None  # the `type=` of dump-flows
    pipe: str | None = None  # the program that the output went through, if it is one that drops lines
    device: str | None = None  # of tc, as is the next
    egress: bool = False
    prints_flows: bool = True  # False: it counts them, or writes them to a file
    typed: bool = False  # it follows a prompt, so its output is what comes next


def read_command(line: str) -> Command | None:
    """None if the line is no command."""
    dumps_flows, dumps_tc = "dump-flows" in line and _DUMP_FLOWS.search(line), "tc" in line and _TC.search(line)
    if not (dumps_flows or dumps_tc or _PROMPT.match(line)):
        return None
    # When a sentence names two types, either could have made what follows.
    types = {found.strip(",-") for found in _TYPE.findall(line)} - {"all"}
    only = types.pop() if dumps_flows and len(types) == 1 and not _NO_OUTPUT.search(line) else None
    pipe, device = _PIPE.search(line), _DEVICE.search(line) if dumps_tc else None
    egress, program = bool(dumps_tc) and "egress" in line.split(), dumps_flows or dumps_tc
    prints_flows = not (program and _PRINTS_NO_FLOW.search(line, program.end()))
    typed = not _LISTED.match(line)
    return Command(only, pipe and pipe[1], device and device[1], egress, prints_flows, typed)


def in_one_block(first: Command, second: Command) -> Command:
    """What holds for the output below two commands that follow each other."""
    if not second.prints_flows:
        return first
    if first.typed or second.typed or not (first.prints_flows and first.types and second.types):
        return second
    return second._replace(types=",".join(sorted({first.types, second.types})), pipe=first.pipe or second.pipe)


def placement(types: str | None) -> Placement:
    """Where the flows are that pass a filter such as `ovs,non-offloaded`, which lets either kind through."""
    placements = {_TYPES.get(name, UNPLACED) for name in (types or "").split(",")}
    if len(placements) == 1:
        return placements.pop()
    return ("software", None) if all(place == "software" for place, _ in placements) else UNPLACED


def ends_filter(prose: str, flows_seen: bool) -> bool:
    """Whether a remark shows that the flows below it came from some other command."""
    if prose.startswith("flow-dump from") or "|" in prose:
        return False
    return bool((_ANOTHER_DUMP if flows_seen else _NO_OUTPUT).search(prose))


def datapath_port(line: str) -> tuple[str, str] | None:
    """A number and its name, from a line of `dpctl/show`."""
    found = _PORT.match(line)
    return (found[1], found[2]) if found else None
