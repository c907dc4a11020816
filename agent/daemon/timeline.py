"""Adds what each scan saw to the history. Nothing here touches the host."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from store.history import Fallback, History, Peak, VersionChange

MOST_FALLBACKS, MOST_CHANGES = 1000, 200
# A cause that is still there this soon after the service last saw it is taken for the same fallback.
RESUME_SECONDS = 300


@dataclass(frozen=True)
class Observation:
    since: float  # when the scan before it was, in seconds since the epoch
    time: float
    versions: Mapping[str, str]
    # Each open fallback by its cause, with None for one that has gone quiet. None: the scan could not tell.
    fallbacks: Mapping[str, Peak | None] | None = None
    flows: int = 0


def resumed(history: History, first: Observation) -> History:
    """Settle the fallbacks that were going on when the service stopped."""

    def settled(fallback: Fallback) -> Fallback:
        goes_on = fallback.cause in (first.fallbacks or ()) and abs(first.since - fallback.last_seen) <= RESUME_SECONDS
        return fallback if goes_on or fallback.state != "ongoing" else replace(fallback, state="interrupted")

    return replace(history, fallbacks=tuple(map(settled, history.fallbacks)))


def observed(history: History, seen: Observation) -> History:
    changes = (
        VersionChange(seen.time, component, before, after)
        for component, after in seen.versions.items()
        if (before := history.versions.get(component, after)) != after
    )
    history = replace(
        history, changes=(*history.changes, *changes)[-MOST_CHANGES:], versions={**history.versions, **seen.versions}
    )
    if seen.fallbacks is None:
        return history
    fallbacks = [_continued(each, seen.fallbacks, seen.time) for each in history.fallbacks]
    known = {each.cause for each in fallbacks if each.state == "ongoing"}
    fallbacks += (
        Fallback(cause, seen.since, seen.time, peak)
        for cause, peak in seen.fallbacks.items()
        if peak and cause not in known
    )
    return replace(history, fallbacks=_trimmed(fallbacks))


def _continued(fallback: Fallback, still_open: Mapping[str, Peak | None], time: float) -> Fallback:
    if fallback.state != "ongoing":
        return fallback
    if fallback.cause not in still_open:
        return replace(fallback, state="ended")
    if (now := still_open[fallback.cause]) is None:
        return fallback
    return replace(fallback, last_seen=time, peak=max(fallback.peak, now, key=lambda peak: peak.rate))


def _trimmed(fallbacks: list[Fallback]) -> tuple[Fallback, ...]:
    """The oldest go, but a cause that flaps must not push out the only record of another, nor those with bundles."""
    if (excess := len(fallbacks) - MOST_FALLBACKS) <= 0:
        return tuple(fallbacks)
    latest = {each.cause: at for at, each in enumerate(fallbacks)}
    bundled = set([at for at, each in enumerate(fallbacks) if each.bundle][-MOST_FALLBACKS // 2 :])
    order = sorted(range(len(fallbacks)), key=lambda at: latest[fallbacks[at].cause] == at or at in bundled)
    return tuple(fallbacks[at] for at in sorted(order[excess:]))


def lacking_bundles(history: History, seen: Observation) -> frozenset[tuple[str, float]]:
    """The fallbacks that a bundle would show now and that have none yet, each as its cause and start."""
    active = {cause for cause, peak in (seen.fallbacks or {}).items() if peak}
    return frozenset(
        (each.cause, each.start)
        for each in history.fallbacks
        if each.state == "ongoing" and each.cause in active and not each.bundle
    )


def with_bundle(
    history: History, chosen: frozenset[tuple[str, float]], name: str | None, why_not: str | None
) -> History:
    fallbacks = (
        replace(each, bundle=name, no_bundle=why_not) if (each.cause, each.start) in chosen else each
        for each in history.fallbacks
    )
    return replace(history, fallbacks=tuple(fallbacks))


def surplus(history: History, sizes: Mapping[str, int], most: int, most_bytes: int) -> list[str]:
    """The bundles to delete. The oldest go first, except that each cause's latest outlasts all others."""
    latest = {each.cause: each.bundle for each in history.fallbacks if each.bundle in sizes}.values()
    kept = sorted(sizes, key=lambda name: (name in latest, name))
    deleted = []
    while len(kept) > most or sum(sizes[name] for name in kept) > most_bytes:
        deleted.append(kept.pop(0))
    return deleted
