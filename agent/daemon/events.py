"""Learning that links or the Open vSwitch database changed.

An event is only a reason to look at the host again, so a lost one is as good as read. A link's is decoded only
as far as it takes to pass over those of containers.
"""

import json
import selectors
import socket
import struct
from collections.abc import Callable
from pathlib import Path

from ovs_flows.errors import OvsUnavailable
from switchdev import links, netlink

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
_NEW_LINK, _DELETED_LINK, _NEW_ADDRESS, _DELETED_ADDRESS = 16, 17, 20, 21
_HEAD = struct.Struct("=4xH10xB3xi")  # the message's type, and the family and index of a link or of an address
_MASTER_KIND = 4
_HAS_MASTER = netlink.attribute(links.MASTER, bytes(4))[:4]
_CONTAINER_KINDS = frozenset({"veth", "netkit", "ipvlan", "macvlan"})
_MOST_REMEMBERED = 1 << 14
_READ_AT_ONCE = 64  # events, between two turns of the main loop


class LinkNews:
    """Tells whether a link event may concern offload. That of a container's device does only in Open vSwitch.

    When such a device leaves a bridge, or is a port of the userspace datapath, the database announces that.
    """

    def __init__(self) -> None:
        self._unrelated: set[int] = set()  # an address's event names only the index of its device

    def __call__(self, datagram: bytes) -> bool:
        """The kernel sends each event in a datagram of its own. Raises Damaged."""
        if len(datagram) < _HEAD.size or netlink.number(datagram[:4]) != len(datagram):
            return True
        kind, family, index = _HEAD.unpack_from(datagram)
        if kind in (_NEW_ADDRESS, _DELETED_ADDRESS):
            return index not in self._unrelated
        if kind not in (_NEW_LINK, _DELETED_LINK):
            return True
        if family == socket.AF_BRIDGE:  # a Linux bridge's word on its port, which has events of its own too
            return False
        if index in self._unrelated and _HAS_MASTER not in datagram:  # a device keeps its kind
            if kind == _DELETED_LINK:
                self._unrelated.remove(index)
            return False
        link = netlink.attributes(datagram, netlink.HEADER.size + links.IFINFO.size)
        info = netlink.attributes(link.get(links.LINKINFO, b""))
        device, master = (netlink.text(info.get(key, b"")) for key in (links.INFO_KIND, _MASTER_KIND))
        unrelated = device in _CONTAINER_KINDS and master in ("", "bridge")
        self._unrelated.discard(index)
        if unrelated and kind == _NEW_LINK and len(self._unrelated) < _MOST_REMEMBERED:
            self._unrelated.add(index)
        return not unrelated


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
    """Calls `changed` whenever a socket has news, or was opened again after a time without.

    Events that are no news come in bursts, and waking for each costs more than reading it. So after those, the socket
    is left alone until the next `keep_open`.
    """

    def __init__(
        self,
        selector: selectors.BaseSelector,
        subscribe: Callable[[], socket.socket],
        changed: Callable[[], None],
        is_news: Callable[[bytes], bool] = bool,
    ) -> None:
        self._is_news = is_news
        self._selector = selector
        self._subscribe = subscribe
        self._changed = changed
        self._channel: socket.socket | None = None
        self._resting = False

    def keep_open(self) -> None:
        if self._channel is not None:
            if self._resting:
                self._resting = False
                self._selector.register(self._channel, selectors.EVENT_READ, self._read)
            return
        try:
            self._channel = self._subscribe()
        except (OSError, OvsUnavailable):
            return  # the scans report a source that is away, and periodic looks stand in for its events
        self._selector.register(self._channel, selectors.EVENT_READ, self._read)
        self._changed()

    def close(self) -> None:
        if self._channel is not None:
            if not self._resting:
                self._selector.unregister(self._channel)
            self._channel.close()
            self._channel, self._resting = None, False

    def _read(self) -> None:
        if self._channel is None:
            return
        try:
            for _ in range(_READ_AT_ONCE):
                if not (data := self._channel.recv(1 << 16)):
                    self.close()
                    break
                if self._is_news(data):
                    break
            else:
                return
        except BlockingIOError:
            self._selector.unregister(self._channel)
            self._resting = True
            return
        except OSError:
            self.close()
        self._changed()
