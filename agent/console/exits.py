"""Exit statuses, and the error that ends a command with one."""

import os
from enum import IntEnum


class Exit(IntEnum):
    FINE = 0
    FINDING = 1  # or a failed change
    USAGE = 2  # bad usage, config or input
    BLIND = 3  # could not inspect


class Failure(Exception):
    """Ends the command with a message for the operator."""

    def __init__(self, status: Exit, message: str) -> None:
        super().__init__(message)
        self.status = status


def require_root(command: str) -> None:
    if os.geteuid() != 0:
        raise Failure(Exit.BLIND, f"only root may inspect the eswitch and Open vSwitch. Run: sudo inhw {command}")
