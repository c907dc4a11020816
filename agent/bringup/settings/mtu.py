"""The MTU of uplinks, bonds, VFs, representors and internal ports."""

from dataclasses import replace

from agent.bringup.observe import REPRESENTOR, VF_NETDEV, Observed, link_of, needed
from agent.bringup.resolve import Resolved
from agent.bringup.settings import Setting, Stage, Values, from_link, to_link
from agent.bringup.steps import Kind, State
from store.journal import Key
from switchdev import links
from switchdev.model import Link


def _wanted(config: Resolved) -> Values:
    for nic, vf, key in config.host_vfs("mtu"):
        if mtu := vf.mtu or nic.vf_mtu:
            yield from ((replace(key, role=role), mtu) for role in (REPRESENTOR, VF_NETDEV))
    yield from ((key, table.mtu) for _, table, key in config.functions("mtu") if table.mtu)
    yield from ((key, uplink.mtu) for uplink, key in config.uplinks("mtu") if uplink.mtu)


def _lowered_along(host: Observed, key: Key, mtu: State) -> list[Key]:
    link = link_of(host, key)
    vlans = (upper for upper in host.inventory.links if link and upper.kind == "vlan" and upper.lower == link.name)
    return [Key("mtu", name=vlan.name) for vlan in vlans]


def _due(host: Observed, link: Link) -> int:
    """The MTU that Open vSwitch means an internal port to have: the least of the bridge's devices."""
    interfaces = host.switch.interface if host.switch else {}
    if link.name not in interfaces or interfaces[link.name][2].mtu_request is not None:
        return link.mtu
    bridge = interfaces[link.name][0].name
    leading = (
        name for name, (owner, _, each) in interfaces.items() if owner.name == bridge and not each.follows_bridge_mtu
    )
    return min((host.inventory.link[name].mtu for name in leading if name in host.inventory.link), default=link.mtu)


def _catch_up(host: Observed, key: Key, _: bool) -> None:
    link = needed(link_of(host, key))
    links.set_mtu(link, _due(host, link))


# Open vSwitch raises only the internal ports that it opened before the device, and it opens ports in no fixed order.
INTERNAL_MTU = Setting(
    Kind.INTERNAL_MTU,
    describe=lambda step: "raise the MTU to that of the bridge's devices, if Open vSwitch has not",
    read=from_link(lambda host, link: link.mtu >= _due(host, link)),
    write=_catch_up,
    journaled=False,
    repairable=True,
)
MTU = Setting(
    "mtu",
    describe=lambda step: f"set the MTU to {step.change}",
    read=from_link(lambda host, link: link.mtu),
    write=to_link(links.set_mtu),
    wanted=_wanted,
    destroys=_lowered_along,
    reset_by_mode=lambda nic: nic.mode_recreates_uplink,
    stage=Stage.DEVICE,
    order=30,
    interrupts=True,  # the driver reopens its queues
    repairable=True,
)
