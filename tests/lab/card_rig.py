"""What the tests of the card share. They drive it with the kernel's own tools only."""

import time

COUNTER_AGE = 1.2  # the driver reads the flow counters once a second


def switchdev(pf, vfs):
    return f"devlink dev eswitch set pci/{pf} mode switchdev; echo {vfs} > /sys/bus/pci/devices/{pf}/sriov_numvfs\n"


def endpoint(pf, vf, namespace, number):
    """A VF in a namespace as 192.0.2.NUMBER. It knows its peers' MACs, so that no ARP disturbs a count."""
    return f"""
        vf_netns {pf} {vf} {namespace} 192.0.2.{number}/24
        ip -n {namespace} link set nic address 02:00:00:00:00:0{number}
        printf 'neigh add 192.0.2.%s lladdr 02:00:00:00:00:0%s dev nic\\n' 1 1 2 2 3 3 | ip -n {namespace} -batch -
    """


def listen(*devices):
    return "".join(f"ip link set {device} up; tc qdisc add dev {device} ingress\n" for device in devices)


def flush(*devices):
    return "".join(f"tc filter del dev {device} ingress\n" for device in devices)


def redirect(source, target, actions="", match=""):
    return (
        f"tc filter add dev {source} ingress {match or 'flower'} {actions} action mirred egress redirect dev {target}\n"
    )


def answers(host, namespace, address, options=""):
    host.until(f"ip netns exec {namespace} ping -c1 -W2 {options} {address}", timeout=30)


def counts(host, device):
    """Hardware and software packets of a device's ingress filters."""
    filters = host.json(f"tc -s -j filter show dev {device} ingress")
    last = [each["options"]["actions"][-1]["stats"] for each in filters if "options" in each]
    hardware = sum(stats.get("hw_packets", 0) for stats in last)
    return hardware, sum(stats["packets"] for stats in last) - hardware


def wait_for_counts(host, device, hardware, software):
    deadline = time.monotonic() + 20
    while (found := counts(host, device)) != (hardware, software):
        assert time.monotonic() < deadline, found


def settled_counts(paths):
    time.sleep(COUNTER_AGE)
    return [counts(*path) for path in paths]


def assert_pings_in_hardware(host, address, *paths, options=""):
    """Five pings from namespace a all come back, and each (host, device) forwards them without software.

    It takes rounds, since a filter's counters start again whenever OVS replaces it, as it does while it learns.
    """
    deadline = time.monotonic() + 30
    answers(host, "a", address, options)
    after = settled_counts(paths)
    while True:
        before = after
        pings = host.sh(f"ip netns exec a ping -c5 -A -W5 {options} {address}", check=False).out
        after = settled_counts(paths)
        offloaded = all(new[0] >= old[0] + 5 and new[1] == old[1] for old, new in zip(before, after, strict=True))
        if offloaded and " 5 received" in pings:
            return
        assert time.monotonic() < deadline, pings + "".join(
            where.sh(f"tc -s filter show dev {device} ingress").out for where, device in paths
        )


def ethtool_counters(host, device):
    lines = host.sh(f"ethtool -S {device}").out.splitlines()[1:]
    return {name.strip(): int(value) for name, value in (line.split(":") for line in lines)}


def offer(host, device, rule, hook="ingress"):
    """Whether the card takes a filter, and what it says. The filter is removed again."""
    result = host.sh(f"""
        tc filter add dev {device} {hook} {rule.replace("flower", "flower verbose", 1)}
        tc filter show dev {device} {hook} {"chain 1" if rule.startswith("chain 1") else ""}
        tc filter del dev {device} {hook} {"chain 1" if rule.startswith("chain 1") else ""}
    """)
    return " in_hw " in result.out, result.err.strip().removeprefix("Warning: ").removeprefix("mlx5_core: ").rstrip(".")


def rebind(pf, vf, meanwhile=""):
    return f"""
        vf=$(basename $(readlink /sys/bus/pci/devices/{pf}/virtfn{vf}))
        echo $vf > /sys/bus/pci/drivers/mlx5_core/unbind
        {meanwhile}
        echo $vf > /sys/bus/pci/drivers/mlx5_core/bind
    """


def refusal(host, script):
    result = host.sh(script, check=False)
    assert result.rc, result
    return result.err
