"""Reading the NICs and links only when they may have changed: with few flows, that is most of a scan."""

import threading
import time
from collections.abc import Callable

from agent.daemon.pacing import QUIET_SECONDS
from switchdev.model import Inventory


class InventoryCache:
    def __init__(self, observe: Callable[[], Inventory]) -> None:
        self._observe = observe
        self._lock = threading.Lock()
        self._inventory: Inventory | None = None
        self._expires = 0.0
        self._changed = False

    def invalidate(self) -> None:
        """Never waits, and holds also for a read that is under way."""
        self._changed = True

    def read(self) -> Inventory:
        with self._lock:
            if self._inventory is None or self._changed or time.monotonic() > self._expires:
                self._inventory, self._changed = None, False
                self._inventory = self._observe()
                self._expires = time.monotonic() + QUIET_SECONDS
            return self._inventory
