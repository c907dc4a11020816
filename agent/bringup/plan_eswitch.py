"""Planning the eswitch and the number of VFs.

The order suits every kernel that we know of: VFs are created unbound, before the mode changes, since old kernels
need VFs first and some drivers refuse the change under bound ones. Each kind of step is done for all NICs before
the next, so that both ports of a bond are ready together. Where a driver refuses a change of mode while there are
VFs, they are removed before it and created after it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from agent.bringup.draft import Draft
from agent.bringup.mode_change import is_lost_with_mode, pending_restores, values_to_keep
from agent.bringup.observe import UPLINK
from agent.bringup.settings import Stage, kinds_in
from agent.bringup.steps import Kind
from store.journal import Key, Value
from switchdev.drivers import driver_of
from switchdev.model import MULTIPORT, STEERING, Nic


@dataclass(frozen=True)
class NicChange:
    """The changes to one NIC that its VFs can't stay bound through."""

    recount: bool
    to_legacy: bool
    to_switchdev: bool
    multiport: bool  # the card joins or parts its eswitches, which it does by way of a LAG
    vfs_last: bool  # there must be no VFs until the mode has changed

    @property
    def changes_mode(self) -> bool:
        return self.to_legacy or self.to_switchdev

    @property
    def ends_in_legacy(self) -> bool:
        return self.to_legacy and not self.to_switchdev

    def __bool__(self) -> bool:
        return self.recount or self.changes_mode or self.multiport


Changes = Sequence[tuple[Nic, NicChange]]


def nic_change(draft: Draft, nic: Nic) -> NicChange:
    card = [port for port in draft.host.inventory.nics if port.shares_card(nic)]
    keys = [Key(Kind.PARAM, port.pci, item=MULTIPORT) for port in card]
    # A mode change on either port ends the multiport eswitch.
    moving = any(any(_mode_changes(draft, port)) for port in card)
    multiport = any(draft.differs(key) or (moving and draft.value(key) is True) for key in keys)
    modes = _mode_changes(draft, nic)
    vfs_last = any(modes) and driver_of(nic).mode_change_needs_no_vfs
    emptied = vfs_last or bool(_needing_no_vfs(draft, nic))
    recount = draft.differs(Key(Kind.VF_COUNT, nic.pci)) or (emptied and bool(nic.vfs))
    return NicChange(recount, *modes, multiport, vfs_last)


def _needing_no_vfs(draft: Draft, nic: Nic) -> list[Key]:
    keys = (Key(Kind.PARAM, nic.pci, item=name) for name in driver_of(nic).params_without_vfs)
    return list(filter(draft.differs, keys))


def _mode_changes(draft: Draft, nic: Nic) -> tuple[bool, bool]:
    """Whether it goes to legacy mode, and whether it goes (back) to switchdev mode."""
    mode = Key(Kind.ESWITCH_MODE, nic.pci)
    ends_in_switchdev = draft.wanted.get(mode, draft.value(mode)) == "switchdev"
    # A driver may accept a new encap mode in switchdev mode, and then lose its slow-path table if any port is up.
    need_legacy = [Key(Kind.ENCAP_MODE, nic.pci)]
    need_legacy += [Key(Kind.PARAM, nic.pci, item=name) for name in driver_of(nic).legacy_only_params]
    # Such a driver would leave switchdev mode by itself, on the way through zero VFs.
    need_legacy += [Key(Kind.VF_COUNT, nic.pci)] if nic.eswitch_needs_vfs else []
    to_legacy = nic.switchdev and (not ends_in_switchdev or any(map(draft.differs, need_legacy)))
    return to_legacy, ends_in_switchdev and (to_legacy or not nic.switchdev)


def plan_eswitches(draft: Draft, nics: Sequence[Nic], steering_chosen: Collection[str]) -> None:
    """Everything that is done while the VFs are unbound."""
    changes = [(nic, nic_change(draft, nic)) for nic in nics]
    kept = _to_keep(draft, changes)
    for nic, change in changes:
        # The inline mode can only be set in switchdev mode, so a NIC that is leaving it gets its own back first.
        if change.ends_in_legacy and (key := Key(Kind.INLINE_MODE, nic.pci)) in draft.wanted:
            draft.set(key, draft.wanted[key], disruptive=True)
    for nic, change in changes:
        if change.vfs_last:
            _set_count(draft, nic, 0)
        if change.to_legacy:
            _set_mode(draft, nic, "legacy")
    _plan_legacy_mode(draft, changes, steering_chosen)
    for nic, change in changes:
        if change.to_switchdev:
            _set_mode(draft, nic, "switchdev")
        if change.vfs_last:
            _set_count(draft, nic)
    _plan_switchdev_mode(draft, changes)
    for key, value in kept.items():
        # They interrupt no more than the mode change has, unless that was in a run that was killed.
        draft.set(key, value, keeps=True, optional=True, disruptive=not draft.is_remade(key))
    for kind in kinds_in(Stage.ESWITCH):
        for key, value in draft.each(kind, nics):
            if not key.function:
                draft.set_on_link(key, value)


