"""A versioned JSON file of inhw's state. One that can't be read is an error, and is never taken for empty."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

import msgspec

from store.errors import StoreError
from store.files import write_atomically

State = TypeVar("State")


class _Versioned(msgspec.Struct):
    version: int


def read(path: Path, kind: type[State], version: int, if_damaged: str) -> State | None:
    """None if there is no such file. `if_damaged` tells the operator how to go on."""
    try:
        data = path.read_bytes()
        if (found := msgspec.json.decode(data, type=_Versioned).version) != version:
            raise StoreError(f"{path}: format version {found}, but this inhw reads {version}. Upgrade inhw.")
        return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StoreError(f"{path}: {error.strerror}. Run inhw as root.") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StoreError(f"{path} is damaged ({error}). {if_damaged}") from error


def write(path: Path, state: object, if_refused: str, indented: bool = True) -> None:
    data = msgspec.json.encode(state)
    try:
        path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        write_atomically(path, (msgspec.json.format(data) if indented else data) + b"\n")
    except OSError as error:
        raise StoreError(f"writing {path}: {error.strerror}. {if_refused}") from error
