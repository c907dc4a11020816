"""Adds origins to one report after another, at a small share of the time that passes."""

import time
from dataclasses import replace

from offload_checks.analysis.assessment import Report, with_origins
from offload_checks.model.origins import Origins
from offload_checks.model.sample import Sample
from offload_checks.origins.finder import Finder, wanted_flows
from ovs_flows.chassis import Access

# A search is repeated only after this many times as long as it took: ovs-vswitchd does nothing else while it dumps.
_SEARCH_PAUSE, _SURVEY_PAUSE = 20, 200
_SHORTEST_SURVEY_PAUSE = 300  # seconds


class Tracer:
    def __init__(self, access: Access) -> None:
        self.access = access
        self._finder = Finder(access)
        self._origins, self._survey = Origins(), Origins()
        self._kinds: set[str] = set()
        self._next_search = self._next_survey = 0.0

    def blamed(self, report: Report) -> Report:
        """Asks nothing of OVS or OVN while no flow has a fault that a rule can cause."""
        switch = report.sample.host.switch
        if switch is None or "datapath_flows" in report.failures:
            return report
        wanted, began = wanted_flows(report.verdicts), time.monotonic()
        kinds = {feature.name for _, features in wanted for feature in features}
        if not wanted:
            self._origins = Origins()
        elif kinds != self._kinds or began >= self._next_search:
            self._origins = self._finder.behind(wanted, switch)
            self._next_search = began + (time.monotonic() - began) * _SEARCH_PAUSE
        self._kinds = kinds
        return with_origins(report, self._origins)

    def surveyed(self, sample: Sample) -> Sample:
        """With what `doctor` needs to know of OVN's settings."""
        if sample.host.switch is None or "datapath" in sample.host.failures:
            return sample
        if (began := time.monotonic()) >= self._next_survey:
            self._survey = Finder(self.access).survey(sample.host.switch)
            self._next_survey = began + max((time.monotonic() - began) * _SURVEY_PAUSE, _SHORTEST_SURVEY_PAUSE)
        return replace(sample, survey=self._survey)
