"""Which VM or pod is behind each port."""

from __future__ import annotations

from collections.abc import Mapping

from ovs_flows.model import Switch

# The most readable first. libvirt writes the domain's UUID as vm-id, and Nova as vm-uuid.
_VM_KEYS = ("vm-name", "vm-id", "vm-uuid")


def _names(ids: Mapping[str, str]) -> list[str]:
    # ovn-kubernetes marks a pod's port with its sandbox. Its id is NAMESPACE_POD, after any other network's name.
    pod = "/".join(ids.get("iface-id", "").split("_")[-2:]) if "sandbox" in ids else None
    return list(filter(None, (*map(ids.get, _VM_KEYS), pod)))


def vms_by_port(switch: Switch | None) -> dict[str, str]:
    vms = {}
    for name, (_, _, interface) in (switch.interface if switch else {}).items():
        if vm := next(iter(_names(interface.external_ids)), None):
            vms[name] = vm
    return vms


def ports_of_vm(switch: Switch | None, vm: str) -> set[str]:
    """By its name or its UUID. A port that has only one of these is found through another that has both."""
    interfaces = switch.interface if switch else {}
    names = {port: set(_names(each.external_ids)) for port, (*_, each) in interfaces.items()}
    aliases = set().union(*(each for each in names.values() if vm in each or vm.lower() in each))
    return {port for port, each in names.items() if each & aliases}
