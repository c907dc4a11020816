"""Takes a sample of the host. A source that fails is recorded, and never hides the others."""

from __future__ import annotations

import contextlib
import ipaddress
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from msgspec import structs

from offload_checks.collect.aggregate import IN_OVS, AggregatedSample, History
from offload_checks.collect.counters import read_counters
from offload_checks.collect.from_ovs import reconcile, with_datapath_flows
from offload_checks.collect.from_tc import EXACT_DATAPATH_FLOWS, EXACT_FILTERS, Filters, checksummed_actions, outlined
from offload_checks.collect.refreshes import await_refreshes, read_dated
from offload_checks.collect.sources.conntrack import read_conntrack
from offload_checks.collect.sources.eswitch_log import read_leaked_tables
from offload_checks.collect.sources.kernel import read_cpus, read_kernel
from offload_checks.collect.sources.udp_tunnels import read_udp_tunnel_ports
from offload_checks.collect.sources.vswitchd import Vswitchd
from offload_checks.model.census import Census
from offload_checks.model.flows import Flow
from offload_checks.model.host import DatapathPort, HostState, Kernel, Qdisc, Upcalls
from offload_checks.model.policer import Policer
from offload_checks.model.sample import Counters, Hook, Reading, Sample, Source
from offload_checks.tc.dump import read_filters, read_qdiscs
from offload_checks.tc.hooks import find_hooks
from offload_checks.tc.table import Table, grouped
from ovs_flows import appctl
from ovs_flows.database import read_switch
from ovs_flows.errors import OvsError
from ovs_flows.model import GRE_TYPES, TUNNEL_TYPES, Switch
from ovs_flows.version import with_running_version
from switchdev.drivers import can_lose_slow_path
from switchdev.errors import HostError
from switchdev.inventory import observe
from switchdev.model import Inventory
from switchdev.routes import routes_to

SMALL_HOST = 2000  # filters, and flows of the datapath; up to here OVS is asked for the text of each
TIMEOUT = 10.0  # seconds for a request to OVS
_PEER_LIMIT = 1024

T = TypeVar("T")


def take_sample(
    previous: Sample | None = None,
    *,
    timeout: float = TIMEOUT,
    all_text: bool = False,
    all_actions: bool = False,
    tunnels: bool = False,
    aggregate: bool = True,
    retry: bool = True,
    dated: bool = True,
    read_inventory: Callable[[], Inventory] | None = None,
) -> Sample:
    """`timeout` bounds each request to OVS.

    With `retry` off, a source that timed out in `previous` is not waited for again.
    Above SMALL_HOST filters, only flows that need a diagnosis get their match and actions, unless `all_text` is set.
    All get their actions with `all_actions` or where a tunnel's errors need that, and with `tunnels` also where only
    its warnings do.
    With `aggregate`, filters that share a verdict may come as one flow. `previous` must have been taken the same way.
    Rates need both samples `dated`. The later one then waits, if it must, for the driver to refresh its counters.
    """
    earlier = previous.sources if previous and not retry else {}
    hung = {name: source.error for name, source in earlier.items() if source.error and source.seconds >= timeout}
    scan = _Scan(timeout, hung, previous, aggregate)
    inventory = scan.read("inventory", read_inventory or observe)
    switch = scan.read("ovsdb", lambda: read_switch(timeout=timeout))
    scan.read("datapath", scan.read_datapath)
    switch = switch and with_running_version(switch, scan.version)
    host = HostState(inventory, switch, datapath_ports=scan.ports)

    if previous:
        with contextlib.suppress(HostError):  # the dump reports what is wrong with tc
            await_refreshes(previous.readings)
    # The ratio compares port counters with tc's, so nothing slow comes between the two.
    counters = scan.read("counters", lambda: read_counters(host)) or Counters(time.monotonic())
    cpus = scan.read("cpus", read_cpus) or ()
    clock = time.monotonic()
    scan.read("tc", lambda: scan.read_tc(dated))
    offloading = switch is None or switch.hw_offload or bool(scan.upcalls and scan.upcalls.tc_flows)
    if "datapath" in scan.failures:
        scan.fail("datapath_flows", scan.failures["datapath"])
    else:
        scan.read("datapath_flows", lambda: scan.read_datapath_flows(offloading, all_text, all_actions))
    host = replace(host, kernel=scan.read("kernel", read_kernel) or Kernel(), datapath_ports=scan.ports)
    devices = [port for port in scan.ports or () if port.type in TUNNEL_TYPES]
    scan.describe_the_rest(read_all=all_actions or any(tunnels or scan.hides_faults(each, host) for each in devices))

    at_risk = inventory is not None and any(map(can_lose_slow_path, inventory.nics))
    leaked_tables = scan.read("kernel_log", lambda: read_leaked_tables() if at_risk else ()) or ()
    host, census = _with_surroundings(scan, host)
    host = replace(
        host,
        qdiscs=scan.qdiscs,
        policers=scan.policers,
        upcalls=scan.upcalls,
        cpus=cpus,
        vswitchd_pid=scan.pid,
        failures=scan.failures,
    )
    sample = Sample(host, scan.flows, counters, scan.sources, time.time(), clock, scan.vswitchd.skipped_lines)
    sample = replace(sample, readings=scan.readings, datapath_clock=scan.datapath_clock, leaked_tables=leaked_tables)
    sample = replace(sample, census=census)
    if not aggregate:
        return sample
    return AggregatedSample(**vars(sample), tables=scan.tables | scan.datapath, recalled=scan.history.recalled)


