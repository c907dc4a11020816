"""Bare netlink, for all that a scan reads, and for devlink.

pyroute2 has no flower and little of devlink, and takes over a millisecond to decode each link.
"""

import errno
import os
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from switchdev.errors import HostError

HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, port
ROUTE, NETFILTER, GENERIC = 0, 12, 16
FIRST_FAMILY_TYPE = 16  # the types below it are netlink's own

_LENGTH_TYPE_AND_FLAGS = struct.Struct("=IHH")
_ATTRIBUTE = struct.Struct("=HH")
_TYPE_MASK = 0x3FFF
_ERROR, _DONE = 2, 3
_REQUEST, _ACK, _DUMP_INTERRUPTED, _DUMP = 0x1, 0x4, 0x10, 0x300
_PAUSES = (0, 0, 0.01, 0.02, 0.05, *[0.1] * 20)  # seconds before each new try at an interrupted dump
_SOL_NETLINK, _CAP_ACK, _EXT_ACK, _STRICT_CHECK = 270, 10, 11, 12
_ERROR_TEXT = 1
_CONTROLLER, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 16, 3, 1, 2
_BUFFER = 1 << 17  # a dump comes 32 KiB at a time, but a link with all its VFs is one message of up to 64 KiB more


class Damaged(OSError):
    """A reply that breaks netlink's framing."""

    def __init__(self, what: str) -> None:
        super().__init__(errno.EBADMSG, f"damaged netlink reply ({what})")


class Interrupted(OSError):
    """The kernel's table changed under a dump, which may therefore lack or repeat entries."""

    def __init__(self) -> None:
        super().__init__(errno.EAGAIN, "they kept changing while the kernel listed them. Try again")


def attribute(kind: int, payload: bytes) -> bytes:
    return _ATTRIBUTE.pack(4 + len(payload), kind) + payload + bytes(-len(payload) % 4)


def spans(data: bytes, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each attribute's type, and where its payload starts and ends."""
    while start + 4 <= end:
        length, kind = _ATTRIBUTE.unpack_from(data, start)
        if length < 4 or start + length > end:
            raise Damaged(f"attribute of {length} bytes")
        yield kind & _TYPE_MASK, start + 4, start + length
        start += (length + 3) & ~3


def attributes(data: bytes, start: int = 0) -> dict[int, bytes]:
    return {kind: data[first:last] for kind, first, last in spans(data, start, len(data))}


def every(data: bytes, wanted: int) -> list[bytes]:
    return [data[first:last] for kind, first, last in spans(data, 0, len(data)) if kind == wanted]


def number(payload: bytes) -> int:
    return int.from_bytes(payload, sys.byteorder)


def text(payload: bytes) -> str:
    return payload.partition(b"\0")[0].decode(errors="backslashreplace")


def reason(code: int, words: str = "") -> str:
    """An error in the driver's own words, where it gave any."""
    standard = os.strerror(code) if code in errno.errorcode else f"error {code}"
    return standard if words in ("", standard) else f"{words} ({standard})"


@contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"{doing}: {error.strerror or error}", error.errno) from error


def split(buffer: bytes) -> tuple[list[bytes], bool]:
    """The messages in one datagram, without their headers, and whether the reply ends here."""
    messages, position, size = [], 0, len(buffer)
    unpack = _LENGTH_TYPE_AND_FLAGS.unpack_from
    while position < size:
        if size - position < HEADER.size:
            raise Damaged("cut-off header")
        length, kind, flags = unpack(buffer, position)
        if length < HEADER.size or position + length > size:
            raise Damaged(f"message of {length} bytes")
        if flags & _DUMP_INTERRUPTED:
            raise Interrupted
        body = buffer[position + HEADER.size : position + length]
        if kind >= FIRST_FAMILY_TYPE:
            messages.append(body)
        elif kind in (_ERROR, _DONE):
            code = -struct.unpack_from("=i", body)[0] if len(body) >= 4 else 0
            if code > 0:
                # An error quotes the header of its request before its own attributes.
                extra = attributes(body, 4 + HEADER.size * (kind == _ERROR))
                raise OSError(code, reason(code, text(extra.get(_ERROR_TEXT, b""))))
            return messages, True
        position += (length + 3) & ~3
    return messages, False


def datagrams(
    protocol: int,
    kind: int,
    payload: bytes,
    *,
    dump: bool = True,
    capacity: int = _BUFFER,
    flags: int = 0,
    strict: bool = False,
) -> Iterator[bytes]:
    """Send one request, and give what comes back for as long as the caller asks. Raises OSError.

    Each request has its own socket, so a dump that is abandoned leaves nothing for the next to trip over.
    A `capacity` of up to 32,000 is how many bytes the kernel may put in one datagram.
    The kernel filters a dump of routes by the fields of its request only if that is `strict`.
    """
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as channel:
        for option in (_CAP_ACK, _EXT_ACK, *[_STRICT_CHECK] * strict):
            channel.setsockopt(_SOL_NETLINK, option, 1)
        if capacity != _BUFFER:
            # The kernel goes by the largest read that has brought something, and only acknowledges a message that
            # is no request. It has the request's type because SELinux logs or refuses NLMSG_NOOP as unknown.
            channel.send(HEADER.pack(HEADER.size, kind, _ACK, 0, 0))
            channel.recv(capacity)
        flags |= _REQUEST | (_DUMP if dump else _ACK)
        channel.send(HEADER.pack(HEADER.size + len(payload), kind, flags, 1, 0) + payload)
        while True:
            yield channel.recv(capacity)


def replies(protocol: int, kind: int, payload: bytes, **options: bool) -> Iterator[bytes]:
    """The messages of one whole reply. A dump that the kernel marks as interrupted is taken again.

    The options are `dump` and `strict`, as for `datagrams`.
    """
    if protocol == NETFILTER:  # conntrack marks no dump, and has too many entries to hold
        return _stream(protocol, kind, payload, **options)
    for pause in _PAUSES:
        try:
            return iter(list(_stream(protocol, kind, payload, **options)))
        except Interrupted:
            time.sleep(pause)
    raise Interrupted


def _stream(protocol: int, kind: int, payload: bytes, **options: bool) -> Iterator[bytes]:
    for messages, done in map(split, datagrams(protocol, kind, payload, **options)):
        yield from messages
        if done:
            return


def command(protocol: int, kind: int, payload: bytes, flags: int = 0) -> None:
    """Send a request whose only reply is the kernel's verdict. Raises OSError."""
    split(next(datagrams(protocol, kind, payload, dump=False, flags=flags)))


def generic(family: str, command: int, payload: bytes = b"", *, dump: bool = False) -> list[dict[int, bytes]]:
    """The attributes of each reply to a generic netlink request. Raises ENOENT if the kernel lacks the family."""
    return _generic(family_id(family), command, payload, dump)


def family_id(family: str) -> int:
    """Raises ENOENT if the kernel lacks the family."""
    (found,) = _generic(_CONTROLLER, _GET_FAMILY, attribute(_FAMILY_NAME, f"{family}\0".encode()), dump=False)
    return number(found[_FAMILY_ID])


def _generic(kind: int, command: int, payload: bytes, dump: bool) -> list[dict[int, bytes]]:
    header = bytes([command, 1, 0, 0])
    return [attributes(reply, len(header)) for reply in replies(GENERIC, kind, header + payload, dump=dump)]
