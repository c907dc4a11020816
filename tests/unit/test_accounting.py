"""The offload ratio, and the rates of flows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from offload_checks.analysis.accounting import UNATTRIBUTED, Paths, account, host_packets, tally_flows
from offload_checks.collect.counters import port_counters
from offload_checks.model.flows import Cause, Flow, Verdict
from offload_checks.model.rates import Period, growth, with_rates
from offload_checks.model.sample import Counters, PortCounters
from switchdev.model import LinkStatistics, Nic


def port(role="representor", rx=0, cpu=0, tx=0, cpu_tx=0, dropped=0, index=1):
    cpu_bytes = None if cpu is None else cpu * 100
    return PortCounters(role, index, rx, rx * 100, tx, cpu, cpu_bytes, None if cpu is None else cpu_tx, dropped)


def verdict(in_port, hardware=0, software=0, cause=None, chain=0, actions=None):
    flow = Flow(
        in_port=in_port, hardware_packets=hardware, chain=chain, rate=hardware + software, software_rate=software
    )
    return Verdict(replace(flow, actions=actions), cause and Cause(cause, "", "", "certain"))


def one_second(ports, *verdicts):
    zero = {name: port(each.role, cpu=each.cpu_rx_packets and 0) for name, each in ports.items()}
    return account(Counters(5, zero), Counters(6, ports), tally_flows(verdicts, rates=True))


def test_a_mix_is_read_though_no_scan_saw_its_flows():
    ports = one_second({"a": port(rx=1000, cpu=300), "b": port(tx=1000, cpu_tx=300)})
    assert ports["a"].packets == Paths(700, 300, 0)
    assert ports["a"].bytes == Paths(70_000, 30_000, 0)
    assert ports["a"].causes == {UNATTRIBUTED: 300}
    assert ports["b"].packets.ratio is None
    assert host_packets(ports).ratio == 0.7


@pytest.mark.parametrize("admitted", [900, 0])
def test_packets_lost_before_the_cpu_are_not_hardware(admitted):
    ports = one_second({"a": port(rx=1000, cpu=100, dropped=admitted), "b": port(tx=100, cpu_tx=100)})
    assert (ports["a"].packets, ports["a"].dropped) == (Paths(0, 100, 900), admitted)


@pytest.mark.parametrize("seen_by_tc", [5000, 0])
def test_another_ports_offloaded_traffic_does_not_cover_for_silent_drops(seen_by_tc):
    counters = {"a": port(rx=1000, cpu=100), "b": port(tx=5100, cpu_tx=100), "c": port(rx=5000)}
    ports = one_second(counters, verdict("c", hardware=seen_by_tc))
    assert (ports["a"].packets.ratio, ports["c"].packets.ratio) == (0, 1)


def test_reading_ports_one_after_another_leaves_nothing_unaccounted():
    before = Counters(0, {"a": port(), "b": port(), "c": port()}, spread=0.04)
    after = Counters(1, {"a": port(rx=200), "b": port(tx=192), "c": port(rx=200, cpu=10)}, spread=0.01)
    ports = account(before, after, {})
    assert (ports["a"].packets, ports["c"].packets) == (Paths(200, 0, 0), Paths(0, 10, 190))


def test_a_drop_rule_in_the_nic_counts_as_hardware_once_however_many_chains_it_takes():
    ports = one_second({"a": port(rx=1000)}, verdict("a", hardware=500), verdict("a", hardware=500, chain=3))
    assert ports["a"].packets == Paths(500, 0, 500)


def test_a_first_stage_in_hardware_does_not_cover_for_drops_before_a_stage_in_software():
    flows = verdict("a", hardware=1000, actions="ct,recirc(0x1)"), verdict("a", 0, 50, "x", chain=1, actions="tap0")
    assert one_second({"a": port(rx=1000, cpu=50)}, *flows)["a"].packets == Paths(0, 50, 950)


def test_taps_are_software_while_uplinks_internal_ports_and_tunnels_stay_out_of_the_hosts_ratio():
    counters = {
        "a": port(rx=300),
        "tap": port("software", rx=100, cpu=100),
        "p0": port("uplink", rx=900, cpu=400),
        "br0": port("internal", rx=50, cpu=50),
        "vxlan_sys_4789": port("tunnel", rx=200, cpu=200),
    }
    ports = one_second(counters, verdict("a", hardware=300), verdict("vxlan_sys_4789", 500, 200, "x"))
    assert host_packets(ports) == Paths(300, 100, 0)
    assert "vxlan_sys_4789" not in ports
    assert (ports["p0"].packets, ports["p0"].causes) == (Paths(500, 400, 0), {"x": 200, UNATTRIBUTED: 200})


def test_a_recirculated_packet_has_one_cause():
    flows = verdict("a", 0, 60, "first"), verdict("a", 0, 100, "later", chain=2)
    assert one_second({"a": port(rx=100, cpu=100)}, *flows)["a"].causes == {"first": 60, "later": 40}


def test_without_a_slow_path_counter_only_flows_attribute():
    counters = {"a": port(rx=1000, cpu=None), "b": port(tx=1000)}
    assert one_second(counters, verdict("a", 600), verdict("a", 0, 300, "x"))["a"].packets == Paths(600, 300, 100)


@pytest.mark.parametrize("before", [{}, {"a": port(index=9)}, {"a": port(rx=5000)}, {"a": port(cpu=None)}])
def test_a_port_with_no_baseline_shows_no_traffic(before):
    assert account(Counters(0, before), Counters(1, {"a": port(rx=1000, cpu=1)}), {})["a"].packets == Paths()


amounts = st.integers(0, 2**40)
any_port = st.builds(port, st.sampled_from(["representor", "uplink"]), amounts, amounts, amounts, amounts, amounts)


@given(any_port, any_port, amounts, amounts)
def test_the_parts_are_never_negative_and_add_up(first, second, hardware, software):
    counters = {"a": first, "b": second}
    for name, traffic in one_second(counters, verdict("a", hardware, software, "x")).items():
        assert min(*vars(traffic.packets).values(), *vars(traffic.bytes).values(), traffic.dropped) >= 0
        assert traffic.packets.total == max(counters[name].rx_packets, counters[name].cpu_rx_packets)
        assert sum(traffic.causes.values()) == traffic.packets.software


def test_ethtools_totals_win_over_link_statistics_which_lag():
    driver = {"rx_packets": 3, "tx_packets": 2, "rx_bytes": 300, "rx_out_of_buffer": 1}
    driver |= {"vport_rx_packets": 10, "vport_tx_packets": 8, "vport_rx_bytes": 1000}
    stale, slow, nic = LinkStatistics(5, 4, 500), LinkStatistics(1, 1, 100), Nic("", driver="mlx5_core")
    assert port_counters("representor", 1, stale, None, driver, nic) == port(rx=10, cpu=3, tx=8, cpu_tx=2)
    assert port_counters("uplink", 1, stale, None, driver, nic).rx_dropped == 1
    assert port_counters("representor", 1, stale, slow, {}, nic) == port(rx=5, cpu=1, tx=4, cpu_tx=1)
    assert port_counters("representor", 1, stale, None, {}, nic) == port(rx=5, cpu=None, tx=4)


def in_hw(hardware, software, wrap=2**64):
    total = hardware + software
    return Flow(
        "u", place="hardware", packets=total % wrap, hardware_packets=hardware % wrap, bytes=total * 64, handle=1
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        pytest.param(in_hw(100, 500), in_hw(300, 500), (200, 0), id="old software packets"),
        pytest.param(None, in_hw(10, 500), (510, 0), id="born since"),
        pytest.param(in_hw(0, 1), in_hw(200, 4), (203, 0), id="being installed"),
        pytest.param(in_hw(100, 500), in_hw(100, 501), (1, 1), id="leaking slowly"),
        pytest.param(in_hw(9000, 0), in_hw(50, 20), (70, 0), id="expired and came back"),
        pytest.param(in_hw(2**32 - 10, 3, 2**32), in_hw(2**32 + 90, 3, 2**32), (100, 0), id="wrapped"),
    ],
)
def test_growth_of_an_in_hw_filter(old, new, expected):
    assert growth(old, new) == expected


def test_a_new_flow_counts_whole_unless_the_earlier_dump_failed():
    flow = Flow("u", place="software", layer="ovs", packets=30, bytes=3000)
    assert [each.software_rate for each in with_rates([], [flow], lambda _: Period(2, 2), complete=True)] == [15]
    assert [each.software_rate for each in with_rates([], [flow], lambda _: Period(2, 2), complete=False)] == [None]


def on_driver(driver, link, cpu_hit=None, role="representor"):
    nic = Nic("", driver=driver)
    zero = port_counters(role, 1, LinkStatistics(), cpu_hit and LinkStatistics(), {}, nic)
    return Counters(5, {"a": zero}), Counters(6, {"a": port_counters(role, 1, link, cpu_hit, {}, nic)})


def offloaded(packets):
    flow = Flow("u", "a", "hardware", "tc", packets, packets, packets * 1000, rate=packets, software_rate=0)
    return Verdict(flow, None)


A_THIRD_IN_SOFTWARE = tally_flows([offloaded(600), verdict("a", 0, 300, "x")], rates=True)


def test_a_bnxt_representor_counts_only_its_slow_path():
    traffic = account(*on_driver("bnxt_en", LinkStatistics(310, 5, 31_000, 500)), A_THIRD_IN_SOFTWARE)["a"]
    assert (traffic.packets, traffic.bytes) == (Paths(600, 310, 0), Paths(600_000, 31_000, 0))
    assert traffic.causes == {"x": 300, UNATTRIBUTED: 10}


@pytest.mark.parametrize(("linux", "cpu_hit"), [((6, 1), (7, 300, 700, 30_000)), ((6, 12), (300, 7, 30_000, 700))])
def test_an_ice_representor_counts_from_the_vfs_side_and_its_filters_count_nothing(monkeypatch, linux, cpu_hit):
    monkeypatch.setattr("switchdev.drivers.ice.running_linux", lambda: linux)
    counters = on_driver("ice", LinkStatistics(7, 900, 700, 90_000), LinkStatistics(*cpu_hit))
    traffic = account(*counters, tally_flows([offloaded(0)], rates=True))["a"]
    assert (traffic.packets, traffic.bytes) == (Paths(600, 300, 0), Paths(60_000, 30_000, 0))
    assert account(*counters, {})["a"].packets == Paths(0, 300, 600)


def test_an_ice_uplink_gets_no_ratio():
    counters = on_driver("ice", LinkStatistics(300, 0, 30_000), role="uplink")
    assert account(*counters, A_THIRD_IN_SOFTWARE)["a"].packets.ratio is None


@given(st.builds(LinkStatistics, amounts, amounts, amounts, amounts), st.sampled_from(["representor", "uplink"]))
def test_an_unknown_drivers_ratio_is_that_of_its_flows_whatever_its_counters_say(link, role):
    for cpu_hit in (None, LinkStatistics(), link):
        counters = on_driver("acme", link, cpu_hit, role)
        assert account(*counters, A_THIRD_IN_SOFTWARE)["a"].packets == Paths(600, 300, 0)
        assert account(*counters, {})["a"].packets.ratio is None
