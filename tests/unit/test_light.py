"""What `light` defines must behave as the standard library's does, and a check must load no more than it needs."""

import copy
import dataclasses
import importlib
import pkgutil
import re
import subprocess
import sys
from dataclasses import FrozenInstanceError, asdict, field, replace
from functools import cached_property
from pathlib import Path

import msgspec
import pytest

from light import record, regex
from light.regexes import Deferred


@pytest.fixture(params=[record, dataclasses.dataclass(frozen=True)], ids=["record", "dataclass"])
def classes(request):
    @request.param
    class Port:
        name: str
        mtu: int = 1500
        note: str = field(default="", compare=False, repr=False)

        @cached_property
        def upper(self):
            return self.name.upper()

    @request.param
    class Bond(Port):
        members: list = field(default_factory=list)

    return Port, Bond


def test_fields_come_by_position_name_or_default(classes):
    _, bond = classes
    one, other = bond(mtu=9000, name="b"), bond("b", 9000)
    assert list(vars(one).items()) == [("name", "b"), ("mtu", 9000), ("note", ""), ("members", [])]
    assert one == other and one.members is not other.members
    assert repr(one).endswith(".Bond(name='b', mtu=9000, members=[])")


@pytest.mark.parametrize(
    ("listed", "named"), [((), {}), (("a", 1, "", 4), {}), (("a",), {"name": "b"}), (("a",), {"mut": 1})]
)
def test_missing_surplus_repeated_and_unknown_arguments_are_refused(classes, listed, named):
    with pytest.raises(TypeError):
        classes[0](*listed, **named)


def test_values_are_frozen_and_compare_by_class_and_fields(classes):
    port, bond = classes
    first = port("a", note="first")
    assert first.upper == "A"
    assert len({first, port("a"), port("a", 9000)}) == 2
    assert first != bond("a") and first != ("a", 1500)
    with pytest.raises(FrozenInstanceError):
        first.mtu = 9000
    with pytest.raises(FrozenInstanceError):
        del first.name


def test_the_tools_for_dataclasses_take_it(classes):
    _, bond = classes
    value = replace(bond("b"), members=["p0"])
    assert asdict(value) == {"name": "b", "mtu": 1500, "note": "", "members": ["p0"]}
    assert msgspec.json.decode(msgspec.json.encode(value), type=bond) == copy.deepcopy(value) == value
    assert msgspec.json.decode(b'{"name": "b"}', type=bond) == bond("b")


def test_an_expression_is_compiled_with_its_flags_when_it_is_used():
    broken = regex("(")
    assert regex("^pf([0-9])", re.M).findall("pf0\npf1") == ["0", "1"]
    with pytest.raises(re.error):
        broken.match("")


def test_every_deferred_expression_compiles():
    packages = map(importlib.import_module, ("offload_checks", "ovs_flows", "switchdev"))
    names = [each.name for top in packages for each in pkgutil.walk_packages(top.__path__, f"{top.__name__}.")]
    modules = (importlib.import_module(name) for name in names if not name.endswith("libnative"))
    found = [each for module in modules for each in vars(module).values() if isinstance(each, Deferred)]
    assert len([each.groups for each in found]) > 50


def test_a_check_loads_nothing_that_only_other_work_needs():
    modules = "sys, agent.cli, agent.commands.check, agent.options.ovn, agent.reports.check, offload_checks.check"
    command = [sys.executable, "-c", f"import {modules}; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split())
    assert "offload_checks.collect.scan" in loaded
    assert not loaded & {"rich", "pyroute2", "ssl", "logging", "store.config", "offload_checks.datapath"}
