"""`apply --confirm-within`, `confirm` and `plan --exit-code` on the simulated host, with the timer in a thread."""

import contextlib
import itertools
import json
import os
import signal
import threading
from dataclasses import replace

import pytest

from agent.bringup import change, checkpoint, confirmation
from agent.bringup.repair import repair
from agent.cli import run
from agent.daemon import rollback_timer
from store import lock
from store.config import parse
from store.errors import LockBusy
from tests.unit.simulated_host import Killed, SimulatedHost
from tests.unit.test_bringup import BONDED, CONFIGS, PLAIN, host_with

MORE = PLAIN.replace("vfs = 2", "vfs = 3\nmtu = 1600")


class Rig:
    def __init__(self, monkeypatch, directory):
        self.host, self.config, self.stopped = host_with(PLAIN), directory / "config.toml", threading.Event()
        self.timers = []
        reader, self.keyboard = os.pipe()
        monkeypatch.setattr(confirmation, "STDIN", reader)
        monkeypatch.setattr(confirmation, "_start_timer", self.start_timer)
        monkeypatch.setattr(change, "Machine", lambda: self.host)
        for module in (confirmation, rollback_timer):
            monkeypatch.setattr(module, "POLL_SECONDS", 0.001)

    def start_timer(self):
        self.timers.append(threading.Thread(target=rollback_timer.watch, args=(os.getpid(), self.host, self.stopped)))
        self.timers[-1].start()

    def finish(self):
        self.stopped.set()
        for timer in self.timers:
            timer.join()

    def run(self, command, config=MORE, typed=""):
        self.config.write_text(config)
        os.write(self.keyboard, typed.encode())
        return run([*command.split(), "--config", str(self.config)])


@pytest.fixture
def rig(monkeypatch, tmp_path):
    monkeypatch.setattr(lock, "PATH", tmp_path / "lock")
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("os.fsync", lambda _: None)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGTTIN)}
    yield (rig := Rig(monkeypatch, tmp_path))
    rig.finish()
    os.close(confirmation.STDIN)
    with contextlib.suppress(OSError):
        os.close(rig.keyboard)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def abandoned(rig, monkeypatch):
    """A change whose command has died while it waited."""

    def die(_):
        raise Killed

    monkeypatch.setattr(confirmation, "await_verdict", die)
    with pytest.raises(Killed):
        rig.run("apply --confirm-within 600")
    return rig


def test_plan_exits_with_1_for_steps_only_if_asked_to(rig):
    assert [rig.run("plan"), rig.run("plan --exit-code"), rig.run("plan --exit-code", PLAIN)] == [0, 1, 0]


def test_only_yes_keeps_the_change(rig, capsys):
    assert rig.run("apply --confirm-within 600 --json", typed="\nmaybe\n YES \n") == 0
    rig.finish()
    out, err = capsys.readouterr()
    assert (json.loads(out)["confirmed"], err.count("type yes or no"), rig.host.plan(MORE)) == (True, 2, [])


def test_the_end_of_input_is_no_answer_and_the_time_runs_out(rig, capsys):
    before = rig.host.snapshot()
    rig.config.write_text(MORE)
    os.close(rig.keyboard)
    assert run(["apply", "--confirm-within", "1", "--config", str(rig.config)]) == 1
    rig.finish()
    assert rig.host.world == before
    err = capsys.readouterr().err
    assert "it was not confirmed within 1 s" in err
    assert err.endswith("rolled back: the host is as it was.\n")


@pytest.mark.parametrize("old", [False, True], ids=["6.1", "5.10"])
@pytest.mark.parametrize(
    ("first", "second"), [each for each in itertools.permutations(range(len(CONFIGS)), 2) if each[1]][::3]
)
def test_a_whole_change_is_rolled_back_with_its_journal(rig, first, second, old):
    rig.host = host = host_with(CONFIGS[first], old=old)
    before = host.snapshot()
    assert rig.run("apply --confirm-within 600", CONFIGS[second], typed="no\n") == 1
    rig.finish()
    assert host.world == before
    assert [text for text in checkpoint.load().not_restored if "next restart" not in text] == []
    host.apply("")
    assert host.world == SimulatedHost(old).world


@pytest.mark.parametrize("step", range(1, 30, 3))
def test_a_command_that_dies_among_its_steps_is_rolled_back_at_once(rig, step):
    before, rig.host.kill_at = rig.host.snapshot(), step
    with pytest.raises(Killed):
        rig.run("apply --confirm-within 600", BONDED)
    rig.timers[0].join()
    assert (rig.host.world, checkpoint.load().not_restored) == (before, ())


