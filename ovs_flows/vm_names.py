"""Which VM is behind each port."""

from ovs_flows.model import Switch

# The most readable first. libvirt writes the domain's UUID as vm-id, and Nova as vm-uuid.
_VM_KEYS = ("vm-name", "vm-id", "vm-uuid")


def vms_by_port(switch: Switch | None) -> dict[str, str]:
    vms = {}
    for name, (_, _, interface) in (switch.interface if switch else {}).items():
        if vm := next(filter(None, map(interface.external_ids.get, _VM_KEYS)), None):
            vms[name] = vm
    return vms
