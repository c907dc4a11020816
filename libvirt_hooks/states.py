"""The state machine of one pair: from what is so now, the next steps. It remembers nothing, so a crash costs nothing.

The guest sends on the VF when it can, and while it has a VF it discards all that comes in on the standby. The host
can't see when the guest changes over, so it delivers to both until the guest's own frames show which it uses.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Union

from ovs_flows.steering import Installed, Steering
from store.leases import Lease, Phase

RESERVATION_SECONDS = 300.0
DRIVER_SECONDS = 300.0
ASK_AGAIN_SECONDS = 30.0
# Open vSwitch credits the datapath's last packets to the rules that replace those they matched.
COUNTERS_SECONDS = 1.0
PROBE_SECONDS = 2.0


class Reason(str, Enum):
    """Why a pair is on virtio. These are published, as a metric's label."""

    DISABLED = "disabled"
    REFUSED = "refused"
    DRAINED = "drained"
    MIGRATING = "migrating"
    NO_DRIVER = "no-driver"
    PLUG_FAILED = "plug-failed"
    NO_FAILOVER = "no-failover"
    FAILOVER_UNKNOWN = "failover-unknown"
    NO_FREE_VF = "no-free-vf"

    __str__ = str.__str__


# These keep a guest from getting a VF, and never take one away: a guest that reboots has yet to negotiate again.
UNNEGOTIATED = (Reason.NO_FAILOVER, Reason.FAILOVER_UNKNOWN)


class Action(Enum):
    TAKE = auto()  # lease a free VF
    ADOPT = auto()  # record a VF that the guest has already
    CONNECT = auto()  # set the VF up, and add its ports
    LIMIT = auto()  # set the VF's rate
    ANNOUNCE = auto()
    PROBE = auto()
    ATTACH = auto()
    DETACH = auto()
    GIVE_UP = auto()
    RELEASE = auto()
    EVICT = auto()  # drop the lease, leaving the VF to the guest that got it without inhw


# A state to steer to, or a phase to record, is a step too.
Step = Union[Action, Steering, Phase]


@dataclass(frozen=True)
class VfState:
    """What the host shows of a leased VF."""

    exists: bool = True
    held: bool = False  # a process has it open through VFIO
    driven: bool = False  # a driver in the guest has turned on bus mastering
    has_tap: bool = True
    has_ports: bool = False
    connected: bool = False  # its ports are on the tap's bridge, under the tap's policy
    installed: Installed | None = None
    can_do_both: bool = True  # not under OVN


@dataclass(frozen=True)
class Situation:
    now: float
    lease: Lease | None = None
    vf_state: VfState = VfState()
    active: bool | None = False  # None: libvirt can't be asked, or is still busy with this domain's QEMU
    running: bool = False
    busy: bool = False  # a migration, a save or a change to the host rules out hotplug
    plugged: str | None = None  # the VF in the domain's live XML
    outdated: bool = False  # it was plugged under another teaming
    taken_by_other: bool = False  # the leased VF is in the live XML of another domain or device
    obstacle: Reason | None = None
    max_rate: int = 0  # that the VF is to have

    @property
    def settled(self) -> bool:
        return self.running and not self.busy

    @property
    def steering(self) -> Steering | None:
        return self.vf_state.installed.state if self.vf_state.installed else None


def decide(seen: Situation) -> list[Step]:
    lease = seen.lease
    if lease is None:
        if seen.plugged:
            return [Action.ADOPT]
        return [Action.TAKE] if seen.settled and seen.obstacle is None else []
    if seen.active is None:
        return _without_libvirt(seen, lease)
    if seen.plugged == lease.vf:
        return _with_vf(seen, lease)
    if seen.taken_by_other:
        return [Action.EVICT]
    if seen.active:
        return _without_vf(seen, lease)
    expected = lease.phase is Phase.RESERVED and seen.now < lease.since + RESERVATION_SECONDS
    return [] if expected or seen.vf_state.held else [Action.RELEASE]


