"""Health reporters and firmware settings, from constructed netlink replies and mstconfig tables."""

import errno
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from agent.cli import run
from agent.console.exits import Exit
from offload_checks.bundle import archive, gather
from offload_checks.collect.sources.cards import parse_settings, with_health
from offload_checks.doctor import examine
from offload_checks.model.cards import FirmwareSetting
from switchdev import devlink, netlink, sysfs
from switchdev.model import HealthReporter
from tests.unit import doctor_hosts as make
from tests.unit.doctor_hosts import PF0, PF1

HOST = make.healthy()
OPENING = (
    "\nDevice #1:\n----------\n\nDevice type:    ConnectX5\nName:           MCX512A-ACA_Ax_Bx\n"
    f"Description:    ConnectX-5 EN network interface card; 10/25GbE dual-port SFP28\nDevice:         {PF0}\n\n"
)
LEGEND = "The '*' shows parameters with next value different from default/current value.\n"
UNCHANGED = {"SRIOV_EN": ("False(0)", "True(1)", "True(1)"), "NUM_OF_VFS": ("0", "8", "8")}


def table(columns=("Default", "Current", "Next Boot"), mark="*        ", widths=(36, 16), **rows):
    """Laid out as mstflint 4.21 does, unless the mark and the widths say otherwise."""
    lines = ["Configurations:".ljust(45) + "".join(column.ljust(widths[1]) for column in columns)]
    for name, values in (UNCHANGED | rows).items():
        shown = values[-len(columns) :]
        lines.append(mark + name.ljust(widths[0]) + "".join(value.ljust(widths[1]) for value in shown))
    return OPENING + "\n".join(lines) + "\n" + LEGEND


@pytest.mark.parametrize("layout", [{}, {"mark": "*RO     ", "widths": (48, 21)}, {"mark": " RO     "}, {"mark": "  "}])
def test_a_table_is_read_in_each_layout(layout):
    text = table(
        LINK_TYPE_P1=("ETH(2)", "ETH(2)", "IB(1)"),
        LAG_RESOURCE_ALLOCATION=("DEVICE_DEFAULT(0)", "PRE_ALLOCATED(1)", "DEVICE_DEFAULT(0)"),
        PF_TOTAL_SF=("0", "N/A", "4"),
        SPLIT_PORT=("Array[1..64]",) * 3,
        **layout,
    )
    assert parse_settings(text) == {
        "SRIOV_EN": FirmwareSetting(1, 1),
        "NUM_OF_VFS": FirmwareSetting(8, 8),
        "LINK_TYPE_P1": FirmwareSetting(2, 1),
        "LAG_RESOURCE_ALLOCATION": FirmwareSetting(1, 0),
        "PF_TOTAL_SF": FirmwareSetting(None, 4),
    }


@pytest.mark.parametrize(
    ("columns", "current"), [(("Next Boot",), None), (("Default", "Next Boot"), None), (("Current", "Next Boot"), 8)]
)
def test_a_default_is_never_taken_for_the_current_value(columns, current):
    assert parse_settings(table(columns, NUM_OF_VFS=("0", "8", "16")))["NUM_OF_VFS"] == FirmwareSetting(current, 16)


def reply(bus, device, name, state=0, errors=0, port=None):
    counts = {devlink.REPORTER_ERRORS: errors, devlink.REPORTER_RECOVERIES: 0}
    reporter = netlink.attribute(devlink.REPORTER_NAME, f"{name}\0".encode())
    reporter += netlink.attribute(devlink.REPORTER_STATE, bytes([state]))
    reporter += b"".join(netlink.attribute(kind, count.to_bytes(8, sys.byteorder)) for kind, count in counts.items())
    found = {devlink.BUS_NAME: f"{bus}\0".encode(), devlink.DEV_NAME: f"{device}\0".encode()}
    found |= {} if port is None else {devlink.PORT_INDEX: port.to_bytes(4, sys.byteorder)}
    return found | {devlink.REPORTER: reporter}


def test_a_reporter_on_an_auxiliary_device_belongs_to_its_pf(monkeypatch, tmp_path):
    monkeypatch.setattr(sysfs, "ROOT", tmp_path)
    (tmp_path / "bus/auxiliary/devices").mkdir(parents=True)
    (tmp_path / "bus/auxiliary/devices/mlx5_core.eth.0").symlink_to(f"../../../devices/pci0/{PF0}/mlx5_core.eth.0")
    replies = [reply("pci", PF0, "fw"), reply("auxiliary", "mlx5_core.eth.0", "tx", 1, 3, port=65535)]
    monkeypatch.setattr(netlink, "generic", lambda *_, **__: [*replies, reply("pci", "0000:03:00.2", "fw", 1, 1)])
    sample = with_health(HOST)
    assert {pci: card.reporters for pci, card in sample.host.cards.items()} == {
        PF0: (HealthReporter(f"pci/{PF0}", "fw"), HealthReporter("auxiliary/mlx5_core.eth.0/65535", "tx", True, 3)),
        PF1: (),
    }
    [finding] = examine(None, sample).findings
    assert finding.evidence.endswith("tx of auxiliary/mlx5_core.eth.0/65535 (3 errors, 0 recovered)")
    assert "`devlink health dump show auxiliary/mlx5_core.eth.0/65535 reporter tx`" in finding.fix


