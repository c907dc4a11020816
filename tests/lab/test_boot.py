"""A boot with 64 VFs on each port: the host's own network comes up before any of them has a driver."""

import re

import pytest

from tests.lab.bringup_rig import assert_in_hardware, configure

VFS, POOL = 64, 4
CONFIG = '[[bridge]]\nname = "br0"\n' + "".join(
    f'[[nic]]\ndevice = "PF{port}"\nvfs = {VFS}\nvm_pool = {list(range(VFS - POOL, VFS))}\n'
    f'address = "198.51.10{port}.1/24"\n' + vf
    for port, vf in enumerate(('vf = [{index = 0, bridge = "br0"}, {index = 59, bridge = "br0"}]\n', ""))
)


@pytest.fixture(scope="module")
def host(labs):
    with labs.start(vfs=VFS) as (host,):
        configure(host, CONFIG)
        host.sh("systemctl enable --no-reload inhw-early inhw-apply systemd-networkd")
        host.reboot()
        yield host


def seconds(host, unit, moment):
    return int(host.sh(f"systemctl show --value -p {moment}TimestampMonotonic {unit}").out) / 1e6


def logged_at(host, selection, pattern):
    """When each matching line of this boot's journal was logged."""
    text = host.sh(f"journalctl -b -o short-monotonic {selection}").out
    return [float(moment) for moment in re.findall(rf"^\[ *([\d.]+)\].*{pattern}", text, re.MULTILINE)]


def test_every_vf_comes_up_and_only_the_pools_have_no_driver(host):
    assert host.sh("systemctl is-active inhw-early inhw-apply", check=False).out.split() == ["active"] * 2
    assert host.sh("devlink port show | grep -c 'netdev .* flavour pcivf'").out == f"{2 * VFS}\n"
    for pf in (host.pf0, host.pf1):
        bound = host.sh(f"cd /sys/bus/pci/devices/{pf}; ls -d virtfn*/net").out
        assert sorted(map(int, re.findall(r"\d+", bound))) == list(range(VFS - POOL))
    host.sh("vf_netns $LAB_PF0 0 a 192.0.2.1/24; vf_netns $LAB_PF0 59 b 192.0.2.2/24")
    assert_in_hardware(host, "192.0.2.2", (host, "pf0vf0"), (host, "pf0vf59"))


def test_the_network_waits_for_no_vfs_driver(host):
    early = seconds(host, "inhw-early", "InactiveExit"), seconds(host, "inhw-early", "ActiveEnter")
    network = seconds(host, "network.target", "ActiveEnter")
    addresses = logged_at(host, "-u inhw-apply", "add address")
    # Each function's driver says this as its probe starts. The first two are the PFs'.
    probes = logged_at(host, "-k", "firmware version")[2:]
    end = seconds(host, "inhw-apply", "ActiveEnter")
    print(f"early stage {early}, network {network}, addresses {addresses}, first VF {probes[0]}, end {end}")
    assert (len(addresses), len(probes)) == (2, 2 * (VFS - POOL))
    assert 0 < early[1] <= network < min(addresses) <= max(addresses) < min(probes)
