"""Standard output and error that never raise, so that a reader who leaves can't end a command or change its status."""

from __future__ import annotations

import errno
import io
import os
import select
import stat
import sys
from typing import Any

# By type of file. A terminal that has hung up no longer answers to isatty(), and a failing disk gives EIO as well.
READER_LEFT = {
    stat.S_IFIFO: (errno.EPIPE,),
    stat.S_IFSOCK: (errno.EPIPE, errno.ECONNRESET),
    stat.S_IFCHR: (errno.EIO,),
}


class _ForgivingFile(io.FileIO):
    error: OSError | None = None

    def __init__(self, file: str | int) -> None:
        super().__init__(file, "w", closefd=isinstance(file, str))
        self.reader_left = READER_LEFT.get(stat.S_IFMT(os.fstat(self.fileno()).st_mode), ())

    def write(self, data: Any) -> int:
        try:
            # Another process that shares the file may have made it non-blocking.
            while (written := super().write(data)) is None:
                select.select([], [self], [])
        except OSError as error:
            self.error = self.error or error
            return len(data)
        return written


def guard() -> None:
    sys.stdout, sys.stderr = _guarded(sys.stdout), _guarded(sys.stderr)


def _guarded(stream: Any) -> io.TextIOWrapper:
    if stream is None:  # it was closed before we started
        return io.TextIOWrapper(_ForgivingFile(os.devnull), errors="backslashreplace")
    buffer = io.BufferedWriter(_ForgivingFile(stream.fileno()))
    by_line = stream.line_buffering or stream.write_through
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=by_line)


def output_error() -> OSError | None:
    """Flush standard output, and say why some of it did not arrive."""
    file = _flushed()
    return file.error if file else None


def output_fault() -> OSError | None:
    """The same once all is written, unless it is only that the reader has left."""
    if (file := _flushed()) is None:
        return None
    if file.error:
        return None if file.error.errno in file.reader_left else file.error
    try:
        # NFS reports a failed write only when a descriptor of the file is closed.
        os.close(os.dup(file.fileno()))
    except OSError as error:
        return error
    return None


def _flushed() -> _ForgivingFile | None:
    sys.stdout.flush()
    file = getattr(sys.stdout.buffer, "raw", None)
    return file if isinstance(file, _ForgivingFile) else None
