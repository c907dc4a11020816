"""Finds the no-drop and partial-drop rates by binary search. Nothing here touches the host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

# A generator that sends less than this share of what was asked has reached its own limit.
_KEPT_UP = 0.95
# The search gives up below this share of the first trial's rate.
_LOWEST_SHARE = 0.001


@dataclass(frozen=True)
class Trial:
    requested: int | None  # packets a second; None is as fast as possible
    seconds: float
    sent: int
    received: int
    slow_path: int | None = None  # packets that crossed the CPU, where the driver tells
    cpu_cores: float = 0
    softirq_cores: float = 0

    @property
    def lost(self) -> int:
        """Negative if someone else's packets were counted."""
        return self.sent - self.received

    @property
    def offered(self) -> float:
        return self.sent / self.seconds

    @property
    def forwarded(self) -> float:
        return min(self.received, self.sent) / self.seconds

    @property
    def generator_limited(self) -> bool:
        return self.requested is None or self.offered < _KEPT_UP * self.requested

    def within(self, loss: Fraction) -> bool:
        return self.sent > 0 and 0 <= self.lost <= loss * self.sent


@dataclass(frozen=True)
class Goal:
    max_rate: int | None = None
    partial_loss: Fraction = Fraction(1, 200)
    precision: float = 0.02
    attempts: int = 2  # noise only ever adds loss, so a rate holds if any attempt at it does


@dataclass(frozen=True)
class Rates:
    peak: Trial  # the trial that forwarded most, whatever it lost
    no_drop: Trial | None
    partial_drop: Trial | None
    limit: Literal["path", "generator", "max-rate"]  # all but the first make the rates lower bounds
    trials: tuple[Trial, ...]


class _Search:
    def __init__(self, measure: Callable[[int | None], Trial], goal: Goal) -> None:
        self._measure = measure
        self._goal = goal
        self.trials: list[Trial] = []

    def at(self, rate: int | None) -> list[Trial]:
        return [trial for trial in self.trials if trial.requested == rate]

    def holds(self, rate: int | None, loss: Fraction) -> bool:
        while not any(trial.within(loss) for trial in self.at(rate)):
            if len(self.at(rate)) >= self._goal.attempts:
                return False
            self.trials.append(self._measure(rate))
        return True

    def narrow(self, loss: Fraction) -> None:
        if self.holds(self._goal.max_rate, loss):
            return
        first = self.at(self._goal.max_rate)
        low, high = 0, round(max(trial.offered for trial in first))
        lowest = high * _LOWEST_SHARE
        # What got through under overload is usually near the answer, and saves most of the halvings.
        forwarded = max(trial.forwarded for trial in first)
        guesses = [round(forwarded * factor) for factor in (1, 1.1, 0.9)]
        while high - low > max(self._goal.precision * high, 1) and high > lowest:
            rate = next((guess for guess in guesses if low < guess < high), (low + high) // 2)
            low, high = (rate, high) if self.holds(rate, loss) else (low, rate)

    def best(self, loss: Fraction) -> Trial | None:
        return max((trial for trial in self.trials if trial.within(loss)), key=lambda each: each.offered, default=None)


def find_rates(measure: Callable[[int | None], Trial], goal: Goal) -> Rates:
    search = _Search(measure, goal)
    for loss in (goal.partial_loss, Fraction(0)):
        search.narrow(loss)
    held = [trial for trial in search.at(goal.max_rate) if trial.within(goal.partial_loss)]
    return Rates(
        peak=max(search.trials, key=lambda trial: trial.forwarded),
        no_drop=search.best(Fraction(0)),
        partial_drop=search.best(goal.partial_loss),
        limit="path" if not held else "generator" if all(each.generator_limited for each in held) else "max-rate",
        trials=tuple(search.trials),
    )
