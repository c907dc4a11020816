"""What is on a guest's disk: an image that seldom changes, and the working tree on top of it."""

import functools
import os
import shlex
import shutil
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from .cache import CACHE, CHECKOUT, LAB, digest, stage, step
from .root import CURRENT, chroot, root, stage_name

PYTHON = "/opt/inhw/venv/bin/python"
DATA_DIRECTORIES = ("systemd", "monitoring")
UNIT_DIRECTORY = "usr/local/lib/systemd/system"
UNIT_SUFFIXES = (".service", ".socket", ".timer", ".path", ".target")


def image(debian: int = CURRENT) -> Path:
    inputs = digest(str(root(debian)), *_sources(debian), _project()["dependencies"])
    return stage(stage_name("image", debian), inputs, functools.partial(_build_image, debian)) / "disk.raw"


def _sources(debian: int) -> list[Path]:
    """A later one's files replace an earlier one's."""
    return [LAB / "guest/image", *([] if debian == CURRENT else [LAB / f"guest/debian{debian}"])]


def working_tree() -> bytes:
    """A tar archive to unpack at /: inhw as it is now, compiled, with the guest tools."""
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        work = Path(name)
        top = work / "top"
        _add_inhw(top)
        shutil.copytree(LAB / "guest/tools", top / "opt/lab/tools")
        shutil.copy(CHECKOUT / "packaging/native_library.py", work)
        # A file with a syntax error is for its importer to report.
        pack = (
            "python3 native_library.py top/opt/inhw/src/offload_checks/tc/{native.c,libnative.so}; "
            "python3 -m compileall -qq -j0 top/opt/inhw/src || true; tar -cf top.tar -C top ."
        )
        step("packing the working tree", chroot(root(), work, pack), work / "log")
        return (work / "top.tar").read_bytes()


def _project() -> dict[str, Any]:
    project: dict[str, Any] = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    return project


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def _add_inhw(top: Path) -> None:
    project, source = _project(), top / "opt/inhw/src"
    for path in CHECKOUT.iterdir():
        if path.name in DATA_DIRECTORIES or (path.name != "tests" and (path / "__init__.py").exists()):
            shutil.copytree(path, source / path.name, ignore=shutil.ignore_patterns("__pycache__"))
    metadata = f"Metadata-Version: 2.1\nName: inhw\nVersion: {project['version']}\n"
    _write(source / f"inhw-{project['version']}.dist-info/METADATA", metadata)
    for name, entry in project["scripts"].items():
        module, function = entry.split(":")
        script = f"#!{PYTHON}\nimport sys\nfrom {module} import {function}\nsys.exit({function}())\n"
        _write(top / "usr/local/bin" / name, script, 0o755)
    for path in CHECKOUT.glob("systemd/*"):
        if path.suffix in UNIT_SUFFIXES:
            # /usr/bin/inhw is left to the .deb.
            _write(top / UNIT_DIRECTORY / path.name, path.read_text().replace("/usr/bin/inhw", "/usr/local/bin/inhw"))


def pip_environment(work: Path) -> str:
    """Let pip in the chroot reach the index as this machine's pip does."""
    settings = {"PIP_CERT": "/etc/ssl/certs/ca-certificates.crt", "PIP_CONFIG_FILE": "/etc/pip.conf"}
    words = []
    for variable, default in settings.items():
        if (file := Path(os.environ.get(variable, default))).is_file():
            shutil.copy(file, work / variable)
            words.append(f"{variable}=/mnt/{variable}")
            if variable == "PIP_CERT":
                words += [f"{other}=/mnt/{variable}" for other in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")]
    return " ".join(words)


def _build_image(debian: int, directory: Path) -> None:
    tree, work, log = directory / "tree", directory / "work", directory / "log"
    step("copying the root", ["cp", "-a", "--reflink=auto", root(debian), tree], log)
    shutil.copy("/etc/resolv.conf", tree / "etc")
    for source in _sources(debian):
        shutil.copytree(source, work, dirs_exist_ok=True)
    configure = f"{pip_environment(work)} bash configure {shlex.join(_project()['dependencies'])}"
    step("configuring the guest", chroot(tree, work, configure), log)
    options = ["-q", "-t", "ext4", "-E", "lazy_itable_init=0"]
    step("writing the disk", ["mke2fs", *options, "-d", tree, directory / "disk.raw", "6G"], log)
    shutil.rmtree(tree)
    shutil.rmtree(work)
