"""Three nested guests leave hv1 for hv2, which has VFs for two. Each keeps one TCP connection open throughout.

`guest` is a plain pair. `limited` is on a libvirt network and has an outbound limit. `teamed` was teamed by hand.
hv1 has a userspace bridge too. The tests build on one another, and the last has a guest of its own under OVN.
"""

import json

import pytest

from tests.lab.vm_checks import metrics, wait_for_hardware
from tests.lab.vm_rig import PEER, SLOW, STANDBY, Rig, build_guest, domain_xml, leases, plugged, source_address, wait

pytestmark = pytest.mark.lean_kernel

NUMBERS = {"guest": 50, "limited": 51, "teamed": 52}
MACS = {name: f"52:54:00:00:00:{number}" for name, number in NUMBERS.items()}
ADDRESSES = {name: f"192.0.2.{number}" for name, number in NUMBERS.items()}
URI = "qemu+ssh://hv2/system"
EVACUATE = f"inhw evacuate {URI} --unsafe --timeout 300"
NETWORK = """
virsh net-define /dev/stdin <<< "<network><name>tenants</name><forward mode='bridge'/><bridge name='br0'/>
    <virtualport type='openvswitch'/></network>"
virsh net-start tenants
"""
OVN_MAC, OVN_ADDRESS, OVN_PORT = "52:54:00:00:01:53", "10.0.0.53", "0f0e0d0c-0000-4000-8000-000000000053"
CHASSIS = """
ovs-vsctl add-br br-int -- set-fail-mode br-int secure -- set Open_vSwitch . external_ids:system-id=$HOSTNAME \\
    external_ids:ovn-encap-type=geneve external_ids:ovn-encap-ip=198.51.100.${HOSTNAME#hv} \\
    external_ids:ovn-remote=tcp:203.0.113.1:6642 external_ids:ovn-remote-probe-interval=0
systemctl start ovn-host
"""
CENTRAL = f"""
systemctl start ovn-central
wait_for 300 ovn-nbctl show
ovn-sbctl --inactivity-probe=0 set-connection ptcp:6642:203.0.113.1
vf_netns $LAB_PF0 1 tenant 10.0.0.1/24
ip link set $(rep $LAB_PF0 1) up
ovs-vsctl add-port br-int $(rep $LAB_PF0 1) -- set Interface $(rep $LAB_PF0 1) external_ids:iface-id=tenant
ovn-nbctl --timeout=300 ls-add net \\
    -- lsp-add net {OVN_PORT} -- lsp-set-addresses {OVN_PORT} '{OVN_MAC} {OVN_ADDRESS}' \\
    -- lsp-add net tenant -- lsp-set-addresses tenant "$(ip netns exec tenant cat /sys/class/net/nic/address) 10.0.0.1"
"""


def domain(name, mac):
    return domain_xml(quick=True).replace("guest", name).replace(MACS["guest"], mac)


def domains(rig):
    xml = {name: domain(name, mac) for name, mac in MACS.items()}
    bridge = "<source bridge='br0'/><virtualport type='openvswitch'/>"
    network = "<source network='tenants'/><bandwidth><outbound average='12500'/></bandwidth>"
    xml["limited"] = xml["limited"].replace("type='bridge'", "type='network'").replace(bridge, network)
    address = source_address(rig.vf[rig.hv1]).replace("<address", "<address type='pci'")
    primary = f"""<link state='down'/><teaming type='persistent'/></interface>
        <interface type='hostdev' managed='yes'><mac address='{MACS["teamed"]}'/><source>{address}</source>
        <teaming type='transient' persistent='{STANDBY}'/></interface>"""
    xml["teamed"] = xml["teamed"].replace("</interface>", primary)
    return xml


