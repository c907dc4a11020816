"""Two samples of a host whose VMs a and b talk through stateful ACLs, in stages as OVN makes them."""

from dataclasses import replace
from itertools import count

from offload_checks.analysis.acceptance import STRICT
from offload_checks.analysis.assessment import assess
from offload_checks.model.census import Census, Phase, Zone, census_entry
from offload_checks.model.flows import Flow
from offload_checks.model.sample import Counters, PortCounters
from tests.unit import doctor_hosts as make

A, B = "pf0vf0", "pf0vf1"
NEW, ESTABLISHED = "ct_state(+new-est+trk),", "ct_state(-new+est+trk),"
TCP, UDP, ICMP, ANY = (f"eth_type(0x0800),ipv4({key}frag=no)" for key in ("proto=6,", "proto=17,", "proto=1,", ""))
LOGGED = "userspace(pid=1,controller(reason=7)),"
AGE = 100  # seconds for which the traffic has run
HOST = make.kernel(make.healthy(), options=None)


class Traffic:
    """Rates are per second."""

    def __init__(self, seconds=2):
        self.seconds, self.flows, self.zones, self.cpu = seconds, [], {}, {A: 0, B: 0}
        self._names = count(1)

    def flow(self, port, chain, match, actions, software=0, hardware=0, layer="tc", age=AGE):
        self.flows.append((port, chain, match, actions, software, hardware, layer, age))
        self.cpu[port] += software if chain == 0 else 0
        return self

    def entries(self, zones, phase, held=0, rate=0):
        for zone in zones:
            old, new = self.zones.setdefault(zone, ([], []))
            old += [census_entry(next(self._names), phase) for _ in range(held)]
            new += [census_entry(next(self._names), phase) for _ in range(round(rate * self.seconds))]
        return self

    def connections(self, rate, leak=0, hardware=1000, first=ANY, age=AGE):
        """Each has five packets either way. `leak` is what an established connection adds from a."""
        sent = 4 * rate + leak
        self.flow(A, 0, first, "ct(zone=1,nat),recirc(0x1)", sent + rate, hardware, age=age)
        self.flow(A, 1, NEW + TCP, "ct(commit,zone=1,mark=0/0x1),ct(zone=2,nat),recirc(0x2)", rate, age=age)
        self.flow(A, 2, NEW + TCP, f"ct(commit,zone=2,mark=0/0x1),{B}", rate, age=age)
        self.flow(A, 1, ESTABLISHED + TCP, "ct(zone=2,nat),recirc(0x3)", sent, hardware, age=age)
        self.flow(A, 3, ESTABLISHED + TCP, B, sent, hardware, age=age)
        self.flow(B, 0, first, "ct(zone=2,nat),recirc(0x4)", 5 * rate, hardware, age=age)
        self.flow(B, 4, ESTABLISHED + ANY, "ct(zone=1,nat),recirc(0x5)", 5 * rate, hardware, age=age)
        self.flow(B, 5, ESTABLISHED + ANY, A, 5 * rate, hardware, age=age)
        return self.entries((1, 2), Phase.CLOSED, round(20 * rate), rate).entries((1, 2), Phase.IN_NIC, 1)

    def pings(self, rate):
        self.flow(A, 0, ICMP, "ct(zone=1,nat),recirc(0x11)", rate)
        self.flow(A, 0x11, ESTABLISHED + ICMP, B, rate)
        return self.entries((1, 2), Phase.ICMP, 1)

    def sample(self, elapsed):
        flows, fast = [], dict.fromkeys(self.cpu, 0)
        for number, (port, chain, match, actions, software, hardware, layer, age) in enumerate(self.flows, 1):
            if (lived := age - self.seconds + elapsed) > 0:
                slow, quick = round(software * lived), round(hardware * lived)
                place, split, handle = ("hardware", quick, number) if layer == "tc" else ("software", None, None)
                counts = slow + quick, split, 64 * (slow + quick)
                flows.append(Flow(f"u{number}", port, place, layer, *counts, chain, match, actions, handle))
                fast[port] += 0 if "recirc" in actions else round(hardware * elapsed)
        cpu = {port: round(rate * elapsed) for port, rate in self.cpu.items()}
        ports = {
            port: PortCounters("representor", 1, fast[port] + cpu[port], 0, fast[to] + cpu[to], cpu[port], 0, cpu[to])
            for port, to in ((A, B), (B, A))
        }
        zones = (Zone(zone, tuple(old + new * bool(elapsed))) for zone, (old, new) in self.zones.items())
        census = Census(elapsed, tuple(zones))
        return replace(HOST, flows=flows, counters=Counters(elapsed, ports), clock=elapsed, census=census)

    def report(self, policy=STRICT):
        return assess(self.sample(0), self.sample(self.seconds), policy)
