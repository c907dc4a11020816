"""The length of an uplink's transmit queue."""

from agent.bringup.observe import UPLINK
from agent.bringup.settings import Setting, Stage, from_link, to_link
from store.journal import Key
from switchdev import sysfs

FILE = "tx_queue_len"

TXQUEUELEN = Setting(
    "txqueuelen",
    describe=lambda step: f"set the transmit queue length to {step.change}",
    observe=lambda inventory: {name: sysfs.read_number(sysfs.net_device(name) / FILE) for name in inventory.link},
    read=from_link(lambda host, link: host.readings["txqueuelen"][link.name]),
    write=to_link(lambda link, length: sysfs.write(sysfs.net_device(link.name) / FILE, length)),
    wanted=lambda config: (
        (Key("txqueuelen", nic.pci, role=UPLINK), wanted.txqueuelen) for wanted, nic in config.nics if wanted.txqueuelen
    ),
    stage=Stage.DEVICE,
    order=35,  # after the MTU, and before the link is set up
    repairable=True,
)
