"""Gives a guest again the frames that it may have discarded while it gave up its VF.

From when its driver stops the VF until it has removed the VF's netdev, the guest receives on neither half of the pair.
So a copy is kept of what goes to the tap, and sent once the driver has let go. A queue in the way of the frames would
avoid the duplicates, but it would stall all traffic for the whole unplug, and for ever if the service died meanwhile.
"""

from __future__ import annotations

import logging
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator

WAIT_SECONDS = 20.0  # older frames are of use to nobody
POLL_SECONDS = 0.02
BUFFER_BYTES = 2 << 20
BURST = 200  # frames. A tap's queue holds 1,000.

_SOL_PACKET, _STATISTICS, _AUXDATA, _VNET_HDR = 263, 6, 8, 15
_SO_RCVBUFFORCE, _ALL_PROTOCOLS, _VLAN_VALID, _NEEDS_CSUM = 33, 3, 0x10, 1
_AUX = struct.Struct("=I12xHH")  # status, VLAN tag, VLAN protocol
_VNET = struct.Struct("=BBHHHH")  # flags, GSO type, length of the headers, segment size, checksum's start and offset
_ADDRESSES, _LONGEST_FRAME = 12, 1 << 17

logger = logging.getLogger(__name__)


class Replay:
    """It copies from when it is made. If it fails, or the process ends, only the copies are lost."""

    def __init__(self, tap: str, is_driven: Callable[[], bool], label: str) -> None:
        self._is_driven, self._label = is_driven, label
        self._thread = threading.Thread(target=self._run, name="replay", daemon=True)
        try:
            self._socket = _listen(tap)
        except OSError as error:
            logger.warning("%s may lose some packets: copying the frames of %s: %s", label, tap, error.strerror)
        else:
            self._thread.start()

    def is_waiting(self) -> bool:
        return self._thread.is_alive()

    def _run(self) -> None:
        with self._socket:
            deadline = time.monotonic() + WAIT_SECONDS
            while self._is_driven():
                if time.monotonic() > deadline:
                    return
                time.sleep(POLL_SECONDS)
            try:
                self._send_again()
            except OSError as error:
                logger.warning("%s may lose some packets: sending frames again: %s", self._label, error.strerror)

    def _send_again(self) -> None:
        copied, dropped = struct.unpack("=II", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 8))
        if dropped:
            # The buffer has the first frames, which the VF most likely delivered.
            logger.info("%s: too busy for its frames to be sent again after the unplug", self._label)
            return
        frames = list(self._outgoing(copied))
        for number, frame in enumerate(frames, 1):
            self._socket.send(frame)
            if number % BURST == 0:
                time.sleep(POLL_SECONDS)
        logger.info("%s: sent %d frames again after the unplug", self._label, len(frames))

    def _outgoing(self, copied: int) -> Iterator[bytes]:
        for _ in range(copied):
            frame, ((_, _, aux),), _, address = self._socket.recvmsg(_LONGEST_FRAME, socket.CMSG_SPACE(_AUX.size))
            status, tag, protocol = _AUX.unpack(aux)
            if address[2] == socket.PACKET_OUTGOING:
                yield _tagged(frame, protocol, tag) if status & _VLAN_VALID else frame


def _listen(tap: str) -> socket.socket:
    listener = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    try:
        listener.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, BUFFER_BYTES)
        # A tap's frames may be longer than its MTU, and lack their checksums. The virtio header says so, both ways.
        for option in (_VNET_HDR, _AUXDATA):
            listener.setsockopt(_SOL_PACKET, option, 1)
        listener.settimeout(1)
        listener.bind((tap, _ALL_PROTOCOLS))
    except OSError:
        listener.close()
        raise
    return listener


def _tagged(frame: bytes, protocol: int, tag: int) -> bytes:
    """The kernel hands a VLAN tag over beside the frame, and takes it back only inside."""
    flags, gso, headers, segment, start, offset = _VNET.unpack_from(frame)
    vlan, at = struct.pack("!HH", protocol, tag), _VNET.size + _ADDRESSES
    start += len(vlan) if flags & _NEEDS_CSUM else 0
    header = _VNET.pack(flags, gso, headers and headers + len(vlan), segment, start, offset)
    return header + frame[_VNET.size : at] + vlan + frame[at:]