def attempt(source: str, reader: Callable[[], T]) -> tuple[T | None, Source]:
    start = time.monotonic()
    try:
        return reader(), Source(time.monotonic() - start)
    except (HostError, OvsError) as error:
        message = str(error)
    except OSError as error:
        message = f"could not read {error.filename or source}: {error.strerror}"
    return None, Source(time.monotonic() - start, message)


def eswitch_failure(inventory: Inventory | None) -> str | None:
    """An inventory that lacks a NIC's eswitch has been read, and still counts as a source that failed."""
    failed = (nic for nic in reversed((inventory or Inventory()).nics) if nic.eswitch_error)
    return next((f"{nic.pci}: could not read its eswitch: {nic.eswitch_error}" for nic in failed), None)


class _Scan:
    """What has been read so far. It is kept here so that a source that fails half-way leaves its first half."""

    def __init__(self, timeout: float, given_up: dict[str, str], previous: Sample | None, aggregate: bool) -> None:
        self._given_up, self._aggregate = given_up, aggregate
        self._hooks: list[Hook] = []
        self._undescribed: dict[Hook, list[Table]] = {}
        self._in_ovs: list[Flow] = []
        self.tables: dict[Hook, list[Table]] = {}
        self.datapath: dict[Hook, list[Table]] = {}
        self.history = History(previous)
        self.vswitchd = Vswitchd(timeout)
        self.sources: dict[str, Source] = {}
        self.failures: dict[str, str] = {}
        self.pid: int | None = None
        self.version = ""
        self.ports: tuple[DatapathPort, ...] | None = None
        self.upcalls: Upcalls | None = None
        self.qdiscs: dict[str, Qdisc] | None = None
        self.policers: tuple[Policer, ...] = ()
        self.flows: list[Flow] = []
        self.readings: tuple[Reading, ...] = ()
        self.datapath_clock: float | None = None

    def read(self, source: str, reader: Callable[[], T]) -> T | None:
        if source in self._given_up:
            self.fail(source, self._given_up[source])
            return None
        value, read = attempt(source, reader)
        self.sources[source] = read
        if read.error is not None:
            self.failures[source] = read.error
        return value

    def fail(self, source: str, message: str, seconds: float = 0.0) -> None:
        self.sources[source] = Source(seconds, message)
        self.failures[source] = message

    def read_datapath(self) -> None:
        self.ports = self.vswitchd.ports()
        self.upcalls = self.vswitchd.upcalls()
        self.version = self.vswitchd.version()
        self.pid = appctl.vswitchd_pid()

    def read_tc(self, dated: bool) -> None:
        self.qdiscs, indexes = read_qdiscs()
        self._hooks = find_hooks(self.qdiscs, indexes, {port.name for port in self.ports or ()})
        errors = []
        for hook in self._hooks:
            try:
                if dated:
                    filters, reading = read_dated(hook)
                    self.readings += (reading,)
                else:
                    filters = read_filters(hook)
                self.tables[hook] = self._undescribed[hook] = filters.tables
                self.policers += tuple(sorted(filters.policers, key=lambda policer: policer.priority))
            except HostError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def read_datapath_flows(self, offloading: bool, all_text: bool, all_actions: bool) -> None:
        # A port that joined or left during the dump has no orphans yet.
        earlier, self.ports = self.ports or (), self.vswitchd.ports()
        names = self._owned({port.name for port in (*earlier, *self.ports)})
        owned = [hook for hook in self.tables if hook.port in names]
        self._disown(self.tables.keys() - owned)
        if not self.ports:
            return
        filters = sum(len(table) for hook in owned for table in self.tables[hook])
        expected = filters + (self.upcalls.flows if self.upcalls else 0)
        self.datapath_clock = time.monotonic()
        if all_text or not self._read_from_kernel(EXACT_DATAPATH_FLOWS if all_actions else EXACT_FILTERS):
            in_ovs = self.vswitchd.dump("ovs", expected)
            self._in_ovs = outlined(in_ovs, self.history) if self._aggregate else list(in_ovs)
            self.history.recall(IN_OVS, self._in_ovs)
        if not offloading and not list(self.vswitchd.dump("tc", expected)):
            self._disown(owned)
        elif all_text or not offloading or self._is_small(filters):
            self._describe_through_ovs(owned, expected)
        if self.vswitchd.skipped_lines:
            raise OvsError(
                f"{self.vswitchd.skipped_lines} lines of OVS's flow dump could not be read. "
                "Save `ovs-appctl dpctl/dump-flows -m` and report this as a bug in inhw."
            )

    def _read_from_kernel(self, most_exact: int) -> bool:
        """Whether the datapath's flows were many, and could be read without OVS. Otherwise OVS is asked for all."""
        if not (self._aggregate and self.upcalls and self.upcalls.flows - (self.upcalls.tc_flows or 0) > SMALL_HOST):
            return False
        from offload_checks.collect.from_datapath import read_datapath
        from offload_checks.datapath.values import Unreadable

        try:
            table, self._in_ovs = read_datapath(self.ports or (), self.history, most_exact)
        except (OSError, Unreadable):
            return False
        self.datapath = {IN_OVS: [table]}
        return True

    def describe_the_rest(self, read_all: bool) -> None:
        """The filters that OVS was not asked about, or could not be."""
        start, filters = time.monotonic(), Filters(self.history, self._aggregate, read_all)
        in_ovs = grouped((flow.in_port for flow in self._in_ovs), self._in_ovs)
        for hook, tables in self._undescribed.items():
            filters.add(hook, tables, in_ovs.get(hook.port, ()))
        self.flows = with_datapath_flows(self.flows + filters.finish(), self._in_ovs)
        seconds = self.sources["tc"].seconds + time.monotonic() - start
        if error := self.failures.get("tc") or next(map(str, filters.errors), None):
            self.fail("tc", error, seconds)
        else:
            self.sources["tc"] = Source(seconds)

    def hides_faults(self, tunnel: DatapathPort, host: HostState) -> bool:
        """Whether healthy filters may hold the only evidence against this tunnel device. See doctor/tunnels.py."""
        tables = (table for hook, each in self.tables.items() if hook.port == tunnel.name for table in each)
        inbound = {table.like.place for table in tables}
        inbound.update(flow.place for flow in self._in_ovs if flow.in_port == tunnel.name)
        interfaces = host.switch.interface.values() if host.switch else ()
        return (
            inbound == {"software"}
            or tunnel.type in GRE_TYPES
            or "openvswitch" in host.kernel.out_of_tree
            or any(each.options.get("remote_ip") == "flow" for *_, each in interfaces)
        )

    def _is_small(self, filters: int) -> bool:
        if "tc" in self.failures:  # OVS may know of filters that we could not read
            return max(filters, (self.upcalls and self.upcalls.tc_flows) or 0) <= SMALL_HOST
        return 0 < filters <= SMALL_HOST

    def _disown(self, hooks: Iterable[Hook]) -> None:
        for hook in hooks:
            self._undescribed[hook] = [table.having(orphaned=True) for table in self.tables[hook]]

    def _describe_through_ovs(self, hooks: list[Hook], expected: int) -> None:
        filters = {hook: [flow for table in self.tables[hook] for flow in table.flows()] for hook in hooks}
        every = [flow for flows in filters.values() for flow in flows]
        self.flows = reconcile(every, lambda: list(self.vswitchd.dump("tc", expected)), self._dump_again)
        for hook, flows in filters.items():
            del self._undescribed[hook]
            self.history.recall(hook, flows)
        self._show_gre_checksums()

    def _owned(self, ports: set[str]) -> set[str | None]:
        """OVS owns a shared block when it has any of the block's devices."""
        blocks = {qdisc.ingress_block for name, qdisc in (self.qdiscs or {}).items() if name in ports}
        return {*ports, *(hook.port for hook in self._hooks if hook.block and hook.block in blocks)}

    def _hooks_of(self, flows: Iterable[Flow]) -> list[Hook]:
        places = {(flow.in_port, flow.egress) for flow in flows}
        return [hook for hook in self._hooks if (hook.port, hook.egress) in places]

    def _dump_again(self, flows: list[Flow]) -> list[Flow]:
        return [flow for hook in self._hooks_of(flows) for flow in read_filters(hook).flows]

    def _show_gre_checksums(self) -> None:
        """tc adds a checksum unless it is told not to. An old OVS neither tells it nor prints the checksum."""
        devices = [port.name for port in self.ports or () if port.type in GRE_TYPES]
        hooks = self._hooks_of(flow for name in devices for flow in self.flows if flow.is_read and flow.sends_to(name))
        found = dict(each for hook in hooks for each in checksummed_actions(hook, self.tables.get(hook, ())))
        self.flows = [
            structs.replace(flow, actions=found[flow.ufid]) if flow.ufid in found else flow for flow in self.flows
        ]


