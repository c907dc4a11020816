"""Unit tests are seeded, and can't reach the host's devices, Open vSwitch or inhw's stored state."""

import runpy
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from offload_checks.tc import native
from store import journal, lease_locks, leases, lock
from switchdev import network_reader, sysfs
from switchdev.network import Network

CHECKOUT = Path(__file__).parents[2]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def away_from_the_host(monkeypatch, tmp_path_factory):
    nowhere = tmp_path_factory.getbasetemp() / "nowhere"
    monkeypatch.setattr(sysfs, "ROOT", nowhere / "sys")
    monkeypatch.setattr(network_reader, "read", Network)
    monkeypatch.setattr(journal, "PATH", nowhere / "journal.json")
    monkeypatch.setattr(lock, "PATH", nowhere / "change.lock")
    monkeypatch.setattr(leases, "PATH", nowhere / "leases.json")
    monkeypatch.setattr(lease_locks, "DIRECTORY", nowhere / "run")
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setenv("OVS_RUNDIR", str(nowhere))
    monkeypatch.setenv("OVN_RUNDIR", str(nowhere))


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """Built afresh, so that it is never stale or missing, and to trap on undefined behaviour."""
    script = runpy.run_path(str(CHECKOUT / "packaging/native_library.py"))
    path = tmp_path_factory.mktemp("native") / "libnative.so"
    script["build"](
        CHECKOUT / script["SOURCE"], path, "-Werror", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
    )
    assert native.load(path)
    return path


@pytest.fixture(params=["python", "c"])
def decoder(request, library, monkeypatch):
    """Runs a test with native.c and without it."""
    monkeypatch.setattr(native, "LIBRARY", library if request.param == "c" else library.with_name("none"))
