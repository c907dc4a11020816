"""The kernel datapath's flows, read over netlink. tests/lab/test_load.py made the recordings, with OVS's own text."""

import errno
import json
import random
import socket
import struct
from contextlib import suppress
from pathlib import Path

import pytest

from agent.reports.check import report_json
from offload_checks.analysis.assessment import assess
from offload_checks.collect import scan
from offload_checks.datapath.dump import Datapath
from offload_checks.datapath.values import Unreadable
from offload_checks.dumps.datapath import parse_flow
from offload_checks.model.flows import Flow, ufid_from_cookie
from offload_checks.model.host import Upcalls
from offload_checks.tc.table import COOKIE
from switchdev import netlink
from switchdev.netlink import Damaged
from switchdev.netlink import attribute as attr
from tests.unit.tc_messages import DONE, framed, u32
from tests.unit.test_busy_host import Host, causes, outcome

pytestmark = pytest.mark.usefixtures("decoder")
FAMILY = 30
OUTPUT, TRUNCATE, MARK = attr(1, u32(2)), attr(13, u32(64)), attr(3, attr(15, u32(7)))
ACTIONS = {"trunc(64),pf0vf1": TRUNCATE + OUTPUT, "set(skb_mark(0x7)),pf0vf1": MARK + OUTPUT, "pf0vf1": OUTPUT}


