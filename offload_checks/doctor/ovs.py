"""Checks of Open vSwitch's settings, its ports, and the qdiscs and filters that it keeps on them."""

from shlex import join, quote

from offload_checks.doctor.facts import Facts, Problem, Problems, counted
from offload_checks.model.flows import count_by_key

_RESTART = "restart Open vSwitch, which interrupts traffic"
_NEARLY_FULL = 0.9


def offload_off(facts: Facts) -> Problems:
    if not facts.switch.hw_offload:
        yield Problem(
            "ovs",
            f"other_config:hw-offload is {facts.switch.other_config.get('hw-offload', 'not set')}",
            f"Run `inhw apply`, or `ovs-vsctl set Open_vSwitch . other_config:hw-offload=true` and {_RESTART}.",
        )


def skip_hw_policy(facts: Facts) -> Problems:
    if facts.switch.other_config.get("tc-policy") == "skip_hw":
        yield Problem(
            "ovs",
            "other_config:tc-policy is skip_hw, so no filter is offered to the NIC",
            f"Run `ovs-vsctl remove Open_vSwitch . other_config tc-policy` and {_RESTART}.",
        )


def flow_limit(facts: Facts) -> Problems:
    upcalls = facts.known(facts.host.upcalls, "datapath") if facts.datapath_ports else None
    if upcalls and upcalls.limit and upcalls.flows >= _NEARLY_FULL * upcalls.limit:
        yield Problem(
            "ovs",
            f"the datapath holds {upcalls.flows} flows, and OVS adds none beyond {upcalls.limit}; "
            f"a dump takes it {upcalls.dump_milliseconds} ms",
            "Raise other_config:flow-limit. OVS lowers the limit when dumps are slow: "
            "then raise n-revalidator-threads, or match on fewer fields.",
        )


def port_without_qdisc(facts: Facts) -> Problems:
    if not facts.switch.hw_offload:
        return
    offloadable = {name for name, port in facts.inventory.eswitch_ports.items() if port.nic.switchdev}
    offloadable |= {bond.name for nic in facts.switchdev_nics if (bond := facts.bond_of(nic))}
    for port in facts.datapath_ports:
        if port.name in offloadable and port.name not in facts.qdiscs:
            yield _no_qdisc(port.name, "its flows stay in the OVS datapath")


def tunnel_without_qdisc(facts: Facts) -> Problems:
    if not facts.switch.hw_offload:
        return
    for device in facts.tunnel_devices:
        if device.name not in facts.qdiscs:
            yield _no_qdisc(device.name, f"{device.type} decap stays in the OVS datapath")


def _no_qdisc(device: str, consequence: str) -> Problem:
    return Problem(
        device,
        f"it has no ingress qdisc to hang filters from, so {consequence}",
        f"Run `tc qdisc add dev {quote(device)} ingress`. If flows still stay out of tc, OVS never set the device up "
        f"for offload: {_RESTART}, and upgrade it if that recurs.",
    )


def stale_ports(facts: Facts) -> Problems:
    for name, (bridge, port, interface) in facts.switch.interface.items():
        if interface.error or interface.ofport == -1:
            removal = ("del-port", bridge.name, name) if port.name == name else ("del-bond-iface", port.name, name)
            yield Problem(
                name,
                f"{bridge.name} lists it, but OVS can't use it: {interface.error or 'its ofport is -1'}",
                f"If the device should exist, bring it back (`inhw apply` does for a VF's representor). "
                f"If not, run `ovs-vsctl {join(removal)}`.",
            )


def orphaned_filters(facts: Facts) -> Problems:
    orphans = count_by_key(((flow.in_port or "host", flow.egress), flow) for flow in facts.flows if flow.orphaned)
    for (device, egress), count in orphans.items():
        yield Problem(
            device,
            f"it has {counted(count, 'filter')} that OVS made and no longer manages; "
            "such filters take packets by rules that nothing updates",
            f"Run `tc filter del dev {quote(device)} {'egress' if egress else 'ingress'}`, "
            "after `tc filter show` has shown that no other tool keeps filters there.",
        )
