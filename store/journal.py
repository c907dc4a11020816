"""The journal: each setting that inhw changed with its original value, and the work that must still follow a change.

An entry is written before the change that it describes, so a crash never leaves a change unrecorded.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Union

from store import state_file
from store.errors import StoreError

PATH = Path("/var/lib/inhw/journal.json")
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
VERSION = 1

Value = Union[bool, int, str, None]


@dataclass(frozen=True)
class Key:
    """Names one setting. NIC devices go by PCI address and role, since their names can change under us."""

    kind: str
    pci: str | None = None
    vf: int | None = None
    role: str | None = None  # "uplink", "representor" or "vf": which of the function's devices
    name: str | None = None  # a device, bridge or port that goes by name
    item: str | None = None  # which address, parameter or option
    function: str | None = None  # in place of `vf`: a subfunction or one of a DPU's host, such as "c1pf0vf3"


@dataclass(frozen=True)
class Change:
    key: Key
    original: Value
    written: tuple[Value, ...]  # any other value was set by someone else, and is not ours to undo
    survives_reboot: bool = False


@dataclass(frozen=True)
class Journal:
    version: int = VERSION
    boot_id: str = ""
    changes: tuple[Change, ...] = ()
    applied: bool = False  # a config was applied in this boot, and not reset since: only then is drift repaired
    restart_pid: int | None = None  # this ovs-vswitchd runs with settings that we have since changed
    purge_owed: bool = False  # flows from before offload was turned on are still in the datapath
    sweep: tuple[str, ...] = ()  # devices on which Open vSwitch may have left tc filters
    aliases: dict[str, str] = field(default_factory=dict)  # a PF's PCI address by a name that it once had
    restart_command: tuple[str, ...] = ()  # from the last config, for `reset` and a rollback, which have none
    # What the last `apply` set up, and the service may put back. None in a journal of 0.1.0.
    applied_values: tuple[tuple[Key, Value], ...] | None = None
    # The PFs whose VFs are an orchestrator's. `reset` reads no config, and must leave them alone too.
    external_vfs: tuple[str, ...] = ()

    def recording(self, changes: Iterable[Change]) -> Journal:
        """Add changes. A setting that is changed again keeps its first original."""
        entries = {change.key: change for change in self.changes}
        for change in changes:
            known = entries.get(change.key, change)
            entries[change.key] = replace(known, written=tuple(dict.fromkeys((*known.written, *change.written))))
        return replace(self, changes=tuple(entries.values()))

    def in_boot(self, boot_id: str) -> Journal:
        """What still holds in this boot: the kernel's settings went back to their defaults with the last one."""
        if boot_id == self.boot_id:
            return self
        lasting = tuple(change for change in self.changes if change.survives_reboot)
        return Journal(
            boot_id=boot_id,
            changes=lasting,
            aliases=self.aliases,
            restart_command=self.restart_command,
            external_vfs=self.external_vfs,
        )


def current_boot() -> str:
    try:
        return BOOT_ID.read_text().strip()
    except OSError as error:
        raise StoreError(f"{BOOT_ID}: {error.strerror}. inhw needs /proc.") from error


def load() -> Journal:
    advice = "Move it away to go on; inhw then forgets the NICs' original settings."
    return (state_file.read(PATH, Journal, VERSION, advice) or Journal()).in_boot(current_boot())


def former_names() -> dict[str, str]:
    """Switchdev mode can rename a PF. Those who only look one up leave a damaged journal to `plan` to report."""
    try:
        return load().aliases
    except StoreError:
        return {}


def save(journal: Journal) -> None:
    state_file.write(PATH, journal, "inhw changes nothing that it can't record.")
