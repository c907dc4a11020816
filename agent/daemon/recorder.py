"""The flight recorder: keeps the history on disk, and saves a bundle when a fallback starts."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path

from agent.daemon import recordings, timeline
from agent.daemon.log import Conditions
from agent.daemon.recordings import MIB, Recording
from agent.daemon.settings import Settings
from agent.daemon.timeline import Observation
from offload_checks.model.components import COMPONENTS
from store import history
from store.config.history import HistoryConfig
from store.errors import StoreError
from store.history import History

SAVE_SECONDS = 60  # when nothing has changed but how long a fallback has lasted
POLL_SECONDS = 1.0
BUNDLES_PER_DISK = 4  # one bundle may have this part of `disk_mib`
_MOST_WAITING = 1000  # scans, while the history can't be read

logger = logging.getLogger(__name__)


class Recorder:
    """Scans hand their observations over and go on. Only this job waits for the disk."""

    def __init__(self, settings: Settings, config_path: Path | None, publish: Callable[[bool], None]) -> None:
        """`publish` is told whether the recording works."""
        self._settings, self._config_path, self._publish = settings, config_path, publish
        self._waiting: deque[Observation] = deque(maxlen=_MOST_WAITING)
        self._stack = contextlib.ExitStack()
        self._tell: Callable[[str], None] | None = None
        self._history: History | None = None
        self._resumed = False
        self._saved: History | None = None
        self._saved_at = 0.0
        self._recording: tuple[Recording, frozenset[tuple[str, float]]] | None = None
        self._bundle_trouble: str | None = None
        self._troubles = Conditions(logger)

    def observe(self, observation: Observation) -> None:
        self._waiting.append(observation)

    def __call__(self) -> float:
        troubles: dict[Hashable, str] = {}
        try:
            self._work()
        except StoreError as error:
            troubles["history"] = f"cannot record the history: {error}"
        except OSError as error:
            troubles["history"] = f"cannot record the history: {error.filename or history.DIRECTORY}: {error.strerror}."
        if self._bundle_trouble:
            troubles["bundle"] = f"no bundle of the last fallback was saved: {self._bundle_trouble}."
        self._troubles.update(troubles)
        self._publish(not troubles)
        if self._tell:
            self._tell("\n".join(troubles.values()))
        return POLL_SECONDS if self._recording else float("inf")

    def abandon_bundle(self) -> None:
        if recording := self._recording:
            recording[0].kill()

    @property
    def _limits(self) -> HistoryConfig:
        config = self._settings.config
        return config.history if config else HistoryConfig()

    def _work(self) -> None:
        if self._tell is None:
            self._tell = self._stack.enter_context(history.recording())
        if self._history is None:
            self._saved = history.load()
            self._history = self._saved or History(since=self._waiting[0].since if self._waiting else time.time())
        latest = None
        while self._waiting:
            latest = self._waiting.popleft()
            self._history = self._with(self._history, latest)
        if self._recording and not self._recording[0].is_running():
            (recording, chosen), self._recording = self._recording, None
            self._bundle_trouble = failure = recording.failure()
            self._history = timeline.with_bundle(self._history, chosen, None if failure else recording.name, failure)
            if not failure:
                logger.info("saved %s", history.DIRECTORY / recording.name)
        self._save(self._history)
        if self._recording is None:
            recordings.delete_unfinished()
            self._make_room(self._history, 0)
            if latest and (chosen := timeline.lacking_bundles(self._history, latest)):
                self._history = self._record(self._history, chosen, latest)
                self._save(self._history)

    def _with(self, known: History, seen: Observation) -> History:
        if seen.fallbacks is not None and not self._resumed:
            known, self._resumed = timeline.resumed(known, seen), True
        newer = timeline.observed(known, seen)
        for change in (each for each in newer.changes if each.time == seen.time and each not in known.changes):
            logger.info("%s changed from %s to %s", COMPONENTS[change.component], change.before, change.after)
        return newer

    def _save(self, current: History) -> None:
        if not history.exists():  # as after somebody has cleared a full disk
            self._saved = None
        if current == self._saved:
            return
        recent = time.monotonic() - self._saved_at < SAVE_SECONDS
        if not (recent and self._saved and _timeless(current) == _timeless(self._saved)):
            history.save(current)
            self._saved, self._saved_at = current, time.monotonic()

    def _make_room(self, current: History, room: int) -> None:
        limits = self._limits
        recordings.delete(timeline.surplus(current, recordings.sizes(), limits.bundles, limits.disk_mib * MIB - room))

    def _record(self, current: History, chosen: frozenset[tuple[str, float]], seen: Observation) -> History:
        """Start a bundle, or note which limit forbids one. A fallback that lasts gets its bundle when that lifts."""
        limits = self._limits
        room = min(limits.disk_mib * MIB // BUNDLES_PER_DISK, recordings.spare_bytes())
        if not limits.bundles:
            why_not = "history.bundles is 0"
        elif seen.flows > limits.max_flows:
            why_not = f"the host had more flows than history.max_flows, {limits.max_flows:,}"
        elif current.last_attempt is not None and abs(seen.time - current.last_attempt) < limits.spacing:
            # An attempt that failed has left a better reason.
            chosen &= {(each.cause, each.start) for each in current.fallbacks if not each.no_bundle}
            why_not = f"the last one was less than history.spacing, {limits.spacing:g} s, before"
        elif room < MIB:
            why_not = self._bundle_trouble = f"the disk had no more than {recordings.RESERVE // MIB} MiB free"
        else:
            current = replace(timeline.with_bundle(current, chosen, None, None), last_attempt=seen.time)
            self._save(current)
            self._history = current  # the attempt counts even if it can't start
            self._make_room(current, room)
            self._recording = Recording(recordings.name_at(seen.time), room, self._config_path), chosen
            return current
        return timeline.with_bundle(current, chosen, None, why_not)


def _timeless(recorded: History) -> History:
    fallbacks = (replace(each, last_seen=0) if each.state == "ongoing" else each for each in recorded.fallbacks)
    return replace(recorded, fallbacks=tuple(fallbacks))
