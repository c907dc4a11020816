"""What the bring-up tests share: configs, and the host as the kernel's and Open vSwitch's own tools show it."""

import json
import time

CONFIG = "/etc/inhw/config.toml"
# The lab's own udev rule then names only the uplinks.
LEAVE_REPRESENTOR_NAMES = (
    'sed -i \'s/=="p\\*"/=="p[01]"/\' /etc/udev/rules.d/75-lab-names.rules; udevadm control --reload'
)
TUNNEL_DEVICES = {"vxlan": "vxlan_sys_4789", "gre": "gre_sys", "geneve": "genev_sys_6081"}


def configure(host, text):
    host.sh("mkdir -p /etc/inhw")
    host.write(CONFIG, text.replace("PF0", host.pf0).replace("PF1", host.pf1))


def apply(host, text, flags=""):
    configure(host, text)
    return host.json(f"inhw apply --json {flags}", timeout=240)


# Left out is what changes by itself: carrier, link-local addresses, and the random MACs of representors and VFs.
# So are the devices that a tunnel's module makes when it is loaded.
STATE = r"""
    for pf in $LAB_PF0 $LAB_PF1; do
        devlink dev eswitch show pci/$pf 2>&1 || [[ $(uname -r) = 5.* ]]
        grep -H . /sys/bus/pci/devices/$pf/sriov_{numvfs,drivers_autoprobe}
        port=$(uplink $pf)
        { ethtool -k $port; ethtool -g $port; ethtool -l $port; } | grep -E '^(hw-tc-offload|RX|TX|Combined):'
    done
    devlink dev param show
    find /sys/kernel/debug/mlx5/*/ -maxdepth 2 -path '*/lag/state' -exec cat {} +
    find /sys/bus/pci/drivers/mlx5_core -maxdepth 1 -name '0000:*' | sort
    grep -H . /proc/sys/net/ipv6/conf/p[01]/disable_ipv6
    ip -j address | jq -c 'sort_by(.ifname)[] | select(.ifname | test("^(gre|gretap|erspan|ip6gre|ip6tnl)0$") | not)
        | [.ifname, .mtu, .master, (.flags | any(. == "UP")),
        [.addr_info[] | select(.scope == "global") | .local]]'
    ip -j link | jq -c '.[] | select(.vfinfo_list) | [.vfinfo_list[].address]'
    ovs-vsctl --bare -- get Open_vSwitch . other_config
    ovs-vsctl --format=csv --no-headings -- --columns=name,tag,trunks,protected,external_ids list Port \
        -- --columns=name,type,options,error list Interface | sort
"""


def state(host):
    return host.sh(STATE).out.splitlines()


def port(host, name):
    """The port's row, by column."""
    table = host.json(f"ovs-vsctl --format=json list Port {name}")
    return dict(zip(table["headings"], table["data"][0], strict=True))


def eswitch(host):
    return host.json("devlink -j dev eswitch show pci/$LAB_PF0")["dev"][f"pci/{host.pf0}"]


# None of these is a default of the driver in either mode, except that legacy mode has a channel for each CPU.
TUNE_UPLINK = "ethtool -G $(uplink $LAB_PF0) rx 512 tx 256"
TUNED = ["RX:", "512", "TX:", "256", "Combined:", "2"]


def queues(host):
    """The first uplink's ring sizes and channels."""
    return host.sh("""
        port=$(uplink $LAB_PF0)
        ethtool -g $port | grep -E '^(RX|TX):' | tail -2; ethtool -l $port | grep Combined | tail -1
    """).out.split()


def mode_sets(host):
    """How often the driver was told to set an eswitch mode, even the one it had, since this was first asked."""
    return int(
        host.sh("""
        cd /sys/kernel/debug/tracing
        if [ ! -e events/kprobes/mode_set ]; then
            echo p:mode_set mlx5_core:mlx5_devlink_eswitch_mode_set >> kprobe_events
            echo 1 > events/kprobes/mode_set/enable
        fi
        awk '$1 == "mode_set" {print $2}' kprobe_profile
        """).out
    )


def assert_no_table_leaked(host):
    """The driver says this when it has to leave its old slow-path table in the packets' way."""
    assert host.sh("dmesg | grep refcount", check=False).out == ""


def ip_packets(host, device):
    """Hardware and software packets of the device's IPv4 filters. ARP comes when it likes, and in software."""
    filters = host.json(f"tc -s -j filter show dev {device} ingress")
    stats = [f["options"]["actions"][-1]["stats"] for f in filters if f["protocol"] == "ip" and "options" in f]
    hardware = sum(each.get("hw_packets", 0) for each in stats)
    return hardware, sum(each["packets"] for each in stats) - hardware


def assert_in_hardware(host, address, *paths):
    """Pings from namespace a come back, and each (host, device) forwards all of them without software."""
    host.until(f"ip netns exec a ping -c4 -i.3 -W2 {address} | grep ' 4 received'", timeout=20)
    before = [ip_packets(where, device) for where, device in paths]
    host.sh(f"ip netns exec a ping -c20 -A -w20 {address}")
    deadline = time.monotonic() + 10  # the driver reads its counters once a second
    for (where, device), (hardware, software) in zip(paths, before, strict=True):
        while (after := ip_packets(where, device))[0] < hardware + 20 and time.monotonic() < deadline:
            time.sleep(0.2)
        filters = f"tc -s filter show dev {device} ingress"
        assert after[0] >= hardware + 20, where.sh(filters).out
        assert after[1] == software, where.sh(filters).out


def vswitchd_pid(host):
    return host.sh("systemctl show -p MainPID --value ovs-vswitchd").out


class Saboteur:
    """Runs inhw in the guest with a fault at one step. One interpreter serves every run, for speed."""

    def __init__(self, host):
        self._host = host
        host.put(__file__.replace("bringup_rig.py", "saboteur.py"), "/root/saboteur.py")
        host.sh("""
            mkfifo /root/orders /root/reports
            PYTHONPATH=/opt/inhw/src /opt/inhw/venv/bin/python /root/saboteur.py >/root/saboteur.log 2>&1 &
        """)

    def run(self, command, **fault):
        """Returns the exit status, the JSON that inhw printed, and the step that was hit."""
        order = json.dumps({"arguments": [*command.split(), "--json"], **fault})
        return json.loads(self._host.sh("cat > /root/orders; cat /root/reports", stdin=order, timeout=240).out)
