"""The commented config that `inhw init` prints: a proposal for a blank host, and a description of any other."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterable, Iterator
from itertools import count

from agent.bringup.observe import Observed, needed
from agent.bringup.planner import plan
from agent.bringup.summary import summarise
from agent.bringup.survey import Survey
from agent.bringup.survey_ports import has_orchestrator
from store.config import NicConfig, OvsConfig, function_names, parse
from store.config.values import NAME
from store.config.writer import table_lines
from store.errors import ConfigError
from switchdev import cards
from switchdev.model import Inventory, Nic

USUAL_VFS = 4
WIDTH = 100
TUNNEL = """\
# [[tunnel]]
# name = "vx0"
# bridge = "{bridge}"
# type = "vxlan"                 # or "gre", "geneve"
# remote_ip = "198.51.100.2"
# key = 5001"""
METRICS = ("", "[metrics]", 'listen = "127.0.0.1:9947"', "interval = 10                    # seconds between scans")
COMMENTS = {
    "external_vfs": "an orchestrator's: inhw leaves the VFs and representors alone",
    "external": "another tool builds it",
    "address": "the tunnel endpoint",
    "link_up": "it is down now, and inhw leaves that to others",
    "vm_pool": "VFs kept for VMs, off the bridge until leased",
}


def usable(inventory: Inventory) -> list[Nic]:
    return [nic for nic in inventory.nics if not _obstacle(nic)]


def unusable(inventory: Inventory) -> list[str]:
    return [f"{nic.pci}: {why}" for nic in inventory.nics if (why := _obstacle(nic))]


def _obstacle(nic: Nic) -> str | None:
    return nic.eswitch_error or cards.obstacle(nic)


def config_lines(inventory: Inventory, taken: Collection[str] = ()) -> Iterator[str]:
    """`taken` are the names of Open vSwitch's bridges and ports."""
    yield "# inhw's config. Edit it, see the effect with `inhw plan`, then run `inhw apply`."
    yield "version = 1"
    yield from _proposal(usable(inventory), inventory, _free_names(inventory, taken))
    yield from _unusable_lines(inventory)
    yield from ("", *TUNNEL.format(bridge=next(_free_names(inventory, taken))).splitlines(), *METRICS)


def described_lines(survey: Survey, host: Observed) -> Iterator[str]:
    body = ["version = 1", *_tables(survey, host.inventory)]
    yield "# This host as it is now. After an edit, see the effect with `inhw plan`, then run `inhw apply`."
    yield from _listing("Its offload is not complete, so `inhw plan` proposes:", _steps(body, host))
    yield from body
    yield from _listing("Left out, and so left alone:", survey.notes)
    switch = needed(host.switch)
    if idle := [nic for nic in usable(host.inventory) if not nic.switchdev]:
        yield from ("", "# These ports don't offload. To have inhw set them up, take the comment signs away.")
        names = None if has_orchestrator(switch) else _free_names(host.inventory, switch.interface)
        yield from (f"# {line}" if line else "" for line in _proposal(idle, host.inventory, names))
    yield from (*_unusable_lines(host.inventory), *METRICS)


def _tables(survey: Survey, inventory: Inventory) -> Iterator[str]:
    config = survey.config
    for bridge in config.bridges:
        yield from ("", *table_lines("[[bridge]]", bridge, COMMENTS))
    for table in config.nics:
        nic = needed(inventory.find_nic(table.device))
        limit = {"vfs": f"the firmware allows {nic.total_vfs}"}
        yield from ("", _title(nic), *table_lines("[[nic]]", table, COMMENTS | limit))
        yield from _unlisted_functions(table, nic, inventory)
    for bond in config.bonds:
        yield from ("", *table_lines("[[bond]]", bond, COMMENTS))
    for tunnel in config.tunnels:
        yield from ("", *table_lines("[[tunnel]]", tunnel))
    if config.ovs != OvsConfig():
        yield from ("", *table_lines("[ovs]", config.ovs))


