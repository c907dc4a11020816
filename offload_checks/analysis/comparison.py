"""Compares two snapshots, and decides whether offload got worse."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from offload_checks.analysis.host_settings import Change, setting_changes
from offload_checks.analysis.kinds import Kind, Members
from offload_checks.analysis.snapshot import CauseLoad, HostFinding, Share, Snapshot
from offload_checks.model.components import COMPONENTS

# A second of traffic is never the same twice, so a share must move this far, among this many packets.
SMALLEST_STEP, FEWEST_PACKETS = 0.05, 20

T = TypeVar("T")
Presence = Literal["new", "gone"]
Trend = Literal["worse", "better"]
Status = Literal["same", "changed", "worse", "inconclusive"]


class VersionChange(NamedTuple):
    component: str
    before: str
    after: str


class Ratios(NamedTuple):
    before: Share
    after: Share

    @property
    def has_traffic(self) -> bool:
        return bool(self.before.packets.total or self.after.packets.total)

    @property
    def trend(self) -> Trend | None:
        """By the share that a fault keeps on the CPU, so that a burst of ARP or of new connections is no change."""
        if min(self.before.packets.total, self.after.packets.total) < FEWEST_PACKETS:
            return None
        step = self.after.missed / self.after.packets.total - self.before.missed / self.before.packets.total
        return "worse" if step >= SMALLEST_STEP else "better" if step <= -SMALLEST_STEP else None


class KindChange(NamedTuple):
    change: Literal["left-hardware", "entered-hardware", "new", "gone"]
    kind: Kind
    before: Members | None
    after: Members | None


@dataclass(frozen=True)
class Comparison:
    versions: list[VersionChange]
    settings: list[Change]
    total: Ratios
    ports: dict[str, Ratios]  # all that have traffic on either side, those that changed first
    causes: list[tuple[Presence, CauseLoad]]
    findings: list[tuple[Presence, HostFinding]]
    kinds: list[KindChange]
    gaps: list[str]  # each reason why it may have missed a fault
    notes: list[str]  # what was not compared

    @property
    def is_worse(self) -> bool:
        return (
            any(ratios.trend == "worse" for ratios in (self.total, *self.ports.values()))
            or any(presence == "new" for presence, _ in self.causes)
            or any(presence == "new" and finding.serious for presence, finding in self.findings)
            or any(each.change == "left-hardware" for each in self.kinds)
        )

    @property
    def status(self) -> Status:
        if self.is_worse:
            return "worse"
        if self.gaps:
            return "inconclusive"
        moved = any(ratios.trend for ratios in (self.total, *self.ports.values()))
        listed = self.versions or self.settings or self.causes or self.findings or self.kinds
        return "changed" if moved or listed else "same"


def compare(before: Snapshot, after: Snapshot) -> Comparison:
    both = [each for each in COMPONENTS if each in before.versions and each in after.versions]
    versions = [VersionChange(each, before.versions[each], after.versions[each]) for each in both]
    ports = {
        name: Ratios(before.ports.get(name, Share()), after.ports.get(name, Share()))
        for name in before.ports | after.ports
    }
    busy = sorted((name for name in ports if ports[name].has_traffic), key=lambda name: _rank(ports[name]))
    gaps = [f"{side}: {gap}" for side, each in (("BEFORE", before), ("AFTER", after)) for gap in each.gaps]
    if before.has_traffic and not after.has_traffic:
        gaps.append("AFTER has no flow that carries traffic. Take it again while the same traffic runs.")
    return Comparison(
        [each for each in versions if each.before != each.after],
        setting_changes(before.host, after.host) if before.host and after.host else [],
        Ratios(before.total, after.total),
        {name: ports[name] for name in busy},
        _new_and_gone(before.causes, after.causes),
        [] if before.findings is None or after.findings is None else _new_and_gone(before.findings, after.findings),
        sorted(_kind_changes(before, after), key=lambda each: (each.change != "left-hardware", each[:2])),
        gaps,
        list(_notes(before, after)),
    )


def _rank(ratios: Ratios) -> tuple[int, int]:
    return ("worse", "better", None).index(ratios.trend), -sum(share.packets.total for share in ratios)


def _new_and_gone(before: Mapping[str, T], after: Mapping[str, T]) -> list[tuple[Presence, T]]:
    new: list[tuple[Presence, T]] = [("new", each) for name, each in after.items() if name not in before]
    return new + [("gone", each) for name, each in before.items() if name not in after]


def _kind_changes(before: Snapshot, after: Snapshot) -> Iterator[KindChange]:
    """A kind that is idle, or whose like may be among flows that were not read, is neither new nor gone."""
    earlier, later = before.kinds, after.kinds
    if before.ports_by != after.ports_by:
        earlier, later = _without_ports(earlier), _without_ports(later)
    for kind in earlier | later:
        old, new = earlier.get(kind), later.get(kind)
        if old and new:
            if old.in_hardware and not old.causes and new.causes:
                yield KindChange("left-hardware", kind, old, new)
            elif new.in_hardware and not new.causes and old.causes:
                yield KindChange("entered-hardware", kind, old, new)
        elif new and new.steady and not before.unread:
            yield KindChange("new", kind, None, new)
        elif old and old.steady and not after.unread:
            yield KindChange("gone", kind, old, None)


def _without_ports(kinds: Mapping[Kind, Members]) -> dict[Kind, Members]:
    merged: dict[Kind, Members] = {}
    for kind, members in kinds.items():
        merged[kind.without_ports()] = merged.get(kind.without_ports(), Members()) + members
    return merged


def _notes(before: Snapshot, after: Snapshot) -> Iterator[str]:
    if before.host is None or after.host is None:
        yield "A dump has no settings, and its ratios are those of its flows' own counters. Bundles have both."
    for side, ours, theirs in (("BEFORE", before, after), ("AFTER", after, before)):
        if unknown := [words for each, words in COMPONENTS.items() if each in theirs.versions.keys() - ours.versions]:
            yield f"{side} does not give the version of {' or of '.join(unknown)}."
        if ours.unread:
            yield f"{side} lacks the text of {ours.unread:,} flows, so not every kind of flow was compared."
    if not (before.has_traffic or after.has_traffic):
        yield "Neither side has a flow that carries traffic."
