"""OpenFlow rules, as `ovs-ofctl dump-flows` and `ofproto/detrace` print them.

Support bundles store these, so a new field needs a default and an old one keeps its name.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import field

from light import record, regex

DEFAULT_PRIORITY = 32768

_NOT_A_MATCH = regex(
    r"n_\w+=.*|(?:duration|idle_age|hard_age|idle_timeout|hard_timeout|importance)=.*"
    r"|send_flow_rem|check_overlap|reset_counts|no_packet_counts|no_byte_counts"
)
_HEAD = regex(r"(cookie|table|table_id|priority|n_packets)=(0x[0-9a-f]+|[0-9]+)")
_NEXT_TABLE = regex(r"(?:resubmit\([^,()]*,|goto_table:)([0-9]+)")
_MISS = regex(r"table_id=([0-9]+), no match")
_GROUP = regex(r"\bgroup[:_](?:id=)?([0-9]+)")


@record
class Rule:
    bridge: str = ""  # empty if it is not known
    table: int = 0
    priority: int = DEFAULT_PRIORITY
    cookie: int = 0
    match: str = ""
    actions: str = ""
    packets: int = field(default=0, compare=False)

    def value(self, name: str) -> str | None:
        """What it matches in one field."""
        return next((term[len(name) + 1 :] for term in self.match.split(",") if term.startswith(f"{name}=")), None)

    @property
    def groups(self) -> list[int]:
        return group_ids(self.actions)

    def __str__(self) -> str:
        head = f"cookie={self.cookie:#x}," * bool(self.cookie) + f"table={self.table},priority={self.priority}"
        return head + f",{self.match}" * bool(self.match) + f" actions={self.actions}" * bool(self.actions)


def parse_rule(line: str, bridge: str = "") -> Rule | None:
    head, found, actions = line.strip().partition("actions=")
    if not found or head.startswith("group_id="):
        return None
    numbers, match = {}, []
    for term in head.replace(",", " ").split():
        if number := _HEAD.fullmatch(term):
            numbers[number[1].removesuffix("_id")] = int(number[2], 16 if "x" in number[2] else 10)
        elif not _NOT_A_MATCH.fullmatch(term):
            match.append(term)
    table, priority = numbers.get("table", 0), numbers.get("priority", DEFAULT_PRIORITY)
    return Rule(
        bridge, table, priority, numbers.get("cookie", 0), ",".join(match), actions, numbers.get("n_packets", 0)
    )


def group_ids(text: str) -> list[int]:
    return [int(number) for number in _GROUP.findall(text)]


@record
class Trace:
    """The way of one datapath flow through the OpenFlow tables."""

    rules: tuple[Rule, ...]
    groups: tuple[str, ...]
    # By each table that it visited, the lowest priority at which the classifier may have examined a rule.
    depths: dict[int, int]

    def examined(self, rule: Rule) -> bool:
        return rule.priority >= self.depths.get(rule.table, rule.priority + 1)


def parse_trace(lines: Iterable[str]) -> Trace | None:
    """Older releases list neither the bridge nor a table in which nothing matched."""
    bridge, rules, groups, entered, missed = "", [], [], set[int](), set[int]()
    for line in map(str.strip, lines):
        entered.update(map(int, _NEXT_TABLE.findall(line)))
        if rule := parse_rule(line, bridge):
            rules.append(rule)
        elif line.startswith("group_id="):
            groups.append(line)
        elif miss := _MISS.fullmatch(line):
            missed.add(int(miss[1]))
        elif line and " " not in line:
            bridge = line
    if not rules and not missed:
        return None
    depths: dict[int, int] = {}
    for rule in rules:
        # To complete a conjunction, the classifier first finds the best ordinary match, which may rank far lower.
        depth = 0 if rule.value("conj_id") else rule.priority
        depths[rule.table] = min(depth, depths.get(rule.table, depth))
    depths |= dict.fromkeys(missed | (entered - depths.keys()), 0)
    return Trace(tuple(dict.fromkeys(rules)), tuple(groups), depths)
