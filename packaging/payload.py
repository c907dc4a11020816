"""The files that the .deb, the RPM and the image all hold, and what their three build scripts share."""

import argparse
import gzip
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path

PACKAGING = Path(__file__).resolve().parent
CHECKOUT = PACKAGING.parent
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
VERSION: str = PROJECT["version"]
PRIVATE = "usr/lib/inhw"
DOCS = "usr/share/doc/inhw"
PYTHON_MINORS = range(int(PROJECT["requires-python"].removeprefix(">=3.")), 15)
GLIBC_MINOR = 28
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
NATIVE = next((name for name, machine in MACHINES.items() if machine == platform.machine()), None)
# What a package's dependencies are written from.
LIMITS = {"oldest": f"3.{PYTHON_MINORS[0]}", "too_new": f"3.{PYTHON_MINORS.stop}", "glibc": f"2.{GLIBC_MINOR}"}
# The units can't write bytecode. inhw never loads the parts of rich's dependencies that are left out.
COMPILE = f"/usr/bin/python3 -I -m compileall -q -j0 -x '/(pygments|markdown_it|mdurl)/' /{PRIVATE}"

# -I keeps the caller's environment and home out, and leaves the distribution's own modules, such as libvirt, in reach.
LAUNCHER = """#!/usr/bin/python3 -I
import sys

sys.path.insert(0, "/{private}")
from {module} import {function}

sys.exit({function}())
"""
# Run on the packed code, so that the man page describes what is shipped.
WRITE_SYSTEM_FILES = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from agent.cli import cli
from agent.installation import contents, tree
tree.change(pathlib.Path(sys.argv[2]), list(contents.system_files(cli, getattr(contents, sys.argv[3])).items()))
"""


@dataclass(frozen=True)
class Build:
    work: Path
    architecture: str  # by Debian's name, which is also OCI's

    @property
    def tree(self) -> Path:
        return self.work / "tree"

    @property
    def machine(self) -> str:
        return MACHINES[self.architecture]

    @property
    def wheel(self) -> Path:
        return next((self.work / self.architecture).glob("inhw-*.whl"))


def run(*command: str | Path, **environment: str) -> str:
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | environment)
    return done.stdout.strip()


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def _pip(work: Path) -> list[str]:
    python = sys.executable
    if not importlib.util.find_spec("pip"):
        run(python, "-m", "venv", work / "venv")
        python = str(work / "venv/bin/python")
    return [python, "-m", "pip", "--quiet", "--disable-pip-version-check", "--retries", "10"]


def _unpack_wheels(work: Path, architecture: str, target: Path) -> None:
    """inhw's wheel and its dependencies', the compiled ones once for each Python, all at one version."""
    pip, wheels, machine = _pip(work), work / architecture, MACHINES[architecture]
    cross = {"CC": f"{machine}-linux-gnu-gcc", "_PYTHON_HOST_PLATFORM": f"linux-{machine}"}
    run(*pip, "wheel", "--no-deps", "--wheel-dir", wheels, CHECKOUT, **({} if architecture == NATIVE else cross))
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    download = [*pip, "download", "--only-binary", ":all:", "--dest", str(wheels)]
    download += [f"--platform={tag}_{machine}" for tag in tags]
    oldest, *others = (f"--python-version=3.{minor}" for minor in PYTHON_MINORS)
    # pip would judge a marker by the Python that runs it, and leave out what only an older one needs.
    run(*download, oldest, *(requirement.partition(";")[0] for requirement in PROJECT["dependencies"]))
    compiled = ["==".join(wheel.name.split("-")[:2]) for wheel in wheels.glob("*-cp3*.whl")]
    for python in others if compiled else ():
        run(*download, python, "--no-deps", *compiled)
    for wheel in sorted(wheels.iterdir()):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)


def _copyright(packages: list[Distribution]) -> str:
    parts = [f"==== inhw {VERSION}\n\n{(CHECKOUT / 'LICENSE').read_text().strip()}"]
    parts.append(f"The libraries below are in /{PRIVATE}, unchanged, each under its own terms.")
    for package in packages:
        names = [file for file in package.files or () if file.parts[0].endswith(".dist-info")]
        texts = [name for name in names if "licenses" in name.parts or name.name.startswith(("LICEN", "COPYING"))]
        if not texts:
            raise OSError(f"{package.name} carries no licence text, so it can't be redistributed.")
        parts += [f"==== {package.name} {package.version}: {name.name}\n\n{name.read_text().strip()}" for name in texts]
    return "\n\n".join(parts) + "\n"


def add_program(build: Build) -> None:
    """inhw, its libraries and their licences."""
    private = build.tree / PRIVATE
    _unpack_wheels(build.work, build.architecture, private)
    for name, entry in PROJECT["scripts"].items():
        module, function = entry.split(":")
        write(build.tree / "usr/bin" / name, LAUNCHER.format(private=PRIVATE, module=module, function=function), 0o755)
    libraries = {package.name: package for package in distributions(path=[str(private)]) if package.name != "inhw"}
    write(build.tree / DOCS / "copyright", _copyright([libraries[name] for name in sorted(libraries)]))


def add_system_files(build: Build, layout: str) -> None:
    """Units, rules, the hook and the manual. `layout` names one in agent/installation/contents.py."""
    runnable = build.tree / PRIVATE
    if NATIVE and build.architecture != NATIVE:
        _unpack_wheels(build.work, NATIVE, runnable := build.work / "runnable")
    run(sys.executable, "-ISB", "-c", WRITE_SYSTEM_FILES, runnable, build.tree, layout)
    page = build.tree / "usr/share/man/man8/inhw.8"
    page.with_suffix(".8.gz").write_bytes(gzip.compress(page.read_bytes(), mtime=0))
    page.unlink()
    for document in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")):
        write(build.tree / DOCS / document.relative_to(CHECKOUT), document.read_text())
    (build.tree / "etc/inhw").mkdir()


def main(description: str | None, make: Callable[[Build], Path]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=CHECKOUT / "dist", metavar="DIR", help="default: dist/")
    parser.add_argument("--arch", choices=MACHINES, default=NATIVE, required=not NATIVE, help="default: this machine's")
    parser.add_argument("--wheel", action="store_true", help="put the wheel there too")
    arguments = parser.parse_args()
    os.umask(0o022)
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as name:
            build = Build(Path(name).resolve(), arguments.arch)
            for built in (make(build), *([build.wheel] if arguments.wheel else [])):
                print(shutil.copy(built, arguments.output))
    except subprocess.CalledProcessError as error:
        sys.exit(f"{parser.prog}: `{' '.join(map(str, error.cmd[:3]))} ...` failed; its message is above.")
    except OSError as error:
        sys.exit(f"{parser.prog}: {error}")
