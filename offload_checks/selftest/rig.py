"""Sets up the two VFs, their bridge and its rules, for as long as a test runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from offload_checks.collect.counters import read_counters
from offload_checks.model.host import HostState
from offload_checks.model.sample import PortCounters
from offload_checks.selftest import bridge, endpoints, restore
from offload_checks.selftest.choice import BadChoice, Wish, choose
from offload_checks.selftest.echo import Echo
from offload_checks.selftest.endpoints import Endpoint
from offload_checks.selftest.features import GENEVE_OPTION, Feature, Wiring, rules
from offload_checks.selftest.record import Device
from ovs_flows import appctl, openflow
from ovs_flows.database import read_switch
from ovs_flows.errors import OvsError
from ovs_flows.model import Switch
from ovs_flows.version import with_running_version
from store import leases
from store.lock import change_lock
from switchdev import ethtool, usage
from switchdev.errors import HostError
from switchdev.inventory import observe
from switchdev.model import Inventory, Route
from switchdev.routes import routes_to

Say = Callable[[str], None]
_LOCK_SECONDS = 60


@dataclass(frozen=True)
class Subject:
    """What was tested, for whoever reads the result later."""

    nic: str
    driver: str | None
    firmware: str | None
    kernel: str
    ovs: str | None
    sender: str  # representors
    receiver: str
    peer: str | None


@dataclass(frozen=True)
class Rig:
    subject: Subject
    inventory: Inventory  # from before the set-up
    sender: Endpoint
    receiver: Endpoint
    echo: Echo
    missing: dict[str, str]  # why a feature could not be set up, by name
    counters: Callable[[], tuple[PortCounters, ...]]  # of the sender's and the receiver's representors


def clean(say: Say) -> bool:
    """Remove what a killed run left, and say whether there was anything."""
    with _locked(say):
        return _recover()


@contextmanager
def set_up(wish: Wish, features: Sequence[Feature], say: Say) -> Iterator[Rig]:
    route = _route(wish.peer) if wish.peer else None
    with _locked(say):
        if _recover():
            say("cleaned up after an earlier run")
        running = appctl.call("version")  # a database without its daemon would take the ports, and never act
        inventory, switch = observe(), with_running_version(read_switch(), running)
        candidates = [vf for nic in inventory.nics if nic.switchdev for vf in nic.vfs]
        users = usage.users(inventory, candidates, leases.vm_by_vf(), up_is_use=not wish.vfs)
        nic, *vfs = choose(inventory, switch, wish, users, route.device if route else None)
        taken = [restore.save_vf(vf, inventory, switch) for vf in vfs]
        first, second = (saved.representor.name for saved in taken)
        firmware = ethtool.driver_info(nic.uplink)[2] if nic.uplink else None
        subject = Subject(nic.pci, nic.driver, firmware, os.uname().release, switch.version, first, second, wish.peer)
        say(f"using VFs {vfs[0].index} and {vfs[1].index} of {nic.pci}")
        with restore.taken_over(taken) as namespaces:
            sender, receiver = (
                Endpoint(namespace, inventory.link[saved.netdev.name], inventory.link[saved.representor.name])
                for namespace, saved in zip(namespaces, taken)
            )
            tunnels = sorted({feature.name for feature in features if feature.is_tunnel})
            missing = _connect(sender, receiver, features, bridge.create(switch, taken, tunnels, route))
            counters = partial(_counters, inventory, sender, receiver)
            ready = [feature for feature in features if feature.name not in missing]
            with closing(Echo(sender, receiver, ready, lambda: counters()[1].tx_packets)) as echo:
                yield Rig(subject, inventory, sender, receiver, echo, missing, counters)


def _locked(say: Say) -> AbstractContextManager[None]:
    return change_lock(_LOCK_SECONDS, lambda holder: say(f"waiting for {holder}"))


def _recover() -> bool:
    if restore.restore_vfs():
        return True
    unrecorded = bridge.find(read_switch()) is not None
    if unrecorded:
        bridge.remove(())
    return unrecorded


def _route(peer: str) -> Route:
    route = routes_to([peer])[peer]
    if route.device is None or not route.unicast:
        raise BadChoice(f"--peer {peer}: no route leads to another host at this address. See: ip route get {peer}")
    return route


def _connect(sender: Endpoint, receiver: Endpoint, features: Sequence[Feature], switch: Switch) -> dict[str, str]:
    """Return why some features can't be tested."""
    for endpoint in (sender, receiver):
        # The host's own IPv6 packets would count as delivered packets.
        representor = endpoint.representor
        restore.set_link(representor, Device(representor.name, True, max(representor.mtu, endpoints.MTU), ipv6=False))
        endpoints.move_in(endpoint)
    missing, tunnels = {}, {}
    for name, is_tunnel in {feature.name: feature.is_tunnel for feature in features}.items():
        try:
            if name == "geneve":
                openflow.add_tlv_map(bridge.NAME, GENEVE_OPTION)
            if is_tunnel:
                tunnels[name] = _ofport(switch, bridge.tunnel_port(name))
            elif name == "vlan":
                endpoints.add_vlan_device(receiver)
        except (HostError, OvsError) as error:
            missing[name] = str(error)
    ports = [_ofport(switch, endpoint.representor.name) for endpoint in (sender, receiver)]
    wiring = Wiring(ports[0], ports[1], sender.mac, receiver.mac, tunnels)
    ready = [feature for feature in features if feature.name not in missing]
    # A datapath without conntrack refuses those rules, which must not take the others with them.
    for tracked in (False, True):
        group = [feature for feature in ready if feature.is_tracked == tracked]
        try:
            if group:
                openflow.commit(bridge.NAME, [line for feature in group for line in rules(feature, wiring)])
        except OvsError as error:
            missing |= {feature.name: str(error) for feature in group}
    for endpoint in (sender, receiver):
        endpoints.wait_for_carrier(endpoint)
    endpoints.add_addresses(sender, receiver, ready)
    return missing


def _ofport(switch: Switch, name: str) -> int:
    interface = switch.interface[name][2]
    if interface.ofport is None or interface.ofport < 0:
        raise OvsError(f"OVS could not add {name} to {bridge.NAME}: {interface.error or 'see its log'}")
    return interface.ofport


def _counters(inventory: Inventory, *pair: Endpoint) -> tuple[PortCounters, ...]:
    representors = tuple(endpoint.representor for endpoint in pair)
    ports = read_counters(HostState(replace(inventory, links=representors))).ports
    if gone := [link.name for link in representors if link.name not in ports]:
        raise HostError(f"{gone[0]} vanished during the test. Leave the VFs alone while it runs.")
    return tuple(ports[link.name] for link in representors)