class Kernel(Host):
    """With an OVS that has the text of the same flows."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.messages, self.end = [], DONE
        monkeypatch.setattr(netlink, "family_id", lambda _: FAMILY)
        monkeypatch.setattr(socket, "if_nametoindex", lambda _: 5)

    def ask(self, protocol, kind, payload, dump=True, capacity=None):
        if kind != FAMILY:
            return super().ask(protocol, kind, payload, dump, capacity)
        found = [framed(FAMILY, each) for each in self.messages if dump or payload[8:] in each[:32]]
        if not found:
            raise OSError(errno.ENOENT, "No such file or directory")
        return [*(b"".join(found[at : at + 50]) for at in range(0, len(found), 50)), self.end]

    def upcalls(self):
        return Upcalls(len(self.messages), 200_000, 0, 0, 0)

    def load(self, flows):
        """Each is a number, its packets and its actions."""
        self.messages, self.in_ovs = [], []
        for number, packets, actions in flows:
            cookie, mac = u32(number) * 4, bytes([2 + (number % 97 == 0), 0]) + u32(number)
            key = attr(3, u32(1)) + attr(4, bytes(6) + mac) + attr(6, b"\x08\x00")
            mask = attr(3, b"\xff" * 4) + attr(4, b"\xff" * 12) + attr(6, b"\xff" * 2)
            counters = attr(3, struct.pack("=QQ", packets, 64 * packets)) if packets else b""
            body = attr(9, cookie) + attr(1, key) + attr(7, mask) + counters + attr(2, ACTIONS.get(actions, actions))
            self.messages.append(bytes(8) + body)
            match = f"in_port(pf0vf0),eth(src=00:00:00:00:00:00,dst={mac.hex(':')}),eth_type(0x0800)"
            text = f"packets:{packets}, bytes:{64 * packets}, used:never, dp:ovs, actions:{actions}"
            self.in_ovs.append(parse_flow(f"ufid:{ufid_from_cookie(cookie)}, {match}, {text}"))


@pytest.fixture
def kernel(monkeypatch):
    return Kernel(monkeypatch)


def recorded(kernel, release):
    recording = json.loads(Path(__file__).with_name("data").joinpath(f"datapath-{release}.json").read_text())
    kernel.messages = list(map(bytes.fromhex, recording["messages"]))
    return {int(number): name for number, name in recording["ports"].items()}, list(map(parse_flow, recording["lines"]))


def truncated(count):
    return [(number, number, "trunc(64),pf0vf1") for number in range(1, count + 1)]


@pytest.mark.parametrize("release", ["6.1", "6.12"])
def test_recorded_flows_read_as_ovs_printed_them(kernel, release):
    ports, printed = recorded(kernel, release)
    datapath = Datapath(ports)
    rows, outlines = datapath.flows()
    ours = {
        (ufid := ufid_from_cookie(COOKIE.pack(head, tail))): (*datapath.exact(ufid), outlines[kind].match, packets)
        for head, tail, _, packets, _, kind in zip(*rows.keys, *rows[1:])
    }
    assert len(ours) > 40
    assert ours == {
        flow.ufid: (flow.in_port, flow.chain, flow.match, flow.actions, flow.outline[0], flow.packets)
        for flow in printed
    }


def test_a_changed_byte_is_refused_or_leaves_the_outline_true_to_the_text(kernel):
    ports, _ = recorded(kernel, "6.1")
    chance, read = random.Random(0), 0
    for whole in kernel.messages[:] * 30:
        at = chance.randrange(32, len(whole))
        changed = whole[:12] + bytes(16) + whole[28:at] + bytes([chance.choice([0, 1, 5, 255])]) + whole[at + 1 :]
        kernel.messages = [whole, changed]
        with suppress(Damaged, Unreadable):
            datapath = Datapath(ports)
            rows, outlines = datapath.flows()
            exact = datapath.exact(ufid_from_cookie(bytes(16)))
            assert outlines[rows.kinds[1]] == exact._replace(match=Flow(match=exact.match).outline[0])
            read += 1
    assert read > 500


def test_many_flows_cost_ovs_nothing_and_the_busiest_keep_their_addresses(kernel):
    kernel.load(truncated(1000))
    sample = kernel.sample()
    report = report_json(assess(None, sample), show_all=False)
    assert "ovs type=ovs" not in kernel.requests
    assert len(sample.flows) < 100
    assert report["summary"]["flows"]["software"] == sum(causes(report).values()) == 1000
    assert [flow["match"] for flow in report["flows"]] == [flow.match for flow in kernel.in_ovs[:-21:-1]]


def test_a_flow_that_the_dump_repeats_counts_once(kernel):
    kernel.load(truncated(300) + truncated(40))
    assert kernel.check()["summary"]["flows"]["total"] == 300


@pytest.mark.parametrize("fault", ["an unknown action", "an error", "too many kinds"])
def test_what_the_kernel_does_not_tell_in_full_is_asked_of_ovs(kernel, fault, monkeypatch):
    kernel.load(truncated(300))
    if fault == "an error":
        kernel.end = framed(3, struct.pack("=i", -errno.EMSGSIZE))
    elif fault == "too many kinds":
        monkeypatch.setattr("offload_checks.datapath.dump.MOST_KINDS", 2)
    else:
        kernel.messages[200] = kernel.messages[200].replace(TRUNCATE, attr(99, u32(64)))
    assert kernel.check()["summary"]["flows"]["total"] == 300
    assert "ovs type=ovs" in kernel.requests


@pytest.mark.parametrize("first_from_ovs", [False, True])
def test_a_report_is_the_same_from_the_kernel_as_from_ovs(kernel, monkeypatch, first_from_ovs):
    chance = random.Random(1)

    def fresh(numbers):
        return [(each, chance.choice([0, chance.randrange(10**6)]), chance.choice([*ACTIONS])) for each in numbers]

    kernel.load(flows := fresh(range(1, 1500)))
    with monkeypatch.context() as patch:
        patch.setattr(scan, "SMALL_HOST", 10**6 if first_from_ovs else 10)
        ours, theirs = kernel.sample(), kernel.sample(aggregate=False)
    assert outcome(assess(None, ours)) == outcome(assess(None, theirs))

    def aged(packets):
        return min(packets, 3) if chance.random() < 0.02 else packets + chance.randrange(10**5)

    kernel.load([(each, aged(packets), actions) for each, packets, actions in flows[100:]] + fresh(range(2000, 2100)))
    later = kernel.sample(ours)
    assert len(later.flows) < 1000
    assert outcome(assess(ours, later)) == outcome(assess(theirs, kernel.sample(theirs, aggregate=False)))
