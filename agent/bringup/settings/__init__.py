"""What a setting is. Each `Setting` that a module of this package defines is found without being listed."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from importlib import import_module
from typing import Any

from agent.bringup.observe import Observed, link_of, needed, nic_of
from agent.bringup.resolve import Resolved
from agent.bringup.steps import ABSENT, Kind, State, Step
from store import journal
from store.errors import StoreError
from store.journal import Key, Value
from switchdev.model import Inventory, Link, Nic

Values = Iterator[tuple[Key, Value]]


class Stage(Enum):
    """Where a setting's steps go in a plan. A setting without a stage is placed by the planner itself."""

    ESWITCH = auto()  # once the eswitch is in its final mode, while new VFs are unbound; also in `--stage early`
    DEVICE = auto()  # as soon as its network device exists; it is lost with that device


@dataclass(frozen=True)
class Setting:
    """A step is verified by reading the setting again, and is undone by writing the value that was read before."""

    kind: str  # shown in JSON, and stored in the journal
    describe: Callable[[Step], str]
    read: Callable[[Observed, Key], State] = lambda host, key: ABSENT
    write: Callable[[Observed, Key, Any], None] = lambda host, key, value: None
    wanted: Callable[[Resolved], Iterable[tuple[Key, Value]]] = lambda config: ()
    # Reads what the inventory lacks. `read` finds the result in `host.readings[kind]`.
    observe: Callable[[Inventory], Mapping[str, Value]] = lambda inventory: {}
    verify: Callable[[Observed, Step], str | None] = lambda host, step: None  # a fault that the value doesn't show
    destroys: Callable[[Observed, Key, State], Iterable[Key]] = lambda host, key, value: ()  # a rollback restores these
    items: Callable[[Observed, Link], Iterable[str | None]] = lambda host, link: [None]  # where a device has several
    reset_by_mode: Callable[[Nic], bool] = lambda nic: False  # on the uplink; it is then put back, whoever set it
    stage: Stage | None = None
    order: int = 100  # within its stage, lowest first
    interrupts: bool = False  # whether a change interrupts the traffic of a link that is up
    repairable: bool = False  # whether the service may put it back, if that interrupts no traffic
    journaled: bool = True
    makes_devices: bool = False
    read_back_seconds: float = 2


@cache
def all_settings() -> dict[str, Setting]:
    """By kind, in their order."""
    found: dict[str, Setting] = {}
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        for each in vars(import_module(module.name)).values():
            if isinstance(each, Setting) and found.setdefault(each.kind, each) is not each:
                raise TypeError(f"{module.name} defines a second setting of kind '{each.kind}'")
    return dict(sorted(found.items(), key=lambda entry: entry[1].order))


def setting_of(kind: str) -> Setting:
    if kind not in all_settings():
        advice = "Undo it with the inhw that recorded it, or upgrade inhw."
        raise StoreError(f"{journal.PATH}: this inhw knows no setting of kind '{kind}'. {advice}")
    return all_settings()[kind]


def kinds_in(stage: Stage) -> list[str]:
    return [kind for kind, setting in all_settings().items() if setting.stage is stage]


def current(host: Observed, key: Key) -> State:
    return setting_of(key.kind).read(host, key)


def device_settings(host: Observed, device: Key) -> Iterator[Key]:
    """The settings that are lost with a network device, last first."""
    if link := link_of(host, device):
        for kind in reversed(kinds_in(Stage.DEVICE)):
            yield from (replace(device, kind=kind, item=item) for item in setting_of(kind).items(host, link))


def routes_through(host: Observed, device: Key) -> list[Key]:
    """The kernel drops them when the link goes down, or loses its last address."""
    return [key for key in device_settings(host, device) if key.kind == Kind.ROUTE]


def from_nic(read: Callable[[Nic], State]) -> Callable[[Observed, Key], State]:
    return lambda host, key: read(nic) if (nic := nic_of(host, key)) else ABSENT


def from_link(read: Callable[[Observed, Link], State]) -> Callable[[Observed, Key], State]:
    return lambda host, key: read(host, link) if (link := link_of(host, key)) else ABSENT


def to_link(write: Callable[[Link, Any], None]) -> Callable[[Observed, Key, Any], None]:
    return lambda host, key, value: write(needed(link_of(host, key)), value)
