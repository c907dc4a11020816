"""MLNX_OFED and DOCA-Host: on kernels whose devlink lacks an eswitch setting, they offer it as a sysfs file."""

from pathlib import Path

from switchdev import sysfs
from switchdev.model import STEERING, Eswitch, ParamValue

FILES = {"mode": "mode", "inline_mode": "inline", "encap_mode": "encap", STEERING: "steering_mode"}


def _path(uplink: str, setting: str) -> Path:
    return sysfs.net_device(uplink) / "compat/devlink" / FILES[setting]


def offers(uplink: str | None, setting: str) -> bool:
    return uplink is not None and setting in FILES and _path(uplink, setting).exists()


def read_eswitch(uplink: str, known: Eswitch | None) -> Eswitch | None:
    """Fill in what devlink did not tell."""
    values = {
        field: (getattr(known, field) if known else None) or sysfs.read(_path(uplink, field))
        for field in ("mode", "inline_mode", "encap_mode")
    }
    mode = values.pop("mode")
    return Eswitch(mode, **values) if mode else None


def read_params(uplink: str) -> dict[str, ParamValue]:
    steering = sysfs.read(_path(uplink, STEERING))
    return {STEERING: steering} if steering else {}


def write(uplink: str, setting: str, value: ParamValue) -> None:
    sysfs.write(_path(uplink, setting), value)
