"""inhw.service at its default settings on a host with many flows. The tests and the benchmark both drive it."""

import contextlib
import re
import time
from typing import NamedTuple

from tests.lab.service_rig import CONFIG, DIAGNOSTICS, Scrape

INTERVAL, CPU_SHARE = 10, 0.05
SET_UP = """
sysctl -qw net.ipv6.conf.all.disable_ipv6=1
devlink dev eswitch set pci/$LAB_PF0 mode switchdev
echo 2 > /sys/bus/pci/devices/$LAB_PF0/sriov_numvfs
ovs-vsctl set Open_vSwitch . other_config:hw-offload=true
udevadm settle
for vf in 0 1; do ip link set pf0vf$vf up; done
vf_netns $LAB_PF0 0 a 10.0.0.1/24
vf_netns $LAB_PF0 1 b 10.0.0.3/24
ip -n a neighbour add 10.0.0.2 lladdr 02:00:00:00:00:77 dev nic
ovs-vsctl add-br br0 -- set-fail-mode br0 secure -- add-port br0 pf0vf0 -- add-port br0 pf0vf1
ovs-appctl revalidator/pause
"""
LINK_CHURN = """
while ip link add pod type veth peer name pod-peer; do
    echo 0 > /proc/sys/net/ipv6/conf/pod/disable_ipv6
    ip link set pod up; ip link set pod-peer up; sleep 1; ip link del pod; sleep 0.7
done
"""
FALLBACK_CAUSE = "unsupported-action"
FALLBACK_UFID = "ufid:0000fa11-0000-0000-0000-000000000000"


class Usage(NamedTuple):
    clock: float
    cpu: float  # seconds, with those of its children
    peak_megabytes: float


def datapath_ports(host):
    """Each port's number, by its name."""
    return {name: number for number, name in re.findall(r"port (\d+): (\S+)", host.sh("ovs-dpctl show").out)}


class Service:
    def __init__(self, host):
        self.host = host
        self.pid = None

    @contextlib.contextmanager
    def running(self, settings=""):
        """Until its first scan has ended. With a config, it looks for drift too."""
        self.host.sh("mkdir -p /etc/inhw")
        self.host.write(CONFIG, f"[metrics]\n{settings}")
        self.pid = int(self.host.sh("systemctl start inhw; systemctl show -p MainPID --value inhw").out)
        try:
            self.host.until("curl -sS --fail-with-body 127.0.0.1:9947/healthz", timeout=180)
            yield self
        finally:
            self.host.sh(f"systemctl stop inhw; rm {CONFIG}")

    @contextlib.contextmanager
    def beside(self, script, afterwards=""):
        self.host.write("/tmp/beside.sh", script)
        group = self.host.sh("setsid bash /tmp/beside.sh &> /tmp/beside.log & echo $!").out.strip()
        try:
            yield
        finally:
            self.host.sh(f"kill -- -{group} || {{ cat /tmp/beside.log; exit 1; }}; {afterwards}")

    def link_churn(self):
        """A veth that has nothing to do with OVS comes and goes about every 2 s."""
        return self.beside(LINK_CHURN, "ip link del pod || true")

    def scrape(self):
        return Scrape(self.host.sh("curl -fsS 127.0.0.1:9947/metrics").out)

    def usage(self):
        stat, status = self.host.sh(f"cat /proc/{self.pid}/stat /proc/{self.pid}/status").out.split("\n", 1)
        kilobytes = int(re.search(r"VmHWM:\s+(\d+)", status)[1])
        return Usage(time.monotonic(), sum(map(int, stat.split()[13:17])) / 100, kilobytes * 1024 / 1e6)

    def share_since(self, usage):
        now = self.usage()
        return (now.cpu - usage.cpu) / (now.clock - usage.clock)

    def seconds_until(self, script, timeout):
        """The script must not ask the service, whose answers would cost it CPU time, unless that does not matter."""
        start = time.monotonic()
        while self.host.sh(script, check=False).rc:
            assert time.monotonic() < start + timeout, f"{script}\n{self.host.sh(DIAGNOSTICS, check=False).out}"
            time.sleep(1)
        return time.monotonic() - start

    def seconds_to_name_a_fallback(self, timeout=300):
        """The flow is put in by hand, since OVS installs none beyond its limit, which paused revalidators keep low."""
        ports = datapath_ports(self.host)
        match = f"in_port({ports['pf0vf0']}),eth(dst=02:00:00:00:00:77),eth_type(0x0800),ipv4(frag=no)"
        self.host.sh(f"ovs-dpctl add-flow '{FALLBACK_UFID} {match}' 'trunc(100),{ports['pf0vf1']}'")
        with self.beside("send_udp a 10.0.0.2 10000000 100", f"ovs-dpctl del-flow {FALLBACK_UFID}"):
            return self.seconds_until(f"journalctl -q _PID={self.pid} -g 'fallback started: {FALLBACK_CAUSE}'", timeout)

    def seconds_to_show_a_stopped_ovs(self, timeout=120):
        """Counted from when the daemons are told to stop. They are left stopped."""
        self.host.sh("systemctl stop --no-block openvswitch-switch ovs-vswitchd ovsdb-server")
        health = "curl -sS 127.0.0.1:9947/healthz > /tmp/health"
        return self.seconds_until(f"{health}; grep '^ovsdb: ' /tmp/health; grep '^datapath: ' /tmp/health", timeout)
