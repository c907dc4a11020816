"""All that the rules may read about one shape of flow."""

from __future__ import annotations

from functools import cached_property

from light import record
from offload_checks.causes.ports import Port, Ports
from offload_checks.model.flows import Layer
from offload_checks.model.host import HostState
from offload_checks.model.shape import Output, Shape
from offload_checks.model.versions import Version, parse_version, show_version
from switchdev.model import Nic, Route


@record
class Subject:
    shape: Shape
    source: Port
    layer: Layer | None
    skip_hw: bool | None  # None: its filter was not seen
    peers: tuple[str, ...]  # the addresses that it encapsulates to, when the host has routes
    ports: Ports
    host: HostState
    version: Version | None
    carries: int | None = None  # the IP protocol, where the flow matches none and the stages around it tell
    streams: bool = False  # see `leak_rules.streams`

    @cached_property
    def targets(self) -> list[tuple[Output, Port]]:
        return [
            (output, Port(output.port, "internal", "an internal port") if output.to_host else self.ports[output.port])
            for output in self.shape.outputs
        ]

    @property
    def kernel(self) -> Version | None:
        return parse_version(self.host.kernel.release)

    def driver_may_predate(self, since: Version) -> str | None:
        """If it may, the words for the driver that is needed. Backports exist, so what rests on this is not certain."""
        if self.kernel and self.kernel >= since:
            return None
        running = f", and this is {show_version(self.kernel)}" if self.kernel else ""
        return f"the driver of Linux {show_version(since)} or later{running}"

    @property
    def routes(self) -> list[Route]:
        return [self.host.routes[peer] for peer in self.peers if peer in self.host.routes]

    @cached_property
    def nic(self) -> Nic | None:
        """The NIC that was offered the filter. One on a tunnel or an internal port is for its output's NIC."""
        if self.source.kind in ("tunnel", "internal"):
            nics = [nic for nic in self.host.inventory.nics if nic.switchdev] if self.host.inventory else []
            # A tunnel's filter with no output on a NIC can only be for the host's one card.
            lone = self.source.kind == "tunnel" and len({nic.switch_id for nic in nics}) == 1
            return next((port.nic for _, port in self.targets if port.nic), nics[0] if lone else None)
        return self.source.nic

    @property
    def policy(self) -> str | None:
        return self.host.switch.other_config.get("tc-policy", "none") if self.host.switch else None

    @cached_property
    def traits(self) -> frozenset[str]:
        facts = {
            "ovs": self.layer != "tc",
            "tc": self.layer != "ovs" or self.policy == "skip_sw",
            "hairpin": any(port.name == self.source.name for _, port in self.targets),
            "internal": self.source.kind in ("internal", "unknown"),
        }
        return self.shape.traits | {trait for trait, holds in facts.items() if holds}
