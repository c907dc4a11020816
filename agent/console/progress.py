"""Progress bars for transfers. They show only on a terminal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from agent.console.layout import plain


class Bars(contextlib.AbstractContextManager["Bars"]):
    """Nothing is drawn before the first transfer has begun, so that ssh can ask for a password."""

    def __init__(self) -> None:
        label = TextColumn("{task.description}", markup=False)
        columns = (label, BarColumn(), DownloadColumn(binary_units=True), TimeElapsedColumn())
        self._progress = Progress(*columns, console=Console(stderr=True), transient=True)

    def __exit__(self, *_: object) -> None:
        self._progress.live.stop()

    @contextlib.contextmanager
    def bar(self, label: str) -> Iterator[Callable[[int, int], None]]:
        """Yields what to tell of the bytes done and the bytes in all."""
        task = self._progress.add_task(plain(label), total=None)

        def advance(done: int, total: int) -> None:
            self._progress.update(task, completed=done, total=total or None)
            if sys.stderr.isatty():
                self._progress.start()

        try:
            yield advance
        finally:
            self._progress.remove_task(task)
