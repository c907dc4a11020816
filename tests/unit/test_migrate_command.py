"""What `inhw migrate` asks of libvirt, and how it waits for the answer."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent import cli
from agent.console.exits import Exit, Failure
from agent.vms import detached, migration, waiting
from libvirt_hooks.errors import LibvirtUnavailable, NoSuchDomain, VmError

# The migration's process, with a child in the place of ssh, and a migration that lasts until it is cancelled.
STAND_IN = """
import contextlib, os, pathlib, runpy, subprocess, time
from agent.vms import migration, waiting
from libvirt_hooks import connection, errors

def migrate(_source, connect, name, uri, _request, operator):
    if hasattr(errors, name):
        raise getattr(errors, name)("it went wrong")
    with connect(uri) as ssh:
        operator.say("connected")
        while not operator.cancelled():
            time.sleep(0.01)
        ssh.stdin.write(b"still there")
        pathlib.Path(name).write_bytes(ssh.communicate()[0])
    return migration.Result("cancelled", 1, {})

os.geteuid, migration.migrate, waiting.Connection = lambda: 0, migrate, contextlib.nullcontext
connection.Connection = lambda _uri: subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
runpy.run_module("agent.vms.detached", run_name="__main__", alter_sys=True)
"""


@pytest.fixture
def with_libvirt(monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr(waiting, "Connection", contextlib.nullcontext)
    monkeypatch.setattr(detached, "COMMAND", (sys.executable, "-c", STAND_IN))


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("", migration.Request()),
        ("--copy-storage --require-vf --timeout 7", migration.Request(["NON_SHARED_DISK"], {}, True, 7)),
        ("--unsafe --tls --auto-converge", migration.Request(["AUTO_CONVERGE", "TLS", "UNSAFE"])),
        ("--bandwidth 5 --migrate-uri tcp://hv2", migration.Request([], {"BANDWIDTH": 5, "URI": "tcp://hv2"})),
    ],
)
def test_options_take_libvirts_names(with_libvirt, monkeypatch, options, wanted):
    asked = []

    def migrate(order, *_):
        asked.append((order.domain, order.uri, order.request))
        return migration.Result("completed", 1, {})

    monkeypatch.setattr(detached, "migrate", migrate)
    assert cli.run(["migrate", "web1", "there", *options.split()]) == Exit.FINE
    assert asked == [("web1", "there", wanted)]


@pytest.mark.parametrize("command", ["migrate {} there", "vm save {}"])
@pytest.mark.parametrize(
    ("error", "status"), [(NoSuchDomain, Exit.USAGE), (LibvirtUnavailable, Exit.BLIND), (VmError, Exit.FINDING)]
)
def test_a_failure_of_libvirt_sets_the_exit_status(with_libvirt, monkeypatch, capsys, command, error, status):
    def movable(*_):
        raise error("it went wrong")

    monkeypatch.setattr(migration, "movable", movable)
    assert cli.run(command.format(error.__name__).split()) == status
    assert capsys.readouterr().err == "inhw: it went wrong\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_commands_process_group_cancels_the_migration_and_spares_ssh(tmp_path, number):
    program = "import os, sys; from agent import cli; from agent.vms import detached; os.geteuid = lambda: 0; "
    program += "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); "  # the tests may run under nohup
    program += "detached.COMMAND = (sys.executable, '-c', sys.argv[1]); sys.exit(cli.run(sys.argv[2:]))"
    line = [sys.executable, "-c", program, STAND_IN, "migrate", str(tmp_path / "echo"), "there"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(line, cwd=Path(__file__).parents[2], text=True, start_new_session=True, **pipes) as command:
        assert command.stderr.readline() == "inhw: connected\n"
        os.killpg(command.pid, number)
        out, err = command.communicate(timeout=60)  # the migration's process has the same standard error
    assert ((tmp_path / "echo").read_text(), err) == ("still there", "")
    assert (command.returncode, "cancelled" in out) == ((-number, False) if number == signal.SIGKILL else (1, True))


def test_a_migration_whose_process_dies_is_not_given_a_result(monkeypatch):
    monkeypatch.setattr(detached, "COMMAND", (sys.executable, "-c", "exit(7)"))
    before = list(map(signal.getsignal, detached.STOPPING_SIGNALS))
    with detached.Interrupts() as interrupts, pytest.raises(Failure, match=r"status 7.*both hosts"):
        detached.migrate(detached.Order("web1", "there", migration.Request()), interrupts, print, print)
    assert list(map(signal.getsignal, detached.STOPPING_SIGNALS)) == before


def test_a_cancel_aborts_the_transfer(monkeypatch):
    monkeypatch.setattr(migration, "PROGRESS_SECONDS", 0.001)
    transfer = Future()
    source = SimpleNamespace(abort_job=lambda _uuid: transfer.set_exception(VmError("aborted")))
    with pytest.raises(VmError, match="aborted"):
        migration._follow(source, "uuid", transfer, 120, migration.Operator(print, print, lambda: 1, bool))


def test_a_transfer_is_given_up_when_qemu_stays_silent(monkeypatch):
    monkeypatch.setattr(migration, "READ_SECONDS", 0.001)
    silences, transfer = iter([0, 119, 121]), Future()
    source = SimpleNamespace(job=lambda _uuid: threading.Event().wait(), silent_seconds=lambda _uuid: next(silences))
    with pytest.raises(VmError, match="has not answered libvirt for 121 s"):
        migration._follow(source, "uuid", transfer, 120, migration.Operator(print, print, int, bool))
    transfer.set_result(None)
