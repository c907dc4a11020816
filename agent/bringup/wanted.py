"""The value that each setting should have: the config's, or the original where the config has let go of it."""

from collections.abc import Iterator
from dataclasses import replace

from agent.bringup.mode_change import promised
from agent.bringup.observe import Observed
from agent.bringup.resolve import Fit, has_encap_mode
from agent.bringup.settings import REPRESENTOR, UPLINK, VF_NETDEV, Kind, current
from store.config import BondConfig, NicConfig
from store.journal import Key, Value
from switchdev import cards
from switchdev.model import STEERING, Nic

Wanted = dict[Key, Value]
Setting = tuple[Key, Value]


def configured(fit: Fit) -> Wanted:
    wanted: Wanted = {}
    for config, nic in fit.nics:
        wanted.update(_eswitch(config, nic))
        wanted.update(_vfs(config, nic))
        if fit.bond_of(nic) is None:
            wanted.update(_uplink(config, Key("", nic.pci, role=UPLINK)))
    for bond, members in fit.bonds:
        wanted.update(_bond(bond, members))
    if fit.nics:
        wanted[Key(Kind.OVS_OPTION, item="hw-offload")] = "true"
    if fit.config.ovs.tc_policy:
        wanted[Key(Kind.OVS_OPTION, item="tc-policy")] = fit.config.ovs.tc_policy
    return wanted


def released(host: Observed, kept: Wanted) -> Wanted:
    """What we changed, the config no longer names, and nobody else has changed since."""
    owed = promised(host.journal)
    return {
        change.key: change.original
        for change in host.journal.changes
        if change.key not in kept and owed.get(change.key, current(host, change.key)) in change.written
    }


def _eswitch(config: NicConfig, nic: Nic) -> Iterator[Setting]:
    if (steering := nic.params.get(STEERING)) is not None:
        # Software steering adds and dumps rules much faster, but is not worth leaving switchdev mode for.
        default = "smfs" if steering == "dmfs" and not nic.switchdev else steering
        yield Key(Kind.PARAM, nic.pci, item=STEERING), config.steering_mode or default
    for name, value in config.params.items():
        yield Key(Kind.PARAM, nic.pci, item=name), value
    yield Key(Kind.VF_COUNT, nic.pci), config.vfs
    yield Key(Kind.AUTOPROBE, nic.pci), config.bind_vfs
    yield Key(Kind.ESWITCH_MODE, nic.pci), "switchdev"
    if has_encap_mode(nic):
        yield Key(Kind.ENCAP_MODE, nic.pci), config.encap_mode or "basic"
    inlines = nic.eswitch is not None and nic.eswitch.inline_mode not in (None, "none")
    if config.inline_mode or inlines or cards.needs_inline_mode(nic):
        yield Key(Kind.INLINE_MODE, nic.pci), config.inline_mode or "transport"
    yield Key(Kind.TC_OFFLOAD, nic.pci, role=UPLINK), True


def _vfs(config: NicConfig, nic: Nic) -> Iterator[Setting]:
    for index in range(config.vfs):
        vf = config.settings_of(index)
        yield Key(Kind.TC_OFFLOAD, nic.pci, index, REPRESENTOR), True
        if index in config.vm_pool:
            continue  # the rest is its VM's
        # The representor's state is the VF's carrier.
        yield Key(Kind.LINK_UP, nic.pci, index, REPRESENTOR), True
        if mtu := vf.mtu or config.vf_mtu:
            yield Key(Kind.MTU, nic.pci, index, REPRESENTOR), mtu
            yield Key(Kind.MTU, nic.pci, index, VF_NETDEV), mtu
        if vf.mac:
            yield Key(Kind.VF_MAC, nic.pci, index), vf.mac


def _uplink(config: NicConfig | BondConfig, device: Key) -> Iterator[Setting]:
    yield replace(device, kind=Kind.LINK_UP), True
    if config.mtu:
        yield replace(device, kind=Kind.MTU), config.mtu
    if config.address:
        # A bridge port's packets go to the bridge, so the address belongs on the bridge's internal port.
        yield replace(device, kind=Kind.ADDRESS, item=config.address), config.uplink_bridge is None
        if config.uplink_bridge:
            yield Key(Kind.LINK_UP, name=config.uplink_bridge), True
            yield Key(Kind.ADDRESS, name=config.uplink_bridge, item=config.address), True


def _bond(bond: BondConfig, members: tuple[Nic, ...]) -> Iterator[Setting]:
    for nic in members:
        # Address autoconfiguration on a member keeps Open vSwitch from sharing one tc block among them.
        yield Key(Kind.IPV6, nic.pci, role=UPLINK), False
        if not bond.external:
            yield Key(Kind.LINK_UP, nic.pci, role=UPLINK), True
            yield Key(Kind.BOND_MEMBER, nic.pci, role=UPLINK), bond.name
    if not bond.external:
        yield Key(Kind.BOND, name=bond.name), bond.mode
    yield from _uplink(bond, Key("", name=bond.name))
