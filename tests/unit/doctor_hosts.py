"""A healthy hypervisor as values, and ways to break it. Its names and addresses double as things to redact."""

from dataclasses import replace

from offload_checks.model.flows import Flow
from offload_checks.model.host import Cpu, DatapathPort, HostState, Kernel, Qdisc, UdpTunnelPort, Upcalls
from offload_checks.model.sample import Counters, PortCounters, Sample, Source
from ovs_flows.model import Bridge, Interface, Port, Switch
from switchdev.model import Eswitch, Inventory, Link, Nic, Route, Vf

PF0, PF1 = "0000:03:00.0", "0000:03:00.1"
PEER = "198.51.100.2"
OPTIONS = dict.fromkeys(
    (
        *("NET_SCH_INGRESS", "NET_CLS_FLOWER", "NET_CLS_ACT", "NET_ACT_MIRRED", "NET_ACT_GACT", "NET_ACT_TUNNEL_KEY"),
        *("NET_TC_SKB_EXT", "MLX5_CLS_ACT", "MLX5_TC_CT"),
    ),
    "y",
)
IP = "eth(src=52:54:00:aa:bb:01,dst=52:54:00:aa:bb:02),eth_type(0x0800),ipv4(dst=10.20.30.0/255.255.255.0,frag=no)"


def flow(number, in_port, actions, place="hardware", match=IP, packets=100, **fields):
    fields = {"layer": "tc", "handle": number} | fields
    return Flow(
        ufid=f"{number:08x}-1111-2222-3333-444444444444",
        in_port=in_port,
        place=place,
        packets=packets,
        hardware_packets=packets if place == "hardware" else 0,
        bytes=packets * 64,
        match=f"recirc_id(0),in_port({in_port}),{match}",
        actions=actions,
        **fields,
    )


def encap(device, flags="df|key"):
    return f"set(tunnel(tun_id=0x1389,dst={PEER},ttl=64,flags({flags}))),{device}"


def decap(place="hardware", device="vxlan_sys_4789", flags="+key", actions="pf0vf0"):
    return flow(2, device, actions, place, f"tunnel(tun_id=0x1389,src={PEER},dst=198.51.100.1,flags({flags})),{IP}")


def port(name, kind="", **options):
    return Port(name, (Interface(name, kind, options, ofport=1),))


def healthy():
    vfs = tuple(Vf(index, f"0000:03:00.{index + 2}", "vfio-pci", representor=f"pf0vf{index}") for index in range(2))
    card = {"driver": "mlx5_core", "total_vfs": 8, "tc_offload": "on", "switch_id": "c4d5e60003f6ceb8"}
    nics = (
        Nic(PF0, uplink="p0", vfs=vfs, eswitch=Eswitch("switchdev", "none", "basic"), iommu_group=7, **card),
        Nic(PF1, uplink="p1", eswitch=Eswitch("legacy", "none", "basic"), iommu_group=8, **card),
    )
    links = (
        Link("p0", 2, mac="b8:ce:f6:e6:d5:c4", mtu=9000, up=True, pci=PF0, addresses=("198.51.100.1/24",)),
        Link("p1", 3, mac="b8:ce:f6:e6:d5:c5", pci=PF1),
        Link("pf0vf0", 4, up=True, pci=PF0, port_name="pf0vf0"),
        Link("pf0vf1", 5, up=True, pci=PF0, port_name="pf0vf1"),
        Link("mgmt-acme", 6, up=True, addresses=("2001:db8:77::5/64",), altnames=("enxb8cef6e6d5aa",)),
        Link("tap-payroll", 7, "tun", up=True),
        Link("vxlan_sys_4789", 8, "vxlan", up=True),
        Link("gre_sys", 9, "gretap", up=True),
        Link("br-acme", 10, "openvswitch", mtu=9000, up=True),
    )
    tap = Interface("tap-payroll", ofport=5, external_ids={"vm-name": "payroll db", "iface-status": "active"})
    ports = (
        *(port("br-acme", "internal"), port("pf0vf0"), port("pf0vf1"), Port("tap-payroll", (tap,))),
        port("to-frankfurt", "vxlan", remote_ip=PEER, key="5001"),
        port("gre1", "gre", remote_ip=PEER, key="7"),
    )
    devices = {"br-acme": "internal", "pf0vf0": "", "pf0vf1": "", "tap-payroll": ""}
    devices |= {"vxlan_sys_4789": "vxlan", "gre_sys": "gre"}
    host = HostState(
        Inventory(nics, links, dict.fromkeys(("p0", "p1", "pf0vf0", "pf0vf1"), "on")),
        Switch("3.5.3", {"hw-offload": "true"}, {"hostname": "hv7.acme.example"}, (Bridge("br-acme", ports),)),
        Kernel("6.12.0-1", OPTIONS, (), "root=/dev/mapper/acme-root intel_iommu=on"),
        qdiscs=dict.fromkeys(devices, Qdisc("ingress")),
        datapath_ports=tuple(DatapathPort(number, *device) for number, device in enumerate(devices.items(), 1)),
        routes={PEER: Route(PEER, "p0", source="198.51.100.1", neighbour="reachable")},
        upcalls=Upcalls(2, 200_000),
        udp_tunnel_ports={"p0": (UdpTunnelPort("vxlan", 4789),)},
        cpus=(Cpu(0, total=200, idle=200),),
    )
    counters = Counters(2, {"vxlan_sys_4789": PortCounters("tunnel", 8)})
    flows = [flow(1, "pf0vf0", encap("vxlan_sys_4789")), decap()]
    return Sample(host, flows, counters, {"tc": Source()}, time=1_700_000_000, clock=2)


