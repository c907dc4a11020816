"""The jobs that read traffic: the port counters, and the full scan."""

import importlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from agent.daemon import digest, heap
from agent.daemon.fallbacks import CulpritLog, FallbackLog
from agent.daemon.inventory_cache import InventoryCache
from agent.daemon.log import Conditions
from agent.daemon.pacing import Pacer
from agent.daemon.settings import Settings
from agent.daemon.state import DoctorFinding, Expiring, Scans, SharedState, State, expiry
from agent.daemon.timeline import Observation
from agent.daemon.traffic import account_between_scans, add_traffic
from agent.daemon.urgency import Urgency
from agent.options.ovn import access_of
from offload_checks.analysis.acceptance import Policy
from offload_checks.analysis.assessment import Report, assess
from offload_checks.causes.table import CAUSES
from offload_checks.collect.counters import read_counters
from offload_checks.collect.scan import take_sample
from offload_checks.doctor import examine
from offload_checks.model.components import versions_of
from offload_checks.model.sample import Counters, Sample, Source
from offload_checks.origins.tracer import PATIENCE, Tracer
from store.journal import former_names
from switchdev.errors import HostError
from switchdev.model import Inventory

# The sources that a scan doesn't speak for, since other jobs read them more often.
OWN_SOURCES = ("counters", "drift", "inventory", "ovsdb", "datapath")

logger = logging.getLogger(__name__)


class CounterReader:
    """Talks to the kernel alone, so it keeps its interval whatever Open vSwitch does."""

    def __init__(self, shared: SharedState, urgency: Urgency) -> None:
        self._shared, self._urgency = shared, urgency
        self._previous: Counters | None = None
        self._failures = Conditions(logger)

    def __call__(self) -> float:
        state, began = self._shared.state, time.monotonic()
        if state.host.inventory is None:
            return min(state.interval, 1)
        try:
            counters = read_counters(state.host)
        except HostError as error:
            failed = Source(time.monotonic() - began, str(error))
            self._failures.update({"counters": f"cannot read counters: {error}"})
            self._shared.change(lambda state: state.with_reads({"counters": failed}, began, state.interval))
            return state.interval
        self._failures.update({})
        rates = state.rates.get(began)
        ports = account_between_scans(self._previous or counters, counters, rates.tallies if rates else {})
        self._urgency.count(ports, counters.clock - (self._previous or counters).clock)
        self._previous = counters
        now = time.monotonic()
        self._shared.change(
            lambda state: replace(
                state.with_reads({"counters": Source(now - began)}, now, state.interval),
                totals=add_traffic(state.totals, ports, now),
                traffic=Expiring(ports, expiry(now, state.interval)),
            )
        )
        # Two reads back to back would give a ratio of a handful of packets.
        return max(began + state.interval - now, state.interval / 2)


class Scanner:
    def __init__(
        self,
        shared: SharedState,
        settings: Settings,
        inventory: InventoryCache,
        urgency: Urgency,
        record: Callable[[Observation], None],
    ) -> None:
        self._urgency, self._record = urgency, record
        self._earliest = math.inf  # when the CPU share allows a scan ahead of its time
        self._shared = shared
        self._inventory = inventory
        self._settings = settings
        # What a command loads only when it is needed is loaded now, since an upgrade may replace its files under us.
        CAUSES.read()
        importlib.import_module("offload_checks.collect.from_datapath")
        self._previous: Sample | None = None
        self._pacer = Pacer(time.monotonic(), time.process_time())
        self._failures = Conditions(logger)
        self._fallbacks, self._culprits = FallbackLog(), CulpritLog()
        self._tracer = Tracer(access_of(settings.config), PATIENCE)

    def is_wanted_early(self, now: float) -> bool:
        return now >= self._earliest and self._urgency.is_urgent

    def __call__(self) -> float:
        began, cpu_before = time.monotonic(), time.thread_time()
        self._earliest = math.inf
        self._urgency.scan_begins()
        heap.return_free_memory()
        before, sample = self._previous, take_sample(self._previous, read_inventory=self._inventory.read)
        self._previous = sample
        if (access := access_of(self._settings.config)) != self._tracer.access:
            self._tracer = Tracer(access, PATIENCE)
        report = self._tracer.blamed(assess(before, sample, Policy.of(self._settings.config)))
        nics = (sample.host.inventory or Inventory()).addresses_of(self._shared.state.nics or (), former_names())
        examination = examine(before, self._tracer.surveyed(sample), nics)
        findings = tuple(DoctorFinding(each.id, each.severity, each.subject) for each in examination.findings)
        counts, packets = digest.count_flows(report), digest.software_packets(report)
        rates = digest.flow_rates(report, packets)
        versions = versions_of(sample.host)

        now, cpu = time.monotonic(), time.thread_time() - cpu_before
        metrics = self._settings.metrics
        due = max(began + metrics.interval - now, 0)
        pauses = self._pacer.pauses(now, time.process_time(), cpu, metrics.cpu_share)
        pause = max(due, pauses.usual)
        interval = now - began + pause if pause > due or not due else metrics.interval
        expires = expiry(now, interval)

        def publish(state: State) -> State:
            return replace(
                with_scan_sources(state, report, now - began, now, interval).with_host(sample.host, began),
                versions=state.versions | versions,
                causes=add_causes(state, report, packets),
                flows=state.flows.renewed(counts, expires),
                rates=state.rates.renewed(rates, expires),
                # A blind scan's findings are true but not all there are, so none of them is not "clean".
                findings=state.findings.renewed(findings if findings or counts else None, expires),
                scans=Scans(state.scans.count + 1, state.scans.cpu_seconds + cpu, interval, pause > due),
            )

        self._shared.change(publish)
        failures = sample.host.failures.items()
        self._failures.update({name: f"cannot read {name}: {why}" for name, why in failures if name not in OWN_SOURCES})
        fallbacks = None
        if rates is not None:
            fallbacks = self._fallbacks.update(rates, now)
            self._culprits.update(report)
        flows = sum(counts.places.values()) if counts else 0
        self._record(Observation(sample.time - (report.seconds or 0), sample.time, versions, fallbacks, flows))
        if pause > due:
            self._earliest = now + max(due, pauses.shortest)
        return pause


def with_scan_sources(state: State, report: Report, seconds: float, now: float, interval: float) -> State:
    """A source that the scan had no need of, such as conntrack, is forgotten and not left to go stale."""
    reads = {name: read for name, read in report.sample.sources.items() if name not in OWN_SOURCES}
    reads["scan"] = Source(seconds)
    kept = {name: source for name, source in state.sources.items() if name in reads or name in OWN_SOURCES}
    return replace(state, sources=kept).with_reads(reads, now, interval)


def add_causes(state: State, report: Report, packets: dict[digest.PortCause, int]) -> dict[digest.PortCause, int]:
    totals = Counter(
        {key: n for key, n in state.causes.items() if key.port in state.totals or key.port in report.ports}
    )
    totals.update(packets)
    return dict(totals)
