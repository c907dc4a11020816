"""Find datapath flows among other text, and put wrapped ones together again.

Mail wraps at spaces, a terminal at any column, and authors after commas. A flow's last line shows no
sign of being the last, so a flow stays open until a line arrives that can't belong to it.
"""

from __future__ import annotations

import re

from offload_checks.dumps import limits
from offload_checks.dumps.datapath import UNPLACED, parse_flow
from offload_checks.model.flows import Flow
from ovs_flows.datapath import depth

_KEYS = (
    "recirc_id|in_port|skb_priority|skb_mark|dp_hash|tunnel|packet_type|eth_type|eth"
    "|ct_state|ct_zone|ct_mark|ct_label|ct_tuple[46]"
)
_FIRST = rf"ufid: ?\w|(?:{_KEYS})\("
_BEGINS = re.compile(_FIRST)
# After a prefix or in a sentence it takes more: "the flow on in_port(2)" is prose.
_BEGINS_LATER = re.compile(rf"(?<![a-z_])(?:ufid: ?[\w-]{{8,40}},|(?:{_KEYS})\([^\s]{{0,300}}?\), ?\w{{1,20}}\()")
_COUNTERS = re.compile(r"packets: ?[0-9]+, ?bytes:")
_COUNTER_NAME = re.compile(r"(?:packets|bytes|used|flags|offloaded|dp|actions):")
_NEXT_ON_THE_LINE = re.compile(rf"(?<=[^,\s])\s+(?={_FIRST})|(?<![_\s])(?=ufid:)")
_ONLY_IN_A_MATCH = re.compile(r"ufid:|in_port\(|recirc_id\(|skb_priority\(0/0|eth_type\(|packets:")
_ACTION_TEXT = re.compile(r"[,()]\S*$|[\w.=/:|+{}-]*[,()][^\s]*$")
_WORD = re.compile(r"[\w.-]{1,15}")
_NARROWEST_TERMINAL = 60


def flow_start(line: str) -> int | None:
    """Where in the line a flow begins, or what is left of one."""
    if _BEGINS.match(line):
        return 0
    if found := _BEGINS_LATER.search(line):
        return found.start()
    return 0 if _COUNTERS.search(line) else None


class Unwrapper:
    def __init__(self) -> None:
        self.flows: list[Flow] = []
        self.skipped = 0
        self.default = UNPLACED
        self._parts: list[str] = []
        self._wanted = True
        self._length = self._depth = 0
        self._has_port = self._has_counters = self._has_actions = False

    def begin(self, line: str, wanted: bool = True) -> None:
        """Open a flow. One that a log line quotes is not `wanted`, but its wrapped lines must go somewhere."""
        self.close()
        self._parts = [line]
        self._wanted = wanted
        self._length = 0

    def _note(self, line: str) -> None:
        # A wrap can fall inside any of these words.
        recent = "".join(self._parts[-2:-1])[-8:] + line
        self._length += len(line) + 1
        self._depth += line.count("(") - line.count(")")
        self._has_port = self._has_port or "in_port(" in recent
        self._has_counters = self._has_counters or "packets:" in recent
        if not self._has_actions and "actions:" in recent:
            self._has_actions = True
            actions = recent.partition("actions:")[2]
            self._depth = actions.count("(") - actions.count(")")

    def take(self, line: str) -> bool:
        """Add the line to the open flow if it belongs there. Otherwise close that flow."""
        if not self._parts:
            return False
        if line.startswith("ufid:") or ("in_port(" in line and "actions:" in self._parts[-1]):
            self.close()
            return False
        if not self._length:
            self._depth, self._has_port, self._has_counters, self._has_actions = 0, False, False, False
            self._note(self._parts[0])
        if not line:
            if self._has_actions and not self._unfinished():
                self.close()
            return True
        continues = self._continues_actions(line) if self._has_actions else self._continues_match(line)
        if not continues or self._length > limits.MAX_LINE:
            self.close()
            return False
        self._parts.append(line)
        self._note(line)
        return True

    def _unfinished(self) -> bool:
        return self._depth > 0 or self._parts[-1].endswith((",", "actions:", "\\"))

    def _continues_match(self, line: str) -> bool:
        if (self._has_port and "in_port(" in line) or (self._has_counters and _BEGINS.match(line)):
            return False
        if self._has_counters and "packets:" in line:
            return False
        return " " not in line or bool(_COUNTER_NAME.search(line)) or ")," in line or "key length" in line

    def _continues_actions(self, line: str) -> bool:
        if _ONLY_IN_A_MATCH.search(line):
            return False
        if line.startswith("dp-extra-info:"):
            return True
        if self._depth > 0:
            return " " not in line or ")," in line or "))" in line or ")(" in line or "key length" in line
        if self._unfinished():
            return " " not in line.replace(", ", ",") or "(" in line.partition(" ")[0]
        if " " in line or _BEGINS.match(line):
            return False
        # A bare word is the end of a port's name only if a terminal cut the line, which leaves equal widths.
        first, last = len(self._parts[0]), len(self._parts[-1])
        cut = len(self._parts) > 1 and first >= _NARROWEST_TERMINAL and first - 1 <= last <= first + 1
        return bool(_ACTION_TEXT.match(line) or (cut and _WORD.fullmatch(line)))

    def close(self) -> None:
        parts, self._parts = self._parts, []
        if not parts or not self._wanted:
            return
        text = parts[0] if len(parts) == 1 else "".join(part.rstrip("\\ ") for part in parts)
        if text.count("(") > limits.MAX_DEPTH and depth(text) > limits.MAX_DEPTH:
            raise limits.too_deep()
        for one in _NEXT_ON_THE_LINE.split(text) if text.count("actions:") > 1 else (text,):
            if flow := parse_flow(one, self.default):
                self.flows.append(flow)
            elif one.startswith("ufid:") or ")," in one or _COUNTERS.search(one):
                self.skipped += 1
