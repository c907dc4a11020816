"""Which drift the service repairs, on a host that is a set of pending steps."""

from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, get_args

import pytest

from agent.bringup.repair import Repair, Survey
from agent.bringup.restraints import Restraint
from agent.daemon import repairs
from agent.daemon.settings import Settings
from agent.daemon.state import SharedState, State
from ovs_flows.errors import OvsUnavailable
from store.errors import ConfigError, LockBusy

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
        self.restraints, self.misfit, self.claims, self.told = {}, None, set(), None
        self.configure(CONFIG)

    def configure(self, text):
        self.path.write_text(text)
        self.shared = SharedState(State(10))
        self.look = repairs.Repairer(self.shared, Settings(self.path))

    def survey(self, config=None, claimed=frozenset()):
        steps = [(step, "disruptive" if step.disruptive else self.restraints.get(step)) for step in self.steps]
        return Survey(steps, self.misfit, claimed | self.claims)

    def repair(self, config, allowed, claimed):
        if self.error:
            raise self.error
        self.told = claimed
        tried = [step for step, why in self.survey().steps if step.kind == "port" and not why and allowed(step)]
        if self.refusal:
            return Repair([], [(step, self.refusal) for step in tried], self.survey())
        self.steps -= set(tried)
        return Repair(tried, [], self.survey())

    def waiting(self):
        return {step.kind: step.state for step in self.shared.state.drift.get(self.now)}


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path / "config.toml")
    monkeypatch.setattr(repairs, "find_drift", host.survey)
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
    assert host.look() == repairs.QUIET_SECONDS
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


@pytest.mark.parametrize("restraint", get_args(Restraint)[1:])
def test_a_step_that_is_left_alone_is_logged_once_and_takes_no_lock(host, caplog, restraint):
    host.steps, host.restraints, host.error = {PORT}, {PORT: restraint}, AssertionError("it went for the lock")
    assert [host.look(), host.look()] == [repairs.QUIET_SECONDS] * 2
    assert host.waiting() == {"port": restraint}
    assert (caplog.text.count(repairs.ADVICE[restraint]), host.shared.state.problems(0)) == (1, [])


def test_an_entry_that_does_not_fit_is_reported_while_the_rest_is_repaired(host):
    host.steps, host.misfit = {PORT}, ConfigError(["nic[1].device: no such device"])
    host.look()
    assert (host.steps, host.shared.state.problems(0)) == (set(), ["drift: nic[1].device: no such device"])
    assert host.shared.state.drift.get(0) is None


def test_it_remembers_an_orchestrators_ports_from_one_look_to_the_next(host):
    host.claims = {"vf1"}
    host.look()
    host.steps, host.claims = {PORT}, set()
    host.look()
    assert host.told == {"vf1"}


def test_the_manual_explains_every_state():
    manual = (Path(__file__).parents[2] / "docs/service.md").read_text()
    assert [state for state in get_args(Restraint) if f"| `{state}` |" not in manual] == []
