"""Matching a config to the host's devices, with every mismatch at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from agent.bringup import vlan_devices
from agent.bringup.datapath import abandoned
from agent.bringup.observe import REPRESENTOR, UPLINK, Observed, needed
from agent.bringup.vlan_devices import VlanSpec
from store.config import BondConfig, Config, FunctionConfig, NicConfig, UplinkConfig, VfConfig, function_names
from store.config.rules import Problem, repeats
from store.config.values import OFFLOADED_BOND_MODES, PCI_ADDRESS, suggest
from store.errors import ConfigError
from store.journal import Key
from switchdev import cards
from switchdev.drivers import driver_of
from switchdev.errors import HostError
from switchdev.model import MULTIPORT, STEERING, Nic
from switchdev.representors import parse_function, port_number


@dataclass(frozen=True)
class Endpoint:
    """An unbonded uplink or a bond, with what the config stacks on it for the tunnels' sake."""

    where: str  # its table in the config
    config: UplinkConfig
    uplink: Key
    vlan_device: str | None = None  # an internal port if the uplink is on a bridge, and else the kernel's

    @property
    def vlan(self) -> VlanSpec | None:
        """The kernel's VLAN device, if it needs one."""
        if self.config.vlan is None or self.config.uplink_bridge:
            return None
        return VlanSpec(self.config.vlan, self.uplink.pci or self.uplink.name or "")

    def stack(self, kind: str) -> list[Key]:
        """A setting of each device from the uplink up. Only the last one hears the tunnels' packets."""
        names = filter(None, (self.config.uplink_bridge, self.vlan_device))
        return [replace(self.uplink, kind=kind), *(Key(kind, name=name) for name in names)]


@dataclass(frozen=True)
class Resolved:
    config: Config
    nics: tuple[tuple[NicConfig, Nic], ...]
    bonds: tuple[tuple[BondConfig, tuple[Nic, ...]], ...]
    endpoints: tuple[Endpoint, ...] = ()
    external: frozenset[str] = frozenset()  # the NICs whose VFs are an orchestrator's, by PCI address

    def bond_of(self, nic: Nic) -> BondConfig | None:
        return next((bond for bond, members in self.bonds if nic in members), None)

    def uplinks(self, kind: str) -> Iterator[tuple[UplinkConfig, Key]]:
        """Each unbonded uplink and each bond, with the key of its setting of this kind."""
        return ((endpoint.config, replace(endpoint.uplink, kind=kind)) for endpoint in self.endpoints)

    def bond_members(self, kind: str) -> Iterator[tuple[BondConfig, Key]]:
        return ((bond, Key(kind, nic.pci, role=UPLINK)) for bond, members in self.bonds for nic in members)

    def host_vfs(self, kind: str) -> Iterator[tuple[NicConfig, VfConfig, Key]]:
        """The VFs that are not in a `vm_pool`. The settings of the others are their VMs' or their orchestrator's."""
        for wanted, nic in self.nics:
            indexes = (index for index in range(wanted.vfs) if index not in wanted.vm_pool and not wanted.external_vfs)
            yield from ((wanted, wanted.settings_of(index), Key(kind, nic.pci, index)) for index in indexes)

    def functions(self, kind: str) -> Iterator[tuple[str, FunctionConfig, Key]]:
        """Each function that the config names, whether it exists now or not: its table and its representor's key."""
        for wanted, nic in self.nics:
            for place, table in enumerate(wanted.function):
                where = f"nic[{self.config.nics.index(wanted)}].function[{place}]"
                for name in function_names.expand(table.names):
                    yield where, table, Key(kind, nic.pci, role=REPRESENTOR, function=name)


def has_encap_mode(nic: Nic) -> bool:
    return nic.eswitch_hidden or (nic.eswitch is not None and nic.eswitch.encap_mode is not None)


def mismatch(config: Config, problems: list[Problem]) -> ConfigError:
    return ConfigError([f"{config.source}: {where}: {text}" for where, text in problems])


