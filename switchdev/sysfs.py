"""Reading and writing the kernel's attribute files."""

from __future__ import annotations

import os
from pathlib import Path

from switchdev.netlink import explained

ROOT = Path("/sys")


def pci_device(address: str) -> Path:
    return ROOT / "bus/pci/devices" / address


def net_device(name: str) -> Path:
    return ROOT / "class/net" / name


def read(path: Path) -> str | None:
    """None where the file is absent or its driver doesn't support it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None


def read_number(path: Path) -> int | None:
    text = read(path)
    return int(text, 0) if text else None


def link_name(path: Path) -> str | None:
    """The last part of a symbolic link's target."""
    try:
        return os.path.basename(os.readlink(path))
    except OSError:
        return None


def entries(path: Path) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def write(path: Path, value: object) -> None:
    """It creates no file."""
    with explained(f"writing {value} to {path}"), open(os.open(path, os.O_WRONLY | os.O_TRUNC), "wb", 0) as file:
        file.write(f"{value}\n".encode())
