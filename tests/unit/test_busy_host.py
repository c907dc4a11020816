"""Whole scans of a host with many filters, against a scripted kernel and OVS."""

import errno
import random
import struct
from dataclasses import dataclass, replace

import pytest

from agent.daemon.digest import count_flows
from agent.reports.check import report_json, report_lines
from agent.reports.top import screen
from offload_checks.analysis.assessment import assess
from offload_checks.collect import from_tc, scan
from offload_checks.model.flows import Flow, ufid_from_cookie
from offload_checks.model.host import DatapathPort, Qdisc
from offload_checks.tc.layout import TCMSG
from ovs_flows.model import Switch
from switchdev import netlink
from switchdev.model import Inventory
from switchdev.netlink import attribute as attr
from tests.unit.tc_messages import DONE, IN_HW, NOT_IN_HW, SKIP_HW, action, datagram, flower, parameters, redirect, u32

PORTS = {"pf0vf0": 7, "pf0vf1": 8, "stray": 9}
IPV4, ARP = b"\x08\x00", b"\x08\x06"


@dataclass(frozen=True)
class Filter:
    number: int
    port: str = "pf0vf0"
    flags: int = IN_HW
    hardware: int = 0
    software: int = 0
    chain: int = 0
    recirc: int = 0
    eth_type: bytes = IPV4

    @property
    def cookie(self):
        return struct.pack("=4I", self.number, 1, 2, 3)

    def message(self, terse):
        packets = self.hardware + self.software
        counters = {"packets": packets, "hardware": self.hardware, "size": 64 * packets, "cookie": self.cookie}
        if terse:
            last = action("gact" if self.recirc else "mirred", **counters)
        elif self.recirc:
            last = action("gact", options=attr(2, parameters(2 << 28 | self.recirc)), **counters)
        else:
            last = redirect(index=self.number, **counters)
        keys = {} if terse else {4: b"\x02\0" + u32(self.number), 8: self.eth_type}
        return flower(last, handle=self.number, chain=self.chain, flags=self.flags, keys=keys)


class Host:
    def __init__(self, monkeypatch):
        self.filters, self.in_ovs, self.offloading = [], [], True
        self.gone, self.skipped = set(), set()  # since the terse dump; by a full dump
        self.requests, self.skipped_lines = [], 0
        switch = lambda timeout: Switch(other_config={"hw-offload": str(self.offloading)})  # noqa: E731
        monkeypatch.setattr(netlink, "datagrams", self.ask)
        monkeypatch.setattr(scan, "SMALL_HOST", 10)
        monkeypatch.setattr(scan, "Vswitchd", lambda _: self)
        monkeypatch.setattr(scan, "read_switch", switch)
        monkeypatch.setattr(scan, "read_qdiscs", lambda: (dict.fromkeys(PORTS, Qdisc("ingress")), PORTS))
        monkeypatch.setattr(scan.appctl, "vswitchd_pid", lambda: 1)

    def ask(self, _protocol, kind, payload, dump=True, capacity=None):
        if kind != 46:
            return [DONE]
        _, index, handle, *_ = TCMSG.unpack_from(payload)
        terse = dump and len(payload) > TCMSG.size
        self.requests.append("terse" if terse else "full" if dump else "one")
        hidden = () if terse else self.gone | self.skipped if dump else self.gone
        there = [each for each in self.filters if PORTS[each.port] == index and each.number not in hidden]
        if not dump and not (there := [each for each in there if each.number == handle]):
            raise OSError(errno.ENOENT, "Specified filter handle not found")
        return [
            *(datagram(each.message(terse) for each in there[at : at + 50]) for at in range(0, len(there), 50)),
            DONE,
        ]

    def ports(self):
        return DatapathPort(1, "pf0vf0"), DatapathPort(2, "pf0vf1")

    def version(self):
        return ""

    def upcalls(self):
        return None

    def dump(self, types, _expected):
        self.requests.append(f"ovs type={types}")
        return iter(self.in_ovs if types == "ovs" else ())

    def sample(self, previous=None, aggregate=True):
        sample = scan.take_sample(previous, aggregate=aggregate, dated=False, read_inventory=Inventory)
        return replace(sample, clock=previous.clock + 2 if previous else 0, datapath_clock=None)

    def check(self):
        return report_json(assess(None, self.sample()), show_all=False)


@pytest.fixture
def host(monkeypatch):
    return Host(monkeypatch)


def healthy(count, **fields):
    return [Filter(number, hardware=number, **fields) for number in range(1, count + 1)]


def causes(report):
    return {each["id"]: each["flows"] for each in report["causes"]}


def test_healthy_filters_cost_one_terse_dump_and_few_objects(host):
    host.filters = healthy(1000)
    sample = host.sample()
    report = report_json(assess(None, sample), show_all=False)
    assert host.requests == ["terse"] * 3 + ["ovs type=ovs"]
    assert len(sample.flows) == 21
    assert report["summary"]["flows"] == {"total": 1000, "hardware": 1000, "software": 0, "unknown": 0}
    assert [flow["packets"] for flow in report["flows"]] == list(range(1000, 980, -1))


def test_a_few_software_filters_are_fetched_one_by_one_and_ovs_is_not_asked(host):
    host.filters = [*healthy(1000), Filter(2000, flags=SKIP_HW, software=5)]
    report = host.check()
    assert set(host.requests) == {"terse", "one", "ovs type=ovs"}
    assert causes(report) == {"tc-policy": 1}
    assert report["flows"][0]["match"] == "recirc_id(0),in_port(pf0vf0),eth(dst=02:00:d0:07:00:00),eth_type(0x0800)"


