"""Settings of the host that keep a flow in software, whatever the flow does."""

from collections.abc import Iterator

from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue
from offload_checks.model.flows import Cause
from offload_checks.model.host import HostState

# At its limit OVS evicts flows as fast as they come, so the count hovers just below.
_NEARLY_FULL = 0.95
# What each inline mode leaves out of reach. A match on frag=no needs no IP header.
_BEYOND_INLINE = {
    "network": ("tcp", "udp", "tcp_flags", "icmp", "icmpv6"),
    "link": ("tcp", "udp", "tcp_flags", "icmp", "icmpv6", "ipv4", "ipv6"),
}


def before_tc(subject: Subject) -> Iterator[Clue]:
    """Why OVS could add no filter for this port at all."""
    host, name = subject.host, subject.source.name
    if host.switch and not host.switch.hw_offload:
        yield Clue("offload-off", "other_config:hw-offload is not true")
        return
    interface = host.switch.interface.get(name) if host.switch else None
    if interface and interface[2].other_config.get("hw-offload-priority") == "none":
        yield Clue("offload-off", f"{name} has hw-offload-priority=none", case="port")
    elif host.qdiscs is not None and host.inventory and name in host.inventory.link:
        qdisc = host.qdiscs.get(name)
        if qdisc is None:
            yield Clue("missing-qdisc", f"{name} has no ingress or clsact qdisc")
        elif subject.source.kind == "internal" and qdisc.kind != "clsact":
            yield Clue("missing-qdisc", f"{name} has an ingress qdisc, and an internal port needs clsact")


def before_driver(subject: Subject) -> Iterator[Clue]:
    """Why the NIC takes no such filter as it is set up."""
    # OVS reads its policy once, so a filter's own flag outranks the database.
    if subject.skip_hw or (subject.skip_hw is None and subject.policy == "skip_hw"):
        yield Clue("tc-policy", "skip_hw, which OVS sets under tc-policy=skip_hw")
    for port in (subject.source, *(port for _, port in subject.targets)):
        if port.nic and port.nic.eswitch and not port.nic.switchdev:
            yield Clue("legacy-mode", f"{port.name} belongs to {port.nic.pci}, which is in legacy mode")
            return
    nic, inventory = subject.nic, subject.host.inventory
    if not (nic and nic.eswitch and inventory):
        return
    gate = subject.source.name if subject.source.name in inventory.eswitch_ports else nic.uplink or ""
    if "unsupported" in (nic.tc_offload, inventory.tc_offload.get(gate)):
        yield Clue("driver-without-offload", f"hw-tc-offload is fixed off in {nic.driver}, the driver of {gate}")
    elif inventory.tc_offload.get(gate) == "off":
        yield Clue("tc-offload-off", f"hw-tc-offload is off on {gate}")
    shape = subject.shape
    if nic.eswitch.encap_mode == "none" and (shape.encap or shape.decap):
        yield Clue("encap-off", f"{nic.pci} has encap-mode none")
    beyond = _BEYOND_INLINE.get(nic.eswitch.inline_mode or "", ())
    deep = [name for name in shape.fields if name.partition(".")[0] in beyond and not name.endswith(".frag")]
    if deep and subject.source.kind == "representor":
        yield Clue(
            "inline-mode", f"{nic.pci} has inline-mode {nic.eswitch.inline_mode}, and the flow matches {deep[-1]}"
        )


def flow_limit(host: HostState) -> Cause | None:
    """Traffic beyond the limit gets no flow, so no flow can carry this cause."""
    upcalls = host.upcalls
    if upcalls is None or not upcalls.limit or upcalls.flows < _NEARLY_FULL * upcalls.limit:
        return None
    return Clue("flow-limit", f"the datapath holds {upcalls.flows} flows, and the limit is {upcalls.limit}").cause()
