"""Hosts that are not blank, and the keys that such hosts need. The tests of a class run in the order written."""

import json
import tomllib

import pytest

from tests.lab.bringup_rig import CONFIG, apply, configure, state

TAGGED = """
[[bridge]]
name = "br0"

[[nic]]
device = "PF0"
vfs = 2
bind_vfs = false
bridge = "br0"
address = "198.51.100.1/24"
mtu = 1600
vlan = 100
route = [{to = "198.51.101.0/24", via = "198.51.100.254"}, {to = "default", via = "198.51.100.254", metric = 700}]
vf = [{index = 0, min_tx_rate = 100, max_tx_rate = 1000, external_ids = {owner = "web 1", "k8s.io/a,b" = "c=d"}}]

[[tunnel]]
name = "vx0"
bridge = "br0"
type = "vxlan"
remote_ip = "198.51.101.2"
external_ids = {site = "far"}

[ovs]
max_idle = 30000
flow_limit = 150000

[metrics]
interval = 600
"""
BRIDGED = (
    TAGGED.replace("vlan = 100", 'vlan = 100\nuplink_bridge = "br-phy"')
    .replace("min_tx_rate = 100, max_tx_rate = 1000", "max_tx_rate = 50")
    .replace('owner = "web 1"', 'theirs = "ours now"')
    .replace("max_idle = 30000", "")
    .replace("150000", "9000")
) + '[[bridge]]\nname = "br-phy"\n'
# The card's second port is cabled to its first, and plays a router that is in VLAN 100 only.
ROUTER = """
    ip netns add far; ip link set p1 up mtu 1600
    ip link add link p1 name tagged type vlan id 100; ip link set tagged netns far up
    ip -n far address add 198.51.100.254/24 dev tagged; ip -n far address add 198.51.101.2/32 dev tagged
"""
BEHIND_THE_ROUTER = "ping -c1 -W2 198.51.101.2"
RATES = "ip -j link show p0 | jq -c '[.[0].vfinfo_list[].rate | [.min_tx, .max_tx]]'"


def whole_state(host):
    more = f"{RATES} || true; ip route; ovs-vsctl --bare --columns=name,external_ids list Interface | sort"
    return state(host) + host.sh(more).out.replace(" linkdown", "").splitlines()


def ids(host, name):
    (pairs,) = host.json(f"ovs-vsctl --format=json --columns=external_ids list Interface {name}")["data"][0]
    return {key: value for key, value in pairs[1] if not key.startswith("inhw")}


def options(host):
    return host.sh("ovs-vsctl --bare --columns=other_config list Open_vSwitch").out.split()


def described(host):
    """The config from `init`, which must leave nothing to do."""
    text = host.sh(f"mkdir -p /etc/inhw; inhw init | tee {CONFIG}").out
    assert host.sh("inhw plan 2>&1", check=False).out == "Nothing to do.\n", text
    return tomllib.loads(text)


