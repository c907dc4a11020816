"""Settings of the host that keep a flow in software, whatever the flow does.

The functions that take no `Subject` decide a host fault for both a flow's cause and doctor's finding.
"""

from __future__ import annotations

from collections.abc import Iterator

from offload_checks.causes.subject import Subject
from offload_checks.causes.table import Clue
from offload_checks.model.host import HostState, Qdisc, Upcalls, why_no_offload
from offload_checks.model.policer import Policer
from ovs_flows.model import Switch
from switchdev.model import Inventory, Nic

# At its limit OVS evicts flows as fast as they come, so the count hovers just below.
_AT_THE_LIMIT = 0.95
# What each inline mode leaves out of reach. A match on frag=no needs no IP header.
_BEYOND_INLINE = {
    "network": ("tcp", "udp", "tcp_flags", "icmp", "icmpv6"),
    "link": ("tcp", "udp", "tcp_flags", "icmp", "icmpv6", "ipv4", "ipv6"),
}


def offload_off(switch: Switch) -> Iterator[Clue]:
    if not switch.hw_offload:
        yield Clue("offload-off", "other_config:hw-offload is not true")


def missing_qdisc(qdiscs: dict[str, Qdisc], name: str, internal: bool = False) -> Iterator[Clue]:
    if name not in qdiscs:
        yield Clue("missing-qdisc", f"{name} has no ingress or clsact qdisc")
    elif internal and qdiscs[name].kind != "clsact":
        yield Clue("missing-qdisc", f"{name} has an ingress qdisc, and an internal port needs clsact")


def legacy_mode(nic: Nic) -> Iterator[Clue]:
    if nic.may_have_eswitch and not nic.switchdev:
        mode = f"in {nic.eswitch.mode} mode" if nic.eswitch else "in legacy mode, and shows no eswitch until it has VFs"
        yield Clue("legacy-mode", f"{nic.pci} is {mode}")


def driver_without_offload(host: HostState, nic: Nic) -> Iterator[Clue]:
    if host.inventory and nic.may_have_eswitch and (evidence := why_no_offload(host.inventory, host.kernel, nic)):
        yield Clue("driver-without-offload", evidence)


def tc_offload_off(inventory: Inventory, name: str) -> Iterator[Clue]:
    if inventory.tc_offload.get(name) == "off":
        yield Clue("tc-offload-off", f"hw-tc-offload is off on {name}")


def encap_off(nic: Nic) -> Iterator[Clue]:
    # A driver whose eswitch needs VFs shows none until it enters switchdev mode, and then chooses for itself.
    if nic.eswitch and nic.eswitch.encap_mode == "none" and (nic.switchdev or not nic.eswitch_needs_vfs):
        yield Clue("encap-off", f"{nic.pci} has encap-mode none")


def shallow_inline_mode(nic: Nic) -> Iterator[Clue]:
    if nic.switchdev and nic.eswitch and nic.eswitch.inline_mode in _BEYOND_INLINE:
        yield Clue("inline-mode", f"{nic.pci} has inline-mode {nic.eswitch.inline_mode}")


def flow_limit(upcalls: Upcalls | None, share: float = _AT_THE_LIMIT) -> Iterator[Clue]:
    """Traffic beyond the limit gets no flow, so no flow can carry this cause."""
    if upcalls and upcalls.limit and upcalls.flows >= share * upcalls.limit:
        evidence = f"the datapath holds {upcalls.flows} flows, and the limit is {upcalls.limit}"
        yield Clue("flow-limit", f"{evidence}; a dump takes OVS {upcalls.dump_milliseconds} ms")


def policer_ends_lookup(policer: Policer) -> Iterator[Clue]:
    if policer.conforming != "continue":
        where = f"at pref {policer.priority}" + (f" of {policer.port}" if policer.port else "")
        evidence = f"the {policer.classifier} policer {where} ends in `{policer.conforming}`, and not in `continue`"
        yield Clue("policer-ahead", f"{evidence}, so no packet on the CPU reaches the flower filters behind it")


def before_tc(subject: Subject) -> Iterator[Clue]:
    """Why OVS could add no filter for this port at all."""
    host, name = subject.host, subject.source.name
    interface = host.switch.interface.get(name) if host.switch else None
    if host.switch and (off := list(offload_off(host.switch))):
        yield from off
    elif interface and interface[2].other_config.get("hw-offload-priority") == "none":
        yield Clue("offload-off", f"{name} has hw-offload-priority=none", case="port")
    elif host.qdiscs is not None and host.inventory and name in host.inventory.link:
        yield from missing_qdisc(host.qdiscs, name, subject.source.kind == "internal")


def before_driver(subject: Subject) -> Iterator[Clue]:
    """Why the NIC takes no such filter as it is set up."""
    # OVS reads its policy once, so a filter's own flag outranks the database.
    if subject.skip_hw or (subject.skip_hw is None and subject.policy == "skip_hw"):
        yield Clue("tc-policy", "skip_hw, which OVS sets under tc-policy=skip_hw")
    for port in (subject.source, *(port for _, port in subject.targets)):
        for clue in legacy_mode(port.nic) if port.nic else ():
            yield clue._replace(evidence=f"{clue.evidence}, and {port.name} belongs to it")
            return
    nic, inventory, shape = subject.nic, subject.host.inventory, subject.shape
    if not (nic and nic.eswitch and inventory):
        return
    port_name = subject.source.name if subject.source.name in inventory.eswitch_ports else nic.uplink or ""
    yield from list(driver_without_offload(subject.host, nic)) or tc_offload_off(inventory, port_name)
    if shape.encap or shape.decap:
        yield from encap_off(nic)
    beyond = _BEYOND_INLINE.get(nic.eswitch.inline_mode or "", ())
    deep = [name for name in shape.fields if name.partition(".")[0] in beyond and not name.endswith(".frag")]
    for clue in shallow_inline_mode(nic) if deep and subject.source.kind == "representor" else ():
        yield clue._replace(evidence=f"{clue.evidence}, and the flow matches {deep[-1]}")