def resolve(config: Config, host: Observed) -> Resolved:
    find = partial(host.inventory.find_nic, former_names=host.journal.aliases)
    found = [find(wanted.device) for wanted in config.nics]
    problems = list(repeats(((f"nic[{n}].device", nic and nic.pci) for n, nic in enumerate(found)), "List it once."))
    for index, (wanted, nic) in enumerate(zip(config.nics, found)):
        if nic is None:
            problems.append((f"nic[{index}].device", _no_such_device(host, wanted.device)))
        else:
            problems += ((f"nic[{index}].{key}", text) for key, text in _nic_problems(host, wanted, nic))
    nics = tuple((wanted, nic) for wanted, nic in zip(config.nics, found) if nic)
    bonds = tuple((bond, tuple(filter(None, map(find, bond.members)))) for bond in config.bonds)
    for index, (bond, members) in enumerate(bonds):
        problems += ((f"bond[{index}].{key}", text) for key, text in _bond_problems(host, bond, members, nics))
    members_at = ((f"bond[{n}].members", nic.pci) for n, (_, members) in enumerate(bonds) for nic in members)
    problems += repeats(members_at, "A port can be in one bond only.")
    resolved = Resolved(config, nics, bonds, external=_external(nics, host))
    resolved = replace(resolved, endpoints=tuple(_endpoints(resolved, host)))
    problems += [*_multiport_problems(resolved, host), *_name_problems(config, host), *_vlan_problems(resolved, host)]
    if problems:
        raise mismatch(config, problems)
    return resolved


def _external(nics: tuple[tuple[NicConfig, Nic], ...], host: Observed) -> frozenset[str]:
    """A NIC that the config has dropped keeps its mark for as long as it has VFs."""
    marks = {nic.pci: nic.pci in host.journal.external_vfs for nic in host.inventory.nics if nic.vfs}
    marks |= {nic.pci: wanted.external_vfs for wanted, nic in nics}
    return frozenset(pci for pci, marked in marks.items() if marked)


def _endpoints(resolved: Resolved, host: Observed) -> Iterator[Endpoint]:
    config = resolved.config
    plain = [
        (Endpoint(f"nic[{config.nics.index(wanted)}]", wanted, Key("", nic.pci, role=UPLINK)), nic.uplink or "")
        for wanted, nic in resolved.nics
        if not resolved.bond_of(nic)
    ]
    plain += [(Endpoint(f"bond[{n}]", bond, Key("", name=bond.name)), bond.name) for n, bond in enumerate(config.bonds)]
    for endpoint, lower in plain:
        if spec := endpoint.vlan:
            usual = vlan_devices.device_of(host, spec) or vlan_devices.default_name(lower, spec.id)
        else:
            usual = f"vlan{endpoint.config.vlan}"
        yield replace(endpoint, vlan_device=endpoint.config.vlan_device or usual) if endpoint.config.vlan else endpoint


def _vlan_problems(resolved: Resolved, host: Observed) -> Iterator[Problem]:
    if (switch := host.switch) is None:
        return
    config = resolved.config
    names = [(f"bridge[{n}].name", bridge.name) for n, bridge in enumerate(config.bridges)]
    names += [(f"tunnel[{n}].name", tunnel.name) for n, tunnel in enumerate(config.tunnels)]
    names += [(f"{each.where}.vlan", each.vlan_device) for each in resolved.endpoints if each.vlan_device]
    yield from repeats(names, "Name the VLAN's device with vlan_device.")
    for endpoint in resolved.endpoints:
        if (name := endpoint.vlan_device) is None:
            continue
        where, link = f"{endpoint.where}.vlan_device", host.inventory.link.get(name)
        if endpoint.vlan:
            present = vlan_devices.device_of(host, endpoint.vlan)
            if present and present != name and not vlan_devices.is_ours(host, present):
                yield where, f"VLAN {endpoint.vlan.id} has a device already, {present}. Name that one."
            fits = present == name
        else:
            fits = name not in switch.bridge and (link is None or link.kind == "openvswitch")
        if (link or name in switch.interface) and not (fits or vlan_devices.is_ours(host, name)):
            yield where, f"{name} exists and is not this VLAN's device. Choose another name with vlan_device."


