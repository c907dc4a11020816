"""What inhw must not do with nobody at the keyboard: the service's repairs, and libvirt's hook."""

from pathlib import Path

import pytest

from tests.lab import vm_rig
from tests.lab.service_rig import CONFIG
from tests.lab.vm_rig import HOOK, SLOW

ADDRESS = "198.51.100.1/24"
BRIDGES = '[[bridge]]\nname = "br0"\n[[bridge]]\nname = "br1"\n'
FIRST = f'[[nic]]\ndevice = "0000:01:00.0"\nvfs = 4\nbind_vfs = false\naddress = "{ADDRESS}"\n'
UNBRIDGED = '[[nic]]\ndevice = "0000:01:00.1"\nvfs = 1\nbind_vfs = false\n'
TUNNEL = '[[tunnel]]\nname = "vx0"\nbridge = "br1"\ntype = "vxlan"\nremote_ip = "198.51.100.2"\n'
# At the default share, an emulated CPU would take these tests' events for an endless stream, and look once a minute.
HOST = f'{BRIDGES}{FIRST}bridge = "br0"\n{UNBRIDGED}{TUNNEL}[metrics]\ninterval = 600\ncpu_share = 0.5\n'
REPRESENTORS = [f"pf0vf{index}" for index in range(4)]
METRICS = "curl -fsS 127.0.0.1:9947/metrics"
DIAGNOSTICS = f"{METRICS} | grep ^inhw_drift; journalctl -u inhw -u libvirtd -n 25 -o cat; ovs-vsctl show; ip -br a"

PROGRAM = "/usr/local/bin/inhw-hook"
DOMAIN = """<domain type='qemu'><name>guest</name><memory unit='MiB'>32</memory>{metadata}
<os><type arch='x86_64' machine='q35'>hvm</type></os>
<devices><controller type='usb' model='none'/><memballoon model='none'/>{devices}</devices></domain>"""
PAIRS = "<metadata><inhw:pairs xmlns:inhw='urn:inhw:pairs' version='1' teaming='agent'/></metadata>"
START_LIBVIRT = """
printf '%s\\n' 'security_driver = "none"' 'user = "root"' 'group = "root"' 'namespaces = []' 'cgroup_controllers = []' \
    'stdio_handler = "file"' 'seccomp_sandbox = 0' >> /etc/libvirt/qemu.conf
# libvirt would probe every emulator, and start every driver.
find /usr/bin -name 'qemu-system-*' ! -name qemu-system-x86_64 -delete
rm /usr/lib/*/libvirt/connection-driver/*_{nodedev,nwfilter,storage}.so
systemctl start libvirtd
"""


@pytest.fixture(autouse=True)
def diagnostics_on_failure(request, hv):
    failed = request.session.testsfailed
    yield
    if request.session.testsfailed > failed:
        print(hv.sh(f"set +e; {DIAGNOSTICS}", check=False).out)


def ports(hv, bridge):
    return hv.sh(f"ovs-vsctl list-ports {bridge}").out.split()


def is_up(hv, device):
    return "UP" in hv.json(f"ip -json link show {device}")[0]["flags"]


def wait_until_left(hv, kind, target, state):
    """The service publishes a step's state only after it has made the repairs of that look."""
    hv.until(f"""{METRICS} | grep ^inhw_drift_info | grep 'kind="{kind}"' | grep '"{target}"' | grep '"{state}"'""")


def wait_until_no_drift(hv):
    hv.until(f"{METRICS} > /run/metrics; [ $(grep -c '^inhw_drift_steps.* 0' /run/metrics) = 2 ]")


