"""Standard output and error that never raise, so that a reader who leaves can't end a command or change its status."""

import errno
import io
import os
import sys
from typing import Any

READER_LEFT = (errno.EPIPE, errno.EIO, errno.ECONNRESET)  # a pipe, a terminal, a socket


class _ForgivingFile(io.FileIO):
    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return len(data)


def guard() -> None:
    sys.stdout, sys.stderr = _guarded(sys.stdout), _guarded(sys.stderr)


def _guarded(stream: Any) -> io.TextIOWrapper:
    if stream is None:  # it was closed before we started
        return io.TextIOWrapper(_ForgivingFile(os.devnull, "w"), errors="backslashreplace")
    buffer = io.BufferedWriter(_ForgivingFile(stream.fileno(), "w", closefd=False))
    by_line = stream.line_buffering or stream.write_through
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=by_line)


def output_error() -> OSError | None:
    """Flush standard output, and say why some of it did not arrive."""
    sys.stdout.flush()
    file = getattr(sys.stdout.buffer, "raw", None)
    return file.error if isinstance(file, _ForgivingFile) else None
