"""The test's traffic: UDP requests from the sender, which the receiver answers with what it saw.

Both endpoints are the kernel's own sockets, so a packet with a wrong MAC, tag or checksum is never delivered.
"""

from __future__ import annotations

import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from offload_checks.selftest.endpoints import Endpoint
from offload_checks.selftest.features import TTL, Feature
from switchdev.errors import HostError

ECHO_PORT, SINK_PORT = 7, 9
_MAGIC = b"inhw\x01"  # the last byte is the version
_MESSAGE = struct.Struct("!5sBIB4sq")  # magic, kind, serial; then the answer's TTL, source address and count
_IP_RECVTTL = 12
_PACE_SECONDS = 0.01
_ANSWER_SECONDS = 2
_MOST_LOSSES = 3


class Kind(IntEnum):
    ECHO = 0
    COUNT = 1  # how many other packets has the switch delivered to the receiver?
    DONE = 2


class Answer(NamedTuple):
    fault: str | None
    delivered: int


@dataclass
class Traffic:
    """Counts of requests."""

    sent: int = 0
    answered: int = 0
    fault: str | None = None  # how a packet differed from what the rules should have made of it


class Echo:
    def __init__(
        self, sender: Endpoint, receiver: Endpoint, features: Sequence[Feature], delivered: Callable[[], int]
    ) -> None:
        self._delivered = delivered
        self._serial = self._requests = 0
        self._heard_at = 0.0
        self._peer_done = threading.Event()
        with sender.namespace.entered():
            self._askers = {each: _socket(sender.netdev.name, each.sender, 0) for each in features}
        with receiver.namespace.entered():
            self._answerers = [_socket(receiver.receiving_device(each), each.receiver, ECHO_PORT) for each in features]
            # Never read. It keeps the kernel from answering a generator with ICMP.
            self._sink = _socket("", "", SINK_PORT)

    def close(self) -> None:
        for each in (*self._askers.values(), *self._answerers, self._sink):
            each.close()

    def source_port(self, feature: Feature) -> int:
        return int(self._askers[feature].getsockname()[1])

    @contextmanager
    def answering(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._answer, args=(stop,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _answer(self, stop: threading.Event) -> None:
        while not stop.is_set():
            for ready in select.select(self._answerers, [], [], 0.1)[0]:
                # An answer that can't be made is a lost packet, and the asker reports that.
                with suppress(OSError, HostError):
                    if message := _receive(ready):
                        (_, kind, serial, *_), ttl, source = message
                        self._requests += 1
                        self._heard_at = time.monotonic()
                        count = self._delivered() - self._requests if kind == Kind.COUNT else 0
                        ready.sendto(
                            _MESSAGE.pack(_MAGIC, kind, serial, ttl, socket.inet_aton(source[0]), count), source
                        )
                        if kind == Kind.DONE:
                            self._peer_done.set()

    def ask(self, feature: Feature, kind: Kind = Kind.ECHO, seconds: float = _ANSWER_SECONDS) -> Answer | None:
        asker, deadline = self._askers[feature], time.monotonic() + seconds
        self._serial += 1
        with suppress(OSError):
            asker.sendto(_MESSAGE.pack(_MAGIC, kind, self._serial, 0, b"", 0), (feature.receiver, ECHO_PORT))
        while select.select([asker], [], [], max(deadline - time.monotonic(), 0))[0]:
            if message := _receive(asker):
                (_, _, serial, seen_ttl, seen_source, count), ttl, source = message
                if serial == self._serial:
                    return Answer(fault(feature, (socket.inet_ntoa(seen_source), seen_ttl), (source[0], ttl)), count)
        return None

    def reach(self, feature: Feature, seconds: float, kind: Kind = Kind.ECHO) -> Answer | None:
        """Ask until an answer comes."""
        deadline = time.monotonic() + seconds
        while (answer := self.ask(feature, kind)) is None and time.monotonic() < deadline:
            pass
        return answer

    def exchange(self, features: Sequence[Feature], count: int) -> dict[Feature, Traffic]:
        """The features take turns, so that no flow idles out. One that keeps losing packets drops out."""
        traffic = {feature: Traffic() for feature in features}
        for _ in range(count):
            due = time.monotonic() + _PACE_SECONDS
            for feature, tally in traffic.items():
                if tally.sent - tally.answered < _MOST_LOSSES:
                    tally.sent += 1
                    if answer := self.ask(feature):
                        tally.answered += 1
                        tally.fault = tally.fault or answer.fault
            time.sleep(max(due - time.monotonic(), 0))
        return traffic

    def say_done(self, features: Sequence[Feature]) -> None:
        # The peer may leave as soon as it has heard, so an answer is not waited for long.
        any(self.ask(feature, Kind.DONE, 0.5) for feature in [*features] * _MOST_LOSSES)

    def wait_for_peer(self, silence: float) -> bool:
        """Whether the peer said that it is done, before it had been silent for this long."""
        since = time.monotonic()
        while not self._peer_done.wait(0.2):
            if time.monotonic() > max(since, self._heard_at) + silence:
                return False
        return True


def fault(feature: Feature, request: tuple[str, int], answer: tuple[str, int]) -> str | None:
    """Each of the two is the source address and the TTL with which it arrived."""
    for (source, ttl), wanted in ((request, feature.seen_sender), (answer, feature.receiver)):
        if source != wanted:
            return f"a packet arrived from {source}, not {wanted}"
        if ttl != feature.seen_ttl:
            return f"a packet arrived with TTL {ttl}, not {feature.seen_ttl}"
    return None


def _socket(device: str, address: str, port: int) -> socket.socket:
    opened = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
        opened.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, TTL)
        opened.setsockopt(socket.IPPROTO_IP, _IP_RECVTTL, 1)
        opened.bind((address, port))
    except OSError as error:
        opened.close()
        raise HostError(f"opening a socket on {device}: {error.strerror}", error.errno) from error
    return opened


def _receive(ready: socket.socket) -> tuple[tuple[Any, ...], int, tuple[str, int]] | None:
    """A message's fields, TTL and source. None for anything else, a datagram with a bad checksum included."""
    try:
        data, controls, _, source = ready.recvmsg(_MESSAGE.size + 1, socket.CMSG_SPACE(4))
    except BlockingIOError:
        return None
    if len(data) != _MESSAGE.size or not data.startswith(_MAGIC):
        return None
    return _MESSAGE.unpack(data), int.from_bytes(controls[0][2], sys.byteorder), source