def _no_such_device(host: Observed, device: str) -> str:
    nics = host.inventory.nics
    for nic in nics:
        if any(device in (vf.pci, vf.netdev, vf.representor) for vf in nic.vfs):
            return f"{device} is a VF or a representor. Name its PF, {nic.pci}."
        for function in (each for each in nic.functions if each.representor == device):
            return f'{device} is a representor. Name its PF, {nic.pci}, and list "{function.name}" in [[nic.function]].'
    if device in host.inventory.link:
        return f"{device} is not a PCI NIC's port. `inhw init` lists those that inhw can use."
    usable = [nic for nic in nics if nic.may_have_eswitch]
    names = [nic.pci if PCI_ADDRESS.fullmatch(device) else nic.uplink or nic.pci for nic in usable]
    listing = f"Those with an eswitch are {', '.join(names)}." if names else "No NIC here has an eswitch."
    return f"this host has no Ethernet device {device}. {suggest(device, names, listing)}"


def _nic_problems(host: Observed, wanted: NicConfig, nic: Nic) -> Iterator[Problem]:
    if nic.eswitch_error:
        raise HostError(f"{nic.eswitch_error}. See the kernel log: dmesg")
    if obstacle := cards.obstacle(nic):
        yield "device", f"{nic.pci}: {obstacle}"
        return
    if wanted.vfs > nic.total_vfs:
        asked = f"{nic.pci}: {wanted.vfs} VFs requested, but the firmware allows {nic.total_vfs}"
        yield "vfs", f"{asked}. Lower vfs, or raise the limit ({driver_of(nic).sriov_setting}) and reboot."
    if wanted.external_vfs and wanted.vfs and len(nic.vfs) not in (0, wanted.vfs):
        advice = f"Write vfs = {len(nic.vfs)}, or remove vfs to leave their number to it too."
        yield "vfs", f"{nic.pci} has {len(nic.vfs)} VFs, which belong to an orchestrator. {advice}"
    yield from _function_problems(host, wanted, nic)
    for key, offered in (("steering_mode", STEERING in nic.params), ("encap_mode", has_encap_mode(nic))):
        if getattr(wanted, key) and not offered:
            yield key, f"{nic.pci}: its driver, {nic.driver}, has no such setting. Remove {key}."
    for name, given in wanted.params.items():
        if name not in nic.params and nic.params_error:
            raise HostError(f"{nic.pci}: can't tell whether it has {name}: {nic.params_error}. See: devlink dev param")
        if name not in nic.params:
            hint = suggest(name, nic.params, f"See: devlink dev param show pci/{nic.pci}")
            yield f"params.{name}", f"{nic.pci} has no such run-time parameter. {hint}"
        elif type(given) is not type(nic.params[name]):
            yield f"params.{name}", f"found {given!r}, but it is now {nic.params[name]!r}. Give a value of that type."


def _function_problems(host: Observed, wanted: NicConfig, nic: Nic) -> Iterator[Problem]:
    """A function that doesn't exist is waited for, unless it never could."""
    number = port_number(nic.pci, host.inventory.link.get(nic.uplink or ""))
    possible = {number, int(nic.pci[-1]), *(function.pf for function in nic.functions)}
    for place, table in enumerate(wanted.function):
        for name in table.names:
            key, function = f"function[{place}].names", needed(parse_function(next(function_names.expand([name]))))
            if function.pf not in possible:
                yield key, f"{name} is of PF {function.pf}, but {nic.pci} is PF {number}. Move it to its own [[nic]]."
            elif function.remote and not cards.may_serve_host(nic):
                yield key, f"{name} is another host's, and {nic.pci} serves none. Run inhw on a BlueField's Arm side."


