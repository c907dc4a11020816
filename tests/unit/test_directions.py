"""Traffic towards a VM, and packets that no flow of OVS sees."""

from dataclasses import replace

import pytest

from agent.reports.check import report_json, report_lines
from agent.reports.top import screen
from offload_checks.analysis.accounting import Paths, host_packets
from offload_checks.analysis.assessment import assess
from offload_checks.model.sample import Counters
from ovs_flows.model import Interface, Port
from tests.unit import doctor_hosts as make
from tests.unit.ovn_traffic import TCP, A, B, Traffic
from tests.unit.test_accounting import one_second, port, verdict

TUNNEL = "genev_sys_6081"
# a sends 100 packets in hardware, and gets 100 that the CPU decapsulates. 40 more are for the host.
DECAP = {
    A: port(rx=100, tx=100, cpu_tx=100),
    "p0": port("uplink", rx=140, cpu=140, tx=100),
    TUNNEL: port("tunnel", rx=100, cpu=100),
}


@pytest.mark.parametrize("on_bridge", [False, True])
def test_decap_in_software_halves_the_hosts_ratio(on_bridge):
    own = [verdict("p0", 0, 140, "host-traffic")] * on_bridge
    ports = one_second(DECAP, verdict(A, 100), verdict(TUNNEL, 0, 100, "tunnel-match"), *own)
    assert host_packets(ports) == Paths(100, 100)
    assert (ports[A].packets, ports[A].out) == (Paths(100), Paths(0, 100))
    assert ports["p0"].causes == {"tunnel-match": 100, "host-traffic" if on_bridge else "unattributed": 40}


def test_the_hosts_own_traffic_and_what_no_vm_got_leave_its_ratio_alone():
    counters = {A: port(rx=100, tx=100), "p0": port("uplink", rx=9100, cpu=9000, tx=100)}
    flows = verdict(A, 100), verdict("p0", 100), verdict("p0", 0, 500, "flood")
    assert host_packets(one_second(counters, *flows)) == Paths(200)


def test_check_and_top_show_both_directions_of_a_vm():
    host = make.ports(make.healthy(), Port(A, (Interface(A, ofport=1, external_ids={"vm-id": "web"}),)))
    zero = {name: port(each.role) for name, each in DECAP.items()}
    before, after = (replace(host, counters=Counters(at, ports), clock=at) for at, ports in ((1, zero), (2, DECAP)))
    report = assess(before, after)
    [vm] = report_json(report, False)["vms"]
    assert (vm["ratio"], vm["sent"]["offload_ratio"], vm["received"]["offload_ratio"]) == (0.5, 1, 0)
    assert f"{A} 0 web 0.0% 0 100".split() in map(str.split, report_lines(report, False))
    assert ["web", "50.0%", "100", "100", "0", "100.0%", "0.0%"] in map(str.split, screen(report, 30))


def strays(traffic, rate):
    traffic.cpu[A] += rate
    return [notice.id for notice in traffic.report().notices]


@pytest.mark.parametrize("rate", [5, 50, 5000])
def test_a_port_whose_packets_bypass_ovs_is_a_finding_at_any_rate(rate):
    assert strays(Traffic(1), rate) == ["unattributed-software"]
    assert strays(Traffic(1).flow(A, 0, TCP, B), rate) == ["unattributed-software"]


def test_packets_that_a_flow_may_have_carried_are_not():
    assert strays(Traffic(1).flow(A, 0, TCP, B, age=0.5), 50) == []
    assert strays(Traffic(1).flow(A, 0, "eth_type(0x0806)", B, 1, layer="ovs"), 50) == []
    assert strays(Traffic(60), 50) == []
    assert strays(Traffic(1), 2) == []
