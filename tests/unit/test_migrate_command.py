"""What `inhw migrate` asks of libvirt, and how it waits for the answer."""

import contextlib
import signal
import threading
from types import SimpleNamespace

import pytest

from agent import cli
from agent.console.exits import Exit
from agent.vms import migration, waiting
from libvirt_hooks.errors import LibvirtUnavailable, NoSuchDomain, VmError


@pytest.fixture
def with_libvirt(monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr(waiting, "Connection", contextlib.nullcontext)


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

    def migrate(_source, name, uri, request, _say):
        asked.append((name, uri, request))
        return migration.Result("completed", 1, {})

    monkeypatch.setattr(migration, "migrate", migrate)
    assert cli.run(["migrate", "web1", "there", *options.split()]) == Exit.FINE
    assert asked == [("web1", "there", wanted)]


@pytest.mark.parametrize("command", [["migrate", "web1", "there"], ["vm", "save", "web1"]])
@pytest.mark.parametrize(
    ("error", "status"), [(NoSuchDomain, Exit.USAGE), (LibvirtUnavailable, Exit.BLIND), (VmError, Exit.FINDING)]
)
def test_a_failure_of_libvirt_sets_the_exit_status(with_libvirt, monkeypatch, capsys, command, error, status):
    def movable(*_):
        raise error("it went wrong")

    monkeypatch.setattr(migration, "movable", movable)
    assert cli.run(command) == status
    assert capsys.readouterr().err == "inhw: it went wrong\n"


def test_a_signal_aborts_the_transfer_and_its_handler_is_put_back(monkeypatch):
    monkeypatch.setattr(migration, "PROGRESS_SECONDS", 0.001)
    before, aborted = list(map(signal.getsignal, migration.STOPPING_SIGNALS)), threading.Event()
    source = SimpleNamespace(abort_job=lambda _uuid: aborted.set())
    with migration._cancel_on_signals() as cancel:
        signal.raise_signal(signal.SIGTERM)
        migration._transfer(source, "uuid", lambda: aborted.wait(30), cancel)
    assert aborted.is_set()
    assert list(map(signal.getsignal, migration.STOPPING_SIGNALS)) == before
