"""Planning bonds and the settings of network devices."""

from collections.abc import Callable
from dataclasses import replace

from agent.bringup.draft import Draft
from agent.bringup.observe import UPLINK, VF_NETDEV, link_of
from agent.bringup.plan_endpoints import plan_teardown
from agent.bringup.plan_eswitch import nic_change
from agent.bringup.resolve import Resolved
from agent.bringup.settings import Stage, kinds_in
from agent.bringup.steps import ABSENT, Kind
from ovs_flows.changes import is_ours
from store.config import BondConfig
from store.journal import Key
from switchdev.model import Nic
from switchdev.usage import routable_addresses

Bonds = list[tuple[BondConfig, tuple[Nic, ...]]]
REMOVED_FIRST = (Kind.ADDRESS, Kind.ROUTE)


def bonds_to_regroup(draft: Draft, resolved: Resolved) -> Bonds:
    """The bonds whose hardware LAG has to be formed. The card forms it only while every VF is unbound."""
    return [
        (bond, members)
        for bond, members in resolved.bonds
        if _is_changing(draft, bond, members) or not (_lag(draft, members) or _lag_impossible(draft, members))
    ]


def leaving_a_bond(draft: Draft) -> list[Nic]:
    """The card dissolves its LAG, too, only while every VF is unbound."""
    leaving = {key.pci for key, bond in draft.each(Kind.BOND_MEMBER) if draft.value(key) not in (None, bond)}
    return [nic for nic in draft.host.inventory.nics if nic.pci in leaving]


def plan_removals(draft: Draft) -> None:
    """What has to go before its successor comes."""
    rebuilt = [key for key, mode in draft.each(Kind.BOND) if draft.value(key) not in (None, mode)]
    plan_teardown(draft, [key.name for key in rebuilt])
    for key, bond in draft.each(Kind.BOND_MEMBER):
        master = draft.value(key)
        if isinstance(master, str) and (master != bond or Key(Kind.BOND, name=master) in rebuilt):
            draft.set(key, None, disruptive=True)
        elif bond and (link := link_of(draft.host, key)) and _is_our_port(draft, link.name):
            # The kernel lets no bond take a port of Open vSwitch.
            draft.set(Key(Kind.PORT, name=link.name), None, disruptive=True)
            if draft.host.offloading:
                draft.set(Key(Kind.TC_SWEEP, item=link.name), True)
    for key in rebuilt:
        draft.set(key, None, disruptive=True)
        draft.remake_device(key)


def plan_bonds(draft: Draft, regrouped: Bonds, stuck: Bonds) -> None:
    """`stuck` bonds are complete but have no LAG."""
    for key, enabled in draft.each(Kind.IPV6):
        # A bond gives its members no addresses, so one that another tool has bonded already can stay as it is.
        link, theirs = link_of(draft.host, key), replace(key, kind=Kind.BOND_MEMBER) not in draft.wanted
        bonded = isinstance(draft.sibling(key, Kind.BOND_MEMBER), str)
        if enabled or not (theirs and bonded and link and not link.addresses):
            draft.set(key, enabled)
    for key, mode in draft.each(Kind.BOND):
        draft.set(key, mode)
    for key, up in draft.each(Kind.LINK_UP):
        # Before it joins, which raises it too, so that the journal has its original state.
        if up and draft.wanted.get(replace(key, kind=Kind.BOND_MEMBER)):
            draft.set(key, True)
    for bond, members in stuck:
        # The driver tries again only when the bond changes.
        key = Key(Kind.BOND_MEMBER, members[-1].pci, role=UPLINK)
        draft.set(key, None, disruptive=True)
        draft.set(key, bond.name)
    for key, name in draft.each(Kind.BOND_MEMBER):
        link = link_of(draft.host, key)
        draft.set(key, name, disruptive=link is not None and link.up)
    for bond, members in regrouped:
        for nic in members if bond.external else ():
            draft.set(Key(Kind.BOND_WAIT, nic.pci, name=bond.name), True)


def stuck_bonds(draft: Draft, regrouped: Bonds) -> Bonds:
    """Another tool's bond with no VF bound is left alone: at boot its LAG may be forming right now."""
    return [
        (bond, members)
        for bond, members in regrouped
        if not _is_changing(draft, bond, members)
        and (not bond.external or any(vf.driver for nic in members for vf in nic.vfs))
    ]


def plan_lag(draft: Draft, resolved: Resolved, regrouped: Bonds) -> None:
    for bond, members in resolved.bonds:
        if (bond, members) not in regrouped and not _lag_impossible(draft, members):
            continue
        key = Key(Kind.LAG_WAIT, members[0].pci)
        draft.remake(key.__eq__)
        # Without its LAG the host still forwards, on the CPU. Without bound VFs it would not forward at all.
        draft.set(key, True, optional=True)


def plan_devices(draft: Draft, include: Callable[[Key], bool]) -> None:
    for kind in kinds_in(Stage.DEVICE):
        for key, value in draft.each(kind):
            # Addresses and routes are removed earlier, and a link that others now use stays up.
            stays = not value and (kind in REMOVED_FIRST or (kind == Kind.LINK_UP and _carries_others(draft, key)))
            if include(key) and key.role != VF_NETDEV and not stays:
                draft.set_on_link(key, value)


def _carries_others(draft: Draft, key: Key) -> bool:
    """Whether someone else has come to depend on a link that we raised."""
    link = link_of(draft.host, key)
    if link is None or draft.value(key) is ABSENT:
        return True
    addressed = any(draft.value(replace(key, kind=Kind.ADDRESS, item=item)) for item in routable_addresses(link))
    deleted = {key.name for key, spec in draft.each(Kind.VLAN) if spec is None}
    stacked = any(other.lower == link.name and other.name not in deleted for other in draft.host.inventory.links)
    switch = draft.host.switch
    bridged = switch is not None and link.name in switch.port and not is_ours(switch.port[link.name][1])
    return addressed or stacked or bridged or draft.sibling(key, Kind.BOND_MEMBER) is not None


def _is_our_port(draft: Draft, name: str) -> bool:
    switch = draft.host.switch
    return switch is not None and name in switch.port and is_ours(switch.port[name][1])


def _is_changing(draft: Draft, bond: BondConfig, members: tuple[Nic, ...]) -> bool:
    mode = Key(Kind.BOND, name=bond.name)
    return draft.wanted.get(mode, draft.value(mode)) != draft.value(mode) or any(
        nic_change(draft, nic) or not draft.value(Key(Kind.BOND_WAIT, nic.pci, name=bond.name)) for nic in members
    )


def _lag(draft: Draft, members: tuple[Nic, ...]) -> bool:
    return all(draft.value(Key(Kind.LAG_WAIT, nic.pci)) for nic in members)


def _lag_impossible(draft: Draft, members: tuple[Nic, ...]) -> bool:
    """Another try would cut the VFs' traffic for nothing, or would unbind VFs that are not ours."""
    theirs = any(vf.driver for nic in members if nic.pci in draft.external for vf in nic.vfs)
    return any(nic.lag_state == "unsupported" for nic in members) or (theirs and not _lag(draft, members))
