"""A server that answers OVSDB's get_schema and select from rows in memory, on a socket of the test's own."""

import contextlib
import json
import socket
import threading


def ids(**pairs):
    return ["map", [[key, value] for key, value in pairs.items()]]


def uuid(prefix):
    return ["uuid", f"{prefix:08x}-0000-4000-8000-000000000000"]


def _holds(row, column, function, value):
    have = row.get(column, ["set", []])
    if function == "includes" and isinstance(value, list) and value[0] == "map":
        return all(pair in have[1] for pair in value[1])
    if function == "includes":
        return value in (have[1] if isinstance(have, list) and have[0] == "set" else [have])
    return (have == value) == (function == "==")


class Server:
    def __init__(self, name, tables, path=None, tls=None):
        self.name, self.tables, self.requests, self.rows_sent = name, tables, [], []
        self.hangs = False
        self._tls = tls
        self._listener = (
            socket.create_server(str(path), family=socket.AF_UNIX) if path else socket.create_server(("127.0.0.1", 0))
        )
        self.remote = (
            f"unix:{path}" if path else f"{'ssl' if tls else 'tcp'}:127.0.0.1:{self._listener.getsockname()[1]}"
        )
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        while True:
            try:
                peer = self._listener.accept()[0]
            except OSError:
                return
            with contextlib.suppress(OSError), peer, self._secured(peer) as stream:
                self._converse(stream)

    def _secured(self, peer):
        return self._tls.wrap_socket(peer, server_side=True) if self._tls else peer

    def _converse(self, stream):
        text = b""
        while data := stream.recv(1 << 20):
            text += data
            with contextlib.suppress(ValueError):
                request, text = json.loads(text), b""
                self.requests.append(request)
                if not self.hangs:
                    stream.sendall(json.dumps({"id": request["id"], **self._answer(**request)}).encode())

    def _answer(self, method, params, **_):
        if params[0] != self.name:
            return {"error": "unknown database"}
        if method == "get_schema":
            tables = {name: {"columns": {key: {} for row in rows for key in row}} for name, rows in self.tables.items()}
            return {"result": {"tables": tables}}
        return {"result": [{"rows": self._select(**operation)} for operation in params[1:]]}

    def _select(self, op, table, where, columns):
        assert op == "select"
        rows = [row for row in self.tables[table] if all(_holds(row, *each) for each in where)]
        self.rows_sent += [(table, columns)] * len(rows)
        return [
            {name: row.get(name, ids() if name in ("external_ids", "options") else ["set", []]) for name in columns}
            for row in rows
        ]
