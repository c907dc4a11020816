"""Spacing work out to stay under a share of one core."""

from typing import NamedTuple

# The share holds over about this long, so that one costly scan doesn't open a gap.
CREDIT_SECONDS = 60.0
# Scans vary in cost, so aiming at the share itself would overshoot it half the time.
AIM = 0.9
# So much more of the share may be drawn in advance for a scan that is urgent. Later scans wait until it is paid back.
RESERVE_SECONDS = 600.0
# Three jobs answer events. At this part of the share each, they leave most of it to the scans and the counters.
EVENT_PART = 0.1
EVENT_CREDIT_SECONDS = 200.0
LONGEST_REST = 60.0
# Between two looks for what changes without an event, such as a VF's driver or a devlink parameter.
QUIET_SECONDS = 60.0


class Pauses(NamedTuple):
    usual: float
    shortest: float


class Pacer:
    """A token bucket of CPU seconds, filled at just under `share` a second and drawn on by the whole process."""

    def __init__(self, now: float, process_cpu: float) -> None:
        self._time = now
        self._process_cpu = process_cpu
        self._spent = 0.0

    def pauses(self, now: float, process_cpu: float, scan_cpu: float, share: float) -> Pauses:
        """After a scan that cost `scan_cpu`: the seconds to wait before the next, for the budget's sake."""
        elapsed = max(now - self._time, 1e-9)
        other_cpu = max(process_cpu - self._process_cpu - scan_cpu, 0)
        self._time, self._process_cpu = now, process_cpu
        # Port counters and scrapes are never held back. Scans keep a quarter of the share however much those take.
        income = max(AIM * share - other_cpu / elapsed, share / 4)
        self._spent = max(self._spent + scan_cpu - income * elapsed, 0)
        owed = self._spent + scan_cpu - share * CREDIT_SECONDS
        return Pauses(max(owed, 0) / income, max(owed - share * RESERVE_SECONDS, 0) / income)


class EventBudget:
    """A token bucket for one job, so that it answers a few events at once and an endless stream of them in batches."""

    def __init__(self) -> None:
        self._time = self._spent = 0.0

    def rest(self, now: float, cpu: float, share: float) -> float:
        """After a run that cost `cpu`: the seconds for which events must wait."""
        income, credit = EVENT_PART * share, EVENT_CREDIT_SECONDS * share
        self._spent = max(self._spent - income * (now - self._time), 0) + cpu
        self._spent, self._time = min(self._spent, credit + income * LONGEST_REST), now
        return max(self._spent - credit, 0) / income
