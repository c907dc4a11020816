"""The service's log: one line when something starts, and one when it ends."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Hashable, Mapping

from agent.console.layout import plain

PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}


class _Lines(logging.Formatter):
    def __init__(self, journal: bool) -> None:
        super().__init__()
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        lines = [record.getMessage()]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        if self._journal:
            prefix = f"<{PRIORITIES.get(record.levelno, 7)}>"
        else:
            prefix = f"{self.formatTime(record, '%F %T')} {record.levelname.lower()}: "
        return "\n".join(prefix + plain(line) for line in lines)


def start_logging() -> None:
    stream = os.fstat(sys.stderr.fileno())
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(journal=os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"))
    for logger in map(logging.getLogger, ("agent", "libvirt_hooks")):
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    # Libraries repeat, at every retry, the failures that the jobs report once.
    logging.getLogger().addHandler(logging.NullHandler())


class Conditions:
    """Logs each lasting problem once as it appears and once as it goes."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._active: dict[Hashable, str] = {}

    def update(self, present: Mapping[Hashable, str], error: BaseException | None = None) -> None:
        for key in [key for key in self._active if key not in present]:
            self._logger.info("resolved: %s", self._active.pop(key))
        for key, message in present.items():
            if key not in self._active:
                self._active[key] = message
                self._logger.warning("%s", message, exc_info=error)
