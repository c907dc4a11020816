"""Reads chosen rows of an OVSDB database that may be on another host, such as OVN's. It never writes or monitors."""

from __future__ import annotations

import queue
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from light import record, regex
from ovs_flows.database import Row, members, transact_on
from ovs_flows.errors import OvsError, OvsUnavailable
from ovs_flows.rpc import Connection

Condition = tuple[str, str, Any]
Guesses = Sequence[Sequence[Condition]]

_DEFAULT_PORT = 6640
_MOST_GUESSES = 30  # each is a pass over the table
_REMOTE = regex(r"(tcp|ssl):(?:\[([^\]\s]+)\]|([^:\[\]\s]+))(?::([0-9]{1,5}))?")


@record
class Keys:
    """The files of a TLS client."""

    private_key: str
    certificate: str
    ca_cert: str  # as in Open vSwitch, "none" accepts any server


class Query(NamedTuple):
    table: str
    columns: Sequence[str]
    where: Sequence[Condition] = ()


def split_remotes(text: str) -> list[str]:
    """The servers of a list such as `ovn-remote`, which may also hold the cluster's id."""
    return [each for each in re.split(r"[,\s]+", text) if each and not each.startswith("cid:")]


def _addresses(host: str, port: int, timeout: float) -> list[Any]:
    """The resolver has no deadline of its own."""
    answer: queue.SimpleQueue[list[Any] | OSError] = queue.SimpleQueue()

    def resolve() -> None:
        try:
            answer.put(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError) as error:
            answer.put(OSError(f"its name does not resolve ({error})"))

    threading.Thread(target=resolve, daemon=True).start()
    try:
        found = answer.get(timeout=timeout)
    except queue.Empty:
        raise socket.timeout from None
    if isinstance(found, OSError):
        raise found
    return found


def _context(keys: Keys | None) -> ssl.SSLContext:
    if keys is None:
        raise OSError("it needs TLS, and inhw found no key. Set private_key, certificate and ca_cert under [ovn]")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # Open vSwitch's certificates name no host, and it checks only their CA
    try:
        context.load_cert_chain(keys.certificate, keys.private_key, password="")
        if keys.ca_cert == "none":
            context.verify_mode = ssl.CERT_NONE
        else:
            context.load_verify_locations(keys.ca_cert)
    except OSError as error:
        files = f"{keys.private_key}, {keys.certificate} and {keys.ca_cert}"
        raise OSError(f"could not load {files} for TLS: {error.strerror}") from error
    return context


class _Server(Connection):
    def __init__(self, remote: str, keys: Keys | None, directory: Path, timeout: float) -> None:
        self._keys = keys
        super().__init__(remote, directory / remote.removeprefix("unix:"), timeout)

    def until(self, deadline: float) -> Connection:
        self._timeout = max(deadline - time.monotonic(), 0.001)
        return self

    def _open(self) -> socket.socket:
        if self._daemon.startswith("unix:"):
            return super()._open()
        found = _REMOTE.fullmatch(self._daemon)
        if not found or not 0 < (port := int(found[4] or _DEFAULT_PORT)) < 1 << 16:
            raise OSError("that is not unix:PATH, tcp:HOST:PORT or ssl:HOST:PORT")
        context = _context(self._keys) if found[1] == "ssl" else None
        deadline, host = time.monotonic() + self._timeout, found[2] or found[3]
        addresses, failure = _addresses(host, port, self._timeout), OSError()
        for tried, (*_, address) in enumerate(addresses):
            share = max(deadline - time.monotonic(), 0.001) / (len(addresses) - tried)
            try:
                stream = socket.create_connection(address[:2], share)
                return context.wrap_socket(stream, server_hostname=host) if context else stream
            except OSError as error:
                failure = error
        raise failure

    def _unavailable(self, error: OSError) -> OvsUnavailable:
        reason = error.strerror or str(error)
        if isinstance(error, (socket.timeout, BlockingIOError)):
            reason = "no answer in time"
        elif isinstance(error, ssl.SSLCertVerificationError):
            reason = f"its certificate is not trusted ({error.verify_message})"
        elif isinstance(error, ssl.SSLError):
            reason = f"TLS failed ({error.reason})"
        return OvsUnavailable(f"{self._daemon}: {reason}")


