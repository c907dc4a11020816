"""Noticing, between two scans, that the last one no longer describes the host."""

from __future__ import annotations

from collections.abc import Mapping

from offload_checks.analysis.accounting import HOST_ROLES, PortTraffic

_FACTOR = 2
_FLOOR = 20  # packets a second
# A burst of new connections is over sooner. At the default interval, this is two readings in a row.
_LASTING_SECONDS = 9.0


class Urgency:
    """Compares each port's software packets a second with those at the start of the last scan.

    Several jobs call it. Each call only assigns, so at worst a race costs one scan or one reading.
    """

    def __init__(self) -> None:
        self._rates: Mapping[str, float] = {}
        self._scanned: Mapping[str, float] = {}
        self._changed_for: float | None = None  # seconds since the first of the readings that have all differed
        self._source_returned = False

    @property
    def is_urgent(self) -> bool:
        return self._source_returned or (self._changed_for or 0) >= _LASTING_SECONDS

    def scan_begins(self) -> None:
        self._scanned, self._changed_for, self._source_returned = self._rates, None, False

    def source_returned(self) -> None:
        self._source_returned = True

    def count(self, ports: Mapping[str, PortTraffic], seconds: float) -> None:
        if seconds <= 0:
            return
        self._rates = rates = {name: _switched(port) / seconds for name, port in ports.items()}
        pairs = ((rate, self._scanned.get(name, 0)) for name, rate in rates.items())
        if any(max(pair) > _FACTOR * min(pair) + _FLOOR for pair in pairs):
            self._changed_for = 0 if self._changed_for is None else self._changed_for + seconds
        else:
            self._changed_for = None


def _switched(port: PortTraffic) -> int:
    """The host's own traffic takes an uplink's slow path too, and says nothing of offload."""
    return port.packets.software if port.role in HOST_ROLES else port.to_vms.software
