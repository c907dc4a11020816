"""The config that describes a host as it is: the planner's inverse. It is pure.

What a config can't say is left out, which leaves it alone, and gets a note.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from agent.bringup import survey_endpoint, survey_functions, survey_ports
from agent.bringup.observe import REPRESENTOR, UPLINK, VF_NETDEV, Observed, link_of, needed
from agent.bringup.settings import current
from agent.bringup.steps import Kind
from ovs_flows.changes import is_ours
from store.config import BondConfig, BridgeConfig, Config, NicConfig, OvsConfig, VfConfig
from store.config.reader import accepts
from store.config.values import OFFLOADED_BOND_MODES
from store.journal import Key
from switchdev import cards
from switchdev.model import MULTIPORT, STEERING, Link, Nic, Vf
from switchdev.vf_rates import Rates

T = TypeVar("T")
# Devlink tells no defaults, and most parameters differ by firmware. These two change how the eswitch forwards.
USUAL_PARAMS = {MULTIPORT: False, "esw_port_metadata": True}


@dataclass(frozen=True)
class Survey:
    config: Config
    notes: tuple[str, ...]


def is_set_up(host: Observed) -> bool:
    """Whether there is anything to describe, or to keep a proposal away from."""
    switch = host.switch
    in_switch = switch is not None and (survey_ports.has_orchestrator(switch) or any(map(is_ours, switch.bridges)))
    return in_switch or any(nic.switchdev for nic in host.inventory.nics)


def survey(host: Observed, leased: Collection[str], static: Collection[tuple[int, str]]) -> Survey:
    """`leased` are the VFs that VMs have from inhw, and `static` the addresses that never expire, by link index."""
    notes: list[str] = []
    found = [nic for nic in host.inventory.nics if nic.switchdev and not cards.obstacle(nic)]
    tunnels = tuple(survey_ports.tunnels(needed(host.switch), notes))

    def with_endpoint(table: Any, link: Link, key: Key) -> Any:
        described = survey_endpoint.keys_of(host, link, static, tunnels, notes)
        return replace(table, mtu=_mtu(host, key), **described)

    bonds = dict(_bonds(host, found, notes))
    macs: set[str] = set()
    nics = []
    for nic in found:
        table = _with_vfs(_nic(host, nic), host, nic, leased, macs, notes)
        table = replace(table, function=survey_functions.tables(host, nic, notes))
        uplink = host.inventory.link[needed(nic.uplink)]
        if (uplink.master or "") not in bonds:
            table = with_endpoint(table, uplink, Key("mtu", nic.pci, role=UPLINK))
        nics.append(table)
    bonded = tuple(
        with_endpoint(bond, host.inventory.link[name], Key("mtu", name=name)) for name, bond in bonds.items()
    )
    config = Config(nics=tuple(nics), bonds=bonded, tunnels=tunnels, ovs=_options(host))
    return Survey(replace(config, bridges=tuple(_bridges(host, config))), tuple(notes))


def _is_journaled(host: Observed, key: Key) -> bool:
    """What inhw has set must be named, whatever its value, or the next `apply` takes it back."""
    return any(change.key == key for change in host.journal.changes)


def _mtu(host: Observed, key: Key) -> int | None:
    link = link_of(host, key)
    return link.mtu if link and (link.mtu != survey_ports.ETHERNET_MTU or _is_journaled(host, key)) else None


def _nic(host: Observed, nic: Nic) -> NicConfig:
    eswitch = needed(nic.eswitch)
    params = {
        name: value
        for name, value in nic.params.items()
        if name != STEERING
        and (USUAL_PARAMS.get(name, value) != value or _is_journaled(host, Key(Kind.PARAM, nic.pci, item=name)))
    }
    inlines = eswitch.inline_mode != "none" or cards.needs_inline_mode(nic)
    steering = nic.params.get(STEERING)
    return NicConfig(
        nic.pci,
        len(nic.vfs),
        bind_vfs=nic.autoprobe,
        steering_mode=steering if isinstance(steering, str) and accepts(NicConfig, "steering_mode", steering) else None,
        encap_mode="none" if eswitch.encap_mode == "none" else None,
        inline_mode=eswitch.inline_mode if inlines else None,
        params=params,
    )


def _with_vfs(
    table: NicConfig, host: Observed, nic: Nic, leased: Collection[str], macs: set[str], notes: list[str]
) -> NicConfig:
    switch = needed(host.switch)
    ports = [switch.interface[vf.representor] for vf in nic.vfs if vf.representor in switch.interface]
    pool = tuple(vf.index for vf in nic.vfs if vf.pci in leased or _looks_pooled(host, nic, vf))
    has_tenants = survey_ports.has_orchestrator(switch) or any(survey_ports.is_tenants(*port[1:]) for port in ports)
    in_own_use = pool or any(is_ours(port) for _, port, _ in ports)
    if nic.pci in host.journal.external_vfs or (has_tenants and not in_own_use):
        return replace(table, external_vfs=True)
    vfs = [_vf(host, nic, vf, macs, notes) for vf in nic.vfs if vf.index not in pool]
    bridge, mtu = _shared({vf.bridge for vf in vfs}), _shared({vf.mtu for vf in vfs})
    vfs = [replace(vf, bridge=None if bridge else vf.bridge, mtu=None if mtu else vf.mtu) for vf in vfs]
    return replace(
        table, bridge=bridge, vf_mtu=mtu, vm_pool=pool, vf=tuple(vf for vf in vfs if vf != VfConfig(vf.index))
    )


def _shared(values: set[T]) -> T | None:
    """What all VFs have in common is said once, for the NIC."""
    return next(iter(values)) if len(values) == 1 else None


def _looks_pooled(host: Observed, nic: Nic, vf: Vf) -> bool:
    """Of the VFs that inhw has made, only those of the pool are left with no driver, no port and no carrier."""
    representor = host.inventory.link.get(vf.representor or "")
    idle = representor is not None and not representor.up and representor.name not in needed(host.switch).interface
    return idle and vf.driver is None and _is_journaled(host, Key(Kind.VF_COUNT, nic.pci))


def _vf(host: Observed, nic: Nic, vf: Vf, macs: set[str], notes: list[str]) -> VfConfig:
    """`macs` are those that other VFs have, which a config may not repeat."""
    switch, key = needed(host.switch), Key("mtu", nic.pci, vf.index, REPRESENTOR)
    representor, netdev = link_of(host, key), link_of(host, replace(key, role=VF_NETDEV))
    bind = vf.driver is not None or vf.driver_override is not None or not nic.autoprobe
    port = switch.interface.get(vf.representor or "")
    if port and survey_ports.is_tenants(*port[1:]):
        notes.append(f"{vf.representor} is a tenant's port on {port[0].name}.")
        return VfConfig(vf.index, bind=False, link_up=False)
    mac = vf.mac if vf.mac and vf.mac not in macs and accepts(VfConfig, "mac", vf.mac) else None
    macs.update(filter(None, [mac]))
    rates = current(host, Key(Kind.VF_RATE, nic.pci, vf.index))
    least, most = Rates.parse(rates) if isinstance(rates, str) else Rates()
    mtu = _mtu(host, key) or _mtu(host, replace(key, role=VF_NETDEV))
    table = VfConfig(
        vf.index,
        mac=mac,
        mtu=mtu if all(link.mtu == mtu for link in (representor, netdev) if link) else None,
        min_tx_rate=least or None,
        max_tx_rate=most or (0 if not least and _is_journaled(host, Key(Kind.VF_RATE, nic.pci, vf.index)) else None),
        bind=bind,
        link_up=representor is None or representor.up,
    )
    return survey_ports.with_port(table, switch, vf.representor or "", notes)


def _bonds(host: Observed, nics: list[Nic], notes: list[str]) -> Iterator[tuple[str, BondConfig]]:
    by_uplink = {nic.uplink: nic for nic in nics}
    for bond in (link for link in host.inventory.links if link.kind == "bond"):
        names = [link.name for link in host.inventory.links if link.master == bond.name]
        if not (members := [by_uplink[name] for name in names if name in by_uplink]):
            continue
        whole = len(members) == len(names) > 1 and all(map(members[0].shares_card, members))
        if not (whole and bond.bond_mode in OFFLOADED_BOND_MODES and accepts(BondConfig, "name", bond.name)):
            needs = f"only the switchdev ports of one card, in one of the modes {', '.join(OFFLOADED_BOND_MODES)}"
            notes.append(f"{bond.name} is not a VF LAG, which has {needs}.")
            continue
        ours = _is_journaled(host, Key(Kind.BOND, name=bond.name))
        yield bond.name, BondConfig(bond.name, tuple(sorted(nic.pci for nic in members)), bond.bond_mode, not ours)


def _options(host: Observed) -> OvsConfig:
    found: dict[str, Any] = {}
    for key in ("tc_policy", "max_idle", "flow_limit"):
        text = needed(host.switch).other_config.get(key.replace("_", "-"), "")
        value = int(text) if text.isascii() and text.isdecimal() else text
        if str(value) == text and accepts(OvsConfig, key, value):
            found[key] = value
    return OvsConfig(**found)


def _bridges(host: Observed, config: Config) -> Iterator[BridgeConfig]:
    named = {nic.bridge for nic in config.nics} | {vf.bridge for nic in config.nics for vf in nic.vf}
    named |= {each.uplink_bridge for each in config.nics} | {each.uplink_bridge for each in config.bonds}
    named |= {table.bridge for nic in config.nics for table in nic.function}
    named |= {tunnel.bridge for tunnel in config.tunnels}
    switch = needed(host.switch)
    for bridge in switch.bridges:
        if bridge.name in named or is_ours(bridge):
            yield BridgeConfig(bridge.name, external=survey_ports.is_controlled(switch, bridge))
