"""Describing subfunctions, and the functions of the host that a DPU serves, as config."""

from collections.abc import Iterator
from dataclasses import replace

from agent.bringup import survey_ports
from agent.bringup.observe import REPRESENTOR, Observed, needed
from ovs_flows.changes import is_ours
from ovs_flows.model import SOURCE_KEY
from store.config import FunctionConfig
from store.config.function_names import contract
from store.config.reader import accepts
from store.journal import Key
from switchdev.model import Function, Nic
from switchdev.representors import parse_function


def tables(host: Observed, nic: Nic, notes: list[str]) -> tuple[FunctionConfig, ...]:
    """One for each set of functions that are set up alike. One that is on no bridge is left to whoever made it."""
    switch = needed(host.switch)
    described = []
    for function in sorted((*nic.functions, *_absent(host, nic)), key=lambda each: each.order):
        port = switch.interface.get(function.representor)
        if (port and survey_ports.is_tenants(*port[1:])) or not accepts(FunctionConfig, "names", (function.name,)):
            continue
        changed = [change.key for change in host.journal.changes]
        changed = [key for key in changed if (key.pci, key.function) == (nic.pci, function.name)]
        link = host.inventory.link.get(function.representor)
        ours = Key("mtu", nic.pci, role=REPRESENTOR, function=function.name) in changed
        mtu = link.mtu if link and (link.mtu != survey_ports.ETHERNET_MTU or ours) else None
        table = FunctionConfig((), mtu=mtu, link_up=link is None or link.up)
        table = survey_ports.with_port(table, switch, function.representor, notes)
        if table.bridge or changed:
            described.append((table, function.name))
    alike = [table for place, (table, _) in enumerate(described) if all(table != t for t, _ in described[:place])]
    return tuple(replace(table, names=contract(name for t, name in described if t == table)) for table in alike)


def _absent(host: Observed, nic: Nic) -> Iterator[Function]:
    """Those that have gone for now, and whose ports inhw keeps."""
    present = {function.name for function in nic.functions}
    for name, (_, port) in needed(host.switch).port.items():
        pci, _, source = port.external_ids.get(SOURCE_KEY, "").partition("/")
        if is_ours(port) and pci == nic.pci and source not in present and (found := parse_function(source, name)):
            yield found
