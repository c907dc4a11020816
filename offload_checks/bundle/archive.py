"""The container. inhw writes a gzipped tar with one folder, and reads it however it was packed again since."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import IO, Any, NamedTuple

FOLDER = "inhw-bundle/"
MANIFEST, SAMPLES = "manifest.json", "samples.json"
MAX_BYTES = 1 << 30  # unpacked, all members together
MAX_MEMBERS = 10_000
_BLOCK, _PIECE, _LONGEST_HEADER = tarfile.BLOCKSIZE, 1 << 20, 1 << 20
_MOST_LAYERS = 2  # a web server can compress a bundle again, and a ticket system can zip it
_BZIP2, _ZIP = b"BZh", b"PK\x03\x04"
# By their first bytes: what opens a whole file, and what decompresses the start of one.
_COMPRESSIONS: dict[bytes, tuple[Callable[[IO[bytes]], Any], Callable[[], Any]]] = {
    b"\x1f\x8b": (gzip.open, partial(zlib.decompressobj, wbits=31)),
    b"\xfd7zXZ\0": (lzma.open, lzma.LZMADecompressor),
    _BZIP2: (bz2.open, bz2.BZ2Decompressor),
}
_UNREAD = {b"\x28\xb5\x2f\xfd": "zstd", b"7z\xbc\xaf\x27\x1c": "7-Zip", b"Rar!\x1a\x07": "RAR"}
_LONE_MEMBER = re.compile(rb'\{\s*(?:"before":\s*[{n]|"version":\s*\d+,\s*"inhw":)')
_ARCHIVE_NAME = re.compile(r"\.(?:tar(?:\.\w+)?|tgz)$")
_PAX_PATH = re.compile(rb"^\d+ path=(.*)", re.M)
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.HeaderError, zipfile.BadZipFile)
_ZIP_REFUSALS = (RuntimeError, NotImplementedError, ValueError)  # a password, an unknown method, a bad offset


class BundleError(Exception):
    """A bundle could not be read or made. The message is for the operator, and follows the file's name."""


class _File(NamedTuple):
    path: str
    read: Callable[[], bytes]  # only before the next file is asked for


def damaged(detail: str) -> BundleError:
    return BundleError(f"the bundle is damaged ({detail}). Copy it again, or take a new one with `inhw bundle`.")


def pack(members: Mapping[str, bytes], mtime: int) -> bytes:
    stream = io.BytesIO()
    # No file name or owner in the headers: they would get past --redact.
    with (
        gzip.GzipFile("", "wb", compresslevel=6, fileobj=stream, mtime=mtime) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.USTAR_FORMAT) as archive,
    ):
        for name, content in members.items():
            header = tarfile.TarInfo(FOLDER + name)
            header.size, header.mode, header.mtime = len(content), 0o600, mtime
            archive.addfile(header, io.BytesIO(content))
    return stream.getvalue()


def is_bundle(head: bytes) -> bool:
    """Whether a file that starts with these bytes is an archive or a part of one, and so never a pasted dump."""
    if head.startswith((_ZIP, *_UNREAD)) or _LONE_MEMBER.match(head):
        return True
    try:
        for magic, (_, decompressor) in [*_COMPRESSIONS.items()] * _MOST_LAYERS:
            if head.startswith(magic) and not (head := decompressor().decompress(head, 8 * _BLOCK)):
                return magic == _BZIP2  # it gives nothing before its first block of 900 kB is whole
        return head.startswith(FOLDER.encode()) or bool(tarfile.TarInfo.frombuf(head[:_BLOCK], "utf-8", "replace"))
    except _DAMAGE:
        return False


