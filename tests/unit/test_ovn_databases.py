"""Finding OVN's databases and reading them, against servers of the test's own."""

import contextlib
import ssl
import subprocess

import pytest

from agent.options.ovn import access_of
from agent.options.shared import usable_config
from ovs_flows import ovn
from ovs_flows.chassis import Access
from ovs_flows.errors import OvsError
from ovs_flows.model import Switch
from ovs_flows.remote import Query
from store.config import parse
from store.errors import ConfigError
from tests.unit.ovsdb_server import Server, uuid

ROWS = {"ACL": [{"_uuid": uuid(number), "name": f"acl{number}", "priority": number % 2} for number in range(1, 9)]}
SOUTH = "OVN_Southbound"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("OVS_RUNDIR", str(tmp_path))
    monkeypatch.setenv("OVN_RUNDIR", str(tmp_path))
    monkeypatch.setattr(ovn, "PROC", tmp_path / "proc")
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **more: stack.enter_context(contextlib.closing(Server(*arguments, **more)))


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """Two self-signed identities. As with ovs-pki, neither names a host."""
    directory = tmp_path_factory.mktemp("pki")
    for name in ("ours", "theirs"):
        make = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*make, *files], cwd=directory, check=True, capture_output=True)
    return directory


def tls(pki):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pki / "ours.pem", pki / "ours.key")
    context.load_verify_locations(pki / "ours.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def keys(pki, own="ours", trusted="ours"):
    return {"private_key": f"{pki}/{own}.key", "certificate": f"{pki}/{own}.pem", "ca_cert": f"{pki}/{trusted}.pem"}


def names(ids=None, opener=ovn.open_southbound, **access):
    with contextlib.closing(opener(Switch(external_ids=ids or {}), Access(**access))) as database:
        return [row["name"] for row in database.by_prefix("ACL", ["name"], ["00000003"])]


def test_only_the_wanted_rows_are_fetched_whole(serve):
    server = serve(SOUTH, ROWS)
    assert names({"ovn-remote": server.remote}) == ["acl3"]
    assert server.rows_sent == [("ACL", ["_uuid"])] * 8 + [("ACL", ["name"])]
    assert {request["method"] for request in server.requests} == {"get_schema", "transact"}


@pytest.mark.parametrize(("guess", "listed"), [("acl3", 1), ("acl4", 1 + 8), ("none", 8)])
def test_a_right_guess_spares_the_listing_and_a_wrong_one_loses_no_row(serve, guess, listed):
    server = serve(SOUTH, ROWS)
    with contextlib.closing(ovn.open_southbound(Switch(), Access(server.remote))) as database:
        assert database.by_prefix("ACL", ["name"], ["00000003"], guesses=[[("name", "==", guess)]]) == [
            {"name": "acl3"}
        ]
    assert server.rows_sent.count(("ACL", ["_uuid"])) == listed


def test_what_an_older_schema_lacks_is_not_asked_for(serve):
    server = serve(SOUTH, ROWS)
    with contextlib.closing(ovn.open_southbound(Switch(), Access(server.remote))) as database:
        queries = (
            Query("Sample", ["name"]),
            Query("ACL", ["name"], [("label", "!=", 0)]),
            Query("ACL", ["name", "tier"]),
        )
        assert [rows[:1] for rows in database.select(queries)] == [[], [], [{"name": "acl1"}]]


def test_the_config_wins_over_the_chassiss_own_key_and_that_over_the_plain_one(serve, tmp_path):
    serve(SOUTH, ROWS, tmp_path / "sb.sock")
    ids = {"system-id": "hv1", "ovn-remote": "unix:gone", "ovn-remote-hv1": "unix:sb.sock"}
    assert names(ids) == ["acl3"]
    assert names(ids | {"system-id": "hv2"}, southbound=f"unix:{tmp_path}/sb.sock") == ["acl3"]
    with pytest.raises(OvsError, match="unix:gone: No such file"):
        names(ids | {"system-id": "hv2"})


def test_a_cluster_is_read_through_whichever_member_answers(serve):
    hung, other, good = serve(SOUTH, ROWS), serve("OVN_Northbound", ROWS), serve(SOUTH, ROWS)
    hung.hangs = True
    members = f"cid:1234, unix:gone, {hung.remote},{other.remote}, {good.remote.replace('127.0.0.1', '[127.0.0.1]')}"
    assert names({"ovn-remote": members}, timeout=1.5) == ["acl3"]
    with pytest.raises(OvsError, match=r"no answer in time; .*does not serve OVN_Southbound"):
        names({"ovn-remote": f"{hung.remote},{other.remote}"}, timeout=0.4)


def test_the_northbound_database_is_found_only_where_something_names_it(serve, tmp_path):
    south = serve(SOUTH, ROWS)
    with pytest.raises(OvsError, match=r"Set northbound under \[ovn\]"):
        names({"ovn-remote": south.remote}, ovn.open_northbound)
    assert south.requests == []
    (tmp_path / "central").mkdir()
    north = serve("OVN_Northbound", ROWS, tmp_path / "central/ovnnb_db.sock")
    assert names({"ovn-remote": f"unix:{tmp_path}/central/ovnsb_db.sock"}, ovn.open_northbound) == ["acl3"]
    assert names({"ovn-nb": north.remote}, ovn.open_northbound) == ["acl3"]


def test_the_config_can_forbid_connecting(serve):
    server = serve(SOUTH, ROWS)
    with pytest.raises(OvsError, match="connect = false"):
        names({"ovn-remote": server.remote}, connect=False)
    assert server.requests == []


@pytest.mark.parametrize("remote", ["127.0.0.1:6642", "ptcp:6642", "tcp:127.0.0.1:99999", "tcp:::1:6642", "tcp:"])
def test_an_address_that_is_none_is_named(remote):
    with pytest.raises(OvsError, match="is not unix:PATH, tcp:HOST:PORT or ssl:HOST:PORT"):
        names({"ovn-remote": remote})


def test_tls_keys_come_from_the_config_the_ssl_table_or_ovn_controllers_command_line(serve, pki, tmp_path):
    ids = {"ovn-remote": serve(SOUTH, ROWS, tls=tls(pki)).remote}
    assert names(ids, **keys(pki)) == ["acl3"]

    local = serve("Open_vSwitch", {"SSL": [{"_uuid": uuid(1), **keys(pki)}]}, tmp_path / "db.sock")
    assert names(ids) == ["acl3"]
    with pytest.raises(OvsError, match="not trusted"):
        names(ids, ca_cert=f"{pki}/theirs.pem")

    local.tables["SSL"] = []
    with pytest.raises(OvsError, match=r"found no key. Set private_key, certificate and ca_cert under \[ovn\]"):
        names(ids)
    process = tmp_path / "proc/77"
    process.mkdir(parents=True)
    (process / "root").symlink_to(pki)
    (tmp_path / "ovn-controller.pid").write_text("77\n")
    (process / "cmdline").write_text("/usr/bin/ovn-controller\0-p\0/ours.key\0--certificate=/ours.pem\0-C/ours.pem\0")
    assert names(ids) == ["acl3"]


@pytest.mark.parametrize(
    ("own", "trusted", "message"),
    [
        ("ours", "theirs", "certificate is not trusted"),
        ("theirs", "ours", "^ssl:"),
        ("no", "ours", "could not load .*no.key"),
    ],
)
def test_a_key_that_does_not_fit_is_named(serve, pki, own, trusted, message):
    server = serve(SOUTH, ROWS, tls=tls(pki))
    with pytest.raises(OvsError, match=message):
        names({"ovn-remote": server.remote}, **keys(pki, own, trusted))
    assert server.requests == []


def test_the_configs_keys_say_how_to_connect_and_ask_nothing_of_the_host():
    assert access_of(None) == access_of(parse("")) == Access()
    config = parse('[ovn]\nnorthbound = " ssl:[2001:db8::1]:6641, tcp:nb.example "\ntimeout = 1\nconnect = false')
    assert access_of(config) == Access(northbound="ssl:[2001:db8::1]:6641,tcp:nb.example", timeout=1, connect=False)
    assert config == parse("") and config.is_empty


@pytest.mark.parametrize("remote", ["", "192.0.2.1:6642", "pssl:6642", "tcp:192.0.2.1:66420", "tcp:a:1,b:2"])
def test_the_config_refuses_an_address_that_is_none(remote):
    with pytest.raises(ConfigError, match=r"ovn\.southbound: .* is not a database's address"):
        parse(f'[ovn]\nsouthbound = "{remote}"')


def test_a_broken_config_stops_a_check_only_if_it_was_named(monkeypatch, tmp_path, capsys):
    (path := tmp_path / "config.toml").write_text("[ovn]\ntimeout = 0")
    monkeypatch.setattr("agent.options.shared.DEFAULT_CONFIG", path)
    assert usable_config(None) is None and "ovn.timeout" in capsys.readouterr().err
    with pytest.raises(ConfigError):
        usable_config(path)
