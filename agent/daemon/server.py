"""Serving /metrics and /healthz from memory.

prometheus_client's own server has no /healthz, can't take a renewed certificate, and gives every client a thread
for as long as it stays.
"""

from __future__ import annotations

import contextlib
import errno
import gzip
import io
import math
import socket
import socketserver
import ssl
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from agent.console.exits import Exit, Failure

CLIENT_TIMEOUT = 10
MAX_CLIENTS = 128  # each takes a thread and a descriptor, which scans need too
MAX_REQUEST = 1 << 15
GRACE = 0.2  # how long a client may keep us waiting while another needs its place
TEXT = "text/plain; charset=utf-8"
EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


def load_tls(certificate: str | Path | None, key: str | Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        return None
    for name, path in (("tls_cert", certificate), ("tls_key", key or certificate)):
        try:
            open(path, "rb").close()
        except OSError as error:
            message = f"metrics.{name}: cannot read {path}: {error.strerror}. Give the path of a PEM file."
            raise Failure(Exit.USAGE, message) from error
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask the terminal for an encrypted key's.
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        mismatch = getattr(error, "reason", None) == "KEY_VALUES_MISMATCH"
        found = "do not belong together" if mismatch else "could not be loaded"
        raise Failure(
            Exit.USAGE,
            f"metrics.tls_cert {certificate} and metrics.tls_key {key} {found}. "
            "Give a PEM certificate and its unencrypted PEM key.",
        ) from error
    return context


class _Request(io.BufferedReader):
    """http.server would keep megabytes of headers, and answer a request that was cut short."""

    left = MAX_REQUEST

    def readline(self, size: int | None = -1) -> bytes:
        line = super().readline(self.left)
        self.left -= len(line)
        if not line.endswith(b"\n"):
            raise ConnectionAbortedError
        return line


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = CLIENT_TIMEOUT
    rbufsize = 0

    def handle(self) -> None:
        self.rfile = _Request(self.rfile)
        with contextlib.suppress(OSError):  # the client left, stalled or spoke the wrong protocol
            super().handle()

    def version_string(self) -> str:
        return "inhw"

    def do_GET(self) -> None:
        self.wfile.write(self._start_reply())

    def do_HEAD(self) -> None:
        self._start_reply()

    def _start_reply(self) -> bytes:
        path = self.path.partition("?")[0]
        status, content_type = HTTPStatus.OK, TEXT
        if path == "/metrics":
            body, content_type = self.server.render_for(self.request), EXPOSITION
        elif path == "/healthz":
            problems = self.server.problems()
            status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
            body = "".join(f"{line}\n" for line in problems or ["ok"]).encode(errors="backslashreplace")
        else:
            status, body = HTTPStatus.NOT_FOUND, b"inhw serves /metrics and /healthz\n"
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        if path == "/metrics" and "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each scrape would bury the fallbacks."""


class MetricsServer(socketserver.ThreadingTCPServer):
    """Listens from construction, and answers between `start` and `stop`. `tls` may be swapped at any time."""

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = socket.SOMAXCONN

    def __init__(
        self,
        host: str,
        port: int,
        tls: ssl.SSLContext | None,
        metrics: Callable[[], bytes],
        problems: Callable[[], list[str]],
    ) -> None:
        self.tls = tls
        self.metrics = metrics
        self.problems = problems
        self._awaited_since: dict[socket.socket, float] = {}  # by client
        self._clients_changed = threading.Condition()
        self._rendering = threading.Lock()
        self.where = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            host = host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            self.address_family, _, _, _, address = min(found, key=lambda each: each[0])
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                advice = f"Stop what holds the port (ss -ltnp sport = :{port}), or change metrics.listen."
            else:
                advice = "Set metrics.listen to an address of this host."
            reason = getattr(error, "strerror", None) or "not a host name"
            raise Failure(Exit.USAGE, f"cannot listen on {self.where}: {reason}. {advice}") from error

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        super().server_bind()

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(3600,), name="http", daemon=True).start()

    def stop(self) -> None:
        # Shutting the socket wakes the accept loop, which then needn't poll for a flag.
        self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()

    def get_request(self) -> tuple[socket.socket, Any]:
        client, address = self.socket.accept()
        if tls := self.tls:
            # The first read shakes hands, on the client's own thread.
            client = tls.wrap_socket(client, server_side=True, do_handshake_on_connect=False)
        with self._clients_changed:
            # Turning the newcomer away would let slow clients shut out a scrape, so the slowest goes instead.
            while len(self._awaited_since) >= MAX_CLIENTS:
                slowest = min(self._awaited_since, key=self._awaited_since.__getitem__)
                if time.monotonic() - self._awaited_since[slowest] > GRACE:
                    with contextlib.suppress(OSError):  # SSLSocket's own shutdown would take TLS from under its thread
                        socket.socket.shutdown(slowest, socket.SHUT_RDWR)
                self._clients_changed.wait(GRACE / 10)
            self._awaited_since[client] = time.monotonic()
        return client, address

    def render_for(self, client: socket.socket) -> bytes:
        """Our own time does not count against the client. One at a time is as fast, and takes less memory."""
        with self._clients_changed:
            self._awaited_since[client] = math.inf
        with self._rendering:
            body = self.metrics()
        with self._clients_changed:
            self._awaited_since[client] = time.monotonic()
        return body

    def close_request(self, request: Any) -> None:
        with self._clients_changed:
            del self._awaited_since[request]
            request.close()
            self._clients_changed.notify()
