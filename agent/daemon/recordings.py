"""The bundles that the service saves.

Each is taken by `inhw bundle` in a process of its own, so its memory, its CPU time and its hangs are not the service's.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

from agent.console import own_python
from store import history

MIB = 1 << 20
RESERVE = 100 * MIB  # of the disk, for the journal, the leases and everybody else
LONGEST_SECONDS = 600
COMMAND = (sys.executable, "-m", "agent", "bundle", "--no-firmware")
_NICENESS = 10
_NAME = re.compile(r"fallback-[0-9]{8}-[0-9]{6}\.tar\.gz")
_UNFINISHED = re.compile(rf"\.(?:{_NAME.pattern}|history\.json)\.\w+")


def name_at(moment: float) -> str:
    return time.strftime("fallback-%Y%m%d-%H%M%S.tar.gz", time.gmtime(moment))


def sizes() -> dict[str, int]:
    """A file of any other name is the operator's."""
    return {path.name: path.lstat().st_size for path in history.DIRECTORY.iterdir() if _NAME.fullmatch(path.name)}


def delete(names: list[str]) -> None:
    for name in names:
        (history.DIRECTORY / name).unlink(missing_ok=True)


def delete_unfinished() -> None:
    """What a writer leaves when it is killed."""
    delete([path.name for path in history.DIRECTORY.iterdir() if _UNFINISHED.fullmatch(path.name)])


def spare_bytes() -> int:
    return shutil.disk_usage(history.DIRECTORY).free - RESERVE


class Recording:
    """One run of `inhw bundle`. The kernel holds its file to `room` bytes."""

    def __init__(self, name: str, room: int, config: Path | None) -> None:
        self.name, self._room = name, room
        self._deadline = time.monotonic() + LONGEST_SECONDS
        self._errors = os.fdopen(os.memfd_create("errors"), "w+", errors="replace")  # a pipe could fill
        options = [f"--output={history.DIRECTORY / name}", *([f"--config={config.absolute()}"] if config else [])]
        environment = os.environ | own_python.environment() | {"COLUMNS": "0"}  # a width would wrap the messages
        environment.pop("NOTIFY_SOCKET", None)
        try:
            self._process = subprocess.Popen(
                [*COMMAND, *options],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                env=environment,
                cwd="/",
            )
        except OSError:
            self._errors.close()
            raise
        # Set from outside, since Python can't run code between fork and exec in a process with threads.
        with contextlib.suppress(OSError):
            pid = self._process.pid
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (room, room))
            os.setpriority(os.PRIO_PROCESS, pid, max(os.getpriority(os.PRIO_PROCESS, pid), _NICENESS))
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")

    def is_running(self) -> bool:
        if time.monotonic() > self._deadline:
            self.kill()
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def failure(self) -> str | None:
        """Ask once, when it has ended."""
        with self._errors:
            self._errors.seek(0)
            last_line = self._errors.read().strip().rpartition("\n")[2]
        if os.path.exists(history.DIRECTORY / self.name):
            return None
        if time.monotonic() > self._deadline:
            return f"it was not finished in {LONGEST_SECONDS} s"
        if os.strerror(errno.EFBIG) in last_line:
            return f"it was larger than the {self._room // MIB} MiB that it could have"
        if os.strerror(errno.ENOSPC) in last_line:
            return "the disk was full"
        if (status := self._process.returncode) < 0:
            return f"`inhw bundle` was ended by signal {-status}"
        return f"`inhw bundle` failed: {last_line.removeprefix('inhw: ')[:300]}"
