"""Planning the tunnel endpoints' VLAN devices, and taking endpoints down from the top: routes, address, VLAN."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from agent.bringup import vlan_devices
from agent.bringup.draft import Draft
from agent.bringup.plan_eswitch import nic_change
from agent.bringup.resolve import Resolved
from agent.bringup.settings import current
from agent.bringup.steps import Kind
from agent.bringup.vlan_devices import VlanSpec, lower_of
from ovs_flows.changes import PortSpec, is_ours
from ovs_flows.model import Switch
from store.journal import Key


def plan_teardown(draft: Draft, rebuilt_bonds: Collection[str | None]) -> None:
    """What the kernel would take along unasked is removed by a step of its own, so that a rollback restores it."""
    replaced = [
        nic.pci
        for nic in draft.host.inventory.nics
        if nic.mode_recreates_uplink and nic_change(draft, nic).changes_mode
    ]
    vlans = [
        key
        for key, wanted in draft.each(Kind.VLAN)
        if isinstance(now := draft.value(key), str)
        and (now != wanted or VlanSpec.parse(now).uplink in (*rebuilt_bonds, *replaced))
    ]
    # Deleting an address takes later ones in its subnet along, so it has to go before its successor comes.
    addresses = [
        key
        for key, present in draft.each(Kind.ADDRESS)
        if draft.value(key) is True and (not present or _device(key) in map(_device, vlans))
    ]
    for key, present in draft.each(Kind.ROUTE):
        if draft.value(key) is True and (not present or _device(key) in map(_device, addresses)):
            draft.set(key, False, disruptive=True)
    for key in addresses:
        draft.set(key, False, disruptive=True)
    for key in vlans:
        draft.set(key, None, disruptive=True)
        draft.remake_device(key)


def plan_vlans(draft: Draft, resolved: Resolved) -> None:
    for endpoint in resolved.endpoints:
        if endpoint.vlan is None or endpoint.vlan_device is None:
            continue
        key = Key(Kind.VLAN, name=endpoint.vlan_device)
        if created := draft.set(key, str(endpoint.vlan)):
            draft.remake_device(key)
        # A VLAN device starts with the MTU of its uplink, and follows it down but never up.
        mtu = draft.value(lower_of(endpoint.vlan, "mtu"))
        if not created and isinstance(mtu, int) and vlan_devices.is_ours(draft.host, endpoint.vlan_device):
            draft.wanted[replace(key, kind="mtu")] = mtu


def plan_internal_mtus(draft: Draft, resolved: Resolved, switch: Switch) -> None:
    for endpoint in resolved.endpoints:
        bridge = switch.bridge.get(endpoint.config.uplink_bridge or "")
        if endpoint.config.uplink_bridge and (bridge is None or is_ours(bridge)):
            for key in endpoint.stack(Kind.INTERNAL_MTU)[1:]:
                draft.set(key, True, keeps=True)


def note_moved_ports(draft: Draft, resolved: Resolved) -> None:
    """An internal port gets a new device when it moves to another bridge."""
    for endpoint in resolved.endpoints:
        key = Key(Kind.PORT, name=endpoint.vlan_device)
        if (
            isinstance(present := current(draft.host, key), PortSpec)
            and present.bridge != endpoint.config.uplink_bridge
        ):
            draft.remake_device(key)


def _device(key: Key) -> Key:
    return replace(key, kind="", item=None)
