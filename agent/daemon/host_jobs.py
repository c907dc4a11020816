"""The jobs that read the NICs and Open vSwitch. They are cheap, and keep their interval however rare the scans are."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from agent.daemon.inventory_cache import InventoryCache
from agent.daemon.log import Conditions
from agent.daemon.state import SharedState
from offload_checks.collect.scan import TIMEOUT, attempt, eswitch_failure
from offload_checks.collect.sources.vswitchd import Vswitchd
from offload_checks.model.host import HostState
from offload_checks.model.sample import Source
from ovs_flows.database import read_switch
from store.journal import former_names

logger = logging.getLogger(__name__)


class _Watched:
    """One source, whose reads go to the metrics and whose failures go to the log."""

    def __init__(self, name: str, shared: SharedState, returned: Callable[[], None]) -> None:
        self._name, self._shared, self._returned = name, shared, returned
        self._failures = Conditions(logger)
        self._was_ok = True

    def read(self, reader: Callable[[], HostState], fault: Callable[[HostState], str | None] = lambda _: None) -> None:
        began = time.monotonic()
        host, read = attempt(self._name, reader)
        if host and (error := fault(host)):
            read = Source(read.seconds, error)
        now = time.monotonic()
        self._shared.change(lambda state: state.with_look(self._name, read, now).with_host(host or HostState(), began))
        self._failures.update({} if read.ok else {self._name: f"cannot read {self._name}: {read.error}"})
        if read.ok and not self._was_ok:
            self._returned()
        self._was_ok = read.ok


class NicReader:
    def __init__(self, shared: SharedState, inventory: InventoryCache, returned: Callable[[], None]) -> None:
        """`returned` is called when a source can be read again."""
        self._shared, self._inventory = shared, inventory
        self._source = _Watched("inventory", shared, returned)

    def __call__(self) -> float:
        names = former_names()
        self._shared.change(lambda state: replace(state, former_names=names))
        self._source.read(lambda: HostState(self._inventory.read()), lambda host: eswitch_failure(host.inventory))
        return self._shared.state.interval


class SwitchReader:
    """A job apart from the NICs', which a daemon that hangs must not hold up."""

    def __init__(self, shared: SharedState, returned: Callable[[], None]) -> None:
        self._shared = shared
        self._database, self._datapath = (_Watched(name, shared, returned) for name in ("ovsdb", "datapath"))

    def __call__(self) -> float:
        began = time.monotonic()
        self._database.read(lambda: HostState(switch=read_switch(TIMEOUT)))
        self._datapath.read(lambda: HostState(datapath_ports=Vswitchd(TIMEOUT).ports()))
        interval = self._shared.state.interval
        return max(began + interval - time.monotonic(), interval / 2)
