"""Taking steps back: the steps of a rollback, and what the journal must hold for a later run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeGuard

from agent.bringup.mode_change import kept_across_mode, promise, set_by_driver, values_to_keep
from agent.bringup.observe import Observed
from agent.bringup.settings import ABSENT, REPRESENTOR, UPLINK, VF_NETDEV, WAITS, Kind, State, current, link_of, nic_of
from agent.bringup.steps import Step, target_of
from store.journal import Change, Journal, Key, Value
from switchdev.model import MULTIPORT, Nic
from switchdev.usage import routable_addresses

# Bridges and ports carry our mark instead. A VF's driver follows from other settings.
UNJOURNALED = (Kind.BRIDGE, Kind.PORT, Kind.VF_DRIVER, *WAITS)


def journal_before(host: Observed, steps: Sequence[Step]) -> Journal:
    """The journal that must be on disk before these steps are taken."""
    settings: list[tuple[Key, State]] = []
    changes = []
    for step in steps:
        # The encap mode is the one kept setting whose value comes from the config, not from the host.
        if step.kind not in UNJOURNALED and (not step.keeps or step.kind == Kind.ENCAP_MODE):
            settings.append((step.key, step.after))
        if step.kind == Kind.ESWITCH_MODE and (nic := nic_of(host, step.key)):
            settings += set_by_driver(nic)
            changes += [promise(key, value) for key, value in values_to_keep(nic, partial(current, host)).items()]
    changes += [
        Change(key, before, (after,), survives_reboot=key.kind == Kind.OVS_OPTION)
        for key, after in settings
        if _is_plain(before := current(host, key)) and _is_plain(after)
    ]
    return host.journal.recording(changes)


def _is_plain(value: State) -> TypeGuard[Value]:
    return isinstance(value, bool | int | str | None)


def inverse(step: Step) -> Step:
    return Step(step.key, step.target, step.after, step.before)


def collateral(host: Observed, steps: Sequence[Step]) -> list[Step]:
    """Steps that put back what these destroy along with a device. Like all undoing, they are taken in reverse."""
    values = ((key, current(host, key)) for step in steps for key in _lost_with(host, step))
    return [Step(key, target_of(host, key), ABSENT, value) for key, value in values if value not in (ABSENT, None)]


def _lost_with(host: Observed, step: Step) -> Iterator[Key]:
    pci, nic = step.key.pci, nic_of(host, step.key)
    if step.kind == Kind.VF_DRIVER:
        yield from _of_device(host, replace(step.key, role=VF_NETDEV))
    elif step.kind in (Kind.BOND, Kind.BRIDGE):
        yield from _of_device(host, step.key)
    elif nic and step.kind == Kind.AUTOPROBE and not step.after and nic.lag_state == "active":
        yield Key(Kind.LAG_WAIT, pci)
    elif nic and step.kind in (Kind.VF_COUNT, Kind.ESWITCH_MODE):
        if step.kind == Kind.ESWITCH_MODE:
            yield from _lost_with_mode(host, nic)
        for vf in nic.vfs:
            representor = Key(Kind.TC_OFFLOAD, pci, vf.index, REPRESENTOR)
            yield from (*_of_device(host, representor), representor, Key(Kind.VF_MAC, pci, vf.index))


def _lost_with_mode(host: Observed, nic: Nic) -> Iterator[Key]:
    if nic.params.get(MULTIPORT):
        yield Key(Kind.PARAM, nic.pci, item=MULTIPORT)
    if nic.mode_recreates_uplink:
        member = Key(Kind.BOND_MEMBER, nic.pci, role=UPLINK)
        yield from (member, *_of_device(host, member))
    yield from kept_across_mode(nic)
    yield from (key for key, _ in set_by_driver(nic))


def _of_device(host: Observed, key: Key) -> Iterator[Key]:
    if link := link_of(host, key):
        yield from (replace(key, kind=Kind.ADDRESS, item=address) for address in routable_addresses(link))
        yield from (replace(key, kind=kind) for kind in (Kind.LINK_UP, Kind.MTU))
