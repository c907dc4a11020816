"""Checks of the card: they need nothing from Open vSwitch."""

import re

from offload_checks.analysis.slow_path import broken_slow_paths, is_at_risk
from offload_checks.doctor.facts import CannotCheck, Facts, Problem, Problems
from offload_checks.model.host import with_build_limits
from switchdev.model import Nic

_APPLY = "Run `inhw plan`, then `inhw apply`"
# A subfunction, or a function of the host that a DPU serves.
_OTHER_REPRESENTOR = re.compile(r"(c\d+)?pf\d+(sf\d+)?|c\d+pf\d+vf\d+")


def missing(facts: Facts) -> Problems:
    for device in facts.configured:
        if facts.find_nic(device) is None:
            yield Problem(
                device,
                "the config names it, but no PCI Ethernet PF has that address or name",
                "Compare the config with `inhw status`. If the card should be there, look for its driver in `dmesg`.",
            )


def no_eswitch(facts: Facts) -> Problems:
    fix = "Turn SR-IOV on in the card's firmware (mlxconfig: SRIOV_EN, NUM_OF_VFS), and use a driver with switchdev."
    for nic in facts.nics:
        if not nic.may_have_eswitch and not nic.eswitch_error:
            yield Problem(nic.pci, f"its driver, {nic.driver or 'none bound'}, offers no eswitch", fix)
    for nic in facts.inventory.nics:
        if nic.eswitch_error:
            raise CannotCheck(nic.eswitch_error)
    if not facts.nics:
        yield Problem("host", f"none of its {len(facts.inventory.nics)} PCI Ethernet PFs has an eswitch", fix)


def iommu_off(facts: Facts) -> Problems:
    for nic in facts.nics:
        if nic.iommu_group is None:
            yield Problem(
                nic.pci,
                "it is in no IOMMU group, so its VFs can't be passed to a VM",
                "Turn VT-d or AMD-Vi on in the firmware setup, and boot with `intel_iommu=on iommu=pt` "
                "(on AMD, `iommu=pt`).",
            )


def sriov_off(facts: Facts) -> Problems:
    for nic in facts.nics:
        if not nic.total_vfs and not _has_other_functions(facts, nic):
            yield Problem(
                nic.pci,
                "sriov_totalvfs is 0 or absent, so it can have no VFs",
                "Turn SR-IOV on in the firmware setup and on the card (mlxconfig: SRIOV_EN=1, NUM_OF_VFS), and reboot.",
            )


def no_vfs(facts: Facts) -> Problems:
    # One port of a bonded pair often has none.
    if not any(nic.vfs or _has_other_functions(facts, nic) for nic in facts.nics):
        for nic in facts.nics:
            if nic.total_vfs:
                yield Problem(
                    nic.pci, f"sriov_numvfs is 0, of {nic.total_vfs} possible", f"Set `vfs` in the config. {_APPLY}."
                )


def _has_other_functions(facts: Facts, nic: Nic) -> bool:
    ports = (link.port_name or "" for link in facts.inventory.links if link.pci == nic.pci)
    return any(map(_OTHER_REPRESENTOR.fullmatch, ports))


def legacy_mode(facts: Facts) -> Problems:
    for nic in facts.nics:
        if nic.may_have_eswitch and not nic.switchdev:
            yield Problem(
                nic.pci,
                f"its eswitch mode is {nic.eswitch.mode}, not switchdev"
                if nic.eswitch
                else "it is not in switchdev mode. This driver shows its eswitch only once there are VFs",
                f"{_APPLY}. The change interrupts traffic on this port.",
            )


def broken_slow_path(facts: Facts) -> Problems:
    if any(map(is_at_risk, facts.inventory.nics)):
        yield from map(Problem._make, broken_slow_paths(facts.before, facts.after))
        facts.require("kernel_log", "counters")


def encap_off(facts: Facts) -> Problems:
    for nic in facts.nics:
        # An old mlx5 shows none until it enters switchdev mode, and then chooses for itself.
        decided = nic.switchdev or not nic.eswitch_needs_vfs
        if nic.eswitch and nic.eswitch.encap_mode == "none" and decided and facts.may_tunnel:
            yield Problem(
                nic.pci,
                "its eswitch encap-mode is none, so the NIC neither adds nor strips tunnel headers",
                f"{_APPLY}. By hand, run `devlink dev eswitch set pci/{nic.pci} encap-mode basic` in legacy mode "
                "only: in switchdev mode it can cut off the uplink and the VFs. "
                "A change of the eswitch mode interrupts traffic on this port.",
            )


def shallow_inline_mode(facts: Facts) -> Problems:
    for nic in facts.switchdev_nics:
        if nic.eswitch and nic.eswitch.inline_mode in ("link", "network"):
            yield Problem(
                nic.pci,
                f"its eswitch inline-mode is {nic.eswitch.inline_mode}, so flows that match deeper headers are refused",
                f"{_APPLY}, or `devlink dev eswitch set pci/{nic.pci} inline-mode transport` "
                "while no flow is offloaded.",
            )


def tc_offload_off(facts: Facts) -> Problems:
    for name, port in facts.inventory.eswitch_ports.items():
        if port.nic.switchdev and facts.inventory.tc_offload.get(name) == "off":
            yield Problem(
                name,
                "hw-tc-offload is off, so the driver refuses every filter on it",
                f"Run `inhw apply`, or `ethtool -K {name} hw-tc-offload on`.",
            )


def driver_without_offload(facts: Facts) -> Problems:
    kernel = facts.host.kernel
    limited = {nic.pci for nic in with_build_limits(facts.inventory, kernel).nics if nic.tc_offload == "unsupported"}
    for nic in (nic for nic in facts.nics if nic.may_have_eswitch):
        if kernel.built(nic) and "MLX5_CLS_ACT" not in facts.kernel_options:
            yield Problem(
                nic.pci,
                f"mlx5_core in Linux {kernel.release} was built without CONFIG_MLX5_CLS_ACT",
                "Boot a kernel built with CONFIG_NET_TC_SKB_EXT and CONFIG_MLX5_CLS_ACT, or install NVIDIA's driver.",
            )
        elif nic.switchdev and nic.pci in limited:
            yield Problem(
                nic.pci,
                f"hw-tc-offload is fixed off on its uplink or representors: {nic.driver} was built without tc offload",
                "Boot a kernel whose driver has it; mlx5 needs CONFIG_MLX5_CLS_ACT.",
            )


def driver_without_conntrack(facts: Facts) -> Problems:
    for nic in facts.nics:
        options = facts.kernel_options if facts.host.kernel.built(nic) else {}
        if "MLX5_CLS_ACT" in options and "MLX5_TC_CT" not in options:
            yield Problem(
                nic.pci,
                "mlx5_core was built without CONFIG_MLX5_TC_CT, so flows that use conntrack or NAT stay on the CPU",
                "Boot a kernel built with CONFIG_MLX5_TC_CT, or keep ct() out of the busy flows.",
            )
