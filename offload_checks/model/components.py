"""The versions of the four components that offload depends on."""

from __future__ import annotations

from collections.abc import Iterable

from offload_checks.model.host import HostState

COMPONENTS = {"kernel": "the kernel", "driver": "the driver", "firmware": "the firmware", "ovs": "Open vSwitch"}


def versions_of(host: HostState) -> dict[str, str]:
    """One that could not be read is left out. Cards that differ give a list, so a host has one value for each."""
    nics = host.inventory.eswitch_nics if host.inventory else []
    found = {
        "kernel": host.kernel.release,
        "driver": _of_all(nic.driver_version and f"{nic.driver} {nic.driver_version}" for nic in nics),
        "firmware": _of_all(nic.firmware_version for nic in nics),
        # Without ovs-vswitchd there is only the database's word, which may be out of date.
        "ovs": host.switch.version if host.switch and "datapath" not in host.failures else None,
    }
    return {component: version for component, version in found.items() if version}


def _of_all(versions: Iterable[str | None]) -> str:
    """A port tells nothing while its uplink is in another namespace, or its driver reloads."""
    return ", ".join(sorted(set(filter(None, versions))))
