"""Follows recirculation from a stage on the CPU to the stages after it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from offload_checks.causes.table import Clue
from offload_checks.model.flows import Cause, Flow
from offload_checks.model.rates import leaks
from offload_checks.model.stages import Stage, Stages, later_stages, matched_protocol, on_cpu

# These hold for the whole connection, so a later stage's own guess is the worse answer.
_WHOLE_CONNECTION = ("ct-never-committed", "ct-zone-twice")


def stage_name(chain: int) -> str:
    return f"recirc_id({chain:#x})" if chain else "recirc_id(0)"


def _open_question(cause: Cause | None) -> bool:
    """Whether an earlier stage would explain the flow better than its own cause does."""
    if cause is None or cause.confidence == "unknown":
        return True
    return cause.confidence == "likely" and cause.id in ("recirc-unsupported", "earlier-stage")


def _follows(flow: Flow, cause: Cause | None, root: Flow, root_cause: Cause, other_way_in: bool) -> bool:
    if flow.place == "hardware":
        leaking = leaks(flow)
        # Only hardware packets prove that a stage in the NIC feeds it. After a stage in the OVS datapath, a filter
        # counts nothing at all: each packet misses there and goes up to ovs-vswitchd.
        if leaking is False and flow.hardware_packets:
            return False
        if not leaking and (other_way_in or root.place != "software"):
            return False
        if cause is None or cause.expected or cause.id in _WHOLE_CONNECTION:
            return cause is None
        return _open_question(cause) or root.place == "software" or root_cause.id in _WHOLE_CONNECTION
    if flow.place != "software" or root.place != "software" or other_way_in:
        return False
    # A parent in tc does not make OVS keep the child out of tc.
    if flow.layer == "ovs" and root.layer == "tc":
        return False
    if root_cause.confidence == "likely":
        return cause is None or cause.confidence == "unknown"
    return root_cause.confidence == "certain" and _open_question(cause)


def follow(stages: Stages, causes: list[Cause | None]) -> None:
    """Give the later stages of each broken pipeline the stage that broke it. Each is visited once, so cycles end."""
    flows = stages.flows
    fed_by_nic: set[Stage] = set()
    roots = []
    for index, flow in enumerate(flows):
        if flow.is_read and flow.recirculates:
            if cause := causes[index]:
                roots += [] if cause.expected else [(index, cause)]
            elif flow.place == "hardware" and not flow.chain:
                fed_by_nic.update(later_stages(flow))
    _spread(fed_by_nic, stages, causes)
    roots.sort(key=lambda root: -on_cpu(flows[root[0]]))
    roots.sort(key=lambda root: (_open_question(root[1]), flows[root[0]].place != "software", flows[root[0]].chain))
    # Ping and TCP often share a stage, and neither is to blame for the other.
    seen_by_protocol: dict[int | None, set[Stage]] = {}
    blamed: set[int] = set()
    for index, root_cause in roots:
        root = flows[index]
        if causes[index] is not root_cause:
            continue  # it has turned out to follow another stage
        waiting, protocol = deque(later_stages(root)), _protocol(stages, root)
        seen = seen_by_protocol.setdefault(protocol, set())
        blame = _blame(root, root_cause) if not seen.issuperset(waiting) else None
        while waiting:
            if (stage := waiting.popleft()) in seen:
                continue
            seen.add(stage)
            for later in stages.members(stage):
                flow = flows[later]
                if later == index or later in blamed or (protocol and _protocol(stages, flow) not in (None, protocol)):
                    continue
                if _follows(flow, causes[later], root, root_cause, stage in fed_by_nic):
                    causes[later] = blame
                    blamed.add(later)
                    waiting.extend(later_stages(flow))


def _protocol(stages: Stages, flow: Flow) -> int | None:
    """A stage that was refused keeps all its packets on the CPU, and one in the NIC only those of some protocol."""
    return stages.protocol(flow) if flow.place == "hardware" else matched_protocol(flow)


def _spread(fed: set[Stage], stages: Stages, causes: Sequence[Cause | None]) -> None:
    """Add every stage that packets can reach through healthy flows alone."""
    waiting = list(fed)
    while waiting:
        for index in stages.members(waiting.pop()):
            flow = stages.flows[index]
            if flow.place == "hardware" and causes[index] is None:
                fresh = set(later_stages(flow)) - fed
                fed |= fresh
                waiting += fresh


def _blame(root: Flow, cause: Cause) -> Cause:
    ufid = f" (ufid:{root.ufid})" if root.ufid else ""
    evidence = f"follows stage {stage_name(root.chain)}{ufid}, on the CPU for {cause.id}: {cause.evidence}"
    return Clue("earlier-stage", evidence, "certain" if cause.confidence == "certain" else "likely").cause()