def _without_libvirt(seen: Situation, lease: Lease) -> list[Step]:
    """Keep the guest reachable, and free nothing."""
    vf = seen.vf_state
    if not (vf.connected and vf.has_tap) or (seen.steering is Steering.VF and _on_vf(vf)):
        return []
    # The rules were lost, and QEMU may be about to open the VF.
    expected = seen.steering is None and lease.phase not in (Phase.IDLE, Phase.RELEASING)
    if vf.held or expected:
        return _steer(seen, Steering.BOTH)
    return [] if seen.steering is Steering.BOTH else _steer(seen, Steering.TAP)


def _without_vf(seen: Situation, lease: Lease) -> list[Step]:
    vf = seen.vf_state
    on_tap: list[Step] = _steer(seen, Steering.TAP) if vf.connected else [Action.CONNECT, Steering.TAP]
    if not (vf.has_tap and vf.has_ports and vf.exists):
        on_tap = []
    if vf.held:
        return on_tap
    # A migration that fails gives the VM this VF back, and one that arrives has yet to say if it does failover.
    kept = seen.obstacle in (None, Reason.MIGRATING) or (seen.busy and lease.phase is Phase.RESERVED)
    if not kept or not vf.exists or seen.plugged or lease.phase is Phase.RELEASING:
        return [Action.RELEASE]
    if seen.settled and seen.obstacle is None:
        # Connecting again is cheap, and a reset of the PF clears the MAC without a trace in the ports.
        meanwhile = Steering.BOTH if vf.can_do_both else Steering.TAP
        return [*_limit(seen, lease), Action.CONNECT, meanwhile, Action.ANNOUNCE, Phase.PLUGGING, Action.ATTACH]
    return on_tap if lease.phase in (Phase.IDLE, Phase.RESERVED) else [*on_tap, Phase.IDLE]


def _with_vf(seen: Situation, lease: Lease) -> list[Step]:
    vf = seen.vf_state
    asked = lease.phase is Phase.UNPLUGGING
    leaving = asked or seen.outdated or seen.obstacle not in (None, *UNNEGOTIATED)
    steps: list[Step] = []
    if vf.has_tap:
        steps = _steer_by_evidence(seen, may_offload=not (leaving or seen.busy))
    if leaving:
        due = not asked or seen.now >= lease.since + ASK_AGAIN_SECONDS
        return [*steps, Phase.UNPLUGGING, Action.DETACH] if seen.settled and due else steps
    steps = [*_limit(seen, lease), *steps]
    phase = Phase.UNDRIVEN if seen.settled and not vf.driven else Phase.PLUGGED
    if phase is not lease.phase:
        return [*steps, phase]
    if phase is Phase.UNDRIVEN and seen.now >= lease.since + DRIVER_SECONDS:
        return [*steps, Action.GIVE_UP]
    return steps


def _limit(seen: Situation, lease: Lease) -> list[Step]:
    return [] if lease.max_rate == seen.max_rate else [Action.LIMIT]


def _steer_by_evidence(seen: Situation, may_offload: bool) -> list[Step]:
    vf, installed = seen.vf_state, seen.vf_state.installed
    if not vf.can_do_both:
        target = Steering.VF if vf.driven else Steering.TAP
        return _steer(seen, target) if vf.connected else [Action.CONNECT, target]
    if not vf.connected or installed is None:
        # After a migration the VM is somewhere else, so it is announced only while none is under way.
        announce = [Action.ANNOUNCE] if seen.settled else []
        return [*([] if vf.connected else [Action.CONNECT]), Steering.BOTH, *announce]
    if installed.state is Steering.VF and may_offload and _on_vf(vf):
        return []
    if installed.state is not Steering.BOTH:
        return [Steering.BOTH]
    if not (may_offload and vf.driven and installed.age >= COUNTERS_SECONDS):
        return []
    if installed.from_vf:
        # Entering BOTH again starts the count afresh, to see whether the tap has fallen silent.
        return [Steering.BOTH if installed.from_tap else Steering.VF]
    return [Action.PROBE] if seen.running and installed.age >= PROBE_SECONDS else []


def _on_vf(vf: VfState) -> bool:
    return vf.driven and vf.installed is not None and not vf.installed.from_tap


def _steer(seen: Situation, state: Steering) -> list[Step]:
    if state is Steering.BOTH and not seen.vf_state.can_do_both:
        state = Steering.VF if seen.vf_state.driven else Steering.TAP
    return [] if seen.steering is state else [state]
