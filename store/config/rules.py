"""Checks that span several config values. A required value that failed its own check is None here."""

from collections.abc import Hashable, Iterable, Iterator
from ipaddress import ip_address, ip_interface, ip_network

from store.config import function_names, values
from store.config.model import BondConfig, Config, NicConfig, TunnelConfig, UplinkConfig

Problem = tuple[str, str]  # the key, and what is wrong with it

KEY_BITS = {"vxlan": 24, "geneve": 24, "gre": 32}
DEFAULT_PORTS = {"vxlan": 4789, "geneve": 6081}
VF_KEYS = ("bridge", "vf_mtu", "vm_pool", "vf")


def check(config: Config) -> Iterator[Problem]:
    yield from _duplicates(config)
    yield from _bridge_references(config)
    for index, nic in enumerate(config.nics):
        yield from _nic(f"nic[{index}]", nic)
        yield from _functions(f"nic[{index}]", nic)
        yield from endpoint_problems(f"nic[{index}]", nic)
    for index, bond in enumerate(config.bonds):
        yield from _bond(f"bond[{index}]", bond)
        yield from endpoint_problems(f"bond[{index}]", bond)
    for index, tunnel in enumerate(config.tunnels):
        yield from _tunnel(f"tunnel[{index}]", tunnel)
    for index, entry in enumerate(config.accepted):
        if entry.ports == ():
            yield f"accept[{index}].ports", "it is empty. List the ports, or leave the key out for all of them."
    if bool(config.metrics.tls_cert) != bool(config.metrics.tls_key):
        missing = "tls_key" if config.metrics.tls_cert else "tls_cert"
        yield f"metrics.{missing}", "missing. TLS needs both tls_cert and tls_key."


def repeats(entries: Iterable[tuple[str, Hashable]], advice: str) -> Iterator[Problem]:
    first: dict[Hashable, str] = {}
    for where, value in entries:
        if value is not None and first.setdefault(value, where) != where:
            yield where, f"the same as {first[value]}. {advice}"


def destination(address: str, to: str) -> str:
    """A default route is of the same family as the endpoint's address."""
    return to if to != "default" else "0.0.0.0/0" if ip_interface(address).version == 4 else "::/0"


def _duplicates(config: Config) -> Iterator[Problem]:
    names = [(f"bridge[{index}].name", bridge.name) for index, bridge in enumerate(config.bridges)]
    names += [(f"bond[{index}].name", bond.name) for index, bond in enumerate(config.bonds)]
    names += [(f"tunnel[{index}].name", tunnel.name) for index, tunnel in enumerate(config.tunnels)]
    nics = [(f"nic[{index}]", nic) for index, nic in enumerate(config.nics)]
    uplinks: list[tuple[str, UplinkConfig]] = [*nics, *((f"bond[{n}]", bond) for n, bond in enumerate(config.bonds))]
    names += [(f"{where}.vlan_device", uplink.vlan_device) for where, uplink in uplinks if uplink.vlan_device]
    yield from repeats(names, "Give each bridge, bond, tunnel and VLAN device a name of its own.")
    yield from repeats(((f"{where}.device", nic.device) for where, nic in nics), "List each NIC once.")
    macs = ((f"{where}.vf[{index}].mac", vf.mac) for where, nic in nics for index, vf in enumerate(nic.vf))
    yield from repeats(macs, "Give each VF a MAC of its own.")
    addresses = [(f"{where}.address", uplink.address) for where, uplink in uplinks]
    yield from repeats(addresses, "Give each uplink an address of its own.")
    routes = (
        (f"{where}.route[{index}]", (destination(uplink.address, route.to), route.metric or 0))
        for where, uplink in uplinks
        for index, route in enumerate(uplink.route)
        if uplink.address and route.to
    )
    yield from repeats(routes, "Give routes to one network different metrics.")
    ends = (
        (f"tunnel[{index}]", (t.type, t.remote_ip, t.local_ip, t.key or 0, t.dst_port or DEFAULT_PORTS.get(t.type)))
        for index, t in enumerate(config.tunnels)
        if t.type and t.remote_ip
    )
    yield from repeats(ends, "Open vSwitch can't tell two tunnels apart unless their remote_ip or key differ.")


def _bridge_references(config: Config) -> Iterator[Problem]:
    references: list[tuple[str, str | None]] = []
    for index, nic in enumerate(config.nics):
        references += [(f"nic[{index}].bridge", nic.bridge), (f"nic[{index}].uplink_bridge", nic.uplink_bridge)]
        references += [(f"nic[{index}].vf[{place}].bridge", vf.bridge) for place, vf in enumerate(nic.vf)]
        references += [(f"nic[{index}].function[{n}].bridge", table.bridge) for n, table in enumerate(nic.function)]
    references += [(f"bond[{index}].uplink_bridge", bond.uplink_bridge) for index, bond in enumerate(config.bonds)]
    references += [(f"tunnel[{index}].bridge", tunnel.bridge) for index, tunnel in enumerate(config.tunnels)]
    known = [bridge.name for bridge in config.bridges if bridge.name]
    for where, name in references:
        if name and name not in known:
            hint = values.suggest(name, known, f'Add [[bridge]] with name = "{name}".')
            yield where, f"no [[bridge]] is named {name!r}. {hint}"


