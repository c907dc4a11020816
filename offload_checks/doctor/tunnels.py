"""Checks of the tunnel devices, and of what the NIC and tc do with their flows."""

import re

from offload_checks.causes.table import Clue
from offload_checks.doctor.facts import CannotCheck, Facts, Problem, Problems, counted, listed, problems
from offload_checks.doctor.software import matches_tunnel_flags
from offload_checks.model.flows import Flow, count_by_key
from offload_checks.model.host import DatapathPort, UdpTunnelPort
from offload_checks.model.shape import IPV4, IPV6, Shape
from ovs_flows.model import GRE_TYPES
from switchdev.drivers import driver_of


def vxlan_port_unregistered(facts: Facts) -> Problems:
    untold = []
    for device in facts.tunnel_devices:
        number = device.name.removeprefix("vxlan_sys_")
        if device.type != "vxlan" or not re.fullmatch(r"[0-9]{1,5}", number):
            continue
        facts.require("udp_tunnels")
        lacking = []
        links = facts.inventory.link
        # A driver may empty its table while the port is down.
        for uplink in (nic.uplink for nic in facts.switchdev_nics if nic.uplink in links and links[nic.uplink].up):
            table = facts.host.udp_tunnel_ports.get(uplink)
            if table is None:
                untold.append((uplink, device))
            elif UdpTunnelPort("vxlan", int(number)) not in table:
                lacking.append(f"{uplink} ({listed(str(each.port) for each in table) or 'empty'})")
        if lacking:
            yield Problem(
                device.name,
                f"UDP port {number} is not in the tunnel port table of {listed(lacking)}, "
                "so the NIC refuses this VXLAN's encap and decap",
                "Look at `ethtool --show-tunnels` and `ethtool -k`: rx-udp_tunnel-port-offload must be on. "
                "The table is small, so remove tunnels on other UDP ports, or use 4789. "
                "A tunnel device from OVS's out-of-tree module may never announce its port.",
            )
    for uplink, device in untold:
        in_nic = (flow for flow in facts.after.flows if flow.place == "hardware")
        if not any(flow.in_port == device.name or _sends_to(flow, device) for flow in in_nic):
            raise CannotCheck(
                f"{uplink} does not list its UDP tunnel ports, and no flow of {device.name} is in hardware to show "
                "that the NIC knows the port. Run again while the tunnel carries traffic."
            )


def decap_not_offloaded(facts: Facts) -> Problems:
    for device in facts.tunnel_devices:
        inbound = [flow for flow in facts.flows if flow.in_port == device.name and not flow.orphaned]
        if any(flow.place == "hardware" for flow in inbound):
            continue
        refused = sum(flow.count for flow in inbound if _nic_should_take(facts, flow, device))
        if not refused:
            continue
        encaps = sum(flow.count for flow in facts.flows if flow.place == "hardware" and _sends_to(flow, device))
        if not encaps:
            continue
        trap = matches_tunnel_flags(facts)
        if trap and all(driver_of(nic).follows_flow_rules for nic in facts.switchdev_nics):
            continue  # that alone explains it, and has its own finding
        yield Problem(
            device.name,
            f"the NIC has {counted(encaps, 'encap flow')} for it and no decap flow, "
            f"not even the {counted(refused, 'plain one')} sending IP to a VF"
            + (". The driver may also be refusing this OVS's match on tunnel flags" if trap else ""),
            "Run `inhw check --trace 10`. If the driver gives no refusal, it is not getting this device's rules: "
            "use a kernel (5.0 or later) and a driver with indirect tc block offload, and the kernel's own tunnel "
            "modules. If you have those, remove the tunnel ports and add them again.",
        )


