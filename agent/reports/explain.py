"""The report of `inhw explain` on saved dumps, as text and as JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from agent.console.exits import Exit, Failure
from agent.console.layout import paragraphs, table
from agent.console.terminal import show
from agent.reports.pipelines import ELSEWHERE, pipeline_lines, pipelines_json, selection_json, selection_lines
from offload_checks.analysis.pipelines import Chosen, choose
from offload_checks.analysis.selection import Selection, saved_devices
from offload_checks.analysis.summary import (
    cause_json,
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
from offload_checks.causes.forecast import foresee
from offload_checks.causes.host_rules import policer_ends_lookup
from offload_checks.causes.messages import Message, recognise
from offload_checks.causes.ports import Ports, may_be_one_port
from offload_checks.causes.table import CAUSES
from offload_checks.causes.weighing import Weight, weigh
from offload_checks.dumps.saved import Dump, combine, common_version, port_names, traced_flows
from offload_checks.model.flows import Cause, Verdict
from offload_checks.model.policer import Policer, ahead_of_flower
from offload_checks.model.shape import brief_match

_PER_CAUSE = 5
_MESSAGES_SHOWN = 10
_BATCH = 1000
_WEIGHTS: dict[Weight, str] = {
    "open": "no flow here shows it",
    "explained": "see the flows above",
    "outdated": "all flows of this port are now in hardware",
    "harmless": "harmless: a card refused a filter that another card took",
    "routine": "healthy hosts log this too",
}
_ONLY_TRACED = (
    "A trace shows the flow that OVS would install, and not whether the NIC would take it. On the host, "
    "`inhw predict BRIDGE --packet FLOW` judges by its card and kernel too."
)
_HOW_TO_DUMP = """\
Take a dump as root while traffic runs, since OVS removes a flow after 10 idle seconds:
  ovs-appctl dpctl/dump-flows -m > flows.txt
  tc -s filter show dev PORT ingress >> flows.txt"""


@dataclass(frozen=True)
class Explanation:
    NO_FLOWS = "No flow shows which traffic this concerns. Add `ovs-appctl dpctl/dump-flows -m`."

    dumps: dict[str, Dump]
    version: str | None
    verdicts: list[Verdict]
    messages: list[Message]
    policers: list[Policer]

    @cached_property
    def port_causes(self) -> list[Cause]:
        return [clue.cause() for policer in self.policers for clue in policer_ends_lookup(policer)]

    @property
    def chosen(self) -> Chosen | None:
        return None

    @cached_property
    def skipped(self) -> int:
        return sum(dump.skipped for dump in self.dumps.values())

    @cached_property
    def filtered_by(self) -> list[str]:
        return sorted({each for dump in self.dumps.values() for each in dump.filtered_by})

    @cached_property
    def weights(self) -> dict[Message, Weight]:
        """The lines that matter most come first."""
        whole = any(dump.datapath_flows for dump in self.dumps.values()) and not (self.filtered_by or self.skipped)
        whole = whole and all(verdict.flow.place != "unknown" for verdict in self.verdicts)
        weights = weigh(self.messages, self.verdicts, whole)
        return dict(sorted(weights.items(), key=lambda each: list(_WEIGHTS).index(each[1])))

    @cached_property
    def flowless_causes(self) -> list[Cause]:
        """A line in the log may be the only sign of a fault. A vague one gives way to a better one."""
        open_lines = [message for message, weight in self.weights.items() if weight == "open"]
        telling = {message.cause for message in open_lines if not message.vague}
        bettered = telling | {"driver-refusal"} if telling else telling
        kept = (message for message in open_lines if not (message.vague and message.cause in bettered))
        causes: dict[tuple[str, str], Cause] = {}
        for cause in (*self.port_causes, *(message.clue().cause() for message in kept)):
            causes.setdefault((cause.id, cause.fix), cause)
        return list(causes.values())

    @cached_property
    def doubts(self) -> list[str]:
        """Each reason why these dumps can't show a host to be healthy."""
        dumped = any(dump.datapath_flows or dump.filters for dump in self.dumps.values())
        doubts = [_ONLY_TRACED] * any(dump.traced for dump in self.dumps.values())
        if dumped and (unknown := sum(verdict.flow.place == "unknown" for verdict in self.verdicts)):
            doubts.append(
                f"Nothing marks {count(unknown, 'flow')} as in hardware or software."
                " Dump with `ovs-appctl dpctl/dump-flows -m`; plain `ovs-dpctl` leaves tc flows out."
            )
        if self.skipped:
            doubts.append(f"Skipped {count(self.skipped, 'flow line')}, cut short or damaged. Save the dump to a file.")
        if self.filtered_by:
            doubts.append(f"The dump was filtered ({', '.join(self.filtered_by)}), so the host may hold other flows.")
        if not self.verdicts:
            doubts.append(self.NO_FLOWS)
        elif dumped and not any(dump.datapath_flows for dump in self.dumps.values()):
            doubts.append("tc does not show flows that OVS kept out of it. Add `ovs-appctl dpctl/dump-flows -m`.")
        if "outdated" in self.weights.values():
            doubts.append("The log reports a refused flow that the dump lacks. Dump again while that traffic runs.")
        idle = (name for name, dump in self.dumps.items() if dump.is_idle)
        return doubts + [f"{name} holds no flow and no known log line." for name in idle]

    @cached_property
    def status(self) -> str:
        if has_finding(self.verdicts) or self.flowless_causes:
            return "finding"
        return "inconclusive" if self.doubts else "fine"


