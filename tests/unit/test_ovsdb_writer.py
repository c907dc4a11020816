"""What the writer makes of ovsdb-server's answers. The lab shows what its operations do to a database."""

import contextlib

import pytest

from ovs_flows import database, writer
from ovs_flows.errors import OvsError, OvsUnavailable

COMMITTED = [{"count": 1}, {"count": 1}, {"rows": [{"next_cfg": 8}]}]
TIMED_OUT = [{"error": "timed out"}]


class Server:
    def __init__(self, monkeypatch, *answers):
        self.answers, self.transactions = list(answers), []
        monkeypatch.setattr(database, "connect", lambda _: contextlib.nullcontext(self))

    def request(self, _, params):
        self.transactions.append(params[1:])
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer


def test_it_waits_for_the_serial_number_of_its_own_transaction(monkeypatch):
    server = Server(monkeypatch, COMMITTED, [{}])
    writer.transact_and_wait([writer.remove_bridge("id")], seconds=20)
    change, (wait,) = server.transactions
    assert [each["mutations"] for each in change[:2]] == [
        [["bridges", "delete", ["uuid", "id"]]],
        [["next_cfg", "+=", 1]],
    ]
    assert (wait["where"], wait["rows"], wait["timeout"]) == ([["cur_cfg", "<", 8]], [], 20_000)


@pytest.mark.parametrize(
    ("answers", "kind", "words"),
    [
        ([TIMED_OUT], OvsError, "refused the transaction"),
        ([COMMITTED, TIMED_OUT], OvsUnavailable, "ovs-vswitchd did not act"),
        ([COMMITTED, OvsUnavailable("ovsdb-server is not running")], OvsUnavailable, "ovsdb-server is not running"),
    ],
)
def test_a_failure_names_the_daemon_at_fault(monkeypatch, answers, kind, words):
    Server(monkeypatch, *answers)
    with pytest.raises(OvsError, match=words) as info:
        writer.transact_and_wait([writer.require("Bridge", "br0")])
    assert info.type is kind


def test_a_key_without_a_value_is_removed_and_an_empty_one_is_kept():
    assert writer.replace_keys("Interface", "vx", "options", {"key": None, "csum": ""})["mutations"] == [
        ["options", "delete", ["set", ["key", "csum"]]],
        ["options", "insert", ["map", [["csum", ""]]]],
    ]
