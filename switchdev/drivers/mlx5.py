"""NVIDIA ConnectX and BlueField."""

from __future__ import annotations

from dataclasses import replace

from switchdev import sysfs
from switchdev.drivers.default import Counts, Driver, Reading, running_linux
from switchdev.model import MULTIPORT, STEERING, LinkStatistics, Nic

MODELS = {
    0x1013: "ConnectX-4",
    0x1015: "ConnectX-4 Lx",
    0x1017: "ConnectX-5",
    0x1019: "ConnectX-5 Ex",
    0x101B: "ConnectX-6",
    0x101D: "ConnectX-6 Dx",
    0x101F: "ConnectX-6 Lx",
    0x1021: "ConnectX-7",
    0x1023: "ConnectX-8",
    0x1025: "ConnectX-9",
    0xA2D2: "BlueField",
    0xA2D6: "BlueField-2",
    0xA2DC: "BlueField-3",
    0xA2DF: "BlueField-4",
}
CONNECTX_5 = ("ConnectX-5", "ConnectX-5 Ex")
# These have the first format of steering entries, and no flow meters.
BEFORE_CONNECTX_6_DX = ("ConnectX-4", "ConnectX-4 Lx", *CONNECTX_5, "ConnectX-6", "BlueField")
# The first Linux whose own mlx5 does each of these.
KEEPS_UPLINK, SHOWS_LAG, ESWITCH_WITHOUT_VFS = (5, 13), (5, 19), (6, 0)


class Mlx5(Driver):
    name = "mlx5_core"
    vendor_id = 0x15B3
    models = MODELS
    params_without_vfs = ("esw_port_metadata",)
    legacy_only_params = (STEERING, *params_without_vfs)
    runtime_params = (*legacy_only_params, MULTIPORT, "enable_remote_dev_reset")
    inline_mode_models = ("ConnectX-4", "ConnectX-4 Lx")
    sriov_setting = "SRIOV_EN and NUM_OF_VFS in mlxconfig"
    no_lag = (
        "the card's firmware offers no LAG, as with more than 64 VFs a port."
        " Lower NUM_OF_VFS with mlxconfig and reboot, or do without the bond."
    )
    answers_mstconfig = True
    offload_option = "MLX5_CLS_ACT"
    conntrack_option = "MLX5_TC_CT"
    conntrack_count_file = "kernel/debug/mlx5/{}/ct/offloaded"
    follows_flow_rules = True
    can_lose_slow_path = True
    represents_own_pf = False

    def inspect(self, nic: Nic) -> Nic:
        # The kernel's version says nothing about NVIDIA's own driver.
        in_box, linux = "O" not in (sysfs.read(sysfs.ROOT / "module/mlx5_core/taint") or ""), running_linux()
        return replace(
            nic,
            lag_state=_lag_state(nic.pci, would_show=in_box and linux >= SHOWS_LAG),
            eswitch_needs_vfs=in_box and linux < ESWITCH_WITHOUT_VFS,
            mode_recreates_uplink=in_box and linux < KEEPS_UPLINK,
        )

    def count(self, port: Reading) -> Counts:
        """The link statistics lag one read, so ethtool's come first."""
        total, cpu = _named(port, "vport_{}") or _named(port, "{}_phy"), _named(port, "{}")
        return (total, cpu) if total and cpu else (port.link, port.cpu_hit)


def _named(port: Reading, pattern: str) -> LinkStatistics | None:
    values = [port.ethtool.get(pattern.format(name), -1) for name in ("rx_packets", "tx_packets", "rx_bytes")]
    return None if -1 in values else LinkStatistics(*values)


def _lag_state(pci: str, would_show: bool) -> str | None:
    folder = sysfs.ROOT / "kernel/debug/mlx5" / pci
    if (state := sysfs.read(folder / "lag/state")) is None:
        # The driver makes lag/ only where the firmware has the lag_master capability.
        present = sysfs.entries(folder)
        return "unsupported" if would_show and present and "lag" not in present else None
    return "roce" if state == "active" and sysfs.read(folder / "lag/type") == "roce" else state