def unpack(data: bytes, wanted: Collection[str] | None = None, layer: int = 1) -> dict[str, bytes]:
    """The wanted members (None: all), by their names in the bundle's folder, wherever that is and whatever its name."""
    if tool := next((name for magic, name in _UNREAD.items() if data.startswith(magic)), None):
        raise BundleError(f"it is packed with {tool}, which inhw can't read. Unpack it, or pack it with tar or zip.")
    if _LONE_MEMBER.match(data):
        raise BundleError("it is one member of a bundle. Give the whole archive.")
    files: dict[str, bytes] = {}
    try:
        for path, read in _zip_files(data) if data.startswith(_ZIP) else _tar_files(_decompressed(data)):
            name = posixpath.basename(path)
            # macOS adds a "._" file beside each real one.
            if not name.startswith("._") and (wanted is None or name in wanted or _ARCHIVE_NAME.search(name)):
                files[posixpath.normpath(f"/{path}")] = read()  # of two with one name the later counts, as for tar
    except _DAMAGE as error:
        raise damaged(str(error)) from error
    if (folder := _folder(files)) is not None:
        return {path.removeprefix(folder): content for path, content in files.items() if path.startswith(folder)}
    inner = [path for path in files if _ARCHIVE_NAME.search(path)]
    if len(inner) == 1 and layer < _MOST_LAYERS:
        return unpack(files[inner[0]], wanted, layer + 1)
    raise BundleError(
        f"it is an archive without a bundle's {MANIFEST} and {SAMPLES}. "
        "Unpack it, and give the bundle or the dumps in it."
    )


def _folder(paths: Collection[str]) -> str | None:
    """Other programs write a manifest.json too, so one that stands alone counts only in a folder of our own name."""
    held = defaultdict(set)
    for path in paths:
        folder, slash, name = path.rpartition("/")
        if name in (MANIFEST, SAMPLES):
            held[folder + slash].add(name)
    whole = [folder for folder, names in held.items() if len(names) == 2]
    if len(whole) > 1:
        raise BundleError(f"it holds {len(whole)} bundles. Pack each in an archive of its own.")
    return next(iter(whole or [folder for folder in held if folder.endswith(FOLDER)]), None)


def _decompressed(data: bytes) -> IO[bytes]:
    source: Any = io.BufferedReader(io.BytesIO(data))
    for _ in range(_MOST_LAYERS):
        head = source.peek(_BLOCK)
        if opener := next((each for magic, (each, _) in _COMPRESSIONS.items() if head.startswith(magic)), None):
            source = opener(source)
    stream: IO[bytes] = source
    return stream


def _within_limits(members: int, size: int) -> None:
    if size > MAX_BYTES:
        raise BundleError(f"the bundle unpacks to more than {MAX_BYTES >> 20} MiB, which inhw never writes.")
    if members > MAX_MEMBERS:
        raise BundleError(f"the bundle holds more than {MAX_MEMBERS} files, which inhw never writes.")


def _zip_files(data: bytes) -> Iterator[_File]:
    def read(member: zipfile.ZipInfo) -> bytes:
        try:
            with archive.open(member) as file:
                return file.read(member.file_size)
        except _ZIP_REFUSALS as error:
            reason = "it needs a password" if member.flag_bits & 1 else error
            raise BundleError(f"inhw can't read this zip file: {reason}. Unpack it, and pack it with tar.") from error

    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except _ZIP_REFUSALS as error:
        raise damaged(str(error)) from error
    members = archive.infolist()
    _within_limits(len(members), sum(member.file_size for member in members))
    # Windows PowerShell writes backslashes.
    return (_File(member.filename.replace("\\", "/"), partial(read, member)) for member in members)


def _tar_files(source: IO[bytes]) -> Iterator[_File]:
    """Headers are walked here because tarfile reads extended headers of any size before it yields a member."""
    members, size, long_name = 0, 0, b""
    while any(block := _take(source, _BLOCK)):
        header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        members, size = members + 1, size + abs(header.size)
        _within_limits(members, size)
        end = source.tell() + header.size + -header.size % _BLOCK
        if header.type in (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME):
            if not 0 <= header.size <= _LONGEST_HEADER:
                raise damaged(f"it has a header of {header.size} bytes")
            extension = _take(source, header.size)
            is_pax = header.type == tarfile.XHDTYPE
            long_name = b"".join(_PAX_PATH.findall(extension)[-1:]) if is_pax else extension.rstrip(b"\0")
        else:
            if header.type in (tarfile.REGTYPE, tarfile.AREGTYPE):
                yield _File(long_name.decode(errors="replace") or header.name, partial(_take, source, header.size))
            long_name = b""
        while (left := end - source.tell()) > 0:
            _take(source, min(left, _PIECE))
    # This reaches the compressor's checksum.
    if len(source.read(_PIECE)) == _PIECE:
        raise damaged("data follows its end")


def _take(source: IO[bytes], size: int) -> bytes:
    data = source.read(max(size, 0))
    if len(data) != size:
        raise damaged("it ends early")
    return data
