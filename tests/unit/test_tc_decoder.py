"""The flower decoder, on messages laid out as the kernel lays them out. Each test runs in Python and in C."""

import errno
import itertools
import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offload_checks.causes.diagnosis import diagnose
from offload_checks.model.host import Qdisc
from offload_checks.model.sample import Hook
from offload_checks.tc import dump
from offload_checks.tc.datagrams import Dump
from offload_checks.tc.flower import HookFilters
from offload_checks.tc.hooks import decode_qdiscs, find_hooks
from switchdev import netlink
from switchdev.errors import HostError
from switchdev.netlink import Damaged
from switchdev.netlink import attribute as attr
from tests.unit.tc_messages import COOKIE, DONE, IN_HW, NOT_IN_HW, SKIP_HW, action, datagram, flower, framed, u32

pytestmark = pytest.mark.usefixtures("decoder")
HOOK = Hook("pf0vf0", 7)


def decoded(*buffers, terse=True):
    filters = HookFilters(HOOK)
    filters.add(dump.decode(Dump([*buffers, DONE], 32000), terse))
    return filters


def decode(*messages):
    return decoded(datagram(messages)).flows


def test_a_filter_becomes_a_flow():
    [flow] = decode(flower(action(packets=10, hardware=7, size=900), handle=3, priority=5, chain=9))
    assert flow.ufid == "33221100-7766-5544-bbaa-9988ffeeddcc"
    assert (flow.in_port, flow.handle, flow.priority, flow.chain) == ("pf0vf0", 3, 5, 9)
    assert (flow.packets, flow.hardware_packets, flow.bytes) == (10, 7, 900)


def test_only_the_in_hw_flag_means_hardware():
    flags = [IN_HW, IN_HW | NOT_IN_HW, NOT_IN_HW, 0, SKIP_HW | NOT_IN_HW]
    flows = decode(*(flower(action(), handle=n, flags=each) for n, each in enumerate(flags, 1)))
    assert [flow.place for flow in flows] == ["hardware", "hardware", "software", "software", "software"]
    assert [flow.skip_hw for flow in flows] == [False, False, False, False, True]


def test_placeholders_probes_and_other_peoples_filters_are_left_out():
    assert not decode(
        flower(handle=0),
        flower(action(), handle=0),
        flower(action(cookie=None), flags=SKIP_HW),
        flower(action(cookie=b"8 bytes!")),
        flower(action(), kind="matchall"),
    )


def test_arp_is_excused_from_a_terse_dump_alone():
    message = flower(action(packets=3), flags=NOT_IN_HW)
    [verdict] = diagnose(decode(message[:16] + b"\x08\x06" + message[18:]), None)
    assert verdict.cause.expected


def test_a_repeated_filter_counts_once():
    flows = decode(flower(action(packets=1)), flower(action(), chain=1), flower(action(packets=2)))
    assert [(flow.chain, flow.packets) for flow in flows] == [(0, 2), (1, 0)]


def test_each_path_takes_its_busiest_action_and_a_meter_is_ignored():
    [flow] = decode(
        flower(
            action("police", packets=9000, hardware=500, cookie=None),
            action("pedit", packets=5, cookie=None),
            action("police", packets=43, hardware=40),
        )
    )
    assert (flow.software_packets, flow.hardware_packets) == (5, 40)


@pytest.mark.parametrize(("packets", "hardware"), [(2**32 + 5, 7), (2**33 + 5, 2**32 + 1)])
def test_pkt64_widens_the_counter_before_it(packets, hardware):
    [flow] = decode(flower(action(packets=packets, hardware=hardware)))
    assert (flow.packets, flow.hardware_packets) == (packets, hardware)


def test_a_total_that_wrapped_before_its_hardware_part_keeps_the_software_count():
    [flow] = decode(flower(action(packets=2**32 + 5, hardware=2**32 - 15, size=2**38, wide=False)))
    assert flow.software_packets == 20


def test_hooks_name_a_shared_block_once_and_ask_only_clsact_for_egress():
    def qdisc(index, kind, block=b""):
        return struct.pack("=B3xiIII", 0, index, 0, 0, 0) + attr(1, kind + b"\0") + block

    shared = attr(13, u32(3))
    found = decode_qdiscs(
        [qdisc(1, b"ingress", shared), qdisc(3, b"ingress", shared), qdisc(4, b"clsact"), qdisc(4, b"noqueue")]
    )
    assert found == {1: Qdisc("ingress", 3), 3: Qdisc("ingress", 3), 4: Qdisc("clsact")}
    indexes = {"a0": 1, "bond0": 3, "br0": 4}
    hooks = find_hooks({name: found[index] for name, index in indexes.items()}, indexes, {"bond0", "br0"})
    assert hooks == [Hook("bond0", 3, block=3), Hook("br0", 4), Hook("br0", 4, egress=True)]


def test_an_error_that_ends_a_dump_is_raised():
    with pytest.raises(OSError) as raised:
        decoded(framed(44, flower(action())) + framed(3, struct.pack("=i", -errno.EMSGSIZE)))
    assert raised.value.errno == errno.EMSGSIZE


def test_a_dump_that_fails_is_never_taken_for_an_empty_one(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EMSGSIZE, "Message too long")

    monkeypatch.setattr(netlink, "datagrams", refuse)
    with pytest.raises(HostError, match="tc filter show dev pf0vf0 ingress"):
        dump.read_filters(HOOK)


