"""Intel E800, as read from ice_eswitch.c and ice_repr.c."""

from collections.abc import Mapping

from switchdev.drivers.default import Counts, Driver, running_linux
from switchdev.model import LinkStatistics


class Ice(Driver):
    name = "ice"
    mode_change_needs_no_vfs = True
    counts_flows = False

    def count(
        self, uplink: bool, link: LinkStatistics, cpu_hit: LinkStatistics | None, ethtool: Mapping[str, int]
    ) -> Counts:
        """A representor gives its totals as the VF sees them. Before Linux 6.10 it gives its slow path so too."""
        if uplink:
            return None, None
        return link.reversed(), cpu_hit.reversed() if cpu_hit and running_linux() < (6, 10) else cpu_hit
