"""Reading a FILE argument that holds a bundle or a saved dump."""

import sys
from typing import TYPE_CHECKING

from agent.console.exits import Exit, Failure

if TYPE_CHECKING:
    from offload_checks.dumps.saved import Dump

STANDARD_INPUT = "-"


def name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def read(path: str) -> bytes:
    from offload_checks.dumps.limits import MAX_BYTES

    try:
        if path == STANDARD_INPUT:
            return sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Failure(Exit.USAGE, f"{name(path)}: {error.strerror}. Give a saved dump or a bundle.") from error


def is_bundle(data: bytes) -> bool:
    from offload_checks import bundle

    return bundle.is_bundle(data[:4096])


def dump(data: bytes, file_name: str) -> "Dump":
    from offload_checks.causes.messages import recognise
    from offload_checks.dumps.limits import BadDump
    from offload_checks.dumps.saved import read_dump

    try:
        return read_dump(data, recognise)
    except BadDump as error:
        raise Failure(Exit.USAGE, f"{file_name}: {error}") from error
