"""The benchmark as an SVG picture: packet rate and throughput against frame size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from html import escape

from agent.console.layout import plain
from agent.reports.bench import gigabits
from agent.reports.selftest import subject_lines
from offload_checks.bench.campaign import Benchmark, Case
from offload_checks.bench.search import Trial

_WIDTH, _HEIGHT = 980, 440
_PANEL_WIDTH, _TOP, _BOTTOM = 370, 90, 340
_COLOURS = {True: "#0072b2", False: "#d55e00"}
_LINES: dict[str, tuple[str, Callable[[Case], Trial | None]]] = {
    "peak": ("none", lambda case: case.rates.peak),
    "partial drop": ("7 4", lambda case: case.rates.partial_drop),
    "no drop": ("2 3", lambda case: case.rates.no_drop),
}


def plot(benchmark: Benchmark) -> str:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_WIDTH / 2, 26, f"inhw bench: {benchmark.plan.feature.name}", size=17),
        _text(_WIDTH / 2, 46, subject_lines(benchmark.subject)[0]),
        *_panel(benchmark.cases, 95, "Packets a second", lambda rate, _: rate),
        *_panel(benchmark.cases, 580, "Gbit/s", gigabits),
        *_legend(benchmark.cases),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


def ticks(highest: float) -> list[float]:
    """Round values from zero to `highest` or just above."""
    highest = highest or 1
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= highest)
    return [step * number for number in range(math.ceil(highest / step) + 1)]


def _panel(cases: tuple[Case, ...], left: int, title: str, value: Callable[[float, int], float]) -> Iterator[str]:
    sizes = sorted({case.size for case in cases})
    marks = ticks(max(value(case.rates.peak.forwarded, case.size) for case in cases))
    xs = {size: left + _PANEL_WIDTH * (position + 0.5) / len(sizes) for position, size in enumerate(sizes)}

    def height(amount: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * amount / marks[-1]

    yield _text(left + _PANEL_WIDTH / 2, _TOP - 14, title, size=14)
    yield _text(left + _PANEL_WIDTH / 2, _BOTTOM + 36, "Frame size in bytes")
    yield from (_text(x, _BOTTOM + 18, str(size)) for size, x in xs.items())
    for mark in marks:
        yield _line([(left, height(mark)), (left + _PANEL_WIDTH, height(mark))], "#dddddd")
        yield _text(left - 8, height(mark) + 4, f"{mark:,.10g}", "end")
    for offload, colour in _COLOURS.items():
        for dashes, pick in _LINES.values():
            points = [
                (xs[case.size], height(value(trial.forwarded, case.size)), _is_lower_bound(case, trial))
                for case in cases
                if case.offload == offload and (trial := pick(case))
            ]
            if points:
                yield _line([(x, y) for x, y, _ in points], colour, dashes)
            for x, y, hollow in points:
                fill = "white" if hollow else colour
                yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" stroke="{colour}" fill="{fill}"/>'


def _is_lower_bound(case: Case, trial: Trial) -> bool:
    """A path that keeps up within the allowed loss may still have met its no-drop rate."""
    return case.rates.limit != "path" and trial.requested == case.rates.trials[0].requested


def _legend(cases: tuple[Case, ...]) -> Iterator[str]:
    modes = dict.fromkeys(case.offload for case in cases)
    entries = [(f"offload {'on' if mode else 'off'}", _COLOURS[mode], "none") for mode in modes]
    entries += [(name, "#555555", dashes) for name, (dashes, _) in _LINES.items()]
    for position, (name, colour, dashes) in enumerate(entries):
        left = 170 + 135 * position
        yield _line([(left, 400), (left + 30, 400)], colour, dashes)
        yield _text(left + 36, 404, name, "start")
    if any(case.rates.limit != "path" for case in cases):
        yield _text(_WIDTH / 2, 426, "A hollow point is a lower bound: the generator or --max-rate was the limit.")


def _line(points: list[tuple[float, float]], colour: str, dashes: str = "none") -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dashes}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", size: int = 12) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}">{escape(plain(text))}</text>'
