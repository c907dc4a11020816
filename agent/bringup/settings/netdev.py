"""A network device's link state, IPv6 switch, hw-tc-offload and queues."""

from dataclasses import replace

from agent.bringup.observe import REPRESENTOR, UPLINK
from agent.bringup.resolve import Resolved
from agent.bringup.settings import Setting, Stage, Values, from_link, from_nic, routes_through, to_link
from agent.bringup.steps import ABSENT, Kind
from store.journal import Key
from switchdev import ethtool, links


def _wanted_up(config: Resolved) -> Values:
    # The representor's state is the VF's carrier.
    yield from ((replace(key, role=REPRESENTOR), True) for _, vf, key in config.host_vfs(Kind.LINK_UP) if vf.link_up)
    yield from ((key, True) for _, table, key in config.functions(Kind.LINK_UP) if table.link_up)
    yield from ((key, True) for bond, key in config.bond_members(Kind.LINK_UP) if not bond.external)
    for endpoint in config.endpoints:
        if endpoint.config.link_up:
            stack = endpoint.stack(Kind.LINK_UP)
            yield stack[0], True
            if endpoint.config.address:
                yield stack[-1], True


def _wanted_tc_offload(config: Resolved) -> Values:
    for wanted, nic in config.nics:
        yield Key(Kind.TC_OFFLOAD, nic.pci, role=UPLINK), True
        indexes = () if wanted.external_vfs else range(wanted.vfs)
        yield from ((Key(Kind.TC_OFFLOAD, nic.pci, index, REPRESENTOR), True) for index in indexes)
    yield from ((key, True) for _, _, key in config.functions(Kind.TC_OFFLOAD))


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
    destroys=lambda host, key, up: () if up else routes_through(host, key),
    reset_by_mode=lambda nic: nic.mode_recreates_uplink,
    stage=Stage.DEVICE,
    order=40,
    interrupts=True,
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
