"""What a change of eswitch mode does to a port's other settings."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from agent.bringup.observe import REPRESENTOR, UPLINK, Observed, nic_of
from agent.bringup.settings import all_settings
from agent.bringup.steps import Kind, State
from store.journal import Change, Journal, Key, Value
from switchdev.model import MULTIPORT, Nic

# Marks a journal entry whose original is to be put back at once, and not by a reset.
KEPT = "kept"


def kept_across_mode(nic: Nic) -> list[Key]:
    """The uplink's settings that the driver resets, and that inhw puts back whoever set them."""
    return [Key(kind, nic.pci, role=UPLINK) for kind, setting in all_settings().items() if setting.reset_by_mode(nic)]


def values_to_keep(nic: Nic, read: Callable[[Key], State]) -> dict[Key, Value]:
    """A link that was down is not kept so: a network manager may be raising it."""
    values = {key: value for key in kept_across_mode(nic) if isinstance(value := read(key), int)}
    return {key: value for key, value in values.items() if value or key.kind != Kind.LINK_UP}


def pending_restore(key: Key, value: Value) -> Change:
    """The journal entry from which the next run puts a setting back, should this one be killed."""
    return Change(replace(key, item=KEPT), value, written=())


def pending_restores(journal: Journal) -> dict[Key, Value]:
    return {replace(change.key, item=None): change.original for change in journal.changes if _is_pending(change)}


def without_pending(journal: Journal) -> Journal:
    return replace(journal, changes=tuple(change for change in journal.changes if not _is_pending(change)))


def _is_pending(change: Change) -> bool:
    return change.key.role == UPLINK and change.key.item == KEPT


def set_by_driver(nic: Nic) -> Iterator[tuple[Key, Value]]:
    """What the driver may set on entering switchdev mode. That is our doing too, and `reset` must undo it."""
    yield Key(Kind.TC_OFFLOAD, nic.pci, role=UPLINK), True
    if nic.eswitch_needs_vfs:
        yield Key(Kind.ENCAP_MODE, nic.pci), "basic"


def is_lost_with_mode(host: Observed, nic: Nic, key: Key) -> bool:
    """Whether nothing is known of this setting once the NIC's mode has changed."""
    if key.kind == Kind.PARAM:
        return key.item == MULTIPORT and (other := nic_of(host, key)) is not None and other.shares_card(nic)
    if key.pci != nic.pci:
        return False
    if nic.mode_recreates_uplink and (key.role == UPLINK or key.kind == Kind.BOND_WAIT):
        return True
    reset = key in kept_across_mode(nic) or key in dict(set_by_driver(nic))
    return reset or key.role == REPRESENTOR or key.kind == Kind.INLINE_MODE
