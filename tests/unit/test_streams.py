"""The real program, with output that goes nowhere."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

DUMP = Path(__file__).parent / "dumps/datapath.txt"
HEALTHY, FAULTY = DUMP.read_text().splitlines()[0], DUMP.read_text()


def inhw(arguments, text="", **streams):
    command = [sys.executable, "-m", "agent", *arguments]
    streams = {"stderr": subprocess.PIPE, **streams}
    done = subprocess.run(command, input=text, text=True, cwd=Path(__file__).parents[2], check=False, **streams)
    return done.returncode, done.stderr


@pytest.fixture(params=[os.pipe, os.openpty])
def abandoned(request):
    theirs, ours = request.param()
    os.close(theirs)
    yield ours
    os.close(ours)


@pytest.mark.parametrize(
    ("arguments", "text", "status"),
    [(["explain", "-"], HEALTHY, 0), (["explain", "--json", "-"], FAULTY, 1), (["--help"], "", 0)],
    ids=["fine", "finding", "help"],
)
def test_a_reader_that_left_changes_no_status(abandoned, arguments, text, status):
    assert inhw(arguments, text, stdout=abandoned) == (status, "")


def test_an_error_that_nobody_reads_keeps_its_status(abandoned):
    assert inhw(["explain", "/nowhere"], stderr=abandoned) == (2, None)


def test_output_that_was_closed_from_the_start_is_discarded():
    assert inhw(["explain", "-"], HEALTHY, preexec_fn=lambda: os.close(1)) == (0, "")


@pytest.mark.parametrize(("text", "status"), [(HEALTHY, 2), (FAULTY, 1)], ids=["fine", "finding"])
def test_a_full_disk_is_named_and_is_never_fine(text, status):
    with open("/dev/full", "w") as full:
        outcome = inhw(["explain", "-"], text, stdout=full)
    assert outcome == (status, "inhw: the output is incomplete: No space left on device.\n")
