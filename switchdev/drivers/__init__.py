"""What each NIC driver does that devlink doesn't tell. Every module here defines one driver, as `DRIVER`."""

import pkgutil
from functools import cache
from importlib import import_module

from switchdev.drivers.default import Driver
from switchdev.model import Nic


@cache
def all_drivers() -> dict[str | None, Driver]:
    """By the kernel's name for them. The defaults are under None."""
    modules = (import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {module.DRIVER.name: module.DRIVER for module in modules}


def driver_of(nic: Nic | None) -> Driver:
    return all_drivers().get(nic.driver if nic else None) or all_drivers()[None]
