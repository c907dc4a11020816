"""Changing bridges, ports and options in one transaction, and telling ours from other people's."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace

from ovs_flows import writer
from ovs_flows.database import DATABASE, Operation, Row
from ovs_flows.model import SOURCE_KEY, Bridge, Interface, Port, Switch
from ovs_flows.writer import as_map, require

OWNER_KEY, OWNER = "inhw", "config"
IFACE_ID = "iface-id"  # by which Nova and the CNI plugins name the logical port of each interface that they plug
IDS_KEY = "inhw-ids"  # which of the interface's external_ids are the config's, as a JSON list
MARK = as_map({OWNER_KEY: OWNER})
_MARKED = ["external_ids", "includes", MARK]
# Any other option on one of our tunnels is the operator's, and stays.
TUNNEL_OPTIONS = ("remote_ip", "local_ip", "key", "dst_port")


@dataclass(frozen=True)
class BridgeSpec:
    mac: str | None = field(default=None, compare=False)  # given at creation only


@dataclass(frozen=True)
class PortSpec:
    bridge: str
    type: str = ""
    options: tuple[tuple[str, str], ...] = ()  # in the order of TUNNEL_OPTIONS
    tag: int | None = None
    trunks: tuple[int, ...] = ()
    protected: bool = False
    source: str = field(default="", compare=False)  # what the port stands for, whatever its device is called
    external_ids: tuple[tuple[str, str], ...] = ()  # the interface's that inhw has set, sorted
    # What others have put on the interface, for a rollback to restore.
    other_ids: tuple[tuple[str, str], ...] = field(default=(), compare=False)


@dataclass
class Changes:
    """What each name should become. None removes it."""

    options: dict[str, str | None] = field(default_factory=dict)
    bridges: dict[str, BridgeSpec | None] = field(default_factory=dict)
    ports: dict[str, PortSpec | None] = field(default_factory=dict)


def is_ours(record: Bridge | Port) -> bool:
    return record.external_ids.get(OWNER_KEY) == OWNER


def spec_of(switch: Switch, name: str) -> PortSpec | None:
    """Where the device `name` is attached, be it as a port or as a member of an OVS bond."""
    if name not in switch.interface:
        return None
    bridge, port, interface = switch.interface[name]
    options = tuple((key, interface.options[key]) for key in TUNNEL_OPTIONS if key in interface.options)
    source = port.external_ids.get(SOURCE_KEY, "")
    keys = _keys_set(port)
    ids = sorted(pair for pair in interface.external_ids.items() if pair[0] not in (OWNER_KEY, SOURCE_KEY))
    ours, others = (tuple(pair for pair in ids if (pair[0] in keys) is wanted) for wanted in (True, False))
    return PortSpec(bridge.name, interface.type, options, port.tag, port.trunks, port.protected, source, ours, others)


def _keys_set(port: Port) -> list[str]:
    try:
        keys = json.loads(port.external_ids.get(IDS_KEY, "[]"))
    except ValueError:
        return []
    return keys if isinstance(keys, list) else []


def is_claimed(port: Port, interface: Interface) -> bool:
    """Whether an orchestrator has plugged it for a VM or a pod. An iface-id from inhw's config doesn't count."""
    return IFACE_ID in interface.external_ids and IFACE_ID not in _keys_set(port)


def serves_as(present: PortSpec, wanted: PortSpec) -> bool:
    """Whether a port is all that the config asks for. It may have more external_ids, if others have set them."""
    ids = set(wanted.external_ids)
    has_ids = set(present.external_ids) <= ids <= {*present.external_ids, *present.other_ids}
    return has_ids and replace(present, external_ids=wanted.external_ids) == wanted


def cuts_traffic(present: PortSpec, wanted: PortSpec) -> bool:
    """Of the external_ids, only another iface-id does: a controller then takes it for another port."""
    before, after = dict(present.other_ids + present.external_ids), dict(present.other_ids + wanted.external_ids)
    rebound = IFACE_ID in before and before[IFACE_ID] != after.get(IFACE_ID)
    return rebound or replace(present, external_ids=wanted.external_ids) != wanted


def operations(switch: Switch, changes: Changes) -> list[Operation]:
    found = [writer.replace_keys(DATABASE, None, "other_config", changes.options)] if changes.options else []
    for number, (name, bridge) in enumerate(changes.bridges.items()):
        found += _add_bridge(name, bridge, f"bridge{number}") if bridge else []
    for number, (name, port) in enumerate(changes.ports.items()):
        found += _change_port(switch, name, port, f"port{number}")
    for name, bridge in changes.bridges.items():
        found += [] if bridge else _remove_bridge(switch.bridge[name], changes)
    return found


def _add_bridge(name: str, spec: BridgeSpec, row_id: str) -> list[Operation]:
    own_port, other_config = f"{row_id}_port", as_map({"hwaddr": spec.mac or None})
    row = {"ports": ["named-uuid", own_port], "external_ids": MARK, "other_config": other_config}
    return writer.insert_port(own_port, name, *_rows(PortSpec(name, "internal"))) + writer.add_bridge(row_id, name, row)


def _remove_bridge(bridge: Bridge, changes: Changes) -> list[Operation]:
    # If a VM's tap joined since we looked, the transaction fails rather than take it along.
    left = [["uuid", port.uuid] for port in bridge.ports if port.name == bridge.name or port.name not in changes.ports]
    return [require("Bridge", bridge.name, _MARKED, ["ports", "==", ["set", left]]), writer.remove_bridge(bridge.uuid)]


def _change_port(switch: Switch, name: str, spec: PortSpec | None, row_id: str) -> list[Operation]:
    found = []
    if present := spec_of(switch, name):
        found.append(require("Port", name, _MARKED))
        if spec and (spec.bridge, spec.type) == (present.bridge, present.type):
            others = dict(spec.other_ids)
            ids = {key: others.get(key) for key, _ in present.external_ids} | dict(spec.external_ids)
            return [
                *found,
                writer.update("Port", "name", name, _port_columns(spec)),
                writer.replace_keys("Interface", name, "options", dict.fromkeys(TUNNEL_OPTIONS) | dict(spec.options)),
                writer.replace_keys("Interface", name, "external_ids", ids),
                writer.replace_keys("Port", name, "external_ids", {IDS_KEY: _ids_mark(spec)}),
            ]
        found.append(writer.remove_port(present.bridge, switch.interface[name][1].uuid))
    if spec:
        found += [require("Bridge", spec.bridge), *writer.add_port(spec.bridge, row_id, name, *_rows(spec))]
    return found


def _rows(spec: PortSpec) -> tuple[Row, Row]:
    """A new port's and its interface's."""
    marks = {OWNER_KEY: OWNER, SOURCE_KEY: spec.source or None}
    port = {"external_ids": as_map(marks | {IDS_KEY: _ids_mark(spec)}), **_port_columns(spec)}
    ids = as_map(dict(spec.other_ids + spec.external_ids) | marks)
    return port, {"external_ids": ids, "type": spec.type, "options": as_map(dict(spec.options))}


def _ids_mark(spec: PortSpec) -> str | None:
    return json.dumps([key for key, _ in spec.external_ids]) if spec.external_ids else None


def _port_columns(spec: PortSpec) -> Row:
    tag = [] if spec.tag is None else [spec.tag]
    return {"tag": ["set", tag], "trunks": ["set", list(spec.trunks)], "protected": spec.protected}
