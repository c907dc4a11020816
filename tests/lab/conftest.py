"""Fixtures that give a test module its own fresh hypervisors. See docs/lab.md."""

import contextlib
import os

import pytest

from tests.lab.labkit import kernels, openvswitch
from tests.lab.labkit.lab import Lab, prepare
from tests.lab.labkit.root import CURRENT
from tests.lab.labkit.turns import turn

pytest.register_assert_rewrite("tests.lab.vm_checks")


class Labs:
    """Holds our turn from the first lab to the end of the run, and keeps at most one lab alive."""

    def __init__(self, session):
        self._session = session
        self._current = None

    def take_turn(self, kernel=kernels.DEFAULT, ovs=openvswitch.DEFAULT, debian=CURRENT):
        if os.geteuid():
            pytest.fail("The lab needs root. Use `make test-lab`.", pytrace=False)
        prepare(kernel, ovs, debian)
        self._session.enter_context(turn())

    @contextlib.contextmanager
    def start(self, hosts=1, kernel=kernels.DEFAULT, ovs=openvswitch.DEFAULT, debian=CURRENT, **card):
        self.stop()
        self.take_turn(kernel, ovs, debian)
        self._current = lab = Lab(hosts, kernel, ovs=ovs, debian=debian, **card)
        yield lab.hosts
        if self._current is lab:
            self.stop()

    def check_kernels(self):
        if self._current and (faults := self._current.new_kernel_faults()):
            pytest.fail(faults, pytrace=False)

    def stop(self):
        try:
            self.check_kernels()
        finally:
            if self._current:
                self._current.stop()
            self._current = None


def pytest_collection_modifyitems(items):
    """Modules that need the lean kernel go last, since it may still be compiling."""
    late = {item.path for item in items if "lean" in item.fixturenames or item.get_closest_marker("lean_kernel")}
    items.sort(key=lambda item: item.path in late)


@pytest.fixture(scope="session")
def labs():
    with contextlib.ExitStack() as session:
        labs = Labs(session)
        session.callback(labs.stop)
        yield labs


@pytest.fixture(autouse=True)
def no_kernel_fault(labs):
    yield
    labs.check_kernels()


@pytest.fixture(scope="module")
def hv(labs):
    """One hypervisor on Debian 12's kernel, 6.1."""
    with labs.start() as hosts:
        yield hosts[0]


@pytest.fixture(scope="module")
def pair(labs):
    """Two hypervisors, each port cabled to the same port of the other."""
    with labs.start(hosts=2) as hosts:
        yield tuple(hosts)


@pytest.fixture(scope="module")
def lean(labs):
    """One hypervisor on our own kernel, where OVS can offload recirculation and conntrack."""
    with labs.start(kernel="lean") as hosts:
        yield hosts[0]


@pytest.fixture
def rig(booted, request):
    """The module's `booted` hosts with VMs, whose state is printed when a test fails."""
    failures = request.session.testsfailed
    yield booted
    if request.session.testsfailed > failures:
        print(booted.diagnostics())
