"""What `inhw vm status` prints."""

from collections.abc import Iterator, Sequence

from agent.console.layout import table
from agent.vms.pairs import VmStatus


def status_lines(vms: Sequence[VmStatus], host_lacks: Sequence[str]) -> Iterator[str]:
    rows = [
        (vm.name, "active" if vm.active else "off", vm.teaming, nic.mac, nic.vf, nic.steering)
        for vm in vms
        for nic in vm.nics
    ]
    header = ("VM", "STATE", "TEAMING", "MAC", "VF", "DELIVERS TO")
    yield from table(header, rows) if rows else ["No pairs. Set one up: inhw vm enable DOMAIN"]
    for vm in vms:
        yield from (f"{vm.name} needs: {text}" for text in vm.missing)
        yield from (f"{vm.name} ({nic.mac}) goes without a VF: {nic.detail}" for nic in vm.nics if nic.reason)
    yield from (f"This host: {text}" for text in host_lacks)
