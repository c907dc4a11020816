"""Reads port counters. It needs neither OVS nor a flow dump, so it can run far more often than a scan."""

from __future__ import annotations

import errno
import struct
import time
from collections.abc import Mapping
from dataclasses import replace

from offload_checks.model.host import HostState
from offload_checks.model.sample import Counters, PortCounters, Role
from ovs_flows.model import DATAPATH, TUNNEL_TYPES
from switchdev import ethtool, netlink
from switchdev.drivers import driver_of
from switchdev.drivers.default import Reading
from switchdev.errors import HostError
from switchdev.model import LinkStatistics, Nic

_GETSTATS = 94
_STATS_MESSAGE = struct.Struct("=B3xiI")  # family, ifindex, which groups
_LINK_64, _OFFLOAD_XSTATS, _CPU_HIT = 1, 4, 1
_LINK_STATS = struct.Struct("=4Q8xQ8xQ56xQ")  # LinkStatistics' fields within rtnl_link_stats64
_TUNNEL_KINDS = TUNNEL_TYPES | {"gretap", "ip6gretap"}
_STACKED_KINDS = ("bond", "team", "vlan")


def port_roles(host: HostState) -> dict[str, Role]:
    """Every port of an eswitch in switchdev mode, and every device in OVS."""
    if host.inventory is None:
        return {}
    inventory = host.inventory
    uplinks = {nic.uplink for nic in inventory.nics}
    switch_ids = {nic.switch_id for nic in inventory.nics if nic.switchdev and nic.switch_id}
    on_eswitch = {name for name, port in inventory.eswitch_ports.items() if port.nic.switchdev}
    in_ovs = host.datapath_port.keys() | (host.switch.interface.keys() if host.switch else set())
    stacked = {link.name for link in inventory.links if link.kind in _STACKED_KINDS and link.name in in_ovs}
    in_ovs |= {link.name for link in inventory.links if link.master in stacked and link.name in uplinks}
    roles: dict[str, Role] = {}
    for link in inventory.links:
        # A representor counts even if inhw doesn't know its kind of port name.
        has_eswitch = link.name in on_eswitch or (link.kind is None and link.switch_id in switch_ids)
        if link.name == DATAPATH or not (has_eswitch or link.name in in_ovs):
            continue
        if link.name in uplinks:
            roles[link.name] = "uplink"
        elif has_eswitch:
            roles[link.name] = "representor"
        elif link.kind == "openvswitch":
            roles[link.name] = "internal"
        elif link.kind in _TUNNEL_KINDS:
            roles[link.name] = "tunnel"
        else:
            roles[link.name] = "stacked" if link.name in stacked else "software"
    return roles


def read_counters(host: HostState) -> Counters:
    """The ports are those of `host`, which may be old: one that has vanished is left out. Raises HostError."""
    if host.inventory is None:
        return Counters(time.monotonic())
    inventory = host.inventory
    start = time.monotonic()
    links = _link_statistics()
    switchdev = [nic for nic in inventory.nics if nic.switchdev]
    nics = {name: port.nic for name, port in inventory.eswitch_ports.items() if port.nic.switchdev}
    ports = {}
    for name, role in port_roles(host).items():
        link = inventory.link[name]
        if link.index not in links:
            continue
        nic = nics.get(name)
        if nic is None and role == "representor":
            nic = next(each for each in switchdev if each.switch_id == link.switch_id)
        statistics = _driver_statistics(name) if nic else {}
        if statistics is not None:
            ports[name] = port_counters(role, link.index, *links[link.index], statistics, nic)
    end = time.monotonic()
    return Counters(end, ports, end - start)


def port_counters(
    role: Role,
    index: int,
    link: LinkStatistics,
    cpu_hit: LinkStatistics | None,
    statistics: Mapping[str, int],
    nic: Nic | None,
) -> PortCounters:
    """`statistics` are ethtool's. `nic` is None for a port that is on no eswitch."""
    driver = driver_of(nic)
    if nic:
        total, cpu_hit = driver.count(Reading(role == "uplink", link, cpu_hit, statistics))
    else:
        # What the host sends on an internal port is what enters the switch.
        total = cpu_hit = link.reversed() if role == "internal" else link
    shown = total or link
    port = PortCounters(role, index, shown.rx_packets, shown.rx_bytes, shown.tx_packets)
    port = replace(port, tx_dropped=link.tx_dropped, tx_errors=link.tx_errors)
    port = replace(port, has_totals=total is not None, counts_flows=driver.counts_flows)
    # On a representor these count what the VF itself had no room for, which is traffic leaving the switch.
    if nic and role == "uplink":
        port = replace(port, rx_dropped=statistics.get("rx_out_of_buffer", link.rx_missed))
    if cpu_hit is None:
        return port
    return replace(
        port, cpu_rx_packets=cpu_hit.rx_packets, cpu_rx_bytes=cpu_hit.rx_bytes, cpu_tx_packets=cpu_hit.tx_packets
    )


def _driver_statistics(name: str) -> dict[str, int] | None:
    try:
        return ethtool.statistics(name)
    except HostError as error:
        if error.errno == errno.ENODEV:
            return None
        if error.errno == errno.EOPNOTSUPP:
            return {}
        raise


def _link_statistics() -> dict[int, tuple[LinkStatistics, LinkStatistics | None]]:
    """Each link's totals and, where its driver tells, its slow path."""
    request = _STATS_MESSAGE.pack(0, 0, 1 << _LINK_64 - 1 | 1 << _OFFLOAD_XSTATS - 1)
    links = {}
    try:
        for message in netlink.replies(netlink.ROUTE, _GETSTATS, request):
            groups = netlink.attributes(message, _STATS_MESSAGE.size)
            cpu_hit = netlink.attributes(groups.get(_OFFLOAD_XSTATS, b"")).get(_CPU_HIT)
            if _LINK_64 in groups:
                index = _STATS_MESSAGE.unpack_from(message)[1]
                links[index] = _unpack(groups[_LINK_64]), _unpack(cpu_hit) if cpu_hit else None
    except OSError as error:
        raise HostError(f"could not read link statistics: {error.strerror}. Try `ip stats`.", error.errno) from error
    return links


def _unpack(payload: bytes) -> LinkStatistics:
    return LinkStatistics(*_LINK_STATS.unpack_from(payload))
