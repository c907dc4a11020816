"""How a command reaches OVN's databases: the config's `[ovn]`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

from ovs_flows.chassis import DISCOVER, Access

if TYPE_CHECKING:
    from store.config import Config


def access_of(config: Config | None) -> Access:
    return Access(**asdict(config.ovn)) if config else DISCOVER