class TestKeys:
    @pytest.fixture(scope="class")
    def blank(self, labs):
        with labs.start(loop=True) as (host,):
            host.sh("ovs-vsctl set Open_vSwitch . other_config:max-idle=20000")
            yield host, whole_state(host)

    @pytest.fixture(scope="class")
    def host(self, blank):
        host, _ = blank
        host.sh(ROUTER)
        apply(host, TAGGED)
        return host

    def test_apply_sets_each_of_them(self, host):
        (vlan,) = host.json("ip -d -j -4 address show p0.100")
        assert (vlan["link"], vlan["linkinfo"]["info_data"]["id"], vlan["mtu"]) == ("p0", 100, 1600)
        assert [address["local"] for address in vlan["addr_info"]] == ["198.51.100.1"]
        assert "default via 198.51.100.254 dev p0.100 proto static metric 700" in host.sh("ip route").out
        host.until(BEHIND_THE_ROUTER, timeout=20)
        assert host.json(RATES) == [[100, 1000], [0, 0]]
        assert (ids(host, "pf0vf0"), ids(host, "vx0")) == ({"owner": "web 1", "k8s.io/a,b": "c=d"}, {"site": "far"})
        assert options(host) == ["flow-limit=150000", "hw-offload=true", "max-idle=30000"]

    def test_init_gives_the_config_back(self, host):
        found, written = described(host), tomllib.loads(TAGGED)
        configure(host, TAGGED)
        assert (found["nic"][0]["vf"], found["tunnel"]) == (written["nic"][0]["vf"], written["tunnel"])
        assert (found["ovs"], found["nic"][0]["vlan"], len(found["nic"][0]["route"])) == (written["ovs"], 100, 2)

    def test_the_service_puts_each_of_them_back(self, host):
        before = whole_state(host)
        host.sh("""
            ip link del p0.100; ip link set p0 vf 0 min_tx_rate 0 max_tx_rate 5
            ovs-vsctl set Open_vSwitch . other_config:max-idle=700 -- remove Open_vSwitch . other_config flow-limit \
                -- remove Interface pf0vf0 external_ids owner
            systemctl start inhw
        """)
        try:
            host.until("ip route | grep 'metric 700' && ip route | grep 101.0/24", timeout=60)
        finally:
            print(host.sh("systemctl stop inhw; journalctl -u inhw -o cat").out)
        assert whole_state(host) == before

    def test_only_what_others_have_on_the_vlan_is_a_reason_to_refuse(self, host):
        assert host.json("inhw reset --dry-run --json")["refusals"] == []
        host.sh("ip route add 192.0.2.0/24 via 198.51.100.253")
        result = host.sh("inhw reset --json", check=False)
        host.sh("ip route del 192.0.2.0/24")
        (refusal,) = json.loads(result.out)["refusals"]
        assert (result.rc, refusal.startswith("p0.100 has route 192.0.2.0/24 via 198.51.100.253")) == (1, True)

    def test_a_failure_at_the_end_takes_each_of_them_back(self, host):
        host.sh("ovs-vsctl set Interface pf0vf0 external_ids:theirs=first; ip route add blackhole 203.0.113.0/24")
        before = whole_state(host)
        configure(host, BRIDGED.replace("700}", '700}, {to = "203.0.113.0/24"}'))
        result = host.sh("inhw apply", check=False)
        after = whole_state(host)
        host.sh("ip route del blackhole 203.0.113.0/24")
        assert "the host has another route to 203.0.113.0/24" in result.err, result
        assert (result.rc, "NOT restored" in result.err, after) == (1, False, before), result

    def test_on_a_bridge_the_vlan_is_an_internal_port(self, host):
        apply(host, BRIDGED)
        assert host.sh("ovs-vsctl port-to-br vlan100 -- get Port vlan100 tag").out.split() == ["br-phy", "100"]
        assert host.sh("ip -o link show type vlan; ip -o address show to 198.51.100.1").out.split()[1] == "vlan100"
        host.until(BEHIND_THE_ROUTER, timeout=20)
        assert host.json(RATES) == [[0, 50], [0, 0]]
        assert ids(host, "pf0vf0") == {"theirs": "ours now", "k8s.io/a,b": "c=d"}
        assert options(host) == ["flow-limit=9000", "hw-offload=true", "max-idle=20000"]
        assert described(host)["nic"][0]["vlan_device"] == "vlan100"

    def test_reset_leaves_none_of_them(self, host, blank):
        host.sh("inhw reset; ip -n far link del tagged; ip link set p1 down mtu 1500; ip netns del far")
        assert whole_state(host) == blank[1]


BY_HAND = """
    devlink dev eswitch set pci/$LAB_PF0 mode switchdev
    cd /sys/bus/pci/devices/$LAB_PF0
    echo 0 > sriov_drivers_autoprobe; echo 2 > sriov_numvfs; echo 1 > sriov_drivers_autoprobe
    wait_for 20 ip link show pf0vf1
    ip link set p0 up mtu 9000 vf 0 mac 02:00:00:00:00:10 max_tx_rate 200; ip link set pf0vf0 up
    ip address add 192.0.2.7/24 dev p0 valid_lft 3600 preferred_lft 3600
    ip link add link p0 name underlay up mtu 1600 type vlan id 100
    ip address add 198.51.100.1/24 dev underlay; ip route add 198.51.101.0/24 via 198.51.100.254
    ovs-vsctl set Open_vSwitch . other_config:hw-offload=true -- add-br ovsbr -- add-port ovsbr pf0vf0 tag=10 \
        -- add-port ovsbr vx0 -- set Interface vx0 type=vxlan options:remote_ip=198.51.101.2 options:key=98
"""
BOND_BY_HAND = """
    devlink dev eswitch set pci/$LAB_PF1 mode switchdev
    ip link del underlay; ip address flush dev p0
    ip link add lag type bond mode active-backup miimon 100
    for port in p0 p1; do ip link set $port down; ip link set $port master lag; done
    ip link set lag up
    wait_for 60 grep -q active /sys/kernel/debug/mlx5/$LAB_PF0/lag/state
    ovs-vsctl add-br br-phy -- add-port br-phy lag
    ip link set br-phy up; ip address add 198.51.100.1/24 dev br-phy
"""
# ovn-controller makes br-int, and a tunnel to the other chassis. VF 0 is plugged as Nova does it.
OVN = """
    ovs-vsctl del-br ovsbr -- set Open_vSwitch . external_ids:ovn-remote=unix:/run/ovn/ovnsb_db.sock \
        external_ids:ovn-encap-type=geneve external_ids:ovn-encap-ip=198.51.100.1
    /usr/share/ovn/scripts/ovn-ctl start_sb_ovsdb; /usr/share/ovn/scripts/ovn-ctl start_controller
    ovn-sbctl chassis-add hv2 geneve 198.51.100.2
    wait_for 60 eval 'ovs-vsctl list-ports br-int | grep ovn-'
    ovs-vsctl add-port br-int pf0vf0 -- set Interface pf0vf0 external_ids:iface-id=6f1c external_ids:vm-uuid=77
"""
MARKED = """
[[nic]]
device = "PF0"
vfs = 2
external_vfs = true
address = "198.51.100.1/24"

[metrics]
interval = 600
"""


