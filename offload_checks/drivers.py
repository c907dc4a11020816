"""Whether a NIC's driver was built with tc offload."""

from dataclasses import replace

from offload_checks.model.host import Kernel
from offload_checks.model.versions import parse_version
from switchdev.model import Inventory, Nic


def is_in_box_mlx5(kernel: Kernel, nic: Nic) -> bool:
    """Whether the kernel's options describe this driver. Before the option existed, tc offload was always built."""
    recent = (parse_version(kernel.release) or (0,)) >= (5, 8)
    return nic.driver == "mlx5_core" and "mlx5_core" not in kernel.out_of_tree and recent


def with_build_limits(inventory: Inventory, kernel: Kernel) -> Inventory:
    """Mark the NICs whose driver has no tc offload.

    The uplink's hw-tc-offload doesn't tell: mlx5 offers it for QoS too. Only the representors have it fixed off.
    """

    def is_without(nic: Nic) -> bool:
        if kernel.options is not None and is_in_box_mlx5(kernel, nic) and "MLX5_CLS_ACT" not in kernel.options:
            return True
        return any(inventory.tc_offload.get(vf.representor or "") == "unsupported" for vf in nic.vfs)

    nics = (replace(nic, tc_offload="unsupported") if is_without(nic) else nic for nic in inventory.nics)
    return replace(inventory, nics=tuple(nics))
