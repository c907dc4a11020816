"""Read saved dumps as people paste them. Each line's own text decides what it is."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Optional

from msgspec.structs import replace

from offload_checks.dumps import context, tc_json, tc_text, text
from offload_checks.dumps.flower import Record, flower_flow, record_policer
from offload_checks.dumps.prefixes import without_prefixes
from offload_checks.dumps.trace import TracedStage, TraceReader
from offload_checks.dumps.unwrap import Unwrapper, flow_start
from offload_checks.model.flows import Flow, join, with_port_names
from offload_checks.model.packet_fields import protocol_of
from offload_checks.model.policer import Policer
from ovs_flows.version import find_ovs_version

_OVS_LOG = re.compile(r"\|[0-9]{5,10}\|[\w()-]{1,80}\|[A-Z]{3,4}\|")
# A wrapped log line that ends like this goes on with a flow, which was not dumped.
_BEFORE_QUOTED_FLOW = re.compile(r"(?:put\[[a-z\]\[]{1,30}|flow_(?:del|get|dump))(?: \([\w ]{1,40}\))?$")
_LOG_RECORD = re.compile(r'"(?:MESSAGE|message|log)" ?:')  # of `journalctl -o json` or a log collector
_MOST_MESSAGES = 1000

# Gives None for a line that names no cause, and equal values for lines that repeat one message.
Recogniser = Callable[[str], Optional[Hashable]]


@dataclass
class Dump:
    filters: list[Flow] = field(default_factory=list)
    datapath_flows: list[Flow] = field(default_factory=list)
    policers: list[Policer] = field(default_factory=list)
    traced: list[TracedStage] = field(default_factory=list)
    skipped: int = 0
    messages: list[str] = field(default_factory=list)  # log lines that name a cause
    filtered_by: set[str] = field(default_factory=set)  # such as `type=offloaded` and `grep`
    versions: set[str] = field(default_factory=set)
    port_names: set[tuple[str, str]] = field(default_factory=set)
    has_openflow: bool = False

    @property
    def is_idle(self) -> bool:
        """Whether it held nothing that a diagnosis can use."""
        return not any((self.filters, self.datapath_flows, self.policers, self.traced, self.messages, self.versions))


class _Reader:
    def __init__(self, recognise: Recogniser) -> None:
        self.recognise = recognise
        self.dump = Dump()
        self.unwrapper = Unwrapper()
        self.traces = TraceReader()
        self.filter_lines: list[str] = []
        self.json_lines: list[str] = []
        self.above = context.Command()
        self.flows_under_command = False
        self.command = ""  # while it is the line above, and may go on
        self.prose = ""
        self.messages: dict[Hashable, str] = {}

    def read(self, lines: Iterable[str]) -> Dump:
        for line in lines:
            if self.unwrapper.take(line) or self.traces.take(line) or not line:
                continue
            if line.startswith(("ufid:", "recirc_id(")):
                self._begin_flow(line)
            elif self.filter_lines and tc_text.is_body(line) and "filter " not in line:
                self.filter_lines.append(line)
            elif self.json_lines and line.startswith(('"', "{", "}", "]")):
                self.json_lines.append(line)
            else:
                self._sort(line)
        self.unwrapper.close()
        self._close_tc()
        self.dump.datapath_flows = self.unwrapper.flows
        self.dump.traced = [stage for stage in self.traces.stages if stage.is_whole]
        self.dump.skipped += self.unwrapper.skipped + sum(stage.is_damaged for stage in self.traces.stages)
        self.dump.messages = list(self.messages.values())
        return self.dump

    def _sort(self, line: str) -> None:
        command, self.command = self.command, ""
        if _OVS_LOG.search(line):
            self._read_prose(line)
            if (start := flow_start(line)) is not None:
                self.unwrapper.begin(line[start:], wanted=False)
            return
        start = flow_start(line)
        header = tc_text.HEADER.search(line) if "filter" in line else None
        opening = None if _LOG_RECORD.search(line) else tc_json.json_start(line)
        # A paste that lost its line breaks has the output on the command's line.
        before = line[: min(start or len(line), opening or len(line)) if start != 0 and opening != 0 else 0]
        if command and line.startswith(("type=", "-", "dev ", "dump-flows", "dpctl/", "ingress", "egress")):
            self._read_command(f"{command} {line}", follows_another=False)
            return
        is_command = self._read_command(before, follows_another=bool(command))
        if start is not None and not (is_command and "actions:" not in line):
            self._begin_flow(line[start:])
        elif header and (not is_command or " handle 0x" in line):
            self._begin_filters(line[header.start() :])
        elif opening is not None:
            self._close_filter()
            self.json_lines.append(line[opening:])
        elif not is_command and not self._read_prose(line):
            self._keep_stray(line)

    def _begin_flow(self, line: str) -> None:
        if self.filter_lines or self.json_lines:
            self._close_tc()
        self.unwrapper.begin(line, wanted=not (self.prose and _BEFORE_QUOTED_FLOW.search(self.prose)))
        self.command = self.prose = ""
        if not self.flows_under_command:
            self.flows_under_command = True
            types, pipe = self.above.types, self.above.pipe
            self.dump.filtered_by.update(filter(None, (types and f"type={types}", pipe)))

    def _begin_filters(self, line: str) -> None:
        starts = [found.start() for found in tc_text.HEADER.finditer(line)]
        for start, end in zip(starts, [*starts[1:], None]):
            self._close_tc()
            self.filter_lines = [line[start:end]]

    def _keep_stray(self, line: str) -> None:
        """A line of no known kind may still be part of the open filter."""
        if self.json_lines and tc_json.may_be_json(line):
            self.json_lines.append(line)
        elif self.filter_lines and tc_text.may_be_body(bare := line.lstrip("#*+-/ \t")):
            self.filter_lines.append(bare)
        elif (" flower " in line and " handle 0x" in line) or (self.filter_lines and tc_text.opens_action(line)):
            self.dump.skipped += 1

    def _read_command(self, line: str, follows_another: bool) -> bool:
        if (command := context.read_command(line)) is None:
            return False
        self._close_tc()
        self.command = line[-500:]
        self._set_above(context.in_one_block(self.above, command) if follows_another else command)
        return True

    def _set_above(self, command: context.Command) -> None:
        self.above, self.flows_under_command = command, False
        self.unwrapper.default = context.placement(command.types)

    def _read_prose(self, line: str) -> bool:
        """Take what the line tells, and say whether it was a message."""
        if " " not in line and "=" not in line and not self.prose:
            return False
        message = self.recognise(whole := line)
        if not message and self.prose:
            message = self.recognise(whole := f"{self.prose} {line}")
        self.prose = "" if message else line[-300:]
        if message and len(self.messages) < _MOST_MESSAGES:
            self.messages.setdefault(message, whole)
        if version := find_ovs_version(line):
            self.dump.versions.add(version)
        if port := context.datapath_port(line):
            self.dump.port_names.add(port)
        self.dump.has_openflow |= "n_packets=" in line
        if self.above.types and not message and context.ends_filter(line, self.flows_under_command):
            self._set_above(self.above._replace(types=None))
        return message is not None

    def _add_filter(self, record: Record | None) -> None:
        if record is None:
            return
        if record["kind"] != "flower":
            if not self.above.egress and (policer := record_policer(record, self.above.device)):
                self.dump.policers.append(policer)
        elif flow := flower_flow(record, self.above.device, self.above.egress):
            self.dump.filters.append(flow)
        elif isinstance(options := record.get("options"), dict) and options.get("actions"):
            self.dump.skipped += 1  # it lost its handle, and is no placeholder

    def _close_filter(self) -> None:
        if self.filter_lines:
            self._add_filter(tc_text.parse_filter(" ".join(self.filter_lines).replace("\\", " ")))
            self.filter_lines = []

    def _close_tc(self) -> None:
        self._close_filter()
        if self.json_lines:
            joined, self.json_lines = "".join(self.json_lines), []
            for record in tc_json.parse_filters(joined):
                self._add_filter(record)


def read_dump(data: bytes, recognise: Recogniser) -> Dump:
    """Raises BadDump past a limit."""
    return _Reader(recognise).read(without_prefixes(text.lines(data)))


def _add_once(filters: dict[object, Flow], flow: Flow) -> None:
    where = (flow.ufid, flow.chain, flow.priority, flow.handle)
    earlier = filters.get(where)
    if flow.ufid is None:
        filters[len(filters)] = flow
    elif earlier is None or earlier.in_port in (None, flow.in_port):
        filters[where] = flow
    elif flow.in_port is None or flow.block:  # each member of a shared block shows the same filters
        filters[where] = replace(flow, in_port=earlier.in_port, match=earlier.match)
    else:
        filters[(*where, flow.in_port)] = flow


def port_names(dumps: list[Dump]) -> dict[str, str]:
    """By datapath port number. Two names for one number mean two hosts, and no telling which flow is whose."""
    pairs = set().union(*(dump.port_names for dump in dumps))
    return names if len(names := dict(pairs)) == len(pairs) else {}


def combine(dumps: list[Dump]) -> list[Flow]:
    """Join the dumps by UFID. Of a flow that was dumped twice, the later copy counts."""
    filters: dict[object, Flow] = {}
    datapath_flows: dict[object, Flow] = {}
    for dump in dumps:
        for flow in dump.filters:
            _add_once(filters, flow)
        for flow in dump.datapath_flows:
            datapath_flows[(flow.ufid, flow.match) if flow.ufid else len(datapath_flows)] = flow
    if names := port_names(dumps):
        return join(filters.values(), (with_port_names(flow, names) for flow in datapath_flows.values()))
    return join(filters.values(), datapath_flows.values())


def traced_flows(dumps: list[Dump]) -> list[tuple[Flow, int | None]]:
    """Each stage of each trace, with its packet's IP protocol."""
    names = port_names(dumps)
    return [(stage.flow(names), protocol_of(stage.packet)) for dump in dumps for stage in dump.traced]


def common_version(dumps: list[Dump]) -> str | None:
    """The OVS version that the text names, unless it names several releases."""
    versions = set().union(*(dump.versions for dump in dumps))
    releases = {tuple(version.split(".")[:2]) for version in versions}
    return max(sorted(versions), key=len) if len(releases) == 1 else None
