"""The real host behind `interfaces.Host`: pool VFs, their ports and their rules."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from libvirt_hooks import vfs
from libvirt_hooks.domain import MBIT, network_bridge
from libvirt_hooks.interfaces import HostView, PoolVf, Tap
from libvirt_hooks.replay import Replay
from libvirt_hooks.states import VfState
from ovs_flows import appctl, frames, openflow, pair_ports, service, steering
from ovs_flows.database import transact
from ovs_flows.errors import OvsError
from ovs_flows.pair_ports import BACK, FRONT, REPRESENTOR, PairPort, Ports, read_ports
from ovs_flows.steering import Installed, Layout, Rule, Steering
from ovs_flows.writer import transact_and_wait
from store.config import Config
from store.leases import Lease
from switchdev import inventory, links, sysfs, usage

IFACE_ID, KEPT_IFACE_ID, VM_NAME, TAP_KEY = "iface-id", "inhw-iface-id", "vm-name", "inhw-tap"
POOL_SECONDS = 10.0
VSWITCHD_SECONDS = 20
# A hook must not call libvirt, which keeps a status file here for each active network.
NETWORK_STATUS = Path("/run/libvirt/network")


class LinuxHost:
    def __init__(self, config: Callable[[], Config | None]) -> None:
        self._config = config
        self._pool: list[tuple[PoolVf, str | None]] = []
        self._pool_read: tuple[Config | None, float] = (None, 0)
        self._others: frozenset[str] = frozenset()
        self._in_use: Collection[str] = ()
        # As last observed, for what can't wait for a look. None is on OVN's bridge.
        self._steerable: dict[tuple[str, str], PairPort] = {}
        self._replays: dict[str, Replay] = {}

    def observe(self, leases: Collection[Lease], pairs: Collection[tuple[str, str]]) -> HostView:
        ports = read_ports()
        self._others = ports.others
        taps = {pair: ports.taps[pair] for pair in pairs if pair in ports.taps}
        bridges = {tap.bridge for tap in taps.values()} - {ports.ovn_bridge, *ports.unfit}
        rules = {bridge: _rules(bridge) for bridge in bridges}
        self._steerable = {pair: tap for pair, tap in taps.items() if tap.bridge in bridges}
        return HostView(
            vf_states={lease.vf: _vf_state(ports, lease, rules) for lease in leases},
            taps={pair: _tap_view(ports, tap, rules.get(tap.bridge, ())) for pair, tap in taps.items()},
            strays=tuple(ports.leased.keys() - {lease.vf for lease in leases}),
            bridges=ports.bridges,
        )

    def pool(self) -> list[PoolVf]:
        config, now = self._config(), time.monotonic()
        if config is None:
            return []
        if self._pool_read[0] is not config or now > self._pool_read[1] + POOL_SECONDS:
            members = list(vfs.pool(config, host := inventory.observe()))
            # Leases, and VFIO's users, change too often to be remembered here.
            self._in_use = usage.users(host, [vf for _, _, vf in members if vf.driver != vfs.VFIO], {})
            self._pool = [
                (PoolVf(vf.pci, nic.pci, frozenset(filter(None, (entry.bridge, entry.uplink_bridge)))), vf.representor)
                for entry, nic, vf in members
            ]
            self._pool_read = config, time.monotonic()
        ours = (vf for vf, representor in self._pool if representor not in self._others)
        return [vf for vf in ours if vf.address not in self._in_use and not usage.is_held(vf.address)]

    def pool_pfs(self) -> set[str]:
        return {vf.pf for vf, _ in self._pool}

    def is_held(self, vf: str) -> bool:
        return usage.is_held(vf)

    def network_bridge(self, network: str) -> str | None:
        with suppress(OSError):
            return network_bridge((NETWORK_STATUS / f"{network}.xml").read_bytes())
        return None

    def bind(self, vf: str) -> None:
        vfs.bind(vf)

    def limit(self, lease: Lease) -> None:
        vfs.limit(inventory.observe(), lease.vf, lease.max_rate)

    def connect(self, lease: Lease) -> None:
        ports = read_ports()
        tap = _tap(ports, lease)
        mtu = sysfs.read_number(sysfs.net_device(tap.name) / "mtu")
        representor = vfs.prepare(inventory.observe(), lease.vf, lease.mac, mtu, lease.max_rate)
        own, roles = ports.leased.get(lease.vf, {}), _roles(ports, tap)
        fitting = own.keys() == set(roles) and own[REPRESENTOR].name == representor and _serve(own, tap)
        if own and not fitting:
            self.disconnect(lease.vf)
            tap = _tap(read_ports(), lease)
        if fitting:
            operations = [pair_ports.copying_policy(tap, port) for role, port in own.items() if role != BACK]
        else:
            ids = {VM_NAME: lease.name, "attached-mac": lease.mac, TAP_KEY: tap.uuid}
            ids |= {KEPT_IFACE_ID: tap.ids[IFACE_ID]} if IFACE_ID in tap.ids else {}
            operations = pair_ports.adding(lease.vf, tap, representor, ids, roles)
        transact_and_wait(operations, VSWITCHD_SECONDS)

    def steer(self, lease: Lease, state: Steering) -> None:
        ports = read_ports()
        tap = _tap(ports, lease)
        if not _connected(ports, lease):
            raise OvsError(f"bridge {tap.bridge} lacks a port of VF {lease.vf}. See: ovs-vsctl show")
        if tap.bridge == ports.ovn_bridge:
            _move_iface_id(tap, ports.leased[lease.vf][REPRESENTOR], to_vf=state is Steering.VF)
            return
        layout = _layout(ports, lease)
        delivery = [steering.removal(layout.cookie), *steering.delivery_rules(layout, state)]
        if steering.read_state(layout, _rules(tap.bridge)) is None:
            # In this order the guest misses no flood, and never hears its own.
            openflow.commit(tap.bridge, delivery)
            for port in (layout.tap, layout.representor):
                openflow.set_flood(tap.bridge, port, False)
        openflow.commit(tap.bridge, [*delivery, *steering.admission_rules(layout)])

    def wait_for_datapath(self) -> None:
        service.wait_for_revalidation()

    def replay_after_unplug(self, lease: Lease) -> None:
        tap, earlier = self._steerable.get((lease.domain, lease.mac)), self._replays.get(lease.vf)
        if tap and vfs.is_driven(lease.vf) and not (earlier and earlier.is_waiting()):
            self._replays[lease.vf] = Replay(tap.name, lambda: vfs.is_driven(lease.vf), f"{lease.name} ({lease.mac})")

    def announce_domain(self, domain: str) -> None:
        """Tell the network that the domain is here, whether or not it has leases."""
        for (uuid, mac), tap in self._steerable.items():
            if uuid == domain and tap.ofport:
                openflow.commit(tap.bridge, [steering.packet_from(frames.announcement(mac), tap.ofport)])

    def announce(self, lease: Lease) -> None:
        _send(lease, frames.announcement(lease.mac), BACK)

    def probe(self, lease: Lease) -> None:
        _send(lease, frames.probe(), REPRESENTOR)

    def name_tap(self, domain: str, mac: str, name: str) -> None:
        if tap := read_ports().taps.get((domain, mac)):
            transact([pair_ports.labelling(tap, VM_NAME, name)])

    def disconnect(self, vf: str) -> None:
        """Give the tap back to the bridge's own learning, in an order that loses no frame."""
        ports, cookie = read_ports(), steering.owner_cookie(vf)
        own = ports.leased.get(vf, {})
        marks = own[REPRESENTOR].ids if REPRESENTOR in own else {}
        tap = next((tap for tap in ports.taps.values() if tap.uuid == marks.get(TAP_KEY)), None)
        steered = {port.bridge for port in own.values()} - {ports.ovn_bridge, *ports.unfit}
        if tap and tap.bridge == ports.ovn_bridge:
            _move_iface_id(tap, own[REPRESENTOR], to_vf=False)
        elif tap and tap.ofport:
            openflow.commit(tap.bridge, [steering.removal(cookie, tap.ofport)])
            openflow.set_flood(tap.bridge, tap.ofport, True)
            steered.add(tap.bridge)
        # Deleting the front makes the bridge forget that the VM was behind it. The representor goes last, as
        # the record that there are rules to remove.
        if patches := [port for role, port in own.items() if role != REPRESENTOR]:
            transact_and_wait(pair_ports.removing(patches), VSWITCHD_SECONDS)
        for bridge in steered:
            openflow.commit(bridge, [steering.removal(cookie)])
        if REPRESENTOR in own:
            transact(pair_ports.removing([own[REPRESENTOR]]))

    def clear(self, vf: str) -> None:
        vfs.clear(inventory.observe(), vf)