@dataclass(frozen=True)
class _Narrowed(Explanation):
    NO_FLOWS = "No flow here carries this traffic. Dump with `ovs-appctl dpctl/dump-flows -m` while it runs."

    whole: Explanation
    selection: Selection
    kept: Chosen

    @property
    def chosen(self) -> Chosen:
        return self.kept

    @cached_property
    def weights(self) -> dict[Message, Weight]:
        """Lines are weighed against all flows. One that only other flows explain is about those."""
        here = weigh(self.messages, self.verdicts, whole=False)
        weights = ((message, weight) for message, weight in self.whole.weights.items() if message in here)
        return {message: weight for message, weight in weights if weight != "explained" or here[message] == weight}


def _narrow(whole: Explanation, selection: Selection) -> _Narrowed:
    """A line or a policer that names no port may concern any, and stays."""
    flows, ports = [verdict.flow for verdict in whole.verdicts], Ports(None)
    mentioned = {each.port for each in whole.messages if each.port} | {
        each.port for each in whole.policers if each.port
    }
    devices = saved_devices(selection, flows, port_names(list(whole.dumps.values())), mentioned)
    kept = choose(whole.verdicts, devices, selection.match)
    on_the_way = {verdict.flow.in_port for verdict in kept.verdicts if verdict.flow.in_port} | (devices or set())
    inputs = {flow.in_port for flow in flows if flow.in_port}

    def concerns(port: str | None) -> bool:
        if port is None or devices is None or port in on_the_way:
            return True
        return any(may_be_one_port(port, ports[device], False, inputs) for device in on_the_way)

    messages = [message for message in whole.messages if concerns(message.port)]
    policers = [policer for policer in whole.policers if concerns(policer.port)]
    return _Narrowed(whole.dumps, whole.version, kept.verdicts, messages, policers, whole, selection, kept)


def explanation_of(dumps: dict[str, Dump], ovs_version: str | None) -> Explanation:
    lines = list(dict.fromkeys(line for dump in dumps.values() for line in dump.messages))
    messages = list(dict.fromkeys(filter(None, map(recognise, lines))))
    flows = combine(list(dumps.values()))
    policers = ahead_of_flower(dict.fromkeys(policer for dump in dumps.values() for policer in dump.policers), flows)
    version = ovs_version or common_version(list(dumps.values()))
    verdicts = [*diagnose(flows, None, lines, version), *foresee(traced_flows(list(dumps.values())), version)]
    explanation = Explanation(dumps, version, verdicts, messages, policers)
    if not (verdicts or messages or explanation.port_causes):
        raise Failure(Exit.USAGE, "\n".join(_nothing_found(dumps)))
    return explanation


def explain_dumps(
    dumps: dict[str, Dump], ovs_version: str | None, as_json: bool, show_all: bool, selection: Selection | None = None
) -> Exit:
    explanation = explanation_of(dumps, ovs_version)
    if selection:
        explanation = _narrow(explanation, selection)
    if as_json:
        _show_json(explanation, show_all)
    else:
        show(_lines(explanation, show_all))
    return Exit.FINDING if explanation.status == "finding" else Exit.FINE


