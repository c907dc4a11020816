"""Wrapping lines and narrowing tables, and which width applies."""

import fcntl
import os
import shlex
import struct
import subprocess
import termios

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from agent.console.layout import fit, table
from agent.console.terminal import width_of

UUID = "6f1c2a9e-55d0-4b7a-9c3e-0d8f7b21a4c6"
WIDTHS = st.integers(40, 200)
WORDS = st.text("ab,(): 数\x1b", max_size=300)


def fitted(lines, width):
    return [part for line in lines for part in fit(line, width)]


def ink(text):
    return "".join(text.split())


@given(WORDS, WIDTHS)
def test_a_wrapped_line_fits_and_loses_nothing(line, width):
    parts = fit(line, width)
    assert max(map(cell_len, parts), default=0) <= width
    assert ink("".join(parts)) == ink(fit(line, None)[0])


@given(st.lists(st.tuples(WORDS, WORDS, st.integers(), st.none() | WORDS), min_size=1, max_size=3), WIDTHS)
def test_a_narrowed_table_fits_and_loses_no_cell(rows, width):
    header, *lines = table(("A", "B", "C", "D"), rows, right=[2], indent="  ")
    assert max(map(cell_len, fitted([header, *lines], width))) <= width
    for row, line in zip(rows, lines):
        shown = ink("".join(fit(line, width)))
        assert all(ink(fit(str(cell), None)[0]) in shown for cell in row if cell is not None)


def test_a_flow_breaks_after_commas_and_before_a_long_mask():
    flow = f"    eth(dst=52:54:00:00:00:0a),ipv6(dst={'2001:' * 7}2001/{'ffff:' * 7}0,proto=6) -> pf0vf0"
    assert fit(flow, 60) == [
        "    eth(dst=52:54:00:00:00:0a),",
        "        ipv6(dst=2001:2001:2001:2001:2001:2001:2001:2001",
        "        /ffff:ffff:ffff:ffff:ffff:ffff:ffff:0,proto=6)",
        "        -> pf0vf0",
    ]


@pytest.mark.parametrize("command", ["`ovs-vsctl clear Bridge br0 sflow`.", "sudo inhw vm status", "/" + "long/" * 20])
def test_a_command_or_a_path_stays_on_one_line(command):
    for length in range(60):
        assert any(command in line for line in fit(f"{'x' * length} Run: {command}", 60))


@pytest.mark.parametrize("width", [40, 60, 80])
def test_a_command_longer_than_a_line_can_still_be_pasted(width):
    words = ["ovs-vsctl", "remove", "Interface", "my port, the first", "options", "csum", "--"] * 3
    parts = fit(f"  Fix: Run `{shlex.join(words)}`, and look again.", width)
    assert max(map(len, parts)) <= width
    pasted = "\n".join(parts).split("`")[1]
    seen = subprocess.run(["sh", "-c", f"printf '%s\\n' {pasted}"], capture_output=True, text=True, check=True)
    assert seen.stdout.splitlines() == words


def test_the_widest_column_moves_below_its_row_and_an_empty_one_goes_first():
    rows = [("pf0vf0", UUID, None, 1000), ("pf0vf1", None, None, 5)]
    lines = table(("PORT", "VM", "VLAN", "PACKETS"), rows, right=[3])
    assert fitted(lines, 59) == lines
    assert fitted(lines, 58)[:2] == [f"PORT    {'VM':36}  PACKETS", f"pf0vf0  {UUID}     1000"]
    assert fitted(lines, 50) == ["PORT    PACKETS", "pf0vf0     1000", f"  VM: {UUID}", "pf0vf1        5"]


def test_only_the_rows_that_need_it_move_their_last_cell():
    lines = table(("PORT", "EVIDENCE"), [("p0", "short"), ("p1", "long " * 7)])
    assert fitted(lines, 41) == lines
    assert fitted(lines, 39)[:4] == ["PORT  EVIDENCE", "p0    short", "p1", "  EVIDENCE: " + "long " * 4 + "long"]


def test_a_wide_first_column_moves_above_its_row():
    assert fitted(table(("VM", "STATE"), [(UUID, "active")]), 40) == ["VM", "  STATE", UUID, "  active"]


def test_wide_characters_keep_the_columns_in_line():
    assert table(("VM", "VF"), [("数据库", 1), ("db", 2)]) == ["VM      VF", "数据库  1", "db      2"]


@pytest.mark.parametrize(
    ("columns", "size", "width"),
    [(None, 132, 132), (None, 0, 80), ("100", 132, 100), ("wide", 132, 132), ("1", 132, 40), ("0", 132, None)],
)
def test_the_width_of_a_terminal(monkeypatch, columns, size, width):
    if columns:
        monkeypatch.setenv("COLUMNS", columns)
    theirs, ours = os.openpty()
    with open(theirs), open(ours, "w") as terminal:
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 24, size, 0, 0))
        assert width_of(terminal) == width


def test_a_file_has_no_width_unless_columns_gives_one(monkeypatch, tmp_path):
    with open(tmp_path / "out", "w") as file:
        assert width_of(file) is None
        monkeypatch.setenv("COLUMNS", "90")
        assert width_of(file) == 90
