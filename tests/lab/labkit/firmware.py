"""Builds the firmware model, a library that adds the card to the root's QEMU."""

import shutil
from pathlib import Path

from .cache import LAB, digest, stage, step
from .debian import download
from .root import PACKAGES, SUITE, chroot, root

SOURCE = LAB / "firmware"

# QEMU's headers, and the layout of the firmware's commands from Linux's.
UNPACK_HEADERS = r"""
(cd apt; apt source --download-only qemu)
sed -n '/^Version: /{s///p;q}' apt/qemu_*.dsc > version
mkdir qemu mlx5
xz -dc -T0 apt/qemu_*.orig.tar.xz |
    tar -x -C qemu --strip-components=1 --wildcards '*/include/*' '*/qapi/*' '*/scripts/qapi*'
mkdir qapi
python3 -B qemu/scripts/qapi-gen.py -b -o qapi qemu/qapi/qapi-schema.json
touch config-poison.h
unpack glib libgio-2.0-dev
unpack linux "$(depends "$(depends linux-headers-amd64 linux-headers-)" linux-headers-)"
cp linux/usr/src/*/include/linux/mlx5/mlx5_ifc*.h mlx5
rm -r linux
"""

# Nothing is linked in: QEMU's executable exports every symbol that the device needs.
COMPILE = r"""
cd "$stage"
if [[ $(dpkg-query -Wf '${source:Version}' qemu-system-x86) != $(< "../$headers/version") ]]; then
    echo "Debian's QEMU has changed since the root was built. Delete the lab's cache."
    exit 1
fi
gcc -std=gnu11 -O2 -g -Wall -Werror -fno-strict-aliasing -fwrapv -fPIC -shared -D_GNU_SOURCE -Isource \
    $(printf -- "-isystem ../$headers/%s " . mlx5 qemu/include qemu/host/include/{x86_64,generic} \
        glib/usr/{include/glib-2.0,lib/x86_64-linux-gnu/glib-2.0/include}) \
    -o cx5.so source/*/*.c
rm -r source
"""


def library() -> Path:
    def unpack(directory: Path) -> None:
        download("unpacking the headers of QEMU and Linux", SUITE, directory, UNPACK_HEADERS, sources=True)

    # They have the root's inputs, so the two are built side by side and from the same archive.
    headers = stage("headers", digest(SUITE, PACKAGES, UNPACK_HEADERS), unpack)
    tree = root()

    def build(directory: Path) -> None:
        shutil.copytree(SOURCE, directory / "source")
        script = f"stage={directory.name} headers={headers.name}{COMPILE}"
        step("compiling tests/lab/firmware", chroot(tree, directory.parent, script), directory / "log")

    return stage("firmware", digest(str(headers), COMPILE, *sorted(SOURCE.rglob("*.[ch]"))), build) / "cx5.so"