def test_a_failed_change_asks_nothing_and_leaves_nothing_pending(rig, capsys):
    before, rig.host.fail_at = rig.host.snapshot(), 3
    assert rig.run("apply --confirm-within 600") == 1
    rig.timers[0].join()
    assert (rig.host.world, checkpoint.load()) == (before, None)
    assert "type yes" not in capsys.readouterr().err


def test_without_steps_there_is_nothing_to_confirm(rig, capsys):
    assert (rig.run("apply --confirm-within 600", PLAIN), rig.timers, rig.run("confirm")) == (0, [], 1)
    assert capsys.readouterr() == ("Nothing to do.\n", "inhw: no change is waiting to be confirmed.\n")


def test_a_change_can_be_confirmed_after_its_command_has_died(abandoned):
    assert abandoned.run("confirm") == 0
    abandoned.finish()
    assert (abandoned.host.plan(MORE), abandoned.run("apply", PLAIN)) == ([], 0)


def test_no_other_change_is_made_meanwhile(abandoned, capsys):
    assert (abandoned.run("apply", PLAIN), abandoned.run("reset"), abandoned.host.plan(MORE)) == (1, 1, [])
    assert "neither confirmed nor rolled back" in capsys.readouterr().err


def test_the_service_repairs_nothing_meanwhile_even_while_the_timer_is_dead(rig, monkeypatch):
    monkeypatch.setattr(confirmation, "_start_timer", lambda: None)
    monkeypatch.setattr(confirmation, "await_verdict", lambda _: checkpoint.load())
    rig.run("apply --confirm-within 600")
    rig.host.world.devices["p0"].tc = False
    before = rig.host.snapshot()
    for config in (PLAIN, MORE):
        with pytest.raises(LockBusy):
            repair(parse(config), lambda _: True, rig.host)
    assert (rig.host.world, checkpoint.load().phase) == (before, "waiting")
    assert rig.run("confirm") == 0
    assert [step.kind for step in repair(parse(MORE), lambda _: True, rig.host).done] == ["tc-offload"]


@pytest.mark.parametrize("released", [False, True], ids=["today's journal", "0.1.0's journal"])
def test_the_service_does_not_bring_back_what_was_rolled_back(rig, released):
    if released:
        rig.host.save(replace(rig.host.observe(True).journal, applied_values=None))
    tunnel = PLAIN + '[[tunnel]]\nname = "new0"\ntype = "gre"\nbridge = "br0"\nremote_ip = "198.51.100.7"\n'
    assert rig.run("apply --confirm-within 600", tunnel, typed="no\n") == 1
    rig.finish()
    result = repair(parse(tunnel), lambda _: True, rig.host)
    assert (result.done, [why for _, why in result.survey.steps]) == ([], ["not-applied"])


def test_a_late_confirmation_tells_of_the_rollback(abandoned, capsys):
    abandoned.finish()
    assert (abandoned.run("confirm"), abandoned.host.plan(PLAIN)) == (1, [])
    assert "too late" in (err := capsys.readouterr().err)
    assert "restored: p0: set the MTU to 1500 (from 1600)" in err


def test_a_rollback_gives_a_device_its_addresses_in_their_order(rig):
    rig.host = host_with(BONDED)
    rig.host.world.devices["bond0"].addresses.add("198.51.100.150/24")
    rig.run("apply --force --confirm-within 600", BONDED.replace("802.3ad", "balance-xor"), typed="n\n")
    rig.finish()
    added = [each.key.item for each in checkpoint.load().restored if each.key.kind == "address" and each.step.after]
    assert added == ["198.51.100.1/24", "198.51.100.150/24"]


def test_a_port_that_a_rollback_removes_loses_its_filters(rig):
    rig.run("apply --confirm-within 600", PLAIN.replace("vfs = 2", 'vfs = 2\nuplink_bridge = "br0"'), typed="n\n")
    assert "tc-sweep" in rig.host.writes


def test_without_a_timer_nothing_is_changed(monkeypatch, tmp_path, capsys):
    host = host_with(PLAIN)
    (config := tmp_path / "config.toml").write_text(MORE)
    monkeypatch.setattr(lock, "PATH", tmp_path / "lock")
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(change, "Machine", lambda: host)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (run(["apply", "--confirm-within", "5", "--config", str(config)]), host.writes) == (1, [])
    assert "systemd-run could not start the rollback timer" in capsys.readouterr().err
