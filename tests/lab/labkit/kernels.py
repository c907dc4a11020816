"""The kernels that a guest can boot. Each brings its own mlx5_core, unmodified."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from .cache import LAB, digest, stage, step
from .debian import download
from .root import SUITE, chroot, root

PACKAGED = {"5.10": "bullseye", "6.1": "bookworm", "6.12": "trixie"}
ALIASES = {"stock": "6.12"}
NAMES = (*PACKAGED, "lean", *ALIASES)
DEFAULT = "6.1"

# A kernel's stage holds `vmlinuz`, and `boot/` with what its guest sees in /boot and /usr/lib/modules.
UNPACK_PACKAGED = r"""
unpack package "$(depends linux-image-amd64 linux-image-)"
mkdir -p boot/lib
mv package/boot/vmlinuz-* vmlinuz
mv package/boot/config-* boot
mv "$(find package -type d -path '*/lib/modules')" boot/lib
rm -r package
# Drivers of hardware that no guest has. Without them the rest is indexed several times sooner.
(cd boot/lib/modules/*/kernel; rm -rf sound drivers/{gpu,media,staging,scsi,usb,iio,comedi,net/wireless})
find boot -name '*.ko.xz' -print0 | xargs -0r -P2 -n200 xz -d
depmod -b boot "$(ls boot/lib/modules)"
"""

UNPACK_SOURCE = r"""
unpack package linux-source-6.12
mkdir linux
tar -xf package/usr/src/linux-source-6.12.tar.xz -C linux --strip-components=1 --exclude='*/drivers/gpu/drm/amd/include'
rm -r package
"""

BUILD_LEAN = r"""
cd linux
make tinyconfig
scripts/kconfig/merge_config.sh -m .config ../lean.config
make olddefconfig
if grep '^CONFIG.*=[^n]' ../lean.config | grep -vxFf .config || sed -n 's/=n$/=/p' ../lean.config | grep -Ff - .config
then
    echo "The options above did not stick: add what they depend on to lean.config."
    exit 1
fi
make -j"$(nproc)" bzImage modules
make modules_install INSTALL_MOD_PATH=/mnt/boot INSTALL_MOD_STRIP=1
cp arch/x86/boot/bzImage ../vmlinuz
strip -o ../vmlinux vmlinux
cd ..
rm -r linux
"""

BUILD_BOOT = r"""
mke2fs -q -t ext4 -O ^has_journal -d "$kernel/boot" boot.raw 1G
mkdir -p tree/{bin,dev,root}
cp "$root/usr/bin/busybox" tree/bin
{
    echo '#!/bin/busybox sh'
    echo '/bin/busybox --install -s /bin'
    modprobe -d "$kernel/boot" -C /dev/null -S "$(ls "$kernel/boot/lib/modules")" --show-depends -a \
        virtio_pci virtio_blk virtio_console crc32c_generic ext4 |
        awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r module; do
            cp "$module" tree
            echo "insmod /${module##*/}"
        done
    echo 'mount -t devtmpfs dev /dev; mount -t ext4 -o noatime /dev/vda /root'
    echo 'mount -t ext4 -o ro /dev/vdb /root/boot; mount -o bind /root/boot/lib/modules /root/usr/lib/modules'
    echo 'exec switch_root /root /sbin/init'
} > tree/init
chmod +x tree/init
(cd tree; find . | bin/busybox cpio -o -H newc) > initrd
rm -r tree
"""


@dataclass(frozen=True)
class Kernel:
    image: Path
    initrd: Path
    disk: Path  # its modules and config, which a guest mounts read-only


def kernel(name: str) -> Kernel:
    built, tree = files(name), root()

    def build(directory: Path) -> None:
        script = f'cd "$1"; kernel=$2 root=$3 {BUILD_BOOT}'
        command = ["bash", "-e", "-o", "pipefail", "-c", script, "-", str(directory), str(built), str(tree)]
        step("making the initrd and the modules' disk", command, directory / "log")

    boot = stage(f"boot-{name}", digest(str(built), str(tree), BUILD_BOOT), build)
    return Kernel(built / "vmlinuz", boot / "initrd", boot / "boot.raw")


def files(name: str) -> Path:
    """The kernel's stage. That of the lean kernel also holds `vmlinux`."""
    if name == "lean":
        options = [line for line in (LAB / "lean.config").read_text().split() if "CONFIG_" in line]
        return stage("kernel-lean", digest(SUITE, options, UNPACK_SOURCE, BUILD_LEAN), _build_lean)

    def unpack(directory: Path) -> None:
        download(f"unpacking Linux {name}", PACKAGED[name], directory, UNPACK_PACKAGED)

    return stage(f"kernel-{name}", digest(PACKAGED[name], UNPACK_PACKAGED), unpack)


def _build_lean(directory: Path) -> None:
    download("unpacking Linux's source", SUITE, directory, UNPACK_SOURCE)
    shutil.copy(LAB / "lean.config", directory)
    command = ["nice", "-n", "19", *chroot(root(), directory, BUILD_LEAN)]
    step("compiling the lean kernel", command, directory / "log")
