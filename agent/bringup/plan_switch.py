"""Planning Open vSwitch: its offload options, bridges and ports, and the restart or clean-up that they call for."""

from __future__ import annotations

from agent.bringup.datapath import abandoned, on_datapath
from agent.bringup.draft import Draft
from agent.bringup.observe import REPRESENTOR, link_of
from agent.bringup.resolve import Resolved, mismatch
from agent.bringup.steps import Kind
from agent.bringup.survey_ports import advice_on_conflict
from agent.bringup.wanted_ports import WantedPort, wanted_ports
from ovs_flows.changes import BridgeSpec, cuts_traffic, is_ours, serves_as, spec_of
from ovs_flows.model import SOURCE_KEY, Port, Switch
from store.config.rules import Problem
from store.journal import Key
from switchdev.usage import routable_addresses

OPTION_DEFAULTS = {"hw-offload": "false", "tc-policy": "none"}


def plan_switch(draft: Draft, resolved: Resolved, switch: Switch) -> None:
    changed = _plan_options(draft)
    wanted, leftovers = list(wanted_ports(resolved)), abandoned(draft.host) if resolved.config.bridges else []
    for bridge in resolved.config.bridges:
        # Pinned, or the bridge's address would move to a representor's random MAC.
        uplinks = (link_of(draft.host, p.device) for p in wanted if p.is_uplink and p.spec.bridge == bridge.name)
        key, spec = Key(Kind.BRIDGE, name=bridge.name), BridgeSpec(next((link.mac for link in uplinks if link), None))
        draft.set(key, spec, disruptive=bool(leftovers))
    for link in leftovers:
        if link.kind == "openvswitch":
            draft.remake_device(Key(Kind.BRIDGE, name=link.name))
    removed = _plan_ports(draft, resolved, switch, wanted)
    kept = {bridge.name for bridge in resolved.config.bridges}
    for present in switch.bridges:
        others = [port for port in present.ports if port.name != present.name and not _is_managed(port, resolved)]
        if is_ours(present) and present.name not in kept and not others:
            draft.set(Key(Kind.BRIDGE, name=present.name), None, disruptive=True)
    released = [link.name for link in leftovers if link.kind is None or link.bond_mode]
    _plan_follow_ups(draft, changed, [*(removed if draft.host.offloading else ()), *released])


def _plan_options(draft: Draft) -> set[str | None]:
    """Return the options whose meaning changes."""
    changed = set()
    for key, value in draft.each(Kind.OVS_OPTION):
        default = OPTION_DEFAULTS.get(key.item or "", "")
        if str(draft.value(key) or default).lower() != (value or default):
            changed.add(key.item)
        if key.item in changed or value is None:
            draft.set(key, value)
    return changed


def _plan_ports(draft: Draft, resolved: Resolved, switch: Switch, wanted: list[WantedPort]) -> list[str]:
    """Return the devices that leave the switch."""
    ours = {name: port for name, (bridge, port) in switch.port.items() if is_ours(port) and name != bridge.name}
    by_source = {port.external_ids.get(SOURCE_KEY): name for name, port in ours.items()}
    conflicts: list[Problem] = []
    for port in wanted:
        link = link_of(draft.host, port.device)
        # A representor that is yet to appear is taken to come back under its last name.
        name = port.device.name or (link.name if link else by_source.get(port.spec.source))
        present = spec_of(switch, name) if name else None
        if name and present and ours.pop(name, None) is None:
            if not serves_as(present, port.spec):
                advice = advice_on_conflict(switch, name, port.device.role == REPRESENTOR)
                conflicts.append((port.where, f"{name} is someone else's port on {present.bridge}. {advice}"))
            continue
        # Once it is a bridge port, the host's own stack no longer hears what arrives on the uplink.
        joining = port.is_uplink and present is None and link is not None
        addressed = joining and link is not None and bool(routable_addresses(link))
        key = Key(Kind.PORT, name=name) if name else port.device
        draft.set(key, port.spec, disruptive=cuts_traffic(present, port.spec) if present else addressed)
    if conflicts:
        raise mismatch(resolved.config, conflicts)
    ours = {name: port for name, port in ours.items() if _is_managed(port, resolved)}
    for name, stale in ours.items():
        carries = not any(interface.error for interface in stale.interfaces)
        draft.set(Key(Kind.PORT, name=name), None, disruptive=carries)
    return [name for name in ours if name in draft.host.inventory.link]


def _is_managed(port: Port, resolved: Resolved) -> bool:
    """The port of a VF that has been handed over to an orchestrator stays, though inhw made it."""
    pci, _, vf = port.external_ids.get(SOURCE_KEY, "").partition("/")
    return is_ours(port) and not (vf and pci in resolved.external)


def _plan_follow_ups(draft: Draft, changed: set[str | None], released: list[str]) -> None:
    host, journal = draft.host, draft.host.journal
    offloads = str(draft.value(Key(Kind.OVS_OPTION, item="hw-offload"))).lower() == "true"
    # ovs-vswitchd turns offload on while it runs, but only once: it reads the policy then, and never turns it off.
    outdated = host.offloading and (("hw-offload" in changed and not offloads) or (offloads and "tc-policy" in changed))
    restart = outdated or (journal.restart_pid is not None and journal.restart_pid == host.vswitchd_pid)
    if restart:
        vfs = tuple(vf.pci for nic in host.inventory.nics if nic.switchdev for vf in nic.vfs)
        draft.set(Key(Kind.OVS_RESTART), True, disruptive=True, endangers=vfs)
    elif journal.purge_owed or (offloads and not host.offloading and host.switch and host.switch.bridges):
        draft.set(Key(Kind.OVS_PURGE), True)
    # It deletes no filter on a port that it lets go, nor any once offload is off, and they go on taking packets.
    devices = {*journal.sweep, *released}
    if restart and not offloads:
        devices |= {link.name for link in on_datapath(host)}
    for name in sorted(devices):
        draft.set(Key(Kind.TC_SWEEP, item=name), True)
