"""Deletes the filters that Open vSwitch left on a device, and nobody else's."""

import errno

from offload_checks.tc.datagrams import Sorter
from offload_checks.tc.dump import dump_filters, read_filters, read_qdiscs
from offload_checks.tc.hooks import address, find_hooks
from offload_checks.tc.layout import TCMSG
from switchdev import netlink
from switchdev.errors import HostError
from switchdev.model import Link

_DELQDISC, _DELTFILTER = 37, 45
_QDISC = 0xFFFFFFF1


def delete_ovs_filters(link: Link) -> None:
    """A qdisc that is left empty goes too: Open vSwitch replaced whichever the device had before."""
    if (qdisc := read_qdiscs()[0].get(link.name)) is None:
        return
    hooks = find_hooks({link.name: qdisc}, {link.name: link.index}, ())
    with netlink.explained(f"deleting tc filters on {link.name}"):
        for hook in hooks:
            for flow in read_filters(hook).flows:
                _delete(_DELTFILTER, address(hook, flow.chain, flow.priority or 0, flow.handle or 0))
        if not any(any(dump_filters(hook, terse=False).through(Sorter())) for hook in hooks):
            _delete(_DELQDISC, TCMSG.pack(0, link.index, 0, _QDISC, 0))
    if any(read_filters(hook).flows for hook in hooks):
        raise HostError(f"{link.name} still has filters of Open vSwitch. See: tc filter show dev {link.name} ingress")


def _delete(kind: int, request: bytes) -> None:
    try:
        list(netlink.replies(netlink.ROUTE, kind, request, dump=False))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise
