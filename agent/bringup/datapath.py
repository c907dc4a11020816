"""The devices on the kernel's Open vSwitch datapath, whether or not the database knows of them."""

from agent.bringup.observe import Observed
from ovs_flows.model import DATAPATH
from switchdev.model import Link


def on_datapath(host: Observed) -> list[Link]:
    return [link for link in host.inventory.links if link.master == DATAPATH or link.kind == "openvswitch"]


def abandoned(host: Observed) -> list[Link]:
    """The devices of a datapath that Open vSwitch has forgotten, as when its database was lost.

    It leaves them alone until it has a bridge again. Then it deletes the internal ones, and lets the others go.
    """
    if host.switch is None or DATAPATH not in host.inventory.link:
        return []
    if any(bridge.datapath_type in ("", "system") for bridge in host.switch.bridges):
        return []
    return [link for link in on_datapath(host) if link.name != DATAPATH]
