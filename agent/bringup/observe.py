"""Everything that the planner decides on."""

from dataclasses import dataclass, replace

from offload_checks.collect.sources.kernel import read_kernel
from offload_checks.model.host import with_build_limits
from ovs_flows import appctl, database, service
from ovs_flows.model import Switch
from store import journal
from store.journal import Journal
from switchdev import inventory
from switchdev.model import Inventory


@dataclass(frozen=True)
class Observed:
    inventory: Inventory
    journal: Journal
    switch: Switch | None = None  # None in the early stage, before Open vSwitch runs
    vswitchd_pid: int | None = None
    offloading: bool = False  # what the running ovs-vswitchd does, which may not be what its database says


def observe_nics() -> Inventory:
    return with_build_limits(inventory.observe(), read_kernel())


def observe_host(with_switch: bool = True) -> Observed:
    host = Observed(observe_nics(), journal.load())
    if not with_switch:
        return host
    switch = database.read_switch()
    offloading = service.is_offloading() or switch.hw_offload
    return replace(host, switch=switch, vswitchd_pid=appctl.vswitchd_pid(), offloading=offloading)
