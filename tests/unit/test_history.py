"""The flight recorder and `inhw history`, with a real child process in the place of `inhw bundle`."""

import errno
import json
import logging
import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent.cli import run
from agent.daemon import recordings, timeline
from agent.daemon.recorder import Recorder
from agent.daemon.recordings import MIB
from agent.daemon.settings import Settings
from agent.daemon.timeline import Observation
from offload_checks.model.components import versions_of
from store import history, lock, state_file
from store.config import Config
from store.config.history import HistoryConfig
from store.history import History, Peak
from tests.unit import doctor_hosts as make

NOON = 1_800_014_400  # 2027-01-15T12:00:00Z
VERSIONS = {"kernel": "6.12.0", "driver": "mlx5_core 6.12.0", "firmware": "16.35.4030", "ovs": "3.5.3"}
REAL_COMMAND = recordings.COMMAND
WRITE = """
import pathlib, sys, time
path, size, gate = pathlib.Path(sys.argv[3].partition("=")[2]), int(sys.argv[1]), pathlib.Path(sys.argv[2])
while not gate.exists():
    time.sleep(0.002)
unfinished = path.with_name(f".{path.name}.x1")
unfinished.write_bytes(bytes(size))
unfinished.rename(path)
"""


class Service:
    """Scans ten seconds apart, and the recorder's job after each."""

    def __init__(self, monkeypatch, capsys, gate):
        self._monkeypatch, self._capsys, self._gate = monkeypatch, capsys, gate
        self.now, self.versions, self.flows, self.works = NOON, VERSIONS, 10, None
        self.settings = SimpleNamespace(config=None)
        self.bundle_size(100)
        self.start()

    def start(self):
        self.recorder = Recorder(self.settings, None, lambda works: setattr(self, "works", works))

    def stop(self):
        self.recorder.abandon_bundle()
        self.recorder._stack.close()  # as the kernel would, with the process

    def limit(self, **limits):
        self.settings.config = Config(history=HistoryConfig(**limits))

    def bundle_size(self, size):
        self._monkeypatch.setattr(recordings, "COMMAND", (sys.executable, "-IS", "-c", WRITE, str(size), self._gate))

    def scan(self, rates=None, seconds=10, finish=True):
        """A rate of 0 is a fallback that has gone quiet, and no `rates` a scan that could not tell."""
        peaks = rates and {
            cause: Peak(rate, "pf0vf1", "sample(...)", "Stop.") if rate else None for cause, rate in rates.items()
        }
        self.now += seconds
        self.recorder.observe(Observation(self.now - seconds, self.now, self.versions, peaks, self.flows))
        self._gate.unlink(missing_ok=True)
        if self.recorder() < float("inf") and finish:
            self.finish()

    def finish(self):
        self._gate.touch()
        while self.recorder() < float("inf"):
            time.sleep(0.002)

    def fall_back(self, cause="dp-hash", after=300):
        self.scan({cause: 50}, after)
        self.scan({})

    def text(self, *options):
        assert run(["history", *options]) == 0
        return self._capsys.readouterr().out

    def report(self):
        return json.loads(self.text("--json"))

    def column(self, key):
        return [each[key] for each in self.report()["fallbacks"]]

    def saved(self):
        return [bool(path) for path in self.column("bundle")]


