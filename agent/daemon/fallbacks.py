"""Noticing when traffic leaves the NIC for some cause, and when it is back."""

import logging
from collections import defaultdict
from dataclasses import dataclass

from agent.daemon.digest import FlowRates
from offload_checks.analysis.accounting import UNATTRIBUTED
from offload_checks.analysis.assessment import Report
from offload_checks.analysis.blame import headline

UNACCOUNTED = "unaccounted"
# Packets a second. Every new flow sends a few packets that no flow counts, so those need more to be news.
FLOOR = 0.5
FLOOR_WITHOUT_FLOW = 100
QUIET_SCANS = 2

logger = logging.getLogger(__name__)


@dataclass
class _Fallback:
    started: float
    quiet_scans: int = 0


class FallbackLog:
    """Goes by cause and not by port, since one fault can take hundreds of ports out of the NIC."""

    def __init__(self) -> None:
        self._open: dict[str, _Fallback] = {}

    def update(self, rates: FlowRates, now: float) -> None:
        by_cause: defaultdict[str, dict[str, float]] = defaultdict(dict, {UNACCOUNTED: rates.unaccounted})
        for key, rate in rates.software.items():
            if not key.expected:
                by_cause[key.cause][key.port] = rate
        for cause in sorted(by_cause.keys() | self._open.keys()):
            ports = by_cause[cause]
            floor = FLOOR_WITHOUT_FLOW if cause in (UNATTRIBUTED, UNACCOUNTED) else FLOOR
            fallback = self._open.get(cause)
            if fallback is None:
                if sum(ports.values()) >= floor:
                    self._open[cause] = _Fallback(now)
                    logger.warning("fallback started: %s", _describe(cause, ports, rates))
            elif sum(ports.values()) >= floor / 2:
                fallback.quiet_scans = 0
            else:
                fallback.quiet_scans += 1
                if fallback.quiet_scans >= QUIET_SCANS:
                    del self._open[cause]
                    logger.info("fallback ended: %s, after %.0f s", cause, now - fallback.started)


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


def _describe(cause: str, ports: dict[str, float], rates: FlowRates) -> str:
    example = rates.examples.get(cause)
    advice = f"Evidence: {example.evidence}. Fix: {example.fix}" if example else "Run `inhw check`."
    return f"{cause}, {sum(ports.values()):.0f} packets/s, most from {max(ports, key=ports.__getitem__)}. {advice}"
