"""The check for an eswitch that no longer hands any packet to the CPU.

In mlx5, a change of the encap mode in switchdev mode destroys the slow path's table and makes another. While a port
is up, rules in the old table keep it alive and first in line, but without the rules that lead to the CPU.
"""

from offload_checks.doctor.facts import Facts, Problem, Problems
from offload_checks.model.port_growth import port_growth
from offload_checks.model.sample import PortCounters, Sample
from switchdev.drivers import can_lose_slow_path

# A packet can be on its way to the CPU as the counters are read.
_FEWEST_PACKETS = 3


def broken_slow_path(facts: Facts) -> Problems:
    """Either the kernel's log or the counters can show the fault. One packet that reaches the CPU rules it out."""
    before, after = facts.before, facts.after
    growth = port_growth(before.counters, after.counters) if before else {}
    at_risk = list(filter(can_lose_slow_path, facts.inventory.nics))
    for nic in at_risk:
        ports = {name: growth[name] for name in nic.ports if name in growth}
        if any(port.cpu_rx_packets for port in ports.values()):
            continue
        evidence = []
        if nic.pci in after.leaked_tables:
            evidence.append('the driver has logged "Flow table wasn\'t destroyed" since the eswitch was enabled')
        if before and (lost := _lost(facts, ports, before)):
            evidence.append(f"packets from {', '.join(lost)} were lost, and none from any port reached the CPU")
        if evidence:
            yield Problem(
                nic.pci,
                f"{'; '.join(evidence)}. Setting the encap mode in switchdev mode does that, "
                "and cuts off the uplink and the VFs",
                ("" if nic.pci in after.leaked_tables else "First rule out `spoof checking on` in `ip link`. ")
                + f"Have the driver make its tables anew: `devlink dev eswitch set pci/{nic.pci} mode legacy`, then "
                f"`devlink dev eswitch set pci/{nic.pci} mode switchdev`. That replaces the representors, so set them "
                "and the uplink up again, as `inhw apply` does. Under a bond, unbind the VFs first. "
                "Setting the encap mode back does not help.",
            )
    if at_risk:
        facts.require("kernel_log", "counters")


def _lost(facts: Facts, ports: dict[str, PortCounters], before: Sample) -> list[str]:
    """The representors whose packets went nowhere. An uplink also counts what is not meant for the eswitch."""
    # What matches no rule may leave by the uplink, so only a delivery to a VF shows that something forwards.
    forwarded = any(port.tx_packets > (port.cpu_tx_packets or 0) for port in ports.values() if port.role != "uplink")
    if forwarded or "tc" in before.host.failures | facts.host.failures:
        return []
    up = {link.name for link in facts.inventory.links if link.up}
    silent = [
        name
        for name, port in ports.items()
        if port.role == "representor"
        and name in up
        and port.cpu_rx_packets is not None
        # Where nothing ever got through, one ARP request a second is all that a VM has to show.
        and port.rx_packets >= (_FEWEST_PACKETS if facts.after.counters.ports[name].cpu_rx_packets else 1)
    ]
    if not silent:
        return []
    offloading = {flow.in_port for sample in (before, facts.after) for flow in sample.flows if flow.place == "hardware"}
    return [name for name in silent if name not in offloading]
