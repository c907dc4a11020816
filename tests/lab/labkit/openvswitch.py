"""The versions of Open vSwitch that a guest can run."""

from pathlib import Path

from .cache import digest, stage
from .debian import download

DEFAULT = "3.5"  # the root's own
SUITES = {"4.0": "forky"}
VERSIONS = (DEFAULT, *SUITES)

# The programs and the schema replace the root's. Its units and scripts stay.
UNPACK = r"""
unpack package openvswitch-switch openvswitch-common
if [[ $(apt-cache "${options[@]}" show openvswitch-switch) != *"Version: $version."* ]]; then
    echo "Debian's suite no longer has Open vSwitch $version."
    exit 1
fi
cd package
tar -cf ../programs.tar usr/bin/ovs-{appctl,dpctl,ofctl,vsctl} usr/bin/ovsdb-* usr/sbin/ovsdb-server \
    usr/lib/openvswitch-switch/ovs-vswitchd usr/share/openvswitch/vswitch.ovsschema
cd ..
rm -r package
"""


def programs(version: str) -> Path:
    """A tar archive to unpack at /, for a version other than the default."""

    def unpack(directory: Path) -> None:
        download(f"unpacking Open vSwitch {version}", SUITES[version], directory, f"version={version}{UNPACK}")

    return stage(f"ovs-{version}", digest(SUITES[version], UNPACK), unpack) / "programs.tar"
