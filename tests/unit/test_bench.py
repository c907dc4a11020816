"""The benchmark's search, against simulated paths, and its reports."""

from fractions import Fraction
from itertools import count
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.console.exits import Exit
from agent.reports.bench import exit_status, report_json, report_lines
from agent.reports.bench_plot import plot, ticks
from offload_checks.bench.campaign import Benchmark, Case, Plan
from offload_checks.bench.pktgen import Sent, pacing, parse_result
from offload_checks.bench.search import Goal, Trial, find_rates
from offload_checks.bench.trials import FlowRate, cores
from offload_checks.model.host import Cpu
from offload_checks.selftest.features import FEATURES
from offload_checks.selftest.rig import Subject


def path(capacity, generator=30_000_000, lose=lambda sent: 0, slow_path=0):
    def measure(rate):
        sent = min(rate or generator, generator)
        return Trial(rate, 1, sent, min(sent, capacity) - lose(sent), slow_path)

    return measure


@given(st.integers(100, 29_000_000), st.sampled_from([0.01, 0.02, 0.1]))
def test_the_search_finds_a_capacity(capacity, precision):
    rates = find_rates(path(capacity), Goal(precision=precision))
    assert rates.limit == "path"
    assert capacity * (1 - precision) <= rates.no_drop.offered <= capacity
    assert rates.no_drop.offered <= rates.partial_drop.offered <= capacity / 0.995
    assert len(rates.trials) < 30


@given(st.integers(50_000, 20_000_000))
def test_one_lost_packet_is_loss(clean_up_to):
    rates = find_rates(path(24_000_000, lose=lambda sent: int(sent > clean_up_to)), Goal())
    assert clean_up_to * 0.98 <= rates.no_drop.offered <= clean_up_to
    assert rates.partial_drop.offered >= 24_000_000 * 0.98


def test_a_path_that_collapses_under_overload():
    rates = find_rates(path(2_000_000, lose=lambda sent: 1_990_000 * (sent > 2_000_000)), Goal())
    assert rates.no_drop.offered == pytest.approx(2_000_000, rel=0.02)


def test_more_attempts_outlast_noise():
    trials = count()
    rates = find_rates(path(300, lose=lambda _: 7 * (next(trials) % 3 > 0)), Goal(max_rate=600, attempts=3))
    assert rates.no_drop.offered == 300


@pytest.mark.parametrize(("max_rate", "limit"), [(None, "generator"), (9000, "generator"), (1000, "max-rate")])
def test_it_says_what_the_limit_was(max_rate, limit):
    rates = find_rates(path(10**6, generator=5000), Goal(max_rate=max_rate))
    assert (rates.limit, len(rates.trials), rates.no_drop.sent) == (limit, 1, min(max_rate or 5000, 5000))


@pytest.mark.parametrize("measure", [path(0), path(10**9, lose=lambda _: -1), path(0, generator=1)])
def test_a_dead_path_and_foreign_packets_give_no_rate(measure):
    rates = find_rates(measure, Goal())
    assert (rates.no_drop, rates.partial_drop) == (None, None)


def test_pacing():
    assert pacing(300, 2, True) == {"burst": 1, "delay": 3_333_333, "count": 600}
    assert pacing(8e6, 1, True) == {"burst": 32, "delay": 4000, "count": 8_000_000}
    assert pacing(8e6, None, False) == {"burst": 1, "delay": 125, "count": 0}
    assert pacing(None, 1, True) == {"burst": 32, "delay": 0, "count": 0}


def test_only_a_finished_run_is_a_result():
    head = "Current:\n     pkts-sofar: 600  errors: 0\n     started: 5000000us  stopped: 6500000us idle: 7us\nResult: "
    assert parse_result(f"{head}OK: 1500000(c10+d1499990) usec, 600 (60byte,0frags)\n") == Sent(600, 5, 1.5)
    assert parse_result(f"{head}OK: count=600\n") is None
    assert parse_result(f"{head}Starting\n") is None


def test_cpu_use_is_scaled_to_the_trial():
    before, after = [Cpu(0), Cpu(1)], [Cpu(0, 200, 150, 25), Cpu(1, 200, 0, 0), Cpu(2, 9999)]
    assert cores(before, after, 2) == (1.5, 0.25)


@given(st.floats(1e-6, 1e9))
def test_an_axis_covers_its_values(highest):
    marks = ticks(highest)
    assert marks[0] == 0
    assert marks[-1] >= highest * (1 - 1e-9)
    assert 3 <= len(marks) <= 7


def benchmark(*measures):
    subject = Subject("0000:03:00.0", "mlx5_core", "<1&\x01>", "6.12", "3.5.3", "rep0", "rep1", None)
    plan = Plan(FEATURES["l2"], (64,), (True, False), 1, 100, 1, 1, Goal(partial_loss=Fraction(1, 200)))
    cases = tuple(Case(64, not off, find_rates(measure, plan.goal)) for off, measure in enumerate(measures))
    return Benchmark(subject, plan, None, cases, FlowRate(100, 100, 0.5, 220))


def test_the_reports():
    result = benchmark(path(10**9, generator=10**7, lose=lambda sent: int(sent > 5_000_000)), path(1_000_000))
    assert report_lines(result)[4:] == [
        "BYTES  OFFLOAD   PEAK PPS  GBIT/S  CORES  NO-DROP PPS  PARTIAL PPS             LOST  LIMIT",
        "   64  on       9,999,999    5.12   0.00    4,992,186    9,999,999  1 of 10,000,000  generator",
        "   64  off      1,000,000   0.512   0.00    1,000,000    1,000,000   0 of 1,000,000  path",
        "",
        "generator: the generator could send no faster, so the path may do more. Try more --threads.",
        "New flows: 200 a second (100 of 100 in hardware after 0.50 s), limited by the generator.",
    ]
    assert report_json(result)["results"][0]["partial_drop"]["lost"] == 1
    assert exit_status(result) == Exit.FINE
    fills = [point.get("fill") for point in ElementTree.fromstring(plot(result)).findall("{*}circle")]
    assert (len(fills), fills.count("white")) == (12, 4)


@pytest.mark.parametrize("measure", [path(0), path(10**6, slow_path=10**7)])
def test_a_dead_path_or_a_fallback_is_a_finding(measure):
    result = benchmark(measure)
    assert exit_status(result) == Exit.FINDING
    assert ElementTree.fromstring(plot(result)).findall("{*}circle")
    assert report_lines(result)
