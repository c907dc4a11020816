"""What the checks read. Asking for something that could not be observed raises, so no check passes unseen."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from shlex import quote
from typing import NamedTuple, TypeVar

from offload_checks.causes.table import Clue
from offload_checks.model.flows import Flow
from offload_checks.model.host import DatapathPort, Qdisc
from offload_checks.model.sample import Sample
from ovs_flows.model import TUNNEL_TYPES, Bridge, Interface, Port, Switch
from switchdev.model import Inventory, Link, Nic, Route

T = TypeVar("T")


class CannotCheck(Exception):
    """Ends a check. What it found until then still counts."""


class Problem(NamedTuple):
    subject: str
    evidence: str
    fix: str


Problems = Iterator[Problem]


def problems(subject: str, *clues: Clue) -> Problems:
    """For a fault that is also a flow's cause. Its fix is that cause's, with the subject in place of a placeholder."""
    for clue in clues:
        yield Problem(subject, clue.evidence, quote(subject).join(re.split("PORT|ADDRESS|PEER", clue.cause().fix)))


class Tunnel(NamedTuple):
    bridge: Bridge
    port: Port
    interface: Interface


class Facts:
    def __init__(self, before: Sample | None, after: Sample, configured: Sequence[str]) -> None:
        self.before = before if before is not None and before.clock < after.clock else None
        self.after = after
        self.host = after.host
        self.configured = configured

    def require(self, *sources: str) -> None:
        for source in sources:
            if source in self.host.failures:
                raise CannotCheck(self.host.failures[source])

    def known(self, value: T | None, source: str) -> T:
        if value is None:
            self.require(source)
            raise CannotCheck(f"the sample lacks its {source} source")
        return value

    @property
    def inventory(self) -> Inventory:
        return self.known(self.host.inventory, "inventory")

    @property
    def switch(self) -> Switch:
        return self.known(self.host.switch, "ovsdb")

    @property
    def qdiscs(self) -> dict[str, Qdisc]:
        return self.known(self.host.qdiscs, "tc")

    @property
    def datapath_ports(self) -> tuple[DatapathPort, ...]:
        return self.known(self.host.datapath_ports, "datapath")

    @property
    def flows(self) -> list[Flow]:
        self.known(self.host.qdiscs, "tc")
        self.require("tc", "datapath_flows")
        return self.after.flows

    @property
    def routes(self) -> dict[str, Route]:
        self.known(self.host.switch, "ovsdb")  # it names the peers
        self.require("routes")
        return self.host.routes

    def kernel_options(self) -> dict[str, str]:
        if self.host.kernel.options is None:
            self.require("kernel")
            raise CannotCheck(
                f"the kernel's build options are in neither /proc/config.gz nor /boot/config-{self.host.kernel.release}"
            )
        return self.host.kernel.options

    @cached_property
    def nics(self) -> list[Nic]:
        """The NICs that are meant to offload. A spare port or a management NIC in legacy mode is no fault."""
        capable = [nic for nic in self.inventory.nics if nic.may_have_eswitch]
        in_ovs = self.host.switch.interface if self.host.switch else {}
        named = [nic for device in self.configured if (nic := self.inventory.find_nic(device))]
        meant = [nic for nic in capable if nic.switchdev or nic in named or (nic.vfs and nic.uplink in in_ovs)]
        bonds = {bond.name for nic in meant if (bond := self.bond_of(nic))}
        partners = [nic for nic in capable if (bond := self.bond_of(nic)) and bond.name in bonds]
        chosen = {nic.pci for nic in (*named, *meant, *partners)}
        return [nic for nic in self.inventory.nics if nic.pci in chosen] if chosen else capable

    @cached_property
    def switchdev_nics(self) -> list[Nic]:
        return [nic for nic in self.nics if nic.switchdev]

    @property
    def switchdev_ports(self) -> list[str]:
        return [name for name, port in self.inventory.eswitch_ports.items() if port.nic.switchdev]

    @cached_property
    def tunnels(self) -> list[Tunnel]:
        return [Tunnel(*found) for found in self.switch.interface.values() if found[2].type in TUNNEL_TYPES]

    @cached_property
    def tunnel_devices(self) -> list[DatapathPort]:
        return [port for port in self.datapath_ports if port.type in TUNNEL_TYPES]

    @property
    def may_tunnel(self) -> bool:
        """With OVS down, a host is taken to have tunnels, so that its NIC is still checked for them."""
        return self.host.switch is None or bool(self.tunnels)

    def bond_of(self, nic: Nic) -> Link | None:
        uplink = self.inventory.link.get(nic.uplink or "")
        master = self.inventory.link.get(uplink.master or "") if uplink else None
        return master if master and master.kind in ("bond", "team") else None

    def members(self, bond: Link) -> list[Link]:
        return [link for link in self.inventory.links if link.master == bond.name]


def listed(names: Iterable[str], most: int = 4) -> str:
    every = list(names)
    more = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
