"""The JSON-RPC client, against a scripted server on a socket of the test's own."""

import contextlib
import json
import socket
import threading

import pytest

from ovs_flows import appctl, database
from ovs_flows.errors import OvsError, OvsUnavailable
from ovs_flows.rpc import Connection


@contextlib.contextmanager
def connected(tmp_path, *pieces, timeout=5):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "s"))
        server.listen()
        with Connection("ovsdb-server", tmp_path / "s", timeout) as connection, server.accept()[0] as peer:
            sender = threading.Thread(target=lambda: [peer.sendall(piece) for piece in pieces])
            sender.start()
            yield connection, peer
            sender.join()


def test_a_reply_is_found_among_notifications_and_echoes_however_it_is_cut(tmp_path):
    stream = '{"id":"e","method":"echo","params":[]}{"id":null,"method":"update"}\n{"id":1,"result":"é}{"}'.encode()
    with connected(tmp_path, *(bytes([byte]) for byte in stream)) as (connection, peer):
        assert connection.request("m", []) == "é}{"
        assert connection.notifications() == [{"id": None, "method": "update"}]
        assert b'{"id": "e", "result": [], "error": null}' in peer.recv(999)


@pytest.mark.parametrize("frame", ['{"id":1,"error":null,"result":%s}', '{"result":%s,"id":1,"note":"a\\nb"}'])
def test_a_long_text_comes_in_whole_lines_before_its_end_has_arrived(tmp_path, frame):
    text = "".join(f'{line} é "\\n" \\\n{{}}\n' for line in range(50)) + "last"
    stream = (frame % json.dumps(text, ensure_ascii=False)).encode()
    with connected(tmp_path, stream[:500]) as (connection, peer):
        runs = connection.request_text("m", [])
        first = next(runs)
        for at in range(500, len(stream), 7):
            peer.sendall(stream[at : at + 7])
        assert first.endswith("\n") and first + "".join(runs) == text


def test_a_refusal_carries_the_daemons_words(tmp_path):
    with connected(tmp_path, b'{"id":1,"error":"no such\\n bridge"}') as (connection, _):  # noqa: SIM117
        with pytest.raises(OvsError, match="refused m: no such bridge"):
            connection.request("m", [])


def test_a_daemon_that_hangs_or_dies_is_unavailable(tmp_path):
    with connected(tmp_path, timeout=0.05) as (connection, peer):
        with pytest.raises(OvsUnavailable, match="did not answer in time"):
            connection.request("m", [])
        peer.close()
        with pytest.raises(OvsUnavailable, match="connection broke"):
            connection.request("m", [])


@pytest.mark.parametrize("call", [database.read_switch, lambda: appctl.call("version")])
def test_no_ovs_says_how_to_start_it(call):
    with pytest.raises(OvsUnavailable, match=r"is not running .* systemctl start"):
        call()
