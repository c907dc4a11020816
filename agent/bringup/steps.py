"""A step of a plan: one setting, from one value to another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Union

from ovs_flows.changes import BridgeSpec, PortSpec
from store.journal import Key, Value


class Kind(str, Enum):
    """The kinds of setting that the planner has to name, because other steps depend on them."""

    PARAM = "param"
    AUTOPROBE = "autoprobe"
    VF_COUNT = "vf-count"
    VF_DRIVER = "vf-driver"
    VF_NETDEV = "vf-netdev"
    VF_MAC = "vf-mac"
    VF_RATE = "vf-rate"
    ESWITCH_MODE = "eswitch-mode"
    ENCAP_MODE = "encap-mode"
    INLINE_MODE = "inline-mode"
    TC_OFFLOAD = "tc-offload"
    INTERNAL_MTU = "internal-mtu"
    LINK_UP = "link-up"
    ADDRESS = "address"
    ROUTE = "route"
    VLAN = "vlan"
    IPV6 = "ipv6"
    BOND = "bond"
    BOND_MEMBER = "bond-member"
    BOND_WAIT = "bond-wait"
    LAG_WAIT = "lag-wait"
    OVS_OPTION = "ovs-option"
    BRIDGE = "bridge"
    PORT = "port"
    OVS_PURGE = "ovs-purge"
    OVS_RESTART = "ovs-restart"
    TC_SWEEP = "tc-sweep"

    __str__ = str.__str__


class Absent(Enum):
    """The value of a setting whose device doesn't exist, or not yet."""

    ABSENT = None


ABSENT = Absent.ABSENT
State = Union[Value, BridgeSpec, PortSpec, Absent]

DATABASE_KINDS = (Kind.OVS_OPTION, Kind.BRIDGE, Kind.PORT)
WAITS = (Kind.BOND_WAIT, Kind.LAG_WAIT)
# Work that follows a database change. It is not a state of the host, so the journal says whether it is still due.
FOLLOW_UPS = (Kind.OVS_PURGE, Kind.OVS_RESTART, Kind.TC_SWEEP)


@dataclass(frozen=True)
class Step:
    key: Key
    target: str
    before: State
    after: State
    describe: Callable[["Step"], str] = field(compare=False, repr=False)
    disruptive: bool = False  # it interrupts traffic
    accepts: tuple[State, ...] = ()  # values that serve as well as `after`
    optional: bool = False  # the run goes on if the driver can't do it
    endangers: tuple[str, ...] = ()  # the VFs that must not be in use, by PCI address
    keeps: bool = False  # it only puts back what has been lost on the way, so it is not undone

    @property
    def kind(self) -> str:
        return str(self.key.kind)

    @property
    def change(self) -> str:
        """The new value and the old one, in words that are true before the step is taken and after."""
        return f"{self.after}" if self.before in (ABSENT, None) else f"{self.after} (from {self.before})"

    @property
    def description(self) -> str:
        return f"{self.target}: {self.describe(self)}"

    def is_met_by(self, value: State) -> bool:
        return value == self.after or value in self.accepts
