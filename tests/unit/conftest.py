"""Unit tests are seeded, and can't reach the host's devices, Open vSwitch or inhw's stored state."""

import pytest
from hypothesis import HealthCheck, settings

from store import journal, lease_locks, leases, lock
from switchdev import network_reader, sysfs
from switchdev.network import Network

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
