"""A setting is one unit in one file, and one that inhw doesn't know is an error."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from agent.bringup import settings, writer
from agent.bringup.repair import repair
from agent.bringup.settings import all_settings
from agent.bringup.steps import Kind
from store import journal
from store.annotations import field_types
from store.config import Config, NicConfig, parse
from store.config.model import Count
from store.errors import StoreError
from store.journal import Change, Key
from switchdev import sysfs
from tests.unit.simulated_host import PFS, SimulatedHost
from tests.unit.test_bringup import BONDED, PLAIN, host_with

HERE = Path(__file__).parent
WITH_EXAMPLE = PLAIN.replace("vfs = 2", "vfs = 2\nmtu = 1600\ntxqueuelen = 5000")


@dataclass(frozen=True)
class NicWithExample(NicConfig):
    txqueuelen: Count | None = None


class HostWithExample(SimulatedHost):
    """The example is read and written by the real code, in a sysfs of plain files."""

    def observe(self, with_switch):
        host = super().observe(with_switch)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(writer, "observe_nics", lambda: host.inventory)
            patch.setattr(writer, "all_settings", lambda: {"txqueuelen": all_settings()["txqueuelen"]})
            return replace(host, readings=writer.Machine().observe(with_switch=False).readings)

    def write(self, host, key, value):
        super().write(host, key, value)
        if key.kind == "txqueuelen":
            writer.Machine().write(host, key, value)


@pytest.fixture
def length(monkeypatch, tmp_path):
    """Follows the recipe in CONTRIBUTING.md, and gives the file that holds p0's queue length."""
    monkeypatch.setattr(settings, "__path__", [*settings.__path__, str(HERE / "example_setting")])
    monkeypatch.setitem(field_types(Config), "nics", tuple[NicWithExample, ...])
    monkeypatch.setattr(sysfs, "ROOT", tmp_path)
    sysfs.net_device("p0").mkdir(parents=True)
    (path := sysfs.net_device("p0") / "tx_queue_len").write_text("1000")
    all_settings.cache_clear()
    yield path
    all_settings.cache_clear()


def test_a_new_setting_is_planned_written_repaired_and_reset(length):
    host = HostWithExample()
    assert [step.description for step in host.plan(WITH_EXAMPLE) if step.kind in ("mtu", "txqueuelen", "address")] == [
        "p0: set the MTU to 1600 (from 1500)",
        "p0: set the transmit queue length to 5000 (from 1000)",
        "p0: add address 198.51.100.1/24",
    ]
    assert (host.apply(WITH_EXAMPLE).left, int(length.read_text())) == ([], 5000)
    length.write_text("2000")
    assert [step.kind for step in repair(parse(WITH_EXAMPLE), lambda _: True, host).done] == ["txqueuelen"]
    assert (host.apply("").left, int(length.read_text())) == ([], 1000)


def test_a_new_setting_is_verified_and_rolled_back(length, monkeypatch):
    host = HostWithExample()
    host.fail_at = 1 + host_with_writes(length).index("address")
    assert "injected failure" in host.apply(WITH_EXAMPLE).error
    assert (host.writes.count("txqueuelen"), int(length.read_text())) == (2, 1000)
    monkeypatch.setattr(sysfs, "write", lambda *_: None)
    assert "to 5000 (from 1000): it reads back as 1000" in HostWithExample().apply(WITH_EXAMPLE).error


def host_with_writes(length):
    host = HostWithExample()
    host.apply(WITH_EXAMPLE)
    length.write_text("1000")
    return host.writes


def test_the_manual_lists_every_kind():
    listing = (HERE / "../../docs/bring-up.md").read_text().partition("The kinds are")[2].partition(".")[0]
    assert set(re.findall("`(.+?)`", listing)) == set(all_settings()) >= set(Kind)


@pytest.mark.parametrize("config", [PLAIN, BONDED, ""])
@pytest.mark.parametrize("early", [False, True])
def test_an_unknown_kind_in_the_journal_is_named_and_nothing_changes(config, early):
    host = host_with(PLAIN)
    host.journal = before = host.journal.recording([Change(Key("wake-on-lan", PFS[0]), False, (True,))])
    with pytest.raises(StoreError, match="no setting of kind 'wake-on-lan'"):
        host.apply(config, early)
    assert (host.writes, host.journal) == ([], before)


def test_a_journal_of_the_first_release_is_undone(monkeypatch):
    host = host_with(BONDED)
    monkeypatch.setattr(journal, "PATH", HERE / "data/journal-0.1.0.json")
    monkeypatch.setattr(journal, "current_boot", lambda: "")
    host.journal = journal.load()
    assert host.apply("").left == []
    assert host.world == SimulatedHost().world
