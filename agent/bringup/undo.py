"""Taking steps back: the steps of a rollback, and what the journal must hold for a later run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from agent.bringup.mode_change import pending_restore, set_by_driver, values_to_keep
from agent.bringup.observe import Observed, nic_of, target_of
from agent.bringup.settings import current, setting_of
from agent.bringup.steps import ABSENT, Kind, State, Step
from store.journal import Change, Journal, Key, Value

if TYPE_CHECKING:
    from typing import TypeGuard


def journal_before(host: Observed, steps: Sequence[Step]) -> Journal:
    """The journal that must be on disk before these steps are taken."""
    settings: list[tuple[Key, State]] = []
    changes = []
    for step in steps:
        # The encap mode is the one kept setting whose value comes from the config, not from the host.
        if setting_of(step.kind).journaled and (not step.keeps or step.kind == Kind.ENCAP_MODE):
            settings.append((step.key, step.after))
        if step.kind == Kind.ESWITCH_MODE and (nic := nic_of(host, step.key)):
            settings += set_by_driver(nic)
            changes += [pending_restore(*kept) for kept in values_to_keep(nic, partial(current, host)).items()]
    changes += [
        Change(key, before, (after,), survives_reboot=key.kind == Kind.OVS_OPTION)
        for key, after in settings
        if _is_plain(before := current(host, key)) and _is_plain(after)
    ]
    return host.journal.recording(changes)


def _is_plain(value: State) -> TypeGuard[Value]:
    return isinstance(value, (bool, int, str, type(None)))


def inverse(step: Step) -> Step:
    return Step(step.key, step.target, step.after, step.before, step.describe)


def sweeps_after(host: Observed, undone: Sequence[Step]) -> list[Key]:
    """Open vSwitch leaves its tc filters on a port that it lets go, and they go on taking packets."""
    names = (step.key.name for step in undone if step.kind == Kind.PORT and step.after is None)
    return [Key(Kind.TC_SWEEP, item=name) for name in names if host.offloading and name in host.inventory.link]


def side_effects_undone(host: Observed, steps: Sequence[Step]) -> list[Step]:
    """Steps that put back what these destroy along with a device. Like all undoing, they are taken in reverse."""
    destroyed = (key for step in steps for key in setting_of(step.kind).destroys(host, step.key, step.after))
    # A subnet's first address is its primary one, and the source of what the host sends, so it must come back first.
    runs = ((kind, list(run)) for kind, run in groupby(destroyed, lambda key: key.kind))
    keys = (key for kind, run in runs for key in (run[::-1] if kind == Kind.ADDRESS else run))
    return [
        Step(key, target_of(host, key), ABSENT, value, setting_of(key.kind).describe)
        for key in keys
        if (value := current(host, key)) not in (ABSENT, None)
    ]
