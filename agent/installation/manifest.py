"""The record of what `inhw install` wrote, by which an operator's edit is told from an older version's file."""

import hashlib
from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec

from agent.console.exits import Exit, Failure
from agent.installation import tree
from agent.installation.contents import LOCAL, File

DIRECTORY = f"{LOCAL.prefix}/share/inhw"
NAME = f"{DIRECTORY}/installed.json"

# A file has two digests while it is being replaced, so that a crash leaves it ours either way.
Digests = dict[str, frozenset[str]]


class Manifest(msgspec.Struct):
    version: Literal[1]
    files: Digests


def digest(file: File) -> str:
    return hashlib.sha256(file.data).hexdigest()


def encode(files: Digests) -> File:
    return File(msgspec.json.format(msgspec.json.encode(Manifest(1, files), order="deterministic")) + b"\n")


def load(root: Path) -> Digests:
    entry = tree.read(root, NAME)
    if entry is None:
        return {}
    try:
        if not isinstance(entry, File):
            raise ValueError("it is a symbolic link")
        files = msgspec.json.decode(entry.data, type=Manifest).files
        for path in map(PurePosixPath, files):
            if path.is_absolute() or ".." in path.parts or "inhw" not in str(path) or "\0" in str(path):
                raise ValueError(f"{path} is not a file of inhw's")
    except (ValueError, msgspec.DecodeError) as error:
        raise Failure(
            Exit.USAGE,
            f"{root / NAME}: damaged, or written by a newer inhw ({error}). Use that version, or delete this file; "
            "files that differ from this version's then count as edited.",
        ) from error
    return files
