"""Causes that only a whole conntrack pipeline shows."""

import pytest

from offload_checks.causes.diagnosis import diagnose
from offload_checks.model.flows import Flow
from offload_checks.model.host import Connections, Conntrack
from tests.unit import doctor_hosts as hosts

NEW, EST = "ct_state(+new+trk),", "ct_state(-new+est+trk),"
TCP, ICMP = 6, 1


def stage(chain, actions, state="", protocol=None, packets=9000, cpu=None, **fields):
    """In hardware. `cpu` is its packets a second in software, and without it the counters are not split."""
    match = f"{state}eth_type(0x0800),ipv4({f'proto={protocol},' if protocol else ''}frag=no)"
    split = {} if cpu is None else {"software_rate": cpu, "rate": 500.0, "hardware_packets": packets // 2}
    fields = {"in_port": "pf0vf0", "place": "hardware", "layer": "tc", "packets": packets} | split | fields
    return Flow(chain=chain, match=match, actions=actions, **fields)


def causes(*flows, **table):
    host = hosts.host(hosts.healthy(), conntrack=Conntrack(table)).host if table else None
    return [verdict.cause for verdict in diagnose(flows, host)]


def ids(*flows, **table):
    return [cause and cause.id for cause in causes(*flows, **table)]


LOOKUP = stage(0, "ct(zone=4,nat),recirc(0x1)")


@pytest.mark.parametrize("state", [NEW, "ct_state(0x21/0x21),", "ct_state(0x20/0x22),"])
@pytest.mark.parametrize("actions", ["pf0vf1", "ct(commit,zone=5),pf0vf1"])
def test_a_zone_that_is_never_committed(state, actions):
    found = causes(LOOKUP, stage(1, actions, state, TCP))
    assert [cause.id for cause in found] == ["ct-never-committed"] * 2
    assert "zone 4" in found[1].evidence


def test_it_is_no_handshake_where_counters_show_it():
    flows = stage(0, "ct(zone=4),recirc(0x1)", cpu=500.0), stage(1, "ct(zone=5),recirc(0x2)", NEW, TCP, cpu=500.0)
    assert ids(*flows, stage(2, "pf0vf1", EST, TCP, cpu=500.0)) == [*["ct-never-committed"] * 2, "earlier-stage"]


def test_a_stage_that_other_traffic_shares_leaves_its_lookup_unblamed():
    assert ids(LOOKUP, stage(1, "pf0vf1", NEW), stage(1, "pf0vf2", EST, packets=10**6)) == [
        None,
        "ct-never-committed",
        None,
    ]


@pytest.mark.parametrize(
    "flows",
    [
        [LOOKUP, stage(1, "ct(commit,zone=4),pf0vf1", NEW)],
        [LOOKUP, stage(1, "ct(zone=5),recirc(0x2)", NEW), stage(2, "ct(force_commit,zone=4),pf0vf1")],
        [stage(0, "ct(commit,zone=4),recirc(0x1)"), stage(1, "pf0vf1", NEW)],
        [stage(0, "ct(zone=...),recirc(0x1)"), stage(1, "ct(commit,zone=...),pf0vf1", NEW)],
        [LOOKUP, stage(1, "drop", NEW)],
        [LOOKUP, stage(1, "recirc(0x2)", NEW), stage(2, "drop")],
        [LOOKUP, stage(1, "pf0vf1", NEW, packets=30)],
        [LOOKUP, stage(1, "pf0vf1", NEW, cpu=0.0)],
        [LOOKUP, stage(1, "recirc(0x2)", NEW), stage(1, "pf0vf1", EST, packets=10**6)],
        [
            LOOKUP,
            stage(1, "pf0vf1", NEW),
            stage(1, "pf0vf1", EST, packets=10**6),
            stage(0, "ct(commit,zone=4),pf0vf0", in_port="pf0vf1"),
        ],
    ],
    ids=["here", "later", "before", "outline", "denied", "denied later", "few", "in the NIC", "unseen", "by replies"],
)
def test_new_connections_that_are_committed_or_dropped_are_not_blamed(flows):
    assert set(ids(*flows)) == {None}


def test_a_second_lookup_of_a_translated_packet():
    def pipeline(first_on_cpu, zone=4):
        first = stage(0, "ct(zone=4,nat),recirc(0x1)", cpu=first_on_cpu)
        return (
            first,
            stage(1, f"ct(zone={zone},nat),recirc(0x2)", EST, cpu=500.0),
            stage(2, "pf0vf1", EST, TCP, cpu=500.0),
        )

    table = {"tcp": Connections(6, 6), "icmp": Connections(1)}
    assert ids(*pipeline(0.0), **table) == [None, "ct-zone-twice", "earlier-stage"]
    assert "ct-zone-twice" not in ids(*pipeline(500.0), **table) + ids(*pipeline(0.0, zone=5), **table)


@pytest.mark.parametrize(("first_on_cpu", "name"), [(0.0, "ct-entry-missing"), (500.0, "ct-handshake")])
def test_a_connection_that_one_zone_finds_in_the_nic_is_no_handshake_in_the_next(first_on_cpu, name):
    first = stage(0, "ct(zone=2,nat),recirc(0x1)", protocol=TCP, cpu=first_on_cpu, hardware_packets=8998)
    second = stage(1, "ct(zone=9,nat),pf0vf1", EST, TCP, cpu=500.0)
    assert ids(first, second, tcp=Connections(900, 5, unassured=800))[1] == name


@pytest.mark.parametrize(("half_open", "name"), [(1, "ct-entry-missing"), (800, "ct-handshake")])
def test_one_half_open_connection_does_not_explain_a_stream(half_open, name):
    flow = stage(0, "ct(zone=4),pf0vf1", protocol=TCP, cpu=500.0)
    assert ids(flow, tcp=Connections(900, 5, unassured=half_open)) == [name]


@pytest.mark.parametrize("chain", [0, 1])
def test_a_lookup_without_nat_of_a_connection_that_is_translated_later(chain):
    def pipeline(commit):
        return (
            *[stage(0, "ct(zone=2,nat),recirc(0x1)", cpu=0.0)] * chain,
            stage(chain, "ct_clear,ct(zone=4),recirc(0x2)", EST * chain, cpu=500.0),
            stage(2, f"ct(commit,{commit}),recirc(0x3)", "ct_state(0x20/0x28),", cpu=500.0),
            stage(3, "ct_clear,pf0vf1", EST, TCP, cpu=500.0),
        )

    table = {"tcp": Connections(6, 6)}
    assert ids(*pipeline("zone=4,nat(src=192.0.2.1)"), **table)[chain:] == ["ct-zone-twice", *["earlier-stage"] * 2]
    for commit in ("zone=4,nat(src)", "zone=40,nat(src=192.0.2.1)"):
        assert "ct-zone-twice" not in ids(*pipeline(commit), **table)


def test_connections_that_are_all_in_the_nic_are_not_called_missing():
    (cause,) = causes(stage(0, "ct(zone=4),pf0vf1", protocol=TCP, cpu=9.0), tcp=Connections(6, 6))
    assert (cause.id, "holds each tcp connection" in cause.evidence) == ("unknown", True)


@pytest.mark.parametrize(("protocol", "name"), [(TCP, "ct-entry-missing"), (ICMP, "ct-protocol")])
def test_a_stage_that_matches_no_protocol_carries_that_of_its_pipeline(protocol, name):
    table = {"tcp": Connections(6, 5), "icmp": Connections(3)}
    wild, last = stage(0, "ct(zone=4),recirc(0x1)", cpu=50.0), stage(1, "pf0vf1", EST, protocol, cpu=50.0)
    assert ids(wild, last, stage(1, "pf0vf1", EST, 17, cpu=0.0), **table)[0] == name
    first = stage(0, "recirc(0x1)", protocol=protocol, cpu=0.0)
    assert ids(first, stage(1, "ct(zone=4),pf0vf1", cpu=50.0), **table)[1] == name


def test_ping_is_not_blamed_for_tcp_in_a_stage_that_they_share():
    ping = stage(0, "ct(zone=4),recirc(0x1)", protocol=ICMP, cpu=1.0)
    found = causes(ping, stage(1, "pf0vf1", protocol=TCP, cpu=50.0), stage(1, "pf0vf1", protocol=ICMP, packets=0))
    assert "icmp" not in found[1].evidence
    refused = stage(0, "trunc(9),recirc(0x1)", protocol=ICMP, place="software", layer="ovs")
    assert ids(refused, *(stage(1, "pf0vf1", protocol=each) for each in (TCP, ICMP)))[1:] == [None, "earlier-stage"]