class Database:
    """One session with the first server that answers, leader or not. Everything in it shares one deadline."""

    def __init__(self, name: str, remotes: str, keys: Keys | None, directory: Path, timeout: float) -> None:
        """A relative socket path starts at `directory`."""
        self._name, self._deadline = name, time.monotonic() + timeout
        servers, failures = split_remotes(remotes), []
        for tried, remote in enumerate(servers):
            share = max(self._deadline - time.monotonic(), 0.001) / (len(servers) - tried)
            try:
                self._server, self._columns = self._greet(remote, keys, directory, share)
                return
            except OvsError as error:
                failures.append(str(error))
        raise OvsUnavailable("; ".join(failures) or f"{remotes!r} names no server")

    def _greet(self, remote: str, keys: Keys | None, directory: Path, share: float) -> tuple[_Server, dict[str, Any]]:
        deadline = time.monotonic() + share
        server = _Server(remote, keys, directory, share)
        try:
            schema = server.until(deadline).request("get_schema", [self._name])
            return server, {name: {"_uuid", *table["columns"]} for name, table in schema["tables"].items()}
        except (OvsError, LookupError, TypeError, AttributeError) as error:
            server.close()
            if isinstance(error, OvsUnavailable):
                raise
            raise OvsError(f"{remote}: it does not serve {self._name}") from error

    def close(self) -> None:
        self._server.close()

    def select(self, queries: Iterable[Query]) -> list[list[Row]]:
        """The rows of each query, in one transaction. What this release's schema lacks is simply not found."""
        wanted = list(queries)
        operations = {
            position: {"op": "select", "table": table, "where": where, "columns": [c for c in columns if c in known]}
            for position, (table, columns, where) in enumerate(wanted)
            if (known := self._columns.get(table)) and all(column in known for column, _, _ in where)
        }
        results = []
        if operations:
            results = transact_on(self._server.until(self._deadline), self._name, list(operations.values()))
        rows = {position: result["rows"] for position, result in zip(operations, results)}
        return [rows.get(position, []) for position in range(len(wanted))]

    def rows(self, table: str, columns: Sequence[str], *where: Condition) -> list[Row]:
        return self.select([Query(table, columns, where)])[0]

    def by_uuid(self, table: str, columns: Sequence[str], uuids: Iterable[str]) -> list[Row]:
        queries = (Query(table, columns, [("_uuid", "==", ["uuid", uuid])]) for uuid in uuids)
        return [row for rows in self.select(queries) for row in rows]

    def by_prefix(
        self, table: str, columns: Sequence[str], prefixes: Iterable[str], *where: Condition, guesses: Guesses = ()
    ) -> list[Row]:
        """The rows whose UUID starts with one of these groups of eight digits.

        OVSDB has no condition for that, so UUIDs must be listed, which takes a server a hundred times as long for each
        row as to test a condition. So the guesses are tried in turn, and all rows only if one is still missing.
        """
        missing, found = set(prefixes), set[str]()
        for guess in (*(guesses if len(guesses) <= _MOST_GUESSES else ()), ()):
            if missing:
                listed = map(uuid_of, self.rows(table, ["_uuid"], *where, *guess))
                found |= {uuid for uuid in listed if uuid[:8] in missing}
                missing -= {uuid[:8] for uuid in found}
        return self.by_uuid(table, columns, sorted(found))


def uuid_of(row: Row) -> str:
    return str(row["_uuid"][1])


def references(row: Row, column: str) -> list[str]:
    return [uuid for _, uuid in members(row.get(column, ["set", []]))]


def text_of(row: Row, column: str) -> str:
    """An optional column's value, or nothing."""
    return str(next(iter(members(row.get(column, ""))), ""))


def pairs(row: Row, column: str) -> dict[str, Any]:
    return dict(row[column][1]) if column in row else {}
