"""Two hypervisors with libvirt, and a nested Linux guest on a VFIO VF. Shared by the tests and the benchmark.

The guest, a peer on a VF of hv1, and the tunnel between the hosts are all in VLAN 10. Memory migrates over the
card's second port, where the hosts reach each other by ssh. QEMU runs as libvirt's own user.
"""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.lab.labkit import kernels, openssh
from tests.lab.labkit.cache import LAB, digest, stage, step
from tests.lab.labkit.qemu import accelerator
from tests.lab.labkit.root import chroot, root

MAC, ADDRESS, STANDBY = "52:54:00:00:00:50", "192.0.2.50", "ua-standby"
POOLS = {"hv1": [1], "hv2": [2]}
HOOK = "/etc/libvirt/hooks/qemu.d/inhw"
SLOW = 600

BUILD_GUEST = """
mkdir -p tree/{bin,dev,sys}
cp /usr/bin/busybox tree/bin
for program in sh cat insmod mount ip nc reboot; do ln -s busybox tree/bin/$program; done
install init tree
mv mlx5_core.ko tree
mknod tree/dev/console c 5 1
mknod tree/dev/null c 1 3
(cd tree; find . | busybox cpio -o -H newc) > initrd
"""
# The nested guest is slow, so its kernel skips what it can.
ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check lpj=1000000 tsc=reliable nosmp nowatchdog "
    "cryptomgr.notests rcupdate.rcu_cpu_stall_suppress=1 initcall_blacklist=tracer_init_tracefs,trace_eval_init,"
    "nf_conntrack_standalone_init,nf_nat_init,nf_tables_module_init,nf_flow_table_module_init,ct_init_module,"
    "ext4_init_fs,ctnetlink_init,pty_init"
)
DOMAIN = f"""
<domain type='{{type}}'>
  <name>guest</name>
  <memory unit='MiB'>96</memory>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
    <kernel>/opt/nested/vmlinux</kernel><initrd>/opt/nested/initrd</initrd><cmdline>{ARGUMENTS}</cmdline>
  </os>
  <features><acpi/><smm state='off'/><ps2 state='off'/></features>
  <devices>
    <controller type='usb' model='none'/>
    <memballoon model='none'/>
    <serial type='file'><source path='/tmp/guest.console'/></serial>
    <interface type='bridge'>
      <source bridge='br0'/><virtualport type='openvswitch'/><vlan><tag id='10'/></vlan>
      <mac address='{MAC}'/><model type='virtio'/><driver name='qemu'/><rom enabled='no'/><alias name='{STANDBY}'/>
    </interface>
  </devices>
</domain>
"""
CONFIG = """
[[bridge]]
name = "br0"

[[nic]]
device = "0000:01:00.0"
vfs = {vfs}
address = "198.51.100.{here}/24"
mtu = 1600
vm_pool = {pool}
{peer}
[[tunnel]]
name = "vx0"
bridge = "br0"
type = "vxlan"
remote_ip = "198.51.100.{there}"
key = 10
vlan = 10

[metrics]
interval = 600
repair = false
"""
PEER = '[[nic.vf]]\nindex = 0\nbridge = "br0"\nvlan = 10\n'
SET_UP = """
printf '203.0.113.%d hv%d\\n' 1 1 2 2 | cat - <(grep localhost /etc/hosts) > /tmp/hosts; cp /tmp/hosts /etc/hosts
ip address add 203.0.113.${HOSTNAME#hv}/24 dev p1; ip link set p1 up
printf '%s\\n' 'host_uuid_source = "smbios"' 'keepalive_interval = -1' >> /etc/libvirt/libvirtd.conf
printf '%s\\n' 'security_driver = "none"' 'namespaces = []' 'cgroup_controllers = []' \
    'stdio_handler = "file"' 'seccomp_sandbox = 0' >> /etc/libvirt/qemu.conf
echo 'keepalive_interval = -1' >> /etc/libvirt/libvirt.conf
echo 0 > /proc/sys/fs/protected_regular  # the consoles' files in /tmp change owners
echo 'LIBVIRTD_ARGS=' > /etc/default/libvirtd
# libvirt would probe every emulator, and start every driver.
find /usr/bin -name 'qemu-system-*' ! -name qemu-system-x86_64 -delete
rm /usr/lib/*/libvirt/connection-driver/*_{nodedev,nwfilter,storage}.so
sed s,/usr/bin/,/usr/local/bin/, /opt/inhw/src/agent/installation/qemu-hook |
    install -D /dev/stdin /etc/libvirt/hooks/qemu.d/inhw
(systemctl start libvirtd; virsh domcapabilities > /dev/null) &
inhw apply
ovs-vsctl set Open_vSwitch . other_config:max-idle=60000
wait $!
"""
DIAGNOSE = """
set +e
journalctl -o short-precise -u inhw -u libvirtd -n 60 --no-hostname
tr -d ' \\n' < /var/lib/inhw/leases.json; echo
ovs-ofctl dump-flows br0; ovs-appctl fdb/show br0; ovs-appctl dpctl/dump-flows --names
timeout 20 virsh dumpxml guest --xpath '//hostdev'
tail -n 5 /var/log/libvirt/qemu/guest.log /tmp/guest.console /tmp/probe-*.log /tmp/migrate.log /tmp/twin.*
"""


