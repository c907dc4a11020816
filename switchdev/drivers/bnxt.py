"""Broadcom NetXtreme-E, as read from bnxt_vfr.c."""

from switchdev.drivers.default import Counts, Driver, Reading


class Bnxt(Driver):
    name = "bnxt_en"

    def count(self, port: Reading) -> Counts:
        """A representor counts only its slow path. The uplink's rings carry the representors' packets too."""
        return None, None if port.uplink else port.link