class TestTheService:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def service(cls, hv):
        """br0 is someone else's, and br1 is inhw's. Neither forwards anything."""
        hv.write(CONFIG, HOST)
        hv.sh(
            """
            ovs-vsctl add-br br0 -- set-fail-mode br0 secure
            inhw apply
            ovs-vsctl set-fail-mode br1 secure
            systemctl start inhw
            """,
            timeout=400,
        )
        wait_until_no_drift(hv)
        yield
        hv.sh("systemctl stop inhw")
        assert "Traceback" not in hv.sh("journalctl -u inhw -o cat").out

    def test_it_creates_no_bridge_and_returns_the_ports_to_the_owners_new_one(self, hv):
        hv.sh("ovs-vsctl del-br br0 -- del-br br1")
        for bridge in ("br0", "br1"):
            wait_until_left(hv, "bridge", bridge, "no-bridge")
        assert hv.sh("ovs-vsctl list-br").out == ""
        hv.sh("ovs-vsctl add-br br0 -- set-fail-mode br0 secure -- add-br br1")
        wait_until_no_drift(hv)
        assert (ports(hv, "br0"), ports(hv, "br1")) == (REPRESENTORS, ["vx0"])
        assert hv.sh("ovs-vsctl get-fail-mode br0").out == "secure\n"

    def test_it_undoes_no_apply_of_another_config_and_repairs_what_both_have(self, hv):
        vfs = ", ".join(f'{{index = {index}, bridge = "br0"}}' for index in (0, 2, 3))
        hv.write("/root/other.toml", f"{BRIDGES}{FIRST}vf = [{vfs}]\n{UNBRIDGED}")
        try:
            hv.sh("inhw apply --config /root/other.toml; ovs-vsctl del-port pf0vf0")
            hv.until("ovs-vsctl port-to-br pf0vf0")
            wait_until_left(hv, "port", "pf0vf1", "not-applied")
            assert (ports(hv, "br0"), ports(hv, "br1")) == (["pf0vf0", "pf0vf2", "pf0vf3"], [])
        finally:
            hv.sh("inhw apply")

    def test_it_does_not_raise_a_representor_that_nova_has_unplugged(self, hv):
        """The commands are those of os-vif. The repair of hw-tc-offload shows that the service has looked."""
        hv.sh(
            """
            ovs-vsctl add-port br0 pf1vf0 -- set Interface pf1vf0 external_ids:iface-id=a-port
            ovs-vsctl del-port pf1vf0; ip link set pf1vf0 down
            ethtool -K pf1vf0 hw-tc-offload off
            """
        )
        hv.until("ethtool -k pf1vf0 | grep 'hw-tc-offload: on'")
        wait_until_no_drift(hv)
        assert not is_up(hv, "pf1vf0")

    def test_it_leaves_a_port_that_nova_took_over_however_slowly_it_is_unplugged(self, hv):
        try:
            hv.sh("ovs-vsctl set Interface pf0vf1 external_ids:iface-id=a-port; ethtool -K pf0vf1 hw-tc-offload off")
            hv.until("ethtool -k pf0vf1 | grep 'hw-tc-offload: on'")
            hv.sh("ovs-vsctl del-port pf0vf1")
            wait_until_left(hv, "port", "pf0vf1", "not-ours")
            hv.sh("ip link set pf0vf1 down")
            wait_until_left(hv, "link-up", "pf0vf1", "not-ours")
            assert ("pf0vf1" in ports(hv, "br0"), is_up(hv, "pf0vf1")) == (False, False)
        finally:
            hv.sh("inhw apply")

    def test_a_port_in_conflict_stops_no_other_repair(self, hv):
        hv.sh("ovs-vsctl del-port pf0vf2 -- add-port br0 pf0vf2 tag=20")
        try:
            wait_until_left(hv, "port", "pf0vf2", "not-ours")
            hv.sh("ovs-vsctl del-port pf0vf3")
            hv.until("ovs-vsctl port-to-br pf0vf3")
            assert hv.sh("ovs-vsctl get Port pf0vf2 tag").out == "20\n"
        finally:
            hv.sh("ovs-vsctl del-port pf0vf2")
        hv.until("ovs-vsctl port-to-br pf0vf2")

    def test_an_entry_that_does_not_fit_stops_no_other_repair(self, hv):
        hv.sh("ip link add vx0 type bridge; ethtool -K p0 hw-tc-offload off")
        try:
            hv.until("ethtool -k p0 | grep 'hw-tc-offload: on'")
            hv.until("curl -sS 127.0.0.1:9947/healthz | grep 'a device named vx0 exists'")
        finally:
            hv.sh("ip link delete vx0")

    def test_it_takes_back_no_device_and_no_address_that_was_put_to_another_use(self, hv):
        hv.sh(
            f"""
            ip link add link pf0vf3 name theirs type vlan id 30
            ip address add {ADDRESS} dev theirs
            ip address delete {ADDRESS} dev p0
            ovs-vsctl del-port pf0vf3
            """
        )
        try:
            wait_until_left(hv, "port", "pf0vf3", "not-ours")
            wait_until_left(hv, "address", "p0", "not-ours")
            assert "pf0vf3" not in ports(hv, "br0")
            assert hv.sh("ip -4 address show p0").out == ""
        finally:
            hv.sh("ip link delete theirs")
        hv.until(f"ovs-vsctl port-to-br pf0vf3 && ip address show p0 | grep {ADDRESS}")


