"""What is known of particular cards. Everything else in inhw works from what devlink reports."""

from switchdev.model import Nic

MELLANOX = 0x15B3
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


def model(nic: Nic) -> str | None:
    return MODELS.get(nic.device_id) if nic.vendor_id == MELLANOX else None


def needs_inline_mode(nic: Nic) -> bool:
    """These cards match only on the headers that the VF's driver copies into each descriptor."""
    return model(nic) in ("ConnectX-4", "ConnectX-4 Lx")


def obstacle(nic: Nic) -> str | None:
    """Why this NIC can't offload, and what to do about it."""
    if nic.driver is None:
        return "no driver is bound to it. Load its driver, and see dmesg if it fails."
    if not nic.may_have_eswitch and (model(nic) or "").startswith("BlueField"):
        return (
            f"this {model(nic)} manages its eswitch from its own Arm cores, not from the host."
            " Run inhw there, or switch the card to NIC mode."
        )
    if not nic.total_vfs:
        return "it has no SR-IOV. Turn SR-IOV on in the BIOS and the card's firmware (SRIOV_EN), or use another NIC."
    if not nic.may_have_eswitch:
        return (
            f"its driver, {nic.driver}, offers no eswitch that this host may manage."
            " Use a NIC with switchdev mode, such as a ConnectX-5 or later."
        )
    if nic.uplink is None:
        return "its uplink device is missing. Move it back to the host's network namespace, or see dmesg."
    if nic.tc_offload == "unsupported":
        return (
            "its driver was built without tc offload, as mlx5 is in Debian 13's kernel."
            " Boot a kernel with CONFIG_MLX5_CLS_ACT and CONFIG_NET_TC_SKB_EXT."
        )
    return None