class TestSetUpByOthers:
    @pytest.fixture(scope="class")
    def host(self, labs):
        with labs.start() as (host,):
            host.sh(BY_HAND)
            yield host

    @pytest.mark.core
    def test_by_hand(self, host):
        found = described(host)
        (nic,) = found["nic"]
        assert (found["bridge"], found["tunnel"][0]["key"]) == ([{"name": "ovsbr"}], 98)
        assert (nic["address"], nic["vlan"], nic["vlan_device"], nic["mtu"]) == (
            "198.51.100.1/24",
            100,
            "underlay",
            9000,
        )
        assert nic["route"] == [{"to": "198.51.101.0/24", "via": "198.51.100.254"}]
        assert nic["vf"] == [
            {"index": 0, "mac": "02:00:00:00:00:10", "bridge": "ovsbr", "vlan": 10, "max_tx_rate": 200, "bind": False},
            {"index": 1, "bind": False, "link_up": False},
        ]

    def test_by_hand_with_vf_lag(self, host):
        host.sh(BOND_BY_HAND)
        (bond,) = described(host)["bond"]
        assert (bond["members"], bond["external"]) == ([host.pf0, host.pf1], True)
        assert (bond["uplink_bridge"], bond["address"]) == ("br-phy", "198.51.100.1/24")

    def test_by_ovn_with_vf_lag(self, host):
        host.sh(OVN)
        before, found = whole_state(host), described(host)
        assert (found["bridge"], "tunnel" in found) == ([{"name": "br-phy", "external": True}], False)
        assert [nic["external_vfs"] for nic in found["nic"]] == [True, True]
        assert host.sh("inhw apply; inhw reset --force").out == "Nothing to do.\n" * 2
        assert whole_state(host) == before


class TestExternalVfs:
    """inhw makes the VFs, as at boot, and Neutron's agent then runs them."""

    @pytest.fixture(scope="class")
    def host(self, labs):
        with labs.start() as (host,):
            apply(host, MARKED)
            host.sh("""
                ovs-vsctl add-br br-int -- set-fail-mode br-int secure \
                    -- add-port br-int pf0vf0 tag=1 -- set Interface pf0vf0 external_ids:iface-id=6f1c
                ip link set p0 vf 0 max_tx_rate 200; ip link set pf0vf0 up mtu 1450
                vf_netns $LAB_PF0 0 tenant 192.0.2.1/24
                cd /sys/bus/pci/devices/$LAB_PF0; basename $(readlink virtfn1) > virtfn1/driver/unbind
                ethtool -K pf0vf1 hw-tc-offload off
            """)
            yield host

    @staticmethod
    def of_vfs(host):
        return [line for line in whole_state(host) if "198.51.100." not in line] + host.sh(
            "ip -n tenant -br link show nic; ethtool -k pf0vf1 | grep hw-tc; pidof ovs-vswitchd"
        ).out.splitlines()

    def test_init_keeps_the_mark(self, host):
        found = described(host)
        assert (found["nic"][0]["external_vfs"], "bridge" in found) == (True, False)

    def test_not_even_force_destroys_them(self, host):
        before = self.of_vfs(host)
        configure(host, MARKED.replace("vfs = 2", 'vfs = 2\nencap_mode = "none"'))
        result = host.sh("inhw apply --force", check=False)
        assert (result.rc, "belong to an orchestrator" in result.err, self.of_vfs(host)) == (2, True, before), result

    def test_the_service_repairs_the_endpoint_and_nothing_of_theirs(self, host):
        configure(host, MARKED)
        before = self.of_vfs(host)
        host.sh("ip address del 198.51.100.1/24 dev p0; systemctl start inhw")
        try:
            host.until("ip address show p0 | grep 198.51.100.1", timeout=60)
        finally:
            print(host.sh("systemctl stop inhw; journalctl -u inhw -o cat").out)
        assert self.of_vfs(host) == before

    def test_reset_takes_only_the_endpoint(self, host):
        before = self.of_vfs(host)
        done = host.json("inhw reset --force --json")["steps"]
        assert [step["description"] for step in done] == ["p0: remove address 198.51.100.1/24"]
        assert [line for line in self.of_vfs(host) if not line.startswith('["p0"')] == before
