"""What becomes of one packet: a forecast for each of its stages, and the rules that are to blame."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from offload_checks.analysis.acceptance import Policy, waive_flows
from offload_checks.causes.forecast import Forecast, Forecaster
from offload_checks.causes.table import Clue
from offload_checks.causes.zone_rules import uncommitted
from offload_checks.model.features import features_of
from offload_checks.model.flows import Cause, Flow, Verdict
from offload_checks.model.packet_fields import protocol_of, value_of
from offload_checks.model.sample import Sample
from offload_checks.model.shape import CT_FLAGS
from offload_checks.model.tracking import tracking
from offload_checks.predict.ways import Step
from ovs_flows.replica import place_of
from ovs_flows.rules import Rule
from switchdev.routes import routes_to


@dataclass(frozen=True)
class Outcome:
    steps: Sequence[Step]
    forecasts: Sequence[Forecast]

    @cached_property
    def _root(self) -> int | None:
        """The stage that takes the packet out of the NIC. One that is at fault counts before one that is expected."""
        causes = [(cause.expected, at) for at, each in enumerate(self.forecasts) if (cause := each.verdict.cause)]
        own = [
            each for each in causes if (cause := self.forecasts[each[1]].verdict.cause) and cause.id != "earlier-stage"
        ]
        return min(own or causes)[1] if causes else None

    @property
    def verdict(self) -> Verdict:
        return self.forecasts[self._root or 0].verdict

    @property
    def cause(self) -> Cause | None:
        return self.verdict.cause

    @property
    def depends_on(self) -> list[str]:
        on_cpu = [each for each in self.forecasts if each.on_cpu]
        deciding = [each for each in on_cpu if (cause := each.verdict.cause) and cause.id != "earlier-stage"]
        if any(each.refusals and not each.depends_on for each in deciding):
            return []
        deciding = [each for each in deciding if each.refusals] if on_cpu else list(self.forecasts)
        return list(dict.fromkeys(text for each in deciding for text in each.depends_on))

    @property
    def refusals(self) -> frozenset[Clue]:
        return frozenset().union(*(each.refusals for each in self.forecasts))

    def hits(self, rules: Sequence[Rule]) -> list[Rule]:
        hit = {place_of(rule) for step in self.steps for rule in step.traced.rules}
        return [rule for rule in rules if place_of(rule) in hit]

    def culprits(self, rules: Sequence[Rule]) -> tuple[list[Rule], bool]:
        """Which of these rules are behind its cause, and whether the packet hits them or only gets their mask."""
        features = features_of(self.verdict.flow, self.cause.id) if self.cause else ()
        hit = self.hits(rules)
        if guilty := [rule for rule in hit if any(each.acts_in(rule) or each.matches_in(rule) for each in features)]:
            return guilty, True
        examined = [rule for rule in rules if any(each.matches_in(rule) for each in features)]
        return (examined, False) if examined or not hit else (hit, True)


class Oracle:
    """Judges traced packets for this host."""

    def __init__(self, sample: Sample, policy: Policy) -> None:
        self._policy, self._routes = policy, dict(sample.host.routes)
        self._ports = sample.counters.ports
        self._forecaster = Forecaster(replace(sample.host, routes=self._routes), sample.flows)
        self._committed = {zone for flow in sample.flows if flow.is_read for zone in tracking(flow).commits}

    def outcome(self, steps: Sequence[Step], overruled: Collection[Clue] = (), first: Sequence[Step] = ()) -> Outcome:
        """`first` is the way of the same connection's first packet, where that is known."""
        flows = [step.flow for step in steps]
        self._routes.update(routes_to({peer for flow in flows for peer in flow.peers} - self._routes.keys()))
        forecasts = self._forecaster.pipeline(flows, protocol_of(steps[0].packet), overruled)
        if not any(each.on_cpu for each in forecasts) and (zones := self._never_committed(first)):
            at = next((at for at, flow in enumerate(flows) if zones[0] in tracking(flow).zones), 0)
            stuck = Verdict(forecasts[at].verdict.flow, uncommitted(zones[0]).cause())
            forecasts[at] = forecasts[at]._replace(verdict=stuck)
        verdicts = waive_flows([each.verdict for each in forecasts], self._policy, self._ports, rates=False)
        return Outcome(steps, [each._replace(verdict=kept) for each, kept in zip(forecasts, verdicts)])

    def _never_committed(self, first: Sequence[Step]) -> list[int]:
        """The zones in which such a connection would stay new, unless today's flows commit it on its way back."""
        flows: list[Flow] = [step.flow for step in first]
        if not any(flow.outputs for flow in flows):
            return []
        fresh = (step.packet for step in first if value_of(step.packet, "ct_state") & CT_FLAGS["new"])
        committed = self._committed.union(*(tracking(flow).commits for flow in flows))
        return [zone for packet in fresh if (zone := value_of(packet, "ct_zone")) not in committed]
