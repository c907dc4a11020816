"""Which drift the service repairs, on a host that is a set of pending steps."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest

from agent.daemon import repairs
from agent.daemon.settings import Settings
from agent.daemon.state import SharedState, State
from ovs_flows.errors import OvsUnavailable
from store.errors import LockBusy

CONFIG = '[[bridge]]\nname = "br0"\n'


class Step(NamedTuple):
    kind: str
    target: str
    disruptive: bool = False
    description: str = "a step"


PORT, MODE = Step("port", "vf0"), Step("mode", "pf0", disruptive=True)


class Host:
    def __init__(self, path):
        self.path, self.steps, self.now, self.refusal, self.error = path, set(), 0, None, None
        self.configure(CONFIG)

    def configure(self, text):
        self.path.write_text(text)
        self.shared = SharedState(State(10))
        self.look = repairs.Repairer(self.shared, Settings(self.path))

    def repair(self, config, allowed):
        if self.error:
            raise self.error
        tried = [step for step in self.steps if step.kind == "port" and allowed(step)]
        left = list(self.steps - set(tried))
        if self.refusal:
            return SimpleNamespace(done=[], failed=[(step, self.refusal) for step in tried], left=list(self.steps))
        self.steps = set(left)
        return SimpleNamespace(done=tried, failed=[], left=left)

    def waiting(self):
        return {step.kind: step.state for step in self.shared.state.drift.get(self.now)}


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path / "config.toml")
    monkeypatch.setattr(repairs, "find_drift", lambda config: list(host.steps))
    monkeypatch.setattr(repairs, "repair", host.repair)
    monkeypatch.setattr(repairs, "time", SimpleNamespace(monotonic=lambda: host.now))
    return host


def test_a_disruptive_step_is_logged_once_and_left(host, caplog):
    host.steps = {PORT, MODE}
    host.look()
    host.look()
    assert host.steps == {MODE}
    assert host.waiting() == {"mode": "disruptive"}
    assert caplog.text.count("left to `inhw apply`") == 1


def test_a_step_that_the_planner_passes_over_is_not_retried_in_a_loop(host):
    host.steps = {Step("vfs", "pf0")}
    assert host.look() == repairs.PERIOD
    assert host.waiting() == {"vfs": "needs-apply"}


def test_it_backs_off_and_tries_again_later(host):
    for _ in range(4):
        host.steps = {PORT}
        due = host.look()
    assert (host.waiting(), due, host.shared.state.repairs_done) == ({"port": "backed-off"}, 30, 3)
    host.now += due
    host.look()
    assert not host.steps


def test_a_failing_repair_backs_off_too(host):
    host.steps, host.refusal = {PORT}, "no"
    host.look()
    assert host.waiting() == {"port": "failed"}
    for _ in range(2):
        host.look()
    assert (host.waiting(), host.shared.state.repairs_failed) == ({"port": "backed-off"}, 3)


def test_it_waits_for_another_inhw_process(host):
    host.steps, host.error = {PORT}, LockBusy("busy")
    assert host.look() == repairs.RETRY
    assert host.waiting() == {"port": "pending"}


def test_a_failure_shows_in_the_source(host):
    host.steps, host.error = {PORT}, OvsUnavailable("ovsdb-server is not running")
    host.look()
    assert host.shared.state.problems(0) == ["drift: ovsdb-server is not running"]


def test_repair_can_be_turned_off(host):
    host.configure(CONFIG + "[metrics]\nrepair = false\n")
    host.steps = {PORT}
    host.look()
    assert host.waiting() == {"port": "repair-off"}


@pytest.mark.parametrize(
    ("edited", "waiting"),
    [('[[bridge]]\nname = "br1"\n', {"port": "config-changed"}), (CONFIG + "[metrics]\ninterval = 5\n", {}), ("[", {})],
)
def test_the_old_config_never_undoes_a_newer_file(host, edited, waiting):
    host.path.write_text(edited)
    host.steps = {PORT}
    host.look()
    assert host.waiting() == waiting
