"""The settings that bring-up manages, and how each is read from an observed host."""

from enum import Enum, StrEnum

from agent.bringup.observe import Observed
from ovs_flows.changes import BridgeSpec, PortSpec, spec_of
from store.config.values import OFFLOADED_BOND_MODES
from store.journal import Key, Value
from switchdev.model import Link, Nic, Vf


class Kind(StrEnum):
    """These are the `kind` of a step in JSON, and are stored in the journal."""

    PARAM = "param"
    AUTOPROBE = "autoprobe"
    VF_COUNT = "vf-count"
    VF_DRIVER = "vf-driver"
    VF_MAC = "vf-mac"
    ESWITCH_MODE = "eswitch-mode"
    ENCAP_MODE = "encap-mode"
    INLINE_MODE = "inline-mode"
    TC_OFFLOAD = "tc-offload"
    RX_RING = "rx-ring"
    TX_RING = "tx-ring"
    CHANNELS = "channels"
    MTU = "mtu"
    LINK_UP = "link-up"
    ADDRESS = "address"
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


class Absent(Enum):
    """The value of a setting whose device doesn't exist, or not yet."""

    ABSENT = None


ABSENT = Absent.ABSENT
State = Value | BridgeSpec | PortSpec | Absent

UPLINK, REPRESENTOR, VF_NETDEV = "uplink", "representor", "vf"
ESWITCH_FIELDS: dict[str, str] = {
    Kind.ESWITCH_MODE: "mode",
    Kind.ENCAP_MODE: "encap_mode",
    Kind.INLINE_MODE: "inline_mode",
}
QUEUE_FIELDS: dict[str, str] = {Kind.CHANNELS: "channels", Kind.RX_RING: "rx_ring", Kind.TX_RING: "tx_ring"}
LINK_KINDS = (Kind.TC_OFFLOAD, Kind.MTU, Kind.LINK_UP, Kind.ADDRESS, Kind.BOND_MEMBER)
DATABASE_KINDS = (Kind.OVS_OPTION, Kind.BRIDGE, Kind.PORT)
WAITS = (Kind.BOND_WAIT, Kind.LAG_WAIT)
# Work that follows a database change. It is not a state of the host, so the journal says whether it is owed.
CHORES = (Kind.OVS_PURGE, Kind.OVS_RESTART, Kind.TC_SWEEP)


def nic_of(host: Observed, key: Key) -> Nic | None:
    return next((nic for nic in host.inventory.nics if nic.pci == key.pci), None)


def vf_of(host: Observed, key: Key) -> Vf | None:
    nic = nic_of(host, key)
    return next((vf for vf in nic.vfs if vf.index == key.vf), None) if nic else None


def link_of(host: Observed, key: Key) -> Link | None:
    name = key.name
    if key.role == UPLINK:
        name = nic.uplink if (nic := nic_of(host, key)) else None
    elif key.role:
        if (vf := vf_of(host, key)) is None:
            return None
        name = vf.representor if key.role == REPRESENTOR else vf.netdev
    return host.inventory.link.get(name or "")


def current(host: Observed, key: Key) -> State:
    if key.kind in DATABASE_KINDS:
        return _in_database(host, key)
    if key.kind in LINK_KINDS:
        return _on_link(host, key)
    if key.kind == Kind.BOND:
        return link.bond_mode if (link := link_of(host, key)) else None
    if key.kind in (Kind.VF_DRIVER, Kind.VF_MAC):
        if (vf := vf_of(host, key)) is None:
            return ABSENT
        return vf.driver is not None if key.kind == Kind.VF_DRIVER else vf.mac
    return _on_nic(host, nic, key) if (nic := nic_of(host, key)) else ABSENT


def _in_database(host: Observed, key: Key) -> State:
    if host.switch is None:
        return ABSENT
    if key.kind == Kind.OVS_OPTION:
        return host.switch.other_config.get(key.item or "")
    if key.kind == Kind.BRIDGE:
        return BridgeSpec() if key.name in host.switch.bridge else None
    return spec_of(host.switch, key.name) if key.name else ABSENT


def _on_link(host: Observed, key: Key) -> State:
    if (link := link_of(host, key)) is None:
        return ABSENT
    match key.kind:
        case Kind.TC_OFFLOAD:
            return host.inventory.tc_offload.get(link.name) == "on"
        case Kind.MTU:
            return link.mtu
        case Kind.LINK_UP:
            return link.up
        case Kind.ADDRESS:
            return key.item in link.addresses
    master = host.inventory.link.get(link.master or "")
    return master.name if master and master.kind == "bond" else None


def _on_nic(host: Observed, nic: Nic, key: Key) -> State:
    match key.kind:
        case Kind.PARAM:
            return nic.params.get(key.item or "", ABSENT)
        case Kind.AUTOPROBE:
            return nic.autoprobe
        case Kind.VF_COUNT:
            return len(nic.vfs)
        case Kind.IPV6:
            return nic.ipv6
        case Kind.LAG_WAIT:
            return nic.lag_state in (None, "active")
        case Kind.BOND_WAIT:
            bond, uplink = link_of(host, key), host.inventory.link.get(nic.uplink or "")
            return bool(bond and uplink and uplink.master == bond.name and bond.bond_mode in OFFLOADED_BOND_MODES)
        case Kind.ESWITCH_MODE if nic.eswitch_hidden:
            return "legacy"
    if key.kind in QUEUE_FIELDS:
        size: int | None = getattr(nic.queues, QUEUE_FIELDS[key.kind])
        return size or ABSENT
    if key.kind not in ESWITCH_FIELDS or nic.eswitch is None:
        return ABSENT
    value: str | None = getattr(nic.eswitch, ESWITCH_FIELDS[key.kind])
    return value
