"""Debian's file trees. That of Debian 13 is the guests' usual system, and the home of our compiler and QEMU."""

import functools
from pathlib import Path

from .cache import digest, stage, step
from .debian import KEYRING, mirror

SUITE = "trixie"
PACKAGES = (
    "systemd-sysv udev dbus kmod procps busybox-static man-db strace "
    "iproute2 ethtool pciutils iputils-ping iputils-arping tcpdump conntrack nftables curl jq "
    "openvswitch-switch ovn-central ovn-host prometheus promtool python3 python3-venv python3-libvirt "
    "libvirt-daemon-system libvirt-clients qemu-system-x86 qemu-utils "
    "gcc libc6-dev make flex bison bc libelf-dev xz-utils"
)
# With Python 3.9, Debian 11 stands in for RHEL 9 and Ubuntu 22.04.
OLD_PACKAGES = (
    "systemd-sysv udev dbus kmod procps iproute2 ethtool iputils-ping curl jq openvswitch-switch "
    "python3 python3-venv python3-libvirt libvirt-daemon-system libvirt-clients qemu-system-x86 "
    "apparmor rpm runc gcc libc6-dev ca-certificates"
)
MERGE_USR = 'for name in bin sbin lib lib64; do mkdir -p "$1/usr/$name"; ln -s "usr/$name" "$1/$name"; done'
CURRENT, OLD = 13, 11
RELEASES = {CURRENT: (SUITE, PACKAGES), OLD: ("bullseye", OLD_PACKAGES)}


def stage_name(name: str, debian: int) -> str:
    return name if debian == CURRENT else f"{name}-debian{debian}"


def root(debian: int = CURRENT) -> Path:
    """The tree, which nothing changes once it is built."""
    return stage(stage_name("root", debian), digest(*RELEASES[debian]), functools.partial(_bootstrap, debian)) / "tree"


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


def program(name: str, preload: Path | None = None) -> list[str]:
    """The command that runs one of the tree's programs here. The firmware model is built for the tree's QEMU."""
    tree = root()
    libraries = tree / "usr/lib/x86_64-linux-gnu"
    loader = libraries / "ld-linux-x86-64.so.2"
    preloaded = ("--preload", str(preload)) if preload else ()
    return [str(loader), "--library-path", str(libraries), *preloaded, str(tree / "usr/bin" / name)]


def _bootstrap(debian: int, directory: Path) -> None:
    suite, packages = RELEASES[debian]
    command = [
        "unshare",
        "--mount",
        "mmdebstrap",
        "--verbose",
        "--variant=apt",
        f"--keyring={KEYRING}",
        f"--include={packages}",
        '--aptopt=Acquire::Retries "5"',
        "--dpkgopt=force-unsafe-io",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        '--essential-hook=echo man-db man-db/auto-update boolean false | chroot "$1" debconf-set-selections',
        *([f"--setup-hook={MERGE_USR}"] if debian == OLD else []),
        suite,
        str(directory / "tree"),
        f"deb {mirror()} {suite} main",
    ]
    step(f"installing Debian {debian}", command, directory / "log")
