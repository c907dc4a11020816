"""What a diagnosis needs to know about the host, beside its flows.

Support bundles store these, so a new field needs a default and an old one keeps its name.
None always means "could not be read" or "the driver doesn't tell", never "absent".
"""

from __future__ import annotations

from dataclasses import field, replace
from functools import cached_property

from light import record
from offload_checks.model.cards import Card
from offload_checks.model.policer import Policer
from offload_checks.model.versions import parse_version
from ovs_flows.model import Switch
from switchdev.drivers import driver_of
from switchdev.model import Inventory, Nic, Route


@record
class Kernel:
    release: str = ""
    options: dict[str, str] | None = None  # networking options that are set, such as {"NET_TC_SKB_EXT": "y"}
    out_of_tree: tuple[str, ...] = ()  # loaded modules that did not come with the kernel
    command_line: str = ""
    tc_modules: tuple[str, ...] | None = None  # the classifiers and actions that are loaded as modules

    def built(self, nic: Nic) -> bool:
        """Whether its options describe this NIC's driver. Before Linux 5.8, tc offload had no option of its own."""
        recent = (parse_version(self.release) or (0,)) >= (5, 8)
        return recent and driver_of(nic).offload_option is not None and nic.driver not in self.out_of_tree

    def lacks(self, nic: Nic, option: str | None) -> bool:
        """Whether this NIC's driver is known to have been built without one of its options."""
        return option is not None and self.options is not None and self.built(nic) and option not in self.options


def why_no_offload(inventory: Inventory, kernel: Kernel, nic: Nic) -> str | None:
    """What shows that a NIC's driver was built without tc offload. Its uplink may still have the feature, for QoS."""
    if kernel.lacks(nic, option := driver_of(nic).offload_option):
        return f"{nic.driver} in Linux {kernel.release} was built without CONFIG_{option}"
    features = (nic.tc_offload, *(inventory.tc_offload.get(vf.representor or "") for vf in nic.vfs))
    if nic.switchdev and "unsupported" in features:
        return f"hw-tc-offload is fixed off in {nic.driver}, the driver of {nic.pci}"
    return None


def with_build_limits(inventory: Inventory, kernel: Kernel) -> Inventory:
    nics = (replace(n, tc_offload="unsupported") if why_no_offload(inventory, kernel, n) else n for n in inventory.nics)
    return replace(inventory, nics=tuple(nics))


@record
class Qdisc:
    """The qdisc that a device's flower filters hang from."""

    kind: str  # "ingress" or "clsact"; only clsact has an egress hook
    ingress_block: int | None = None  # set when the block is shared
    egress_block: int | None = None


@record
class DatapathPort:
    number: int
    name: str  # the kernel's device: all tunnels of a kind share one, such as "vxlan_sys_4789"
    type: str = ""  # "" for a system device, "internal", "vxlan", "gre"…


@record
class Upcalls:
    """The kernel datapath's part of `upcall/show`."""

    flows: int = 0
    limit: int = 0  # dynamic: at most other_config:flow-limit, and lower when revalidation is slow
    peak: int = 0
    tc_flows: int | None = None  # OVS calls them offloaded, in hardware or not
    dump_milliseconds: int = 0


@record
class Connections:
    """The conntrack entries of one protocol."""

    total: int = 0
    hardware: int = 0  # [HW_OFFLOAD]
    unreplied: int = 0
    unassured: int = 0  # a TCP handshake under way, or UDP not yet seen in both directions
    unreplied_hardware: int = 0  # of the unreplied ones, those that are in the NIC all the same


@record
class Conntrack:
    protocols: dict[str, Connections] = field(default_factory=dict)  # "tcp", "udp", "icmp"…
    complete: bool = True  # False: the table is large, and these count only its first entries
    nic_entries: dict[str, int] = field(default_factory=dict)  # by PF, where the driver's debugfs tells


@record
class UdpTunnelPort:
    type: str  # "vxlan", "geneve" or "vxlan-gpe"
    port: int


@record
class Cpu:
    """Counters since boot: a load is the difference between two samples. Times are in clock ticks."""

    index: int
    total: int = 0
    idle: int = 0
    softirq: int = 0
    packets: int = 0  # taken by the receive path
    dropped: int = 0  # lost to a full backlog
    squeezed: int = 0  # times the receive path ran out of budget with work left


@record
class HostState:
    inventory: Inventory | None = None
    switch: Switch | None = None
    kernel: Kernel = field(default_factory=Kernel)
    qdiscs: dict[str, Qdisc] | None = None  # by device; one that is not listed has neither kind
    datapath_ports: tuple[DatapathPort, ...] | None = None
    routes: dict[str, Route] = field(default_factory=dict)  # to tunnel peers, by address
    upcalls: Upcalls | None = None
    conntrack: Conntrack | None = None  # read only when some flow uses conntrack
    udp_tunnel_ports: dict[str, tuple[UdpTunnelPort, ...]] = field(default_factory=dict)  # by uplink that tells
    cpus: tuple[Cpu, ...] = ()
    vswitchd_pid: int | None = None
    failures: dict[str, str] = field(default_factory=dict)  # a message for each source that could not be read
    cards: dict[str, Card] = field(default_factory=dict)  # by PF; empty unless `doctor` or `bundle` took the sample
    policers: tuple[Policer, ...] = ()

    @cached_property
    def datapath_port(self) -> dict[str, DatapathPort]:
        return {port.name: port for port in self.datapath_ports or ()}
