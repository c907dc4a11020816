import pytest

from ovs_flows.model import Switch
from ovs_flows.version import find_ovs_version, parse_ovs_version, with_running_version

NVIDIA = "2.9.2-0011-25.02-based-3.3.3"


@pytest.mark.parametrize(
    ("text", "release"),
    [
        ("3.5", (3, 5, 0)),
        (" v2.17.12\n", (2, 17, 12)),
        ("3.3.4-62.el9fdp", (3, 3, 4)),
        ("2.9.2", (2, 9, 2)),
        (NVIDIA, (3, 3, 3)),
        ("2.8.0-0091-24.07-based-3.3.0", (3, 3, 0)),
        ("latest", None),
        ("", None),
        (None, None),
    ],
)
def test_a_version_string(text, release):
    assert parse_ovs_version(text) == release


@pytest.mark.parametrize(
    ("line", "release"),
    [
        ("ovs-vsctl (Open vSwitch) 2.17.9", "2.17.9"),
        ("ovs-vswitchd (Open vSwitch) 4.0.0", "4.0.0"),
        ("openvswitch3.1-3.1.0-65.el9fdp.x86_64", "3.1.0"),
        (f"ovs-vsctl (Open vSwitch) {NVIDIA}", "3.3.3"),
        (f'    ovs_version: "{NVIDIA}"', "3.3.3"),
        ("doca-openvswitch-2.9.2-0011_25.02_based_3.3.3.el9.x86_64", "3.3.3"),
        ("We run OVS 2.9.2 on a Debian-based 4.19 kernel.", "2.9.2"),
        ("ovs 2.3.4.5 is its address", None),
    ],
)
def test_a_version_in_saved_text(line, release):
    assert find_ovs_version(line) == release


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("ovs-vswitchd (Open vSwitch) 4.0.0\nDPDK 25.11.0\n", "4.0.0"),
        ("ovs-vswitchd (Open vSwitch) 2.9.2-0011-25.02-based-3.3.3\n", "2.9.2-0011-25.02-based-3.3.3"),
        ("", "3.5.0"),
    ],
)
def test_the_daemons_version_counts_over_the_databases(answer, expected):
    assert with_running_version(Switch("3.5.0"), answer).version == expected
