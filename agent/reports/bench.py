"""The benchmark's table, JSON and exit status."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from agent.console.exits import Exit
from agent.console.layout import table
from agent.reports import selftest
from offload_checks.bench.campaign import Benchmark, Case
from offload_checks.bench.search import Trial

_LIMITS = {
    "generator": "the generator could send no faster, so the path may do more. Try more --threads.",
    "max-rate": "the path kept up with --max-rate, so it may do more.",
}
_NEW_FLOW_FIELDS = ("requested", "offloaded", "seconds", "per_second", "generator_limited")
# If more than this share of an "offload on" trial crossed the CPU, the trial did not measure the card.
_MOST_SLOW_PATH = 0.05


def gigabits(rate: float, size: int) -> float:
    """Counts each frame with its FCS, but without the preamble and the gap."""
    return rate * size * 8 / 1e9


def fell_back(case: Case) -> bool:
    peak = case.rates.peak
    return case.offload and (peak.slow_path or 0) > _MOST_SLOW_PATH * peak.sent


def exit_status(benchmark: Benchmark) -> Exit:
    if any(case.rates.partial_drop is None or fell_back(case) for case in benchmark.cases):
        return Exit.FINDING
    return selftest.exit_status([benchmark.proof] if benchmark.proof else [])


def _trial_json(trial: Trial | None, size: int) -> dict[str, Any] | None:
    if trial is None:
        return None
    return {
        "requested_pps": trial.requested,
        "offered_pps": trial.offered,
        "pps": trial.forwarded,
        "gbps": gigabits(trial.forwarded, size),
        "seconds": trial.seconds,
        "sent": trial.sent,
        "received": trial.received,
        "lost": trial.lost,
        "slow_path_packets": trial.slow_path,
        "cpu_cores": round(trial.cpu_cores, 3),
        "softirq_cores": round(trial.softirq_cores, 3),
    }


def report_json(benchmark: Benchmark) -> dict[str, Any]:
    plan, flows = benchmark.plan, benchmark.new_flows
    return {
        "schema": 1,
        "subject": asdict(benchmark.subject),
        "settings": {
            "feature": plan.feature.name,
            "duration": plan.seconds,
            "loss_percent": float(plan.goal.partial_loss * 100),
            "precision_percent": round(plan.goal.precision * 100, 6),
            "attempts": plan.goal.attempts,
            "max_rate": plan.goal.max_rate,
            "threads": plan.threads,
        },
        "proof": benchmark.proof and selftest.row_json(benchmark.proof),
        "results": [
            {
                "size": case.size,
                "offload": case.offload,
                "limit": case.rates.limit,
                "peak": _trial_json(case.rates.peak, case.size),
                "no_drop": _trial_json(case.rates.no_drop, case.size),
                "partial_drop": _trial_json(case.rates.partial_drop, case.size),
                "trials": [_trial_json(trial, case.size) for trial in case.rates.trials],
            }
            for case in benchmark.cases
        ],
        "new_flows": flows and {name: getattr(flows, name) for name in _NEW_FLOW_FIELDS},
    }


def _rate(trial: Trial | None) -> str | None:
    return f"{trial.forwarded:,.0f}" if trial else None


def _cells(case: Case) -> tuple[object, ...]:
    rates, partial = case.rates, case.rates.partial_drop
    speed = gigabits(rates.peak.forwarded, case.size)
    return (
        case.size,
        "on" if case.offload else "off",
        _rate(rates.peak),
        f"{speed:.2f}" if speed >= 1 else f"{speed:.3g}",
        f"{rates.peak.cpu_cores:.2f}",
        _rate(rates.no_drop),
        _rate(partial),
        f"{partial.lost:,} of {partial.sent:,}" if partial else None,
        rates.limit,
    )


def report_lines(benchmark: Benchmark) -> list[str]:
    plan, lines = benchmark.plan, selftest.subject_lines(benchmark.subject)
    cases = sorted(benchmark.cases, key=lambda case: (case.size, not case.offload))
    if cases:
        loss = float(plan.goal.partial_loss * 100)
        lines.append(f"{plan.feature.name}, one flow, trials of {plan.seconds:g} s, partial drop up to {loss:g}%")
        header = ("BYTES", "OFFLOAD", "PEAK PPS", "GBIT/S", "CORES", "NO-DROP PPS", "PARTIAL PPS", "LOST", "LIMIT")
        lines += ["", *table(header, map(_cells, cases), right=(0, 2, 3, 4, 5, 6, 7))]
    notes = [f"{limit}: {text}" for limit, text in _LIMITS.items() if any(case.rates.limit == limit for case in cases)]
    notes += [
        f"{case.size} bytes: {case.rates.peak.slow_path:,} of {case.rates.peak.sent:,} "
        "packets crossed the CPU with offload on."
        for case in cases
        if fell_back(case)
    ]
    if flows := benchmark.new_flows:
        notes.append(
            f"New flows: {flows.per_second:,.0f} a second ({flows.offloaded:,} of {flows.requested:,} "
            f"in hardware after {flows.seconds:.2f} s)"
            + (", limited by the generator." if flows.generator_limited else ".")
        )
    lines += ["", *notes] if notes else []
    return lines + (selftest.explanation(benchmark.proof) if benchmark.proof else [])
