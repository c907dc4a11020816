"""The record of a change that awaits confirmation: all that another process needs to roll it back.

It is kept beside the locks, so a reboot forgets it, as it does the kernel's settings.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from agent.bringup.settings import setting_of
from agent.bringup.steps import ABSENT, Absent, State, Step
from ovs_flows.changes import BridgeSpec, PortSpec
from store import lock, state_file
from store.errors import LockBusy
from store.journal import Journal, Key, Value
from switchdev.network import Network

VERSION = 1
UNIT = "inhw-rollback-{}.service"  # its timer's, by the pid
LOCK_WAIT_SECONDS = 60


class Phase(str, Enum):
    APPLYING = "applying"
    WAITING = "waiting"
    ROLLING_BACK = "rolling-back"
    CONFIRMED = "confirmed"
    ROLLED_BACK = "rolled-back"

    __str__ = str.__str__


@dataclass(frozen=True)
class _SavedState:
    plain: Value = None
    bridge: BridgeSpec | None = None
    port: PortSpec | None = None
    absent: bool = False

    @classmethod
    def of(cls, state: State) -> _SavedState:
        if isinstance(state, BridgeSpec):
            return cls(bridge=state)
        if isinstance(state, PortSpec):
            return cls(port=state)
        return cls(absent=True) if isinstance(state, Absent) else cls(state)

    @property
    def state(self) -> State:
        return ABSENT if self.absent else self.bridge or self.port or self.plain


@dataclass(frozen=True)
class SavedStep:
    key: Key
    target: str
    before: _SavedState
    after: _SavedState

    @classmethod
    def of(cls, step: Step) -> SavedStep:
        return cls(step.key, step.target, _SavedState.of(step.before), _SavedState.of(step.after))

    @property
    def step(self) -> Step:
        return Step(self.key, self.target, self.before.state, self.after.state, setting_of(self.key.kind).describe)


@dataclass(frozen=True)
class Checkpoint:
    pid: int  # of the `inhw apply`
    # The host before the change.
    journal: Journal
    vswitchd_pid: int | None
    offloading: bool
    network: Network  # only its devices and namespaces
    at_risk: Network  # what others have that the change or its rollback cuts
    version: int = VERSION
    phase: Phase = Phase.APPLYING
    undo: tuple[SavedStep, ...] = ()
    deadline: float = 0  # by the monotonic clock
    # Why it is rolled back, and how that went.
    reason: str = "the command died before it had taken every step"
    restored: tuple[SavedStep, ...] = ()
    put_back: tuple[str, ...] = ()
    not_restored: tuple[str, ...] = ()

    @property
    def settled(self) -> bool:
        return self.phase in (Phase.CONFIRMED, Phase.ROLLED_BACK)


def path() -> Path:
    return lock.PATH.with_name("checkpoint.json")


def load() -> Checkpoint | None:
    return state_file.read(path(), Checkpoint, VERSION, "Delete it to go on; its change is then not rolled back.")


def save(checkpoint: Checkpoint) -> None:
    state_file.write(path(), checkpoint, "Without it, the change could not be rolled back.", indented=False)


def discard() -> None:
    path().unlink(missing_ok=True)


def refuse_if_pending() -> None:
    """The timer holds the change lock meanwhile, but not while it takes over from the command or is started again."""
    if (pending := load()) and not pending.settled:
        raise LockBusy(
            "a change by `inhw apply --confirm-within` is neither confirmed nor rolled back yet. Keep it with "
            f"`inhw confirm`, or roll it back now with `systemctl stop {UNIT.format(pending.pid)}`. "
            f"If that unit is gone, delete {path()}."
        )


def advance(change: Callable[[Checkpoint], Checkpoint]) -> Checkpoint | None:
    """Change it under a lock of its own, so that a confirmation and a rollback can't both win."""
    with lock.exclusive(path().with_suffix(".lock"), LOCK_WAIT_SECONDS, "{} holds the checkpoint.".format):
        if (found := load()) is None:
            return None
        if (changed := change(found)) != found:
            save(changed)
        return changed


def note_undo(steps: Sequence[Step]) -> None:
    """Before they are needed. It does nothing unless this process is applying a change that has a checkpoint."""
    if (found := load()) and (found.pid, found.phase) == (os.getpid(), Phase.APPLYING):
        save(replace(found, undo=(*found.undo, *map(SavedStep.of, steps))))
