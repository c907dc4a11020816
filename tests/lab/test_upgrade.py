"""From the package of 0.1.0, built from the repository's history, to this one."""

import subprocess

from tests.lab.bringup_rig import LEAVE_REPRESENTOR_NAMES
from tests.lab.labkit.cache import CHECKOUT
from tests.lab.test_platforms import CONFIG, DOMAIN, IN_HARDWARE, METRICS
from tests.lab.vm_rig import MAC, SLOW, hostdev, leases

RELEASE = "a1dafb8"
KEPT = (
    "cat /etc/inhw/config.toml /var/lib/inhw/journal.json /run/openvswitch/ovs-vswitchd.pid; ovs-vsctl list-ports br0"
)
PREPARE = f"""
rm -rf /opt/inhw /usr/local/bin/inhw* /usr/local/lib/systemd/system/inhw*
{LEAVE_REPRESENTOR_NAMES}
find /usr/bin -name 'qemu-system-*' ! -name qemu-system-x86_64 -delete
echo 'LIBVIRTD_ARGS=' > /etc/default/libvirtd
dpkg -i old/*.deb
systemctl stop inhw; inhw apply; systemctl start inhw
vf_netns $LAB_PF0 0 a 192.0.2.1/24; vf_netns $LAB_PF0 1 b 192.0.2.2/24
"""


def test_an_upgrade_keeps_the_config_the_journal_and_the_leases_and_loses_no_packet(labs, tmp_path):
    (old := tmp_path / "source").mkdir()
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", RELEASE], check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
    for source, name in ((old, "old"), (CHECKOUT, "new")):
        subprocess.run([source / "packaging/build-deb", "--output", tmp_path / name], check=True)
    with labs.start() as (host,):
        for name in ("old", "new"):
            host.put(tmp_path / name, f"/root/{name}")
        host.write("/etc/inhw/config.toml", CONFIG)
        host.sh(PREPARE, timeout=SLOW)
        vf = host.sh("basename $(readlink /sys/bus/pci/devices/$LAB_PF0/virtfn2)").out.strip()
        host.sh("virsh define /dev/stdin; inhw vm enable guest", stdin=DOMAIN, timeout=SLOW)
        xml = host.sh("virsh dumpxml guest").out.replace("</devices>", f"{hostdev(vf, MAC)}</devices>")
        host.sh("virsh create --paused /dev/stdin", stdin=xml, timeout=SLOW)
        host.until(IN_HARDWARE)
        before = host.sh(KEPT).out
        assert (host.sh("inhw --version").out, leases(host)) == ("inhw 0.1.0\n", [(vf, MAC)])

        host.sh("ip netns exec a ping -i 0.1 192.0.2.2 > pings & echo $! > pinger")
        host.sh("dpkg -i new/*.deb", timeout=SLOW)
        host.until(f"{METRICS} | grep '^inhw_vm_reconcile_success 1.0'", timeout=120)
        replies = host.sh("kill $(< pinger); grep -o 'icmp_seq=[0-9]* ttl' pings | tr -dc '0-9\\n'").out.split()

        assert len(replies) > 10
        assert sorted(map(int, replies)) == list(range(1, len(replies) + 1))
        assert host.sh("inhw --version").out != "inhw 0.1.0\n"
        assert (host.sh(KEPT).out, leases(host)) == (before, [(vf, MAC)])
        host.sh("inhw plan --exit-code; virsh destroy guest; systemctl stop inhw; inhw reset --force", timeout=SLOW)
        assert leases(host) == []
        assert "mode legacy" in host.sh("devlink dev eswitch show pci/$LAB_PF0").out
