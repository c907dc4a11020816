"""What goes into the database of the private Open vSwitch, and what happens when that can't start."""

import json

import pytest

from ovs_flows.errors import OvsUnavailable
from ovs_flows.replica_database import COLUMNS, insertions
from ovs_flows.sandbox import sandbox

NONE, EMPTY = ["set", []], ["map", []]


def row(table, name, **columns):
    blank = {
        column: EMPTY if column in ("options", "other_config", "bfd", "bfd_status") else NONE
        for column in COLUMNS[table]
    }
    return blank | {"_uuid": ["uuid", f"{table}-{name}"]} | ({"name": name} if "name" in blank else {}) | columns


def references(table, *names):
    return ["set", [["uuid", f"{table}-{name}"] for name in names]]


def copied(bond_mode="active-backup"):
    kinds = {"pf0vf0": "", "br0": "internal", "vx": "vxlan", "m1": "system", "m2": "", "missing": "", "dpdk0": "dpdk"}
    numbers = {"pf0vf0": 7, "br0": 65534, "missing": -1}
    options = ["map", [["remote_ip", "192.0.2.9"]]]
    ports = {name: [name] for name in kinds if name not in ("m1", "m2")} | {"bond": ["m1", "m2"]}
    bond = {"bond": {"bond_mode": bond_mode, "lacp": "active"}}
    ours = references("Port", *(ports.keys() - {"dpdk0"}))
    tables = {table: [] for table in COLUMNS} | {
        "Open_vSwitch": [row("Open_vSwitch", "", other_config=["map", [["hw-offload", "true"], ["vlan-limit", "2"]]])],
        "Bridge": [
            row("Bridge", "br0", datapath_type="", ports=ours, sflow=["uuid", "sFlow-s"]),
            row("Bridge", "br-dpdk", datapath_type="netdev", ports=references("Port", "dpdk0")),
        ],
        "Port": [
            row("Port", name, interfaces=references("Interface", *each), **bond.get(name, {}))
            for name, each in ports.items()
        ],
        "Interface": [
            row("Interface", name, type=kind, options=options, ofport=numbers.get(name, 3))
            for name, kind in kinds.items()
        ],
        "sFlow": [row("sFlow", "s", sampling=64)],
    }
    operations = json.loads(json.dumps(insertions(tables)))
    return {(each["table"], each["row"].get("name")): each["row"] for each in operations}, operations


def test_every_device_becomes_a_dummy_with_its_own_number():
    rows, _ = copied()
    interfaces = {
        name: (each["type"], each["ofport_request"][1]) for (table, name), each in rows.items() if table == "Interface"
    }
    assert interfaces == {
        "pf0vf0": ("dummy", [7]),
        "br0": ("internal", []),
        "vx": ("vxlan", [3]),
        **dict.fromkeys(("m1", "m2"), ("dummy", [3])),
    }
    assert [(name, each["datapath_type"]) for (table, name), each in rows.items() if table == "Bridge"] == [
        ("br0", "dummy")
    ]


def test_the_copy_offloads_nothing_and_sends_nothing():
    rows, _ = copied()
    settings = dict(rows["Open_vSwitch", None]["other_config"][1])
    assert ("hw-offload" in settings, settings["vlan-limit"]) == (False, "2")
    assert rows["sFlow", None]["targets"].startswith("127.0.0.1:")
    assert (rows["Port", "bond"]["lacp"], rows["Interface", "m1"]["options"]) == ("off", EMPTY)


@pytest.mark.parametrize("bond_mode", ["active-backup", "balance-tcp"])
def test_every_reference_is_to_a_row_of_the_copy(bond_mode):
    rows, operations = copied(bond_mode)
    text = json.dumps(operations)
    named = {part.partition('"')[0] for part in text.split('["named-uuid", "')[1:]}
    assert named == {each["uuid-name"] for each in operations} - {"root"}
    assert '["uuid"' not in text
    assert (("Bridge", "inhw-lacp") in rows) == (bond_mode == "balance-tcp")


@pytest.mark.parametrize(
    ("program", "words"), [(None, "Install util-linux"), ("echo unshare failed: not permitted", "not permitted")]
)
def test_without_namespaces_nothing_starts(monkeypatch, tmp_path, program, words):
    if program:
        (tmp_path / "unshare").write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OvsUnavailable, match=words), sandbox():
        pytest.fail("it started")
