"""A policer ahead of flower, read over netlink."""

import errno
import socket
import struct

import pytest

from offload_checks.doctor import examine
from offload_checks.model.policer import Policer
from offload_checks.model.sample import Hook
from offload_checks.tc.dump import read_filters
from offload_checks.tc.layout import TCMSG
from switchdev import netlink
from switchdev.netlink import attribute as attr
from tests.unit import doctor_hosts as make
from tests.unit.tc_messages import DONE, action, datagram, flower, other, u32

PASS, DROP, PIPE, CONTINUE = 0, 2, 3, 0xFFFFFFFF


def matchall(*conforming, flags=8, protocol=3, chain=0):
    actions = (other("police", (1, struct.pack("=5I36x", 1, DROP, 0, 0, 0)), (5, u32(each))) for each in conforming)
    options = attr(3, u32(flags)) + attr(2, b"".join(attr(order, each) for order, each in enumerate(actions, 1)))
    head = TCMSG.pack(0, 7, 1, 0xFFFFFFF2, 1 << 16 | socket.htons(protocol))
    return head + attr(1, b"matchall\0") + attr(11, u32(chain)) + attr(2, options)


@pytest.mark.parametrize(
    ("message", "ending"),
    [
        (matchall(PIPE), "pipe"),
        (matchall(PASS), "pass"),
        (matchall(PIPE, CONTINUE), "continue"),
        (matchall(PIPE, flags=2 | 4), None),
        (matchall(PIPE, protocol=0x0806), None),
        (matchall(PIPE, chain=4), None),
        (matchall(), None),
    ],
)
@pytest.mark.parametrize("terse_fails", [False, True])
def test_a_policer_is_read_with_the_filters_behind_it(monkeypatch, message, ending, terse_fails):
    """A terse dump gives only the head of a matchall priority. With a classifier such as u32 it fails."""
    head = flower(handle=0, priority=1, kind="matchall")

    def ask(_protocol, _kind, payload, capacity):
        if TCMSG.unpack_from(payload)[-1] == 1 << 16:
            return [datagram([head, message]), DONE]
        if len(payload) == TCMSG.size:
            return [datagram([head, message, flower(action())]), DONE]
        if terse_fails:
            raise OSError(errno.EMSGSIZE, "only flower dumps tersely")
        return [datagram([head]), datagram([flower(action())]), DONE]

    monkeypatch.setattr(netlink, "datagrams", ask)
    filters = read_filters(Hook("pf0vf0", 7))
    assert len(filters.flows) == 1
    assert filters.policers == ({Policer("pf0vf0", "matchall", 1, ending)} if ending else set())


@pytest.mark.parametrize(
    "policer",
    [
        Policer("pf0vf0", "matchall", 1, "continue"),
        Policer("pf0vf0", "basic", 49, "pass"),
        Policer("not-in-ovs", "matchall", 1, "pipe"),
    ],
)
def test_a_policer_that_hides_no_filter_is_no_finding(policer):
    assert examine(None, make.host(make.healthy(), policers=(policer,))).findings == ()
