"""The host's NICs and links as plain values.

Support bundles store these, so a new field needs a default and an old one keeps its name.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import field
from functools import cached_property
from typing import Literal, NamedTuple, Union

from light import record

ParamValue = Union[bool, int, str]
# "unsupported": the feature is fixed off, as in a driver built without tc offload.
TcOffload = Literal["on", "off", "unsupported"]
# Devlink parameters that bring-up treats specially, on any driver that has them.
STEERING, MULTIPORT = "flow_steering_mode", "esw_multiport"


class LinkStatistics(NamedTuple):
    rx_packets: int = 0
    tx_packets: int = 0
    rx_bytes: int = 0
    tx_bytes: int = 0
    tx_errors: int = 0
    tx_dropped: int = 0
    rx_missed: int = 0

    def reversed(self) -> LinkStatistics:
        """The same traffic as the other end of the link counts it."""
        return LinkStatistics(self.tx_packets, self.rx_packets, self.tx_bytes, self.rx_bytes)


@record
class Link:
    """A network device in the host's own namespace."""

    name: str
    index: int
    kind: str | None = None  # "bond", "vxlan", "gretap", "tun", "openvswitch"…; None for hardware
    mac: str | None = None
    mtu: int = 1500
    up: bool = False
    carrier: bool = False
    master: str | None = None
    lower: str | None = None  # the device that a VLAN sits on
    pci: str | None = None  # the PCI function that it belongs to; for a representor, the PF
    port_name: str | None = None  # phys_port_name
    switch_id: str | None = None  # phys_switch_id, in hex
    addresses: tuple[str, ...] = ()  # with prefix length
    bond_mode: str | None = None  # "active-backup", "802.3ad"…
    altnames: tuple[str, ...] = ()


@record
class Vf:
    index: int
    pci: str
    driver: str | None = None
    netdev: str | None = None  # None when unbound, passed through, or in another namespace
    mac: str | None = None  # as set from the PF's side
    representor: str | None = None
    driver_override: str | None = None  # set by whoever means to pass the VF through
    stalled: bool = False  # its driver is bound, but failed to make the netdev


@record
class Function:
    """A function that has a representor here but no PCI device: a subfunction, or one of the host that a DPU serves."""

    controller: int  # 0 is this machine, and 1 the first host
    pf: int
    kind: str  # "pf", "vf" or "sf"
    number: int | None = None  # None for a PF
    representor: str = ""

    @property
    def remote(self) -> bool:
        return self.controller > 0

    @property
    def name(self) -> str:
        """As the kernel spells `phys_port_name`, such as "c1pf0vf3"."""
        controller = f"c{self.controller}" if self.remote else ""
        return f"{controller}pf{self.pf}" + ("" if self.number is None else f"{self.kind}{self.number}")

    @property
    def title(self) -> str:
        """Such as "host VF 3"."""
        host = {0: "", 1: "host "}.get(self.controller, f"host {self.controller} ")
        return host + self.kind.upper() + ("" if self.number is None else f" {self.number}")

    @property
    def order(self) -> tuple[bool, int, int, int]:
        """Each host's PF, VFs and subfunctions, and then this machine's subfunctions."""
        return not self.remote, self.controller, ("pf", "vf", "sf").index(self.kind), self.number or 0


@record
class Eswitch:
    mode: str  # "legacy" or "switchdev"
    inline_mode: str | None = None  # "none", "link", "network" or "transport"; None where the driver has none
    encap_mode: str | None = None  # "none" or "basic"


@record
class Queues:
    """As `ethtool -g` and `ethtool -l` show them. None where the driver doesn't tell."""

    rx_ring: int | None = None
    tx_ring: int | None = None
    channels: int | None = None  # combined


@record
class Nic:
    """A physical function: one port of a card."""

    pci: str
    vendor_id: int = 0
    device_id: int = 0
    driver: str | None = None
    uplink: str | None = None
    switch_id: str | None = None
    total_vfs: int = 0  # 0: no SR-IOV
    vfs: tuple[Vf, ...] = ()
    eswitch: Eswitch | None = None
    eswitch_error: str | None = None  # set when there may be an eswitch, but it could not be read
    tc_offload: TcOffload | None = None  # hw-tc-offload on the uplink; None when there is no uplink to ask
    params: dict[str, ParamValue] = field(default_factory=dict)  # runtime devlink parameters
    iommu_group: int | None = None
    # "active", "disabled", "roce" (formed in legacy mode, for RDMA alone) or "unsupported" (by the firmware).
    lag_state: str | None = None  # None where the driver doesn't tell
    autoprobe: bool = True  # whether a driver may bind to the VFs
    ipv6: bool = False  # whether IPv6 is on for the uplink
    queues: Queues = Queues()  # the uplink's
    params_error: str | None = None  # set when `params` holds only those that could be asked for by name
    eswitch_needs_vfs: bool = False  # the driver may have an eswitch only while there are VFs
    mode_recreates_uplink: bool = False  # a change of eswitch mode replaces the uplink with a new device
    driver_version: str | None = None  # this and the next as `ethtool -i` gives them; None where there is no eswitch
    firmware_version: str | None = None
    functions: tuple[Function, ...] = ()  # those on its eswitch besides its own VFs

    @property
    def ports(self) -> list[str]:
        """The names of its uplink and its representors."""
        names = (self.uplink, *(vf.representor for vf in self.vfs), *(each.representor for each in self.functions))
        return [name for name in names if name]

    @property
    def eswitch_hidden(self) -> bool:
        """Whether it may have an eswitch that doesn't show yet. Such a port works as in legacy mode."""
        unseen = self.eswitch is None and self.eswitch_error is None
        return unseen and self.eswitch_needs_vfs and self.total_vfs > 0 and not self.vfs

    @property
    def may_have_eswitch(self) -> bool:
        return self.eswitch is not None or self.eswitch_hidden

    def shares_card(self, other: Nic) -> bool:
        """An older mlx5 gives a port a switch id only in switchdev mode."""
        if self.switch_id and other.switch_id:
            return self.switch_id == other.switch_id
        return self.pci[:-2] == other.pci[:-2]

    @property
    def switchdev(self) -> bool:
        return self.eswitch is not None and self.eswitch.mode == "switchdev"


@record
class HealthReporter:
    """One line of `devlink health show`."""

    device: str  # as devlink names it, such as "pci/0000:03:00.0" or "auxiliary/mlx5_core.eth.0/65535"
    name: str  # "fw", "fw_fatal", "tx"…
    failed: bool = False  # its state is "error"
    errors: int = 0
    recoveries: int = 0


@record
class EswitchPort:
    """An uplink or a representor."""

    name: str
    nic: Nic
    vf: Vf | None  # None for all but the NIC's own VFs
    function: Function | None = None

    @property
    def is_representor(self) -> bool:
        return self.vf is not None or self.function is not None


@record
class Inventory:
    nics: tuple[Nic, ...] = ()  # every PCI Ethernet PF, with or without an eswitch
    links: tuple[Link, ...] = ()
    tc_offload: dict[str, TcOffload] = field(default_factory=dict)  # by uplink and representor name

    @cached_property
    def link(self) -> dict[str, Link]:
        return {link.name: link for link in self.links}

    @property
    def eswitch_nics(self) -> list[Nic]:
        """Those that have an eswitch, or may have one."""
        return [nic for nic in self.nics if nic.may_have_eswitch or nic.eswitch_error]

    def find_nic(self, device: str, former_names: Mapping[str, str] | None = None) -> Nic | None:
        """The NIC that a config or an option names. A former name counts while no other device has taken it."""
        if former_names and not any(device in (link.name, *link.altnames) for link in self.links):
            device = former_names.get(device, device)
        for nic in self.nics:
            uplink = self.link.get(nic.uplink or "")
            if device in (nic.pci, nic.uplink, *(uplink.altnames if uplink else ())):
                return nic
        return None

    def addresses_of(self, devices: Iterable[str], former_names: Mapping[str, str]) -> tuple[str, ...]:
        """A device that is no NIC of this host keeps its name."""
        return tuple(nic.pci if (nic := self.find_nic(device, former_names)) else device for device in devices)

    @cached_property
    def eswitch_ports(self) -> dict[str, EswitchPort]:
        """Uplinks and representors of every NIC that has an eswitch, in either mode, by name."""
        ports = {}
        for nic in self.nics:
            if nic.eswitch is None:
                continue
            if nic.uplink:
                ports[nic.uplink] = EswitchPort(nic.uplink, nic, None)
            ports.update({vf.representor: EswitchPort(vf.representor, nic, vf) for vf in nic.vfs if vf.representor})
            ports.update({each.representor: EswitchPort(each.representor, nic, None, each) for each in nic.functions})
        return ports


@record
class Route:
    """How the kernel reaches one address."""

    destination: str
    device: str | None = None  # None: no route
    gateway: str | None = None
    source: str | None = None
    unicast: bool = True
    neighbour: str | None = None  # the next hop's state: "reachable", "stale", "failed"…; None: no entry

    @property
    def resolved(self) -> bool:
        return self.neighbour in ("reachable", "stale", "delay", "probe", "permanent", "noarp")
