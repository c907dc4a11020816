"""The real program, with output that goes nowhere."""

import errno
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from agent.console import streams

DUMP = Path(__file__).parent / "dumps/datapath.txt"
HEALTHY, FAULTY = DUMP.read_text().splitlines()[0], DUMP.read_text()


def inhw(arguments, text="", **files):
    command = [sys.executable, "-m", "agent", *arguments]
    files = {"stderr": subprocess.PIPE, **files}
    done = subprocess.run(command, input=text, text=True, cwd=Path(__file__).parents[2], check=False, **files)
    return done.returncode, done.stderr


def socket_pair():
    return [end.detach() for end in socket.socketpair()]


@pytest.fixture(params=[os.pipe, os.openpty, socket_pair])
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


@pytest.mark.parametrize("options", [[], ["--json"]], ids=["text", "json"])
def test_an_io_error_on_a_file_is_not_a_closed_terminal(options):
    # A regular file that fails as a broken disk does: nothing is mapped at address 0.
    with open("/proc/self/mem", "r+b", buffering=0) as failing:
        outcome = inhw(["explain", *options, "-"], HEALTHY, stdout=failing)
    assert outcome == (2, "inhw: the output is incomplete: Input/output error.\n")


def test_an_error_that_shows_only_on_closing_is_a_fault(tmp_path, monkeypatch):
    def close(descriptor, really=os.close):
        really(descriptor)
        raise OSError(errno.EIO, "Input/output error")

    with (tmp_path / "report").open("w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        patch.setattr(sys, "stderr", file)
        streams.guard()
        assert streams.output_fault() is None
        patch.setattr(os, "close", close)
        assert streams.output_fault().errno == errno.EIO


def test_a_pipe_that_does_not_block_gets_everything():
    program = "from agent.console import streams; streams.guard(); print('x' * 2_000_000)"
    theirs, ours = os.pipe()
    os.set_blocking(ours, False)
    with subprocess.Popen([sys.executable, "-c", program], stdout=ours, cwd=Path(__file__).parents[2]) as writer:
        os.close(ours)
        with open(theirs, "rb") as pipe:
            assert len(pipe.read()) == 2_000_001
    assert writer.returncode == 0
