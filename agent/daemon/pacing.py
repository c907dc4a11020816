"""Stretching the scan interval to stay under a share of one core."""

# The share holds over about this long, so that one costly scan doesn't open a gap.
CREDIT_SECONDS = 60.0
# Scans vary in cost, so aiming at the share itself would overshoot it half the time.
AIM = 0.9


class Pacer:
    """A token bucket of CPU seconds, filled at just under `share` a second and drawn on by the whole process."""

    def __init__(self, now: float, process_cpu: float) -> None:
        self._time = now
        self._process_cpu = process_cpu
        self._spent = 0.0

    def pause(self, now: float, process_cpu: float, scan_cpu: float, share: float) -> float:
        """After a scan that cost `scan_cpu`: the seconds to wait before the next, for the budget's sake."""
        elapsed = max(now - self._time, 1e-9)
        other_cpu = max(process_cpu - self._process_cpu - scan_cpu, 0)
        self._time, self._process_cpu = now, process_cpu
        # Port counters, repairs and scrapes are never held back. Scans keep half the share however much those take.
        income = max(AIM * share - other_cpu / elapsed, share / 2)
        self._spent = max(self._spent + scan_cpu - income * elapsed, 0)
        return max(self._spent + scan_cpu - share * CREDIT_SECONDS, 0) / income
