"""Recognises an mlx5 eswitch that no longer hands any packet to the CPU.

A change of the encap mode in switchdev mode destroys the slow path's table and makes another. While a port is up,
rules in the old table keep it alive and first in line, but without the rules that lead to the CPU.
"""

from collections.abc import Iterator
from typing import NamedTuple

from offload_checks.analysis.accounting import port_growth
from offload_checks.model.sample import PortCounters, Sample
from switchdev.drivers import driver_of
from switchdev.model import Nic

ID = "slow-path-broken"
# A packet can be on its way to the CPU as the counters are read.
_FEWEST_PACKETS = 3


class Broken(NamedTuple):
    subject: str
    evidence: str
    fix: str


def is_at_risk(nic: Nic) -> bool:
    """Whether this eswitch can be in that state at all."""
    return nic.switchdev and driver_of(nic).can_lose_slow_path


def broken_slow_paths(before: Sample | None, after: Sample) -> Iterator[Broken]:
    """Either the log or the counters convict an eswitch, and one packet that reaches the CPU acquits it."""
    growth = port_growth(before.counters, after.counters) if before else {}
    for nic in filter(is_at_risk, after.host.inventory.nics if after.host.inventory else ()):
        names = (nic.uplink, *(vf.representor for vf in nic.vfs))
        ports = {name: growth[name] for name in names if name in growth}
        if any(port.cpu_rx_packets for port in ports.values()):
            continue
        evidence = []
        if nic.pci in after.leaked_tables:
            evidence.append('mlx5 has logged "Flow table wasn\'t destroyed" since the eswitch was enabled')
        if before and (lost := _lost(ports, before, after)):
            evidence.append(f"packets from {', '.join(lost)} were lost, and none from any port reached the CPU")
        if evidence:
            yield Broken(
                nic.pci,
                f"{'; '.join(evidence)}. Setting the encap mode in switchdev mode does that, "
                "and cuts off the uplink and the VFs",
                ("" if nic.pci in after.leaked_tables else "First rule out `spoof checking on` in `ip link`. ")
                + f"Have the driver make its tables anew: `devlink dev eswitch set pci/{nic.pci} mode legacy`, then "
                f"`devlink dev eswitch set pci/{nic.pci} mode switchdev`. That replaces the representors, so set them "
                "and the uplink up again, as `inhw apply` does. Under a bond, unbind the VFs first. "
                "Setting the encap mode back does not help.",
            )


def _lost(ports: dict[str, PortCounters], before: Sample, after: Sample) -> list[str]:
    """The representors whose packets went nowhere. An uplink also counts what is not meant for the eswitch."""
    forwarded = any(port.tx_packets > (port.cpu_tx_packets or 0) for port in ports.values())
    if forwarded or "tc" in before.host.failures | after.host.failures:
        return []
    links = after.host.inventory.links if after.host.inventory else ()
    up = {link.name for link in links if link.up}
    silent = [
        name
        for name, port in ports.items()
        if port.role == "representor"
        and name in up
        and port.cpu_rx_packets is not None
        # Where nothing ever got through, one ARP request a second is all that a VM has to show.
        and port.rx_packets >= (_FEWEST_PACKETS if after.counters.ports[name].cpu_rx_packets else 1)
    ]
    if not silent:
        return []
    offloading = {flow.in_port for sample in (before, after) for flow in sample.flows if flow.place == "hardware"}
    return [name for name in silent if name not in offloading]
