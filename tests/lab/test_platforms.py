"""The .deb, the RPM and the image on Debian 11, with its own Python 3.9, Open vSwitch, libvirt and AppArmor.

The tests run in order, each on the host that the one before left.
"""

import json
import shutil
import subprocess

import pytest

from tests.lab import container_rig
from tests.lab.bringup_rig import LEAVE_REPRESENTOR_NAMES
from tests.lab.labkit.cache import CHECKOUT
from tests.lab.labkit.disk import pip_environment
from tests.lab.labkit.root import OLD, chroot, root
from tests.lab.vm_rig import HOOK, MAC, SLOW, STANDBY, hostdev, leases

UNITS = "inhw.service inhw-apply.service inhw-early.service"
CONFIG = """
[[bridge]]
name = "br0"

[[nic]]
device = "0000:01:00.0"
vfs = 3
vm_pool = [2]

[[nic.vf]]
index = 0
bridge = "br0"

[[nic.vf]]
index = 1
bridge = "br0"
"""
DOMAIN = f"""
<domain type='qemu'>
  <name>guest</name><memory unit='MiB'>16</memory><os><type arch='x86_64' machine='q35'>hvm</type></os>
  <features><acpi/></features>
  <devices>
    <controller type='usb' model='none'/><memballoon model='none'/>
    <interface type='bridge'>
      <source bridge='br0'/><virtualport type='openvswitch'/>
      <mac address='{MAC}'/><model type='virtio'/><driver name='qemu'/><rom enabled='no'/><alias name='{STANDBY}'/>
    </interface>
  </devices>
</domain>
"""
PREPARE = f"""
rm -rf /opt/inhw /usr/local/bin/inhw* /usr/local/lib/systemd/system/inhw*
{LEAVE_REPRESENTOR_NAMES}
echo 'LIBVIRTD_ARGS=' > /etc/default/libvirtd
find /usr/bin -name 'qemu-system-*' ! -name qemu-system-x86_64 -delete
"""
IN_HARDWARE = """
ip netns exec a ping -qc 20 -i 0.05 192.0.2.2
(($(hw_packets $(rep $LAB_PF0 0)) >= 10 && $(hw_packets $(rep $LAB_PF0 1)) >= 10))
"""
METRICS = "curl -fs 127.0.0.1:9947/metrics"
HEALTHY = "curl -s 127.0.0.1:9947/healthz; curl -fs 127.0.0.1:9947/healthz"


def build(script, directory):
    done = subprocess.run([CHECKOUT / "packaging" / script, "--output", directory], check=True, stdout=subprocess.PIPE)
    return done.stdout.decode().strip()


@pytest.fixture(scope="module")
def host(labs):
    with labs.start(kernel="5.10", debian=OLD) as (host,):
        host.sh(PREPARE)
        yield host


@pytest.fixture(autouse=True)
def logs_on_failure(request):
    failed = request.session.testsfailed
    yield
    if request.session.testsfailed > failed and "host" in request.fixturenames:
        logs = f"journalctl -u 'inhw*' -u libvirtd -n 40; dmesg | tail; tail {container_rig.POD}/log /srv/ovs/*.log"
        print(request.node.funcargs["host"].sh(f"set +e; {logs}", check=False).out)


@pytest.fixture(scope="module")
def deb(host, tmp_path_factory):
    host.put(build("build-deb", tmp_path_factory.mktemp("deb")), "/root/inhw.deb")
    host.sh("dpkg -i inhw.deb", timeout=SLOW)


def bring_up(host):
    assert host.sh(f"systemctl is-enabled {UNITS}").out.split() == ["enabled"] * 3
    host.write("/etc/inhw/config.toml", CONFIG)
    host.sh("systemctl stop inhw; systemctl restart inhw-apply; systemctl start inhw", timeout=SLOW)
    host.sh("vf_netns $LAB_PF0 0 a 192.0.2.1/24; vf_netns $LAB_PF0 1 b 192.0.2.2/24")
    host.until(IN_HARDWARE)
    host.until(f"{METRICS} | grep '^inhw_port_packets_total.*hardware' | grep -v ' 0.0$'")


@pytest.fixture(scope="module")
def offloading(host, deb):
    bring_up(host)


def enable_a_pair(host):
    host.sh("systemctl restart libvirtd; virsh define /dev/stdin; inhw vm enable guest", stdin=DOMAIN, timeout=SLOW)
    assert "<teaming type='persistent'/>" in host.sh("virsh dumpxml guest").out


def test_the_deb_brings_a_host_with_only_python_3_9_to_offload(host, offloading):
    assert host.sh("cd /usr/bin; ls python3.*[0-9]").out.split() == ["python3.9"]
    assert host.json("inhw check --json")["status"] == "fine"


def test_the_deb_enables_a_pair(host, offloading):
    enable_a_pair(host)


def test_the_hook_leases_and_returns_a_vf_while_apparmor_confines_libvirt(host, offloading):
    assert host.sh("cat /proc/$(pidof libvirtd)/attr/current").out.strip() == "libvirtd (enforce)"
    vf = host.sh("basename $(readlink /sys/bus/pci/devices/$LAB_PF0/virtfn2)").out.strip()
    xml = host.sh("virsh dumpxml guest").out.replace("</devices>", f"{hostdev(vf, MAC)}</devices>")
    host.sh("systemctl stop inhw; virsh create --paused /dev/stdin", stdin=xml, timeout=SLOW)
    assert leases(host) == [(vf, MAC)]
    host.sh("virsh destroy guest", timeout=SLOW)
    assert leases(host) == []
    assert host.sh("dmesg | grep DENIED | grep inhw", check=False).out == ""