@pytest.fixture(scope="module")
def booted(labs):
    guest = build_guest()
    with labs.start(hosts=2) as hosts:
        rig = Rig(hosts, probes_a_second=1, pools={"hv1": [2, 3, 4], "hv2": [1, 2]})
        rig.set_up_both(guest, PEER)
        rig.on_both(lambda host: host.sh(f"systemctl start inhw & {NETWORK} wait $!", timeout=SLOW))
        rig.hv1.sh("vf_netns $LAB_PF0 0 peer 192.0.2.1/24")
        rig.hv1.sh("ovs-vsctl add-br br-user -- set Bridge br-user datapath_type=netdev")
        for name, xml in domains(rig).items():
            rig.hv1.sh(f"virsh define /dev/stdin; inhw vm enable {name}; virsh start {name}", stdin=xml, timeout=SLOW)
        for address in ADDRESSES.values():
            rig.start_probe(address)
        yield rig


def running(host):
    return host.sh("virsh list --name").out.split()


def vf_settings(host):
    (uplink,) = host.json("ip -j link show p0")
    return {vf["address"]: vf.get("rate", {}).get("max_tx", 0) for vf in uplink["vfinfo_list"]}


def assert_vfs(rig, host, count):
    """That many guests have a VF there, the leases agree, no other VF has a guest's MAC, and all guests answer."""

    def in_guests():
        return {(vf, MACS[name]) for name in running(host) for vf in plugged(host, name)}

    wait(lambda: len(leases(host)) == count and in_guests() == set(leases(host)), f"{count} VFs", 300, pause=3)
    assert vf_settings(host).keys() & set(MACS.values()) == {mac for _, mac in leases(host)}
    for address in ADDRESSES.values():
        rig.wait_for_answers(address)


def test_each_guest_gets_a_vf_and_the_limit_goes_with_it(rig):
    assert_vfs(rig, rig.hv1, 3)
    rates = vf_settings(rig.hv1)
    assert [rates[mac] for mac in MACS.values()] == [0, 100, 0]
    stored = rig.hv1.sh("virsh dumpxml --inactive teamed").out
    assert "hostdev" not in stored and 'teaming="transient"' in stored


def test_a_dry_run_shows_the_plan_and_moves_nothing(rig):
    plan = rig.hv1.json(f"{EVACUATE} --dry-run --json", timeout=SLOW)["vms"]
    assert [(vm["name"], vm["result"], vm["destination"], bool(vm["without_vf"])) for vm in plan] == [
        (name, "planned", URI, name == "teamed") for name in NUMBERS
    ]
    strict = rig.hv1.sh(f"{EVACUATE} --dry-run --require-vf", check=False, timeout=SLOW)
    assert strict.rc == 1 and "teamed stays here: it would have no VF" in strict.out
    itself = rig.hv1.sh("inhw evacuate qemu:///system", check=False, timeout=SLOW)
    assert itself.rc == 2 and "as this host" in itself.err
    assert (len(leases(rig.hv1)), running(rig.hv2)) == (3, [])


def test_a_hung_qemu_holds_up_no_other_guest(rig):
    host, qemu = rig.hv1, "$(< /run/libvirt/qemu/guest.pid)"
    host.sh(f"kill -STOP {qemu}")
    try:
        host.sh("inhw vm drain --timeout 1", check=False)
        wait(lambda: [mac for _, mac in leases(host)] == [MACS["guest"]], "the others' VFs", timeout=200)
        assert "occupied" in host.sh("virsh domcontrol guest").out
        assert not any(vf_settings(host).values()), "a free VF has kept a limit"
        plan = host.json(f"{EVACUATE} --dry-run --json", check=False, timeout=SLOW)["vms"]
        assert {vm["name"]: "has not answered" in (vm["error"] or "") for vm in plan} == {
            name: name == "guest" for name in NUMBERS
        }
    finally:
        host.sh(f"kill -CONT {qemu}")
    host.sh("inhw vm undrain --timeout 300", timeout=SLOW)
    assert_vfs(rig, host, 3)


def test_all_leave_though_the_command_is_killed_and_run_again(rig):
    source, destination = rig.hosts
    source.sh(f"setsid {EVACUATE} --parallel 2 --bandwidth 1 &> /tmp/migrate.log & echo $! > /tmp/migrate.pid")
    source.until("sleep 2; grep -q 'initiating migration' /var/log/libvirt/qemu/*.log", timeout=400)
    source.sh("kill -KILL -- -$(< /tmp/migrate.pid)")
    done = source.sh(f"{EVACUATE} --parallel 2 --json", timeout=2 * SLOW)
    vms = json.loads(done.out)["vms"]
    assert sorted((vm["name"], vm["result"]) for vm in vms) == [(name, "completed") for name in NUMBERS]
    assert all(0 < vm["pause_seconds"] < vm["seconds"] for vm in vms), vms
    assert (source.sh("virsh list --all --name").out.split(), sorted(running(destination))) == ([], list(NUMBERS))
    assert_vfs(rig, destination, 2)
    assert_vfs(rig, source, 0)
    assert {(vf, mac) for vm in vms for mac, vf in vm["vfs"].items() if vf} == set(leases(destination))
    assert "inhw-" not in source.sh("ovs-vsctl list-ports br0").out
    assert 'inhw_migrations_total{result="cancelled"}' in metrics(source)
    assert "No VM runs on this host." in source.sh(EVACUATE, timeout=SLOW).out


def test_libvirt_guests_saves_guests_that_have_vfs(rig):
    host = rig.hv2
    host.sh("printf '%s\\n' ON_SHUTDOWN=suspend ON_BOOT=start > /etc/default/libvirt-guests")
    host.sh("systemctl start libvirt-guests", timeout=SLOW)
    host.sh("systemctl stop libvirt-guests", timeout=SLOW)
    assert sorted(host.sh("virsh list --all --with-managed-save --name").out.split()) == list(NUMBERS)
    assert (running(host), leases(host)) == ([], [])
    host.sh("systemctl enable inhw; systemctl start libvirt-guests", timeout=SLOW)
    assert_vfs(rig, host, 2)


def test_a_guest_migrates_between_two_ovn_chassis_and_is_offloaded_afterwards(rig):
    source, destination = rig.hosts
    source.sh("kill $(cat /tmp/probe-*.pid); ovs-vsctl del-br br-user")
    rig.on_both(lambda host: host.sh("for name in $(virsh list --name); do virsh destroy $name; done", timeout=SLOW))
    rig.on_both(lambda host: host.sh(CHASSIS, timeout=SLOW))
    source.sh(CENTRAL, timeout=SLOW)
    bridge = "<source bridge='br0'/><virtualport type='openvswitch'/><vlan><tag id='10'/></vlan>"
    port = (
        f"<source bridge='br-int'/><virtualport type='openvswitch'><parameters interfaceid='{OVN_PORT}'/></virtualport>"
    )
    xml = domain("tenant", OVN_MAC).replace(bridge, port)
    source.sh("virsh define /dev/stdin; inhw vm enable tenant; virsh start tenant", stdin=xml, timeout=SLOW)
    rig.start_probe(OVN_ADDRESS, "tenant")
    bound = f"ovs-vsctl --bare --columns=name find Interface external_ids:iface-id={OVN_PORT}"
    bound += " external_ids:ovn-installed=true"
    source.until(f"sleep 2; {bound} | grep ^pf0vf", timeout=300)

    (vm,) = source.json(f"{EVACUATE} --json", timeout=SLOW)["vms"]
    assert [(vm["vfs"][OVN_MAC], OVN_MAC)] == leases(destination)
    representor = destination.until(f"sleep 2; {bound} | grep ^pf0vf", timeout=300).out.strip()
    rig.wait_for_answers(OVN_ADDRESS)
    wait_for_hardware(destination, None, representor, "genev_sys_6081")
    assert leases(source) == []
