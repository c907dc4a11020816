"""What a PF says of its own health and firmware. Only `inhw doctor` and `inhw bundle` ask.

Support bundles store these, so a new field needs a default and an old one keeps its name.
"""

from __future__ import annotations

from dataclasses import field

from light import record
from switchdev.model import HealthReporter


@record
class FirmwareSetting:
    current: int | None = None  # None: the firmware doesn't tell
    next_boot: int | None = None


@record
class Card:
    reporters: tuple[HealthReporter, ...] = ()
    reporters_error: str | None = None
    firmware: dict[str, FirmwareSetting] = field(default_factory=dict)  # empty without mstflint
    firmware_error: str | None = None
