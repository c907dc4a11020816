"""Requests and dumps, against a socket that plays the kernel."""

import errno

import pytest

from switchdev import netlink
from switchdev.netlink import HEADER

NEWLINK, GETLINK, GETTFILTER, ERROR, DONE = 16, 18, 46, 2, 3
REQUEST, ACK, INTERRUPTED = 0x1, 0x4, 0x10


def message(kind, body=bytes(4), flags=0):
    return HEADER.pack(HEADER.size + len(body), kind, flags, 1, 0) + body


class Kernel:
    """Answers each request with the next of `dumps`, and acknowledges whatever else asks for that."""

    def __init__(self):
        self.dumps, self.sent, self.reads, self._waiting = iter(()), [], [], []

    def __enter__(self):
        self._waiting = []
        return self

    def __exit__(self, *_):
        pass

    def setsockopt(self, *_):
        pass

    def send(self, data):
        _, kind, flags, _, _ = HEADER.unpack_from(data)
        self.sent.append(kind)
        self._waiting += next(self.dumps) if flags & REQUEST else [message(ERROR)] * bool(flags & ACK)

    def recv(self, size):
        self.reads.append((len(self.sent), size))
        return self._waiting.pop(0)


@pytest.fixture
def kernel(monkeypatch):
    kernel = Kernel()
    monkeypatch.setattr(netlink.socket, "socket", lambda *_: kernel)
    monkeypatch.setattr(netlink.time, "sleep", lambda _: None)
    return kernel


def test_the_size_of_a_dump_is_set_without_a_type_that_selinux_does_not_know(kernel):
    kernel.dumps = iter([[message(DONE)]])
    assert next(netlink.datagrams(netlink.ROUTE, GETTFILTER, b"", capacity=20000)) == message(DONE)
    assert kernel.sent == [GETTFILTER, GETTFILTER]
    assert kernel.reads == [(1, 20000), (2, 20000)]


@pytest.mark.parametrize("marked", [message(NEWLINK, b"torn", INTERRUPTED), message(DONE, flags=INTERRUPTED)])
def test_an_interrupted_dump_is_taken_again(kernel, marked):
    kernel.dumps = iter([[message(NEWLINK, b"old!"), marked], [message(NEWLINK, b"new!"), message(DONE)]])
    assert list(netlink.replies(netlink.ROUTE, GETLINK, b"")) == [b"new!"]


def test_a_dump_that_is_always_interrupted_fails(kernel):
    kernel.dumps = iter(lambda: [message(DONE, flags=INTERRUPTED)], None)
    with pytest.raises(OSError, match="kept changing") as caught:
        netlink.replies(netlink.ROUTE, GETLINK, b"")
    assert caught.value.errno == errno.EAGAIN
