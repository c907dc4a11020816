"""Reading the Open vSwitch database, and running a transaction on it (RFC 7047)."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ovs_flows.errors import OvsError, OvsUnavailable
from ovs_flows.model import Bridge, Interface, Port, Switch
from ovs_flows.rpc import PACKAGED_RUN_DIRECTORY, START_HINT, Connection, run_directory

Row = dict[str, Any]
Operation = dict[str, Any]

DATABASE, DAEMON = "Open_vSwitch", "ovsdb-server"
ACTIVE_UNITS = Path("/run/systemd/units")
SAMPLERS = ("sflow", "ipfix", "netflow")
COLUMNS = {
    DATABASE: ["ovs_version", "other_config", "external_ids"],
    "Bridge": ["name", "ports", "datapath_type", "fail_mode", "controller", "external_ids", *SAMPLERS],
    "Port": ["name", "interfaces", "tag", "trunks", "protected", "bond_mode", "external_ids"],
    "Interface": ["name", "type", "options", "ofport", "error", "mtu_request", "external_ids", "other_config"],
}


def socket_path() -> Path:
    """From Open vSwitch 4.0 systemd may listen there, and a connection would then start a server that was stopped."""
    path = run_directory() / "db.sock"
    listening, running = (
        os.path.lexists(ACTIVE_UNITS / f"invocation:{DAEMON}.{kind}") for kind in ("socket", "service")
    )
    if listening and not running and path.parent.resolve() == PACKAGED_RUN_DIRECTORY:
        raise OvsUnavailable(f"{DAEMON} is not running (only its socket unit is). {START_HINT}")
    return path


def connect(timeout: float = 10) -> Connection:
    return Connection(DAEMON, socket_path(), timeout)


def transact(operations: Sequence[Operation], timeout: float = 10) -> list[Row]:
    """Run all of the operations or none, and return a result for each."""
    with connect(timeout) as connection:
        return transact_on(connection, DATABASE, operations)


def transact_on(connection: Connection, database: str, operations: Sequence[Operation]) -> list[Row]:
    results: list[Row] = connection.request("transact", [database, *operations])
    for result in results:
        if result and "error" in result:
            details = f" ({result['details']})" if "details" in result else ""
            raise OvsError(f"ovsdb-server refused the transaction: {result['error']}{details}")
    return results


def read_tables(tables: Mapping[str, list[str]], timeout: float = 10) -> list[list[Row]]:
    """Every row of these tables, as of one moment."""
    selects = [{"op": "select", "table": name, "where": [], "columns": ["_uuid", *tables[name]]} for name in tables]
    return [result["rows"] for result in transact(selects, timeout)]


def read_switch(timeout: float = 10) -> Switch:
    return build_switch(*read_tables(COLUMNS, timeout))


def build_switch(roots: list[Row], bridges: list[Row], ports: list[Row], interfaces: list[Row]) -> Switch:
    if not roots:
        raise OvsUnavailable("the Open vSwitch database is empty. Initialise it: ovs-vsctl --no-wait init")
    interface_by_id = {row["_uuid"][1]: _interface(row) for row in interfaces}
    port_by_id = {row["_uuid"][1]: _port(row, interface_by_id) for row in ports}
    return Switch(
        version=_optional(roots[0]["ovs_version"]),
        other_config=_map(roots[0]["other_config"]),
        external_ids=_map(roots[0]["external_ids"]),
        bridges=tuple(sorted((_bridge(row, port_by_id) for row in bridges), key=lambda bridge: bridge.name)),
    )


def _bridge(row: Row, ports: dict[str, Port]) -> Bridge:
    return Bridge(
        name=row["name"],
        ports=tuple(sorted((ports[uuid] for _, uuid in members(row["ports"])), key=lambda port: port.name)),
        datapath_type=row["datapath_type"],
        fail_mode=_optional(row["fail_mode"]),
        has_controller=bool(members(row["controller"])),
        samplers=tuple(sampler for sampler in SAMPLERS if members(row[sampler])),
        external_ids=_map(row["external_ids"]),
        uuid=row["_uuid"][1],
    )


def _port(row: Row, interfaces: dict[str, Interface]) -> Port:
    return Port(
        name=row["name"],
        interfaces=tuple(interfaces[uuid] for _, uuid in members(row["interfaces"])),
        tag=_optional(row["tag"]),
        trunks=tuple(sorted(members(row["trunks"]))),
        protected=row["protected"],
        bond_mode=_optional(row["bond_mode"]),
        external_ids=_map(row["external_ids"]),
        uuid=row["_uuid"][1],
    )


def _interface(row: Row) -> Interface:
    return Interface(
        name=row["name"],
        type="" if row["type"] == "system" else row["type"],
        options=_map(row["options"]),
        ofport=_optional(row["ofport"]),
        error=_optional(row["error"]),
        mtu_request=_optional(row["mtu_request"]),
        external_ids=_map(row["external_ids"]),
        other_config=_map(row["other_config"]),
    )


def members(value: Any) -> list[Any]:
    """A set of one is sent as its bare element."""
    return list(value[1]) if isinstance(value, list) and value[0] == "set" else [value]


def _optional(value: Any) -> Any:
    return next(iter(members(value)), None)


def _map(value: Any) -> dict[str, str]:
    return dict(value[1])
