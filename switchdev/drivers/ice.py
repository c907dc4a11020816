"""Intel E800, as read from ice_eswitch.c and ice_repr.c."""

from switchdev.drivers.default import Counts, Driver, Reading, running_linux


class Ice(Driver):
    name = "ice"
    mode_change_needs_no_vfs = True
    counts_flows = False

    def count(self, port: Reading) -> Counts:
        """A representor gives its totals as the VF sees them. Before Linux 6.10 it gives its slow path so too."""
        slow_path = port.cpu_hit.reversed() if port.cpu_hit and running_linux() < (6, 10) else port.cpu_hit
        return (None, None) if port.uplink else (port.link.reversed(), slow_path)
