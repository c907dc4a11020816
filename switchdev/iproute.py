"""pyroute2's socket, for changing links, addresses and routes, with its errors turned into ours."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from switchdev.errors import HostError
from switchdev.netlink import explained, reason


@contextmanager
def route_socket(doing: str, namespace: str | None = None) -> Iterator[Any]:
    # Importing it takes as long as all the rest of inhw, and commands that only read never come here.
    from pyroute2 import IPRoute, NetlinkError

    try:
        # Without groups=0 it subscribes to every event, and without flags=0 it creates a missing namespace.
        with explained(doing), IPRoute(ext_ack=True, groups=0, netns=namespace, flags=0) as socket:
            yield socket
    except NetlinkError as error:
        raise HostError(f"{doing}: {reason(error.code, error.args[1])}", error.code) from error
