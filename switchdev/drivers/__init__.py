"""What each NIC driver does that devlink doesn't tell. Each module here defines one subclass of `Driver`."""

import pkgutil
from functools import cache
from importlib import import_module

from switchdev.drivers.default import Driver
from switchdev.model import Nic


@cache
def all_drivers() -> dict[str | None, Driver]:
    """By the kernel's name for them. The defaults are under None."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return {None: Driver()} | {driver.name: driver() for driver in Driver.__subclasses__()}


def driver_of(nic: Nic | None) -> Driver:
    return all_drivers().get(nic.driver if nic else None) or all_drivers()[None]


def can_lose_slow_path(nic: Nic) -> bool:
    return nic.switchdev and driver_of(nic).can_lose_slow_path
