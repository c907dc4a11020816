"""Taking steps: read, record, write, read back; and undoing them in reverse when one fails."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from agent.bringup import checkpoint
from agent.bringup.mode_change import without_pending
from agent.bringup.observe import Observed, nic_of, target_of
from agent.bringup.settings import current, setting_of
from agent.bringup.steps import ABSENT, DATABASE_KINDS, FOLLOW_UPS, WAITS, Kind, Step
from agent.bringup.undo import inverse, journal_before, side_effects_undone, sweeps_after
from agent.bringup.writer import Machine
from ovs_flows.errors import OvsError
from store.errors import StoreError
from store.journal import Journal
from switchdev import cards
from switchdev.errors import HostError

FAULTS = (HostError, OvsError, StoreError)
CANNOT = (errno.EOPNOTSUPP, errno.EINVAL, errno.ETIMEDOUT)  # what an optional step may fail with
POLL_SECONDS = 0.2
APPEAR_SECONDS = 30
ESWITCH_APPEAR_SECONDS = 2
ESWITCH_KINDS = (Kind.ESWITCH_MODE, Kind.ENCAP_MODE, Kind.INLINE_MODE)

OnDone = Callable[[Sequence[Step]], None]


class StepFailed(Exception):
    def __init__(self, step: Step, reason: str, code: int | None = None) -> None:
        super().__init__(f"{step.description}: {reason}")
        self.step, self.reason, self.code = step, reason, code


class Run:
    """Steps of one kind are taken together and read back once, so that many VFs cost few looks at the host."""

    def __init__(self, host: Observed, machine: Machine, on_done: OnDone = lambda _: None) -> None:
        self.host = host
        self.done: list[Step] = []
        self.passed_over: list[StepFailed] = []
        self._machine, self._on_done = machine, on_done
        self._start = host
        self._undo: list[Step] = []

    @classmethod
    def resumed(cls, host: Observed, machine: Machine, start: Observed, undo: Sequence[Step]) -> Run:
        """Another process's run, to be rolled back."""
        run = cls(host, machine)
        run._start, run._undo = start, list(undo)
        return run

    def perform(self, steps: Sequence[Step]) -> None:
        for batch in _batches(steps):
            try:
                if batch[0].kind in DATABASE_KINDS:
                    self._note_due([step for step in steps if step.kind in FOLLOW_UPS])
                if batch[0].kind in FOLLOW_UPS:
                    self._follow_up(batch[0])
                else:
                    self._take(batch)
            except StepFailed as failure:
                if not (failure.step.optional and failure.code in CANNOT):
                    raise
                self.passed_over.append(failure)
            except FAULTS as error:
                raise StepFailed(batch[0], str(error)) from error

    def look(self, with_switch: bool) -> Observed:
        seen = self._machine.observe(with_switch)
        self.host = seen if with_switch else replace(self.host, inventory=seen.inventory, readings=seen.readings)
        return self.host

    def record(self, journal: Journal) -> None:
        if journal != self.host.journal:
            self._machine.save(journal)
            self.host = replace(self.host, journal=journal)

    def roll_back(self) -> tuple[list[Step], list[str]]:
        """Return the steps that restored something, and what could not be restored."""
        restored: list[Step] = []
        lost: list[str] = []
        for batch in _batches(self._undo[::-1]):
            database = batch[0].kind in DATABASE_KINDS
            # One failure must not stop the others from being restored.
            for part in [batch] if database else [[step] for step in batch]:
                try:
                    if database or part[0] is self._undo[-1]:
                        self.look(database)
                    restored += self._write(part, undoing=True)
                    for key in sweeps_after(self.host, part):
                        self._machine.write(self.host, key, True)
                except (StepFailed, *FAULTS) as error:
                    lost.append(str(error) if isinstance(error, StepFailed) else f"{part[0].description}: {error}")
        if self.host.offloading and not self._start.offloading:
            lost.append("Open vSwitch: it goes on offloading until its next restart")
        elif self.host.switch and self.host.vswitchd_pid != self._start.vswitchd_pid:
            lost.append("Open vSwitch: it keeps the offload settings that it has read until its next restart")
        try:
            self._settle_journal()
        except StoreError as error:
            lost.append(str(error))
        return restored, lost

    def _take(self, batch: list[Step]) -> None:
        if batch[0].kind == Kind.LAG_WAIT:
            self._machine.allow_for_lag(self.host, batch[0].key)
        self._await(batch, ESWITCH_APPEAR_SECONDS if batch[0].kind in ESWITCH_KINDS else APPEAR_SECONDS, self._absence)
        self.done += (taken := self._write(batch, undoing=False))
        self._on_done(taken)

    def _absence(self, step: Step) -> str | None:
        if current(self.host, step.key) is not ABSENT:
            return None
        # An eswitch that might have been hidden is known not to exist only now that there are VFs.
        nic = nic_of(self.host, step.key) if step.kind in ESWITCH_KINDS else None
        return (nic and (nic.eswitch_error or cards.obstacle(nic))) or "its device did not appear"

    def _write(self, batch: list[Step], undoing: bool) -> list[Step]:
        """Write those steps that the host doesn't meet already, and read them back."""
        found = (replace(s, target=target_of(self.host, s.key), before=current(self.host, s.key)) for s in batch)
        needed = [step for step in found if not step.is_met_by(step.before)]
        if not needed:
            return []
        if not undoing:
            self.record(journal_before(self.host, needed))
            undo = [
                *side_effects_undone(self.host, needed),
                *(inverse(step) for step in needed if step.kind not in WAITS and not step.keeps),
            ]
            checkpoint.note_undo(undo)
            self._undo += undo
        if needed[0].kind in DATABASE_KINDS:
            self._machine.commit(self.host, [(step.key, step.after) for step in needed])
        elif needed[0].kind == Kind.VF_DRIVER:
            self._machine.side_by_side([partial(self._write_one, step) for step in needed])
        else:
            for step in needed:
                self._write_one(step)
        self.look(needed[0].kind in DATABASE_KINDS)
        self._await(needed, setting_of(needed[0].kind).read_back_seconds, self._fault)
        return needed

    def _write_one(self, step: Step) -> None:
        try:
            self._machine.write(self.host, step.key, step.after)
        except HostError as error:
            raise StepFailed(step, str(error), error.errno) from error

    def _fault(self, step: Step) -> str | None:
        value = current(self.host, step.key)
        if not step.is_met_by(value):
            if step.kind in WAITS:
                return "it did not happen in time. See: dmesg"
            return f"it reads back as {'missing' if value is ABSENT else value}. See: dmesg"
        return setting_of(step.kind).verify(self.host, step)

    def _await(self, steps: list[Step], seconds: float, fault: Callable[[Step], str | None]) -> None:
        deadline = self._machine.clock() + seconds
        while faults := [(step, text) for step in steps if (text := fault(step))]:
            if self._machine.clock() > deadline:
                raise StepFailed(*faults[0], errno.ETIMEDOUT)
            self._machine.sleep(POLL_SECONDS)
            self.look(steps[0].kind in DATABASE_KINDS)

    def _note_due(self, follow_ups: list[Step]) -> None:
        """Note before a transaction what must follow it, for the next run to do if this one dies."""
        kinds, journal = {step.kind for step in follow_ups}, self.host.journal
        self.record(
            replace(
                journal,
                restart_pid=self.host.vswitchd_pid if Kind.OVS_RESTART in kinds else journal.restart_pid,
                purge_owed=journal.purge_owed or Kind.OVS_PURGE in kinds,
                sweep=tuple(sorted({*journal.sweep, *(step.key.item for step in follow_ups if step.key.item)})),
            )
        )

    def _follow_up(self, step: Step) -> None:
        pid = self.host.vswitchd_pid
        self._machine.write(self.host, step.key, step.after)
        journal = self.host.journal
        if step.kind == Kind.TC_SWEEP:
            self.record(replace(journal, sweep=tuple(name for name in journal.sweep if name != step.key.item)))
        elif step.kind == Kind.OVS_PURGE:
            self.record(replace(journal, purge_owed=False))
        elif self.look(with_switch=True).vswitchd_pid == pid:
            raise StepFailed(step, "ovs-vswitchd is still the same process. Restart it yourself, and run this again")
        else:
            self.record(replace(journal, restart_pid=None, purge_owed=False))
        self.done.append(step)
        self._on_done([step])

    def _settle_journal(self) -> None:
        """After a rollback: forget what is as it was, and keep what is not, for `reset` to find."""
        before, now = self._start.journal, self.host.journal
        known = {change.key for change in before.changes}
        # A run that came to its end has forgotten the settings that the new config no longer names.
        changes = without_pending(before).recording(now.changes).changes
        left = (c for c in changes if c.key in known or current(self.host, c.key) not in (c.original, ABSENT))
        # If it was restarted, it now runs with the settings that were just taken back.
        restarted = self.host.vswitchd_pid != self._start.vswitchd_pid
        restart_pid = self.host.vswitchd_pid if restarted else before.restart_pid
        self.record(replace(before, changes=tuple(left), restart_pid=restart_pid, aliases=before.aliases | now.aliases))


def _batches(steps: Sequence[Step]) -> Iterator[list[Step]]:
    def group(step: Step) -> object:
        if step.kind in DATABASE_KINDS:
            return "one transaction"
        # A parameter may be the whole card's, so that setting it on one port meets the other's step.
        if step.optional or step.kind in (*FOLLOW_UPS, Kind.PARAM):
            return step.key
        # Leaving and joining a bond, or switchdev mode, are two steps on one setting.
        return step.kind, step.after in (None, "legacy")

    return (list(batch) for _, batch in groupby(steps, group))
