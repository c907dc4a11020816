"""Which files go where. `inhw install` and the packages differ only in their layout."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import click

from agent.installation.manual import completion, man_page

# In the order in which to stop them: while the service runs, stopping the last unplugs the VMs' VFs.
UNITS = ("inhw.service", "inhw-apply.service", "inhw-early.service", "inhw-guests.service")
HOOK = "etc/libvirt/hooks/qemu.d/inhw"
RULES = "79-inhw-representors.rules"
NAMER = "inhw-representor-name"
# The paths as they are written in the source files, which are rewritten for each layout.
PROGRAM = "/usr/bin/inhw"
HOOK_PROGRAM = "/usr/bin/inhw-hook"
NAMER_PROGRAM = f"/usr/lib/udev/{NAMER}"


@dataclass(frozen=True)
class File:
    data: bytes
    mode: int = 0o644


@dataclass(frozen=True)
class Layout:
    """Directories, relative to the root."""

    prefix: str
    units: str
    rules: str
    zsh: str


LOCAL = Layout("usr/local", "etc/systemd/system", "etc/udev/rules.d", "usr/local/share/zsh/site-functions")
DEBIAN = Layout("usr", "usr/lib/systemd/system", "usr/lib/udev/rules.d", "usr/share/zsh/vendor-completions")
RED_HAT = Layout("usr", DEBIAN.units, DEBIAN.rules, "usr/share/zsh/site-functions")


def system_files(cli: click.Command, layout: Layout, program: str = PROGRAM) -> dict[str, File]:
    """By path below the root. `program` is where inhw is; the hook's program lies beside it."""
    here = Path(__file__).parent
    data = _data_directory(here.parents[1])
    share, namer = f"{layout.prefix}/share", f"{layout.prefix}/lib/udev/{NAMER}"
    in_unit = (f'"{program}"' if " " in program else program).replace("%", "%%")
    in_hook = shlex.quote(str(Path(program).with_name(Path(HOOK_PROGRAM).name)))
    return {
        namer: File((data / "systemd/udev" / NAMER).read_bytes(), 0o755),
        f"{layout.rules}/{RULES}": File(_rewritten(data / "systemd/udev" / RULES, NAMER_PROGRAM, f"/{namer}")),
        HOOK: File(_rewritten(here / "qemu-hook", HOOK_PROGRAM, in_hook), 0o755),
        **{f"{layout.units}/{unit}": File(_rewritten(data / "systemd" / unit, PROGRAM, in_unit)) for unit in UNITS},
        **{
            f"{share}/inhw/monitoring/{path.name}": File(path.read_bytes())
            for path in sorted((data / "monitoring").iterdir())
            if path.is_file()
        },
        f"{share}/man/man8/inhw.8": File(man_page(cli).encode()),
        f"{share}/bash-completion/completions/inhw": File(completion(cli, "bash").encode()),
        f"{share}/fish/vendor_completions.d/inhw.fish": File(completion(cli, "fish").encode()),
        f"{layout.zsh}/_inhw": File(completion(cli, "zsh").encode()),
    }


def _data_directory(top: Path) -> Path:
    """A wheel has systemd/ and monitoring/ in a folder of their own; a checkout has them at its top."""
    packed = top / "inhw_data"
    return packed if packed.is_dir() else top


def _rewritten(source: Path, old: str, new: str) -> bytes:
    return source.read_text().replace(old, new).encode()
