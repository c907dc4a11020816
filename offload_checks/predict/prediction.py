"""One whole prediction: the host is read, copied, and asked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from offload_checks.analysis.acceptance import Policy
from offload_checks.collect.scan import take_sample
from offload_checks.model.packet_fields import Headers
from offload_checks.model.sample import Sample
from offload_checks.predict.change import Change, Comparison
from offload_checks.predict.outcome import Oracle
from offload_checks.predict.packets import PacketForecast, forecast_packet
from offload_checks.predict.traffic import Stream, streams
from ovs_flows.errors import OvsError
from ovs_flows.model import Switch
from ovs_flows.replica import Replica, replica

Status = Literal["finding", "inconclusive", "fine"]


class BadBridge(Exception):
    """The message is for the operator."""


class Question(NamedTuple):
    bridge: str
    packets: Sequence[str] = ()
    states: Sequence[Headers] = ()  # conntrack's answer to each lookup of each packet
    rules: str | None = None
    protocol: str | None = None
    most_flows: int = 0


@dataclass(frozen=True)
class Prediction:
    bridge: str
    packets: Sequence[PacketForecast]
    change: Change | None
    untraced: Sequence[Stream]  # the least busy, past the limit

    @property
    def status(self) -> Status:
        causes = [each.outcome.cause for each in self.packets]
        causes += [each.cause for each in self.change.effects if each.move == "leaves"] if self.change else []
        if any(cause and not cause.expected for cause in causes):
            return "finding"
        change = self.change
        unseen = change and (change.unlike or change.crowded or not (change.streams or self.packets))
        return "inconclusive" if unseen or self.untraced else "fine"


def predict(question: Question, policy: Policy) -> Prediction:
    """Raises BadBridge, BadPacket, and Refused for rules that OVS does not take."""
    sample = take_sample(all_text=question.rules is not None, aggregate=False, dated=False)
    if sample.host.failures or sample.host.switch is None:
        raise OvsError("\n".join(dict.fromkeys(sample.host.failures.values())))
    _check_bridge(sample.host.switch, question.bridge)
    with replica(question.bridge) as copy:
        return ask(copy, sample, sample.host.switch, question, policy)


def ask(copy: Replica, sample: Sample, switch: Switch, question: Question, policy: Policy) -> Prediction:
    oracle, change, today = Oracle(sample, policy), None, []
    if question.rules is not None:
        today = streams(sample.flows, copy.options)
        comparison = Comparison(copy, oracle, today[: question.most_flows])
        change = comparison.after(*copy.change(question.rules, question.protocol), _devices(copy, switch))
    packets = [forecast_packet(copy, oracle, switch, text, question.states) for text in question.packets]
    return Prediction(copy.bridge, packets, change, today[question.most_flows :])


def _devices(copy: Replica, switch: Switch) -> dict[str, str]:
    """Of the ports that a packet can enter the host by."""
    interfaces = (each for port in switch.bridge[copy.bridge].ports for each in port.interfaces)
    return {str(each.ofport): copy.device_of(each.name) for each in interfaces if each.type != "patch"}


def _check_bridge(switch: Switch, name: str) -> None:
    if name not in switch.bridge:
        known = f"The bridges are {', '.join(switch.bridge)}." if switch.bridge else "It has none."
        raise BadBridge(f"Open vSwitch has no bridge {name}. {known}")
    if (kind := switch.bridge[name].datapath_type) not in ("", "system"):
        raise BadBridge(f"{name} has datapath_type={kind}, and only the kernel's datapath offloads through tc.")