def _with_surroundings(scan: _Scan, host: HostState) -> tuple[HostState, Census | None]:
    inventory = host.inventory or Inventory()
    if error := eswitch_failure(inventory):
        scan.fail("inventory", error)
    nics = [nic for nic in inventory.nics if nic.eswitch]
    uplinks = [inventory.link[nic.uplink] for nic in nics if nic.uplink in inventory.link]
    read = {flow.actions: flow for flow in scan.flows if flow.is_read}.values()
    peers = list(_tunnel_peers(host.switch or Switch(), read))[:_PEER_LIMIT]
    tracked = any(flow.uses_conntrack for flow in read)
    routes = scan.read("routes", lambda: routes_to(peers)) or {}
    udp_tunnel_ports = scan.read("udp_tunnels", lambda: read_udp_tunnel_ports(uplinks)) or {}
    conntrack, census = scan.read("conntrack", lambda: read_conntrack(nics) if tracked else None) or (None, None)
    return replace(host, routes=routes, udp_tunnel_ports=udp_tunnel_ports, conntrack=conntrack), census


def _tunnel_peers(switch: Switch, flows: Iterable[Flow]) -> Iterator[str]:
    """With remote_ip=flow, only the flows name the peers."""
    peers = dict.fromkeys(interface.options.get("remote_ip", "") for _, _, interface in switch.interface.values())
    peers.update((peer, None) for flow in flows for peer in flow.peers)
    for peer in peers:
        with contextlib.suppress(ValueError):  # such as "flow"
            ipaddress.ip_address(peer)
            yield peer
