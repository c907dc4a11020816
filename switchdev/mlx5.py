"""What mlx5 does that devlink doesn't tell: how it differs between kernels, its LAG, and its parameters' needs."""

import os
import re
from dataclasses import replace

from switchdev import sysfs
from switchdev.model import Nic

DRIVER = "mlx5_core"
STEERING, MULTIPORT = "flow_steering_mode", "esw_multiport"
LEGACY_ONLY_PARAMS = (STEERING, "esw_port_metadata")
RUNTIME_PARAMS = (*LEGACY_ONLY_PARAMS, MULTIPORT, "enable_remote_dev_reset")
NO_LAG = (
    "the card's firmware offers no LAG, as with more than 64 VFs a port."
    " Lower NUM_OF_VFS with mlxconfig and reboot, or do without the bond."
)

# The first Linux whose own mlx5 does each of these.
KEEPS_UPLINK, SHOWS_LAG, ESWITCH_WITHOUT_VFS = (5, 13), (5, 19), (6, 0)


def with_driver_facts(nic: Nic) -> Nic:
    if nic.driver != DRIVER:
        return nic
    # The kernel's version says nothing about NVIDIA's own driver.
    in_box, linux = "O" not in (sysfs.read(sysfs.ROOT / "module" / DRIVER / "taint") or ""), running_linux()
    return replace(
        nic,
        lag_state=_lag_state(nic.pci, would_show=in_box and linux >= SHOWS_LAG),
        eswitch_needs_vfs=in_box and linux < ESWITCH_WITHOUT_VFS,
        mode_recreates_uplink=in_box and linux < KEEPS_UPLINK,
    )


def running_linux() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _lag_state(pci: str, would_show: bool) -> str | None:
    folder = sysfs.ROOT / "kernel/debug/mlx5" / pci
    if (state := sysfs.read(folder / "lag/state")) is None:
        # The driver makes lag/ only where the firmware has the lag_master capability.
        present = sysfs.entries(folder)
        return "unsupported" if would_show and present and "lag" not in present else None
    return "roce" if state == "active" and sysfs.read(folder / "lag/type") == "roce" else state
