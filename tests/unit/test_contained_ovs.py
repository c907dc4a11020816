"""An Open vSwitch that has no unit, no pid file and no tools on this host."""

import os
import socket

import pytest

from ovs_flows import appctl, database, service
from ovs_flows.errors import OvsError, OvsUnavailable
from ovs_flows.vm_names import _names


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("OVS_RUNDIR", str(tmp_path))
    return tmp_path


def test_without_a_pid_file_the_newest_control_socket_is_used(directory):
    for age, pid in enumerate((7, 123, 45)):
        (path := directory / f"ovs-vswitchd.{pid}.ctl").touch()
        os.utime(path, (0, 1000 - age))
    (directory / "ovsdb-server.9.ctl").touch()
    assert appctl.control_socket().name == "ovs-vswitchd.7.ctl"
    (directory / "ovs-vswitchd.pid").write_text("45\n")
    assert appctl.control_socket().name == "ovs-vswitchd.45.ctl"


def test_with_neither_it_is_not_running(directory):
    with pytest.raises(OvsUnavailable, match="not running"):
        appctl.control_socket()


def test_its_process_is_known_by_this_hosts_pid(directory):
    with socket.create_server(str(directory / "ovs-vswitchd.1.ctl"), family=socket.AF_UNIX):
        assert (appctl.vswitchd_pid(), appctl.vswitchd_process()) == (1, os.getpid())


def test_a_stopped_database_is_not_woken_through_its_socket_unit(directory, monkeypatch):
    monkeypatch.setattr(database, "PACKAGED_RUN_DIRECTORY", directory.resolve())
    monkeypatch.setattr(database, "ACTIVE_UNITS", directory)
    (directory / "invocation:ovsdb-server.socket").symlink_to("0123")
    with socket.create_server(str(directory / "db.sock"), family=socket.AF_UNIX) as systemd:
        systemd.setblocking(False)
        with pytest.raises(OvsUnavailable, match="only its socket unit"):
            database.connect()
        with pytest.raises(BlockingIOError):
            systemd.accept()
        (directory / "invocation:ovsdb-server.service").symlink_to("4567")
        with database.connect():
            systemd.accept()[0].close()


def test_a_restart_needs_a_command_that_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OvsError, match=r"Give the config an \[ovs\] restart_command"):
        service.restart_command(())
    with pytest.raises(OvsError, match="names no program: 'docker restart ovs'"):
        service.restart_command(("docker restart ovs",))
    assert service.restart_command(("/bin/sh", "x")) == ("/bin/sh", "x")


@pytest.mark.parametrize(
    ("ids", "names"),
    [
        ({"sandbox": "ab12", "iface-id": "shop_cart-0"}, ["shop/cart-0"]),
        ({"sandbox": "ab12", "iface-id": "shop.blue_shop_cart-0"}, ["shop/cart-0"]),
        ({"iface-id": "a_logical_port"}, []),
    ],
)
def test_a_pods_port_is_named_by_its_pod(ids, names):
    assert _names(ids) == names
