"""The part of the Open vSwitch database that decides how packets are translated, recast for a dummy datapath."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ovs_flows.database import DATABASE, Operation, Row, members
from ovs_flows.model import TUNNEL_TYPES

Tables = Mapping[str, list[Row]]

PROTOCOLS = tuple(f"OpenFlow1{minor}" for minor in range(6))
# Whatever would connect to something, such as a controller, is left out.
COLUMNS = {
    DATABASE: ["other_config"],
    "Bridge": [
        *("name", "ports", "datapath_type", "protocols", "other_config", "mirrors", "flood_vlans", "flow_tables"),
        *("mcast_snooping_enable", "sflow", "ipfix", "netflow"),
    ],
    "Port": [
        *("name", "interfaces", "tag", "trunks", "cvlans", "vlan_mode", "protected", "other_config", "qos"),
        *("bond_mode", "bond_active_slave", "lacp"),
    ],
    "Interface": ["name", "type", "options", "ofport", "mac_in_use", "link_state", "bfd", "bfd_status"],
    "Mirror": ["name", "select_all", "select_src_port", "select_dst_port", "select_vlan", "output_port", "output_vlan"],
    "Flow_Table": ["name", "prefixes"],
    "QoS": ["type", "queues"],
    "Queue": ["dscp"],
    "sFlow": ["sampling"],
    "IPFIX": ["sampling", "other_config"],
    "NetFlow": [],
    "Flow_Sample_Collector_Set": ["id", "bridge", "ipfix"],
}
_STATUS = ("_uuid", "ofport", "mac_in_use", "link_state", "bfd_status")
_NOWHERE = "127.0.0.1:9"  # in the sandbox's own network namespace
_PARTNERS = "inhw-lacp"


def _map(**pairs: str) -> list[Any]:
    return ["map", list(pairs.items())]


def _name(uuid: str) -> str:
    return f"row{uuid.replace('-', '_')}"


def _uuids(value: Any) -> list[str]:
    return [uuid for _, uuid in members(value)]


def kernel_bridges(tables: Tables) -> list[Row]:
    return [row for row in tables["Bridge"] if row["datapath_type"] in ("", "system")]


def working_interfaces(tables: Tables, bridge: str | None = None) -> list[Row]:
    """Those that Open vSwitch could open, of one of the kernel's bridges or of all."""
    ports = {uuid for row in kernel_bridges(tables) if bridge in (None, row["name"]) for uuid in _uuids(row["ports"])}
    ours = {uuid for port in tables["Port"] if port["_uuid"][1] in ports for uuid in _uuids(port["interfaces"])}
    return [row for row in tables["Interface"] if row["_uuid"][1] in ours and max([*members(row["ofport"]), 0]) > 0]


def _interface(row: Row) -> Row:
    real = row["type"] in ("patch", *TUNNEL_TYPES)
    # No peer answers the copy's BFD, so a tunnel is down there if it has BFD, and up if it has none.
    down = ["forwarding", "false"] in row["bfd_status"][1]
    return row | {
        "type": row["type"] if real or row["type"] == "internal" else "dummy",
        "options": row["options"] if real else _map(),
        "ofport_request": ["set", [number for number in members(row["ofport"]) if number < 0xFF00]],
        "bfd": row["bfd"] if down else _map(),
    }


def needs_lacp(port: Row) -> bool:
    """Such a bond sends nothing until it has negotiated. Any other does the same with LACP and without."""
    return port["bond_mode"] == "balance-tcp" and port["lacp"] in ("active", "passive")


def _lacp_partners(ports: list[Row], interfaces: dict[str, Row]) -> Iterator[tuple[str, str, Row]]:
    """A bridge with a bond at the far end of each that needs one. It cables their members."""
    bonds = []
    for number, port in enumerate(filter(needs_lacp, ports)):
        ends = {uuid: f"end{_name(uuid)}" for uuid in _uuids(port["interfaces"]) if uuid in interfaces}
        for uuid, end in ends.items():
            interfaces[uuid]["options"] = _map(pstream=f"punix:{end}")
            yield "Interface", end, {"name": end, "type": "dummy", "options": _map(stream=f"unix:{end}")}
        bonds.append(["named-uuid", name := f"partner{number}"])
        named = [["named-uuid", end] for end in ends.values()]
        yield "Port", name, {"name": f"{_PARTNERS}{number}", "interfaces": ["set", named], "lacp": "active"}
    if bonds:
        bridge = {"name": _PARTNERS, "datapath_type": "dummy", "fail_mode": "secure", "ports": ["set", bonds]}
        yield "Bridge", "partners", bridge


def _recast(tables: Tables) -> Iterator[tuple[str, str, Row]]:
    interfaces = {row["_uuid"][1]: _interface(row) for row in working_interfaces(tables)}
    ports = [row for row in tables["Port"] if not interfaces.keys().isdisjoint(_uuids(row["interfaces"]))]
    yield from _lacp_partners(ports, interfaces)
    bridges = kernel_bridges(tables)
    bridge = {"datapath_type": "dummy", "fail_mode": "secure", "protocols": ["set", list(PROTOCOLS)]}
    rows = {
        **tables,
        "Bridge": [row | bridge for row in bridges],
        "Port": [row if needs_lacp(row) else row | {"lacp": "off"} for row in ports],
        "Interface": list(interfaces.values()),
        "sFlow": [row | {"targets": _NOWHERE, "agent": "127.0.0.1"} for row in tables["sFlow"]],
        "IPFIX": [row | {"targets": _NOWHERE} for row in tables["IPFIX"]],
        "NetFlow": [row | {"targets": _NOWHERE} for row in tables["NetFlow"]],
        "Flow_Sample_Collector_Set": [
            row
            for row in tables["Flow_Sample_Collector_Set"]
            if any(row["bridge"] == each["_uuid"] for each in bridges)
        ],
        DATABASE: [],
    }
    yield from ((table, _name(row["_uuid"][1]), row) for table, each in rows.items() for row in each)


def _relinked(value: Any, names: set[str]) -> Any:
    """With references to the new rows, and without those to rows that were left out."""
    if not isinstance(value, list) or not value:
        return value
    if value[0] == "uuid":
        return ["named-uuid", _name(value[1])] if _name(value[1]) in names else ["set", []]
    if value[0] == "set":
        return ["set", [linked for each in value[1] if (linked := _relinked(each, names)) != ["set", []]]]
    if value[0] == "map":
        return ["map", [[key, _relinked(each, names)] for key, each in value[1]]]
    return value


def insertions(tables: Tables) -> list[Operation]:
    """The transaction that fills an empty database, and asks ovs-vswitchd for configuration number 1."""
    rows = list(_recast(tables))
    settings = {key: value for row in tables[DATABASE] for key, value in row["other_config"][1] if key == "vlan-limit"}
    root = {
        "bridges": ["set", [["named-uuid", name] for table, name, _ in rows if table == "Bridge"]],
        "other_config": _map(**settings, **{"n-handler-threads": "1", "n-revalidator-threads": "1"}),
        "next_cfg": 1,
    }
    names = {name for _, name, _ in rows}
    return [
        {
            "op": "insert",
            "table": table,
            "uuid-name": name,
            "row": {column: _relinked(value, names) for column, value in row.items() if column not in _STATUS},
        }
        for table, name, row in [*rows, (DATABASE, "root", root)]
    ]
