"""The keys that limit the service's recordings. They change nothing on the host."""

from dataclasses import dataclass
from typing import Annotated

from store.config import values


@dataclass(frozen=True)
class HistoryConfig:
    bundles: Annotated[int, values.within(0, 500)] = 20
    disk_mib: Annotated[int, values.within(4, 1 << 20)] = 256
    spacing: Annotated[float, values.within(10, 86400)] = 300.0  # seconds from one bundle to the next
    max_flows: Annotated[int, values.within(1, 10**7)] = 50_000
