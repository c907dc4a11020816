"""Debian's archive, as this machine's apt reaches it."""

import functools
import shutil
import subprocess
import threading
from pathlib import Path

from .cache import CACHE, LabError, step

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
HOST_TOOLS = {"mmdebstrap": "mmdebstrap", "mke2fs": "e2fsprogs", "depmod": "kmod", "xz": "xz-utils"}

# `apt` is apt-get for one suite, with a state of its own. `unpack DIRECTORY PACKAGE...` installs nothing.
PROLOGUE = r"""
cd "$1"
mkdir -p apt/{lists/partial,cache/archives/partial,empty}
echo "$2" > apt/sources.list
options=(-o "Dir::Etc::SourceList=$1/apt/sources.list" -o "Dir::Etc::SourceParts=$1/apt/empty"
    -o "Dir::State::Lists=$1/apt/lists" -o "Dir::Cache=$1/apt/cache" -o Dir::State::status=/dev/null
    -o APT::Sandbox::User=root -o Acquire::Languages=none -o Acquire::Retries=5)
apt() { apt-get -q "${options[@]}" "$@"; }
depends() {
    apt-cache "${options[@]}" depends "$1" | awk -v start="$2" '/Depends:/ && index($2, start) == 1 {print $2}'
}
unpack() {
    (cd apt; apt download "${@:2}")
    for package in apt/*.deb; do dpkg -x "$package" "$1"; rm "$package"; done
}
trap 'rm -rf "$1/apt"' EXIT
apt update --error-on=any
"""

_apt_in_use = threading.Lock()


def download(what: str, suite: str, directory: Path, script: str, *, sources: bool = False) -> None:
    """Run a bash script in `directory` with the functions above."""
    lines = [f"{kind} [signed-by={KEYRING}] {mirror()} {suite} main" for kind in ("deb", "deb-src")[: 1 + sources]]
    command = ["bash", "-e", "-o", "pipefail", "-c", PROLOGUE + script, "-", str(directory), "\n".join(lines)]
    step(what, command, directory / "log")


def mirror() -> str:
    """Its address. The first call also installs the tools that the lab needs on this machine."""
    with _apt_in_use:
        return _prepare_apt()


@functools.cache
def _prepare_apt() -> str:
    log = CACHE / "apt.log"
    missing = [package for tool, package in HOST_TOOLS.items() if not shutil.which(tool)]
    step("updating the package lists", ["apt-get", "update"], log)
    # An old keyring lacks the keys that sign Debian 13.
    install = ["apt-get", "-o", "DPkg::Lock::Timeout=600", "install", "-y", "--no-install-recommends"]
    install += ["debian-archive-keyring", *missing]
    step("installing tools", ["env", "DEBIAN_FRONTEND=noninteractive", *install], log)
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    if not mirrors:
        raise LabError("apt has no Debian source here. The lab needs a Debian 12 or 13 machine.")
    return mirrors[0]
