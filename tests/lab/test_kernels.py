"""The main job on each kernel's own mlx5, from `init` to `reset`. The tests of a class run in the order written."""

import pytest

from tests.lab.bringup_rig import (
    CONFIG,
    TUNE_UPLINK,
    TUNED,
    TUNNEL_DEVICES,
    apply,
    assert_in_hardware,
    assert_no_table_leaked,
    configure,
    eswitch,
    queues,
    state,
)

ONE_PORT = """
[[bridge]]
name = "br0"

[[nic]]
device = "PF0"
vfs = 2
bridge = "br0"
address = "198.51.100.1/24"
"""
TUNNELS = "".join(
    f'[[tunnel]]\nname = "to-{kind}"\nbridge = "br0"\ntype = "{kind}"\nremote_ip = "198.51.100.2"\nkey = {key}\n'
    for key, kind in enumerate(TUNNEL_DEVICES, 1)
)
# The card's second port is cabled to its first, and plays another host.
FAR_PORT = """
far=$(uplink $LAB_PF1)
ip netns add far
ip link set $far netns far up mtu 1600
ip -n far address add 198.51.100.2/24 dev $far
"""
FAR_PORT_BACK = """
ip -n far link set $(ip netns exec far ls /sys/bus/pci/devices/$LAB_PF1/net) netns 1 mtu 1500
ip netns del far
"""
FAR_TUNNELS = """
ip -n far link add far1 up type vxlan id 1 remote 198.51.100.1 dstport 4789
ip -n far link add far2 up type gretap key 2 remote 198.51.100.1
ip -n far link add far3 up type geneve id 3 remote 198.51.100.1
for key in 1 2 3; do
    ip -n far address add 203.0.113.$((4 * key + 2))/30 dev far$key
    ip -n a address add 203.0.113.$((4 * key + 1))/30 dev nic
done
"""
TENANTS = "vf_netns $LAB_PF0 0 a 192.0.2.1/24; vf_netns $LAB_PF0 1 b 192.0.2.2/24"


def assert_forwards(host):
    """Between the VFs in hardware, and from the host itself to the wire."""
    assert_in_hardware(host, "192.0.2.2", (host, "pf0vf0"), (host, "pf0vf1"))
    host.until("ping -c1 -W1 198.51.100.2", timeout=15)
    assert_no_table_leaked(host)


class Lifecycle:
    kernel, ovs = None, "3.5"

    @pytest.fixture(scope="class")
    def host(self, labs):
        with labs.start(kernel=self.kernel, ovs=self.ovs, loop=True) as (host,):
            host.sh(f"{TUNE_UPLINK}; ip link set $(uplink $LAB_PF0) up mtu 1600")
            host.sh("ovs-vsctl set Open_vSwitch . other_config:max-idle=600000")
            yield host

    @pytest.fixture(scope="class")
    def first_state(self, host):
        return state(host)

    def test_the_config_from_init_fits(self, host, first_state):
        host.sh(f"mkdir -p /etc/inhw; inhw init > {CONFIG}")
        steps = host.json("inhw plan --json")["steps"]
        assert [step["target"] for step in steps if step["kind"] == "eswitch-mode"] == [host.pf0, host.pf1]

    def test_bring_up_and_a_second_apply(self, host, first_state):
        apply(host, ONE_PORT)
        assert (eswitch(host)["mode"], eswitch(host)["encap-mode"], queues(host)) == ("switchdev", "basic", TUNED)
        assert host.sh("cat /sys/class/net/$(uplink $LAB_PF0)/mtu").out == "1600\n"
        assert host.sh("inhw apply").out == "Nothing to do.\n"

    def test_traffic_is_in_hardware_and_check_agrees(self, host):
        host.sh(f"{FAR_PORT}\n{TENANTS}")
        assert_forwards(host)
        result = host.sh(
            'ip netns exec a ping -qi.02 192.0.2.2 >/dev/null & trap "kill $!" EXIT; inhw check --json', check=False
        )
        assert result.rc == 0, result

    def test_reset(self, host, first_state):
        host.sh(f"{FAR_PORT_BACK}\ninhw reset --force")
        assert state(host) == first_state


class TestLinux61(Lifecycle):
    kernel = "6.1"


class TestLinux510(Lifecycle):
    """No eswitch shows until there are VFs, and each change of mode replaces the uplink and picks an encap mode."""

    kernel = "5.10"

    def test_status_does_not_deny_the_eswitch(self, host):
        host.sh("! devlink dev eswitch show pci/$LAB_PF0")
        assert host.sh("inhw status").out.count("no eswitch shows until there are VFs") == 2

    def test_an_address_on_the_uplink_is_not_lost_unasked_nor_by_a_rollback(self, host):
        host.sh("ip address add 203.0.113.5/24 dev $(uplink $LAB_PF0)")
        before = state(host)
        configure(host, ONE_PORT + "mtu = 65000\n")
        assert "has address 203.0.113.5/24, which would stop working" in host.sh("! inhw apply").err
        assert host.sh("! inhw apply --force").err.endswith("rolled back: the host is as it was.\n")
        assert state(host) == before
        host.sh("ip address del 203.0.113.5/24 dev $(uplink $LAB_PF0)")

    def test_a_running_port_gets_another_encap_mode_and_number_of_vfs(self, host):
        apply(host, ONE_PORT.replace("vfs = 2", "vfs = 1"))
        apply(host, ONE_PORT + 'encap_mode = "none"\n')
        assert (eswitch(host)["encap-mode"], queues(host)) == ("none", TUNED)
        host.sh(f"{FAR_PORT}\n{TENANTS}")
        assert_forwards(host)


@pytest.mark.lean_kernel
class TestLean(Lifecycle):
    kernel, ovs = "lean", "4.0"

    def test_a_running_port_gets_another_encap_mode(self, host):
        apply(host, ONE_PORT + 'encap_mode = "none"\n')
        apply(host, ONE_PORT + TUNNELS)
        assert (eswitch(host)["encap-mode"], queues(host)) == ("basic", TUNED)
        host.sh(f"{FAR_PORT}\n{TENANTS}\n{FAR_TUNNELS}")
        assert_forwards(host)

    @pytest.mark.parametrize(("key", "kind"), list(enumerate(TUNNEL_DEVICES, 1)))
    def test_a_tunnel_is_in_hardware_both_ways(self, host, key, kind):
        assert_in_hardware(host, f"203.0.113.{4 * key + 2}", (host, "pf0vf0"), (host, TUNNEL_DEVICES[kind]))


def test_on_debian_13s_kernel_the_driver_without_offload_is_named(labs):
    with labs.start(kernel="6.12") as (host,):
        before = state(host)
        configure(host, ONE_PORT)
        result = host.sh("inhw apply", check=False)
        assert (result.rc, result.out, len(result.err.splitlines())) == (2, "", 1), result
        assert "its driver was built without tc offload" in result.err
        assert state(host) == before
        host.sh("test ! -e /var/lib/inhw/journal.json")
