"""The real host, as a run sees it. Unit tests put a simulated one in its place."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from agent.bringup.observe import Observed, needed, nic_of, observe_nics
from agent.bringup.settings import all_settings, ovs, setting_of
from agent.bringup.steps import State
from ovs_flows import appctl, database, service
from store import journal
from store.journal import Key
from switchdev import udev

# Without debugfs nothing shows that the LAG has formed, and binding a VF too soon stops it for good.
BLIND_LAG_SECONDS = 3
# A VF's driver spends most of its probe waiting for the firmware, which serves several functions at once.
VFS_AT_ONCE = 8


class Machine:
    save, commit = staticmethod(journal.save), staticmethod(ovs.commit)
    restart_command = staticmethod(service.restart_command)
    clock, sleep = staticmethod(time.monotonic), staticmethod(time.sleep)

    def __init__(self) -> None:
        self._unsettled = False

    def observe(self, with_switch: bool) -> Observed:
        if self._unsettled:
            udev.settle()
            self._unsettled = False
        inventory = observe_nics()
        readings = {kind: setting.observe(inventory) for kind, setting in all_settings().items()}
        host = Observed(inventory, journal.load(), readings=readings)
        if not with_switch:
            return host
        switch = database.read_switch()
        offloading = service.is_offloading() or switch.hw_offload
        return replace(host, switch=switch, vswitchd_pid=appctl.vswitchd_process(), offloading=offloading)

    def side_by_side(self, writes: Sequence[Callable[[], None]]) -> None:
        """After a failure or an interrupt no more are started, and those under way are waited for."""
        pool = ThreadPoolExecutor(VFS_AT_ONCE)
        try:
            for future in [pool.submit(write) for write in writes]:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def write(self, host: Observed, key: Key, value: State) -> None:
        self._unsettled |= setting_of(key.kind).makes_devices
        setting_of(key.kind).write(host, key, value)

    def allow_for_lag(self, host: Observed, key: Key) -> None:
        if needed(nic_of(host, key)).lag_state is None:
            time.sleep(BLIND_LAG_SECONDS)