def _bond_problems(
    host: Observed, bond: BondConfig, members: tuple[Nic, ...], nics: tuple[tuple[NicConfig, Nic], ...]
) -> Iterator[Problem]:
    configured = {nic.pci: wanted for wanted, nic in nics}
    for device in bond.members:
        if (nic := host.inventory.find_nic(device, host.journal.aliases)) is None:
            yield "members", _no_such_device(host, device)
        elif (wanted := configured.get(nic.pci)) is None:
            yield "members", f"{device} has no [[nic]]. Add one: every port of a bond must be in switchdev mode."
        elif wanted.address or wanted.uplink_bridge or wanted.mtu or not wanted.link_up:
            yield "members", f"{device} has its own address, uplink_bridge, mtu or link_up. Move them to the bond."
    if not all(nic.shares_card(members[0]) for nic in members):
        yield "members", "they are on different cards, and a bond across cards is not offloaded. Bond one card's ports."
    if (link := host.inventory.link.get(bond.name)) is None:
        return
    ours = any(change.key.name == bond.name and change.key.kind == "bond" for change in host.journal.changes)
    strangers = [other.name for other in host.inventory.links if other.master == link.name]
    strangers = [name for name in strangers if name not in (nic.uplink for nic in members)]
    if link.kind != "bond":
        yield "name", f"{bond.name} exists and is not a bond. Choose another name."
    elif strangers and not ours:
        yield (
            "members",
            f"{bond.name} also holds {strangers[0]}, which stops the hardware LAG. Take it out of the bond.",
        )
    elif (bond.external or not ours) and link.bond_mode not in ((bond.mode,) if bond.mode else OFFLOADED_BOND_MODES):
        needed = bond.mode or f"one that the NIC can offload ({', '.join(OFFLOADED_BOND_MODES)})"
        yield "mode", f"another tool built {bond.name} in mode {link.bond_mode}. Change it there to {needed}."


def _multiport_problems(resolved: Resolved, host: Observed) -> Iterator[Problem]:
    configured = {nic.pci: wanted for wanted, nic in resolved.nics}
    for wanted, nic in resolved.nics:
        if wanted.params.get(MULTIPORT) is not True or MULTIPORT not in nic.params:
            continue
        where = f"nic[{resolved.config.nics.index(wanted)}].params.{MULTIPORT}"
        if resolved.bond_of(nic):
            yield where, "a card can't have both a multiport eswitch and a bond. Remove one."
        for port in filter(nic.shares_card, host.inventory.nics):
            if port.pci not in configured:
                yield where, f"it needs every port of the card in switchdev mode. Add a [[nic]] for {port.pci}."
            elif configured[port.pci].params.get(MULTIPORT) is False:
                yield where, f"it holds for the whole card, but is false for {port.pci}. Give it once."


def _name_problems(config: Config, host: Observed) -> Iterator[Problem]:
    if (switch := host.switch) is None:
        return
    taken = host.inventory.link.keys() - {link.name for link in abandoned(host) if link.kind == "openvswitch"}
    for index, bridge in enumerate(config.bridges):
        where, present = f"bridge[{index}].name", switch.bridge.get(bridge.name)
        if present and present.datapath_type not in ("", "system"):
            yield where, f"{bridge.name} uses the {present.datapath_type} datapath. tc offload needs the kernel's."
        elif not present and bridge.external:
            yield where, f"{bridge.name} is external, and doesn't exist. Start the tool that owns it first."
        elif not present and (bridge.name in taken or bridge.name in switch.interface):
            yield where, f"{bridge.name} exists and is not an Open vSwitch bridge. Choose another name."
    for index, tunnel in enumerate(config.tunnels):
        if tunnel.name in host.inventory.link:
            yield f"tunnel[{index}].name", f"a device named {tunnel.name} exists. Choose another name."
