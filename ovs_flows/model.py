"""The Open vSwitch database as plain values.

Support bundles store these, so a new field needs a default and an old one keeps its name.
"""

from __future__ import annotations

from dataclasses import field
from functools import cached_property

from light import record

DATAPATH = "ovs-system"  # the kernel device that is the master of every port
SOURCE_KEY = "inhw-source"  # in a port's external_ids
GRE_TYPES = ("gre", "ip6gre")
TUNNEL_TYPES = frozenset({"vxlan", "gre", "geneve", "ip6gre", "erspan", "ip6erspan", "bareudp", "stt", "lisp", "gtpu"})


@record
class Interface:
    name: str
    type: str = ""  # "" for a system device, "internal", "patch", or one of TUNNEL_TYPES
    options: dict[str, str] = field(default_factory=dict)
    ofport: int | None = None
    error: str | None = None
    mtu_request: int | None = None
    external_ids: dict[str, str] = field(default_factory=dict)
    other_config: dict[str, str] = field(default_factory=dict)

    @property
    def follows_bridge_mtu(self) -> bool:
        """Open vSwitch means it to have the least MTU of the bridge's other devices."""
        return self.type == "internal" and self.mtu_request is None


@record
class Port:
    name: str
    interfaces: tuple[Interface, ...] = ()
    tag: int | None = None
    trunks: tuple[int, ...] = ()
    protected: bool = False
    bond_mode: str | None = None
    external_ids: dict[str, str] = field(default_factory=dict)
    uuid: str = ""


@record
class Bridge:
    name: str
    ports: tuple[Port, ...] = ()
    datapath_type: str = ""
    fail_mode: str | None = None
    has_controller: bool = False
    samplers: tuple[str, ...] = ()  # which of "sflow", "ipfix" and "netflow" are on
    external_ids: dict[str, str] = field(default_factory=dict)
    uuid: str = ""


@record
class Switch:
    version: str | None = None  # such as "3.5.0"
    other_config: dict[str, str] = field(default_factory=dict)
    external_ids: dict[str, str] = field(default_factory=dict)
    bridges: tuple[Bridge, ...] = ()

    @property
    def hw_offload(self) -> bool:
        """What the database asks for. A running ovs-vswitchd keeps offloading after this is turned off."""
        return self.other_config.get("hw-offload", "").lower() == "true"

    @cached_property
    def bridge(self) -> dict[str, Bridge]:
        return {bridge.name: bridge for bridge in self.bridges}

    @cached_property
    def port(self) -> dict[str, tuple[Bridge, Port]]:
        return {port.name: (bridge, port) for bridge in self.bridges for port in bridge.ports}

    @cached_property
    def interface(self) -> dict[str, tuple[Bridge, Port, Interface]]:
        return {each.name: (bridge, port, each) for bridge, port in self.port.values() for each in port.interfaces}
