"""The output of `ovs-appctl ofproto/trace`. Each of its stages is a flow that OVS would install."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from offload_checks.model.flows import Flow, named_outputs
from offload_checks.model.packet_fields import Headers, Options, from_openflow, in_port_of, to_datapath, value_of
from ovs_flows.rules import Rule

_OPENINGS = ("Flow: ", "Megaflow: ", "Datapath actions:")

_BRIDGE = re.compile(r'bridge\("(.*)"\)')
_HIT = re.compile(r"([0-9]{1,3})\. (?:(\S+), )?priority ([0-9]{1,6})")
_SLOW_PATH = re.compile(r"- (?:Consists of (\w+) packets|Uses (action)|Datapath can't (match))")
_LONGEST = 1 << 16


@dataclass
class TracedStage:
    """Its texts are OVS's own."""

    packet_text: str = ""
    final_text: str = ""
    megaflow: str | None = None
    actions: str | None = None
    bridges: list[str] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)  # those that it hit, without their actions

    @cached_property
    def packet(self) -> Headers:
        return from_openflow(self.packet_text or self.megaflow or "")

    @property
    def final_packet(self) -> Headers:
        return from_openflow(self.final_text) or self.packet

    @cached_property
    def match(self) -> Headers:
        return from_openflow(self.megaflow or "")

    @property
    def is_whole(self) -> bool:
        return self.megaflow is not None and self.actions is not None

    @property
    def is_damaged(self) -> bool:
        """Prose may begin a line with "Flow:" too."""
        return not self.is_whole and bool(self.bridges or self.megaflow or self.actions)

    def flow(
        self, names: Mapping[str, str], in_port: str = "", packet: Headers | None = None, options: Options | None = None
    ) -> Flow:
        """`names` is by datapath port number. Only the `packet` that was traced tells a tag's ethertype."""
        port = in_port or in_port_of(self.megaflow or "") or "ANY"
        # The input is numbered by OpenFlow and the outputs by the datapath, so equal numbers are not one port.
        port = f"ofport:{port}" if not in_port and port.isdecimal() else port
        return Flow(
            in_port=port,
            chain=value_of(self.match, "recirc_id"),
            match=to_datapath(self.match, packet or self.packet, port, options or {}),
            actions=named_outputs(self.actions or "drop", names),
        )


class TraceReader:
    """Takes lines without their indentation. Mail may have wrapped the long ones."""

    def __init__(self) -> None:
        self.stages: list[TracedStage] = []
        self._open: str | None = None  # the attribute that the next line may continue

    def take(self, line: str) -> bool:
        """Whether the line is known to be part of a trace."""
        last = self.stages[-1] if self.stages else None
        continued, self._open = self._open, None
        if line.startswith(_OPENINGS) or line in ("Flow:", "Megaflow:"):
            self._begin(*line.split(":", 1))
        elif last is None or not line:
            return False
        elif continued and self._continues(continued, text := getattr(last, continued), line):
            setattr(last, self._opened(continued), text + line)
        elif last.is_whole and (slow := _SLOW_PATH.match(line)):
            last.actions = f"userspace(slow_path({(slow[1] or slow[2] or slow[3]).lower()}))"
        elif last.megaflow is not None:
            return False
        elif bridge := _BRIDGE.fullmatch(line):
            last.bridges.append(bridge[1])
        elif hit := _HIT.match(line):
            last.rules.append(Rule("".join(last.bridges[-1:]), int(hit[1]), int(hit[3]), match=hit[2] or ""))
        elif line.startswith("Final flow:"):
            setattr(last, self._opened("final_text"), line.removeprefix("Final flow:").strip())
        else:
            return False
        return True

    def _opened(self, attribute: str) -> str:
        self._open = attribute
        return attribute

    def _begin(self, heading: str, text: str) -> None:
        attribute = {"Flow": "packet_text", "Megaflow": "megaflow"}.get(heading, "actions")
        if not self.stages or heading == "Flow" or getattr(self.stages[-1], attribute) is not None:
            self.stages.append(TracedStage())
        setattr(self.stages[-1], self._opened(attribute), text.strip())

    @staticmethod
    def _continues(attribute: str, text: str, line: str) -> bool:
        unfinished = not text or text.endswith(",") or text.count("(") > text.count(")") or line.startswith(",")
        plausible = " " not in line and len(text) < _LONGEST and not line.startswith(("bridge(", "==", "--"))
        return plausible and (unfinished or attribute != "actions")


def read_trace(lines: Iterable[str]) -> list[TracedStage]:
    reader = TraceReader()
    for line in lines:
        reader.take(line.strip())
    return [stage for stage in reader.stages if stage.is_whole]
