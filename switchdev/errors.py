"""Failures to read or change the host."""

from __future__ import annotations


class HostError(Exception):
    """The kernel refused a request or could not be asked. The message is written for the operator."""

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno
