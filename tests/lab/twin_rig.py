"""A second nested guest, `twin`, which hv2 starts by itself as it boots. It has one NIC on br0, and one under OVN."""

import re

from tests.lab import vm_rig
from tests.lab.vm_rig import SLOW

MAC, ADDRESS = "52:54:00:00:00:51", "192.0.2.51"
OVN_MAC, OVN_ADDRESS, OVN_PORT = "52:54:00:00:01:52", "10.0.0.52", "0f0e0d0c-0000-4000-8000-000000000052"
POOL = (1, 2)

OVN_NIC = f"""
    <interface type='bridge'>
      <source bridge='br-int'/><virtualport type='openvswitch'><parameters interfaceid='{OVN_PORT}'/></virtualport>
      <mac address='{OVN_MAC}'/><model type='virtio'/><driver name='qemu'/><rom enabled='no'/>
    </interface>
  </devices>"""
BEFORE_THE_CUT = f"""
sed -i 's/^vm_pool = .*/vm_pool = {list(POOL)}/' /etc/inhw/config.toml
ovs-vsctl add-br br-int -- set-fail-mode br-int secure -- set Open_vSwitch . external_ids:ovn-encap-type=geneve \\
    external_ids:ovn-encap-ip=198.51.100.2 external_ids:ovn-remote=unix:/run/ovn/ovnsb_db.sock
virsh 'define /tmp/twin.xml; autostart twin'
inhw vm enable twin
systemctl enable inhw-early inhw-apply inhw libvirtd
sync
"""
START_OVN = f"""
systemctl start ovn-central ovn-host
vf_netns $LAB_PF0 0 peer 10.0.0.1/24
ip link set $(rep $LAB_PF0 0) up
ovs-vsctl add-port br-int $(rep $LAB_PF0 0) -- set Interface $(rep $LAB_PF0 0) external_ids:iface-id=peer
wait_for 300 ovn-nbctl show
ovn-nbctl --timeout=300 ls-add net \\
    -- lsp-add net {OVN_PORT} -- lsp-set-addresses {OVN_PORT} '{OVN_MAC} {OVN_ADDRESS}' \\
    -- lsp-add net peer -- lsp-set-addresses peer "$(ip netns exec peer cat /sys/class/net/nic/address) 10.0.0.1"
"""


def _domain(name, mac):
    return vm_rig.domain_xml(quick=True).replace("guest", name).replace(vm_rig.MAC, mac)


def hold_a_vf(host, vf):
    """The domain never runs, but it comes with a VF, so the hook leases that and adds its ports."""
    mac = "52:54:00:00:00:5f"
    xml = _domain("victim", mac).replace("</devices>", vm_rig.hostdev(vf, mac) + "</devices>")
    # Its port outlives the power cut, and libvirt would trip over that if it had a name such as vnet3.
    xml = xml.replace("</interface>", "<teaming type='persistent'/><target dev='victim0'/></interface>")
    host.sh("virsh create --paused /dev/stdin", stdin=xml, timeout=SLOW)


def define_without_a_kernel(host, name, mac, machine="q35"):
    """Its firmware finds nothing to boot, so it never accepts failover."""
    xml = re.sub("<kernel>.*</cmdline>", "", _domain(name, mac)).replace("q35", machine)
    host.sh("virsh define /dev/stdin", stdin=xml, timeout=SLOW)


def prepare(host):
    host.write("/tmp/twin.xml", _domain("twin", MAC).replace("\n  </devices>", OVN_NIC))
    host.sh(BEFORE_THE_CUT, timeout=SLOW)


def start_ovn(host):
    host.sh(START_OVN, timeout=SLOW)


def start_pings(rig):
    for host, address in ((rig.hv1, ADDRESS), (rig.hv2, OVN_ADDRESS)):
        host.sh(f"ip netns exec peer ping -D -O -i 0.5 {address} &> /tmp/twin.pings &")


def _find(host, conditions):
    return host.sh(f"ovs-vsctl --bare --columns=name find Interface {conditions}").out.split()


def representor(host, mac):
    (name,) = _find(host, f"""'external_ids:attached-mac="{mac}"' external_ids:inhw-tap!=none""")
    return name


def bound_by_ovn(host):
    """The interfaces that ovn-controller has wired up as the twin's port."""
    return _find(host, f"external_ids:iface-id={OVN_PORT} external_ids:ovn-installed=true")
