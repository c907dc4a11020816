"""Leaving alone the VFs and representors that belong to an orchestrator."""

from collections.abc import Sequence

from agent.bringup.observe import Observed, link_of
from agent.bringup.resolve import Resolved, mismatch
from agent.bringup.steps import Kind, Step
from store.journal import Key
from switchdev.model import MULTIPORT

# What the VFs stand on. Everything else of a port is the host's own: its address, routes, VLAN and MTU.
FOUNDATION = (
    *(Kind.PARAM, Kind.ESWITCH_MODE, Kind.ENCAP_MODE, Kind.INLINE_MODE, Kind.TC_OFFLOAD),
    *(Kind.VF_COUNT, Kind.AUTOPROBE, Kind.BOND, Kind.BOND_MEMBER, Kind.IPV6, Kind.LINK_UP),
)


def is_left_alone(key: Key, resolved: Resolved, host: Observed) -> bool:
    """Whether a setting that inhw once changed stays as it is, though the config no longer names it."""
    if key.pci in resolved.external and (key.vf is not None or key.kind in (Kind.VF_COUNT, Kind.AUTOPROBE)):
        return True
    named = {nic.pci for _, nic in resolved.nics}
    dropped = [nic for nic in host.inventory.nics if nic.pci in resolved.external - named]
    if key.kind == Kind.OVS_OPTION:
        return key.item == "hw-offload" and bool(dropped)
    if key.kind not in FOUNDATION or key.vf is not None:
        return False
    for nic in dropped:
        uplink = host.inventory.link.get(nic.uplink or "")
        master = host.inventory.link.get(uplink.master or "") if uplink else None
        bond = master.name if master and master.kind == "bond" else None
        # With a LAG, the card's ports are one eswitch.
        ports = filter(nic.shares_card, host.inventory.nics) if bond or nic.params.get(MULTIPORT) else [nic]
        if key.pci in {port.pci for port in ports} - named or (bond and link_of(host, key) == master):
            return True
    return False


def refuse_touching(steps: Sequence[Step], resolved: Resolved) -> None:
    """Raises for a plan that would unbind or destroy such VFs, which not even `--force` allows."""
    where = {nic.pci: f"nic[{number}].external_vfs" for number, (_, nic) in enumerate(resolved.nics)}
    problems = []
    for pci in sorted(resolved.external):
        threats = [step for step in steps if step.key.pci == pci and step.endangers]
        # Entering switchdev mode does nothing to VFs that have no driver.
        if all(step.after == "switchdev" for step in threats):
            continue
        cause = next((step for step in threats if step.kind != Kind.VF_DRIVER), None)
        purpose = cause.describe(cause) if cause else "change the card's LAG"
        text = f"the VFs of {pci} belong to an orchestrator, and would have to be unbound to {purpose}."
        advice = "Make the config agree with the host, as `inhw init` does, or have their owner remove them first."
        problems.append((where.get(pci, "nic"), f"{text} {advice}"))
    if problems:
        raise mismatch(resolved.config, problems)
