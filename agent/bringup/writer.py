"""The real host, as a run sees it: each setting's writer."""

import errno
import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from agent.bringup.observe import Observed, observe_host
from agent.bringup.settings import ESWITCH_FIELDS, QUEUE_FIELDS, Kind, State, link_of, nic_of, vf_of
from offload_checks.tc import sweep
from ovs_flows import changes, service
from ovs_flows.changes import BridgeSpec, Changes, PortSpec
from ovs_flows.model import DATAPATH
from store import journal
from store.journal import Journal, Key
from switchdev import eswitch, ethtool, inventory, links, pci, udev
from switchdev.drivers import driver_of
from switchdev.errors import HostError
from switchdev.model import Link, Nic

T = TypeVar("T")

# Rules keep the eswitch busy until Open vSwitch has expired them, 10 s after their last packet by default.
BUSY_SECONDS = 20
# Without debugfs nothing shows that the LAG has formed, and binding a VF too soon stops it for good.
BLIND_LAG_SECONDS = 3
# A VF's driver spends most of its probe waiting for the firmware, which serves several functions at once.
VFS_AT_ONCE = 8
MAKES_DEVICES = (Kind.VF_COUNT, Kind.ESWITCH_MODE, Kind.VF_DRIVER, Kind.BOND)


class Machine:
    def __init__(self) -> None:
        self._unsettled = False

    def observe(self, with_switch: bool) -> Observed:
        if self._unsettled:
            udev.settle()
            self._unsettled = False
        return observe_host(with_switch)

    def save(self, entries: Journal) -> None:
        journal.save(entries)

    def clock(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def side_by_side(self, writes: Sequence[Callable[[], None]]) -> None:
        """After a failure or an interrupt no more are started, and those under way are waited for."""
        pool = ThreadPoolExecutor(VFS_AT_ONCE)
        try:
            for future in [pool.submit(write) for write in writes]:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def commit(self, host: Observed, settings: Sequence[tuple[Key, State]]) -> None:
        """Write database settings, in one transaction."""
        wanted = Changes()
        for key, value in settings:
            if key.kind == Kind.OVS_OPTION:
                wanted.options[key.item or ""] = value if isinstance(value, str) else None
            elif key.kind == Kind.BRIDGE:
                wanted.bridges[key.name or ""] = value if isinstance(value, BridgeSpec) else None
            else:
                wanted.ports[key.name or ""] = value if isinstance(value, PortSpec) else None
        changes.commit(_needed(host.switch), wanted)
        _announce_members(host, wanted.ports)

    def write(self, host: Observed, key: Key, value: State) -> None:
        self._unsettled |= key.kind in MAKES_DEVICES
        match key.kind:
            case Kind.OVS_PURGE:
                service.purge_flows()
            case Kind.OVS_RESTART:
                service.restart()
                _announce_members(host, _needed(host.switch).port)
            case Kind.TC_SWEEP:
                _sweep(host, key.item or "")
            case Kind.LAG_WAIT if _needed(nic_of(host, key)).lag_state == "unsupported":
                raise HostError(driver_of(nic_of(host, key)).no_lag.rstrip("."), errno.EOPNOTSUPP)
            case Kind.BOND_WAIT | Kind.LAG_WAIT:
                pass
            case Kind.BOND if value:
                links.add_bond(key.name or "", str(value))
            case Kind.VF_DRIVER:
                (pci.bind if value else pci.unbind)(_needed(vf_of(host, key)).pci)
            case _ if key.role or key.name:
                _write_link(host, _needed(link_of(host, key)), key, value)
            case _:
                _write_nic(host, _needed(nic_of(host, key)), key, value)

    def allow_for_lag(self, host: Observed, key: Key) -> None:
        if _needed(nic_of(host, key)).lag_state is None:
            time.sleep(BLIND_LAG_SECONDS)


def _announce_members(host: Observed, ports: Container[str]) -> None:
    """Open vSwitch gives a bond's member the shared tc block only on a link event, which a standby member lacks."""
    for link in host.inventory.links:
        if link.master and link.master in ports and link.name in host.inventory.eswitch_ports:
            links.announce(link)


def _write_link(host: Observed, link: Link, key: Key, value: State) -> None:
    match key.kind:
        case Kind.TC_OFFLOAD:
            ethtool.set_tc_offload(link.name, bool(value))
        case kind if kind in QUEUE_FIELDS and isinstance(value, int):
            ethtool.set_queues(link.name, QUEUE_FIELDS[kind], value)
        case Kind.MTU if isinstance(value, int):
            links.set_mtu(link, value)
        case Kind.LINK_UP:
            links.set_up(link, bool(value))
        case Kind.ADDRESS:
            links.set_address(link, key.item or "", bool(value))
        case Kind.IPV6:
            links.set_ipv6(link, bool(value))
        case Kind.BOND:
            links.delete(link)
        case Kind.BOND_MEMBER:
            links.set_master(link, _needed(host.inventory.link.get(str(value))) if value else None)


def _write_nic(host: Observed, nic: Nic, key: Key, value: State) -> None:
    match key.kind:
        case Kind.AUTOPROBE:
            pci.set_autoprobe(nic.pci, bool(value))
        case Kind.VF_COUNT if isinstance(value, int):
            pci.set_vf_count(nic.pci, value)
            _keep_switchdev(nic, value)
        case Kind.VF_MAC:
            links.set_vf_mac(_needed(host.inventory.link.get(nic.uplink or "")), _needed(key.vf), str(value))
        case Kind.PARAM if isinstance(value, bool | int | str):
            eswitch.set_param(nic, key.item or "", value)
        case Kind.ENCAP_MODE if nic.switchdev:
            _set_encap_with_ports_down(host, nic, str(value))
        case _:
            _when_idle(lambda: eswitch.set_field(nic, ESWITCH_FIELDS[key.kind], str(value)))


def _set_encap_with_ports_down(host: Observed, nic: Nic, mode: str) -> None:
    """For Linux 5.10, which forgets what was set in legacy mode.

    The driver replaces its slow-path table. Each port that is up has rules in the old one, which then stays in
    the packets' way for good. The ports were made a moment ago, but a network manager may have raised them.
    """
    names = (nic.uplink, *(vf.representor for vf in nic.vfs))
    with ExitStack() as raised_again:
        for link in (link for link in host.inventory.links if link.name in names and link.up):
            raised_again.callback(links.set_up, link, True)
            links.set_up(link, False)
        eswitch.set_field(nic, "encap_mode", mode)


def _keep_switchdev(before: Nic, count: int) -> None:
    """Some drivers fall back to legacy mode on the way through zero VFs. The plan allows for an older mlx5 itself."""
    if before.switchdev and count:
        now = next((nic for nic in inventory.observe().nics if nic.pci == before.pci), None)
        if now and now.eswitch and not now.switchdev:
            eswitch.set_field(now, "mode", "switchdev")


def _when_idle(write: Callable[[], None]) -> None:
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            return write()
        except HostError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
        time.sleep(1)


def _sweep(host: Observed, name: str) -> None:
    link, switch = host.inventory.link.get(name), _needed(host.switch)
    # It may have been given back to a switch that offloads since the sweep was planned.
    if link and not (switch.hw_offload and (name in switch.interface or link.master == DATAPATH)):
        sweep.delete_ovs_filters(link)


def _needed(found: T | None) -> T:
    if found is None:
        raise HostError("its device has vanished", errno.ENODEV)
    return found