class TestTheHook:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def upgraded(cls, hv):
        """libvirt runs, and `inhw install` has replaced the hook of 0.1.0."""
        first = (Path(__file__).parents[1] / "unit/data/qemu-hook-0.1.0").read_text()
        hv.sh(f"install -D /dev/stdin {HOOK}", stdin=first.replace("/usr/bin/inhw-hook", PROGRAM))
        hv.sh(f"cp {PROGRAM} /root/inhw-hook; {START_LIBVIRT}", timeout=SLOW)
        cls.break_program(hv, "echo '#!/nowhere/python3' >")
        assert "Hook script execution failed" in cls.create(hv).err
        assert f"update  {HOOK}" in hv.sh("inhw install --executable /usr/local/bin/inhw", timeout=SLOW).out

    @pytest.fixture(autouse=True)
    def no_guest_afterwards(self, hv):
        yield
        hv.sh("virsh destroy guest", check=False)

    @staticmethod
    def break_program(hv, how):
        hv.sh(f"install /root/inhw-hook {PROGRAM}; {how} {PROGRAM}")

    @staticmethod
    def create(hv, metadata="", devices=""):
        xml = DOMAIN.format(metadata=metadata, devices=devices)
        return hv.sh("virsh create --paused /dev/stdin", stdin=xml, check=False, timeout=SLOW)

    def test_a_domain_without_pairs_starts_and_nothing_of_inhws_runs(self, hv):
        self.break_program(hv, "printf '#!/bin/sh\\ntouch /run/ran; exit 1\\n' >")
        assert self.create(hv).rc == 0
        hv.sh("virsh domstate guest | grep paused; virsh destroy guest; test ! -e /run/ran")

    def test_a_domain_with_pairs_starts_and_is_restored_on_virtio(self, hv):
        self.break_program(hv, "printf '#!/bin/sh\\necho $2 | tee -a /run/calls; exit 1\\n' >")
        assert self.create(hv, PAIRS).rc == 0
        hv.sh("virsh 'save guest /run/saved; restore /run/saved'; virsh domstate guest | grep paused", timeout=SLOW)
        assert hv.read("/run/calls").split() == ["release", "restore"]

    @pytest.mark.parametrize(
        ("how", "reason"), [("chmod a-x", "Permission denied"), ("true", "not free in this host's pool")]
    )
    def test_a_domain_that_comes_with_a_vf_is_refused_with_the_reason(self, hv, how, reason):
        self.break_program(hv, how)
        vf = hv.sh(
            """
            cd /sys/bus/pci/devices/$LAB_PF1
            [ -e virtfn0 ] || echo 1 > sriov_numvfs
            echo 1 > sriov_drivers_autoprobe
            basename $(readlink virtfn0)
            """
        ).out.strip()
        device = vm_rig.hostdev(vf).replace("</hostdev>", "<alias name='ua-inhw-vf-525400000050'/></hostdev>")
        refusal = self.create(hv, PAIRS, device).err
        assert reason in refusal and "guest comes with a VF" in refusal
        assert hv.sh("virsh list --all --name").out.strip() == ""
