"""Which card a NIC is, and whether bring-up can use it."""

from __future__ import annotations

from switchdev.drivers import all_drivers, driver_of
from switchdev.model import Nic


def model(nic: Nic) -> str | None:
    """By its PCI ids, so that a card with no driver bound is known too."""
    names = (each.models.get(nic.device_id) for each in all_drivers().values() if each.vendor_id == nic.vendor_id)
    return next(filter(None, names), None)


def needs_inline_mode(nic: Nic) -> bool:
    return model(nic) in driver_of(nic).inline_mode_models


def _is_bluefield(nic: Nic) -> bool:
    return (model(nic) or "").startswith("BlueField")


def may_serve_host(nic: Nic) -> bool:
    """Whether it can be a DPU's own function. That shows for certain only in switchdev mode."""
    return _is_bluefield(nic) or any(function.remote for function in nic.functions)


def obstacle(nic: Nic) -> str | None:
    """Why this NIC can't offload, and what to do about it."""
    if nic.driver is None:
        return "no driver is bound to it. Load its driver, and see dmesg if it fails."
    if _is_bluefield(nic) and not nic.may_have_eswitch:
        return (
            f"this {model(nic)} manages its eswitch from its own Arm cores, not from the host."
            " Run inhw there, or switch the card to NIC mode."
        )
    if not (nic.total_vfs or nic.functions or _is_bluefield(nic)):  # on the Arm side, SR-IOV is the host's
        return f"it has no SR-IOV. {driver_of(nic).sriov_fix}"
    if not nic.may_have_eswitch:
        return (
            f"its driver, {nic.driver}, offers no eswitch that this host may manage."
            " Use a NIC with switchdev mode, such as a ConnectX-5 or later."
        )
    if nic.uplink is None:
        return "its uplink device is missing. Move it back to the host's network namespace, or see dmesg."
    if nic.tc_offload == "unsupported":
        return "its driver was built without tc offload. Run `inhw doctor` for the fix."
    return None