def refusal(ports: Ports, tap: PairPort, rules: Sequence[Rule]) -> str | None:
    """Why a VF can't be held to what the bridge asks of this tap."""
    if why := ports.unfit.get(tap.bridge):
        return f"bridge {tap.bridge} can't be steered on: {why}"
    if tap.has_qos:
        return f"a VF would bypass the QoS on {tap.name}"
    if 0 < tap.policing_kbits < MBIT:
        return f"the rate limit on {tap.name} is below 1 Mbit/s, the lowest rate of a VF"
    if tap.policy.get("vlan_mode") == "dot1q-tunnel":
        return f"{tap.name} is a dot1q-tunnel port"
    if tap.ofport and any(not rule.ours and tap.ofport in (rule.in_port, *rule.outputs) for rule in rules):
        return f"a VF would bypass the OpenFlow rules that name {tap.name}"
    return None


def _tap_view(ports: Ports, tap: PairPort, rules: Sequence[Rule]) -> Tap:
    return Tap(tap.name, tap.bridge, refusal(ports, tap, rules), tap.ids.get(VM_NAME), tap.policing_kbits)


def _rules(bridge: str) -> list[Rule]:
    return steering.parse_rules(openflow.dump_flows(bridge))


def _tap(ports: Ports, lease: Lease) -> PairPort:
    if tap := ports.taps.get((lease.domain, lease.mac)):
        return tap
    raise OvsError(f"no Open vSwitch bridge has the tap of {lease.name} with MAC {lease.mac}.")


