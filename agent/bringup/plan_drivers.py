"""Planning which VFs have a driver: none while the eswitch changes under them, and the host's own afterwards."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from agent.bringup.draft import Draft
from agent.bringup.observe import VF_NETDEV, vf_of
from agent.bringup.plan_eswitch import nic_change
from agent.bringup.settings import Stage, kinds_in
from agent.bringup.steps import ABSENT, Kind
from store.journal import Key
from switchdev.model import Nic, Vf


def plan_unbinding(draft: Draft, nics: Sequence[Nic], regrouped: Collection[str] = ()) -> None:
    """`regrouped` NICs are unbound for their bond's sake."""
    changes = [(nic, nic_change(draft, nic)) for nic in nics]
    for nic, change in changes:
        _unbind(draft, nic, everything=bool(change) or nic.pci in regrouped)
    for nic, change in changes:
        if (change or nic.pci in regrouped) and (nic.vfs or change.recount):
            draft.set(Key(Kind.AUTOPROBE, nic.pci), False)


def plan_binding(draft: Draft, nics: Sequence[Nic], driverless: Collection[tuple[str, int]] = ()) -> None:
    """Bind the VFs, and set what only exists once they are bound. The config wants none for the `driverless`."""
    binding = []
    for nic in nics:
        key = Key(Kind.AUTOPROBE, nic.pci)
        if nic.pci in draft.external and not _is_bringing_up(draft, nic):
            draft.set(key, nic.autoprobe)
            continue
        draft.set(key, draft.wanted.get(key, nic.autoprobe))
        binding += [nic] if draft.value(key) else []
    for nic in binding:
        present = {vf.index: vf for vf in nic.vfs}
        count = draft.value(Key(Kind.VF_COUNT, nic.pci))
        for index in range(count if isinstance(count, int) else 0):
            key = Key(Kind.VF_DRIVER, nic.pci, index)
            vf = None if draft.is_remade(key) else present.get(index)
            if not _is_ours_to_bind(nic, vf, (nic.pci, index) in driverless):
                continue
            if draft.set(key, True) or (vf and draft.set(replace(key, kind=Kind.VF_NETDEV), True, keeps=True)):
                draft.remake_device(replace(key, role=VF_NETDEV))
    for key, value in (each for kind in kinds_in(Stage.DEVICE) for each in draft.each(kind, binding)):
        # A VF in a VM or a namespace is out of sight, and its settings are its user's business.
        reserved = (vf := vf_of(draft.host, key)) is not None and vf.driver_override is not None
        appears = draft.is_remade(key) and draft.value(Key(Kind.VF_DRIVER, key.pci, key.vf)) is True
        if key.role == VF_NETDEV and not reserved and (draft.value(key) is not ABSENT or appears):
            draft.set_on_link(key, value)


def _is_bringing_up(draft: Draft, nic: Nic) -> bool:
    """Whether the VFs are yet to be made, or inhw has made them and still keeps drivers off, as between two stages."""
    held_back = any(change.key == Key(Kind.AUTOPROBE, nic.pci) for change in draft.host.journal.changes)
    return not nic.vfs or (held_back and not nic.autoprobe and not any(vf.driver for vf in nic.vfs))


def _is_ours_to_bind(nic: Nic, vf: Vf | None, driverless: bool) -> bool:
    """`vf` is None for one that this plan creates."""
    if vf and vf.driver_override:
        # Unless it was we who unbound it, it may be on its way to or from a VM.
        return vf.driver is not None or not nic.autoprobe
    return not driverless


def _unbind(draft: Draft, nic: Nic, everything: bool) -> None:
    for vf in nic.vfs:
        # A VF's driver reads its MAC only when it binds.
        new_mac = draft.wanted.get(Key(Kind.VF_MAC, nic.pci, vf.index), vf.mac) != vf.mac
        if everything or new_mac:
            draft.set(Key(Kind.VF_DRIVER, nic.pci, vf.index), False, disruptive=True, endangers=(vf.pci,))
