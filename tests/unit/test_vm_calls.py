"""The service's calls to libvirt, when a QEMU hangs or refuses."""

import contextlib
import json
import threading
from types import SimpleNamespace

import pytest

from libvirt_hooks import domain_calls
from libvirt_hooks.connection import Connection
from libvirt_hooks.domain import Definition
from libvirt_hooks.errors import VmError
from libvirt_hooks.interfaces import Domain, Job


class Libvirt:
    """The QEMU of `hung` answers only once `revived` is set."""

    def __init__(self):
        self.active, self.asked, self.silence = ["hung", "well"], [], 0
        self.revived, self.woken = threading.Event(), threading.Event()

    def outlines(self):
        return {
            name: Domain(Definition(name, name, enabled=("mac",)), 1, job=Job(), answering=False)
            for name in self.active
        }

    def silent_seconds(self, uuid):
        return self.silence if uuid == "hung" else 0

    def domain(self, uuid):
        self.asked.append(uuid)
        return Domain(Definition(uuid, uuid), 1)

    def attach(self, uuid, _device):
        self.asked.append(uuid)
        assert uuid != "hung" or self.revived.wait(60)
        raise VmError(f"no slot in {uuid}")


@pytest.fixture
def libvirt():
    return Libvirt()


@pytest.fixture
def calls(libvirt):
    return domain_calls.DomainCalls(libvirt, libvirt.woken.set)


def answering(calls):
    return {uuid: domain.answering for uuid, domain in calls.domains().items()}


def test_a_hotplug_that_hangs_holds_up_only_its_domain_and_its_failure_is_told_later(libvirt, calls, monkeypatch):
    monkeypatch.setattr(domain_calls, "CHANGE_SECONDS", 0)
    calls.domains()
    calls.attach("hung", "vf")
    libvirt.active.remove("hung")  # stopping it does not end the call
    assert answering(calls) == {"hung": False, "well": True}
    libvirt.active.append("hung")
    libvirt.revived.set()
    assert libvirt.woken.wait(60)
    assert answering(calls) == {"hung": True, "well": True}
    libvirt.asked.clear()
    with pytest.raises(VmError, match="no slot in hung"):
        calls.attach("hung", "vf")
    assert libvirt.asked == []


def test_a_prompt_failure_is_raised_at_once(calls, monkeypatch):
    monkeypatch.setattr(domain_calls, "CHANGE_SECONDS", 60)
    with pytest.raises(VmError, match="no slot in well"):
        calls.attach("well", "vf")


def test_a_qemu_that_owes_someone_else_an_answer_is_not_asked_and_is_logged_once(libvirt, calls, caplog):
    libvirt.silence = 11
    assert answering(calls) == answering(calls) == {"hung": False, "well": True}
    assert (libvirt.asked, len(caplog.records)) == (["well", "well"], 1)


@pytest.mark.parametrize(
    ("answer", "accepted"),
    [
        ({"return": {"guest-features": {"dev-features": ["VIRTIO_NET_F_STANDBY: Device acting as standby"]}}}, True),
        ({"return": {"guest-features": {"dev-features": []}}}, False),
        ({"error": {"class": "CommandNotFound", "desc": "The command has not been found"}}, None),
    ],
)
def test_an_error_from_qemu_is_not_a_refusal_by_the_guest(answer, accepted):
    qemu = SimpleNamespace(qemuMonitorCommand=lambda *_: json.dumps(answer))
    connection = SimpleNamespace(_qemu=qemu, _domain=lambda *_: contextlib.nullcontext())
    assert Connection.accepted_failover(connection, "uuid", "ua-standby") is accepted