def test_the_rpm_does_the_same(host, offloading, tmp_path):
    host.put(build("build-rpm", tmp_path), "/root/inhw.rpm")
    host.sh("ovs-vsctl add-br br-theirs; ovs-ofctl add-flow br-theirs cookie=0x77,udp,actions=drop")
    host.sh("virsh undefine guest; systemctl stop inhw; inhw reset --force; ip -all netns del", timeout=SLOW)
    host.sh("ovs-ofctl dump-flows br-theirs | grep cookie=0x77; ovs-vsctl del-br br-theirs")
    host.sh("rm /etc/inhw/config.toml; dpkg -P inhw; ! ls /usr/bin/inhw", timeout=SLOW)
    assert host.sh("rpm -i --nodeps inhw.rpm 2>&1 | sed /^rpm:/d", timeout=SLOW).out.startswith("inhw: libvirt finds")
    host.sh("systemctl is-active inhw; ls /usr/lib/inhw/agent/__pycache__/cli.cpython-39.pyc; rpm -V --nodeps inhw")
    bring_up(host)
    enable_a_pair(host)


def test_removing_the_rpm_leaves_traffic_and_the_journal(host):
    host.sh("rpm -e --nodeps inhw", timeout=SLOW)
    host.sh("! systemctl is-active inhw")
    left = host.sh("find /etc/{systemd,libvirt/hooks} /usr/{bin,lib,share} -name '*inhw*'; ls /var/lib/inhw").out
    assert ("journal.json" in left.split(), "/" in left, HOOK in left) == (True, False, False), left
    host.until(IN_HARDWARE)


@pytest.fixture(scope="module")
def contained(host, offloading):
    host.sh("[ -e /usr/bin/inhw ] || dpkg -i inhw.deb; systemctl stop inhw", timeout=SLOW)
    container_rig.contain_ovs(host)
    host.until(IN_HARDWARE)


def test_a_restart_of_a_contained_ovs_is_refused_until_its_command_is_configured(host, contained):
    daemon, policy = "pidof ovs-vswitchd", "ovs-vsctl --if-exists get Open_vSwitch . other_config:tc-policy"
    before = host.sh(daemon).out
    host.write("/root/policy.toml", f'{CONFIG}[ovs]\ntc_policy = "skip_sw"\n')
    refused = host.sh("inhw apply --force --config policy.toml", check=False, timeout=SLOW)
    assert (refused.rc, "restart_command" in refused.err, host.sh(policy).out.strip()) == (1, True, ""), refused
    host.sh("""echo 'restart_command = ["/usr/local/sbin/contained-ovs"]' >> policy.toml""")
    host.sh("inhw apply --force --config policy.toml && inhw plan --exit-code --config policy.toml", timeout=SLOW)
    assert (host.sh(daemon).out != before, host.sh(policy).out.strip()) == (True, "skip_sw")
    host.sh("sed -i /tc_policy/d policy.toml; inhw apply --force --config policy.toml", timeout=SLOW)
    host.until(IN_HARDWARE)


def test_a_bundle_needs_none_of_the_hosts_tools(host, contained):
    hide = "for tool in ovs-{appctl,ofctl,vsctl} ip tc devlink ethtool; do mount --bind /dev/null $(which $tool); done"
    host.sh(f"unshare --mount bash -ec '{hide}; inhw bundle -o bundle.tar.gz'", timeout=SLOW)
    assert "actions:" in host.sh("tar -xOf bundle.tar.gz inhw-bundle/ovs/dump-flows.txt").out


@pytest.fixture(scope="module")
def pod(host, contained, tmp_path_factory):
    container_rig.start_pod(host, container_rig.unpack_image(tmp_path_factory.mktemp("image")))


def test_the_image_finds_a_healthy_host_healthy(host, pod):
    host.until(HEALTHY, timeout=120)
    host.until(IN_HARDWARE)
    assert host.json("runc exec inhw inhw check --json")["status"] == "fine"
    assert host.json("runc exec inhw inhw doctor --json", check=False)["status"] != "blind"


def test_the_image_reports_a_fallback_with_its_cause_and_its_pod(host, pod):
    host.sh(
        """
        ovs-vsctl set Interface $(rep $LAB_PF0 0) external_ids:sandbox=0123abcd external_ids:iface-id=shop_cart-0
        ovs-ofctl add-flow br0 "udp,actions=output(port=$(rep $LAB_PF0 1),max_len=100)"
        send_udp a 192.0.2.2 30000 200 &> /dev/null &
        """
    )
    host.until(f"""{METRICS} | grep '^inhw_scan_software_packet_rate.*cause="unsupported-action"'""", timeout=120)
    assert 'vm="shop/cart-0"' in host.sh(METRICS).out
    report = host.json("runc exec inhw inhw check --json", check=False)
    assert "unsupported-action" in json.dumps(report["causes"])


def test_the_unit_tests_pass_on_python_3_9(tmp_path):
    shutil.copytree(CHECKOUT, tmp_path / "inhw", ignore=shutil.ignore_patterns(".*", "dist", "__pycache__"))
    install = "venv/bin/pip install -q --retries 10"
    script = f"""
        python3 -m venv venv
        export {pip_environment(tmp_path)} HOME=/mnt
        {install} --upgrade pip
        {install} -e ./inhw build hatchling hypothesis kubernetes-validate 'ovs[flow]' pytest
        cd inhw; ../venv/bin/pytest -q --tb=short tests/unit
    """
    subprocess.run(chroot(root(OLD), tmp_path, script), check=True)
