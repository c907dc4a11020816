"""The sender and the receiver: a VF in a namespace each, with the addresses of every feature."""

import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from offload_checks.selftest.features import ROUTER_MAC, VLAN, Feature
from offload_checks.selftest.namespace import Namespace
from switchdev import links, sysfs
from switchdev.errors import HostError
from switchdev.iproute import route_socket
from switchdev.model import Link

MTU = 1500
_TAGGED = "tagged"
_PERMANENT = 0x80
_CARRIER_SECONDS = 60
# A peer's MAC is confirmed at once and then trusted for a day, so that no ARP falls into a count.
_NEIGHBOURS = {"delay_first_probe_time": 0, "base_reachable_time_ms": 86_400_000}


@dataclass(frozen=True)
class Endpoint:
    namespace: Namespace
    netdev: Link  # as it was in the host's namespace
    representor: Link

    @property
    def mac(self) -> str:
        return self.netdev.mac or ""

    def receiving_device(self, feature: Feature) -> str:
        return _TAGGED if feature.name == "vlan" else self.netdev.name


def next_hop(feature: Feature, other: Endpoint) -> str:
    return ROUTER_MAC if feature.name == "routing" else other.mac


def move_in(endpoint: Endpoint) -> None:
    with route_socket(f"moving {endpoint.netdev.name} into a namespace") as netlink:
        netlink.link("set", index=endpoint.netdev.index, net_ns_fd=endpoint.namespace.descriptor)
    with endpoint.namespace.entered(), route_socket(f"bringing up {endpoint.netdev.name}") as netlink:
        index = socket.if_nametoindex(endpoint.netdev.name)
        for name, value in _NEIGHBOURS.items():
            sysfs.write(Path("/proc/sys/net/ipv4/neigh", endpoint.netdev.name, name), value)
        netlink.link("set", index=index, mtu=max(endpoint.netdev.mtu, MTU), state="up")


def wait_for_carrier(endpoint: Endpoint) -> None:
    deadline = time.monotonic() + _CARRIER_SECONDS
    with endpoint.namespace.entered(), route_socket(f"reading {endpoint.netdev.name}") as netlink:
        index = socket.if_nametoindex(endpoint.netdev.name)
        while not netlink.link("get", index=index)[0]["flags"] & links.IFF_LOWER_UP:
            if time.monotonic() > deadline:
                raise HostError(
                    f"{endpoint.netdev.name} has no carrier after {_CARRIER_SECONDS} s. Bring its PF's uplink up, "
                    "and look for `link-state disable` in `ip link show UPLINK`."
                )
            time.sleep(0.1)


def add_vlan_device(receiver: Endpoint) -> None:
    with receiver.namespace.entered(), route_socket(f"adding a VLAN device to {receiver.netdev.name}") as netlink:
        lower = socket.if_nametoindex(receiver.netdev.name)
        netlink.link("add", ifname=_TAGGED, kind="vlan", link=lower, vlan_id=VLAN, state="up")


def add_addresses(sender: Endpoint, receiver: Endpoint, features: Sequence[Feature]) -> None:
    for endpoint, other in ((sender, receiver), (receiver, sender)):
        with endpoint.namespace.entered(), route_socket(f"addressing {endpoint.netdev.name}") as netlink:
            for feature in features:
                if endpoint is sender:
                    device, own, neighbour = endpoint.netdev.name, feature.sender, feature.receiver
                else:
                    device, own, neighbour = endpoint.receiving_device(feature), feature.receiver, feature.seen_sender
                index = socket.if_nametoindex(device)
                netlink.addr("add", index=index, address=own, prefixlen=24)
                if not feature.is_tunnel:
                    netlink.neigh(
                        "add", ifindex=index, dst=neighbour, lladdr=next_hop(feature, other), state=_PERMANENT
                    )


def learned_mac(sender: Endpoint, feature: Feature) -> str:
    """The MAC of the peer's receiver, once it has answered."""
    with sender.namespace.entered(), route_socket("reading the peer's MAC") as netlink:
        for entry in netlink.neigh("dump"):
            if entry.get_attr("NDA_DST") == feature.receiver and (mac := entry.get_attr("NDA_LLADDR")):
                return str(mac)
    raise HostError("the peer's VF no longer answers ARP. Start the test again on both hosts.")