def test_a_refused_filter_is_taken_for_gone_only_if_its_chain_has_gone(monkeypatch):
    def ask(_protocol, kind, *_, **__):
        return [framed(2, struct.pack("=i16x", -errno.EINVAL))] if kind == 46 else [datagram([flower(chain=3)]), DONE]

    monkeypatch.setattr(netlink, "datagrams", ask)
    assert dump.read_filter(HOOK, 4, 2, 1) is None
    with pytest.raises(OSError, match="Invalid argument"):
        dump.read_filter(HOOK, 3, 2, 1)


def torn_kernel(monkeypatch, tears):
    """500 filters. The first few dumps end after one datagram, as when an earlier priority has gone."""
    messages, dumps = [flower(action(), handle=handle) for handle in range(1, 501)], itertools.count()

    def ask(_protocol, kind, _payload, dump=True, capacity=None):
        if kind != 46:
            return [datagram([flower(handle=0)]), DONE]
        fit = capacity // (len(messages[0]) + 16)
        whole = [datagram(messages[at : at + fit]) for at in range(0, 500, fit)]
        return [*whole[: 1 if next(dumps) < tears else None], DONE]

    monkeypatch.setattr(netlink, "datagrams", ask)
    return dumps


@pytest.mark.parametrize("tears", [0, 1, 5])
def test_a_dump_that_lost_its_place_is_taken_again(monkeypatch, tears):
    dumps = torn_kernel(monkeypatch, tears)
    assert (len(dump.read_filters(HOOK).flows), next(dumps)) == (500, tears + 1)


def test_a_dump_that_keeps_losing_its_place_is_never_taken_for_whole(monkeypatch):
    torn_kernel(monkeypatch, 6)
    with pytest.raises(HostError, match="come and go too fast"):
        dump.read_filters(HOOK)


actions = st.builds(
    action,
    st.sampled_from(["mirred", "police", "gact", "ct", "tunnel_key"]),
    st.integers(0, 2**40),
    st.integers(0, 2**33),
    st.integers(0, 2**50),
    st.sampled_from([COOKIE, COOKIE[::-1], None]),
)
filters = st.builds(
    lambda listed, flags, chain: flower(*listed, flags=flags, chain=chain),
    st.lists(actions, min_size=1, max_size=2),
    st.sampled_from([0, IN_HW, NOT_IN_HW]),
    st.integers(0, 3),
)
damage = st.lists(st.tuples(st.integers(0, 10_000), st.binary(max_size=4), st.integers(0, 4)), min_size=1, max_size=5)


@given(st.lists(filters, min_size=1, max_size=6))
def test_a_remembered_layout_never_changes_how_a_message_reads(messages):
    messages = [message[:8] + u32(handle) + message[12:] for handle, message in enumerate(messages, 1)]
    assert set(decode(*messages)) == {flow for message in messages for flow in decode(message)}


@given(st.lists(filters, min_size=1, max_size=3), damage)
def test_damage_gives_flows_or_an_oserror(messages, edits):
    data = b"".join(framed(44, message) for message in messages)
    for offset, replacement, removed in edits:
        position = offset % len(data)
        data = data[:position] + replacement + data[position + removed :]
    with suppress(OSError):
        flows = decoded(datagram(messages), data).flows
        assert all(flow.packets >= flow.hardware_packets >= 0 for flow in flows)


def test_every_cut_and_every_changed_byte_gives_a_flow_or_is_called_damaged():
    whole = flower(action("tunnel_key", 2**33, cookie=None, options=attr(10, b"\0")), action(packets=3))
    cuts = [whole[:length] for length in range(len(whole))]
    changed = [whole[:at] + bytes([byte]) + whole[at + 1 :] for at in range(len(whole)) for byte in (0, 5, 8, 255)]
    refused = 0
    for message in cuts + changed:
        with suppress(Damaged):
            assert len(decode_qdiscs([message])) == 0
        try:
            assert len(decode(whole, message)) in (1, 2)
        except Damaged:
            refused += 1
    assert refused > len(whole) // 2


def outcome(data, terse):
    try:
        return set(decoded(data, terse=terse).flows)
    except Damaged:
        return None


@given(
    st.lists(filters, min_size=1, max_size=8),
    st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), max_size=2),
)
def test_c_reads_what_python_reads_and_refuses_what_it_refuses(messages, changes):
    bodies = [bytearray(message[:8] + u32(handle) + message[12:]) for handle, message in enumerate(messages, 1)]
    for offset, byte in changes:
        bodies[0][20 + offset % (len(bodies[0]) - 20)] = byte
    data = datagram(map(bytes, bodies))
    assert outcome(data, terse=True) == outcome(data, terse=False)


def test_a_dump_of_many_datagrams_loses_no_row():
    messages = [
        flower(action(packets=row), handle=row, flags=(IN_HW, IN_HW, NOT_IN_HW)[row % 3]) for row in range(1, 9001)
    ]
    flows = decoded(*(datagram(messages[at : at + 150]) for at in range(0, 9000, 150))).flows
    assert [(flow.packets, flow.place == "software") for flow in flows] == [
        (row, row % 3 == 2) for row in range(1, 9001)
    ]