def build_guest():
    """Call it before the lab starts: it may have a kernel to compile."""
    lean = kernels.files("lean")
    openssh.programs()

    def build(directory):
        for file in (lean / "vmlinux", *lean.rglob("mlx5_core.ko"), LAB / "nested/init"):
            shutil.copy(file, directory)
        step("making the nested guest", chroot(root(), directory, BUILD_GUEST), directory / "log")

    return stage("nested-guest", digest(str(lean), LAB / "nested/init", BUILD_GUEST), build)


def domain_xml(quick=False):
    """On emulated hypervisors a `quick` guest runs under their KVM, at several times the speed.

    QEMU's emulation of that can deliver an interrupt twice, and the guest then resets once in a while. So it is only
    for a guest whose reset would do no harm.
    """
    return DOMAIN.format(type="kvm" if quick and accelerator() != "kvm" else "qemu")


def source_address(vf):
    return "<address domain='0x{}' bus='0x{}' slot='0x{}' function='0x{}'/>".format(*re.split("[:.]", vf))


def hostdev(vf, mac=None):
    """With a MAC it is that NIC's transient primary."""
    alias = f"<alias name='ua-inhw-vf-{mac.replace(':', '')}'/>" if mac else ""
    teaming = f"<teaming type='transient' persistent='{STANDBY}'/>" if mac else ""
    return f"<hostdev type='pci' managed='yes'><source>{source_address(vf)}</source>{alias}{teaming}</hostdev>"


def wait(condition, what, timeout=SLOW, pause=1.0):
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up after {timeout} s waiting for {what}"
        time.sleep(pause)
    return value


def leases(host):
    text = host.sh("cat /var/lib/inhw/leases.json", check=False).out
    return [(lease["vf"], lease["mac"]) for lease in json.loads(text)["leases"]] if text else []


def plugged(host, domain="guest"):
    """The host address of each VF in the running domain."""
    xml = host.sh(f"virsh dumpxml {domain} --xpath //hostdev/source/address").out
    parts = re.findall(r'domain="0x(\w+)" bus="0x(\w+)" slot="0x(\w+)" function="0x(\w+)"', xml)
    return ["{}:{}:{}.{}".format(*address) for address in parts]


@dataclass(frozen=True)
class Probes:
    """Times are hv1's."""

    sent: dict[int, float]
    answered: dict[int, float]
    echoed: int
    repeated: list[int]  # the number of each answer that was not the first


