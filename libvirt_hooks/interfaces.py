"""What the reconciler and the hooks need of the host and of libvirt."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from libvirt_hooks.domain import Definition
from libvirt_hooks.states import VfState
from ovs_flows.steering import Steering
from store.leases import Lease, Ledger


@dataclass(frozen=True)
class PoolVf:
    address: str
    pf: str
    bridges: frozenset[str] = frozenset()  # those that its NIC serves; any, when empty


@dataclass(frozen=True)
class Tap:
    name: str
    bridge: str
    refusal: str | None = None
    vm_name: str | None = None
    policing_kbits: int = 0


@dataclass(frozen=True)
class HostView:
    vf_states: dict[str, VfState] = field(default_factory=dict)  # by leased VF
    taps: dict[tuple[str, str], Tap] = field(default_factory=dict)  # by domain and MAC
    strays: tuple[str, ...] = ()  # VFs with ports of ours and no lease
    bridges: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Job:
    outgoing: bool = False  # the guest's state is being written out, to a host or a file
    migration: bool = False  # ... to a host
    seconds: float = 0
    processed: int = 0
    remaining: int = 0


@dataclass(frozen=True)
class Domain:
    """An active domain."""

    definition: Definition
    run: int
    running: bool = True
    job: Job | None = None
    answering: bool = True  # if not, only its definition is known, and a hotplug may be under way


class Host(Protocol):
    """The NIC and Open vSwitch. It never calls libvirt, and every change may be repeated."""

    def observe(self, leases: Collection[Lease], pairs: Collection[tuple[str, str]]) -> HostView: ...
    def pool(self) -> list[PoolVf]:
        """The pool's VFs that have a representor, and that nobody uses."""

    def is_held(self, vf: str) -> bool: ...
    def network_bridge(self, network: str) -> str | None: ...
    def bind(self, vf: str) -> None: ...
    def connect(self, lease: Lease) -> None: ...
    def limit(self, lease: Lease) -> None: ...
    def steer(self, lease: Lease, state: Steering) -> None: ...
    def wait_for_datapath(self) -> None: ...
    def replay_after_unplug(self, lease: Lease) -> None: ...
    def announce(self, lease: Lease) -> None: ...
    def probe(self, lease: Lease) -> None: ...
    def name_tap(self, domain: str, mac: str, name: str) -> None: ...
    def disconnect(self, vf: str) -> None: ...
    def clear(self, vf: str) -> None: ...


class Hypervisor(Protocol):
    def domains(self) -> dict[str, Domain]: ...
    def attach(self, domain: str, device: str) -> None: ...
    def detach(self, domain: str, alias: str) -> None:
        """Only asks: the guest lets go in its own time."""

    def abort_job(self, domain: str) -> None: ...


def free_vfs(pool: Iterable[PoolVf], ledger: Ledger, taken: Collection[str] = ()) -> list[PoolVf]:
    """In turn, starting after the last one leased, so that a faulty VF is not offered again and again."""
    free = (vf for vf in pool if not ledger.drained and vf.address not in taken and not ledger.holder_of(vf.address))
    return sorted(free, key=lambda vf: (vf.address <= ledger.last_leased, vf.address))


def choose(free: Iterable[PoolVf], bridge: str | None) -> PoolVf | None:
    """Where the bridge is not known, only a VF that serves any will do."""
    fitting = (vf for vf in free if not vf.bridges or bridge in vf.bridges)
    return min(fitting, key=lambda vf: bridge not in vf.bridges, default=None)
