"""JSON-RPC over a Unix socket, as ovsdb-server and ovs-vswitchd speak it.

The `ovs` package has a client for this, but as installed from a package index it parses JSON a character at a
time, which takes minutes for a full flow dump, and its calls wait for ever on a stopped daemon.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from light import regex
from ovs_flows.errors import OvsError, OvsUnavailable

Message = dict[str, Any]

PACKAGED_RUN_DIRECTORY = Path("/run/openvswitch")
SOURCE_BUILD_RUN_DIRECTORY = Path("/usr/local/var/run/openvswitch")
START_HINT = "Install Open vSwitch and start it: systemctl start openvswitch-switch (openvswitch on RHEL)."
_TEXT_RESULT = regex(rb'\s*\{(?:\s*"(?:id|error)":\s*\w+,)*\s*"result":\s*"')


def run_directory() -> Path:
    """Where Open vSwitch keeps its sockets."""
    if chosen := os.environ.get("OVS_RUNDIR"):
        return Path(chosen)
    if not os.path.exists(PACKAGED_RUN_DIRECTORY) and os.path.exists(SOURCE_BUILD_RUN_DIRECTORY):
        return SOURCE_BUILD_RUN_DIRECTORY
    return PACKAGED_RUN_DIRECTORY


def unavailable(daemon: str, path: Path, error: OSError) -> OvsUnavailable:
    if isinstance(error, PermissionError):
        return OvsUnavailable(f"{daemon}: this user may not open {path}. Run inhw as root.")
    if isinstance(error, (socket.timeout, BlockingIOError)):
        return OvsUnavailable(f"{daemon} did not answer in time. See whether it hangs: systemctl status {daemon}")
    if isinstance(error, (FileNotFoundError, ConnectionRefusedError)):
        return OvsUnavailable(f"{daemon} is not running ({path}: {error.strerror}). {START_HINT}")
    return OvsUnavailable(f"{daemon}: the connection broke ({error}). If it was restarting, try again.")


class Connection:
    """One connection. Every call has a deadline, and raises OvsUnavailable when the peer is gone or hangs."""

    def __init__(self, daemon: str, path: Path, timeout: float) -> None:
        self._daemon, self._path, self._timeout = daemon, path, timeout
        self._unparsed = bytearray()
        self._inbox: deque[Message] = deque()
        self._last_id = 0
        try:
            self._socket = self._open()
        except OSError as error:
            raise self._unavailable(error) from error

    def _open(self) -> socket.socket:
        stream = socket.socket(socket.AF_UNIX)
        stream.settimeout(self._timeout)
        try:
            stream.connect(str(self._path))
        except OSError:
            stream.close()
            raise
        return stream

    def peer_pid(self) -> int:
        """Zero when the peer is outside this PID namespace."""
        return int.from_bytes(self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), sys.byteorder)

    def _unavailable(self, error: OSError) -> OvsUnavailable:
        return unavailable(self._daemon, self._path, error)

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def request(self, method: str, params: list[Any]) -> Any:
        """Return the call's result. Notifications that arrive meanwhile are kept for `notifications`."""
        for _ in self._exchange(method, params):
            pass
        return self._result(method)

    def request_text(self, method: str, params: list[Any]) -> Iterator[str]:
        """Give a result that is text in runs of whole lines, as it arrives: a flow dump can be 100 MB."""
        for _ in self._exchange(method, params):
            if lines := self._cut_lines():
                yield lines
        yield str(self._result(method) or "")

    def _exchange(self, method: str, params: list[Any]) -> Iterator[None]:
        """Send a request, and pause after each read until the reply is whole."""
        deadline = time.monotonic() + self._timeout
        self._last_id += 1
        try:
            self._send({"id": self._last_id, "method": method, "params": params})
            while self._reply() is None:
                self._receive(deadline)
                yield
        except OSError as error:
            raise self._unavailable(error) from error

    def _reply(self) -> Message | None:
        return next((message for message in self._inbox if message.get("id") == self._last_id), None)

    def _cut_lines(self) -> str:
        """Take the whole lines off the front of a result that is still arriving. What stays is valid JSON again."""
        buffer = self._unparsed
        opening = _TEXT_RESULT.match(buffer)
        end = buffer.rfind(b"\\n") + 2
        while end > 2 and buffer[end - 3] == ord("\\"):  # it may be an escaped backslash, and then an n
            end = buffer.rfind(b"\\n", 0, end - 2) + 2
        if opening is None or end <= opening.end():
            return ""
        try:
            lines: str = json.loads(f'"{buffer[opening.end() : end].decode(errors="replace")}"')
        except ValueError:
            return ""  # the result has ended, and that line break is in what follows it
        del buffer[opening.end() : end]
        return lines

    def _result(self, method: str) -> Any:
        reply = self._reply() or {}
        self._inbox.remove(reply)
        if reply.get("error") is not None:
            raise OvsError(f"{self._daemon} refused {method}: {' '.join(str(reply['error']).split())}")
        return reply.get("result")

    def notifications(self) -> list[Message]:
        """Return what the peer sent unasked."""
        try:
            if not self._inbox:
                self._receive(time.monotonic() + 0.001)
        except socket.timeout:
            pass
        except OSError as error:
            raise self._unavailable(error) from error
        messages = list(self._inbox)
        self._inbox.clear()
        return messages

    def _send(self, message: Message) -> None:
        self._socket.settimeout(self._timeout)
        self._socket.sendall(json.dumps(message).encode())

    def _receive(self, deadline: float) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise socket.timeout
        self._socket.settimeout(left)
        if not (data := self._socket.recv(1 << 20)):
            raise ConnectionResetError("closed by the peer")
        self._unparsed += data
        # Nothing frames a message, but one can only end in a brace: don't parse a long reply once a read.
        if data.rstrip().endswith(b"}"):
            self._parse()

    def _parse(self) -> None:
        text = self._unparsed.decode(errors="replace").strip()
        decoder = json.JSONDecoder()
        while text:
            try:
                message, end = decoder.raw_decode(text)
            except ValueError:
                break
            text = text[end:].lstrip()
            if not isinstance(message, dict):
                raise ConnectionError("it sent something other than JSON-RPC")
            if message.get("method") == "echo":
                self._send({"id": message.get("id"), "result": message.get("params"), "error": None})
            else:
                self._inbox.append(message)
        self._unparsed = bytearray(text.encode())
