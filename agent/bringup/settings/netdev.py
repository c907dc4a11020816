"""A network device's link state, addresses, IPv6 switch, hw-tc-offload and queues."""

from dataclasses import replace

from agent.bringup.observe import REPRESENTOR, UPLINK, link_of, needed
from agent.bringup.resolve import Resolved
from agent.bringup.settings import Setting, Stage, Values, from_link, from_nic, to_link
from agent.bringup.steps import ABSENT, Kind
from store.journal import Key
from switchdev import ethtool, links


def _wanted_up(config: Resolved) -> Values:
    # The representor's state is the VF's carrier.
    yield from ((replace(key, role=REPRESENTOR), True) for _, _, key in config.host_vfs(Kind.LINK_UP))
    yield from ((key, True) for bond, key in config.bond_members(Kind.LINK_UP) if not bond.external)
    for uplink, key in config.uplinks(Kind.LINK_UP):
        yield key, True
        if uplink.address and uplink.uplink_bridge:
            yield Key(Kind.LINK_UP, name=uplink.uplink_bridge), True


def _wanted_addresses(config: Resolved) -> Values:
    for uplink, key in config.uplinks(Kind.ADDRESS):
        if uplink.address:
            # A bridge port's packets go to the bridge, so the address belongs on the bridge's internal port.
            yield replace(key, item=uplink.address), uplink.uplink_bridge is None
            if uplink.uplink_bridge:
                yield Key(Kind.ADDRESS, name=uplink.uplink_bridge, item=uplink.address), True


def _wanted_tc_offload(config: Resolved) -> Values:
    for wanted, nic in config.nics:
        yield Key(Kind.TC_OFFLOAD, nic.pci, role=UPLINK), True
        yield from ((Key(Kind.TC_OFFLOAD, nic.pci, index, REPRESENTOR), True) for index in range(wanted.vfs))


def _queue_setting(kind: str, field: str, name: str, order: int) -> Setting:
    return Setting(
        kind,
        describe=lambda step: f"keep the {name} at {step.after}",
        read=from_nic(lambda nic: getattr(nic.queues, field) or ABSENT),
        write=to_link(lambda link, size: ethtool.set_queues(link.name, field, size)),
        reset_by_mode=lambda nic: True,
        order=order,
    )


CHANNELS = _queue_setting("channels", "channels", "number of channels", order=10)
RX_RING = _queue_setting("rx-ring", "rx_ring", "RX ring size", order=11)
TX_RING = _queue_setting("tx-ring", "tx_ring", "TX ring size", order=12)
IPV6 = Setting(
    Kind.IPV6,
    describe=lambda step: f"turn IPv6 {'on' if step.after else 'off'}",
    read=from_nic(lambda nic: nic.ipv6),
    write=to_link(links.set_ipv6),
    # Address autoconfiguration on a bond's member keeps Open vSwitch from sharing one tc block among them.
    wanted=lambda config: ((key, False) for _, key in config.bond_members(Kind.IPV6)),
    reset_by_mode=lambda nic: nic.mode_recreates_uplink,
    order=20,
)
LINK_UP = Setting(
    Kind.LINK_UP,
    describe=lambda step: f"set the link {'up' if step.after else 'down'}",
    read=from_link(lambda host, link: link.up),
    write=to_link(links.set_up),
    wanted=_wanted_up,
    reset_by_mode=lambda nic: nic.mode_recreates_uplink,
    stage=Stage.DEVICE,
    order=40,
    interrupts=True,
    repairable=True,
)
ADDRESS = Setting(
    Kind.ADDRESS,
    describe=lambda step: f"{'add' if step.after else 'remove'} address {step.key.item}",
    read=lambda host, key: key.item in link.addresses if (link := link_of(host, key)) else ABSENT,
    write=lambda host, key, present: links.set_address(needed(link_of(host, key)), key.item or "", present),
    wanted=_wanted_addresses,
    stage=Stage.DEVICE,
    order=50,
    repairable=True,
)
TC_OFFLOAD = Setting(
    Kind.TC_OFFLOAD,
    describe=lambda step: f"turn hw-tc-offload {'on' if step.after else 'off'}",
    read=from_link(lambda host, link: host.inventory.tc_offload.get(link.name) == "on"),
    write=to_link(lambda link, on: ethtool.set_tc_offload(link.name, on)),
    wanted=_wanted_tc_offload,
    stage=Stage.ESWITCH,
    order=10,
    repairable=True,
)
