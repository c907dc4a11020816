"""A hypervisor that is OVN's central node and its only chassis. It needs the lean kernel.

    a 10.0.1.10 -- net1 --+
    b 10.0.1.11 --/       r1 -- lrpx 172.24.4.1 -- public -- br-ex -- x 172.24.4.100
    c 10.0.2.10 -- net2 --+

Each letter is a VF in a namespace of that name. A security group admits TCP 80, UDP 53 and ICMP to a, b and c.
r1 translates net1 to 172.24.4.1, and net1 balances 10.0.9.9:80 over b and c. Objects carry Neutron's external_ids.
"""

import contextlib
import json
import shlex

A, B, C, OUTSIDE, VIP = "10.0.1.10", "10.0.1.11", "10.0.2.10", "172.24.4.100", "10.0.9.9"
REPRESENTORS = {"a": "pf0vf0", "b": "pf0vf1", "c": "pf0vf2", "x": "pf0vf3"}
CONFIG = """
[[bridge]]
name = "br-ex"

[[nic]]
device = "0000:01:00.0"
vfs = 4
uplink_bridge = "br-ex"
address = "198.51.100.1/24"
mtu = 1600

[metrics]
interval = 5
cpu_share = 0.5
"""
# Namespace: address, MAC, gateway.
ENDPOINTS = {
    "a": (A, "fa:16:3e:00:00:0a", "10.0.1.1"),
    "b": (B, "fa:16:3e:00:00:0b", "10.0.1.1"),
    "c": (C, "fa:16:3e:00:00:0c", "10.0.2.1"),
    "x": (OUTSIDE, "fa:16:3e:00:00:99", "172.24.4.1"),
}
SERVER = """
import contextlib, select, socket
listener, datagrams = socket.create_server(("", 80)), socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("", 53))
sockets = [listener, datagrams]
while True:
    for each in select.select(sockets, [], [])[0]:
        data = None
        with contextlib.suppress(OSError):
            if each is listener:
                sockets.append(listener.accept()[0])
            elif each is datagrams:
                each.sendto(*each.recvfrom(2000))
            else:
                data = each.send(each.recv(9000))
        if not data and each not in (listener, datagrams):
            sockets.remove(each)
            each.close()
"""
CLIENT = """
import socket, sys, time
rate, targets, held = float(sys.argv[1]), sys.argv[2:], {}
while True:
    began = time.monotonic()
    for target in targets:
        kind, address = target.split("@")
        try:
            if target not in held:
                held[target] = socket.socket(type=socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM)
                held[target].settimeout(2)
                held[target].connect((address, 53 if kind == "udp" else 80))
            held[target].send(b"x" * 100)
            held[target].recv(9000)
            if kind == "new":
                held.pop(target).close()
        except OSError:
            held.pop(target).close()
    time.sleep(max(0, began + 1 / rate - time.monotonic()))
"""


def _vm_port(switch, name):
    address, mac, _ = ENDPOINTS[name]
    return f"""
        lsp-add {switch} port-{name}
        lsp-set-addresses port-{name} '{mac} {address}'
        lsp-set-port-security port-{name} '{mac} {address}'
        set Logical_Switch_Port port-{name} 'external_ids:"neutron:device_id"=vm-{name}'
        set Logical_Switch_Port port-{name} 'external_ids:"neutron:project_id"=acme'
    """


def router_port(router, name, mac, network, switch):
    return f"""
        lrp-add {router} {name} {mac} {network}
        lsp-add {switch} to-{name}
        set Logical_Switch_Port to-{name} type=router addresses=router options:router-port={name}
    """


