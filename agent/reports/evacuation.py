"""What `inhw evacuate` prints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from agent.console.layout import paragraphs, table
from agent.vms.placement import Move


def evacuation_lines(moves: Sequence[Move], stopped: Sequence[str], dry_run: bool) -> Iterator[str]:
    remarks = [f"{move.name} stays here: {move.error}" for move in moves if move.error]
    going = (move for move in moves if move.result in ("planned", "completed") and move.without_vf)
    remarks += [f"{move.name} has no VF at {move.destination}, since {move.without_vf}." for move in going]
    if stopped:
        remarks.append(f"These are shut off, and stay defined here: {', '.join(stopped)}.")
    rows = (_planned if dry_run else _done)(moves) if moves else []
    return paragraphs(rows, remarks, [_verdict(moves, dry_run)])


def _planned(moves: Sequence[Move]) -> list[str]:
    rows = [(move.name, f"{move.memory_kib >> 10:,} MiB", move.destination, _planned_nics(move)) for move in moves]
    return table(("VM", "MEMORY", "DESTINATION", "RUNS ON"), rows, right=[1])


def _planned_nics(move: Move) -> str | None:
    return move.destination and ("VF" if move.vfs and not move.without_vf else "virtio")


def _done(moves: Sequence[Move]) -> list[str]:
    rows = [
        (
            move.name,
            move.destination,
            move.result,
            None if move.pause_seconds is None else f"{move.pause_seconds:.2f} s",
            ", ".join(vf or "virtio" for vf in move.vfs.values()) if move.result == "completed" and move.vfs else None,
        )
        for move in moves
    ]
    return table(("VM", "DESTINATION", "RESULT", "PAUSE", "NEW VF"), rows, right=[3])


def _verdict(moves: Sequence[Move], dry_run: bool) -> str:
    left = sum(move.result not in ("planned", "completed") for move in moves)
    if dry_run and moves:
        return f"This was a dry run. {len(moves) - left} of {len(moves)} VMs can move."
    return f"{left} of {len(moves)} VMs are still here. Run it again for those." if left else "No VM runs on this host."
