"""The database side of a pair: libvirt's tap, and the ports that a lease adds beside it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ovs_flows import writer
from ovs_flows.database import DATABASE, Operation, Row, members, read_tables
from ovs_flows.writer import as_map

OWNER = {"inhw": "lease"}
VF_KEY, ROLE_KEY = "inhw-vf", "inhw-role"
REPRESENTOR, FRONT, BACK = "representor", "front", "back"
# The Port columns that decide which frames a port may send and receive.
POLICY = ("tag", "trunks", "vlan_mode", "protected")
# Only a reserved VLAN, so that the patch between front and back is no loop when Open vSwitch has lost our rules.
DEAD_END = {"trunks": 4095}
COLUMNS = {
    DATABASE: ["external_ids"],
    "Bridge": ["name", "ports", "fail_mode", "controller", "protocols", "stp_enable", "rstp_enable"],
    "Port": ["interfaces", "qos", "external_ids", *POLICY],
    "Interface": ["name", "ofport", "external_ids", "ingress_policing_rate"],
}


@dataclass(frozen=True)
class PairPort:
    name: str
    bridge: str
    uuid: str = ""
    ofport: int | None = None  # None until ovs-vswitchd has seen it, and -1 when it can't open the device
    policy: dict[str, Any] = field(default_factory=dict)  # as the database spells it
    ids: dict[str, str] = field(default_factory=dict)  # the interface's external_ids
    has_qos: bool = False
    policing_kbits: int = 0  # the limit on what the bridge takes from it


@dataclass(frozen=True)
class Ports:
    taps: dict[tuple[str, str], PairPort] = field(default_factory=dict)  # by domain and MAC
    leased: dict[str, dict[str, PairPort]] = field(default_factory=dict)  # by VF and role
    others: frozenset[str] = frozenset()  # the names of interfaces that no lease made
    ovn_bridge: str | None = None
    unfit: dict[str, str] = field(default_factory=dict)  # why a bridge can't be steered on
    bridges: frozenset[str] = frozenset()


def read_ports() -> Ports:
    return build_ports(*read_tables(COLUMNS))


def build_ports(roots: list[Row], bridges: list[Row], ports: list[Row], interfaces: list[Row]) -> Ports:
    settings = dict(roots[0]["external_ids"][1]) if roots else {}
    ovn_bridge = settings.get("ovn-bridge", "br-int") if "ovn-remote" in settings else None
    bridge_of = {uuid: row["name"] for row in bridges for _, uuid in members(row["ports"])}
    port_of = {uuid: row for row in ports for _, uuid in members(row["interfaces"])}
    taps, others = {}, set()
    leased: dict[str, dict[str, PairPort]] = {}
    for interface in interfaces:
        row = port_of[interface["_uuid"][1]]
        port = PairPort(
            name=interface["name"],
            bridge=bridge_of[row["_uuid"][1]],
            uuid=row["_uuid"][1],
            ofport=next(iter(members(interface["ofport"])), None),
            policy={column: row[column] for column in POLICY},
            ids=dict(interface["external_ids"][1]),
            has_qos=bool(members(row["qos"])),
            policing_kbits=interface["ingress_policing_rate"],
        )
        marks = dict(row["external_ids"][1])
        if OWNER.items() <= marks.items() and VF_KEY in marks:
            leased.setdefault(marks[VF_KEY], {})[marks.get(ROLE_KEY, port.name)] = port
            continue
        others.add(port.name)
        # A crash can leave a dead tap of the same VM in the database.
        if "vm-id" in port.ids and port.ofport != -1:
            taps[port.ids["vm-id"], port.ids.get("attached-mac", "").lower()] = port
    unfit = {row["name"]: why for row in bridges if row["name"] != ovn_bridge and (why := _why_unfit(row))}
    return Ports(taps, leased, frozenset(others), ovn_bridge, unfit, frozenset(bridge_of.values()))


def _why_unfit(bridge: Row) -> str | None:
    if members(bridge["controller"]) or bridge["fail_mode"] == "secure":
        return "a controller other than OVN decides what it forwards"
    if bridge["stp_enable"] or bridge["rstp_enable"]:
        return "it runs spanning tree, which would block new ports"
    if (versions := set(members(bridge["protocols"]))) and not versions >= {"OpenFlow10", "OpenFlow14"}:
        return "its protocols lack OpenFlow10 or OpenFlow14"
    return None


def patch_names(vf: str) -> tuple[str, str]:
    """Front and back, within OpenFlow's 15 characters."""
    stem = "inhw-" + re.sub(r"\W", "", vf)
    return f"{stem}a", f"{stem}b"


def adding(vf: str, tap: PairPort, representor: str, ids: Mapping[str, str], roles: Iterable[str]) -> list[Operation]:
    front, back = patch_names(vf)
    rows: dict[str, tuple[str, Row, Row]] = {
        REPRESENTOR: (representor, tap.policy, {"external_ids": as_map(ids)}),
        FRONT: (front, tap.policy, {"type": "patch", "options": as_map({"peer": back})}),
        BACK: (back, DEAD_END, {"type": "patch", "options": as_map({"peer": front})}),
    }
    operations: list[Operation] = []
    for role in roles:
        name, policy, interface = rows[role]
        marks = as_map(OWNER | {VF_KEY: vf, ROLE_KEY: role})
        operations += writer.add_port(tap.bridge, role, name, {"external_ids": marks, **policy}, interface)
    return operations


def removing(ports: Iterable[PairPort]) -> list[Operation]:
    return [writer.remove_port(port.bridge, port.uuid) for port in ports]


def copying_policy(tap: PairPort, port: PairPort) -> Operation:
    return writer.update("Port", "_uuid", ["uuid", port.uuid], tap.policy)


def labelling(port: PairPort, key: str, value: str | None) -> Operation:
    return writer.replace_keys("Interface", port.name, "external_ids", {key: value})
