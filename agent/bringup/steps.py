"""A step of a plan: one setting, from one value to another."""

from dataclasses import dataclass

from agent.bringup.observe import Observed
from agent.bringup.settings import ABSENT, REPRESENTOR, UPLINK, Kind, State, link_of
from ovs_flows.changes import PortSpec
from store.journal import Key
from switchdev.model import STEERING

KEPT = {Kind.RX_RING: "RX ring size", Kind.TX_RING: "TX ring size", Kind.CHANNELS: "number of channels"}


@dataclass(frozen=True)
class Step:
    key: Key
    target: str
    before: State
    after: State
    disruptive: bool = False  # it interrupts traffic
    accepts: tuple[State, ...] = ()  # values that serve as well as `after`
    optional: bool = False  # the run goes on if the driver can't do it
    endangers: tuple[str, ...] = ()  # the VFs that must not be in use, by PCI address
    strands: str | None = None  # the device whose addresses and routes stop working
    keeps: bool = False  # it only puts back what a mode change has reset

    @property
    def kind(self) -> str:
        return str(self.key.kind)

    @property
    def description(self) -> str:
        return f"{self.target}: {_action(self)}"

    def is_met_by(self, value: State) -> bool:
        return value == self.after or value in self.accepts


def step_json(step: Step) -> dict[str, object]:
    return {"kind": step.kind, "target": step.target, "description": step.description, "disruptive": step.disruptive}


def target_of(host: Observed, key: Key) -> str:
    if key.name:
        return key.name
    if key.pci is None:
        return "Open vSwitch"
    if key.role and (link := link_of(host, key)):
        return link.name
    if key.vf is None:
        return f"{key.pci} uplink" if key.role == UPLINK else key.pci
    return f"{key.pci} VF {key.vf}" + (" representor" if key.role == REPRESENTOR else "")


def _action(step: Step) -> str:
    key, before, after = step.key, step.before, step.after
    was = "" if before in (ABSENT, None) else f" (now {before})"
    match key.kind:
        case Kind.RX_RING | Kind.TX_RING | Kind.CHANNELS:
            return f"keep the {KEPT[Kind(key.kind)]} at {after}{was}"
        case Kind.ENCAP_MODE if step.keeps:
            return f"keep the encap mode at {after}{was}"
        case Kind.PARAM:
            return f"set {'the steering mode' if key.item == STEERING else key.item} to {after}{was}"
        case Kind.AUTOPROBE:
            return "let drivers bind to its VFs" if after else "keep drivers off its VFs"
        case Kind.VF_COUNT:
            return f"set the number of VFs to {after}{was}"
        case Kind.VF_DRIVER:
            return "bind its driver" if after else "unbind its driver"
        case Kind.VF_MAC:
            return f"set the MAC to {after}{was}"
        case Kind.ESWITCH_MODE | Kind.ENCAP_MODE | Kind.INLINE_MODE:
            return f"set the {key.kind.replace('-', ' ')} to {after}{' if the card needs one' if step.accepts else was}"
        case Kind.TC_OFFLOAD:
            return f"turn hw-tc-offload {'on' if after else 'off'}"
        case Kind.MTU:
            return f"set the MTU to {after}{was}"
        case Kind.LINK_UP:
            return f"set the link {'up' if after else 'down'}"
        case Kind.ADDRESS:
            return f"{'add' if after else 'remove'} address {key.item}"
        case Kind.IPV6:
            return f"turn IPv6 {'on' if after else 'off'}"
        case Kind.BOND:
            return f"create the bond in mode {after}" if after else "delete the bond"
        case Kind.BOND_MEMBER:
            return f"join bond {after}" if after else f"leave bond {before}"
        case Kind.BOND_WAIT:
            return f"wait until another tool has built the bond with {key.pci}"
        case Kind.LAG_WAIT:
            return "wait for the hardware LAG"
        case Kind.OVS_OPTION:
            return f"set {key.item}={after}{was}" if after else f"remove {key.item}{was}"
        case Kind.BRIDGE:
            return "create the bridge" if after else "delete the bridge"
        case Kind.OVS_PURGE:
            return "flush cached flows, so that they are set up again in the NIC (no restart is needed)"
        case Kind.OVS_RESTART:
            return "restart, since it reads its offload settings only once"
        case Kind.TC_SWEEP:
            return f"delete the tc filters that it left on {key.item}"
    if not isinstance(after, PortSpec):
        return f"remove from bridge {before.bridge}" if isinstance(before, PortSpec) else "remove from its bridge"
    return (
        f"{'change to a port of' if isinstance(before, PortSpec) else 'add to'} bridge {after.bridge}{_detail(after)}"
    )


def _detail(port: PortSpec) -> str:
    words = [port.type, *(f"{key}={value}" for key, value in port.options)]
    words += [f"VLAN {port.tag}"] if port.tag else []
    words += [f"trunk of {','.join(map(str, port.trunks))}"] if port.trunks else []
    words += ["protected"] if port.protected else []
    return f" ({text})" if (text := ", ".join(filter(None, words))) else ""
