"""Reading files below a root, and changing several of them all or not at all."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Union

from agent.console.exits import Exit, Failure
from agent.installation.contents import File
from store.files import write_atomically


@dataclass(frozen=True)
class Symlink:
    target: str


Entry = Union[File, Symlink, None]


def read(root: Path, name: str) -> Entry:
    path = root / name
    if not Path(os.path.realpath(path.parent)).is_relative_to(root):
        raise Failure(Exit.USAGE, f"{path}: a symbolic link leads out of {root}. Make that link relative.")
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return Symlink(os.readlink(path))
        if not stat.S_ISREG(mode):
            raise Failure(Exit.FINDING, f"{path}: not a regular file, and inhw keeps one there. Move it away.")
        return File(path.read_bytes(), stat.S_IMODE(mode))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Failure(Exit.FINDING, f"{path}: {error.strerror}. Nothing was changed. {_advice(error)}") from error


def change(root: Path, edits: Sequence[tuple[str, Entry]]) -> None:
    """Make the edits in order; None removes. If one fails or is interrupted, put back what was there."""
    undo: list[tuple[Path, Callable[[], None]]] = []
    path = root
    try:
        for name, entry in edits:
            path, before = root / name, read(root, name)
            for directory in reversed(path.parents):
                if entry and not directory.exists():
                    directory.mkdir()
                    undo.append((directory, directory.rmdir))
                    directory.chmod(0o755)
            undo.append((path, partial(_restore, root, name, before)))
            _put(path, entry)
    except BaseException as error:
        stuck = []
        for touched, step in reversed(undo):
            try:
                step()
            except (OSError, Failure):
                stuck.append(str(touched))
        if not isinstance(error, OSError):
            raise
        outcome = f"Could not put back {', '.join(stuck)}." if stuck else "Nothing was changed."
        raise Failure(Exit.FINDING, f"{path}: {error.strerror}. {outcome} {_advice(error)}") from error


def remove_empty(root: Path, directories: Sequence[str]) -> None:
    for name in directories:
        with contextlib.suppress(OSError):
            (root / name).rmdir()


def _restore(root: Path, name: str, entry: Entry) -> None:
    if read(root, name) != entry:
        _put(root / name, entry)


def _put(path: Path, entry: Entry) -> None:
    if isinstance(entry, File):
        write_atomically(path, entry.data, entry.mode)
        return
    path.unlink(missing_ok=True)
    if entry:
        path.symlink_to(entry.target)


def _advice(error: OSError) -> str:
    denied = error.errno == errno.EACCES and os.geteuid() != 0
    return "Run it with sudo." if denied else "Put that right and run it again."
