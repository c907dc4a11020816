"""What a bundle holds, and how that is stored.

Every later release must read what this one writes. A new field needs a default; any other change needs a new
VERSION, and a reader for the old one.
"""

from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from offload_checks.bundle import archive
from offload_checks.bundle.archive import BundleError, damaged
from offload_checks.model.sample import Sample

VERSION = 1
MANIFEST, SAMPLES = "manifest.json", "samples.json"
# Two samples of 200,000 flows come to well under this. Without it, a few megabytes could decode to all of memory.
MAX_OBJECTS = 4_000_000

T = TypeVar("T")


@dataclass(frozen=True)
class Manifest:
    version: int
    inhw: str  # the release that wrote it
    host: str
    redacted: bool = False
    configured: tuple[str, ...] = ()  # the NICs that the config names
    failures: dict[str, str] = field(default_factory=dict)  # why a source or a command gave nothing, or only part
    left_out: tuple[str, ...] = ()  # members that could not be redacted


@dataclass(frozen=True)
class Samples:
    before: Sample | None
    after: Sample


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    samples: Samples
    texts: dict[str, str] = field(default_factory=dict)  # by member name; for people, so `read` skips them


@dataclass(frozen=True)
class _Versioned:
    version: int


def encode(bundle: Bundle) -> bytes:
    members = {
        MANIFEST: msgspec.json.format(msgspec.json.encode(bundle.manifest)) + b"\n",
        SAMPLES: msgspec.json.encode(bundle.samples) + b"\n",
        **{name: text.encode(errors="backslashreplace") for name, text in bundle.texts.items()},
    }
    return archive.pack(members, int(bundle.samples.after.time))


def read(data: bytes) -> Bundle:
    members = archive.unpack(data, (MANIFEST, SAMPLES))
    found = _decode(members, MANIFEST, _Versioned).version
    if found != VERSION:
        raise BundleError(f"the bundle has format version {found}, and this inhw reads {VERSION}. Use a newer inhw.")
    return Bundle(_decode(members, MANIFEST, Manifest), _decode(members, SAMPLES, Samples))


def _decode(members: dict[str, bytes], name: str, kind: type[T]) -> T:
    if name not in members:
        raise damaged(f"it has no {name}")
    if members[name].count(b"{") > MAX_OBJECTS:
        raise BundleError(f"{name} holds more than {MAX_OBJECTS:,} objects, which inhw never writes.")
    try:
        return msgspec.json.decode(members[name], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(f"{name}: {error}") from error
