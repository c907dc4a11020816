"""An eswitch's settings. Where devlink lacks one, MLNX_OFED and DOCA-Host offer it as a file in sysfs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from switchdev import devlink, sysfs
from switchdev.devlink import NO_SUCH_SETTING
from switchdev.errors import HostError
from switchdev.model import STEERING, Eswitch, Nic, ParamValue

_COMPAT_FILES = {"mode": "mode", "inline_mode": "inline", "encap_mode": "encap", STEERING: "steering_mode"}


def _compat_file(uplink: str, setting: str) -> Path:
    return sysfs.net_device(uplink) / "compat/devlink" / _COMPAT_FILES[setting]


def with_compat(nic: Nic, uplink: str) -> Nic:
    """Fill in from the files what devlink did not tell."""
    found = {name: text for name in _COMPAT_FILES if (text := sysfs.read(_compat_file(uplink, name)))}
    nic = replace(nic, params={STEERING: found.pop(STEERING)}) if STEERING in found else nic
    found |= {name: value for name, value in (vars(nic.eswitch) if nic.eswitch else {}).items() if value}
    return replace(nic, eswitch=Eswitch(**found), eswitch_error=None) if "mode" in found else nic


def set_field(nic: Nic, field: str, value: str) -> None:
    """Set "mode", "encap_mode" or "inline_mode"."""
    _set(nic, field, value, lambda: devlink.set_eswitch(nic.pci, field, value))


def set_param(nic: Nic, name: str, value: ParamValue) -> None:
    _set(nic, name, value, lambda: devlink.set_param(nic.pci, name, value))


def _set(nic: Nic, setting: str, value: ParamValue, request: Callable[[], None]) -> None:
    try:
        request()
    except HostError as error:
        path = _compat_file(nic.uplink, setting) if nic.uplink and setting in _COMPAT_FILES else None
        if error.errno not in NO_SUCH_SETTING or path is None or not path.exists():
            raise
        sysfs.write(path, value)
