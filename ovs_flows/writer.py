"""The operations that write the Open vSwitch database (RFC 7047), and waiting until they have taken effect."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ovs_flows.database import DATABASE, Operation, Row, transact
from ovs_flows.errors import OvsError, OvsUnavailable


def transact_and_wait(operations: Iterable[Operation], seconds: int = 60) -> None:
    """Return once ovs-vswitchd has made the change, as ovs-vsctl does."""
    read = {"op": "select", "table": DATABASE, "where": [], "columns": ["next_cfg"]}
    (row,) = transact([*operations, mutate(DATABASE, None, ["next_cfg", "+=", 1]), read])[-1]["rows"]
    try:
        transact([_wait(DATABASE, [["cur_cfg", "<", row["next_cfg"]]], "cur_cfg", [], seconds)], seconds + 10)
    except OvsUnavailable:
        raise
    except OvsError as error:
        raise OvsUnavailable("ovs-vswitchd did not act on the change. See: systemctl status ovs-vswitchd") from error


def insert_port(row_id: str, name: str, port: Row, interface: Row) -> list[Operation]:
    """A port with one interface. The database keeps it only if the transaction also puts `row_id` on a bridge."""
    return [
        _insert("Interface", f"{row_id}_interface", {"name": name, **interface}),
        _insert("Port", row_id, {"name": name, "interfaces": ["named-uuid", f"{row_id}_interface"], **port}),
    ]


def add_port(bridge: str, row_id: str, name: str, port: Row, interface: Row) -> list[Operation]:
    attach = mutate("Bridge", bridge, ["ports", "insert", ["named-uuid", row_id]])
    return [*insert_port(row_id, name, port, interface), attach]


def remove_port(bridge: str, uuid: str) -> Operation:
    return mutate("Bridge", bridge, ["ports", "delete", ["uuid", uuid]])


def add_bridge(row_id: str, name: str, columns: Row) -> list[Operation]:
    attach = mutate(DATABASE, None, ["bridges", "insert", ["named-uuid", row_id]])
    return [_insert("Bridge", row_id, {"name": name, **columns}), attach]


def remove_bridge(uuid: str) -> Operation:
    return mutate(DATABASE, None, ["bridges", "delete", ["uuid", uuid]])


def replace_keys(table: str, name: str | None, column: str, values: Mapping[str, str | None]) -> Operation:
    """Set these keys of a map, remove those whose value is None, and leave the others."""
    return mutate(table, name, [column, "delete", ["set", list(values)]], [column, "insert", as_map(values)])


def require(table: str, name: str, *conditions: list[Any]) -> Operation:
    """Abort the transaction unless this row exists and meets the conditions."""
    return _wait(table, [["name", "==", name], *conditions], "name", [{"name": name}], 0)


def update(table: str, column: str, equals: Any, row: Row) -> Operation:
    return {"op": "update", "table": table, "where": [[column, "==", equals]], "row": row}


def mutate(table: str, name: str | None, *mutations: list[Any]) -> Operation:
    """The root table's one row has no name."""
    where = [] if name is None else [["name", "==", name]]
    return {"op": "mutate", "table": table, "where": where, "mutations": list(mutations)}


def as_map(values: Mapping[str, str | None]) -> list[Any]:
    return ["map", [[key, value] for key, value in values.items() if value is not None]]


def _insert(table: str, row_id: str, row: Row) -> Operation:
    return {"op": "insert", "table": table, "uuid-name": row_id, "row": row}


def _wait(table: str, where: list[Any], column: str, rows: list[Row], seconds: int) -> Operation:
    expected = {"columns": [column], "until": "==", "rows": rows}
    return {"op": "wait", "table": table, "where": where, "timeout": seconds * 1000, **expected}