class Rig:
    def __init__(self, hosts, probes_a_second=4, pools=POOLS):
        """`vf` and `representor` are those of each host's last pool VF."""
        self.rate, self.pools = probes_a_second, pools
        self.hosts = self.hv1, self.hv2 = tuple(hosts)
        self.here, self.there = self.hosts
        self.vf, self.representor = {}, {}

    def on_both(self, work):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(work, self.hosts))

    def boot(self, guest, quick=False):
        """hv2 is set up while the guest boots on hv1."""
        self._set_up(self.hv1, guest, PEER)
        start = "systemctl start inhw & virsh define /dev/stdin; inhw vm enable guest; wait $!; virsh start guest"
        self.hv1.sh(start, stdin=domain_xml(quick), timeout=SLOW)
        self._set_up(self.hv2, guest)
        self.hv2.sh("systemctl start inhw", timeout=SLOW)
        openssh.connect(self.hosts)
        self.hv1.sh("vf_netns $LAB_PF0 0 peer 192.0.2.1/24")
        self.hv1.sh("until grep -q 'guest is up' /tmp/guest.console; do sleep 2; done", timeout=2 * SLOW)
        self.start_probe()

    def set_up_both(self, guest, peer):
        self.on_both(lambda host: self._set_up(host, guest, peer if host is self.hv1 else ""))
        openssh.connect(self.hosts)

    def start_probe(self, address=ADDRESS, namespace="peer"):
        self.hv1.until(f"ip netns exec {namespace} ping -c1 -W5 {address}", timeout=SLOW)
        probe = f"ip netns exec {namespace} nice -n -10 python3 -IS /opt/nested/probe.py {address} {self.rate}"
        files = f"/tmp/probe-{address}"
        self.hv1.sh(f": > {files}.log; {probe} >> {files}.log 2>&1 & echo $! > {files}.pid")

    def _set_up(self, host, guest, peer=""):
        here, index = int(host.name[-1]), self.pools[host.name][-1]
        config = CONFIG.format(vfs=index + 1, here=here, there=3 - here, pool=self.pools[host.name], peer=peer)
        host.write("/etc/inhw/config.toml", config)
        for name in ("probe.py", "typist.py"):
            host.put(LAB / "nested" / name, f"/opt/nested/{name}")
        for name in ("vmlinux", "initrd"):
            host.put(guest / name, f"/opt/nested/{name}")
        host.sh(SET_UP, timeout=SLOW)
        names = f"basename $(readlink /sys/bus/pci/devices/$LAB_PF0/virtfn{index}); rep $LAB_PF0 {index}"
        self.vf[host], self.representor[host] = host.sh(names).out.split()

    def virsh_migrate(self, options=""):
        flags = f"--live --unsafe --persistent --undefinesource {options}"
        self.here.sh(f"virsh migrate {flags} guest {self.uri()}", timeout=SLOW)
        self.moved()

    def moved(self):
        self.here, self.there = self.there, self.here

    def uri(self):
        return f"qemu+ssh://{self.there.name}/system"

    def in_guest(self, script):
        return self.hv1.sh(f"ip netns exec peer busybox nc {ADDRESS} 23", stdin=f"{script}\nexit\n").out

    def probes(self, lines="+1", address=ADDRESS):
        log = self.hv1.sh(f"kill -0 $(< /tmp/probe-{address}.pid); tail -n {lines} /tmp/probe-{address}.log").out
        events, repeated = {"sent": {}, "answered": {}, "echoed": {}}, []
        for kind, number, moment in re.findall(r"^(sent|answered|echoed) (\d+) ([\d.]+)\n", log, re.M):
            if int(number) in events[kind]:
                repeated.append(int(number))
            events[kind].setdefault(int(number), float(moment))
        return Probes(events["sent"], events["answered"], max(events["echoed"], default=0), repeated)

    def wait_for_answers(self, address=ADDRESS):
        """A ping sent from now on is answered, and so is all that the one TCP connection has sent until now."""
        last = max(wait(lambda: self.probes(200, address).sent, "the first probe"))

        def answered():
            probes = self.probes(200, address)
            return max(probes.answered, default=0) > last and probes.echoed > last // self.rate

        wait(answered, "the guest to answer", timeout=300)

    def delivered_to(self, host):
        """The ports that Open vSwitch would give the guest's frames to."""
        flows = host.sh("ovs-ofctl --names dump-flows br0").out
        actions = re.search(r'in_port="inhw-\w+b" actions=(\S+)', flows)
        return set(re.findall(r'output:"?(\w+)', actions[1])) if actions else set()

    def wait_for_vf(self, timeout=300):
        wanted = {self.representor[self.here]}
        wait(lambda: self.delivered_to(self.here) == wanted, "delivery to the VF alone", timeout, pause=2)

    def diagnostics(self):
        return "\n".join(f"===== {host.name}\n{host.sh(DIAGNOSE, check=False).out}" for host in self.hosts)