def _nic(where: str, nic: NicConfig) -> Iterator[Problem]:
    if "flow_steering_mode" in nic.params:
        yield f"{where}.params.flow_steering_mode", "this parameter has a key of its own. Use steering_mode."
    if nic.external_vfs:
        for key in (key for key in VF_KEYS if getattr(nic, key)):
            yield f"{where}.{key}", f"with external_vfs, inhw sets up no VF. Remove {key} or external_vfs."
        return
    pool = [(f"{where}.vm_pool[{place}]", index) for place, index in enumerate(nic.vm_pool)]
    listed = [(f"{where}.vf[{place}].index", vf.index) for place, vf in enumerate(nic.vf)]
    yield from repeats([*pool, *listed], "List each VF once: either in vm_pool or as a [[nic.vf]].")
    for key, index in (*pool, *listed):
        if None not in (index, nic.vfs) and index >= nic.vfs:
            yield key, f"there is no VF {index}: vfs = {nic.vfs}, and they count from 0. Lower it, or raise vfs."
    for place, vf in enumerate(nic.vf):
        key = f"{where}.vf[{place}]"
        if vf.vlan and vf.trunks:
            yield f"{key}.trunks", "a port is either in one VLAN or a trunk. Remove vlan or trunks."
        if (vf.vlan or vf.trunks) and not (vf.bridge or nic.bridge):
            yield f"{key}.bridge", "missing. VLANs are tagged on a bridge: set bridge here or on the NIC."
        elif vf.external_ids and not (vf.bridge or nic.bridge):
            yield f"{key}.bridge", "missing. Only a bridge's port has external_ids: set bridge here or on the NIC."
        if vf.max_tx_rate and (vf.min_tx_rate or 0) > vf.max_tx_rate:
            yield f"{key}.min_tx_rate", f"{vf.min_tx_rate} is above max_tx_rate, {vf.max_tx_rate}. Lower it."


def _functions(where: str, nic: NicConfig) -> Iterator[Problem]:
    first: dict[str, str] = {}
    for place, table in enumerate(nic.function):
        key = f"{where}.function[{place}]"
        if table.names == ():
            yield f"{key}.names", f"it is empty. {function_names.EXAMPLES}"
        for number, listed in enumerate(table.names or ()):
            here = f"{key}.names[{number}]"
            if twice := [name for name in function_names.expand([listed]) if first.setdefault(name, here) != here]:
                yield here, f"{twice[0]} is also in {first[twice[0]]}. List each function once."
        if table.vlan and table.trunks:
            yield f"{key}.trunks", "a port is either in one VLAN or a trunk. Remove vlan or trunks."
        if (table.vlan or table.trunks or table.external_ids) and not table.bridge:
            yield f"{key}.bridge", "missing. vlan, trunks and external_ids are a port's: give its bridge."


def endpoint_problems(where: str, uplink: UplinkConfig) -> Iterator[Problem]:
    if uplink.vlan_device and not uplink.vlan:
        yield f"{where}.vlan", "missing. vlan_device names the device of a VLAN: give its id, or remove vlan_device."
    if not uplink.address:
        if uplink.vlan or uplink.route:
            yield f"{where}.address", "missing. vlan and route belong to the tunnel endpoint: give its address."
        return
    if uplink.route and not uplink.link_up:
        yield f"{where}.link_up", "a route needs a link that is up. Remove link_up or the routes."
    endpoint = ip_interface(uplink.address)
    for place, route in enumerate(uplink.route):
        key, via = f"{where}.route[{place}]", ip_address(route.via) if route.via else None
        network = ip_network(destination(uplink.address, route.to)) if route.to else None
        if network and network.version != endpoint.version:
            yield f"{key}.to", f"it is IPv{network.version}, but address is IPv{endpoint.version}. Use one family."
        elif network == endpoint.network:
            yield f"{key}.to", "this is the endpoint's own network, which needs no route. Remove the route."
        if via == endpoint.ip:
            yield f"{key}.via", "this is the endpoint's own address. Give the router's, or leave via out."
        elif via and via not in endpoint.network and not (via.version == endpoint.version == 6 and via.is_link_local):
            yield f"{key}.via", f"{via} is not in {endpoint.network}. Give a router on the endpoint's own network."


def _bond(where: str, bond: BondConfig) -> Iterator[Problem]:
    if bond.members is not None and len(set(bond.members)) < 2:
        yield f"{where}.members", "a bond needs all ports of one card. List at least two."
    if not bond.external and not bond.mode:
        modes = ", ".join(values.OFFLOADED_BOND_MODES)
        yield f"{where}.mode", f"missing. Use one of {modes}, or set external = true if another tool builds the bond."


def _tunnel(where: str, tunnel: TunnelConfig) -> Iterator[Problem]:
    bits = KEY_BITS.get(tunnel.type, 32)
    if isinstance(tunnel.key, int) and not 0 <= tunnel.key < 1 << bits:
        yield f"{where}.key", f"{tunnel.key} doesn't fit this tunnel's {bits} bits. Use 0 to {(1 << bits) - 1}."
    if tunnel.type == "gre" and tunnel.dst_port:
        yield f"{where}.dst_port", "GRE has no port. Remove dst_port."
    ends = [ip_address(end) for end in (tunnel.local_ip, tunnel.remote_ip) if end and end != "flow"]
    if len(ends) == 2 and ends[0].version != ends[1].version:
        yield f"{where}.local_ip", "one end is IPv4 and the other IPv6. Use the family of remote_ip."
    if tunnel.local_ip == "flow" and tunnel.remote_ip not in (None, "flow"):
        yield f"{where}.local_ip", '"flow" needs remote_ip = "flow" too. Give an address, or leave it out.'
