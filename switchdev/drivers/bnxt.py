"""Broadcom NetXtreme-E, as read from bnxt_vfr.c."""

from collections.abc import Mapping

from switchdev.drivers.default import Counts, Driver
from switchdev.model import LinkStatistics


class Bnxt(Driver):
    name = "bnxt_en"

    def count(
        self, uplink: bool, link: LinkStatistics, cpu_hit: LinkStatistics | None, ethtool: Mapping[str, int]
    ) -> Counts:
        """A representor counts only its slow path. The uplink's rings carry the representors' packets too."""
        return None, None if uplink else link