def earlier(sample):
    """The same host a second before, with no flows yet."""
    return replace(host(sample, cpus=(Cpu(0, total=100, idle=100),)), flows=[], counters=Counters(1), clock=1)


def host(sample, **changes):
    return replace(sample, host=replace(sample.host, **changes))


def kernel(sample, **changes):
    return host(sample, kernel=replace(sample.host.kernel, **changes))


def switch(sample, **changes):
    return host(sample, switch=replace(sample.host.switch, **changes))


def inventory(sample, **changes):
    return host(sample, inventory=replace(sample.host.inventory, **changes))


def nic(sample, pci=PF0, **changes):
    nics = sample.host.inventory.nics
    return inventory(sample, nics=tuple(replace(each, **changes) if each.pci == pci else each for each in nics))


def link(sample, name, **changes):
    """Change a link, or add it."""
    links = sample.host.inventory.link
    return inventory(
        sample, links=tuple((links | {name: replace(links.get(name, Link(name, 99)), **changes)}).values())
    )


def ports(sample, *added):
    """Add ports to the bridge, in place of any with the same name."""
    bridge, *others = sample.host.switch.bridges
    merged = {each.name: each for each in (*bridge.ports, *added)}
    return switch(sample, bridges=(replace(bridge, ports=tuple(merged.values())), *others))


def route(sample, **changes):
    return host(sample, routes={PEER: replace(sample.host.routes[PEER], **changes)})


def flows(sample, *every):
    return replace(sample, flows=list(every))


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


def bonded(sample, mode="802.3ad", lag="active", blocks=(20, 20, 20)):
    """Both ports in a bond that is a port of the bridge."""
    sample = link(sample, "bond0", kind="bond", bond_mode=mode, mtu=9000, up=True)
    sample = link(link(sample, "p0", master="bond0"), "p1", master="bond0", mtu=9000)
    sample = nic(nic(sample, lag_state=lag), PF1, lag_state=lag, eswitch=Eswitch("switchdev", "none", "basic"))
    qdiscs = {name: Qdisc("ingress", block) for name, block in zip(("bond0", "p0", "p1"), blocks)}
    return host(
        ports(route(sample, device="br-acme"), port("bond0")),
        qdiscs=sample.host.qdiscs | qdiscs,
        datapath_ports=(*sample.host.datapath_ports, DatapathPort(9, "bond0")),
    )
