"""Deciding what installing or uninstalling does to each file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from agent.installation import manifest
from agent.installation.contents import File
from agent.installation.manifest import Digests, digest
from agent.installation.tree import Entry

Reader = Callable[[str], Entry]


@dataclass
class Plan:
    edits: list[tuple[str, Entry]] = field(default_factory=list)
    report: list[tuple[str, str, str]] = field(default_factory=list)  # verb, path, remark
    conflicts: list[str] = field(default_factory=list)

    def add(self, verb: str, name: str, entry: Entry, remark: str = "") -> None:
        self.edits.append((name, entry))
        self.report.append((verb, name, remark))


def plan_install(wanted: Mapping[str, File], recorded: Digests, read: Reader, force: bool) -> Plan:
    plan = Plan()
    for name, file in wanted.items():
        found, ours = read(name), recorded.get(name, frozenset())
        if found == file:
            continue
        if found is None:
            plan.add("create", name, file)
        elif _is_one_of(found, ours | {digest(file)}):
            plan.add("update", name, file)
        elif force:
            plan.add("replace", name, file, _set_aside(plan, name, found, read))
        elif ours == {digest(file)}:
            plan.report.append(("keep", name, "edited, and this version has nothing new for it"))
        else:
            plan.conflicts.append(name)
    kept = _remove(plan, {name: ours for name, ours in recorded.items() if name not in wanted}, read, force)
    final = kept | {name: frozenset({digest(file)}) for name, file in wanted.items()}
    if plan.edits:
        plan.edits.insert(0, (manifest.NAME, manifest.encode(_union(recorded, final))))
    if plan.edits or final != recorded:
        plan.edits.append((manifest.NAME, manifest.encode(final)))
    return plan


def plan_uninstall(
    known: Mapping[str, File], recorded: Digests, links: Sequence[str], read: Reader, force: bool
) -> Plan:
    """`known`, this version's files, stands in for a lost record. `links` are those that enable the units."""
    plan = Plan()
    for link in links:
        plan.add("remove", link, None)
    kept = _remove(plan, recorded or {name: frozenset({digest(file)}) for name, file in known.items()}, read, force)
    if kept and recorded:
        plan.edits.append((manifest.NAME, manifest.encode(kept)))
    elif read(manifest.NAME):
        plan.edits.append((manifest.NAME, None))
    return plan


def _remove(plan: Plan, files: Digests, read: Reader, force: bool) -> Digests:
    """Return the files that are kept because they were edited."""
    kept = {}
    for name, ours in files.items():
        if (found := read(name)) is None:
            continue
        if _is_one_of(found, ours):
            plan.add("remove", name, None)
        elif force:
            plan.add("remove", name, None, _set_aside(plan, name, found, read))
        else:
            plan.report.append(("keep", name, "edited; `inhw uninstall --force` removes it"))
            kept[name] = ours
    return kept


def _set_aside(plan: Plan, name: str, found: Entry, read: Reader) -> str:
    copy = next(copy for number in count(1) if read(copy := f"{name}.~{number}~") is None)
    # libvirt runs every executable in its hook directory, whatever the name.
    plan.edits.append((copy, File(found.data, found.mode & 0o666) if isinstance(found, File) else found))
    return f"yours is kept as {copy.rpartition('/')[2]}"


def _is_one_of(found: Entry, digests: frozenset[str]) -> bool:
    return isinstance(found, File) and digest(found) in digests


def _union(first: Digests, second: Digests) -> Digests:
    return {name: first.get(name, frozenset()) | second.get(name, frozenset()) for name in first | second}
