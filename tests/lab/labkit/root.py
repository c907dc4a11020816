"""The Debian 13 file tree: the guests' system, and the home of our compiler and QEMU."""

import shutil
import subprocess
from pathlib import Path

from .cache import LabError, digest, stage, step

SUITE = "trixie"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
PACKAGES = (
    "systemd-sysv udev dbus kmod procps busybox-static man-db strace "
    "iproute2 ethtool pciutils iputils-ping iputils-arping tcpdump conntrack nftables curl jq "
    "openvswitch-switch ovn-central ovn-host prometheus promtool python3 python3-venv python3-libvirt "
    "libvirt-daemon-system libvirt-clients qemu-system-x86 qemu-utils "
    "linux-image-amd64 linux-headers-amd64 "
    "linux-source-6.12 gcc libc6-dev make flex bison bc libelf-dev xz-utils"
)
HOST_TOOLS = {"mmdebstrap": "mmdebstrap", "mke2fs": "e2fsprogs"}


def root() -> Path:
    """The tree, which nothing changes once it is built."""
    return stage("root", digest(SUITE, PACKAGES), _bootstrap) / "tree"


def kernel_version(tree: Path) -> str:
    return next((tree / "usr/lib/modules").iterdir()).name


def chroot(tree: Path, work: Path, script: str) -> list[str]:
    """The command that runs a bash script in `tree`, in /mnt, which is `work`.

    Namespaces of its own mean that no mount and no process outlives it.
    """
    enter = (
        'mount --bind "$2" "$1/mnt"; mount --rbind /dev "$1/dev"; mount -t proc proc "$1/proc"; '
        'mount -t tmpfs tmp "$1/tmp"; PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C.UTF-8 '
        'TMPDIR=/tmp exec chroot "$1" bash -e -o pipefail -c "cd /mnt; $3"'
    )
    private = ["unshare", "--mount", "--pid", "--kill-child"]
    return [*private, "sh", "-ec", enter, "-", str(tree), str(work), script]


def program(name: str) -> list[str]:
    """The command that runs one of the tree's programs here: Debian 12's QEMU has no igb."""
    tree = root()
    libraries = tree / "usr/lib/x86_64-linux-gnu"
    loader = libraries / "ld-linux-x86-64.so.2"
    return [str(loader), "--library-path", str(libraries), str(tree / "usr/bin" / name)]


def _install_host_tools(log: Path) -> None:
    missing = [package for tool, package in HOST_TOOLS.items() if not shutil.which(tool)]
    step("updating the package lists", ["apt-get", "update"], log)
    # An old keyring lacks the keys that sign Debian 13.
    install = ["apt-get", "install", "-y", "--no-install-recommends", "debian-archive-keyring"]
    step("installing tools", ["env", "DEBIAN_FRONTEND=noninteractive", *install, *missing], log)


def _mirror() -> str:
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    if not mirrors:
        raise LabError("apt has no Debian source here. The lab needs a Debian 12 or 13 machine.")
    return mirrors[0]


def _bootstrap(directory: Path) -> None:
    log = directory / "log"
    _install_host_tools(log)
    command = [
        "unshare",
        "--mount",
        "env",
        "INITRD=No",  # we make a far smaller one
        "mmdebstrap",
        "--verbose",
        "--variant=apt",
        f"--keyring={KEYRING}",
        f"--include={PACKAGES}",
        '--aptopt=Acquire::Retries "5"',
        "--dpkgopt=force-unsafe-io",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        '--essential-hook=echo man-db man-db/auto-update boolean false | chroot "$1" debconf-set-selections',
        SUITE,
        str(directory / "tree"),
        f"deb {_mirror()} {SUITE} main",
    ]
    step("installing Debian 13", command, log)
