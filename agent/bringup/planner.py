"""The planner: from a config and an observed host to the steps between them. It is pure.

`plan`, `apply`, `reset` and drift repair all use it. A reset is the plan for an empty config.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from functools import partial

from agent.bringup import external_vfs, plan_links
from agent.bringup.draft import Draft, Wanted, configured
from agent.bringup.mode_change import pending_restores
from agent.bringup.observe import REPRESENTOR, Observed
from agent.bringup.plan_drivers import plan_binding, plan_unbinding
from agent.bringup.plan_endpoints import note_moved_ports, plan_internal_mtus, plan_vlans
from agent.bringup.plan_eswitch import nic_change, plan_eswitches, plan_functions
from agent.bringup.plan_switch import plan_switch
from agent.bringup.resolve import Resolved, resolve
from agent.bringup.settings import Stage, current, kinds_in, setting_of
from agent.bringup.steps import Kind, Step
from store.config import Config
from store.journal import Key


@dataclass(frozen=True)
class Plan:
    nics: list[Step]
    # Ports go by name, and a representor has none until it exists. So `apply` plans the rest again after `nics`.
    rest: list[Step]
    # Last, since each VF takes its driver about a second, and the host's own network needs none of them.
    vfs: list[Step]

    @property
    def steps(self) -> list[Step]:
        return [*self.nics, *self.rest, *self.vfs]


def plan(config: Config, host: Observed) -> list[Step]:
    """Every difference, even one that `draw_up` refuses to act on."""
    return _draw_up(resolve(config, host), host).steps


def draw_up(config: Config, host: Observed) -> Plan:
    """A host observed without Open vSwitch gets the early stage: only what must precede the network."""
    resolved = resolve(config, host)
    drawn = _draw_up(resolved, host)
    external_vfs.refuse_touching(drawn.steps, resolved)
    return drawn


def _draw_up(resolved: Resolved, host: Observed) -> Plan:
    for change in host.journal.changes:
        setting_of(change.key.kind)  # raises for one that this inhw could not undo
    kept = configured(resolved)
    restored = {} if host.switch is None else _worth_restoring(host, resolved, kept)
    draft = Draft(host, kept | restored, resolved.external)
    nics = [nic for _, nic in resolved.nics]
    # A lease would only take the host's driver off a VF of the pool again.
    driverless = {(nic.pci, index) for wanted, nic in resolved.nics for index in wanted.vm_pool}
    driverless |= {(nic.pci, vf.index) for wanted, nic in resolved.nics for vf in wanted.vf if not vf.bind}
    regrouped = plan_links.bonds_to_regroup(draft, resolved)
    stuck = plan_links.stuck_bonds(draft, regrouped)
    unbound = {nic.pci for _, members in regrouped for nic in members}
    chosen = {nic.pci for wanted, nic in resolved.nics if wanted.steering_mode}

    if host.switch is None:
        plan_unbinding(draft, nics, unbound)
        plan_eswitches(draft, nics, chosen)
        # At boot no VF is bound, and none is bound here: the network is waiting.
        in_service = [nic for nic in nics if resolved.bond_of(nic) is None and any(vf.driver for vf in nic.vfs)]
        plan_binding(draft, in_service, driverless)
        return Plan(draft.take(), [], [])

    bridges = {*host.switch.bridge, *(bridge.name for bridge in resolved.config.bridges)}
    vlans = {endpoint.vlan_device for endpoint in resolved.endpoints if endpoint.vlan}
    internal = {name for name, (_, _, interface) in host.switch.interface.items() if interface.type == "internal"}
    internal = (internal | {each.vlan_device for each in resolved.endpoints if each.vlan_device}) - vlans - bridges
    # A LAG is the whole card's, so a port that the config has dropped must make way now, too.
    leaving = plan_links.leaving_a_bond(draft)
    parting = [nic for nic in host.inventory.nics if nic in leaving or nic_change(draft, nic).multiport]
    plan_unbinding(draft, [*nics, *(nic for nic in parting if nic not in nics)], unbound | {nic.pci for nic in parting})
    plan_links.plan_removals(draft)
    plan_eswitches(draft, nics, chosen)
    plan_links.plan_bonds(draft, regrouped, stuck)
    later = {*bridges, *internal, *vlans}
    plan_links.plan_devices(draft, lambda key: key.name not in later and key.role != REPRESENTOR)
    plan_vlans(draft, resolved)
    plan_links.plan_devices(draft, lambda key: key.name is not None and key.name in vlans)
    plan_links.plan_lag(draft, resolved, regrouped)
    nic_steps = draft.take()

    plan_functions(draft)
    plan_switch(draft, resolved, host.switch)
    note_moved_ports(draft, resolved)
    for kind, names in ((Kind.BRIDGE, bridges), (Kind.PORT, internal)):
        staying = {name for name in names if draft.value(Key(kind, name=name)) is not None}
        plan_links.plan_devices(draft, partial(_is_among, staying))
    plan_links.plan_devices(draft, lambda key: key.role == REPRESENTOR)
    plan_internal_mtus(draft, resolved, host.switch)
    _plan_dropped_nics(draft, resolved)
    rest = draft.take()

    plan_binding(draft, nics, driverless)
    return Plan(nic_steps, rest, draft.take())


def _is_among(names: Container[str | None], key: Key) -> bool:
    return key.name in names


def _worth_restoring(host: Observed, resolved: Resolved, kept: Wanted) -> Wanted:
    """The original of each setting that inhw changed, that the config no longer names and nobody has changed since.

    Those of devices that this plan destroys are left out.
    """
    pending = pending_restores(host.journal)
    originals = {
        change.key: change.original
        for change in host.journal.changes
        if change.key not in kept
        and pending.get(change.key, current(host, change.key)) in change.written
        and not external_vfs.is_left_alone(change.key, resolved, host)
        # A route that was there before inhw is left to its owner, since the address that it needs may be going.
        and not (change.key.kind == Kind.ROUTE and change.original)
    }
    trial = Draft(host, kept | originals)
    changes = {nic.pci: nic_change(trial, nic) for nic in host.inventory.nics}
    gone = {key.name for key, value in originals.items() if key.kind in (Kind.BOND, Kind.VLAN) and value is None}

    def is_destroyed(key: Key) -> bool:
        if key.pci and key.function:
            return changes[key.pci].to_legacy
        if key.pci is None or key.vf is None:
            return key.name in gone and key.kind in kinds_in(Stage.DEVICE) and key.kind not in plan_links.REMOVED_FIRST
        return changes[key.pci].recount or (changes[key.pci].to_legacy and key.role == REPRESENTOR)

    return {key: value for key, value in originals.items() if not is_destroyed(key)}


def _plan_dropped_nics(draft: Draft, resolved: Resolved) -> None:
    """Last, because a card refuses to leave switchdev mode while Open vSwitch has rules in it."""
    touched = {key.pci for key in (*draft.wanted, *pending_restores(draft.host.journal))}
    nics = [nic for nic in draft.host.inventory.nics if nic.pci in touched - {each.pci for _, each in resolved.nics}]
    plan_unbinding(draft, nics)
    plan_eswitches(draft, nics, steering_chosen=[nic.pci for nic in nics])
    plan_binding(draft, nics)
