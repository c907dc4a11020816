"""`inhw install` and `inhw uninstall`. Neither touches a NIC, Open vSwitch, the config or inhw's state.

pip and pipx can't put files in /etc, and only a system package manager tells an operator's edit from an older file.
This does both for hosts that don't use the .deb.
"""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import click

from agent.console.exits import Exit, Failure
from agent.console.terminal import complain, show
from agent.installation import manifest, tree
from agent.installation.contents import DEBIAN, HOOK, LOCAL, UNITS, system_files
from agent.installation.older_hooks import with_older_hook
from agent.installation.planning import Plan, plan_install, plan_uninstall

HIDDEN_FROM_UNITS = ("/tmp", "/var/tmp")
RELOAD = (("systemctl", "daemon-reload"), ("udevadm", "control", "--reload"))


def install(cli: click.Command, root: Path, executable: Path | None, dry_run: bool, force: bool) -> Exit:
    _refuse_beside_package(root, "It has installed these files already. Next: systemctl enable --now inhw")
    program = _checked(root, executable or _own_path())
    recorded = with_older_hook(manifest.load(root), tree.read(root, HOOK))
    plan = plan_install(system_files(cli, LOCAL, program), recorded, partial(tree.read, root), force)
    if plan.conflicts:
        lines = [f"{root / name}: edited, or not written by inhw, and this version differs." for name in plan.conflicts]
        advice = "Nothing was changed. --force replaces these and keeps a copy of each."
        raise Failure(Exit.FINDING, "\n".join([*lines, advice]))
    _carry_out(root, plan, dry_run)
    if dry_run or not _is_running(root):
        return Exit.FINE
    status = _run(*RELOAD)
    show(["Next: systemctl enable --now inhw (after an upgrade: systemctl restart inhw)."])
    show(["A libvirt that is running finds its first hook only when it is reloaded."])
    return status


def uninstall(cli: click.Command, root: Path, dry_run: bool, force: bool) -> Exit:
    recorded = manifest.load(root)
    if not recorded:
        _refuse_beside_package(root, "Remove it with: apt remove inhw (dnf on RHEL)")
    # With the package installed on top, the hook and the running units are now the package's.
    packaged = _has_package(root)
    if packaged:
        recorded.pop(HOOK, None)
    units = () if packaged else UNITS
    links = [wants / unit for wants in sorted((root / LOCAL.units).glob("*.wants")) for unit in units]
    known = {} if recorded or packaged else system_files(cli, LOCAL, str(_own_path()))
    names = [str(link.relative_to(root)) for link in links if link.is_symlink()]
    plan = plan_uninstall(known, recorded, names, partial(tree.read, root), force)
    present = [unit for unit in units if (root / LOCAL.units / unit).exists()]
    _carry_out(root, plan, dry_run)
    if dry_run:
        return Exit.FINE
    tree.remove_empty(root, [f"{manifest.DIRECTORY}/monitoring", manifest.DIRECTORY])
    if not _is_running(root) or not plan.edits:
        return Exit.FINE
    return _run(*(("systemctl", "stop", unit) for unit in present if _has_run(unit)), *RELOAD)


def _carry_out(root: Path, plan: Plan, dry_run: bool) -> None:
    if not dry_run:
        tree.change(root, plan.edits)
    show(f"{verb:<8}{root / name}" + (f" ({remark})" if remark else "") for verb, name, remark in plan.report)
    if not plan.report:
        show(["Nothing to do."])
    elif dry_run:
        show(["This was a dry run: nothing was changed."])


def _has_package(root: Path) -> bool:
    return (root / DEBIAN.units / UNITS[0]).exists()


def _refuse_beside_package(root: Path, advice: str) -> None:
    if _has_package(root):
        raise Failure(Exit.USAGE, f"{root / DEBIAN.units / UNITS[0]} is from the system's inhw package. {advice}")


def _own_path() -> Path:
    started_as = Path(sys.argv[0])
    return started_as.absolute() if started_as.name == "inhw" else Path(sysconfig.get_path("scripts"), "inhw")


def _checked(root: Path, path: Path) -> str:
    text, next_step = str(path), "Install inhw elsewhere, such as under /opt, or name it with --executable."
    if not path.is_absolute() or not text.isprintable() or set(text) & set("\"'\\$*?["):
        raise Failure(Exit.USAGE, f"{text}: systemd needs an absolute path with none of \" ' \\ $ * ? [. {next_step}")
    if root != Path("/"):
        return text
    if not path.is_file() or not os.access(path, os.X_OK):
        raise Failure(Exit.USAGE, f"{text}: not an executable file. {next_step}")
    real = path.resolve()
    if any(each.is_relative_to(hidden) for each in (path, real) for hidden in HIDDEN_FROM_UNITS):
        raise Failure(Exit.USAGE, f"{text}: in a temporary directory, which the units can't see. {next_step}")
    if real.stat().st_uid != 0:
        complain(f"warning: {real} does not belong to root, but the units run it as root.")
    return text


def _is_running(root: Path) -> bool:
    """Whether this is the root of a running systemd, rather than an image or a chroot."""
    return root == Path("/") and Path("/run/systemd/system").is_dir()


def _has_run(unit: str) -> bool:
    """systemd has forgotten an inactive unit whose file is gone, and refuses to stop it."""
    state = subprocess.run(["systemctl", "is-active", unit], capture_output=True, text=True, check=False)
    return state.stdout.strip() not in ("inactive", "failed")


def _run(*commands: tuple[str, ...]) -> Exit:
    status = Exit.FINE
    for command in commands:
        try:
            subprocess.run(command, check=True, timeout=300)
        except (OSError, subprocess.SubprocessError) as error:
            complain(f"the files are done, but `{' '.join(command)}` failed: {error}\nRun that command again.")
            status = Exit.FINDING
    return status
