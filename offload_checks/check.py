"""One whole check: the samples, the wait between them, and the trace around them."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Optional

from offload_checks.analysis.acceptance import STRICT, Policy
from offload_checks.analysis.assessment import Report, assess, rests_on_fresh_counters
from offload_checks.analysis.selection import Selection, narrow
from offload_checks.analysis.summary import ranked
from offload_checks.collect import extack
from offload_checks.collect.refreshes import LONGEST_REFRESH_SECONDS
from offload_checks.collect.scan import take_sample
from offload_checks.collect.sources.vswitchd import Vswitchd
from offload_checks.model.sample import Sample, Source
from ovs_flows.chassis import DISCOVER, Access
from ovs_flows.errors import OvsError
from switchdev.errors import HostError

_DETRACED = 50  # flows
_Take = Callable[[float, Callable[[float], None]], tuple[Optional[Sample], Sample]]


def watch(
    interval: float,
    trace_seconds: float | None,
    aggregate: bool,
    policy: Policy = STRICT,
    access: Access = DISCOVER,
    selection: Selection | None = None,
) -> Report:
    """Raises NotFound."""
    report = _watch(interval, trace_seconds, partial(take_samples, aggregate=aggregate, selection=selection), policy)
    if not report.has_finding:
        return narrow(report, selection)
    from offload_checks.origins.tracer import Tracer  # with TLS, which a healthy host's check need not load

    return narrow(Tracer(access).blamed(report), selection)


def _watch(interval: float, trace_seconds: float | None, take: _Take, policy: Policy) -> Report:
    extack.sweep()
    if trace_seconds is None:
        return _look(interval, time.sleep, take, policy)[1]
    with ExitStack() as stack:
        try:
            tracer = stack.enter_context(extack.tracing())
        except HostError as error:
            before, report = _look(interval, time.sleep, take, policy)
            return assess(before, _failed(report.sample, "trace", str(error)), policy)
        # The samples come last, so that the flows that were refused are in them.
        tracer.listen(max(trace_seconds - interval, 0))
        before, report = _look(interval, tracer.listen, take, policy)
        tracer.listen(0)
    return _with_openflow(assess(before, replace(report.sample, messages=dict(tracer.messages.most_common())), policy))


def _look(interval: float, wait: Callable[[float], None], take: _Take, policy: Policy) -> tuple[Sample | None, Report]:
    """Where the NIC's counters may not have caught up with a change in the traffic, look again once they have."""
    before, after = take(interval, wait)
    report = assess(before, after, policy)
    if report.failures or not rests_on_fresh_counters(before, report):
        return before, report
    wait(max(after.clock + LONGEST_REFRESH_SECONDS - time.monotonic(), 0))
    del before, after, report  # with many flows, they are most of our memory
    before, after = take(interval, wait)
    return before, assess(before, after, policy)


def take_samples(
    interval: float,
    wait: Callable[[float], None] = time.sleep,
    *,
    aggregate: bool = True,
    tunnels: bool = False,
    selection: Selection | None = None,
) -> tuple[Sample | None, Sample]:
    take_last = partial(sampler(selection), aggregate=aggregate, tunnels=tunnels)
    if not interval:
        return None, take_last(dated=False)
    first = take_sample(aggregate=aggregate)
    wait(max(first.clock + interval - time.monotonic(), 0))
    return first, take_last(first, retry=False)


def sampler(selection: Selection | None) -> Callable[..., Sample]:
    """`take_sample`, reading as much of a busy host's healthy flows as it takes to choose among them."""
    return partial(take_sample, all_actions=True, all_text=selection.match is not None) if selection else take_sample


def _failed(sample: Sample, source: str, message: str) -> Sample:
    host = replace(sample.host, failures=sample.host.failures | {source: message})
    return replace(sample, host=host, sources=sample.sources | {source: Source(error=message)})


def _with_openflow(report: Report) -> Report:
    if "datapath_flows" in report.failures:
        return report
    faulty = [each for each in report.verdicts if each.cause and not each.cause.expected and not each.flow.orphaned]
    vswitchd = Vswitchd(timeout=10)
    try:
        rules = {ufid: vswitchd.openflow_rules(ufid) for each in ranked(faulty)[:_DETRACED] if (ufid := each.flow.ufid)}
    except OvsError as error:
        sample = _failed(report.sample, "trace", str(error))
        return replace(report, sample=sample, failures=report.failures | sample.host.failures)
    return replace(report, sample=replace(report.sample, openflow={ufid: text for ufid, text in rules.items() if text}))
