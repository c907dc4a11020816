"""The tutorial shows what the commands print. INHW_REWRITE=1 writes their output into the page."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from agent.cli import run
from offload_checks.model.sample import Counters
from store import lock
from tests.unit import doctor_hosts as make
from tests.unit.simulated_host import SimulatedHost

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/tutorial.md"
SESSION = re.compile(r"(```console\n\$ (?:sudo )?inhw (.*?)\n).*?(?=```)", re.S)


def inventory(host):
    """What a real card has and bring-up never reads, the simulated one lacks."""
    found = host.observe(True).inventory
    links = tuple(replace(link, carrier=link.up) for link in found.links)
    return replace(found, links=links, nics=tuple(replace(nic, iommu_group=7) for nic in found.nics))


def samples(host):
    switch = replace(host.observe(True).switch, version="3.5.3")
    idle = make.host(make.healthy(), inventory=inventory(host), switch=switch, qdiscs={}, datapath_ports=(), routes={})
    idle = replace(idle, flows=[], counters=Counters(2))
    return make.earlier(idle), idle


@pytest.fixture
def config(monkeypatch, tmp_path):
    """Puts a simulated host behind the commands, and gives the path at which they look for the config."""
    host = SimulatedHost()
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(lock, "PATH", tmp_path / "lock")
    for name, value in {
        "os.geteuid": lambda: 0,
        "signal.signal": lambda *_: None,
        "agent.options.shared.DEFAULT_CONFIG": tmp_path / "config.toml",
        "agent.bringup.change.Machine": lambda: host,
        "offload_checks.check.take_samples": lambda *_, **__: samples(host),
        "offload_checks.collect.extack.sweep": lambda: None,
        "offload_checks.collect.sources.cards.is_installed": lambda _: False,
        "switchdev.devlink.read_health": dict,
        "switchdev.inventory.observe": lambda: inventory(host),
        "switchdev.usage.users": lambda *_: {},
        "ovs_flows.database.read_switch": lambda: samples(host)[1].host.switch,
        "ovs_flows.appctl.call": lambda _: "",
    }.items():
        monkeypatch.setattr(name, value)
    return tmp_path / "config.toml"


def test_the_tutorial_shows_real_output(config, capsys):
    text, statuses = PAGE.read_text(), {}

    def printed(session):
        if session[2] == "plan":
            config.write_text(re.search(r"```toml\n(.*?)```", text, re.S)[1])
        if session[2] == "apply":  # the page shows the second run
            assert run(["apply"]) == 0
            capsys.readouterr()
        statuses[session[2].split()[0]] = run(session[2].split())
        return session[1] + "".join(capsys.readouterr())

    current = SESSION.sub(printed, text)
    assert statuses == {"explain": 1, "check": 1, "doctor": 1, "plan": 0, "apply": 0, "status": 0}
    if os.environ.get("INHW_REWRITE"):
        PAGE.write_text(current)
    assert PAGE.read_text() == current
