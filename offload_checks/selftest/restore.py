"""Takes VFs over for a test, and restores them however the run ends."""

from __future__ import annotations

import os
import signal
import syslog
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType

from offload_checks.collect import extack
from offload_checks.selftest import bridge, record
from offload_checks.selftest.namespace import Namespace
from offload_checks.selftest.record import Device, Record, SavedVf
from offload_checks.tc.sweep import delete_ovs_filters
from ovs_flows.errors import OvsError
from ovs_flows.model import Switch
from store import journal
from switchdev import links, sysfs, udev
from switchdev.errors import HostError
from switchdev.iproute import route_socket
from switchdev.model import Inventory, Link, Vf

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_RETURN_SECONDS = 30


def save_vf(vf: Vf, inventory: Inventory, switch: Switch) -> SavedVf:
    netdev, representor = (
        Device(link.name, link.up, link.mtu, links.ipv6_enabled(link.name))
        for link in (inventory.link[vf.netdev or ""], inventory.link[vf.representor or ""])
    )
    if representor.name not in switch.interface:
        return SavedVf(vf.pci, vf.driver, netdev, representor)
    home, _, interface = switch.interface[representor.name]
    return SavedVf(vf.pci, vf.driver, netdev, representor, home.name, interface.ofport)


@contextmanager
def taken_over(saved_vfs: Sequence[SavedVf]) -> Iterator[list[Namespace]]:
    """Yield an empty namespace for each VF. Call it on the main thread, with the change lock held."""
    with ExitStack() as stack:
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, _end))
        namespaces = [Namespace() for _ in saved_vfs]
        for namespace in namespaces:
            stack.callback(namespace.close)
        stack.enter_context(_watched(partial(restore_vfs, namespaces)))
        try:
            record.save(Record(journal.current_boot(), tuple(saved_vfs)))
            yield namespaces
        finally:
            _ignore_signals()
            restore_vfs(namespaces)


def restore_vfs(namespaces: Sequence[Namespace] = ()) -> bool:
    """Undo what the record lists, and say whether there was one. Hold the change lock.

    Each step looks before it acts, so it is safe after a set-up or a clean-up that stopped anywhere.
    """
    if (found := record.load()) is None:
        return False
    # The VFs stop sending before their ports return to a bridge with other people's traffic.
    steps: list[Callable[[], None]] = [namespace.empty for namespace in namespaces]
    steps.append(partial(bridge.remove, found.saved_vfs))
    if found.boot_id == journal.current_boot():
        steps.append(partial(_restore_links, found.saved_vfs))
    problems = []
    for step in [*steps, extack.sweep]:
        try:
            step()
        except (HostError, OvsError) as error:
            problems.append(str(error))
    if problems:
        raise HostError("\n".join([*problems, "The test's VFs are not all back. Retry with: inhw selftest --clean"]))
    record.clear()
    return True


def _restore_links(saved_vfs: Sequence[SavedVf]) -> None:
    # A VF that someone has since unbound or passed through is theirs.
    ours = [saved for saved in saved_vfs if sysfs.link_name(sysfs.pci_device(saved.vf) / "driver") == saved.driver]
    deadline = time.monotonic() + _RETURN_SECONDS
    while not all(map(_netdev, ours)) and time.monotonic() < deadline:
        time.sleep(0.1)
    udev.settle()
    present = {link.name: link for link in links.read_links()}
    for saved in saved_vfs:
        netdev = present.get(_netdev(saved) or "") if saved in ours else None
        # A netdev is down when it returns to the host. If it is up, or in another namespace, someone else uses it.
        free = netdev is not None and (saved.netdev.up or not netdev.up)
        if representor := present.get(saved.representor.name):
            if representor.master is None:
                delete_ovs_filters(representor)
            kept = replace(saved.representor, up=representor.up, mtu=representor.mtu)
            set_link(representor, saved.representor if free else kept)
        if netdev and free:
            set_link(netdev, saved.netdev)


def _netdev(saved: SavedVf) -> str | None:
    return next(iter(sysfs.entries(sysfs.pci_device(saved.vf) / "net")), None)


def set_link(link: Link, wanted: Device) -> None:
    if link.mtu != wanted.mtu:
        links.set_mtu(link, wanted.mtu)
    if links.ipv6_enabled(link.name) != wanted.ipv6:
        links.set_ipv6(link, wanted.ipv6)
    if link.name != wanted.name:
        with route_socket(f"renaming {link.name} back to {wanted.name}") as netlink:
            netlink.link("set", index=link.index, ifname=wanted.name)
    if link.up != wanted.up:
        links.set_up(link, wanted.up)


@contextmanager
def _watched(clean_up: Callable[[], object]) -> Iterator[None]:
    """Fork a process that cleans up if this one is killed. It inherits the change lock, and keeps it held."""
    waiting, alive = os.pipe()
    if (watcher := os.fork()) == 0:
        try:
            _ignore_signals()
            os.setsid()
            os.close(alive)
            nowhere = os.open(os.devnull, os.O_RDWR)
            for stream in range(3):
                os.dup2(nowhere, stream)
            os.read(waiting, 1)
            clean_up()
        except Exception as error:
            syslog.syslog(syslog.LOG_ERR, f"inhw selftest could not clean up: {error}")
        finally:
            os._exit(0)
    os.close(waiting)
    try:
        yield
    finally:
        os.close(alive)
        os.waitpid(watcher, 0)


def _end(number: int, _frame: FrameType | None) -> None:
    _ignore_signals()
    raise SystemExit(128 + number)


def _ignore_signals() -> None:
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
