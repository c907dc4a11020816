"""What a bundle holds, and how that is stored.

Every later release must read what this one writes. A new field needs a default; any other change needs a new
VERSION, and a reader for the old one.
"""

from __future__ import annotations

import codecs
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from offload_checks.bundle import archive
from offload_checks.bundle.archive import MANIFEST, SAMPLES, BundleError, damaged
from offload_checks.bundle.memory import bounded_for
from offload_checks.dumps.limits import MAX_BYTES
from offload_checks.model.sample import Sample

VERSION = 1
MAX_VALUES = 2_000_000  # in one member, beside its flows. A port takes about 200, in both samples together.
_PIECE = 1 << 20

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


class _Undecoded(msgspec.Struct):
    flows: msgspec.Raw = msgspec.Raw()


class _UndecodedSamples(msgspec.Struct):
    before: _Undecoded | None = None
    after: _Undecoded | None = None


def encode(bundle: Bundle) -> bytes:
    members = {
        MANIFEST: msgspec.json.format(msgspec.json.encode(bundle.manifest)) + b"\n",
        SAMPLES: msgspec.json.encode(bundle.samples) + b"\n",
        **{name: text.encode(errors="backslashreplace") for name, text in bundle.texts.items()},
    }
    return archive.pack(members, int(bundle.samples.after.time))


def read(data: bytes) -> Bundle:
    if len(data) > MAX_BYTES:
        raise BundleError(f"the file is larger than {MAX_BYTES >> 20} MiB. Pack the bundle alone, and compress it.")
    with bounded_for(data):
        members = archive.unpack(data, (MANIFEST, SAMPLES))
        found = _decode(members, MANIFEST, _Versioned).version
        if found != VERSION:
            raise BundleError(
                f"the bundle has format version {found}, and this inhw reads {VERSION}. Use a newer inhw."
            )
        samples = _decode(members, SAMPLES, _UndecodedSamples)
        in_flows = sum(_values(sample.flows) for sample in (samples.before, samples.after) if sample)
        for name, exempt in ((MANIFEST, 0), (SAMPLES, in_flows)):
            if _values(members[name]) - exempt > MAX_VALUES:
                raise BundleError(f"{name} holds more than {MAX_VALUES:,} values beside its flows, which no host has.")
        return Bundle(_decode(members, MANIFEST, Manifest), _decode(members, SAMPLES, Samples))


def _values(text: bytes | msgspec.Raw) -> int:
    """At least as many as it would decode to."""
    view = memoryview(text)
    pieces = (bytes(view[start : start + _PIECE]) for start in range(0, len(view), _PIECE))
    return sum(piece.count(b",") + piece.count(b"{") for piece in pieces)


def _decode(members: dict[str, bytes], name: str, kind: type[T]) -> T:
    if name not in members:
        raise damaged(f"it has no {name}")
    try:
        return msgspec.json.decode(members[name].removeprefix(codecs.BOM_UTF8), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(f"{name}: {error}") from error
