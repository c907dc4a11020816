"""Noticing when traffic leaves the NIC for some cause, and when it is back."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import dataclass, field

from agent.console.layout import plain
from agent.daemon.digest import FlowRates
from offload_checks.analysis.accounting import UNATTRIBUTED
from offload_checks.analysis.assessment import Report
from offload_checks.analysis.blame import headline
from store.history import Peak

UNACCOUNTED = "unaccounted"
# Packets a second. Every new flow sends a few packets that no flow counts, so those need more to be news.
FLOOR = 0.5
FLOOR_WITHOUT_FLOW = 100
QUIET_SCANS = 2
_LONGEST_EVIDENCE = 500

logger = logging.getLogger(__name__)


@dataclass
class _Fallback:
    started: float
    quiet_scans: int = 0
    ports: dict[str, float] = field(default_factory=dict)  # what its flows carried in the last scan


class FallbackLog:
    """Goes by cause and not by port, since one fault can take hundreds of ports out of the NIC."""

    def __init__(self) -> None:
        self._open: dict[str, _Fallback] = {}

    def update(self, rates: FlowRates, now: float) -> dict[str, Peak | None]:
        """Returns each open fallback by its cause, with None for one that was quiet in this scan."""
        loads: dict[str, Peak] = {}
        by_cause: defaultdict[str, dict[str, float]] = defaultdict(dict, {UNACCOUNTED: rates.unaccounted})
        for key, rate in rates.software.items():
            if not key.expected:
                by_cause[key.cause][key.port] = rate
        counted = {cause: dict(ports) for cause, ports in by_cause.items()}
        self._claim_last_packets(by_cause)
        for cause in sorted(by_cause.keys() | self._open.keys()):
            ports = by_cause[cause]
            floor = FLOOR_WITHOUT_FLOW if cause in (UNATTRIBUTED, UNACCOUNTED) else FLOOR
            fallback = self._open.get(cause)
            if fallback is None:
                if sum(ports.values()) >= floor:
                    self._open[cause] = _Fallback(now)
                    loads[cause] = _load(cause, ports, rates)
                    logger.warning("fallback started: %s", _describe(cause, loads[cause]))
            elif sum(ports.values()) >= floor / 2:
                fallback.quiet_scans = 0
                loads[cause] = _load(cause, ports, rates)
            else:
                fallback.quiet_scans += 1
                if fallback.quiet_scans >= QUIET_SCANS:
                    del self._open[cause]
                    logger.info("fallback ended: %s, after %.0f s", cause, now - fallback.started)
        for cause, fallback in self._open.items():
            fallback.ports = counted.get(cause, {})
        return {cause: loads.get(cause) for cause in self._open}

    def _claim_last_packets(self, by_cause: defaultdict[str, dict[str, float]]) -> None:
        """Fixing a rule deletes its flows with their counters, and their last packets are then no new fallback."""
        unattributed = by_cause[UNATTRIBUTED]
        for cause, fallback in self._open.items():
            for port, rate in fallback.ports.items() if cause not in (UNATTRIBUTED, UNACCOUNTED) else ():
                if port in unattributed and not by_cause[cause].get(port):
                    by_cause[cause][port] = min(rate, unattributed[port])
                    unattributed[port] -= by_cause[cause][port]


class CulpritLog:
    """Names each rule or setting once. One cause can have several, and a rule that is gone leaves stale flows."""

    def __init__(self) -> None:
        self._quiet_scans: dict[tuple[str, str], int] = {}

    def update(self, report: Report) -> None:
        known = self._quiet_scans
        self._quiet_scans = {key: scans + 1 for key, scans in known.items() if scans + 1 < QUIET_SCANS}
        for culprit in report.culprits:
            advice = culprit.advice
            key = culprit.origin.setting, advice.subject
            if key not in known and culprit.load >= FLOOR:
                owners = "".join(f" Owner: {owner}." for owner in advice.owners)
                lookup = f" {advice.lookup}" if advice.lookup else ""
                summary = headline(culprit, report.ports, report.seconds)
                logger.warning("culprit: %s%s%s Fix: %s", summary, owners, lookup, advice.fix)
            if culprit.load >= (FLOOR / 2 if key in known else FLOOR):
                self._quiet_scans[key] = 0


def _load(cause: str, ports: dict[str, float], rates: FlowRates) -> Peak:
    """A device's name is any bytes, and one that isn't UTF-8 would keep the whole history from being written."""
    example = rates.examples.get(cause)
    advice = (example.evidence[:_LONGEST_EVIDENCE], example.fix) if example else ()
    return Peak(sum(ports.values()), *map(plain, (max(ports, key=ports.__getitem__), *advice)))


def _describe(cause: str, load: Peak) -> str:
    advice = f"Evidence: {load.evidence}. Fix: {load.fix}" if load.evidence else "Run `inhw check`."
    return f"{cause}, {load.rate:.0f} packets/s, most from {load.port}. {advice}"
