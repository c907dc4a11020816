"""Which connections each conntrack zone holds, so that two samples tell how many were opened between them.

Support bundles store these, so a new field needs a default and an old one keeps its name.
"""

from __future__ import annotations

from collections import Counter
from enum import IntEnum

from light import record

_PHASE_BITS, _NAME_BITS = 3, 48
_PHASE = (1 << _PHASE_BITS) - 1


class Phase(IntEnum):
    OTHER = 0  # being opened, or idle for so long that it has left the NIC
    WAITING = 1  # offered to the NIC, which has not taken it
    IN_NIC = 2
    CLOSED = 3
    ICMP = 4


def census_entry(name: int, phase: Phase) -> int:
    """`name` is a hash of the connection's addresses and ports, from which they can't be recovered."""
    return name % (1 << _NAME_BITS) << _PHASE_BITS | phase


@record
class Zone:
    id: int
    entries: tuple[int, ...] = ()  # in the order of the kernel's hash table


@record
class Census:
    clock: float = 0.0  # monotonic seconds
    zones: tuple[Zone, ...] = ()
    scale: float = 1.0  # above 1 when only the start of a large table was read: its size over the part that was

    @property
    def unseen(self) -> float:
        """How many connections a zone may have, with a chance of 5%, although the part that was read shows none."""
        return 3 * (self.scale - 1)


@record
class Turnover:
    """One zone's connections. `opened` and `moved` are per second, and 0 when there was one sample."""

    held: float = 0.0
    closed: float = 0.0  # of those held
    icmp: float = 0.0  # held besides
    opened: float = 0.0
    moved: float = 0.0  # entered or left the NIC, as when a connection closes or an idle one wakes
    stuck: bool = False  # some connection waited for the NIC in both samples


def turnover(before: Census | None, after: Census) -> dict[int, Turnover]:
    seconds = after.clock - before.clock if before else 0.0
    earlier = {zone.id: zone.entries for zone in before.zones} if before else {}
    partial = max(after.scale, before.scale if before else 1) > 1
    scale, per_second = after.scale, after.scale / seconds if seconds > 0 else 0.0
    found = {}
    for zone in after.zones:
        held = Counter(entry & _PHASE for entry in zone.entries)
        icmp = held.pop(Phase.ICMP, 0)
        opened, moved, stuck = _changes(earlier.get(zone.id, ()), zone.entries, partial)
        amounts = sum(held.values()) * scale, held[Phase.CLOSED] * scale, icmp * scale
        found[zone.id] = Turnover(*amounts, opened * per_second, moved * per_second, stuck)
    return found


def _changes(before: tuple[int, ...], after: tuple[int, ...], partial: bool) -> tuple[int, int, bool]:
    was = {entry >> _PHASE_BITS: entry & _PHASE for entry in before}
    steps = [(was.get(entry >> _PHASE_BITS), entry & _PHASE) for entry in after if entry & _PHASE != Phase.ICMP]
    if partial and was:
        # The earlier reading may have ended sooner, so whatever follows the last entry that both hold may be old.
        while steps and steps[-1][0] is None:
            steps.pop()
    opened = sum(old is None or (old == Phase.CLOSED and new != old) for old, new in steps)
    moved = sum(old is not None and old != Phase.CLOSED and new != old for old, new in steps)
    return opened, moved, (Phase.WAITING, Phase.WAITING) in steps
