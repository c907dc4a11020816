"""What kind of port a name stands for: from the host when there is one, else from the name alone."""

from __future__ import annotations

import re
from collections.abc import Collection
from string import digits
from typing import Literal

from light import record, regex
from offload_checks.model.host import HostState
from switchdev.model import Inventory, Nic

Kind = Literal["representor", "uplink", "tunnel", "internal", "virtual", "vf", "foreign", "unknown"]

_TUNNEL = regex(r"(vxlan|genev|gre|ip6gre|erspan|ip6erspan|stt|lisp|gtpu|bareudp)_sys(?:_([0-9]{1,5}))?")
_NAMES: tuple[tuple[re.Pattern[str], Kind, str], ...] = (
    (regex(r".*pf[0-9]+(?:[vs]f[0-9]+|hpf)|en\w+(?:r|_)[0-9]+"), "representor", "a representor"),
    (regex(r"(?:vnet|macvtap)[0-9]+|tap.*"), "virtual", "a tap"),
    (regex(r"veth.*|qvo[0-9a-f-]+"), "virtual", "a veth"),
    (regex(r"br-.+|(?:ovs-?)?br[0-9]*|breth[0-9]+|q[rg]-[0-9a-f-]+|ovs-system"), "internal", "an internal port"),
)
# What people and controllers call a tunnel's OVS interface, and names that none has.
_TUNNEL_INTERFACE = regex(r"(vxlan|genev|gre).*|ovn[0-9]*-.+-[0-9a-f]+|tun.*")
_DEVICE = regex(r"(?:eth|en[opsx]|bond|team|ovn-k8s-).*|p[0-9]+|[0-9a-f_]{12,15}")
_LINK_KINDS = {"tun": "a tap", "veth": "a veth"}
_DEEPEST_STACK = 4


@record
class Port:
    name: str
    kind: Kind = "unknown"
    what: str = ""
    nic: Nic | None = None
    tunnel: str = ""  # "vxlan", "genev", "gre"…, as the kernel device is named
    udp_port: int | None = None
    sure: bool = True  # False: judged by its name

    def __str__(self) -> str:
        return f"{self.name[:32]} is {self.what}" if self.sure else f"{self.name[:32]} is {self.what}, by its name"


class Ports:
    def __init__(self, host: HostState | None) -> None:
        self._host = host
        self._known: dict[str, Port] = {}
        self._numbered = {str(port.number): port.name for port in (host.datapath_ports if host else None) or ()}

    def __getitem__(self, name: str | None) -> Port:
        name = self._numbered.get(name or "", name or "")
        if name not in self._known:
            self._known[name] = self._look_up(name)
        return self._known[name]

    def _look_up(self, name: str) -> Port:
        if found := _TUNNEL.fullmatch(name):
            return Port(name, "tunnel", "a tunnel", tunnel=found[1], udp_port=int(found[2]) if found[2] else None)
        if self._host and self._host.inventory and name in self._host.inventory.link:
            return _from_inventory(name, self._host.inventory)
        for pattern, kind, what in _NAMES:
            if pattern.fullmatch(name[:32]):
                return Port(name, kind, what, sure=False)
        return Port(name, sure=False)


def may_be_one_port(interface: str, port: Port, decapsulates: bool, devices: Collection[str]) -> bool:
    """The OVS log names an interface, and a dump a kernel device or its number. Tunnels of a kind share a device."""
    if interface == port.name or interface in devices:
        return interface == port.name
    tunnel = _TUNNEL_INTERFACE.fullmatch(interface)
    if port.kind != "tunnel" and not decapsulates:
        return not tunnel and not port.name.strip(digits)
    if tunnel:
        return not (tunnel[1] and port.tunnel) or port.tunnel.endswith(tunnel[1])
    return Ports(None)[interface].kind == "unknown" and not _DEVICE.fullmatch(interface)


def _from_inventory(name: str, inventory: Inventory, level: int = 0) -> Port:
    link = inventory.link[name]
    if port := inventory.eswitch_ports.get(name):
        return Port(name, "representor" if port.is_representor else "uplink", "on the eswitch", port.nic)
    if link.kind == "openvswitch":
        return Port(name, "internal", "an internal port")
    if link.kind in ("vxlan", "geneve", "gretap", "ip6gretap", "bareudp"):
        return Port(name, "tunnel", "a tunnel", tunnel=link.kind.removesuffix("tap").replace("geneve", "genev"))
    if link.kind in ("bond", "team", "vlan", "macvlan") and level < _DEEPEST_STACK:
        below = [each.name for each in inventory.links if each.master == name or each.name == link.lower]
        for lower in (_from_inventory(each, inventory, level + 1) for each in below):
            if lower.kind in ("uplink", "representor"):
                return Port(name, lower.kind, lower.what, lower.nic)
    for nic in inventory.nics:
        if any(vf.netdev == name for vf in nic.vfs):
            return Port(name, "vf", "a VF's own netdev", nic)
        if nic.uplink == name and nic.eswitch_error:
            return Port(name)
    if link.switch_id:
        return Port(name)  # on some eswitch, under a port name that inhw doesn't know
    if link.kind:
        return Port(name, "virtual", _LINK_KINDS.get(link.kind, f"a {link.kind} device"))
    return Port(name, "foreign", "a NIC without an eswitch")
