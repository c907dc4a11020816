"""Back-off, the CPU budget, and the threads that run the jobs."""

import queue
from types import SimpleNamespace

import pytest

from agent.daemon import inventory_cache, jobs
from agent.daemon.backoff import Backoff
from agent.daemon.pacing import EventBudget, Pacer


def test_a_repair_that_keeps_being_undone_waits_ever_longer():
    backoff, now, pauses = Backoff(), 0, []
    for _ in range(12):
        backoff.attempted("port", now)
        pauses.append(backoff.pause("port", now))
        now += pauses[-1] + 1
    assert pauses == [0, 0, 30, 60, 120, 240, 480, 960, 1920, 3600, 3600, 3600]
    assert backoff.pause("another port", now) == 0


def test_a_repair_that_held_is_forgotten():
    backoff = Backoff()
    for now in (0, 1, 2, 700, 701):
        backoff.attempted("port", now)
    assert backoff.pause("port", 701) == 0


def simulate(costs, interval=10, share=0.05, background=0.0):
    """Gives the time between the scans' starts."""
    now = cpu = 0.0
    pacer, gaps = Pacer(now, cpu), []
    for cost in costs:
        now, cpu = now + cost, cpu + cost
        pause = max(interval - cost, pacer.pauses(now, cpu, cost, share).usual)
        now, cpu = now + pause, cpu + pause * background
        gaps.append(cost + pause)
    return gaps


def test_cheap_scans_keep_the_interval_even_after_a_costly_one():
    assert simulate([1.2] + [0.1] * 5) == pytest.approx([10] * 6)


@pytest.mark.parametrize(("cost", "share"), [(1, 0.05), (2, 0.05), (8, 0.05), (0.3, 0.001)])
def test_costly_scans_settle_a_tenth_under_the_share(cost, share):
    assert cost / simulate([cost] * 30, share=share)[-1] == pytest.approx(0.9 * share, rel=0.01)


def test_other_work_comes_out_of_the_share_but_never_starves_scans():
    assert simulate([1] * 40, background=0.01)[-1] == pytest.approx(1 / 0.035, rel=0.02)
    assert simulate([1] * 40, background=0.5)[-1] == pytest.approx(80, rel=0.02)


def test_the_interval_comes_back_when_scans_get_cheap():
    gaps = simulate([4] * 5 + [0.1] * 2)
    assert gaps[4] > 60
    assert gaps[-1] == pytest.approx(10)


def test_urgent_scans_borrow_from_later_ones_and_stay_within_the_share():
    now = cpu = 0.0
    pacer, gaps = Pacer(now, cpu), []
    for _ in range(200):
        now, cpu = now + 5, cpu + 5
        gaps.append(pacer.pauses(now, cpu, 5, 0.05).shortest)
        now += gaps[-1]
    assert gaps[:4] == [0] * 4
    assert cpu / now < 0.05


def test_a_few_events_are_answered_at_once_and_an_endless_stream_within_a_part_of_the_share():
    budget, now, rests = EventBudget(), 1000.0, []
    for _ in range(200):
        rests.append(budget.rest(now, 0.2, 0.05))
        now += max(rests[-1], 1)
    assert rests[:40] == [0] * 40
    assert 0.2 / rests[-1] == pytest.approx(0.005)
    assert budget.rest(now + 600, 0.2, 0.05) == 0


def test_the_inventory_is_read_again_after_an_event_or_in_time(monkeypatch):
    now, reads = 0, []
    monkeypatch.setattr(inventory_cache, "time", SimpleNamespace(monotonic=lambda: now))

    def observe():
        reads.append(now)
        if len(reads) == 1:
            cache.invalidate()  # the event comes in the middle of the read
        return len(reads)

    cache = inventory_cache.InventoryCache(observe)
    assert [cache.read() for _ in range(3)] == [1, 2, 2]
    now = 59
    assert cache.read() == 2
    now = 61
    assert cache.read() == 3


def test_a_job_survives_its_own_failure_and_runs_when_woken(monkeypatch, caplog):
    monkeypatch.setattr(jobs, "RETRY_SECONDS", 0)
    runs, outcomes = queue.Queue(), [KeyError("bug"), KeyError("bug"), None, None]

    def work():
        outcome = outcomes.pop(0)
        runs.put(outcome)
        if outcome:
            raise outcome
        return float("inf")

    job = jobs.Job("test", work)
    job.start()
    assert [bool(runs.get(timeout=10)) for _ in range(3)] == [True, True, False]
    job.wake()
    assert runs.get(timeout=10) is None
    job.stop(wait=10)
    assert caplog.text.count("WARNING") == 1
