import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import cli
from agent.reports import starter_config
from store.config import load, parse
from store.errors import ConfigError
from tests.unit.simulated_host import PFS, Device, SimulatedHost

ROOT = Path(__file__).parents[2]
VERSION_1 = """\
[[bridge]]
name = "br0"

[[nic]]
device = "0000:03:00.0"
vfs = 4
bridge = "br0"
address = "198.51.100.1/24"
vm_pool = [2, 3]

[[nic.vf]]
index = 0
mac = "02:00:00:00:00:ab"

[[tunnel]]
name = "vx0"
bridge = "br0"
type = "vxlan"
remote_ip = "198.51.100.2"
key = 5001

[metrics]
listen = "127.0.0.1:9947"
interval = 10
"""


def problems(text):
    with pytest.raises(ConfigError) as caught:
        parse(text, "c.toml")
    return list(caught.value.problems)


def test_a_version_1_config_opens():
    config = parse(VERSION_1)
    (nic,), (tunnel,) = config.nics, config.tunnels
    assert (nic.device, nic.vfs, nic.vm_pool, nic.settings_of(0).mac) == (
        "0000:03:00.0",
        4,
        (2, 3),
        "02:00:00:00:00:ab",
    )
    assert (tunnel.key, tunnel.protected, config.metrics.host, config.metrics.port) == (5001, True, "127.0.0.1", 9947)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    (path := tmp_path / "config.toml").write_bytes(VERSION_1.replace("\n", "\r\n").encode(encoding))
    assert load(path) == parse(VERSION_1)


@pytest.mark.parametrize(
    "spelling",
    [
        ("0000:03:00.0", "03:00.0"),
        ("0000:03:00.0", "pci/0000:03:00.0 "),
        ("02:00:00:00:00:ab", "02:00:00:00:00:AB"),
        ("02:00:00:00:00:ab", "02-00-00-00-00-AB"),
        ("02:00:00:00:00:ab", "0200.0000.00ab"),
        ("vxlan", "VXLAN"),
        ("vfs = 4", 'vfs = "4"'),
        ("5001", '"0x1389"'),
        ("/24", "/255.255.255.0"),
        ("[[tunnel]]", "[tunnel]"),
    ],
)
def test_values_as_people_type_them(spelling):
    assert parse(VERSION_1.replace(*spelling)) == parse(VERSION_1)


def test_every_error_comes_at_once_with_file_key_and_suggestion():
    broken = VERSION_1
    for old, new in {
        "vfs": "vf_s",
        "/24": "",
        ":ab": "",
        '"vxlan"': '"vxln"',
        'br0"\ntype': 'br1"\ntype',
        "10\n": "0\n",
    }.items():
        broken = broken.replace(old, new)
    assert problems(broken) == [
        "c.toml: nic[0].vf_s: unknown key. Did you mean 'vfs'?",
        "c.toml: nic[0].vfs: missing. Add a line vfs = … to this table.",
        "c.toml: nic[0].address: '198.51.100.1' has no prefix length. Add it, such as \"198.51.100.1/24\".",
        "c.toml: nic[0].vf[0].mac: '02:00:00:00:00' is not a MAC address."
        ' Write six bytes, such as "02:00:00:00:00:10".',
        "c.toml: tunnel[0].type: 'vxln' is not one of vxlan, gre, geneve. Did you mean 'vxlan'?",
        "c.toml: metrics.interval: 0.0 is out of range. Use 0.1 to 86400.",
        "c.toml: tunnel[0].bridge: no [[bridge]] is named 'br1'. Did you mean 'br0'?",
    ]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("vfs = 4", "vfs = true", "nic[0].vfs: found True. Write a whole number"),
        ("[2, 3]", "[2, 4]", "vm_pool[1]: there is no VF 4"),
        ("index = 0", "index = 2", "vf[0].index: the same as nic[0].vm_pool[0]"),
        ("02:00:00:00:00:ab", "01:00:5e:00:00:01", "multicast"),
        ("5001", "16777216", "doesn't fit this tunnel's 24 bits"),
        ('"vx0"', '"br0"', "tunnel[0].name: the same as bridge[0].name"),
        ('"vx0"', '"vx0,actions=drop"', "not an interface name"),
        ('"vx0"', '"a-very-long-tunnel"', "Shorten it to 15"),
        ('"vx0"', "\u201cvx0\u201d", "curly quotes"),
        ("interval = 10", "interval = nan", "out of range"),
        ("interval = 10", 'tls_key = "/k"', "metrics.tls_cert: missing"),
        ("[[bridge]]", "version = 2\n[[bridge]]", "Upgrade inhw"),
        ("index = 0", "index = 0\nvlan = 5\ntrunks = [6]", "either in one VLAN or a trunk"),
        ("[metrics]", '[[bond]]\nname = "b"\nmembers = ["a", "b"]\nmode = "balance-rr"\n[metrics]', "can't offload"),
    ],
)
def test_one_mistake_gets_one_message(old, new, words):
    (problem,) = problems(VERSION_1.replace(old, new))
    assert words in problem


@given(
    st.sampled_from([found.span(1) for found in re.finditer(r"= (.*)", VERSION_1)]),
    st.sampled_from(
        ['""', "-1", "1e99", "true", "[]", "[[1]]", "{}", "{a = 1}", "1979-05-27", '"\\u0000"', "9" * 5000]
    ),
)
def test_no_value_crashes_the_reader(span, value):
    try:
        config = parse(VERSION_1[: span[0]] + value + VERSION_1[span[1] :])
    except ConfigError as error:
        assert all(problem.startswith("config: ") for problem in error.problems)
    else:
        assert config.nics[0].device == "0000:03:00.0"


@pytest.mark.parametrize(
    "content", [None, b"\xff\xfe\xfa", b"vfs = ", b"x" * 2_000_000], ids=["none", "bytes", "cut", "huge"]
)
def test_a_bad_file_exits_2_with_one_line(tmp_path, capsys, content):
    path = tmp_path / "config.toml"
    with contextlib.suppress(TypeError):
        path.write_bytes(content)
    assert cli.run(["apply", "--config", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"inhw: {path}: ")


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_config_in_the_docs_parses(page):
    for example in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL):
        assert parse(example, page.name).source == page.name


def test_init_prints_a_config_that_applies_with_its_comments_taken_up():
    host = SimulatedHost()
    text = "\n".join(starter_config.config_lines(host.observe(True).inventory))
    assert [(nic.device, nic.vfs, nic.bridge) for nic in parse(text).nics] == [(PFS[0], 4, "br0"), (PFS[1], 4, "br1")]
    assert host.apply(text).left == []
    uncommented = re.sub(r"^# (?=\[|\w+ = )", "", text, flags=re.MULTILINE).replace("100.1/", "101.1/", 1)
    assert host.apply(uncommented).left == []
    assert "vx0" in host.world.ports


def test_init_fits_around_an_existing_bond():
    host = SimulatedHost()
    host.world.devices["bond0"], host.world.bonds["bond0"] = Device(), "802.3ad"
    host.world.devices["p0"].master = host.world.devices["p1"].master = "bond0"
    (bond,) = parse("\n".join(starter_config.config_lines(host.observe(True).inventory))).bonds
    assert (bond.name, bond.members, bond.external) == ("bond0", PFS, True)
