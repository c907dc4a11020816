#!/bin/bash
# `make demo` runs this on an emulated hypervisor whose two ports are cabled to each other.
set -euo pipefail

heading() { printf '\n== %s\n' "$*"; }

heading "The card, under Linux $(uname -r)"
ethtool -i "$(uplink "$LAB_PF0")" | grep -E '^(driver|firmware-version)'

# The second port stays a plain NIC and plays another host, with the kernel's own VXLAN.
far=$(uplink "$LAB_PF1")
ip netns add far
ip netns exec far sysctl -qw net.ipv6.conf.default.disable_ipv6=1
ip link set "$far" netns far up mtu 1600
ip -n far -batch - << FAR
address add 198.51.100.2/24 dev $far
link add name overlay up type vxlan id 5 remote 198.51.100.1 dstport 4789
address add 192.0.2.1/24 dev overlay
FAR
# It takes UDP without answering, so that the two streams are the only traffic.
ip netns exec far nft 'add table ip quiet; add chain ip quiet input { type filter hook input priority 0; }
    add rule ip quiet input udp dport 9 drop'

heading "The config"
mkdir -p /etc/inhw
tee /etc/inhw/config.toml << CONFIG
[[bridge]]
name = "br0"

[[nic]]
device = "$LAB_PF0"
vfs = 2
bridge = "br0"
address = "198.51.100.1/24"
mtu = 1600

[[tunnel]]
name = "vx0"
bridge = "br0"
type = "vxlan"
remote_ip = "198.51.100.2"
key = 5
CONFIG

heading "inhw apply"
inhw apply

heading "Two tenants, one on each VF"
for vf in 0 1; do
    vf_netns "$LAB_PF0" $vf tenant$vf 192.0.2.1$vf/24
    wait_for 60 ip netns exec tenant$vf ping -qc1 -W2 192.0.2.1 > /dev/null
    echo "tenant$vf: VF $vf, 192.0.2.1$vf, representor $(rep "$LAB_PF0" $vf)"
done

heading "tenant0 pings the far host through the tunnel. tenant1 sends UDP there, and a rule samples it"
ovs-vsctl -- --id=@ipfix create IPFIX 'targets="127.0.0.1:4739"' \
    -- create Flow_Sample_Collector_Set id=1 bridge="$(ovs-vsctl get Bridge br0 _uuid)" ipfix=@ipfix > /dev/null
ovs-ofctl add-flow br0 "in_port=$(rep "$LAB_PF0" 1),udp,actions=sample(probability=655,collector_set_id=1),normal"
ip netns exec tenant0 ping -q -i 0.01 -w 300 192.0.2.1 > /dev/null &
send_udp tenant1 192.0.2.1:9 15000 50 &
in_hardware() { (($(hw_packets "$(rep "$LAB_PF0" 0)") > 100 && $(hw_packets vxlan_sys_4789) > 100)); }
wait_for 60 in_hardware || { ovs-appctl dpctl/dump-flows -m; exit 1; }

heading "inhw check"
# Status 1 is a finding, which is what we came to see.
inhw check --interval 3 || [ $? = 1 ]

heading "What tc itself has counted in hardware"
echo "into the tunnel:   $(hw_packets "$(rep "$LAB_PF0" 0)") packets"
echo "out of the tunnel: $(hw_packets vxlan_sys_4789) packets"