def _unlisted_functions(table: NicConfig, nic: Nic, inventory: Inventory) -> Iterator[str]:
    listed = set(function_names.expand(name for each in table.function for name in each.names))
    free = [each for each in nic.functions if each.name not in listed and not inventory.link[each.representor].master]
    if free:
        names = ", ".join(f'"{name}"' for name in function_names.contract(each.name for each in free))
        yield "# These functions are on no bridge. To put them on one, name it in a [[bridge]] and add:"
        yield from ("# [[nic.function]]", f"# names = [{names}]", '# bridge = "br0"')


def _steps(body: list[str], host: Observed) -> list[str]:
    """No key says that offload is off or a LAG has failed, so the plan for such a host is not empty."""
    try:
        return [text for text, _ in summarise(plan(parse("\n".join(body), "this config"), host))]
    except ConfigError as error:
        return list(error.problems)


def _listing(title: str, items: Collection[str]) -> Iterator[str]:
    yield from ("", f"# {title}") if items else ()
    for item in items:
        yield from textwrap.wrap(item, WIDTH, initial_indent="# - ", subsequent_indent="#   ", break_on_hyphens=False)


def _unusable_lines(inventory: Inventory) -> Iterator[str]:
    for nic in inventory.nics:
        if (nic.total_vfs or cards.model(nic)) and (why := _obstacle(nic)):
            yield from ("", f"# Left out {nic.pci}: {why}")


def _free_names(inventory: Inventory, taken: Collection[str]) -> Iterator[str]:
    return (name for number in count() if (name := f"br{number}") not in taken and name not in inventory.link)


def _proposal(nics: Iterable[Nic], inventory: Inventory, bridges: Iterator[str] | None) -> Iterator[str]:
    """Without `bridges`, the VFs are left to an orchestrator."""
    # One bridge for each eswitch: the NIC can't forward between two ports unless they are bonded.
    groups: dict[str, list[Nic]] = {}
    for nic in nics:
        groups.setdefault(_bond_of(nic, inventory) or nic.pci, []).append(nic)
    for group, ports in groups.items():
        bonded, bridge = len(ports) > 1, next(bridges) if bridges else None
        yield from ("", "[[bridge]]", f'name = "{bridge}"') if bridge else ()
        for nic in ports:
            yield from _nic_lines(nic, bridge, bonded)
        if bonded:
            members = ", ".join(f'"{nic.pci}"' for nic in ports)
            yield from ("", "[[bond]]", f'name = "{group}"', f"members = [{members}]")
            yield f"external = true                  # {COMMENTS['external']}"


def _bond_of(nic: Nic, inventory: Inventory) -> str | None:
    uplink = inventory.link.get(nic.uplink or "")
    master = inventory.link.get(uplink.master or "") if uplink else None
    return master.name if master and master.kind == "bond" and NAME.fullmatch(master.name) else None


def _title(nic: Nic) -> str:
    mode = nic.eswitch.mode if nic.eswitch else "legacy"  # a usable port's eswitch is missing only until it has VFs
    served = ", serving another host" if any(function.remote for function in nic.functions) else ""
    return f"# {nic.uplink}: {cards.model(nic) or nic.driver}, now in {mode} mode with {len(nic.vfs)} VFs{served}"


def _nic_lines(nic: Nic, bridge: str | None, bonded: bool) -> Iterator[str]:
    vfs = len(nic.vfs) or min(USUAL_VFS, nic.total_vfs)
    yield from ("", _title(nic), "[[nic]]", f'device = "{nic.pci}"')
    yield f"{f'vfs = {vfs}':<32} # the firmware allows {nic.total_vfs}"
    if bridge is None:
        yield f"external_vfs = true              # {COMMENTS['external_vfs']}"
        return
    yield f'bridge = "{bridge}"'.ljust(32) + " # representors join it; leave out to attach none"
    if not bonded:
        yield '# address = "198.51.100.1/24"    # the tunnel endpoint'
        yield "# mtu = 1600                     # the uplink's: leave room for tunnel headers"
    if vfs:
        yield f"{f'# vm_pool = [{vfs - 1}]':<32} # {COMMENTS['vm_pool']}"
