"""The report of `inhw explain` on saved dumps, as text and as JSON."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import msgspec

from agent.console.exits import Exit, Failure
from agent.console.layout import paragraphs, table
from agent.console.terminal import show
from offload_checks.analysis.summary import (
    cause_lines,
    count,
    flow_json,
    group_json,
    groups,
    has_finding,
    ranked,
    summarize,
)
from offload_checks.causes.diagnosis import diagnose
from offload_checks.causes.messages import Message, recognise
from offload_checks.causes.table import CAUSES
from offload_checks.dumps.saved import Dump, combine, common_version
from offload_checks.model.flows import Verdict
from offload_checks.model.shape import brief_match

_PER_CAUSE = 5
_MESSAGES_SHOWN = 10
_BATCH = 1000
_HOW_TO_DUMP = """\
Take a dump as root while traffic runs, since OVS removes a flow after 10 idle seconds:
  ovs-appctl dpctl/dump-flows -m > flows.txt
  tc -s filter show dev PORT ingress >> flows.txt"""


@dataclass(frozen=True)
class _Explanation:
    dumps: dict[str, Dump]
    version: str | None
    verdicts: list[Verdict]
    messages: list[Message]

    @cached_property
    def skipped(self) -> int:
        return sum(dump.skipped for dump in self.dumps.values())

    @cached_property
    def filtered_by(self) -> list[str]:
        return sorted({each for dump in self.dumps.values() for each in dump.filtered_by})

    @cached_property
    def doubts(self) -> list[str]:
        """Each reason why these dumps can't show a host to be healthy."""
        doubts = []
        if unknown := sum(verdict.flow.place == "unknown" for verdict in self.verdicts):
            doubts.append(
                f"Nothing marks {count(unknown, 'flow')} as in hardware or software."
                " Dump with `ovs-appctl dpctl/dump-flows -m`; plain `ovs-dpctl` leaves tc flows out."
            )
        if self.skipped:
            doubts.append(f"Skipped {count(self.skipped, 'flow line')}, cut short or damaged. Save the dump to a file.")
        if self.filtered_by:
            doubts.append(f"The dump was filtered ({', '.join(self.filtered_by)}), so the host may hold other flows.")
        if not any(dump.datapath_flows for dump in self.dumps.values()):
            doubts.append("tc does not show flows that OVS kept out of it. Add `ovs-appctl dpctl/dump-flows -m`.")
        idle = (name for name, dump in self.dumps.items() if not (dump.has_flows or dump.messages or dump.versions))
        return doubts + [f"{name} holds no flow and no known log line." for name in idle]

    @cached_property
    def status(self) -> str:
        if has_finding(self.verdicts):
            return "finding"
        # A refusal in the log may be the only sign of a flow that the dump left out, unless expected traffic made it.
        quoted = "\n".join({verdict.cause.evidence for verdict in self.verdicts if verdict.cause})
        if any(not message.routine and message.text not in quoted for message in self.messages):
            return "finding"
        return "inconclusive" if self.doubts else "fine"


def explain_dumps(dumps: dict[str, Dump], ovs_version: str | None, as_json: bool, show_all: bool) -> Exit:
    lines = list(dict.fromkeys(line for dump in dumps.values() for line in dump.messages))
    messages = list(dict.fromkeys(filter(None, map(recognise, lines))))
    flows = combine(list(dumps.values()))
    if not flows:
        raise Failure(Exit.USAGE, "\n".join(_no_flows(dumps, messages)))
    version = ovs_version or common_version(list(dumps.values()))
    explanation = _Explanation(dumps, version, diagnose(flows, None, lines, version), messages)
    if as_json:
        _show_json(explanation)
    else:
        show(_lines(explanation, show_all))
    return Exit.FINDING if explanation.status == "finding" else Exit.FINE


def _no_flows(dumps: dict[str, Dump], messages: list[Message]) -> Iterator[str]:
    yield f"{', '.join(dumps)}: found no datapath flow and no flower filter."
    if skipped := sum(dump.skipped for dump in dumps.values()):
        yield f"Skipped {count(skipped, 'flow line')}, cut short or damaged."
    if any(dump.has_openflow for dump in dumps.values()):
        yield "It holds OpenFlow rules from ovs-ofctl, which do not show where traffic runs."
    yield from _message_lines(messages)
    yield _HOW_TO_DUMP


def _show_json(explanation: _Explanation) -> None:
    head = {
        "schema": 1,
        "status": explanation.status,
        "summary": summarize(explanation.verdicts, explanation.skipped) | {"filtered": bool(explanation.filtered_by)},
        "ovs_version": explanation.version,
        "notes": explanation.doubts,
        "causes": [group_json(group) for group in groups(explanation.verdicts)],
        "messages": [{"text": message.text, "cause": message.cause} for message in explanation.messages],
    }
    # The flows go out in batches, because encoding them all at once would double the memory in use.
    sys.stdout.write(json.dumps(head)[:-1] + ', "flows": [')
    verdicts = ranked(explanation.verdicts)
    for start in range(0, len(verdicts), _BATCH):
        batch = list(map(flow_json, verdicts[start : start + _BATCH]))
        text = msgspec.json.encode(batch).decode()
        # msgspec is far quicker, but leaves DEL, C1 and bidirectional controls as they are.
        if not text.isascii() or "\x7f" in text:
            text = json.dumps(batch)
        sys.stdout.write("," * bool(start) + text[1:-1])
    sys.stdout.write("]}\n")


def _lines(explanation: _Explanation, show_all: bool) -> Iterator[str]:
    flows = summarize(explanation.verdicts)["flows"]
    unknown = f", {flows['unknown']:,} unknown" if flows["unknown"] else ""
    version = f" (judged for OVS {explanation.version})" if explanation.version else ""
    headline = f"Flows: {flows['hardware']:,} in hardware, {flows['software']:,} in software{unknown}{version}"
    conclusion = {
        "finding": "Some traffic is not offloaded, or cannot be.",
        "inconclusive": "Inconclusive: this does not show that all traffic is offloaded.",
        "fine": "No finding.",
    }[explanation.status]
    return paragraphs(
        [headline],
        cause_lines(explanation.verdicts, None if show_all else _PER_CAUSE),
        _other_flows(explanation.verdicts) if show_all else [],
        _message_lines(explanation.messages, None if show_all else _MESSAGES_SHOWN),
        [*(f"Note: {doubt}" for doubt in explanation.doubts), conclusion],
    )


def _other_flows(verdicts: list[Verdict]) -> list[str]:
    flows = [verdict.flow for verdict in ranked(verdicts) if verdict.cause is None]
    rows = [(f.place, f.in_port, f.packets, f"{brief_match(f.match)} -> {f.actions or '?'}") for f in flows]
    return table(["PLACE", "PORT", "PACKETS", "FLOW"], rows, right=(2,)) if rows else []


def _message_lines(messages: list[Message], limit: int | None = _MESSAGES_SHOWN) -> Iterator[str]:
    if messages:
        yield "Log lines that name a cause, though not its flow:"
    for message in messages[:limit]:
        entry = CAUSES[message.cause]
        yield f'  "{message.text}"'
        yield f"    {message.cause}: {entry.fixes['ovs'] if message.cause == 'unknown' else entry.fix}"
    if limit is not None and len(messages) > limit:
        yield f"  and {len(messages) - limit:,} more; --all lists them"
