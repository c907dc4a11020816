"""Telling a PF's uplink and representors apart by `phys_port_name`, where devlink doesn't say."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from light import regex
from switchdev.drivers import driver_of
from switchdev.model import Function, Link, Nic

UPLINK = regex(r"p(\d+)(?:s\d+)?")
# Anchored, so that another host's VF on a DPU (c1pf0vf3), a subfunction (pf0sf5) or a PF (pf0) never matches.
VF_SPELLINGS = tuple(
    regex(pattern, re.IGNORECASE)
    for pattern in (r"(?:c0)?pf(?P<pf>\d+)vf(?P<vf>\d+)", r"vf(?P<vf>\d+)@pf(?P<pf>\d+)", r"(?:vf)?(?P<vf>\d+)")
)
FUNCTION = regex(r"(?:c(?P<controller>\d+))?pf(?P<pf>\d+)(?:(?P<kind>vf|sf)(?P<number>\d+))?")


def parse_vf(port_name: str | None) -> tuple[int | None, int] | None:
    """The PF number, where the spelling has one, and the VF number."""
    for spelling in VF_SPELLINGS:
        if found := spelling.fullmatch(port_name or ""):
            pf = found.groupdict().get("pf")
            return None if pf is None else int(pf), int(found["vf"])
    return None


def find_uplink(pci: str, links: Sequence[Link]) -> Link | None:
    """Representors share the PF's PCI directory, so the first device there need not be the uplink."""
    own = [link for link in links if link.pci == pci]
    named = (link for link in own if UPLINK.fullmatch(link.port_name or ""))
    return next(named, None) or next((link for link in own if not link.port_name), None)


def port_number(pci: str, uplink: Link | None) -> int:
    """The PF number in the names of a NIC's representors."""
    named = UPLINK.fullmatch(uplink.port_name or "") if uplink else None
    return int(named[1]) if named else int(pci[-1])


def find_representors(uplink: Link, links: Sequence[Link]) -> dict[int, Link]:
    """By VF number. A card's ports share one switch id, so a device that could belong to either is left out."""
    if uplink.switch_id is None or uplink.pci is None:
        return {}
    switch = [link for link in links if link.switch_id == uplink.switch_id]
    only_port = {link.pci for link in switch if link.pci} == {uplink.pci}
    number = port_number(uplink.pci, uplink)
    found = {}
    for link in switch:
        if link is uplink or (parsed := parse_vf(link.port_name)) is None:
            continue
        pf, vf = parsed
        if link.pci == uplink.pci or (link.pci is None and (only_port if pf is None else pf == number)):
            found[vf] = link
    return found


def parse_function(port_name: str | None, representor: str = "") -> Function | None:
    if (found := FUNCTION.fullmatch(port_name or "")) is None:
        return None
    number = int(found["number"]) if found["kind"] else None
    return Function(int(found["controller"] or 0), int(found["pf"]), found["kind"] or "pf", number, representor)


def find_functions(nic: Nic, links: Sequence[Link]) -> tuple[Function, ...]:
    """Subfunctions, and the functions of the host that a DPU serves."""
    number = port_number(nic.pci, next((link for link in links if link.name == nic.uplink), None))

    def belongs(link: Link, function: Function) -> bool:
        if link.pci is not None:
            return link.pci == nic.pci
        return nic.switch_id is not None and link.switch_id == nic.switch_id and function.pf == number

    own = {vf.representor for vf in nic.vfs}
    parsed = ((link, parse_function(link.port_name, link.name)) for link in links if link.name not in own)
    found = [function for link, function in parsed if function and belongs(link, function)]
    # Before Linux 5.10 a name has no controller, and only the PF's representor shows that the VFs are the host's.
    if not driver_of(nic).represents_own_pf and any(each.kind == "pf" and not each.remote for each in found):
        found = [each if each.kind == "sf" else replace(each, controller=1) for each in found]
    kept = (each for each in found if each.remote or each.kind == "sf")
    return tuple(sorted(kept, key=lambda each: each.order))
