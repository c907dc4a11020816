"""How a change ended, as lines of text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from agent.bringup.checkpoint import Checkpoint, Phase
from agent.bringup.converge import Outcome
from agent.bringup.steps import Step
from agent.bringup.summary import summarise


@dataclass(frozen=True)
class Ending:
    outcome: Outcome = field(default_factory=Outcome)
    refusals: Sequence[str] = ()
    put_back: Sequence[str] = ()  # others' devices, addresses and routes, after a rollback
    confirmed: bool | None = None  # None if no confirmation was asked for

    def after(self, verdict: Checkpoint) -> Ending:
        if verdict.phase is Phase.CONFIRMED:
            return replace(self, confirmed=True)
        restored, lost = [saved.step for saved in verdict.restored], list(verdict.not_restored)
        outcome = replace(self.outcome, left=[], error=verdict.reason, restored=restored, not_restored=lost)
        return replace(self, outcome=outcome, put_back=verdict.put_back, confirmed=False)


def trouble_lines(ending: Ending) -> Iterator[str]:
    outcome = ending.outcome
    if ending.refusals:
        yield from ending.refusals
        yield "refused, and nothing was changed. Free or move what is named above, or cut its traffic with --force."
        return
    yield from (f"passed over: {text}" for text in outcome.passed_over)
    yield from (f"still to do: {text}" for text, _ in summarise(outcome.left))
    if outcome.error:
        yield f"{'failed' if ending.confirmed is None else 'the change is undone'}: {outcome.error}"
        yield from (f"restored: {text}" for text, _ in summarise(outcome.restored))
        yield from (f"restored: {text}" for text in ending.put_back)
        yield from (f"NOT restored: {text}" for text in outcome.not_restored)
        yield "rolled back in part." if outcome.not_restored else "rolled back: the host is as it was."


def rollback_lines(verdict: Checkpoint) -> Iterator[str]:
    return trouble_lines(Ending().after(verdict))


def step_json(step: Step) -> dict[str, object]:
    return {"kind": step.kind, "target": step.target, "description": step.description, "disruptive": step.disruptive}


def ending_json(ending: Ending) -> dict[str, object]:
    outcome = ending.outcome
    return {
        "schema": 1,
        "steps": [step_json(step) for step in outcome.done],
        "left": [step_json(step) for step in outcome.left],
        "refusals": list(ending.refusals),
        "passed_over": outcome.passed_over,
        "error": outcome.error,
        "restored": [step_json(step) for step in outcome.restored],
        "put_back": list(ending.put_back),
        "not_restored": outcome.not_restored,
        "confirmed": ending.confirmed,
    }
