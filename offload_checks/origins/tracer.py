"""Adds origins to one report after another, at a small share of the time that passes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace

from offload_checks.analysis.assessment import Report, with_origins
from offload_checks.model.origins import Origins
from offload_checks.model.sample import Sample
from offload_checks.origins.finder import Finder, wanted_flows
from ovs_flows.chassis import Access

PATIENCE = 2.0  # seconds, for whoever has another report due soon
# A search is repeated only after this many times as long as it took: ovs-vswitchd does nothing else while it dumps.
_SEARCH_PAUSE, _SURVEY_PAUSE = 20, 200
_SHORTEST_SURVEY_PAUSE, _LONGEST_SURVEY_PAUSE = 300, 3600  # seconds


class _Search:
    """Runs on a thread, so that its last answer can stand in while OVS or a database is slow."""

    def __init__(self, patience: float | None, pause: Callable[[float], float]) -> None:
        self._patience, self._pause = patience, pause
        self._running: Future[Origins] | None = None
        self._answer, self._due = Origins(), 0.0
        self._question: object = None

    def answer(self, question: object, work: Callable[[], Origins]) -> Origins:
        """A new question is answered without a pause."""
        self._collect()
        if self._running is None and (question != self._question or time.monotonic() >= self._due):
            self._running, self._question = Future(), question
            threading.Thread(target=self._run, args=(work, self._running), daemon=True).start()
            wait([self._running], self._patience)
            self._collect()
        return self._answer

    def forget(self) -> None:
        self._collect()
        self._answer, self._question = Origins(), None

    def _run(self, work: Callable[[], Origins], future: Future[Origins]) -> None:
        began = time.monotonic()
        try:
            found = work()
        except Exception as error:
            future.set_exception(error)
        else:
            self._due = began + self._pause(time.monotonic() - began)
            future.set_result(found)

    def _collect(self) -> None:
        if (future := self._running) and future.done():
            self._running = None
            self._answer = future.result()


class Tracer:
    def __init__(self, access: Access, patience: float | None = None) -> None:
        """What takes longer than `patience` goes into a later report. None waits for it."""
        self.access = access
        self._finder = Finder(access)
        self._search = _Search(patience, lambda took: took * _SEARCH_PAUSE)
        self._survey = _Search(
            patience, lambda took: min(max(took * _SURVEY_PAUSE, _SHORTEST_SURVEY_PAUSE), _LONGEST_SURVEY_PAUSE)
        )

    def blamed(self, report: Report) -> Report:
        """Asks nothing of OVS or OVN while no flow has a fault that a rule can cause."""
        switch = report.sample.host.switch
        if switch is None or "datapath_flows" in report.failures:
            return report
        if not (wanted := wanted_flows(report.verdicts)):
            self._search.forget()
            return with_origins(report, Origins())
        kinds = {feature.name for _, features in wanted for feature in features}
        return with_origins(report, self._search.answer(kinds, lambda: self._finder.behind(wanted, switch)))

    def surveyed(self, sample: Sample) -> Sample:
        """With what `doctor` needs to know of OVN's settings."""
        switch = sample.host.switch
        if switch is None or "datapath" in sample.host.failures:
            return sample
        return replace(sample, survey=self._survey.answer(None, lambda: Finder(self.access).survey(switch)))