def test_a_filter_that_expires_is_dropped_and_one_that_a_dump_skips_is_not(host, decoder):
    host.filters = [Filter(number, flags=SKIP_HW) for number in range(1, 301)]
    host.gone, host.skipped = {5, 6}, {7}
    assert causes(host.check()) == {"tc-policy": 298}


def test_a_filter_that_cannot_be_read_in_full_makes_the_scan_blind(host, monkeypatch):
    host.filters = [*healthy(100), Filter(2000, flags=NOT_IN_HW, eth_type=ARP)]

    def refuse(*_):
        raise OSError(errno.ENOBUFS, "No buffer space available")

    monkeypatch.setattr("offload_checks.tc.dump.read_filter", refuse)
    report = host.check()
    assert (report["status"], report["summary"]["flows"]["total"]) == ("blind", 101)
    assert "No buffer space" in report["sources"]["tc"]["error"]


def test_with_offload_off_every_filter_that_ovs_denies_is_an_orphan(host):
    host.filters, host.offloading = healthy(500), False
    report = assess(None, host.sample())
    assert causes(report_json(report, False)) == {"orphaned-filter": 500}
    assert count_flows(report).orphaned == 500
    assert "  - and 495 more; --all lists them" in report_lines(report, False)


def test_many_small_software_counts_add_up_to_no_leak(host):
    host.filters = [Filter(number, software=8) for number in range(1, 500)]
    assert causes(host.check()) == {}


def test_a_leak_shows_though_its_filter_was_in_an_aggregate_before(host):
    host.filters = healthy(500)
    before = host.sample()
    host.filters[3] = replace(host.filters[3], software=30)
    report = assess(before, host.sample(before))
    (leaking,) = (verdict.flow for verdict in report.verdicts if verdict.cause)
    assert (leaking.handle, leaking.rate, leaking.software_rate) == (4, 15, 15)
    assert "500 of 500 flows in hardware" in screen(report, 24)[0]


def test_idle_later_stages_name_the_software_stage_before_them(host):
    later = [Filter(number, chain=4) for number in range(1001, 1201)]
    host.filters = [*healthy(100), *later, Filter(2000, flags=SKIP_HW, software=50, recirc=4)]
    assert causes(host.check()) == {"tc-policy": 1, "earlier-stage": 200}


def test_of_many_datapath_flows_the_busiest_keep_their_addresses(host, monkeypatch):
    monkeypatch.setattr(from_tc, "EXACT_DATAPATH_FLOWS", 30)
    host.in_ovs = [
        Flow(ufid_from_cookie(u32(n) * 4), "pf0vf0", "software", "ovs", n, match=f"udp(src={n})", actions="trunc(64),2")
        for n in range(100)
    ]
    sample = host.sample()
    report = report_json(assess(None, sample), False)
    assert [flow["match"] for flow in report["flows"]] == [f"udp(src={n})" for n in range(99, 79, -1)]
    assert (causes(report), len({id(flow.match) for flow in sample.flows})) == ({"unsupported-action": 100}, 31)


def random_filter(chance, number):
    flags = chance.choice([IN_HW, IN_HW, IN_HW, NOT_IN_HW, SKIP_HW])
    chain = chance.choice([0, 0, 3])
    return Filter(
        number,
        port=chance.choice(["pf0vf0", "pf0vf0", "pf0vf0", "pf0vf1", "stray"]),
        flags=flags,
        hardware=chance.choice([0, 1, 1]) * chance.randrange(10**6) * (flags == IN_HW),
        software=chance.choice([0, 0, 0, 3, 40]) if flags == IN_HW else chance.randrange(10**6),
        chain=chain,
        recirc=0 if chain else chance.choice([0, 3]),
        eth_type=chance.choice([IPV4] * 5 + [ARP]),
    )


def aged(chance, old):
    if chance.random() < 0.02:
        return replace(old, hardware=min(old.hardware, 7), software=min(old.software, 1))  # expired, and came back
    more = chance.randrange(10**5)
    if old.flags != IN_HW or chance.random() < 0.02:
        return replace(old, software=old.software + more)
    return replace(old, hardware=old.hardware + more)


def outcome(report):
    """All that a report says, but for which of equally busy flows it lists, and their text."""
    document = report_json(report, show_all=False)
    groups = {
        (each["id"], each["fix"]): (each["flows"], each["software_packets"], each["software_rate"])
        for each in document["causes"]
    }
    listed = [
        (flow["software_rate"], flow["software_packets"]) if flow["cause"] else (flow["rate"], flow["packets"])
        for flow in document["flows"]
    ]
    return document["summary"], groups, listed, report.tallies


@pytest.mark.parametrize("seed", range(3))
def test_aggregating_changes_nothing_that_a_report_says(host, seed, decoder):
    chance = random.Random(seed)
    host.filters = [random_filter(chance, number) for number in range(1, 2500)]
    first = {aggregate: host.sample(aggregate=aggregate) for aggregate in (True, False)}
    host.filters = [aged(chance, each) for each in host.filters[100:]]
    host.filters += [random_filter(chance, number) for number in range(3000, 3100)]
    second = {aggregate: host.sample(first[aggregate], aggregate) for aggregate in (True, False)}
    assert len(second[True].flows) < len(second[False].flows) == len(host.filters)
    assert outcome(assess(None, first[True])) == outcome(assess(None, first[False]))
    assert outcome(assess(first[True], second[True])) == outcome(assess(first[False], second[False]))
