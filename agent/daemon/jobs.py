"""Recurring work, each kind on a thread of its own, so that a hung source delays nothing else."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from agent.daemon.log import Conditions
from agent.daemon.pacing import EventBudget

RETRY_SECONDS = 5.0
SETTLE_SECONDS = 0.5  # for the rest of a burst of events

logger = logging.getLogger(__name__)


class Job:
    """Calls `work` again and again. `work` returns the seconds until it is next due; `wake` brings that forward."""

    def __init__(self, name: str, work: Callable[[], float], cpu_share: Callable[[], float] | None = None) -> None:
        """A job that is woken by events has `cpu_share`, which gives the service's, and keeps to a part of that."""
        self.name = name
        self._work = work
        self._cpu_share, self._budget = cpu_share, EventBudget()
        self._woken = threading.Event()
        self._stopped = threading.Event()
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._loop, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, wait: float = 0) -> None:
        self._stopped.set()
        self._woken.set()
        if wait and self._thread.is_alive():
            self._thread.join(wait)

    def busy_for(self, now: float) -> float:
        since = self._busy_since
        return 0 if since is None else now - since

    def _loop(self) -> None:
        failures = Conditions(logger)
        woken = False
        while not self._stopped.is_set():
            self._busy_since, cpu_before = time.monotonic(), time.thread_time()
            try:
                pause = self._work()
            except Exception as error:
                # Its data goes stale, which alerts; ending the process would take the other jobs along.
                failures.update({type(error): f"the {self.name} job is failing: {error!r}"}, error)
                pause = RETRY_SECONDS
            else:
                failures.update({})
            self._busy_since = None
            for_events = time.thread_time() - cpu_before if woken else 0
            woken = self._wait(min(max(pause, 0), threading.TIMEOUT_MAX), for_events)

    def _wait(self, pause: float, cpu: float) -> bool:
        now = time.monotonic()
        rest = self._budget.rest(now, cpu, self._cpu_share()) if self._cpu_share else None
        if woken := self._woken.wait(pause):
            if rest is not None:
                self._stopped.wait(max(SETTLE_SECONDS, now + min(rest, pause) - time.monotonic()))
            self._woken.clear()
        return woken