def _nothing_found(dumps: dict[str, Dump]) -> Iterator[str]:
    yield f"{', '.join(dumps)}: found no datapath flow, no flower filter and no log line that names a cause."
    if skipped := sum(dump.skipped for dump in dumps.values()):
        yield f"Skipped {count(skipped, 'flow line')}, cut short or damaged."
    if any(dump.has_openflow for dump in dumps.values()):
        yield "It holds OpenFlow rules from ovs-ofctl, which do not show where traffic runs."
    yield _HOW_TO_DUMP


def _show_json(explanation: Explanation, show_all: bool) -> None:
    head = {
        "schema": 1,
        "status": explanation.status,
        "summary": summarize(explanation.verdicts, explanation.skipped) | {"filtered": bool(explanation.filtered_by)},
        "ovs_version": explanation.version,
        "notes": explanation.doubts,
        "causes": _causes_json(explanation),
        "messages": [
            {"text": message.text, "cause": message.cause, "fix": message.clue().cause().fix, "weight": weight}
            for message, weight in explanation.weights.items()
        ],
        "pipelines": pipelines_json(explanation.verdicts, explanation.chosen, show_all),
    }
    if isinstance(explanation, _Narrowed):
        whole = explanation.whole
        head["selection"] = selection_json(
            explanation.selection, explanation.kept, whole.verdicts, whole.status == "finding"
        )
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


def _causes_json(explanation: Explanation) -> list[dict[str, Any]]:
    no_load = {"flows": 0, "software_packets": None, "software_rate": None}
    flowless = (cause_json(cause) | no_load for cause in explanation.flowless_causes)
    return sorted([*map(group_json, groups(explanation.verdicts)), *flowless], key=lambda cause: cause["expected"])


def _lines(explanation: Explanation, show_all: bool) -> Iterator[str]:
    flows = summarize(explanation.verdicts)["flows"]
    unknown = f", {flows['unknown']:,} unknown" if flows["unknown"] else ""
    version = f" (judged for OVS {explanation.version})" if explanation.version else ""
    headline = f"Flows: {flows['hardware']:,} in hardware, {flows['software']:,} in software{unknown}{version}"
    conclusion = {
        "finding": "Some traffic is not offloaded, or cannot be.",
        "inconclusive": "Inconclusive: this does not show that all traffic is offloaded.",
        "fine": "No finding.",
    }[explanation.status]
    heading = [headline if explanation.verdicts else "Flows: none in this text"]
    if isinstance(explanation, _Narrowed):
        whole = explanation.whole
        heading = [*selection_lines(explanation.selection, explanation.kept, whole.verdicts), headline]
        conclusion += f" {ELSEWHERE}" * (whole.status == "finding" != explanation.status)
    return paragraphs(
        heading,
        *map(_flowless_lines, explanation.flowless_causes),
        cause_lines(explanation.verdicts, None if show_all else _PER_CAUSE),
        pipeline_lines(explanation.verdicts, explanation.chosen, show_all),
        _other_flows(explanation.verdicts) if show_all else [],
        _message_lines(explanation, None if show_all else _MESSAGES_SHOWN),
        [*(f"Note: {doubt}" for doubt in explanation.doubts), conclusion],
    )


def _other_flows(verdicts: list[Verdict]) -> list[str]:
    flows = [verdict.flow for verdict in ranked(verdicts) if verdict.cause is None]
    rows = [(f.place, f.in_port, f.packets, f"{brief_match(f.match)} -> {f.actions or '?'}") for f in flows]
    return table(["PLACE", "PORT", "PACKETS", "FLOW"], rows, right=(2,)) if rows else []


def _flowless_lines(cause: Cause) -> list[str]:
    heading = f"{cause.id}: {CAUSES[cause.id].title} ({cause.confidence})"
    return [heading, f"  Evidence: {cause.evidence}", f"  Fix: {cause.fix}"]


def _message_lines(explanation: Explanation, limit: int | None) -> Iterator[str]:
    weights = explanation.weights
    if weights:
        yield "Log lines that name a cause, though not its flow:"
    for message, weight in list(weights.items())[:limit]:
        yield f'  "{message.text}"'
        yield f"    {message.cause} ({_WEIGHTS[weight]})"
        if weight in ("routine", "outdated"):
            yield f"    If traffic is slow: {message.clue().cause().fix}"
    if limit is not None and len(weights) > limit:
        yield f"  and {len(weights) - limit:,} more; --all lists them"
