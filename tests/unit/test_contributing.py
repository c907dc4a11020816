"""The examples in CONTRIBUTING.md work, and the guides to the source name only files that exist."""

import re
import sys
from pathlib import Path

import pytest

from switchdev import drivers
from switchdev.drivers.default import Reading
from switchdev.model import LinkStatistics, Nic
from tests.unit.simulated_host import SimulatedHost
from tests.unit.test_bringup import PLAIN

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "CONTRIBUTING.md").read_text()
EXAMPLES = re.findall(r"```\w+\n# (in|as in|new:) (\S+)\n(.*?)```", GUIDE, re.S)
QUOTED = {path: code for where, path, code in EXAMPLES if where != "new:"}


def test_every_example_names_its_file():
    assert len(EXAMPLES) == GUIDE.count("```") / 2 == len(QUOTED) + 1


@pytest.mark.parametrize("path", QUOTED)
def test_an_example_is_code_that_the_suite_runs(path):
    assert QUOTED[path] in (ROOT / path).read_text()


@pytest.fixture
def acme(monkeypatch, tmp_path):
    [code] = (code for where, _, code in EXAMPLES if where == "new:")
    (tmp_path / "acme.py").write_text(code)
    monkeypatch.setattr(drivers, "__path__", [*drivers.__path__, str(tmp_path)])
    drivers.all_drivers.cache_clear()
    yield drivers.driver_of(Nic("0000:03:00.0", driver="acme"))
    drivers.all_drivers.cache_clear()
    del sys.modules["switchdev.drivers.acme"]


def test_the_example_driver_changes_the_order_of_steps_and_the_counters(acme):
    def order(driver):
        return [
            step.kind for step in SimulatedHost(driver=driver).plan(PLAIN) if step.kind in ("vf-count", "eswitch-mode")
        ]

    assert order("acme") == order("unknown")[::-1] == ["eswitch-mode", "vf-count"]
    link = LinkStatistics(5, 6, 7, 8)
    assert acme.count(Reading(False, link, None, {})) == (None, link)


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_every_file_that_a_guide_names_exists(page):
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / page).read_text())
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / path).exists()] == []
