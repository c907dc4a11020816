"""The service's sockets, each against a peer that the test sets up."""

import contextlib
import functools
import gzip
import http.client
import json
import os
import selectors
import socket
import ssl
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.console.exits import Exit, Failure
from agent.daemon import events
from agent.daemon import server as serving
from agent.daemon.notify import Notifier
from agent.daemon.server import MetricsServer, load_tls
from switchdev.netlink import attribute


@pytest.fixture
def server():
    server = MetricsServer("127.0.0.1", 0, None, lambda: b"inhw_up 1\n", list)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def trust(server, tmp_path):
    """Turn TLS on, as a reload does, and give a client's context."""
    pem = tmp_path / "tls.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", tmp_path / "key", "-out", pem], check=True, capture_output=True)
    server.tls = load_tls(pem, tmp_path / "key")
    return ssl.create_default_context(cafile=pem)


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:

        def connect(sent):
            client = stack.enter_context(socket.create_connection(server.server_address, timeout=5))
            client.sendall(sent)
            return client

        yield connect


def get(server, path, trust=None, **headers):
    kind = functools.partial(http.client.HTTPSConnection, context=trust) if trust else http.client.HTTPConnection
    # Less than the server's own timeout, which would also get rid of slow clients.
    with contextlib.closing(kind(*server.server_address, timeout=serving.CLIENT_TIMEOUT - 1)) as connection:
        connection.request("GET", path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read()


def was_dropped(client):
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


def test_endpoints(server):
    assert get(server, "/metrics?x=1") == (200, b"inhw_up 1\n")
    assert gzip.decompress(get(server, "/metrics", **{"Accept-Encoding": "gzip"})[1]) == b"inhw_up 1\n"
    assert get(server, "/healthz") == (200, b"ok\n")
    assert get(server, "/")[0] == 404
    server.problems = lambda: ["tc: stale"]
    assert get(server, "/healthz") == (503, b"tc: stale\n")


@pytest.mark.parametrize("sent", [b"", b"GET /metrics HTTP/1.0\r\nx"])
@pytest.mark.parametrize("count", [32, 400])
def test_slow_clients_shut_out_no_scrape_and_use_up_nothing(server, connect, sent, count):
    threads, descriptors, rendered = threading.active_count(), len(os.listdir("/proc/self/fd")), []
    server.metrics = lambda: rendered.append(1) or b"inhw_up 1\n"
    slow = [connect(sent) for _ in range(count)]
    assert get(server, "/metrics") == (200, b"inhw_up 1\n")
    assert get(server, "/healthz")[0] == 200
    assert all(map(was_dropped, slow[: -serving.MAX_CLIENTS]))
    assert len(os.listdir("/proc/self/fd")) - descriptors - count <= serving.MAX_CLIENTS
    assert threading.active_count() - threads < serving.MAX_CLIENTS + 32  # some may be ending
    assert len(rendered) == 1


def test_clients_that_never_read_shut_out_no_scrape(server, connect, monkeypatch):
    monkeypatch.setattr(serving, "MAX_CLIENTS", 2)
    more_than_a_socket_holds = bytes(16 << 20)
    server.metrics = lambda: more_than_a_socket_holds
    for _ in range(4):
        connect(b"GET /metrics HTTP/1.0\r\n\r\n")
    assert get(server, "/healthz")[0] == 200


def test_stalled_handshakes_shut_out_no_scrape(server, trust, connect, monkeypatch, capsys):
    monkeypatch.setattr(serving, "MAX_CLIENTS", 8)
    assert was_dropped(connect(b"GET /metrics HTTP/1.0\r\n\r\n"))
    slow = [connect(b"\x16\x03\x01") for _ in range(20)]
    assert get(server, "/metrics", trust) == (200, b"inhw_up 1\n")
    slow[0].recv(100)  # OpenSSL may say goodbye
    assert was_dropped(slow[0])
    assert not capsys.readouterr().err


def test_a_scrape_that_waits_for_us_keeps_its_place(server, connect, monkeypatch):
    monkeypatch.setattr(serving, "MAX_CLIENTS", 2)
    begun, finish = threading.Event(), threading.Event()
    server.metrics = lambda: begun.set() or (finish.wait(10) and b"inhw_up 1\n")
    with ThreadPoolExecutor() as pool:
        scrape = pool.submit(get, server, "/metrics")
        assert begun.wait(10)
        slow = [connect(b"") for _ in range(2)]
        assert was_dropped(slow[0])
        finish.set()
        assert scrape.result() == (200, b"inhw_up 1\n")


def test_a_request_has_a_size_limit(server, connect):
    assert get(server, "/healthz", Cookie="x" * 16000)[0] == 200
    assert was_dropped(connect(b"GET /healthz HTTP/1.0\r\n" + b"Cookie: %16000d\r\n" % 1 * 3 + b"\r\n"))


def test_a_port_in_use_is_one_clear_message(server):
    with pytest.raises(
        Failure, match=r"cannot listen on 127.0.0.1:\d+: Address already in use.*metrics.listen"
    ) as info:
        MetricsServer(*server.server_address, None, bytes, list)
    assert info.value.status == Exit.USAGE


def test_bad_tls_files_are_named(tmp_path):
    junk = tmp_path / "junk.pem"
    junk.write_text("not PEM")
    with pytest.raises(Failure, match=r"metrics.tls_key: cannot read .*absent: No such file"):
        load_tls(junk, tmp_path / "absent")
    with pytest.raises(Failure, match=r"junk.pem could not be loaded. Give a PEM certificate"):
        load_tls(junk, junk)


def test_systemd_gets_one_field_a_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("notify")
        Notifier({"NOTIFY_SOCKET": "notify"}).send(READY=1, STATUS="two\nlines")
        assert manager.recv(100) == b"READY=1\nSTATUS=two lines"


def test_only_our_own_watchdog_counts():
    assert Notifier({"WATCHDOG_USEC": "60000000", "WATCHDOG_PID": str(os.getpid())}).watchdog == 60
    assert Notifier({"WATCHDOG_USEC": "60000000", "WATCHDOG_PID": str(os.getpid() + 1)}).watchdog is None
    assert Notifier({}).watchdog is None


def link_event(index, kind=None, master=None, message=16, family=0):
    info = b"".join(attribute(key, f"{name}\0".encode()) for key, name in ((1, kind), (4, master)) if name)
    body = struct.pack("=B3xi8x", family, index) + attribute(10, struct.pack("=I", 3)) * bool(master)
    body += attribute(18, info) if info else b""
    return struct.pack("=IH10x", 16 + len(body), message) + body


def test_only_the_events_of_a_container_device_outside_ovs_are_passed_over():
    is_news = events.LinkNews()
    address = link_event(7, message=20, family=socket.AF_INET6)
    story = [
        (address, True),  # of a device that has had no event yet
        (link_event(7, "veth"), False),
        (address, False),
        (link_event(7, "veth", "bridge"), False),
        (link_event(7, family=socket.AF_BRIDGE), False),
        (link_event(7, "veth", "openvswitch"), True),
        (address, True),
        (link_event(7, "veth", message=17), False),
        (address, True),
        *((link_event(7, "veth", message=message), False) for message in (16, 16, 17)),
        (link_event(7, "vlan"), True),  # its index is free again
        *((link_event(8, kind), True) for kind in (None, "bond", "vlan", "tun", "openvswitch", "vxlan")),
        (link_event(7, "veth") + link_event(8), True),
        (b"short", True),
    ]
    assert [is_news(event) for event, _ in story] == [wanted for _, wanted in story]


def test_after_events_that_are_no_news_the_next_wait_for_the_tick_and_none_is_lost():
    ours, kernel = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    changes = []
    with selectors.DefaultSelector() as selector, ours, kernel:

        def deliver(*sent):
            for event in sent:
                kernel.send(event)
            while ready := selector.select(0):
                ready[0][0].data()
            return len(changes)

        subscription = events.Subscription(selector, lambda: ours, lambda: changes.append(1), b"news".__eq__)
        subscription.keep_open()
        assert [deliver(), deliver(b"news"), deliver(b"veth", b"veth"), deliver(b"veth", b"news")] == [1, 2, 2, 2]
        subscription.keep_open()
        assert [deliver(), deliver(b"veth")] == [3, 3]
        subscription.close()
        assert ours.fileno() == -1


def test_the_database_subscription_outlives_its_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = []
    with selectors.DefaultSelector() as selector, socket.socket(socket.AF_UNIX) as database:

        def deliver():
            for key, _ in selector.select(10):
                key.data()

        subscription = events.Subscription(
            selector, lambda: events.subscribe_to_database("db.sock"), lambda: changes.append(1)
        )
        subscription.keep_open()
        assert not changes
        database.bind("db.sock")
        database.listen()
        for _ in range(2):
            changes.clear()
            subscription.keep_open()
            with database.accept()[0] as client:
                assert json.loads(client.recv(4096))["method"] == "monitor"
                client.sendall(b'{"method": "update"}')
                deliver()
                assert len(changes) == 2
            deliver()
            assert not selector.get_map()
