"""Rates from hardware counters that the driver refreshes only now and then, against a scripted driver and clock."""

import errno
import itertools
import random
import struct
import time
from dataclasses import dataclass

import pytest

from offload_checks.analysis.assessment import assess
from offload_checks.check import take_samples, watch
from offload_checks.collect import scan
from offload_checks.model.host import DatapathPort, Kernel, Qdisc
from offload_checks.model.sample import Counters, PortCounters
from offload_checks.tc.layout import TCMSG
from ovs_flows.model import Switch
from switchdev import netlink
from switchdev.model import Eswitch, Inventory, Nic
from switchdev.netlink import attribute as attr
from tests.unit.tc_messages import DONE, IN_HW, action, datagram, flower, parameters

PORTS = {"pf0vf0": 7, "pf1vf0": 8}
NOW = 100


@dataclass
class DropRule:
    """No port delivers its packets, so only its counter bears witness for them."""

    port: str
    rate: float
    start: float = 0
    end: float = 1e9
    software: int = 0

    def packets(self, clock):
        return int(self.rate * max(min(clock, self.end) - self.start, 0))


class Host:
    """Each PF refreshes in its own time, and with `churn` is up to a second late."""

    skipped_lines = 0

    def __init__(self, monkeypatch, seed, rules, churn=False):
        self.random, self.rules, self.clock = random.Random(seed), rules, NOW
        self.refreshes = {
            port: list(itertools.accumulate(self.gap(churn) for _ in range(200))) for port in sorted(PORTS)
        }
        for times in self.refreshes.values():
            phase = self.random.random()
            times[:] = [each + phase for each in times]
        monkeypatch.setattr(time, "monotonic", lambda: self.clock)
        monkeypatch.setattr(time, "sleep", self.sleep)
        monkeypatch.setattr(netlink, "datagrams", self.ask)
        monkeypatch.setattr("offload_checks.collect.extack.sweep", lambda: None)
        monkeypatch.setattr(scan, "SMALL_HOST", 0)
        monkeypatch.setattr(scan, "Vswitchd", lambda _: self)
        monkeypatch.setattr(scan, "observe", lambda: Inventory((Nic("pf", total_vfs=8, eswitch=Eswitch("switchdev")),)))
        monkeypatch.setattr(scan, "read_kernel", Kernel)
        monkeypatch.setattr(scan, "read_counters", self.counters)
        monkeypatch.setattr(scan, "read_switch", lambda timeout: Switch(other_config={"hw-offload": "true"}))
        monkeypatch.setattr(scan, "read_qdiscs", lambda: (dict.fromkeys(PORTS, Qdisc("ingress")), PORTS))
        monkeypatch.setattr(scan.appctl, "vswitchd_pid", lambda: 1)

    def gap(self, churn):
        return 1.024 + churn * self.random.random() * 0.95

    def sleep(self, seconds):
        self.clock += seconds

    def counters(self, _host):
        self.sleep(self.random.random() / 4)
        sent = {port: sum(rule.packets(self.clock) for rule in self.rules if rule.port == port) for port in PORTS}
        ports = {port: PortCounters("representor", PORTS[port], sent[port], cpu_rx_packets=0) for port in PORTS}
        return Counters(self.clock, ports)

    def message(self, handle, rule, terse):
        done = [each for each in self.refreshes[rule.port] if each <= self.clock]
        hardware = rule.packets(done[-1])
        last_use = next(each for each in done if rule.packets(each) == hardware) if hardware else rule.start
        times = attr(1, struct.pack("=4Q", 0, max(round((self.clock - last_use) * 100), 0), 0, 0))
        packets, cookie = hardware + rule.software, struct.pack("=4I", handle, 1, 2, 3)
        options = None if terse else attr(2, parameters(2)) + times
        return flower(action("gact", packets, hardware, 64 * packets, cookie, options), handle=handle, flags=IN_HW)

    def ask(self, _protocol, kind, payload, dump=True, capacity=None):
        if kind != 46:
            return [DONE]
        self.sleep(self.random.random() / 20)
        _, index, handle, *_ = TCMSG.unpack_from(payload)
        there = {n: rule for n, rule in enumerate(self.rules, 1) if PORTS[rule.port] == index and handle in (0, n)}
        if not dump and not there:
            raise OSError(errno.ENOENT, "Specified filter handle not found")
        terse = dump and len(payload) > TCMSG.size
        return [datagram(self.message(*each, terse) for each in there.items()), DONE] if there else [DONE]

    def ports(self):
        return tuple(DatapathPort(index, name) for name, index in PORTS.items())

    def version(self):
        return ""

    def upcalls(self):
        return None

    def dump(self, _types, _expected):
        return iter(())


@pytest.mark.parametrize("churn", [False, True])
@pytest.mark.parametrize("interval", [0.1, 1, 2])
def test_a_steady_rate_reads_true_whenever_the_refreshes_fall(monkeypatch, interval, churn):
    ended = [DropRule("pf0vf0", 10**6, end=50) for _ in range(10)]
    for seed in range(15):
        host = Host(monkeypatch, seed, [*ended, DropRule("pf0vf0", 500), DropRule("pf1vf0", 500, software=40)], churn)
        report = assess(*take_samples(interval, host.sleep))
        rates = [each.flow.rate for each in report.verdicts if each.flow.rate]
        assert rates == pytest.approx([500, 500], rel=0.03), seed
        assert report.packets.ratio > 0.96
        assert not report.has_finding


@pytest.mark.parametrize("start", [NOW + tenths / 10 for tenths in range(-10, 15, 2)])
def test_a_flood_that_has_just_met_a_drop_rule_is_no_finding(monkeypatch, start):
    host = Host(monkeypatch, 1, [DropRule("pf0vf0", 5), DropRule("pf0vf0", 5000, start)])
    report = watch(1, None, aggregate=True)
    assert not report.has_finding
    assert host.clock < NOW + 7


def test_a_young_filters_first_packets_are_no_leak_in_the_totals(monkeypatch):
    Host(monkeypatch, 1, [DropRule("pf0vf0", 5000, NOW, software=60)])
    assert assess(*take_samples(0)).has_finding
    assert not watch(0, None, aggregate=True).has_finding


def test_an_idle_host_is_not_waited_for(monkeypatch):
    host = Host(monkeypatch, 1, [DropRule("pf0vf0", 500, end=50)])
    before, after = take_samples(0.1, host.sleep)
    assert after.clock - before.clock < 0.5
