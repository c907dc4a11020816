"""Checks of Open vSwitch's settings, its ports, and the qdiscs and filters that it keeps on them."""

from shlex import join

from offload_checks.causes import host_rules
from offload_checks.causes.table import Clue
from offload_checks.doctor.facts import Facts, Problem, Problems, counted, problems
from offload_checks.model.flows import count_by_key
from offload_checks.model.policer import ahead_of_flower
from ovs_flows.model import SOURCE_KEY, Port
from switchdev.representors import parse_function

_NEAR_THE_LIMIT = 0.9


def offload_off(facts: Facts) -> Problems:
    return problems("ovs", *host_rules.offload_off(facts.switch))


def skip_hw_policy(facts: Facts) -> Problems:
    if facts.switch.other_config.get("tc-policy") == "skip_hw":
        yield from problems("ovs", Clue("tc-policy", "other_config:tc-policy is skip_hw, so the NIC gets no filter"))


def flow_limit(facts: Facts) -> Problems:
    upcalls = facts.known(facts.host.upcalls, "datapath") if facts.datapath_ports else None
    return problems("ovs", *host_rules.flow_limit(upcalls, _NEAR_THE_LIMIT))


def port_without_qdisc(facts: Facts) -> Problems:
    if facts.switch.hw_offload:
        bonds = [bond.name for nic in facts.switchdev_nics if (bond := facts.bond_of(nic))]
        for name in sorted({*facts.switchdev_ports, *bonds} & {port.name for port in facts.datapath_ports}):
            yield from problems(name, *host_rules.missing_qdisc(facts.qdiscs, name))


def tunnel_without_qdisc(facts: Facts) -> Problems:
    if facts.switch.hw_offload:
        for device in facts.tunnel_devices:
            yield from problems(device.name, *host_rules.missing_qdisc(facts.qdiscs, device.name))


def policer_ahead(facts: Facts) -> Problems:
    if facts.switch.hw_offload:
        in_ovs = {port.name for port in facts.datapath_ports}
        for policer in ahead_of_flower([each for each in facts.host.policers if each.port in in_ovs], facts.flows):
            yield from problems(policer.port or "host", *host_rules.policer_ends_lookup(policer))


def _awaits_host(facts: Facts, port: Port) -> bool:
    """A DPU's host takes its VFs along when it shuts down, and inhw keeps their ports for its return."""
    function = parse_function(port.external_ids.get(SOURCE_KEY, "").partition("/")[2])
    return function is not None and function.remote and function.kind != "pf" and port.name not in facts.inventory.link


def stale_ports(facts: Facts) -> Problems:
    for name, (bridge, port, interface) in facts.switch.interface.items():
        if (interface.error or interface.ofport == -1) and not _awaits_host(facts, port):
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
        evidence = f"it has {counted(count, 'filter')} that OVS made and no longer updates"
        yield from problems(device, Clue("orphaned-filter", evidence, case="egress" if egress else ""))
