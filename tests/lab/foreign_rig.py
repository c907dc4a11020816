"""Other people's devices, addresses and routes: stacking random ones on a host, and seeing them through `ip`."""

import itertools
import json

NAMESPACE = "blue"
PROTOCOL = 99  # marks their routes and nexthop objects, or is the metric; their devices' names begin with x
OWN_ADDRESSES = ("198.51.100.1", "198.51.100.2", "192.0.2.1")
CLEAR = f"""
    for n in "-n {NAMESPACE}" ""; do
        ip $n -o link | sed -n 's/^[0-9]*: \\(x[^@:]*\\).*/link del \\1/p' | ip $n -force -batch - || true
    done
    ip nexthop flush protocol {PROTOCOL} > /dev/null
    for family in -4 -6; do ip $family route flush table all protocol {PROTOCOL}; done
    ip -4 route flush table all metric {PROTOCOL}
    for prefix in 10.0.0.0/8 198.51.100.128/25 2001:db8::/32; do ip address flush to $prefix || true; done
"""
LOOK = f"""
    for n in "" "-n {NAMESPACE}"; do
        ip $n -j address; ip $n -4 -N -j route show table all; ip $n -6 -N -j route show table all; ip $n -N -j nexthop
    done
"""


def foreign(host):
    """Each thing as a line, which also tells whether its device can still hear, with its MTU if it is a device."""
    tables, found, mtus = [json.loads(line) for line in host.sh(LOOK).out.splitlines()], set(), {}
    for where, (links, *routing) in (("host", tables[:4]), (NAMESPACE, tables[4:])):
        hears = {each["ifname"]: (each["ifname"], "UP" in each["flags"], each.get("master")) for each in links}
        for link in links:
            name = link["ifname"]
            if name.startswith("x"):
                mtus[f"{where}: {hears[name]} on {hears.get(link.get('link'))}"] = link["mtu"]
            if link.get("master", "").startswith("x"):
                found.add(f"{where}: {hears[name]}")
            theirs = (a for a in link["addr_info"] if a["scope"] == "global" and a["local"] not in OWN_ADDRESSES)
            found |= {f"{where}: {address['local']} on {hears[name]}" for address in theirs}
        for route in itertools.chain(*routing):
            if str(PROTOCOL) in (str(route.get("protocol")), str(route.get("metric"))):
                hops = [route, *route.get("nexthops", ())]
                # Its flags tell of the carrier, which comes and goes.
                plain = [{key: value for key, value in hop.items() if key not in ("flags", "nexthops")} for hop in hops]
                found.add(f"{where}: {plain} on {[hears[hop['dev']] for hop in hops if 'dev' in hop]}")
    return dict.fromkeys(found, 0) | mtus


def harmed(before, after):
    """A larger MTU is no harm, and neither is getting a device back from Open vSwitch."""
    freed = {line: line.replace("'ovs-system'", "None") for line in before}
    return [line for line, mtu in before.items() if after.get(line, after.get(freed[line], -1)) < mtu]


class Stacker:
    def __init__(self, random):
        self._random, self._numbers = random, itertools.count(1)

    def script(self, device):
        """Something random on the device. What the kernel refuses, such as a macvlan on a bond's member, is skipped."""
        return "".join(f"ip {line} || true\n" for line in (f"link set {device} up", *self._on(device, depth=0)))

    def _on(self, device, depth):
        n, choose = next(self._numbers), self._random.choice
        name, table, mark = f"x{n}", choose(["main", "7", "4000"]), f"protocol {PROTOCOL}"
        upper = choose([f"vlan id {n}", "macvlan mode bridge", "ipvlan"])
        route = f"-4 route add 10.{n}.0.0/16 table {table} {mark}"
        leaves = [
            [f"address add 10.200.{n}.1/24 dev {device}"],
            [f"address add 198.51.100.{128 + n % 100}/24 dev {device}"],
            [f"address add 2001:db8:{n}::1/64 dev {device} nodad"],
            [f"{route} dev {device}"],
            [f"-4 route add 10.{n}.0.0/16 table {table} protocol kernel metric {PROTOCOL} dev {device}"],
            [f"{route} via 198.51.100.99 dev {device} onlink"],
            [f"{route} via inet6 fe80::1 dev {device}"],
            [f"{route} nexthop via inet6 fe80::1 dev {device} nexthop via inet6 fe80::2 dev {device}"],
            [f"{route} dev lo src {choose(OWN_ADDRESSES)}"],
            [f"-6 route add 2001:db8:{n}::/48 table {table} {mark} via fe80::1 dev {device}"],
            [f"nexthop add id {n} via fe80::1 dev {device} {mark}", f"{route} nhid {n}"],
            [
                f"link add link {device} name {name} netns {NAMESPACE} type {upper}",
                f"-n {NAMESPACE} link set {name} up",
                f"-n {NAMESPACE} address add 10.201.{n}.1/24 dev {name}",
                f"-n {NAMESPACE} {route} via 10.201.{n}.9",
            ],
        ]
        uppers = [
            [f"link add link {device} name {name} up type {upper}"],
            [f"link add link {device} name {name} up type vlan id {n}"],
            [f"link add {name} up type vxlan id {n} dev {device} dstport 8472"],
            [f"link add {name} up type bridge", f"link set {device} master {name}"],
        ]
        if depth < 2 and self._random.random() < 0.35:
            # Taking a port out of inhw's bond would be a change of its own.
            return [*choose(uppers[:3] if device in ("p0", "p1") else uppers), *self._on(name, depth + 1)]
        return choose(leaves)
