"""The container: a gzipped tar of plain files in one folder."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Collection, Mapping

FOLDER = "inhw-bundle/"
MAX_BYTES = 1 << 30  # unpacked, all members together
MAX_MEMBERS = 10_000
_BLOCK = tarfile.BLOCKSIZE
_GZIP = b"\x1f\x8b"


class BundleError(Exception):
    """A bundle could not be read or made. The message is for the operator, and follows the file's name."""


def is_bundle(head: bytes) -> bool:
    """Whether a file that starts with these bytes (512 are enough) is a bundle, gzipped or not."""
    if head.startswith(_GZIP):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, len(FOLDER))
        except zlib.error:
            return False
    return head.startswith(FOLDER.encode())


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


def unpack(data: bytes, wanted: Collection[str] | None = None) -> dict[str, bytes]:
    """Read the wanted members (None: all) into memory, and the rest only to reach gzip's checksum."""
    source = io.BytesIO(data)
    try:
        return _members(gzip.GzipFile(fileobj=source) if data.startswith(_GZIP) else source, wanted)
    except (EOFError, OSError, zlib.error, tarfile.HeaderError) as error:
        raise damaged(str(error)) from error


def damaged(detail: str) -> BundleError:
    return BundleError(f"the bundle is damaged ({detail}). Copy it again, or take a new one with `inhw bundle`.")


def _members(source: io.BufferedIOBase, wanted: Collection[str] | None) -> dict[str, bytes]:
    # Headers are walked here because tarfile reads extended headers of any size before it yields a member.
    members: dict[str, bytes] = {}
    left = MAX_BYTES
    for _ in range(MAX_MEMBERS):
        block = _take(source, _BLOCK)
        if not any(block):
            if len(source.read(1 << 20)) == 1 << 20:
                raise damaged("data follows its end")
            return members
        header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        left -= header.size
        if header.size < 0 or left < 0:
            raise BundleError(f"the bundle unpacks to more than {MAX_BYTES >> 20} MiB, which inhw never writes.")
        name = header.name.removeprefix(FOLDER)
        if header.type == tarfile.REGTYPE and (wanted is None or name in wanted):
            if name in members:
                raise damaged(f"it holds {name} twice")
            members[name] = _take(source, header.size)
        else:
            for start in range(0, header.size, 1 << 20):
                _take(source, min(header.size - start, 1 << 20))
        _take(source, -header.size % _BLOCK)
    raise BundleError(f"the bundle holds more than {MAX_MEMBERS} files, which inhw never writes.")


def _take(source: io.BufferedIOBase, size: int) -> bytes:
    data = source.read(size)
    if len(data) < size:
        raise damaged("it ends early")
    return data
