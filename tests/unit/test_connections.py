"""Short connections and pings belong on the CPU, and must hide no fault. A packet counts for one cause."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.daemon.digest import software_packets
from agent.reports.check import report_json, report_lines
from offload_checks.analysis.assessment import assess
from offload_checks.analysis.recirculation import Pipelines, software_rate
from offload_checks.analysis.summary import groups
from offload_checks.collect.sources.conntrack import parse_entry, take_census
from offload_checks.model.census import Census, Phase, Zone, census_entry, turnover
from offload_checks.model.flows import Flow, Verdict
from tests.unit.ovn_traffic import ANY, ESTABLISHED, ICMP, LOGGED, NEW, TCP, UDP, A, B, Traffic

ANSWERED = "userspace(pid=1,slow_path(action))"


def rates(report, expected):
    """By cause, as the report's groups have them. The ports' counters, which the alerts read, must agree."""
    found, by_ports = {}, {}
    for group in groups(report.verdicts):
        if group.expected == expected and group.rate:
            found[group.id] = found.get(group.id, 0) + group.rate
    for key, packets in software_packets(report).items():
        if key.expected == expected:
            by_ports[key.cause] = by_ports.get(key.cause, 0) + packets / report.seconds
    assert by_ports == pytest.approx(found, abs=1)
    return pytest.approx(found, abs=1)


@pytest.mark.parametrize("first", [ANY, TCP])
@pytest.mark.parametrize("seconds", [1, 10, 300])
@pytest.mark.parametrize("rate", [1, 30, 300])
def test_short_connections_are_expected_and_their_rate_is_shown(rate, seconds, first):
    report = Traffic(seconds).connections(rate, first=first, age=1000).report()
    assert not report.has_finding
    assert rates(report, expected=True) == {"ct-handshake": 10 * rate}
    assert report_json(report, False)["summary"]["connection_rate"] == pytest.approx(rate)
    assert report_lines(report, False)[2].startswith(f"Connections: {rate}")


def test_the_scan_in_which_they_begin_is_no_finding_either():
    report = Traffic(5).connections(30, age=5).report()
    assert not report.has_finding
    assert rates(report, expected=True) == {"ct-handshake": 300}


@pytest.mark.parametrize("census", [True, False])
def test_one_sample_or_a_bundle_without_a_census_gives_the_same_verdict(census):
    traffic = Traffic().connections(30)
    before, after = (each if census else replace(each, census=None) for each in map(traffic.sample, (0, 2)))
    assert not assess(before, after).has_finding
    assert not assess(None, after).has_finding
    assert assess(None, Traffic().connections(30, leak=5000).sample(2)).has_finding


def test_the_table_counts_connections_where_no_rule_matches_new_ones():
    traffic = Traffic().flow(A, 0, TCP, f"ct(commit,zone=9,nat(src=192.0.2.1)),{B}", 200, 1000)
    assert traffic.report().has_finding
    report = traffic.entries([9], Phase.CLOSED, 100, rate=40).report()
    assert (report.has_finding, report.connection_rate) == (False, 40)


def test_a_balancer_that_hashes_only_new_connections_is_expected():
    traffic = Traffic().connections(30)
    traffic.flow(A, 0, TCP, "ct(zone=1,nat),recirc(0x21)", 5)
    traffic.flow(A, 0x21, NEW + TCP, "hash(l4(0)),recirc(0x22)", 5, layer="ovs")
    traffic.flow(A, 0x22, f"dp_hash(0x1/0xf),{TCP}", f"ct(commit,zone=1,nat(dst=10.0.0.2)),{B}", 5, layer="ovs")
    report = traffic.report()
    assert (report.has_finding, report.connection_rate) == (False, 35)
    assert "dp-hash" in {group.id for group in groups(report.verdicts)}


@pytest.mark.parametrize(("rate", "finding"), [(1, False), (50, False), (500, True)])
def test_pings_are_expected_unless_they_are_a_stream(rate, finding):
    report = Traffic().pings(rate).report()
    assert report.has_finding == finding
    assert rates(report, expected=not finding) == {"ct-protocol": rate}


def test_a_ping_is_expected_where_only_the_table_shows_its_protocol():
    traffic = Traffic().flow(A, 0, ANY, "ct(zone=1),recirc(0x1)", 1, 500).flow(A, 1, ESTABLISHED + ANY, B, 1, 500)
    assert traffic.report().has_finding
    report = traffic.entries([1], Phase.ICMP, 1).report()
    assert not report.has_finding
    assert rates(report, expected=True) == {"ct-protocol": 1}


def test_a_ping_still_shows_a_fault_that_any_traffic_would_meet():
    assert Traffic().flow(A, 0, ICMP, f"trunc(64),{B}", 1, layer="ovs").report().has_finding


@pytest.mark.parametrize("conntrack", [False, True])
@pytest.mark.parametrize(
    ("actions", "rate", "finding"),
    [(ANSWERED, 1, False), (ANSWERED, 500, True), (f"trunc(64),{B}", 1, True)],
)
def test_a_ping_that_a_router_answers_is_expected_whatever_the_other_flows_do(conntrack, actions, rate, finding):
    traffic = Traffic().flow(A, 0, f"{ICMP},icmp(type=8,code=0)", actions, rate, layer="ovs")
    report = (traffic.connections(30) if conntrack else traffic).report()
    assert (report.has_finding, report.connection_rate) == (finding, 30 if conntrack else None)


@pytest.mark.parametrize(("rate", "finding"), [(5, False), (5000, True)])
@pytest.mark.parametrize(("state", "layer"), [(NEW, "tc"), ("ct_state(+inv+trk),", "ovs")])
def test_denied_packets_are_expected_unless_they_are_a_flood(rate, finding, state, layer):
    traffic = Traffic().flow(A, 0, TCP, "ct(zone=1),recirc(0x1)", rate)
    traffic.flow(A, 1, state + TCP, "drop", rate, layer=layer)
    assert traffic.report().has_finding == finding


def test_a_fallback_beside_them_keeps_its_cause_and_its_own_rate():
    traffic = Traffic().connections(30).pings(1).flow(A, 0, UDP, "ct(zone=1,nat),recirc(0x31)", hardware=150)
    traffic.flow(A, 0x31, ESTABLISHED + UDP, f"{LOGGED}ct(zone=2),recirc(0x32)", 150, layer="ovs")
    traffic.flow(A, 0x32, ESTABLISHED + UDP, B, 150).cpu[A] += 150
    report = traffic.report()
    assert rates(report, expected=False) == {"controller-action": 150}
    assert rates(report, expected=True) == {"ct-handshake": 300, "ct-protocol": 1}
    assert "  1 flow, whose packets are counted at an earlier stage" in report_lines(report, False)


@pytest.mark.parametrize("rate", [5, 5000])
def test_a_zone_that_is_never_committed_is_not_excused_by_the_others(rate):
    traffic = Traffic().connections(300).flow(A, 0, TCP, "ct(zone=8,nat),recirc(0x41)", rate)
    report = traffic.flow(A, 0x41, NEW + TCP, f"ct(commit,zone=2,nat(src=192.0.2.1)),{B}", rate).report()
    assert report.has_finding
    assert sum(rates(report, expected=False).expected.values()) == rate


def test_a_stream_that_stays_new_is_not_taken_for_connections():
    traffic = Traffic().flow(A, 0, UDP, "ct(zone=1),recirc(0x1)", 500).entries([1], Phase.OTHER, 1)
    assert traffic.flow(A, 1, NEW + UDP, f"ct(commit,zone=1),{B}", 500).report().has_finding


def test_a_connection_that_the_nic_refused_shows_among_short_ones():
    assert Traffic().connections(30, leak=1000).report().has_finding
    assert Traffic().connections(30, leak=300).entries([1], Phase.WAITING, 1).report().has_finding
    assert not Traffic().connections(30).entries([1], Phase.WAITING, 1).report().has_finding


def test_idle_connections_that_wake_are_expected():
    traffic = Traffic().flow(A, 0, TCP, f"ct(zone=1),{B}", 20, 1000)
    before, after = (
        replace(traffic.sample(at), census=Census(at, (Zone(1, tuple(census_entry(n, phase) for n in range(20))),)))
        for at, phase in ((0, Phase.OTHER), (2, Phase.IN_NIC))
    )
    assert not assess(before, after).has_finding


@pytest.mark.parametrize(
    ("traffic", "finding"),
    [
        (Traffic(10).connections(2), False),
        (Traffic(10).flow(A, 0, TCP, f"ct(zone=1),{B}", 4, 1000), False),
        (Traffic(10).connections(2, leak=300), True),
        (Traffic(1).flow(A, 0, TCP, f"ct(zone=1),{B}", 150, 1000), True),
    ],
)
def test_a_quiet_zone_that_the_sample_of_a_large_table_misses(traffic, finding):
    others = (Zone(9, tuple(census_entry(name, Phase.IN_NIC) for name in range(100))),)
    before, after = (replace(traffic.sample(at), census=Census(at, others, scale=50)) for at in (0, traffic.seconds))
    assert assess(before, after).has_finding == finding


LINE = "ipv4 2 tcp 6 {}src=10.0.0.1 dst=10.0.0.2 sport={} dport=80 packets={} src=10.0.0.2 {} mark=0 zone={} use=2"


def test_a_connection_is_known_again_whatever_became_of_it():
    early = [LINE.format("", 1, 5, "[HW_OFFLOAD]", 7), LINE.format("", 2, 5, "[OFFLOAD]", 7)]
    late = [LINE.format("119 TIME_WAIT ", 1, 9, "[ASSURED]", 7), LINE.format("", 2, 9, "[OFFLOAD]", 7)]
    late += [LINE.format("9 CLOSE ", 3, 1, "", 7), LINE.format("9 SYN_SENT ", 1, 1, "[UNREPLIED]", 8)]
    before, after = (take_census([*map(parse_entry, lines)], 0, at) for at, lines in enumerate((early, late)))
    zones = turnover(before, after)
    assert {zone: (each.held, each.closed, each.opened, each.moved, each.stuck) for zone, each in zones.items()} == {
        7: (3, 2, 1, 1, True),
        8: (1, 0, 1, 0, False),
    }


def test_the_start_of_a_large_table_stands_for_all_of_it():
    before, after = ([census_entry(name, Phase.CLOSED) for name in names] for names in ((1, 2, 3), (1, 9, 3, 4, 5)))
    zones = turnover(Census(0, (Zone(1, tuple(before)),), 50), Census(2, (Zone(1, tuple(after)),), 50))
    assert (zones[1].held, zones[1].opened) == (250, 25)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 1000)), min_size=1, max_size=8))
def test_a_packet_counts_once_wherever_it_leaves_the_nic(streams):
    """Each stream passes five stages, and is on the CPU from one of them on."""
    on_cpu = [sum(rate for first, rate in streams if first <= stage) for stage in range(5)]
    flows = [
        Flow(in_port=A, chain=stage, actions=f"recirc({stage + 1})" if stage < 4 else B, software_rate=rate)
        for stage, rate in enumerate(on_cpu)
    ]
    own = Pipelines([Verdict(flow, None) for flow in flows]).counted_once(software_rate)
    assert own == pytest.approx([sum(rate for first, rate in streams if first == stage) for stage in range(5)])