# Giving acl-add a name also turns its logging on.
TOPOLOGY = f"""
    ls-add net1
    ls-add net2
    ls-add public
    lr-add r1
    set Logical_Switch net1 'external_ids:"neutron:network_name"=frontend'
    set Logical_Router r1 'external_ids:"neutron:router_name"=edge'
    {_vm_port("net1", "a")} {_vm_port("net1", "b")} {_vm_port("net2", "c")}
    {router_port("r1", "lrp1", "fa:16:3e:00:01:01", "10.0.1.1/24", "net1")}
    {router_port("r1", "lrp2", "fa:16:3e:00:02:01", "10.0.2.1/24", "net2")}
    {router_port("r1", "lrpx", "fa:16:3e:00:03:01", "172.24.4.1/24", "public")}
    lsp-add public ln
    set Logical_Switch_Port ln type=localnet addresses=unknown options:network_name=physnet
    lrp-set-gateway-chassis lrpx hv1 20
    pg-add pg_drop port-a port-b port-c
    pg-add sg_web port-a port-b port-c
    acl-add pg_drop from-lport 1001 'inport == @pg_drop && ip' drop
    acl-add pg_drop to-lport 1001 'outport == @pg_drop && ip' drop
    acl-add sg_web from-lport 1002 'inport == @sg_web && ip4' allow-related
    --name=web80 acl-add sg_web to-lport 1002 'outport == @sg_web && ip4 && tcp.dst == 80' allow-related
    --name=dns53 acl-add sg_web to-lport 1002 'outport == @sg_web && ip4 && udp.dst == 53' allow-related
    --name=ping acl-add sg_web to-lport 1002 'outport == @sg_web && ip4 && icmp4' allow-related
    set ACL web80 log=false
    set ACL ping log=false
    set ACL dns53 log=false 'external_ids:"neutron:security_group_rule_id"=rule-dns'
    lr-nat-add r1 snat 172.24.4.1 10.0.1.0/24
    lb-add lb1 {VIP}:80 {B}:80,{C}:80 tcp
    ls-lb-add net1 lb1
"""


def transaction(commands):
    """One ovn-nbctl call for commands that stand one a line. It returns when the chassis has the new rules."""
    joined = " -- ".join(filter(None, map(str.strip, commands.splitlines())))
    return f"ovn-nbctl --wait=hv --timeout=120 -- {joined}"


def _endpoint(index, name):
    address, mac, gateway = ENDPOINTS[name]
    return f"""
        vf_netns $LAB_PF0 {index} {name} {address}/24
        printf '%s\\n' 'link set nic address {mac}' 'route add default via {gateway}' | ip -n {name} -batch -
    """


class Rig:
    def __init__(self, host, config=CONFIG):
        self.host = host
        host.write("/etc/inhw/config.toml", config)
        host.write("/run/server.py", SERVER)
        host.write("/run/client.py", CLIENT)
        ports = "".join(
            f" -- add-port br-int {REPRESENTORS[name]} -- set Interface {REPRESENTORS[name]}"
            f" external_ids:iface-id=port-{name} external_ids:vm-uuid=vm-{name}"
            for name in "abc"
        )
        host.sh(
            f"""
            sysctl -qw net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1
            systemctl start --no-block ovn-central
            inhw apply
            ovs-vsctl add-br br-int -- set-fail-mode br-int secure {ports} -- add-port br-ex {REPRESENTORS["x"]} \\
                -- set Open_vSwitch . external_ids:system-id=hv1 external_ids:ovn-encap-type=geneve \\
                external_ids:ovn-encap-ip=198.51.100.1 external_ids:ovn-remote=unix:/run/ovn/ovnsb_db.sock \\
                external_ids:ovn-bridge-mappings=physnet:br-ex
            systemctl start --no-block ovn-host
            {"".join(_endpoint(index, name) for index, name in enumerate(ENDPOINTS))}
            for name in b c x; do ip netns exec $name python3 -IS /run/server.py &> /run/server-$name.log & done
            wait_for 120 ovn-nbctl --timeout=5 show
            {transaction(TOPOLOGY)}
            wait_for 90 ip netns exec a ping -c1 -W1 {C}
            wait_for 90 ip netns exec a ping -c1 -W1 {OUTSIDE}
            """,
            timeout=600,
        )

    def nbctl(self, commands):
        return self.host.sh(transaction(commands), timeout=150).out

    @contextlib.contextmanager
    def traffic(self, rate, *targets, source="a"):
        """`rate` exchanges a second with each target: tcp@ADDRESS, udp@ADDRESS, or new@ADDRESS, which reconnects."""
        client = shlex.join(["python3", "-IS", "/run/client.py", str(rate), *targets])
        pid = self.host.sh(f"ip netns exec {source} {client} &> /run/client.log & echo $!").out.strip()
        try:
            yield
        finally:
            self.host.sh(f"kill {pid}")

    def inhw(self, command):
        """The JSON report of a command that could inspect the host."""
        result = self.host.sh(f"inhw {command} --json", check=False, timeout=300)
        assert result.rc in (0, 1), result.out + result.err
        return json.loads(result.out)
