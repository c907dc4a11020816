"""The MTU of uplinks, bonds, VFs and representors."""

from dataclasses import replace

from agent.bringup.observe import REPRESENTOR, VF_NETDEV, Observed, link_of
from agent.bringup.resolve import Resolved
from agent.bringup.settings import Setting, Stage, Values, from_link, to_link
from agent.bringup.steps import State
from store.journal import Key
from switchdev import links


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
