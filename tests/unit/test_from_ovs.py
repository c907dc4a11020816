"""The join of tc's filters with OVS's flows, while both change."""

import itertools

from msgspec.structs import replace

from offload_checks.collect.from_ovs import reconcile, with_datapath_flows
from offload_checks.model.flows import Flow


def tc(number, place="hardware", **fields):
    return Flow(f"u{number}", "a", place, "tc", 100, 100 * (place == "hardware"), 6400, handle=number, **fields)


def joined(filters, *dumps, still_there=()):
    """OVS gives each of the dumps in turn, and then the last one again."""
    answers = itertools.chain(dumps, itertools.repeat(dumps[-1]))

    def ask_ovs():
        return [replace(flow, handle=None, hardware_packets=None, match="eth()") for flow in next(answers)]

    return reconcile(filters, ask_ovs, lambda _: list(still_there))


def test_a_flow_that_expired_between_the_dumps_is_no_orphan():
    flows = joined([tc(1), tc(2, "software")], [tc(1)], still_there=[tc(1)])
    assert [(flow.ufid, flow.match, flow.orphaned) for flow in flows] == [("u1", "eth()", False)]


def test_a_flow_that_ovs_skipped_in_its_dump_is_no_orphan():
    [flow] = joined([tc(1)], [], [tc(1)], still_there=[tc(1)])
    assert (flow.match, flow.orphaned) == ("eth()", False)


def test_a_filter_that_stays_and_that_ovs_denies_is_an_orphan():
    filters = [tc(number) for number in range(1, 101)]
    assert [flow.orphaned for flow in joined(filters, [], still_there=filters)] == [True] * 100


def test_a_flow_that_moved_to_the_ovs_datapath_counts_once():
    moved = replace(tc(1, "software"), layer="ovs")
    assert [flow.layer for flow in with_datapath_flows([tc(1)], [moved, moved])] == ["ovs"]
