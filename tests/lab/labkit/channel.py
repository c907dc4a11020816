"""Our end of the serial port to guest/image/agent.py."""

import base64
import contextlib
import itertools
import json
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from .cache import LabError
from .qemu import Machine

BOOT_SECONDS = 900
GRACE_SECONDS = 60

Message = dict[str, Any]
Sink = Callable[[str, bytes], object]


class Channel:
    def __init__(self, machine: Machine, peers: dict[str, "Channel"]) -> None:
        self._machine = machine
        self._peers = peers
        self._ids = itertools.count()
        self._writing = threading.Lock()
        self._inboxes: dict[object, queue.Queue[Message]] = {"boot": queue.Queue()}
        threading.Thread(target=self._read, daemon=True).start()

    def wait_for_boot(self) -> None:
        self._receive("boot", time.monotonic() + BOOT_SECONDS, "boot")

    def execute(self, argv: Sequence[str], stdin: bytes, sink: Sink, timeout: float | None) -> int | None:
        """Run a command, passing ("out" or "err", bytes) to `sink`. Return its status, or None if time ran out."""
        self._machine.check_alive()
        request = next(self._ids)
        self._inboxes[request] = queue.Queue()
        deadline = time.monotonic() + (timeout + GRACE_SECONDS if timeout else float("inf"))
        try:
            self._send("exec", request, stdin, argv=argv, timeout=timeout)
            while (message := self._receive(request, deadline, f"answer to {argv}"))["op"] != "exit":
                if message["op"] == "hello":
                    raise self._machine.failure(f"the guest restarted during {argv}")
                sink(message["op"], base64.b64decode(message["data"]))
        finally:
            del self._inboxes[request]
        return None if message.get("timed_out") else int(message["rc"])

    def _send(self, op: str, request: object, data: bytes = b"", **fields: object) -> None:
        message = {"op": op, "id": request, "data": base64.b64encode(data).decode(), **fields}
        with self._writing:
            self._machine.agent.sendall(json.dumps(message).encode() + b"\n")

    def _receive(self, request: object, deadline: float, what: str) -> Message:
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                return self._inboxes[request].get(timeout=1)
            self._machine.check_alive()
        raise self._machine.failure(f"no {what} in time")

    def _read(self) -> None:
        with contextlib.suppress(OSError), self._machine.agent.makefile("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # a line that a power cut tore
                    self._dispatch(json.loads(line))

    def _dispatch(self, message: Message) -> None:
        if message["op"] in ("on", "firmware"):
            threading.Thread(target=self._relay, args=(message,), daemon=True).start()
        elif message["op"] == "hello":
            for waiting in list(self._inboxes.values()):
                waiting.put(message)
        elif inbox := self._inboxes.get(message["id"]):
            inbox.put(message)

    def _relay(self, message: Message) -> None:
        def answer(op: str, data: bytes) -> None:
            self._send(op, message["id"], data)

        with contextlib.suppress(OSError):  # the lab ended first
            try:
                rc = self._serve(message, answer)
            except LabError as error:
                answer("err", f"{message['op']}: {error}\n".encode())
                rc = 255
            self._send("exit", message["id"], rc=rc)

    def _serve(self, message: Message, answer: Sink) -> int | None:
        """Do what a script in the guest asks of the harness."""
        if message["op"] == "firmware":
            self._machine.set_firmware(message["name"], message["value"])
            return 0
        if message["host"] not in self._peers:
            raise LabError(f"no host {message['host']}: this lab has {', '.join(self._peers)}. See --hosts.")
        return self._peers[message["host"]].execute(message["argv"], base64.b64decode(message["data"]), answer, None)
