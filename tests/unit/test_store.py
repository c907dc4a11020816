import contextlib
import json
import os

import pytest

from store import files, journal, lock
from store.errors import LockBusy, StoreError
from store.journal import Change, Journal, Key

VERSION_1 = b"""{"version": 1, "boot_id": "b1", "applied": true, "restart_pid": 812, "purge_owed": false,
"sweep": ["pf0vf0"], "aliases": {"enp3s0f0": "0000:03:00.0"}, "changes": [
{"key": {"kind": "vf-count", "pci": "0000:03:00.0", "vf": null, "role": null, "name": null, "item": null},
 "original": 0, "written": [4], "survives_reboot": false},
{"key": {"kind": "ovs-option", "pci": null, "vf": null, "role": null, "name": null, "item": "hw-offload"},
 "original": null, "written": ["true"], "survives_reboot": true}]}"""
COUNT = Change(Key("vf-count", "0000:03:00.0"), 0, (4,))
OFFLOAD = Change(Key("ovs-option", item="hw-offload"), None, ("true",), survives_reboot=True)
ALIASES = {"enp3s0f0": "0000:03:00.0"}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "PATH", tmp_path / "journal.json")
    monkeypatch.setattr(journal, "current_boot", lambda: "b1")
    journal.PATH.write_bytes(VERSION_1)
    return journal.PATH


def test_a_version_1_journal_opens_whole_and_is_written_as_it_was(stored):
    assert journal.load() == Journal(1, "b1", (COUNT, OFFLOAD), True, 812, False, ("pf0vf0",), ALIASES)
    journal.save(journal.load())
    added_since = {"applied_values": None}
    assert added_since | json.loads(stored.read_bytes()) == added_since | json.loads(VERSION_1)


def test_a_reboot_forgets_what_the_kernel_forgot(stored):
    assert journal.load().in_boot("b2") == Journal(boot_id="b2", changes=(OFFLOAD,), aliases=ALIASES)


def test_a_setting_changed_twice_keeps_its_first_original():
    assert Journal(changes=(COUNT,)).recording([Change(COUNT.key, 4, (2,))]).changes == (Change(COUNT.key, 0, (4, 2)),)


@pytest.mark.parametrize(("data", "words"), [(b'{"version": 2}', "Upgrade inhw"), (VERSION_1[:90], "is damaged")])
def test_a_journal_that_cannot_be_read_is_never_taken_for_empty(stored, data, words):
    stored.write_bytes(data)
    with pytest.raises(StoreError, match=words):
        journal.load()


def test_only_a_missing_file_counts_as_empty(stored):
    stored.unlink()
    assert journal.load() == Journal(boot_id="b1")
    stored.mkdir()
    with pytest.raises(StoreError, match="Is a directory"):
        journal.load()
    with pytest.raises(StoreError, match="changes nothing that it can't record"):
        journal.save(Journal())


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    files.write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        files.write_atomically(tmp_path / "file", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


def test_the_lock_names_its_holder_and_is_free_afterwards(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "PATH", tmp_path / "lock")
    for _ in range(2):
        with lock.change_lock(0), pytest.raises(LockBusy, match=f"process {os.getpid()}"), lock.change_lock(0):
            pass


def test_a_waiter_is_told_once_and_locks_the_file_that_others_will_see(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "PATH", tmp_path / "lock")
    told, pauses = [], []
    with contextlib.ExitStack() as first:

        def pause(_):
            pauses.append(1)
            if len(pauses) == 3:
                lock.PATH.unlink()
                first.close()

        monkeypatch.setattr(lock.time, "sleep", pause)
        first.enter_context(lock.change_lock(0))
        with lock.change_lock(60, told.append):
            assert int(lock.contents_if_held(lock.PATH)) == os.getpid()
    assert told == [f"another inhw (process {os.getpid()})"]
    assert lock.contents_if_held(lock.PATH) is None
