"""Joins tc's filters with OVS's flows, and tells an orphan from a flow that expired between the two dumps."""

from collections.abc import Callable

from msgspec.structs import replace

from offload_checks.model.flows import Flow, join
from offload_checks.model.rates import by_identity

_CONFIRMATIONS = 2


def reconcile(
    filters: list[Flow], ask_ovs: Callable[[], list[Flow]], dump_again: Callable[[list[Flow]], list[Flow]]
) -> list[Flow]:
    """`ask_ovs` gives the flows that OVS has in tc, and `dump_again` what is now on the hooks of some filters."""
    described = {flow.ufid: flow for flow in ask_ovs()}
    suspects = unknown = by_identity(flow for flow in filters if flow.ufid not in described)
    # Either dump skips flows under churn, and a flow that expires can come back under the same handle.
    # So an orphan is a filter that tc shows and OVS does not, turn by turn, several times over.
    for turn in range(_CONFIRMATIONS + 1):
        if not suspects:
            break
        remaining = by_identity(dump_again(list(suspects.values())))
        suspects = {key: flow for key, flow in suspects.items() if key in remaining}
        if suspects and turn < _CONFIRMATIONS:
            described.update((flow.ufid, flow) for flow in ask_ovs())
            suspects = {key: flow for key, flow in suspects.items() if flow.ufid not in described}
    owned = (flow for flow in filters if (flow.ufid, flow.handle) not in unknown or flow.ufid in described)
    return join(owned, described.values()) + [replace(flow, orphaned=True) for flow in suspects.values()]


def with_datapath_flows(in_tc: list[Flow], in_ovs: list[Flow]) -> list[Flow]:
    """A flow can move from tc to OVS's datapath between the dumps, and either dump can repeat one."""
    moved = {flow.ufid: flow for flow in in_ovs if flow.count == 1}
    stayed = (flow for flow in in_tc if flow.orphaned or flow.count > 1 or flow.ufid not in moved)
    return [*stayed, *moved.values(), *(flow for flow in in_ovs if flow.count > 1)]
