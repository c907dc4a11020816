"""The NICs' devlink health reporters, and their firmware's settings as mstflint shows them. Nothing is written.

mstconfig takes seconds and holds a lock in the card meanwhile, so `check` and the service never come here.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from offload_checks.collect.commands import Command, Output, is_installed
from offload_checks.model.cards import Card, FirmwareSetting
from offload_checks.model.sample import Sample
from switchdev import devlink
from switchdev.drivers import driver_of
from switchdev.errors import HostError
from switchdev.model import Inventory

FIRMWARE = "firmware.txt"
_PROGRAM = "mstconfig"
_HEADER = re.compile(r"^Configurations:(.*Next Boot)", re.M)
_COLUMN = re.compile("Default|Current|Next Boot")
_ROW = re.compile(r"^[* ](?:RO)? +([A-Z][A-Z0-9_]*) +(.*)", re.M)
# A value that fills its column runs into the next, as in "DEVICE_DEFAULT(0)True(1)".
_VALUE = re.compile(r"[^\s()]*\((\d{1,10})\)|(\d{1,10})(?!\S)|\S+")
_ERROR = re.compile(r"^-E- *(.*)", re.M)


def with_health(sample: Sample) -> Sample:
    nics = (sample.host.inventory or Inventory()).nics
    try:
        reporters = devlink.read_health() if nics else {}
        cards = {nic.pci: Card(reporters.get(nic.pci, ())) for nic in nics}
    except HostError as error:
        cards = {nic.pci: Card(reporters_error=str(error)) for nic in nics}
    return replace(sample, host=replace(sample.host, cards=cards))


def firmware_queries(inventory: Inventory | None) -> dict[str, Command]:
    """By PF, and none where mstflint is not installed. Without -e, mstconfig shows only the next boot's values."""
    nics = (inventory or Inventory()).nics if is_installed(_PROGRAM) else ()
    pfs = (nic.pci for nic in nics if driver_of(nic).answers_mstconfig)
    return {pci: Command(FIRMWARE, (_PROGRAM, "-e", "-d", pci, "query")) for pci in pfs}


def with_firmware(sample: Sample, queries: Mapping[str, Command], outputs: Mapping[Command, Output]) -> Sample:
    cards = dict(sample.host.cards)
    for pci, query in queries.items():
        output = outputs[query]
        settings, complaint = parse_settings(output.text), _ERROR.search(output.text)
        reason = complaint[1] if output.failure and complaint else output.failure
        if not reason and not settings:
            reason = "it printed no table of settings"
        error = reason and f"`{query}` failed: {reason}"
        cards[pci] = replace(cards.get(pci, Card()), firmware=settings, firmware_error=error)
    return replace(sample, host=replace(sample.host, cards=cards))


def parse_settings(text: str) -> dict[str, FirmwareSetting]:
    """Those that are numbers. A firmware that can't tell its default or current values leaves that column out."""
    if (header := _HEADER.search(text)) is None:
        return {}
    columns, settings = _COLUMN.findall(header[1]), {}
    for name, rest in _ROW.findall(text, header.end()):
        values = [int(named or bare) if named or bare else None for named, bare in _VALUE.findall(rest)]
        if len(values) == len(columns) and values[-1] is not None:
            settings[name] = FirmwareSetting(dict(zip(columns, values)).get("Current"), values[-1])
    return settings
