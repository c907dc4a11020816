"""What libvirt, Open vSwitch, tc and the service's metrics say of a nested guest's pair."""

import re

from tests.lab.vm_rig import MAC, leases, plugged, wait


def vf_mac(host):
    (uplink,) = host.json("ip -j link show p0")
    return uplink["vfinfo_list"][-1]["address"]


def assert_returned(rig, host):
    wait(lambda: not leases(host), f"{host.name} to free its VF", timeout=200)
    assert vf_mac(host) != MAC
    left = host.sh("ovs-vsctl list-ports br0; ovs-ofctl dump-flows br0").out
    assert not re.search(f"inhw-|cookie=0x6877|{rig.representor[host]}", left), left


def wait_for_hardware(host, mac, representor, inlet, timeout=120):
    """Both ways, a guest's IPv4 flows are `in_hw`, and the NIC's counters for them grow.

    With no `mac`, any flows count: OVN's match only some bits of it.
    """

    def in_hardware():
        counts = []
        for device, key in ((representor, "src_mac"), (inlet, "dst_mac")):
            filters = [each.get("options", {}) for each in host.json(f"tc -s -j filter show dev {device} ingress")]
            wanted = {"eth_type": "ipv4"} | ({key: mac} if mac else {})
            own = [each for each in filters if wanted.items() <= each.get("keys", {}).items()]
            actions = [action for each in own if each.get("in_hw") for action in each["actions"]]
            counts.append(sum(action.get("stats", {}).get("hw_packets", 0) for action in actions))
        return counts

    before = wait(lambda: all(counts := in_hardware()) and counts, "in_hw filters", timeout)
    wait(lambda: all(map(int.__gt__, in_hardware(), before)), "the hardware counters to grow", timeout)


def assert_offloaded(rig):
    """The guest answers through this host's VF, in hardware both ways, and the other host has nothing left."""
    here = rig.here
    rig.wait_for_vf()
    rig.wait_for_answers()
    assert plugged(here) == [rig.vf[here]]
    assert leases(here) == [(rig.vf[here], MAC)]
    wait_for_hardware(here, MAC, rig.representor[here], "$(rep $LAB_PF0 0)" if here is rig.hv1 else "vxlan_sys_4789")
    assert_returned(rig, rig.there)


def metrics(host):
    return host.sh("curl -s localhost:9947/metrics", check=False).out


def completed_migrations(host):
    found = re.search(r'^inhw_migrations_total{result="completed"} (\S+)', metrics(host), re.M)
    return float(found[1]) if found else 0


def wait_for_metric(host, line):
    wait(lambda: line in metrics(host), line, timeout=120)


def outputs(host, flow):
    """Where Open vSwitch would send a frame."""
    trace = host.sh(f"ovs-appctl ofproto/trace --names br0 '{flow}' | grep '^Datapath actions'").out
    actions = re.sub(r"\w+\(.*?\)+", "", trace.partition(":")[2]).strip().split(",")
    return [action for action in actions if action not in ("", "drop", "pop_vlan")]
