"""A two-port card and Open vSwitch as plain data, with the rules of order that mlx5 and the kernel enforce.

The lab holds the planner against the driver itself. This is for the many orders of events that would be too slow there.
"""

from __future__ import annotations

import copy
import errno
from dataclasses import dataclass, field, replace

from agent.bringup.converge import converge
from agent.bringup.observe import Observed
from agent.bringup.planner import draw_up
from ovs_flows.model import Bridge, Interface, Port, Switch
from store.config import parse
from store.journal import Journal
from switchdev.errors import HostError
from switchdev.model import Eswitch, Inventory, Link, Nic, Queues, Vf

PFS = ("0000:03:00.0", "0000:03:00.1")
NO_MAC = "00:00:00:00:00:00"


class Killed(BaseException):
    pass


@dataclass
class Device:
    mtu: int = 1500
    up: bool = False
    tc: bool = True
    master: str | None = None
    addresses: set = field(default_factory=set)


@dataclass
class Card:
    mode: str = "legacy"
    encap: str = "basic"
    steering: str = "dmfs"
    autoprobe: bool = True
    ipv6: bool = True
    macs: list = field(default_factory=list)
    metadata: bool = True
    queues: Queues = field(default_factory=lambda: Queues(rx_ring=4096, tx_ring=2048, channels=6))


@dataclass
class World:
    cards: dict = field(default_factory=lambda: {pci: Card() for pci in PFS})
    devices: dict = field(default_factory=lambda: {"p0": Device(tc=False), "p1": Device(tc=False)})
    bonds: dict = field(default_factory=dict)
    lag: bool = False
    multiport: bool = False
    options: dict = field(default_factory=dict)
    bridges: dict = field(default_factory=dict)  # name: whether it is ours
    ports: dict = field(default_factory=dict)  # name: (spec, whether it is ours)


def name_of(key):
    if key.role is None:
        return key.name
    pf = key.pci[-1]
    return {"uplink": f"p{pf}", "representor": f"pf{pf}vf{key.vf}", "vf": f"eth{pf}v{key.vf}"}[key.role]


def refuse(condition, why):
    if condition:
        raise HostError(why, errno.EPERM)