def _roles(ports: Ports, tap: PairPort) -> tuple[str, ...]:
    return (REPRESENTOR,) if tap.bridge == ports.ovn_bridge else (REPRESENTOR, FRONT, BACK)


def _serve(own: dict[str, PairPort], tap: PairPort) -> bool:
    return own[REPRESENTOR].ids.get(TAP_KEY) == tap.uuid and all(port.ofport != -1 for port in own.values())


def _connected(ports: Ports, lease: Lease) -> bool:
    tap, own = ports.taps.get((lease.domain, lease.mac)), ports.leased.get(lease.vf, {})
    return (
        tap is not None
        and own.keys() == set(_roles(ports, tap))
        and _serve(own, tap)
        and all(port.ofport for port in (tap, *own.values()))
        and all(port.policy == tap.policy for role, port in own.items() if role != BACK)
        and bool((sysfs.read_number(sysfs.net_device(own[REPRESENTOR].name) / "flags") or 0) & links.IFF_UP)
    )


def _layout(ports: Ports, lease: Lease) -> Layout:
    tap, own = _tap(ports, lease), ports.leased[lease.vf]
    tap_port, representor, back = (port.ofport or 0 for port in (tap, own[REPRESENTOR], own[BACK]))
    return Layout(
        lease.vf, lease.mac, tap_port, representor, back, f"{appctl.vswitchd_process()} {own[REPRESENTOR].uuid}"
    )


def _vf_state(ports: Ports, lease: Lease, rules: dict[str, list[Rule]]) -> VfState:
    tap, connected = ports.taps.get((lease.domain, lease.mac)), _connected(ports, lease)
    under_ovn = tap is not None and tap.bridge == ports.ovn_bridge
    installed = None
    if tap and connected and under_ovn:
        bound = (IFACE_ID in tap.ids, IFACE_ID in ports.leased[lease.vf][REPRESENTOR].ids)
        installed = {(True, False): Installed(Steering.TAP), (False, True): Installed(Steering.VF)}.get(bound)
    elif tap and connected:
        installed = steering.read_state(_layout(ports, lease), rules.get(tap.bridge, ()))
    return VfState(
        exists=sysfs.pci_device(lease.vf).exists(),
        held=usage.is_held(lease.vf),
        driven=vfs.is_driven(lease.vf),
        has_tap=tap is not None and tap.bridge not in ports.unfit,
        has_ports=lease.vf in ports.leased,
        connected=connected,
        installed=installed,
        can_do_both=not under_ovn,
    )


def _move_iface_id(tap: PairPort, representor: PairPort, to_vf: bool) -> None:
    """OVN binds one interface to a logical port, and ignores a second one with the same id."""
    winner, loser = (representor, tap) if to_vf else (tap, representor)
    if iface_id := tap.ids.get(IFACE_ID) or representor.ids.get(KEPT_IFACE_ID):
        kept = pair_ports.labelling(representor, KEPT_IFACE_ID, iface_id)
        transact([kept, pair_ports.labelling(loser, IFACE_ID, None), pair_ports.labelling(winner, IFACE_ID, iface_id)])


def _send(lease: Lease, frame: bytes, role: str) -> None:
    ports = read_ports()
    port = ports.leased.get(lease.vf, {}).get(role)
    if port and port.ofport and port.bridge != ports.ovn_bridge:
        openflow.commit(port.bridge, [steering.packet(frame, port.ofport)])
