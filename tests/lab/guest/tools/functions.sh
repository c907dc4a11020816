# Read by every bash in a guest, through BASH_ENV. PF is a PCI address, such as $LAB_PF0.

# wait_for SECONDS COMMAND...
wait_for() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || { echo "gave up waiting for: $*" >&2; return 1; }
        sleep 0.2
    done
}

# vf_netns PF INDEX NAMESPACE CIDR: the VF's netdev becomes "nic" in the namespace, with carrier and no IPv6.
vf_netns() {
    local net=/sys/bus/pci/devices/$1/virtfn$2/net
    wait_for 60 compgen -G "$net/*" > /dev/null || return
    udevadm settle
    local device=("$net"/*)
    [ -e "/run/netns/$3" ] || ip netns add "$3" || return
    ip netns exec "$3" sh -c 'echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6' &&
        ip link set "${device##*/}" netns "$3" name nic &&
        printf '%s\n' "address add $4 dev nic" "link set lo up" "link set nic up" | ip -n "$3" -batch - &&
        wait_for 60 _has_carrier "$3"
}

_has_carrier() { [[ $(ip -n "$1" link show nic) == *"state UP"* ]]; }

# rep PF INDEX, uplink PF: print the netdev's name.
rep() { _port_netdev "$1" "^pci/$1/.* flavour pcivf .*vfnum $2( |\$)"; }
# From Linux 6.3 the physical port belongs to another devlink instance than the PCI device's.
uplink() { _port_netdev "$1" "flavour physical port ${1##*.} "; }

_port_netdev() {
    local line
    while read -r line; do
        if [[ $line =~ $2 && $line =~ netdev\ ([^ ]+) ]]; then
            echo "${BASH_REMATCH[1]}"
            return
        fi
    done < <(devlink port show)
    echo "devlink has no port of $1 with a netdev and '$2'" >&2
    return 1
}

# hw_packets DEV, sw_packets DEV: sums over the ingress flower filters that exist now.
hw_packets() { _flower_packets "$1" '.hw_packets // 0'; }
sw_packets() { _flower_packets "$1" '.packets - (.hw_packets // 0)'; }

# Some actions never get the hardware's counts, so each filter counts as its busiest action.
_flower_packets() {
    local dump
    dump=$(tc -s -j filter show dev "$1" ingress) &&
        jq "[.[] | select(.kind == \"flower\") | [.options.actions[]?.stats // empty | $2] | max] | add // 0" <<< "$dump"
}

on() { /usr/bin/python3 -IS /opt/lab/tools/harness.py on "$@"; }
firmware() { /usr/bin/python3 -IS /opt/lab/tools/harness.py firmware "$@"; }

bind_driver() {
    local pf
    [ -e /sys/module/mlx5_core ] || modprobe mlx5_core || return
    for pf in "$LAB_PF0" "$LAB_PF1"; do
        [ -e "/sys/bus/pci/devices/$pf/driver" ] || echo "$pf" > /sys/bus/pci/drivers/mlx5_core/bind || return
    done
    udevadm settle --timeout=300
}

# The card starts afresh, in legacy mode with no VFs, and the driver reads its capabilities again.
reload_driver() {
    local pf
    for pf in "$LAB_PF0" "$LAB_PF1"; do
        echo 0 > "/sys/bus/pci/devices/$pf/sriov_numvfs" && echo "$pf" > /sys/bus/pci/drivers/mlx5_core/unbind || return
    done
    for pf in "$LAB_PF0" "$LAB_PF1"; do
        echo 1 > "/sys/bus/pci/devices/$pf/reset" && echo 1 > "/sys/bus/pci/devices/$pf/sriov_drivers_autoprobe" || return
    done
    bind_driver
}
