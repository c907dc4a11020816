"""What inhw assumes of a driver that it doesn't know. A driver's own file overrides what differs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple, Optional

from switchdev.model import LinkStatistics, Nic

# A port's totals, and the part of them that crossed the CPU. In both, rx is what enters the switch.
Counts = tuple[Optional[LinkStatistics], Optional[LinkStatistics]]


class Reading(NamedTuple):
    """The counters of an uplink or a representor, as the driver gives them."""

    uplink: bool
    link: LinkStatistics  # `ip -s link`
    cpu_hit: LinkStatistics | None  # `ip stats show group offload`
    ethtool: Mapping[str, int]


class Driver:
    name: str | None = None  # as `ethtool -i` gives it
    vendor_id = 0
    models: Mapping[int, str] = {}  # by PCI device id

    # By default, bring-up unbinds the VFs, sets the encap mode and their number, and then enters switchdev mode.
    mode_change_needs_no_vfs = False
    legacy_only_params: tuple[str, ...] = ()
    params_without_vfs: tuple[str, ...] = ()  # it refuses to change these while there are VFs
    runtime_params: tuple[str, ...] = ()  # asked for by name when the kernel fails to list them
    inline_mode_models: tuple[str, ...] = ()  # these match only on the headers that a VF copies into each descriptor
    sriov_setting = "with the vendor's tool"  # where the firmware's SR-IOV switch and number of VFs are set
    no_lag = "the card's firmware offers no LAG. Do without the bond."
    answers_mstconfig = False  # whether mstflint can read its firmware's settings

    offload_option: str | None = None  # the kernel options without which it has no tc offload, or none of conntrack
    conntrack_option: str | None = None
    conntrack_count_file: str | None = None  # under /sys, with {} for the PF: the connections that are in the NIC
    follows_flow_rules = False  # whether the rules in offload_checks/causes were read from this driver's source
    can_lose_slow_path = False  # see offload_checks/doctor/slow_path.py
    represents_own_pf = True  # False: a port named pf0 is that of the host that a DPU serves
    counts_flows = True  # whether it tells tc how many packets each offloaded filter took

    @property
    def sriov_fix(self) -> str:
        return f"Turn SR-IOV on in the BIOS and in the card's firmware ({self.sriov_setting}), and reboot."

    def inspect(self, nic: Nic) -> Nic:
        """Fill in what only this driver's own files, or its age, can tell."""
        return nic

    def count(self, port: Reading) -> Counts:
        """A count that is None is worked out from the port's flows."""
        return None, None


def running_linux() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
