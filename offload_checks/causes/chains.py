"""Follows recirculation from a stage on the CPU to the stages after it."""

from collections import defaultdict, deque
from collections.abc import Sequence

from offload_checks.causes.table import Clue
from offload_checks.model.flows import Cause, Flow
from offload_checks.model.rates import leaks

# Packets keep their input port from stage to stage, and hand-written chains reuse numbers across ports.
Stage = tuple[str | None, int]


def _later_stages(flow: Flow) -> list[Stage]:
    """A scan reads every filter of a port that has a stage on the CPU, so an unread one is in no broken pipeline."""
    return [(flow.in_port, chain) for chain in flow.next_chains] if flow.is_read else []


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
        return _open_question(cause) or (root.place == "software" and cause is not None and not cause.expected)
    if flow.place != "software" or root.place != "software" or other_way_in:
        return False
    # A parent in tc does not make OVS keep the child out of tc.
    if flow.layer == "ovs" and root.layer == "tc":
        return False
    if root_cause.confidence == "likely":
        return cause is None or cause.confidence == "unknown"
    return root_cause.confidence == "certain" and _open_question(cause)


def follow(flows: Sequence[Flow], causes: list[Cause | None]) -> None:
    """Give the later stages of each broken pipeline the stage that broke it. Each is visited once, so cycles end."""
    members: defaultdict[Stage, list[int]] = defaultdict(list)
    fed_by_nic: set[Stage] = set()
    roots = []
    for index, flow in enumerate(flows):
        if flow.chain:
            members[flow.in_port, flow.chain].append(index)
        if flow.is_read and flow.recirculates:
            if cause := causes[index]:
                roots += [] if cause.expected else [(index, cause)]
            elif flow.place == "hardware" and not flow.chain:
                fed_by_nic.update(_later_stages(flow))
    _spread(fed_by_nic, flows, causes, members)
    roots.sort(key=lambda root: (_open_question(root[1]), flows[root[0]].place != "software", flows[root[0]].chain))
    seen: set[Stage] = set()
    for index, root_cause in roots:
        root = flows[index]
        if causes[index] is not root_cause:
            continue  # it has turned out to follow another stage
        waiting = deque(_later_stages(root))
        blame = _blame(root, root_cause) if not seen.issuperset(waiting) else None
        while waiting:
            if (stage := waiting.popleft()) in seen:
                continue
            seen.add(stage)
            for later in members.get(stage, ()):
                flow = flows[later]
                if later != index and _follows(flow, causes[later], root, root_cause, stage in fed_by_nic):
                    causes[later] = blame
                    waiting.extend(_later_stages(flow))


def _spread(
    stages: set[Stage], flows: Sequence[Flow], causes: Sequence[Cause | None], members: dict[Stage, list[int]]
) -> None:
    """Add every stage that packets can reach through healthy flows alone."""
    waiting = list(stages)
    while waiting:
        for index in members.get(waiting.pop(), ()):
            flow = flows[index]
            if flow.place == "hardware" and causes[index] is None:
                fresh = set(_later_stages(flow)) - stages
                stages |= fresh
                waiting += fresh


def _blame(root: Flow, cause: Cause) -> Cause:
    ufid = f" (ufid:{root.ufid})" if root.ufid else ""
    evidence = f"follows stage {stage_name(root.chain)}{ufid}, on the CPU for {cause.id}: {cause.evidence}"
    return Clue("earlier-stage", evidence, "certain" if cause.confidence == "certain" else "likely").cause()
