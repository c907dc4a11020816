"""An eswitch that hands no packet to the CPU, by its driver's log and by its counters."""

from dataclasses import replace

import pytest

from offload_checks.analysis.assessment import assess
from offload_checks.collect.sources.eswitch_log import Leaks
from offload_checks.doctor import examine
from offload_checks.model.sample import Counters, PortCounters
from tests.unit import doctor_hosts as make
from tests.unit.doctor_hosts import PF0, PF1

GROUP = "mlx5_core {}: mlx5_destroy_flow_group:2306:(pid 912): Flow group 12 wasn't destroyed, refcount > 1"
TABLE = "mlx5_core {}: mlx5_destroy_flow_table:2295:(pid 912): Flow table 7 wasn't destroyed, refcount > 1"
ENABLED = "mlx5_core {}: E-Switch: Enable: mode(OFFLOADS), nvfs(2), active vports(3)"
IDLE = make.flows(make.healthy())


@pytest.mark.parametrize(
    ("lines", "leaked"),
    [
        ([(ENABLED, PF0), (GROUP, PF0), (GROUP, PF0), (TABLE, PF0)], {PF0}),
        ([(GROUP, PF0), (TABLE, PF0), (ENABLED, PF1)], {PF0}),
        ([(GROUP, PF0), (TABLE, PF0), (ENABLED, PF0)], set()),
        ([(GROUP, PF1), (TABLE, PF0)], set()),
        ([("someone: " + GROUP, PF0), ("someone: " + TABLE, PF0)], set()),
    ],
)
def test_a_leak_lasts_until_its_eswitch_is_enabled_again(lines, leaked):
    leaks = Leaks()
    for line, pci in lines:
        leaks.follow([line.format(pci)])
    assert leaks.functions == leaked


def is_broken(sample=IDLE, sent=0, earlier=0, uplink=(0, 0), delivered=0):
    """VF 0 has had `earlier` packets reach the CPU. `uplink` is its packets, and those that reached the CPU."""

    def counters(clock, grown):
        ports = {
            "pf0vf0": PortCounters("representor", 4, earlier + sent * grown, cpu_rx_packets=earlier),
            "pf0vf1": PortCounters("representor", 5, tx_packets=delivered * grown, cpu_rx_packets=0),
            "p0": PortCounters("uplink", 2, uplink[0] * grown, cpu_rx_packets=uplink[1] * grown),
        }
        return Counters(clock, ports)

    before, after = replace(make.earlier(sample), counters=counters(1, 0)), replace(sample, counters=counters(2, 1))
    by_check = "slow-path-broken" in [each.id for each in assess(before, after).notices]
    assert by_check == ("slow-path-broken" in [each.id for each in examine(before, after).findings])
    return by_check


def test_the_log_convicts_an_idle_eswitch_but_not_one_that_works():
    logged = replace(IDLE, leaked_tables=(PF0,))
    assert is_broken(logged)
    assert not is_broken(logged, uplink=(1, 1))


def test_lost_packets_convict_it_without_the_log():
    assert is_broken(sent=1)
    assert is_broken(sent=3, earlier=100, uplink=(50, 0))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"sent": 1, "earlier": 100}, id="a packet on its way"),
        pytest.param({"uplink": (500, 0)}, id="RDMA on the uplink"),
        pytest.param({"sent": 500, "delivered": 500}, id="someone else's rule forwards"),
        pytest.param({"sent": 500, "sample": make.flows(IDLE, make.flow(1, "pf0vf0", "drop"))}, id="a drop rule"),
        pytest.param({"sent": 500, "sample": make.link(IDLE, "pf0vf0", up=False)}, id="the representor is down"),
        pytest.param({"sent": 500, "sample": make.host(IDLE, failures={"tc": "denied"})}, id="filters unknown"),
        pytest.param({"sent": 500, "sample": make.nic(IDLE, driver="ice")}, id="another driver"),
    ],
)
def test_other_packets_that_miss_the_cpu_do_not(case):
    assert not is_broken(**case)