@pytest.mark.parametrize(("code", "unchecked"), [(errno.EOPNOTSUPP, []), (errno.EIO, ["nic-unhealthy"])])
def test_a_kernel_without_reporters_is_no_failure_and_an_error_is(monkeypatch, code, unchecked):
    def fail(*_, **__):
        raise OSError(code, "refused")

    monkeypatch.setattr(netlink, "generic", fail)
    assert [gap.check for gap in examine(make.earlier(HOST), with_health(HOST)).unchecked] == unchecked


def test_a_card_whose_eswitch_no_longer_answers_is_still_asked(monkeypatch):
    monkeypatch.setattr(netlink, "generic", lambda *_, **__: [reply("pci", PF1, "fw_fatal", 1, 1)])
    sample = with_health(make.nic(HOST, PF1, eswitch=None, eswitch_error="Input/output error"))
    assert [(each.id, each.subject) for each in examine(None, sample).findings] == [("nic-unhealthy", PF1)]


@pytest.fixture
def install_mstconfig(monkeypatch, tmp_path):
    """Puts a host with one mlx5 PF behind the commands. Gives a function that adds a mock mstconfig to it."""
    after = make.inventory(HOST, nics=(HOST.host.inventory.nics[0], replace(HOST.host.inventory.nics[1], driver="ice")))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("offload_checks.collect.commands._path", lambda: str(tmp_path))
    monkeypatch.setattr("agent.options.shared.DEFAULT_CONFIG", tmp_path / "none.toml")
    monkeypatch.setattr(devlink, "read_health", dict)
    monkeypatch.setattr(gather, "commands_for", lambda _: [])
    for name in ("offload_checks.check.take_samples", "offload_checks.bundle.gather.take_samples"):
        monkeypatch.setattr(name, lambda *_, **__: (make.earlier(after), after))

    def install(output, status=0):
        Path("output").write_text(output)
        Path("mstconfig").write_text(f'#!/bin/sh\necho "$*" >> calls\n/bin/cat output\nexit {status}\n')
        Path("mstconfig").chmod(0o755)

    return install


def doctor(capsys):
    status = run(["doctor", "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_without_mstflint_or_a_pending_change_the_host_is_fine(install_mstconfig, capsys):
    assert doctor(capsys)[0] == Exit.FINE
    install_mstconfig(table())
    assert doctor(capsys)[0] == Exit.FINE
    assert Path("calls").read_text() == f"-e -d {PF0} query\n"


@pytest.mark.parametrize(
    ("rows", "evidence"),
    [
        ({"NUM_OF_VFS": ("0", "8", "16")}, "NUM_OF_VFS is 8 now and 16 after the next boot"),
        (
            {"SRIOV_EN": ("False(0)", "True(1)", "False(0)")},
            "SRIOV_EN is 1 now and 0 after the next boot; it has 2 VFs, and the next boot allows 0",
        ),
        (
            {"PF_NUM_OF_VF_VALID": ("False(0)", "False(0)", "True(1)"), "PF_NUM_OF_VF": ("1", "1", "1")},
            "PF_NUM_OF_VF_VALID is 0 now and 1 after the next boot; it has 2 VFs, and the next boot allows 1",
        ),
    ],
)
@pytest.mark.parametrize("options", [[], ["--redact"]])
def test_doctor_and_a_bundle_name_a_pending_change(install_mstconfig, capsys, rows, evidence, options):
    install_mstconfig(table(**rows))
    status, report = doctor(capsys)
    assert (status, [each["evidence"] for each in report["findings"]]) == (Exit.FINDING, [evidence])
    assert run(["bundle", "-o", "b.tar.gz", *options]) == Exit.FINE
    capsys.readouterr()
    assert run(["explain", "--json", "b.tar.gz"]) == Exit.FINDING
    assert json.loads(capsys.readouterr().out)["doctor"] == report
    assert (
        table(**rows).partition("Configurations")[2].encode()
        in archive.unpack(Path("b.tar.gz").read_bytes())["firmware.txt"]
    )
    assert set(Path("calls").read_text().splitlines()) == {f"-e -d {PF0} query"}


@pytest.mark.parametrize(
    ("output", "status", "reason"),
    [
        ("-E- Failed to open the device\n", 3, "failed: Failed to open the device"),
        ("", 0, "failed: it printed no table of settings"),
        (table() + "-E- Failed to query some of the TLVs:\n    nv_global_pci_conf\n", 1, "some of the TLVs:"),
    ],
)
def test_an_mstconfig_that_fails_leaves_the_check_open(install_mstconfig, capsys, output, status, reason):
    install_mstconfig(output, status)
    status, report = doctor(capsys)
    [gap] = report["unchecked"]
    assert (status, gap["check"]) == (Exit.BLIND, "firmware-change-pending")
    assert gap["reason"].endswith(reason)