@pytest.fixture
def service(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(history, "DIRECTORY", tmp_path / "history")
    monkeypatch.setattr(lock, "PATH", tmp_path / "change.lock")
    monkeypatch.setattr(recordings, "spare_bytes", lambda: 1 << 40)
    service = Service(monkeypatch, capsys, tmp_path / "gate")
    service.scan()
    yield service
    service.stop()


@pytest.fixture
def in_utc(monkeypatch):
    monkeypatch.setattr(time, "localtime", time.gmtime)


def test_a_fallback_is_listed_with_its_start_end_peak_and_bundle_after_a_restart(service):
    service.scan({})
    for rate in (40, 900, 300, 0):
        service.scan({"unsupported-action": rate})
    assert service.column("state") == ["ongoing"]
    service.scan({})
    service.stop()
    service.start()
    service.scan({})
    assert service.report()["fallbacks"] == [
        {
            "cause": "unsupported-action",
            "state": "ended",
            "start": "2027-01-15T12:00:20Z",
            "end": "2027-01-15T12:00:50Z",
            "last_seen": "2027-01-15T12:00:50Z",
            "seconds": 30,
            "peak_rate": 900,
            "port": "pf0vf1",
            "evidence": "sample(...)",
            "fix": "Stop.",
            "bundle": str(history.DIRECTORY / "fallback-20270115-120030.tar.gz"),
            "no_bundle": None,
        }
    ]
    assert service.works


def test_the_text_is_in_order_of_time_and_fits(service, monkeypatch, in_utc):
    service.versions = VERSIONS | {"ovs": "3.5.0"}
    service.scan({})
    service.fall_back("tunnel-flags", after=10)
    service.scan({"unaccounted": 1200})
    monkeypatch.setenv("COLUMNS", "80")
    assert service.text().replace(f"\n      {history.DIRECTORY}", " DIRECTORY").splitlines()[1:] == [
        "",
        "2027-01-15 12:00:20: Open vSwitch changed from 3.5.3 to 3.5.0",
        "",
        "2027-01-15 12:00:20 to 12:00:30 (10 s)",
        "  tunnel-flags: A match on tunnel flags",
        "  Peak: 50 packets/s, most from pf0vf1",
        "  Evidence: sample(...)",
        "  Fix: Stop.",
        "  Bundle: DIRECTORY/fallback-20270115-120030.tar.gz",
        "",
        "2027-01-15 12:00:40, still going on at 12:00:50 (10 s)",
        "  unaccounted: Packets that no flow accounts for",
        "  Peak: 1,200 packets/s, most from pf0vf1",
        "  Evidence: sample(...)",
        "  Fix: Stop.",
        "  Bundle: none; the last one was less than history.spacing, 300 s, before",
    ]


@pytest.mark.parametrize(
    ("pause", "first_scan", "states"),
    [(20, {"dp-hash": 5}, ["ongoing"]), (20, {}, ["interrupted"]), (3600, {"dp-hash": 5}, ["interrupted", "ongoing"])],
)
def test_a_restart_during_a_fallback_invents_neither_an_end_nor_a_second_one(service, pause, first_scan, states):
    service.scan({"dp-hash": 5})
    service.stop()
    assert (service.column("state"), service.column("end")) == (["interrupted"], [None])
    assert "the service is not running" in service.text()
    service.start()
    service.scan(seconds=pause)
    service.scan(first_scan)
    assert service.column("state") == states


def test_a_scan_that_could_not_tell_ends_no_fallback(service):
    service.scan({"dp-hash": 5})
    service.scan()
    assert service.column("state") == ["ongoing"]


def test_a_version_that_changes_is_noted_once_and_one_that_is_unknown_never(service, caplog):
    caplog.set_level(logging.INFO)
    service.versions = {"kernel": "6.12.0"}
    service.scan()
    service.stop()
    service.start()
    service.versions = VERSIONS | {"firmware": "16.35.4506"}
    service.scan()
    service.scan()
    assert service.report()["version_changes"] == [
        {"time": "2027-01-15T12:00:30Z", "component": "firmware", "before": "16.35.4030", "after": "16.35.4506"}
    ]
    assert caplog.messages == ["the firmware changed from 16.35.4030 to 16.35.4506"]


def test_a_host_has_one_version_of_each_and_none_of_what_is_silent():
    one = make.nic(make.healthy(), driver_version="24.10", firmware_version="16.35.1")
    assert versions_of(one.host)["firmware"] == "16.35.1"
    assert versions_of(make.host(make.healthy(), failures={"datapath": "stopped"}).host) == {"kernel": "6.12.0-1"}
    both = versions_of(make.nic(one, make.PF1, driver_version="24.10", firmware_version="16.31.2").host)
    assert (both["driver"], both["firmware"]) == ("mlx5_core 24.10", "16.31.2, 16.35.1")


def test_bundles_keep_their_spacing_across_restarts_and_a_lasting_fallback_gets_its_own_late(service):
    service.scan({"dp-hash": 5, "tunnel-flags": 5})
    assert len(set(service.column("bundle"))) == 1
    service.scan({})
    service.stop()
    service.start()
    service.scan({"sctp-match": 5}, seconds=280)
    assert service.saved() == [True, True, False]
    service.scan({"sctp-match": 5})
    service.scan({"sctp-match": 5}, seconds=600)
    assert (service.saved(), len(recordings.sizes())) == ([True] * 3, 2)


def test_a_clock_that_is_set_back_does_not_stop_the_bundles(service):
    service.fall_back()
    service.now -= 86400
    service.fall_back()
    assert service.saved() == [True, True]


def test_a_cause_that_flaps_pushes_out_only_its_own_bundles(service):
    service.limit(bundles=3)
    kept = history.DIRECTORY / "fallback-for-the-vendor.tar.gz"
    kept.touch()
    for cause in ("tunnel-flags", *["dp-hash"] * 4):
        service.fall_back(cause)
    assert service.saved() == [True, False, False, True, True]
    assert service.column("no_bundle")[1] == "it has been deleted"
    service.limit(bundles=0)
    service.fall_back()
    assert sorted(history.DIRECTORY.iterdir()) == [kept, history.DIRECTORY / "history.json"]


def test_the_bundles_never_take_more_than_their_disk(service):
    service.limit(disk_mib=4)
    service.bundle_size(MIB - 1)
    for _ in range(6):
        service.scan({"dp-hash": 5}, 300, finish=False)
        assert sum(recordings.sizes().values()) <= 3 * MIB
        service.finish()
        service.scan({})
    assert service.saved() == [False] * 2 + [True] * 4
    service.bundle_size(MIB + 1)
    service.fall_back()
    assert service.column("no_bundle")[-1] == "it was larger than the 1 MiB that it could have"
    assert (len(os.listdir(history.DIRECTORY)), service.works) == (4, False)


def test_a_host_with_very_many_flows_is_not_dumped_again(service):
    service.flows = 50_001
    service.fall_back()
    assert service.column("no_bundle") == ["the host had more flows than history.max_flows, 50,000"]
    assert service.works


def test_the_history_is_cut_to_size_and_keeps_each_causes_latest():
    known = timeline.observed(History(NOON), Observation(NOON, NOON, {}, {"rare": Peak(1, "p0")}))
    flap = replace(known.fallbacks[0], cause="flapping", state="ended")
    known = replace(known, fallbacks=(*known.fallbacks, *(replace(flap, start=NOON + n) for n in range(999))))
    known = timeline.observed(known, Observation(NOON + 2000, NOON + 2010, {}, {"flapping": Peak(1, "p0")}))
    assert len(known.fallbacks) == 1000
    assert [(each.cause, each.start - NOON) for each in known.fallbacks[:2]] == [("rare", 0), ("flapping", 1)]


def test_a_full_disk_is_reported_and_what_happened_meanwhile_is_written_afterwards(service, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as disk:
        disk.setattr(state_file, "write_atomically", full)
        service.fall_back()
        assert (service.works, service.report()["fallbacks"], recordings.sizes()) == (False, [], {})
        assert "No space left on device" in service.text()
    service.scan({})
    assert (service.works, service.column("state"), service.report()["notes"]) == (True, ["ended"], [])
    assert len(caplog.messages) == 1


def test_a_directory_that_was_deleted_comes_back(service):
    service.fall_back()
    shutil.rmtree(history.DIRECTORY)
    service.scan({})
    assert (service.works, service.column("no_bundle")) == (True, ["it has been deleted"])


def test_the_last_of_the_disk_is_left_to_others(service, monkeypatch):
    monkeypatch.setattr(recordings, "spare_bytes", lambda: -1)
    service.scan({"dp-hash": 5})
    assert (service.works, service.column("no_bundle")) == (False, ["the disk had no more than 100 MiB free"])
    monkeypatch.setattr(recordings, "spare_bytes", lambda: 2 * MIB)
    service.scan({"dp-hash": 5})
    assert (service.works, service.saved()) == (True, [True])


def test_a_bundle_that_hangs_holds_up_no_record_and_is_ended(service, monkeypatch):
    service.scan({"dp-hash": 5}, finish=False)
    service.scan({"tunnel-flags": 5}, finish=False)
    assert service.column("state") == ["ended", "ongoing"]
    later = time.monotonic() + recordings.LONGEST_SECONDS + 1
    monkeypatch.setattr(recordings, "time", SimpleNamespace(monotonic=lambda: later))
    while service.recorder() < float("inf"):
        time.sleep(0.002)
    assert service.column("no_bundle")[0] == "it was not finished in 600 s"


def test_the_real_command_is_found_and_its_refusal_is_passed_on(service, monkeypatch, tmp_path):
    monkeypatch.setattr(recordings, "COMMAND", (*REAL_COMMAND, "--timeout=0"))
    monkeypatch.chdir(tmp_path)
    service.fall_back()
    assert "`inhw bundle` failed: Error: Invalid value for '--timeout'" in service.column("no_bundle")[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is damaged"), ('{"version": 2}', "format version 2"), ('{"version": 1, "since": 1e99}', "is damaged")],
)
def test_a_history_that_cannot_be_read_is_left_as_it_is(service, capsys, content, message):
    service.fall_back()
    service.stop()
    (path := history.DIRECTORY / "history.json").write_text(content)
    service.start()
    service.fall_back("tunnel-flags")
    assert (path.read_text(), service.works, len(recordings.sizes())) == (content, False, 1)
    assert run(["history"]) == 3
    assert message in capsys.readouterr().err
    path.unlink()
    service.scan({})
    assert service.column("cause") == ["tunnel-flags"]


def test_a_second_service_does_not_write(service, caplog, monkeypatch):
    monkeypatch.setattr(history, "_LOCK_SECONDS", 0)
    second = Recorder(service.settings, None, lambda works: None)
    second.observe(Observation(NOON, NOON + 10, VERSIONS, {"dp-hash": Peak(5, "p0")}))
    second()
    assert service.report()["fallbacks"] == []
    assert "another `inhw run` records the history" in caplog.text


def test_no_history_is_not_taken_for_no_fallback(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(history, "DIRECTORY", tmp_path)
    assert run(["history"]) == 0
    assert capsys.readouterr().out.startswith("Nothing has been recorded on this host.\n\nNote: nothing is being")


def test_the_first_format_still_opens(service):
    (history.DIRECTORY / "history.json").write_bytes((Path(__file__).parent / "data/history-v1.json").read_bytes())
    report = service.report()
    assert [(each["cause"], each["seconds"]) for each in report["fallbacks"]] == [("tunnel-flags", 40)]
    assert report["version_changes"][0]["after"] == "3.5.0"


def test_the_limits_come_from_the_config_and_an_edit_of_them_holds_up_no_repair(tmp_path):
    (path := tmp_path / "config.toml").write_text("")
    settings = Settings(path)
    path.write_text("[history]\nbundles = 5\ndisk_mib = 64\nspacing = 60\nmax_flows = 1000\n")
    assert (settings.read().history, settings.outdated()) == (HistoryConfig(5, 64, 60, 1000), False)