class SimulatedHost:
    """Stands in for agent.bringup.writer.Machine. With `old`, the driver is that of Linux 5.10."""

    def __init__(self, old=False, driver="mlx5_core"):
        self.driver = driver
        self.world, self.journal, self.old = World(), Journal(), old
        self.lag_master = True
        for card in self.world.cards.values():
            card.encap = "none" if old else "basic"
        self.pid, self.offloading, self.now = 100, False, 0.0
        self.writes = []
        self.fail_at = self.kill_at = None

    def apply(self, text, early=False):
        config, host = parse(text), self.observe(not early)
        return converge(config, host, draw_up(config, host), self, lambda _: None)

    def plan(self, text):
        return draw_up(parse(text), self.observe(True)).steps

    def snapshot(self):
        return copy.deepcopy(self.world)

    def observe(self, with_switch):
        world = self.world
        links = tuple(
            Link(
                name,
                index,
                kind="bond" if name in world.bonds else "openvswitch" if name in world.bridges else None,
                mtu=self._mtu(name),
                up=device.up,
                master=device.master or ("ovs-system" if name in world.ports else None),
                addresses=tuple(sorted(device.addresses)),
                bond_mode=world.bonds.get(name),
            )
            for index, (name, device) in enumerate(world.devices.items(), 1)
        )
        features = {name: "on" if device.tc else "off" for name, device in world.devices.items()}
        inventory = Inventory(tuple(map(self._nic, PFS)), links, features)
        if not with_switch:
            return Observed(inventory, self.journal)
        return Observed(inventory, self.journal, self._switch(), self.pid, self.offloading)

    def _nic(self, pci):
        card, pf, devices = self.world.cards[pci], pci[-1], self.world.devices
        vfs = []
        for index, mac in enumerate(card.macs):
            netdev, representor = (
                name if name in devices else None for name in (f"eth{pf}v{index}", f"pf{pf}vf{index}")
            )
            vfs.append(Vf(index, f"0000:04:0{index}.{pf}", netdev and "mlx5_core", netdev, mac, representor))
        return Nic(
            pci,
            driver=self.driver,
            uplink=f"p{pf}",
            switch_id=None if self.old and card.mode == "legacy" else "aa",
            total_vfs=8,
            vfs=tuple(vfs),
            eswitch=None if self._hidden(card) else Eswitch(card.mode, "none", card.encap),
            tc_offload="on" if devices[f"p{pf}"].tc else "off",
            params={
                "flow_steering_mode": card.steering,
                "esw_port_metadata": card.metadata,
                "esw_multiport": self.world.multiport,
            },
            lag_state="active" if self.world.lag else "disabled" if self.lag_master else "unsupported",
            queues=card.queues,
            eswitch_needs_vfs=self.old,
            mode_recreates_uplink=self.old,
            autoprobe=card.autoprobe,
            ipv6=card.ipv6,
        )

    def _mtu(self, name):
        """An internal port has the least MTU of its bridge's devices."""
        ports, devices = {name: spec for name, (spec, _) in self.world.ports.items()}, self.world.devices
        bridge = ports[name].bridge if name in ports and ports[name].type == "internal" else name
        leading = (other for other, spec in ports.items() if spec.bridge == bridge and not spec.type)
        return min((devices[other].mtu for other in leading if other in devices), default=devices[name].mtu)

    def _hidden(self, card):
        return self.old and card.mode == "legacy" and not card.macs

    def _switch(self):
        def marks(ours, source=""):
            return {"inhw": "config", "inhw-source": source} if ours else {}

        def ports(bridge):
            return tuple(
                Port(
                    name,
                    (Interface(name, spec.type, dict(spec.options)),),
                    spec.tag,
                    spec.trunks,
                    spec.protected,
                    external_ids=marks(ours, spec.source),
                )
                for name, (spec, ours) in self.world.ports.items()
                if spec.bridge == bridge
            )

        bridges = (Bridge(name, ports(name), external_ids=marks(ours)) for name, ours in self.world.bridges.items())
        return Switch("3.5.0", dict(self.world.options), bridges=tuple(bridges))

    def save(self, journal):
        self.journal = journal

    def clock(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 10)

    def allow_for_lag(self, host, key):
        pass

    def side_by_side(self, writes):
        for write in writes:
            write()

    def commit(self, host, settings):
        self._count(settings[0][0], before=True)
        world = self.world
        for key, value in settings:
            table, name = (
                {"ovs-option": world.options, "bridge": world.bridges, "port": world.ports}[key.kind],
                key.name,
            )
            if value is None:
                del table[name or key.item]
            else:
                table[name or key.item] = {"ovs-option": value, "bridge": True, "port": (value, True)}[key.kind]
            if key.kind == "bridge":
                self._exists(name, value is not None)
        self.offloading |= world.options.get("hw-offload") == "true"
        self._count(settings[0][0], before=False)

    def restart_command(self, configured):
        return configured

    def write(self, host, key, value):
        self._count(key, before=True)
        card, device = self.world.cards.get(key.pci), self.world.devices.get(name_of(key))
        if key.kind == "param" and key.item == "esw_multiport":
            refuse(value and any(each.mode == "legacy" for each in self.world.cards.values()), "needs switchdev")
            refuse(value == self.world.multiport or any(map(self._bound, PFS)), "the LAG can't change")
            self.world.multiport = value
        elif key.kind == "param":
            refuse(card.mode != "legacy", "it is set in legacy mode only")
            refuse(key.item == "esw_port_metadata" and card.macs, "the legacy eswitch of the VFs is in the way")
            setattr(card, "steering" if key.item == "flow_steering_mode" else "metadata", value)
        elif key.kind in ("rx-ring", "tx-ring", "channels"):
            card.queues = replace(card.queues, **{key.kind.replace("-", "_"): value})
        elif key.kind in ("autoprobe", "ipv6"):
            setattr(card, key.kind, value)
        elif key.kind == "encap-mode":
            refuse(self._hidden(card), "no eswitch")
            refuse(card.mode != "legacy" and not self.old, "it would lose the slow path")
            card.encap = value
        elif key.kind == "eswitch-mode":
            refuse(self._bound(key.pci), "VFs are bound")
            refuse(self.driver == "ice" and card.macs, "VFs exist")
            self._set_mode(key.pci, value)
        elif key.kind == "vf-count":
            if self.old and card.macs and card.mode == "switchdev":
                self._set_mode(key.pci, "legacy")
            card.macs = [NO_MAC] * value
            for index in range(8):
                self._exists(f"eth{key.pci[-1]}v{index}", False)
                self._exists(f"eth{key.pci[-1]}v{index}", card.autoprobe and index < value)
            self._remake(key.pci)
        elif key.kind == "vf-driver":
            self._exists(f"eth{key.pci[-1]}v{key.vf}", value and card.autoprobe)
        elif key.kind == "vf-mac":
            refuse(f"eth{key.pci[-1]}v{key.vf}" in self.world.devices, "a bound driver would not see the MAC")
            card.macs[key.vf] = value
        elif key.kind in ("tc-offload", "mtu", "link-up"):
            refuse(device is None, "no such device")
            setattr(device, {"tc-offload": "tc", "mtu": "mtu", "link-up": "up"}[key.kind], value)
        elif key.kind == "address":
            refuse(device is None, "no such device")
            (device.addresses.add if value else device.addresses.remove)(key.item)
        elif key.kind == "bond":
            self._exists(key.name, value is not None)
            self.world.bonds = {key.name: value} if value else {}
        elif key.kind == "bond-member":
            device.master = value
            self._try_lag()
        elif key.kind == "ovs-restart":
            self.pid, self.offloading = self.pid + 1, self.world.options.get("hw-offload") == "true"
        self._count(key, before=False)

    def _set_mode(self, pci, mode):
        card, uplink, switchdev = self.world.cards[pci], f"p{pci[-1]}", mode == "switchdev"
        card.mode, card.queues, self.world.multiport = mode, Queues(1024, 1024, 1 if switchdev else 8), False
        if self.old:
            card.encap, card.ipv6 = "basic" if switchdev else "none", True
            self.world.devices[uplink] = Device(tc=False)
        self.world.devices[uplink].tc |= switchdev
        self._remake(pci)

    def _count(self, key, before):
        if before:
            self.writes.append(key.kind)
            refuse(len(self.writes) == self.fail_at, "injected failure")
        elif len(self.writes) == self.kill_at:
            raise Killed

    def _exists(self, name, exists):
        if exists:
            self.world.devices.setdefault(name, Device())
        else:
            self.world.devices.pop(name, None)

    def _bound(self, pci):
        return any(name.startswith(f"eth{pci[-1]}") for name in self.world.devices)

    def _remake(self, pci):
        card = self.world.cards[pci]
        for index in range(8):
            self._exists(f"pf{pci[-1]}vf{index}", False)
            self._exists(f"pf{pci[-1]}vf{index}", card.mode == "switchdev" and index < len(card.macs))
        self._try_lag()

    def _try_lag(self):
        world = self.world
        bonded = world.devices["p0"].master and world.devices["p0"].master == world.devices["p1"].master
        ready = all(card.mode == "switchdev" and not self._bound(pci) for pci, card in world.cards.items())
        world.lag = bool(bonded and ready and self.lag_master)