def plan_functions(draft: Draft) -> None:
    """Which of them have a representor is known only once the mode has changed."""
    for kind in kinds_in(Stage.ESWITCH):
        for key, value in draft.each(kind):
            if key.function:
                draft.set_on_link(key, value)


def _to_keep(draft: Draft, changes: Changes) -> dict[Key, Value]:
    """What the uplinks must have again once their modes have changed."""
    kept: dict[Key, Value] = {}
    journal = draft.host.journal
    # What a killed run had yet to restore gives way where inhw itself had set it, and now wants something else.
    ours = {change.key: draft.wanted[change.key] for change in journal.changes if change.key in draft.wanted}
    for nic, change in changes:
        kept |= values_to_keep(nic, draft.value) if change.changes_mode else {}
        kept |= {key: ours.get(key, value) for key, value in pending_restores(journal).items() if key.pci == nic.pci}
    return kept


def _plan_legacy_mode(draft: Draft, changes: Changes, steering_chosen: Collection[str]) -> None:
    later = [(nic, key) for nic, _ in changes for key in _needing_no_vfs(draft, nic)]
    for key, value in draft.each(Kind.PARAM, [nic for nic, _ in changes]):
        if key.item != MULTIPORT and all(key != other for _, other in later):
            steering = key.item == STEERING
            # What another parameter does is unknown, so it is taken to interrupt traffic.
            draft.set(key, value, disruptive=not steering, optional=steering and key.pci not in steering_chosen)
    # An eswitch that shows only while there are VFs gets its encap mode while it has some, before or after.
    for nic, _ in changes:
        if not nic.eswitch_hidden:
            _set_encap(draft, nic)
    for nic, key in later:
        if nic.vfs:
            _set_count(draft, nic, 0)
        draft.set(key, draft.wanted[key], disruptive=True)
    for nic, change in changes:
        if change.recount and not change.vfs_last:
            _set_count(draft, nic)
            if nic.eswitch_hidden:
                _set_encap(draft, nic)


def _plan_switchdev_mode(draft: Draft, changes: Changes) -> None:
    for nic, change in changes:
        if change.to_switchdev:
            # Only where the driver has just chosen its own, as Linux 5.10 does on entering switchdev mode.
            _set_encap(draft, nic, again=True)
    for nic, change in changes:
        key, disruptive = Key(Kind.INLINE_MODE, nic.pci), not change.changes_mode
        if draft.value(Key(Kind.ESWITCH_MODE, nic.pci)) != "switchdev":
            continue
        offered = nic.eswitch_hidden or (nic.eswitch and nic.eswitch.inline_mode)
        if key in draft.wanted:
            draft.set(key, draft.wanted[key], disruptive=disruptive)
        elif draft.wanted.get(Key(Kind.TC_OFFLOAD, nic.pci, role=UPLINK)) and offered:
            # A card shows whether it needs one only once it is in switchdev mode: "none" if it doesn't.
            draft.set(key, "transport", disruptive=disruptive, accepts=("none",))
    # It is one setting of the whole card, and needs every port in switchdev mode.
    for nic, _ in changes:
        if (key := Key(Kind.PARAM, nic.pci, item=MULTIPORT)) in draft.wanted:
            draft.set(key, draft.wanted[key], disruptive=True)


def _set_count(draft: Draft, nic: Nic, count: int | None = None) -> None:
    key = Key(Kind.VF_COUNT, nic.pci)
    after = draft.wanted.get(key, len(nic.vfs)) if count is None else count
    draft.set(key, after, disruptive=bool(draft.value(key)), endangers=_addresses(nic))
    draft.remake(lambda other: other.pci == nic.pci and other.vf is not None)


def _set_encap(draft: Draft, nic: Nic, again: bool = False) -> None:
    if (key := Key(Kind.ENCAP_MODE, nic.pci)) in draft.wanted:
        draft.set(key, draft.wanted[key], keeps=again)


def _set_mode(draft: Draft, nic: Nic, mode: str) -> None:
    draft.set(Key(Kind.ESWITCH_MODE, nic.pci), mode, disruptive=True, endangers=_addresses(nic))
    draft.remake(partial(is_lost_with_mode, draft.host, nic))
    # The driver takes each VF's vport down and up again, which ends its rates.
    draft.remake(lambda key: key.kind == Kind.VF_RATE and key.pci == nic.pci)


def _addresses(nic: Nic) -> tuple[str, ...]:
    return tuple(vf.pci for vf in nic.vfs)
