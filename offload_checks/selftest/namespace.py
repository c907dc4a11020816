"""Network namespaces without a name.

Such a namespace ends with the last process that holds it, and the kernel then returns its VF to the host.
"""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from switchdev import links, namespaces, sysfs
from switchdev.iproute import route_socket


class Namespace:
    def __init__(self) -> None:
        with namespaces.returning():
            namespaces.check(namespaces.libc.unshare(namespaces.CLONE_NEWNET), "creating")
            self.descriptor = os.open(namespaces.CURRENT, os.O_RDONLY)
            # IPv6 would send packets of its own, and spoil exact counts.
            if (setting := Path(links.IPV6_SETTINGS, "default/disable_ipv6")).exists():
                sysfs.write(setting, 1)

    def close(self) -> None:
        os.close(self.descriptor)

    def entered(self) -> AbstractContextManager[int]:
        return namespaces.entered(self.descriptor)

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
