"""What each NIC driver does that devlink doesn't tell. Each module here defines one subclass of `Driver`."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module

from switchdev.drivers.default import Driver
from switchdev.model import Nic


@cache
def all_drivers() -> dict[str | None, Driver]:
    """By the kernel's name for them. The defaults are under None."""
    modules = {import_module(f"{__name__}.{found.name}").__name__ for found in pkgutil.iter_modules(__path__)}
    return {None: Driver()} | {each.name: each() for each in Driver.__subclasses__() if each.__module__ in modules}


def driver_of(nic: Nic | None) -> Driver:
    return all_drivers().get(nic.driver if nic else None) or all_drivers()[None]


def can_lose_slow_path(nic: Nic) -> bool:
    return nic.switchdev and driver_of(nic).can_lose_slow_path
