"""Network namespaces without a name.

Such a namespace ends with the last process that holds it, and the kernel then returns its VF to the host.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from switchdev import links, sysfs
from switchdev.errors import HostError
from switchdev.iproute import route_socket

_CLONE_NEWNET = 0x40000000
_CURRENT = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)  # os.setns needs Python 3.12


def _check(result: int, doing: str) -> None:
    if result:
        code = ctypes.get_errno()
        raise HostError(f"{doing} a network namespace: {os.strerror(code)}. Run inhw as root on the host itself.", code)


@contextmanager
def _returning() -> Iterator[int]:
    home = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield home
    finally:
        result = _libc.setns(home, _CLONE_NEWNET)
        os.close(home)
        _check(result, "leaving")


class Namespace:
    def __init__(self) -> None:
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET), "creating")
            self.descriptor = os.open(_CURRENT, os.O_RDONLY)
            # IPv6 would send packets of its own, and spoil exact counts.
            if (setting := Path(links.IPV6_SETTINGS, "default/disable_ipv6")).exists():
                sysfs.write(setting, 1)

    def close(self) -> None:
        os.close(self.descriptor)

    @contextmanager
    def entered(self) -> Iterator[int]:
        """Move this thread in. Sockets and files that it opens there stay there. Yields the namespace that it left."""
        with _returning() as home:
            _check(_libc.setns(self.descriptor, _CLONE_NEWNET), "entering")
            yield home

    def empty(self) -> None:
        """Move the VF back to the host now. The kernel would do it some time after the last socket has closed."""
        with self.entered() as home, route_socket("moving a VF back from its namespace") as netlink:
            found = [
                (link["index"], link.get_nested("IFLA_LINKINFO", "IFLA_INFO_KIND"))
                for link in netlink.link("dump")
                if link.get_attr("IFLA_IFNAME") != "lo"
            ]
            for index in [index for index, kind in found if kind == "vlan"]:
                netlink.link("del", index=index)
            # Tunnel modules put a device of their own in every namespace.
            for index in [index for index, kind in found if kind is None]:
                netlink.link("set", index=index, net_ns_fd=home)
