"""A host whose encap mode was set in switchdev mode with the uplink up, and doctor's way out of that."""

import re

import pytest

from tests.lab.doctor_rig import KNOWN, doctor, explain, fetch, findings

BROKEN = ("slow-path-broken", "0000:01:00.0")
CONFIG = """
bridge = [{name = "br0"}]
nic = [{device = "0000:01:00.0", vfs = 2, bridge = "br0", address = "198.51.100.1/24"}]
"""
SET_UP = """
sysctl -qw net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1
ip netns add far
ip link set p1 netns far up
ip -n far address add 198.51.100.2/24 dev p1
inhw apply
vf_netns $LAB_PF0 0 a 192.0.2.1/24
vf_netns $LAB_PF0 1 b 192.0.2.2/24
"""
BREAK = """
ovs-appctl revalidator/purge
for mode in none basic; do devlink dev eswitch set pci/$LAB_PF0 encap-mode $mode; done
"""
PINGS = ("ping -c1 -W1 198.51.100.2", "ip netns exec a ping -c1 -W1 192.0.2.2")
# A write is one line of at most a kilobyte, and each opening of the file may write ten.
WRAP_LOG = """
line="<7>$(printf '%900s' filler)"
while [[ $(dd if=/dev/kmsg iflag=nonblock bs=8k 2> /dev/null || true) == *mlx5_core* ]]; do
    for _ in {1..150}; do echo "$line" > /dev/kmsg; done
done
"""


@pytest.fixture
def broken(labs, request):
    with labs.start(kernel=request.param, loop=True) as [host]:
        host.write("/etc/inhw/config.toml", CONFIG)
        host.sh(SET_UP + BREAK)
        assert host.sh(" || ".join(PINGS), check=False).rc
        yield host


def mend(host, examination):
    """Run the commands that the fix names."""
    [fix] = [each["fix"] for each in examination["findings"] if each["id"] == BROKEN[0]]
    host.sh("\n".join(re.findall("`((?:devlink|inhw) [^`]+)`", fix)))
    for ping in PINGS:
        host.until(ping, timeout=15)
    # So that no packet speaks for the slow path, and only the log does.
    host.sh("ip -n a link set nic down; ip -n b link set nic down; ip -n far link set p1 down")


@pytest.mark.core
@pytest.mark.parametrize("broken", ["6.1"], indirect=True)
def test_doctor_and_a_bundle_find_it_and_the_fix_mends_it(broken):
    broken.sh("ip -n a neighbour flush all")
    examination = doctor(broken, 1)
    assert findings(examination) == {*KNOWN, BROKEN}
    broken.sh("inhw bundle -o /root/bundle.tar.gz")
    report = explain(fetch(broken, "/root/bundle.tar.gz"))
    assert BROKEN in findings(report) & findings(report["doctor"])
    mend(broken, examination)
    assert findings(doctor(broken, 1)) == KNOWN


@pytest.mark.lean_kernel
@pytest.mark.parametrize("broken", ["lean"], indirect=True)
def test_it_is_found_once_the_logs_are_gone(broken):
    def evidence():
        report = broken.json("inhw check --json", check=False)
        assert (report["status"], findings(report)) == ("finding", {BROKEN})
        return report["findings"][0]["evidence"]

    broken.sh("journalctl --sync\n" + WRAP_LOG)
    assert "has logged" in evidence()
    broken.sh("journalctl --rotate; journalctl --vacuum-time=1us")
    broken.sh("ip netns exec a ping -b -i 0.1 -w 30 192.0.2.255 &> /dev/null &")
    assert evidence().startswith("packets from pf0vf0 were lost")
    mend(broken, doctor(broken, 1))
    assert findings(doctor(broken, 0)) == set()