def _nic_should_take(facts: Facts, flow: Flow, device: DatapathPort) -> bool:
    """Whether a flow from a tunnel is so plain that any driver that got it would accept it."""
    shape = Shape(*flow.outline, later_stage=bool(flow.chain))
    target = facts.inventory.eswitch_ports.get(flow.outputs[0].port) if flow.outputs else None
    flags = shape.fields.get("tunnel.flags", "")
    return (
        (flow.layer == "tc" or facts.switch.other_config.get("tc-policy") == "skip_sw")
        and not (flow.skip_hw or flow.chain)
        and len(shape.actions) == 1
        and bool(target and target.is_representor)
        and shape.eth_type in (IPV4, IPV6)
        # Each of these gives a driver another reason to refuse a flow from a tunnel.
        and shape.fragment not in ("first", "later")
        and not (shape.keys & {"sctp", "icmp", "icmpv6"} or shape.fields.keys() & {"tunnel.geneve", "tunnel.vxlan"})
        and not ("+oam" in flags or (device.type in GRE_TYPES and "+csum" in flags))
    )


def device_drops_tc_packets(facts: Facts) -> Problems:
    if not facts.switch.hw_offload:
        return
    for device in facts.tunnel_devices:
        link = facts.inventory.link.get(device.name)
        # OVS's own copies of the tunnel drivers register as ovs_vxlan, ovs_gretap and ovs_geneve.
        compat = link is not None and (link.kind or "").startswith("ovs_")
        if not compat and "openvswitch" not in facts.host.kernel.out_of_tree:
            continue
        on_cpu = (flow for flow in facts.after.flows if flow.layer == "tc" and flow.software_packets)
        # A device of that module is a fault whoever sends to it, so there a flow that was not read is no obstacle.
        senders = [flow for flow in on_cpu if (flow.is_read or not compat) and _sends_to(flow, device)]
        sent = sum(flow.software_packets or 0 for flow in senders)
        counters = facts.after.counters.ports.get(device.name)
        # Where the module wraps the kernel's tunnel drivers it is harmless, and only counters can show a fault.
        if not compat:
            facts.require("tc", "counters")
            if not (sent and counters and counters.tx_dropped >= sent):
                continue
        evidence = "it belongs to OVS's out-of-tree module, whose tunnel devices drop what software tc sends them"
        if senders and counters:
            ports = listed(sorted({flow.in_port or "?" for flow in senders}))
            evidence += f": tc sent it {counted(sent, 'packet')} from {ports}, and it has dropped {counters.tx_dropped}"
        yield Problem(
            device.name,
            evidence,
            "Remove the out-of-tree module (openvswitch-datapath-dkms, openvswitch-kmod) and reboot onto the "
            "kernel's own. Until then other_config:tc-policy=skip_sw keeps such flows in the OVS datapath.",
        )


def unasked_gre_checksum(facts: Facts) -> Problems:
    ports = [tunnel.interface for tunnel in facts.tunnels if tunnel.interface.type in GRE_TYPES]
    if not ports:
        return
    peers = count_by_key(
        (output.tunnel.get("dst") or output.tunnel.get("ipv6_dst"), flow)
        for device in facts.tunnel_devices
        if device.type in GRE_TYPES
        for flow in facts.flows
        if _sends_to(flow, device)
        for output in flow.outputs
        if output.tunnel and output.port == device.name and "csum" in output.tunnel_flags
    )
    for address, count in peers.items():
        # Any of these may have made the flow, so one that asks for a checksum accounts for it.
        possible = [port for port in ports if port.options.get("remote_ip", "").lower() in (address, "flow")]
        if not any(port.options.get("csum") == "true" for port in possible):
            for port in possible:
                yield Problem(
                    port.name,
                    f"the port has no csum=true, yet a GRE checksum is added by {counted(count, 'flow')} to {address}. "
                    "A peer that expects none drops the packets, and mlx5 can't offload them",
                    "tc's tunnel_key action adds a checksum unless told `nocsum`, and early releases of OVS "
                    "don't tell it. Upgrade Open vSwitch.",
                )


def gre_options(facts: Facts) -> Problems:
    for _, _, interface in facts.tunnels:
        asked = [name for name in ("csum", "seq") if interface.options.get(name) == "true"]
        if asked and interface.type in GRE_TYPES:
            evidence = f"it sets {listed(f'options:{name}=true' for name in asked)}, which mlx5 can't offload for GRE"
            yield from problems(interface.name, Clue("gre-checksum", evidence))


def _sends_to(flow: Flow, device: DatapathPort) -> bool:
    return not flow.orphaned and flow.sends_to(device.name)
