"""What `inhw status` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from agent.console.layout import paragraphs, table
from ovs_flows.changes import is_ours
from ovs_flows.model import TUNNEL_TYPES, Switch
from switchdev import cards
from switchdev.model import STEERING, Function, Inventory, Nic, Vf

Document = dict[str, Any]
_VF_FIELDS = ("index", "pci", "driver", "netdev", "mac", "representor")
_FUNCTION_FIELDS = ("name", "title", "controller", "kind", "number", "representor")
LAG_WORDS = {"active": "LAG active", "roce": "LAG for RoCE only"}


def status_json(
    inventory: Inventory, switch: Switch | None, vms: Mapping[str, str], users: Mapping[str, str]
) -> Document:
    """`vms` is by port name and `users` by VF address. What OVS would tell is null when it could not be asked."""
    nics = [nic for nic in inventory.nics if nic.eswitch or nic.total_vfs or nic.eswitch_error]
    uplinks = {nic.uplink for nic in nics}
    members = [link for link in inventory.links if link.name in uplinks and link.master]
    ports_of: dict[str, list[str]] = {}
    for port, vm in sorted(vms.items()):
        ports_of.setdefault(vm, []).append(port)
    return {
        "nics": [_nic(nic, inventory, switch, vms, users) for nic in nics],
        "bonds": [
            {"name": bond.name, "mode": bond.bond_mode, "addresses": bond.addresses, "members": names}
            for bond in inventory.links
            if bond.kind == "bond" and (names := [link.name for link in members if link.master == bond.name])
        ],
        "ovs": switch and _ovs(switch),
        "bridges": switch and _bridges(switch),
        "tunnels": switch and _tunnels(switch),
        "vms": [{"name": vm, "ports": ports} for vm, ports in sorted(ports_of.items())],
    }


def _nic(
    nic: Nic, inventory: Inventory, switch: Switch | None, vms: Mapping[str, str], users: Mapping[str, str]
) -> Document:
    uplink = inventory.link.get(nic.uplink or "")
    return {
        "pci": nic.pci,
        "model": cards.model(nic),
        "driver": nic.driver,
        "uplink": nic.uplink,
        "carrier": uplink and uplink.carrier,
        "mtu": uplink and uplink.mtu,
        "addresses": uplink.addresses if uplink else (),
        "eswitch_mode": nic.eswitch and nic.eswitch.mode,
        "eswitch_hidden": nic.eswitch_hidden,
        "encap_mode": nic.eswitch and nic.eswitch.encap_mode,
        "inline_mode": nic.eswitch and nic.eswitch.inline_mode,
        "steering_mode": nic.params.get(STEERING),
        "hw_tc_offload": nic.tc_offload,
        "lag": nic.lag_state,
        "total_vfs": nic.total_vfs,
        "vfs": [_vf(vf, switch) | {"vm": vms.get(vf.representor or ""), "in_use": users.get(vf.pci)} for vf in nic.vfs],
        "functions": [_function(function, inventory, switch, vms) for function in nic.functions],
    }


def _vf(vf: Vf, switch: Switch | None) -> Document:
    return {**{name: getattr(vf, name) for name in _VF_FIELDS}, **_port(vf.representor, switch)}


def _function(function: Function, inventory: Inventory, switch: Switch | None, vms: Mapping[str, str]) -> Document:
    link = inventory.link.get(function.representor)
    return {
        **{name: getattr(function, name) for name in _FUNCTION_FIELDS},
        "up": link and link.up,
        **_port(function.representor, switch),
        "vm": vms.get(function.representor),
    }


def _port(representor: str | None, switch: Switch | None) -> Document:
    bridge, port, _ = (switch.interface if switch else {}).get(representor or "", (None, None, None))
    return {
        "bridge": bridge and bridge.name,
        "vlan": port and port.tag,
        "trunks": port.trunks if port else (),
    }


def _ovs(switch: Switch) -> Document:
    policy = switch.other_config.get("tc-policy", "none")
    return {"version": switch.version, "hw_offload": switch.hw_offload, "tc_policy": policy}


def _bridges(switch: Switch) -> list[Document]:
    return [
        {"name": bridge.name, "ours": is_ours(bridge), "ports": [p.name for p in bridge.ports if p.name != bridge.name]}
        for bridge in switch.bridges
    ]


def _tunnels(switch: Switch) -> list[Document]:
    return [
        {
            "name": interface.name,
            "bridge": bridge.name,
            "type": interface.type,
            "remote_ip": interface.options.get("remote_ip"),
            "key": interface.options.get("key"),
            "protected": port.protected,
            "ours": is_ours(port),
            "error": interface.error,
        }
        for bridge, port, interface in switch.interface.values()
        if interface.type in TUNNEL_TYPES
    ]


def status_lines(status: Document) -> Iterator[str]:
    sections = [_nic_lines(nic) for nic in status["nics"]] or [["No NIC has SR-IOV or an eswitch."]]
    if ovs := status["ovs"]:
        offload = "on" if ovs["hw_offload"] else "OFF"
        sections.append([f"Open vSwitch {ovs['version']}: hw-offload {offload}, tc-policy {ovs['tc_policy']}"])
    for key, title, columns in (
        ("bonds", "BOND", ("mode", "members", "addresses")),
        ("bridges", "BRIDGE", ("ours", "ports")),
        ("tunnels", "TUNNEL", ("bridge", "type", "remote_ip", "key", "ours", "error")),
        ("vms", "VM", ("ports",)),
    ):
        if status[key]:
            header = (title, *(column.upper().replace("_", " ") for column in columns))
            sections.append(
                table(header, ([_cell(row[column]) for column in ("name", *columns)] for row in status[key]))
            )
    return paragraphs(*sections)


def _nic_lines(nic: Document) -> list[str]:
    facts = [
        nic["model"] or nic["driver"],
        nic["eswitch_mode"] or ("no eswitch shows until there are VFs" if nic["eswitch_hidden"] else "no eswitch"),
        f"hw-tc-offload {nic['hw_tc_offload']}",
    ]
    if nic["vfs"] or not any(function["controller"] for function in nic["functions"]):
        facts.append(f"{len(nic['vfs'])} of {nic['total_vfs']} VFs")
    facts.append("link up" if nic["carrier"] else "link down")
    facts += [LAG_WORDS.get(nic["lag"]), *(a for a in nic["addresses"] if not a.startswith("fe80:"))]
    columns = ("index", "pci", "mac", "driver", "netdev", "representor", "bridge")
    rows = [
        [*(vf[column] for column in columns), vf["vlan"] or _cell(vf["trunks"]), vf["vm"] or vf["in_use"]]
        for vf in nic["vfs"]
    ]
    header = ("VF", *(column.upper() for column in columns[1:]), "VLAN", "IN USE")
    lines = [f"{nic['pci']} {nic['uplink'] or ''}: {', '.join(filter(None, facts))}"]
    return lines + (table(header, rows, indent="  ") if rows else []) + _function_lines(nic["functions"])


def _function_lines(functions: list[Document]) -> list[str]:
    header = ("FUNCTION", "NAME", "REPRESENTOR", "UP", "BRIDGE", "VLAN", "VM")
    columns = ("title", "name", "representor", "up", "bridge")
    rows = [
        [*(_cell(each[column]) for column in columns), each["vlan"] or _cell(each["trunks"]), each["vm"]]
        for each in functions
    ]
    return table(header, rows, indent="  ") if rows else []


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return " ".join(map(str, value)) or None if isinstance(value, (list, tuple)) else value
