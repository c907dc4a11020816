"""What the hook does at each stage of a domain's life. Nothing here calls libvirt, or waits for anyone who does."""

import functools
import os
import sys
import time
from pathlib import Path

from libvirt_hooks import editing
from libvirt_hooks.domain import Definition, parse, vf_rate
from libvirt_hooks.errors import VmError
from libvirt_hooks.host import LinuxHost
from libvirt_hooks.interfaces import Host, choose, free_vfs
from libvirt_hooks.releasing import release
from ovs_flows.errors import OvsError
from ovs_flows.steering import Steering
from store import config, leases
from store.errors import ConfigError, StoreError
from store.leases import Lease, Phase
from switchdev.errors import HostError

CONFIG = Path("/etc/inhw/config.toml")
# With the wait for the ledger, this stays within the hook's time limit.
CHANGE_WAIT = 20.0
FAILURES = (VmError, OvsError, HostError, StoreError, ConfigError)


def run(operation: str, extra: str, xml: bytes) -> int:
    host = LinuxHost(functools.cache(lambda: config.load(CONFIG) if os.path.lexists(CONFIG) else None))
    definition = None
    try:
        definition = parse(xml)
        if operation == "start":
            start(host, definition, time.monotonic())
        elif operation == "release":
            stop(host, definition, extra, time.monotonic())
        elif vfs := arrive(host, definition, time.monotonic()):
            sys.stdout.buffer.write(editing.with_vfs(xml, vfs).encode())
    except FAILURES as error:
        print(f"inhw: {error}", file=sys.stderr)
        # A domain that brings no VF runs on virtio whatever went wrong here.
        return int(definition is None or bool(definition.vfs))
    return 0


def arrive(host: Host, definition: Definition, now: float) -> dict[str, str]:
    """Reserve VFs for a migration or a restore. Return, by MAC, those that the domain's hostdevs must name."""
    definition = definition.on_host(host.network_bridge)
    with leases.locked(CHANGE_WAIT) as file:
        ledger, pool, vfs = file.ledger, host.pool(), {}
        for mac in dict.fromkeys((*definition.vfs, *definition.enabled)):
            known, interface = ledger.lease_of(definition.uuid, mac), definition.interfaces.get(mac)
            if known and known.phase is Phase.PLUGGING:
                raise VmError(f"{definition.name}: inhw is plugging a VF into it on this host. Try again.")
            free = choose(free_vfs(pool, ledger), interface.bridge if interface else None)
            if vf := known.vf if known else free and free.address:
                ledger = ledger.with_lease(Lease(vf, definition.uuid, definition.name, mac, Phase.RESERVED, now))
                vfs[mac] = vf
            elif mac in definition.vfs:
                lack = "is drained" if ledger.drained else "has no free VF"
                raise VmError(
                    f"{definition.name}: this host {lack}, and a teamed VF can't be left out ({mac}). "
                    "Use `inhw migrate`, which lets the VM arrive on virtio."
                )
        file.write(ledger)
        # libvirt wants them bound before it calls the `start` hook.
        for mac in definition.vfs:
            host.bind(vfs[mac])
    return {mac: vfs[mac] for mac in definition.vfs}


def start(host: Host, definition: Definition, now: float) -> None:
    """The taps exist and QEMU does not. It opens a teamed VF while the guest is paused, so all must be ready."""
    for mac, vf in definition.vfs.items():
        with leases.locked(None if leases.load().lease_of(definition.uuid, mac) else CHANGE_WAIT) as file:
            known = file.ledger.lease_of(definition.uuid, mac)
            if known is None and vf not in (free.address for free in free_vfs(host.pool(), file.ledger)):
                raise VmError(
                    f"{definition.name}: its XML names VF {vf}, which is not free in this host's pool. "
                    "Remove it from the definition: inhw vm enable DOMAIN"
                )
            rate = vf_rate(nic.outbound_kbits) if (nic := definition.interfaces.get(mac)) else 0
            lease = Lease(vf, definition.uuid, definition.name, mac, Phase.RESERVED, now, rate)
            file.write(file.ledger.with_lease(lease))
            host.connect(lease)
            host.steer(lease, Steering.BOTH)


def stop(host: Host, definition: Definition, reason: str, now: float) -> None:
    """libvirt has let go of everything. Before 10.5 it gives no reason."""
    result = {"migrated": "completed", "-": "unknown"}.get(reason, "failed")
    with leases.locked() as file:
        file.write(file.ledger.ending_migration(definition.uuid, result, now).with_guest(definition.uuid, None))
        for lease in file.ledger.leases:
            # The service may be about to attach this one to the domain's next run, so it alone may free it.
            if lease.domain == definition.uuid and lease.phase is not Phase.PLUGGING:
                release(file, host, lease)
