"""What the operator has chosen not to be told about: the causes that the config accepts, and those below a floor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from typing import TYPE_CHECKING

from msgspec import structs

from light import record
from offload_checks.analysis.accounting import CARRIED_BY_UPLINKS, UNATTRIBUTED, PortTraffic
from offload_checks.analysis.recirculation import Pipelines, software_packets, software_rate
from offload_checks.causes.table import CAUSES
from offload_checks.doctor.table import CHECKS
from offload_checks.model.flows import Cause, Verdict
from offload_checks.model.sample import PortCounters

if TYPE_CHECKING:
    from store.config import Config
    from store.config.findings import AcceptConfig
    from store.config.rules import Problem

# Stages are counted one after another, so one that only passes packets on can seem to add a few.
_NOISE = 0.1
# Findings whose packets or flows count under a cause of another name.
_ALIASES = {"unattributed-software": UNATTRIBUTED, "orphaned-filters": "orphaned-filter"}
_LOSSES = ("slow-path-drops", "unaccounted", "unaccounted-traffic")


class Waived(Cause, frozen=True, gc=False):
    """A cause that would be a finding. It is `expected`, so whatever alerts on causes leaves it alone."""

    reason: str | None = None  # the config's; None when the cause is below the floor


@record
class Policy:
    accepted: tuple[AcceptConfig, ...] = ()
    floor: float = 0  # packets a second, for each cause on the whole host

    @classmethod
    def of(cls, config: Config | None) -> Policy:
        if config is None:
            return cls()
        accepted = (replace(each, cause=_ALIASES.get(each.cause, each.cause)) for each in config.accepted)
        return cls(tuple(accepted), config.check.floor)

    def reason(self, cause: str, *ports: str) -> str | None:
        """Why the config accepts a cause for packets that enter at one of these ports, if it does."""
        for entry in self.accepted:
            patterns = ("*",) if entry.ports is None else entry.ports
            if entry.cause == cause and any(fnmatchcase(port, each) for port in ports for each in patterns):
                return entry.reason
        return None


STRICT = Policy()


def unknown_causes(config: Config) -> Iterator[Problem]:
    """A mistyped id would accept nothing, and say nothing of it."""
    errors = {check.id for check in CHECKS if check.severity == "error"}
    known = {*CAUSES, UNATTRIBUTED, *errors, *_ALIASES}
    for index, cause in enumerate(each.cause for each in config.accepted):
        where = f"accept[{index}].cause"
        if cause in _LOSSES:
            yield where, f"{cause!r} means that packets are lost, which can't be accepted. Remove this [[accept]]."
        elif cause is not None and cause not in known:  # None has failed the reader's check
            from store.config.values import suggest

            hint = suggest(cause, known, "Use the id that it prints, or the alert's cause label.")
            yield where, f"`inhw check` reports nothing as {cause!r}. {hint}"


def waive_flows(
    verdicts: list[Verdict], policy: Policy, ports: Mapping[str, PortCounters], rates: bool
) -> list[Verdict]:
    """Without `rates` there is nothing to hold against the floor."""
    if policy == STRICT:
        return verdicts
    pipelines = Pipelines(verdicts)
    own = pipelines.counted_once(software_rate if rates else software_packets)
    faults = {at: each.cause for at, each in enumerate(verdicts) if each.cause and not each.cause.expected}
    waived: dict[int, str | None] = {}
    load: defaultdict[str, float] = defaultdict(float)
    uplinks = [name for name, port in ports.items() if port.role == "uplink"]

    @cache
    def accepted(cause: str, port: str) -> str | None:
        # Metrics and alerts name the uplink for the packets of a tunnel or a bond.
        carried = port in ports and ports[port].role in CARRIED_BY_UPLINKS
        return policy.reason(cause, port, *(uplinks if carried else ()))

    for index, cause in faults.items():
        if (reason := accepted(cause.id, verdicts[index].flow.in_port or "")) is not None:
            waived[index] = reason
        else:
            load[cause.id] += own[index] or 0

    def follows(index: int) -> bool:
        flow = verdicts[index].flow
        counted = (flow.software_rate if rates else flow.software_packets) or 0
        passes_on = flow.place == "hardware" and counted > 0 and (own[index] or 0) <= _NOISE * counted
        return faults[index].id == "earlier-stage" or passes_on

    for index, cause in faults.items():
        # An orphaned filter enforces old rules at any rate, and a stage that only follows goes with its pipeline.
        small = rates and load[cause.id] < policy.floor and not verdicts[index].flow.orphaned
        if small and not follows(index):
            waived.setdefault(index, None)
    for feeders, members in pipelines.stages():
        broken = [index for index in feeders if index in faults]
        if all(index in waived for index in broken):
            reason = next(filter(None, map(waived.get, broken)), None)
            for index in members:
                small = index in faults and rates and load[faults[index].id] < policy.floor
                if index in faults and follows(index) and (broken or small):
                    waived.setdefault(index, reason)
    return [
        Verdict(verdict.flow, _waived(faults[at], waived[at])) if at in waived else verdict
        for at, verdict in enumerate(verdicts)
    ]


def _waived(cause: Cause, reason: str | None) -> Waived:
    return structs.replace(Waived(**structs.asdict(cause)), expected=True, reason=reason)


def waive_unattributed(
    ports: Mapping[str, PortTraffic], policy: Policy, seconds: float | None
) -> dict[str, PortTraffic]:
    """The same for the software packets that no flow accounts for."""
    unexplained = {name: port.unexpected.get(UNATTRIBUTED, 0) for name, port in ports.items()}
    remaining = sum(count for name, count in unexplained.items() if policy.reason(UNATTRIBUTED, name) is None)
    small = seconds is not None and remaining < policy.floor * seconds
    return {
        name: replace(port, expected=port.expected | {UNATTRIBUTED: port.causes[UNATTRIBUTED]})
        if unexplained[name] and (small or policy.reason(UNATTRIBUTED, name) is not None)
        else port
        for name, port in ports.items()
    }
