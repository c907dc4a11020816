"""Learning that links or the Open vSwitch database changed.

An event is only a reason to look at the host again, so nothing here decodes one, and a lost one is as good as read.
"""

import json
import selectors
import socket
from collections.abc import Callable
from pathlib import Path

from ovs_flows.errors import OvsUnavailable

# RTMGRP_LINK, which also announces a change of features such as hw-tc-offload, and the two address groups.
LINK_GROUPS = 0x1 | 0x10 | 0x100
# Statistics and status columns are left out: ovs-vswitchd rewrites them every few seconds.
COLUMNS = {
    "Open_vSwitch": ["bridges", "other_config"],
    "Bridge": ["ports", "external_ids"],
    "Port": ["interfaces", "tag", "trunks", "protected", "external_ids"],
    "Interface": ["type", "options", "ofport", "mtu_request", "external_ids"],
}
MONITOR = {
    "id": 0,
    "method": "monitor",
    "params": [
        "Open_vSwitch",
        None,
        {table: {"columns": columns, "select": {"initial": False}} for table, columns in COLUMNS.items()},
    ],
}


def subscribe_to_links() -> socket.socket:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE) as channel:
        channel.bind((0, LINK_GROUPS))
        return channel.dup()  # the copy outlives the block, which closes the socket on an error


def subscribe_to_database(path: Path) -> socket.socket:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as channel:
        channel.connect(str(path))
        channel.sendall(json.dumps(MONITOR).encode())
        return channel.dup()


class Subscription:
    """Calls `changed` whenever a socket has news, or was opened again after a time without."""

    def __init__(
        self, selector: selectors.BaseSelector, subscribe: Callable[[], socket.socket], changed: Callable[[], None]
    ) -> None:
        self._selector = selector
        self._subscribe = subscribe
        self._changed = changed
        self._channel: socket.socket | None = None

    def keep_open(self) -> None:
        if self._channel is not None:
            return
        try:
            self._channel = self._subscribe()
        except (OSError, OvsUnavailable):
            return  # the scans report a source that is away, and periodic looks stand in for its events
        self._selector.register(self._channel, selectors.EVENT_READ, self._read)
        self._changed()

    def close(self) -> None:
        if self._channel is not None:
            self._selector.unregister(self._channel)
            self._channel.close()
            self._channel = None

    def _read(self) -> None:
        try:
            if self._channel is not None and not self._channel.recv(1 << 16):
                self.close()
        except BlockingIOError:
            return
        except OSError:
            self.close()
        self._changed()
