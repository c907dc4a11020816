"""Writing, reading and redacting support bundles."""

import gzip
import json
import re
import sys
import tarfile
from dataclasses import replace
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.cli import run
from agent.console.exits import Exit, Failure
from agent.reports import check, doctor
from agent.reports.bundle import explain_bundle, judge
from offload_checks.bundle import BundleError, archive, gather, is_bundle, redaction
from offload_checks.bundle.addresses import Addresses
from offload_checks.bundle.contents import Bundle, Manifest, Samples, encode, read
from offload_checks.bundle.names import Names
from offload_checks.bundle.redaction import redact, without_secrets
from offload_checks.collect import commands
from offload_checks.collect.commands import Command, Output
from store.config import parse
from tests.unit import doctor_hosts as make

KEY = b"a fixed key"
ADDRESSES = Addresses(KEY)
CONFIG = """
# Racked by Zebulon.
[[bridge]]
name = "br-unbuilt"
[[nic]]
device = "p0"
vfs = 2
address = "198.51.100.1/24"
[metrics]
listen = "0.0.0.0:9947"
"""
TEXTS = {
    "config.toml": CONFIG,
    "ovs/openflow.txt": "actions=load:0xc6336401->NXM_OF_ARP_SPA[]",
    "ovs/dump-flows.txt": "in_port(tap-payroll),ct_label(0x525400aabb010000/0xffffffffffff0000), actions:br-acme",
    "tc/filters.txt": "  dst_mac 52:54:00:AA:BB:02\n  dst_ip 10.20.30.0/24\n key #0  at ipv4+12: val c6336401 mask 0",
    "ip.txt": "6: mgmt-acme@if2: link-netns wombat\n altname enxb8cef6e6d5aa\n inet6 fe80::bace:f6ff:fee6:d5c4/64\n"
    "2001:db8:77::/64 dev mgmt-acme\n switchid c4d5e60003f6ceb8 datapath 0000b8cef6e6d5c4 on hv7.",
    "ovs/ovs-vswitchd.log": "T|1|bridge|INFO|bridge br-gone: deleted interface quince on port 3\n"
    "T|2|rconn|INFO|br-acme<->tcp:controller.zebulon.net:6653: connected\n"
    "T|3|dpif_netlink(handler1)|ERR|failed to offload flow: Invalid argument: quince, br-gone.mgmt\n",
    "dmesg.txt": "[0.0] Command line: root=/dev/zebulon intel_iommu=on\n[1.0] audit: vm=zebulon\n"
    "[2.0] mlx5_core 0000:03:00.0 oldname: renamed from eth0\n",
}
ORIGINALS = (
    *("acme", "payroll", "frankfurt", "hv7", "zebulon", "unbuilt", "wombat", "quince", "br-gone", "oldname"),
    *("198.51.100.", "10.20.30.", "2001:db8", "c6336401", "aa:bb:0", "aabb0", "e6:d5", "e6d5", "fee6:d5c4", "c4d5e6"),
)


def faulty_bundle():
    after = make.link(make.healthy(), "p0", mtu=1500)
    after = make.flows(
        after,
        after.flows[0],
        make.decap("software"),
        make.flow(3, "pf0vf1", "tap-payroll", "software"),
        make.flow(4, "pf0vf1", "userspace(pid=1,sFlow(vid=0)),pf0vf0", "software", layer="ovs", handle=None),
    )
    failures = {"tc -s filter show dev tap-payroll ingress": "did not finish in 30 s"}
    manifest = Manifest(1, "0.1.0", "hv7.acme.example", configured=("p0",), failures=failures)
    return Bundle(manifest, Samples(make.earlier(after), after), TEXTS)


BUNDLE = faulty_bundle()
DATA = encode(BUNDLE)


def explained(data, capsys):
    status = explain_bundle(data, "b.tar.gz", as_json=True)
    return status, json.loads(capsys.readouterr().out)


def ids(report):
    causes = {flow["ufid"]: (flow["place"], flow["cause"] and flow["cause"]["id"]) for flow in report["flows"]}
    return causes, [finding["id"] for finding in report["doctor"]["findings"]]


def repacked(**changes):
    members = archive.unpack(DATA) | {f"{name}.json": data for name, data in changes.items()}
    return archive.pack({name: data for name, data in members.items() if data is not None}, 0)


def test_explain_gives_what_check_and_doctor_gave(capsys):
    status, document = explained(DATA, capsys)
    report, examination = judge(BUNDLE)
    expected = check.report_json(report, show_all=True) | {"doctor": doctor.examination_json(examination)}
    assert document.pop("bundle")["taken"] == "2023-11-14T22:13:20Z"
    assert (status, document) == (Exit.FINDING, json.loads(json.dumps(expected)))
    assert ids(document)[1] == ["decap-not-offloaded", "mtu-headroom"]


def test_a_version_1_bundle_still_opens(capsys):
    """The first release redacted and wrote this file, from a lab host's samples. Never write it again."""
    assert run(["explain", "--json", str(Path(__file__).parent / "data/bundle-v1.tar.gz")]) == Exit.FINDING
    document = json.loads(capsys.readouterr().out)
    causes, findings = ids(document)
    assert document["bundle"]["version"] == 1
    assert {place for place, _ in causes.values()} == {"hardware", "software"}
    assert {"vxlan-port-unregistered", "decap-not-offloaded", "tunnel-without-qdisc"} < set(findings)


def test_a_bundle_is_known_by_its_first_bytes():
    assert is_bundle(DATA[:512])
    assert is_bundle(gzip.decompress(DATA)[:512])
    assert read(gzip.decompress(DATA)).samples == BUNDLE.samples
    assert not any(map(is_bundle, (b"", b"\x1f\x8bjunk", gzip.compress(b"recirc_id(0),in_port(2)"))))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA[:-6], "damaged"),
        (DATA[:-8] + b"\0\0\0\0" + DATA[-4:], "CRC"),
        (gzip.decompress(DATA)[:2000], "ends early"),
        (repacked(samples=None), "has no samples.json"),
        (repacked(manifest=b'{"version": 2, "host": []}'), "version 2, and this inhw reads 1"),
        (repacked(samples=b'{"before": null, "after": {"flows": 3}}'), r"\$.after.flows"),
        (repacked(samples=b'{"x": ' + b"[" * 100_000), "damaged"),
        (repacked(samples=b'{"before": null, "after": {"time": 1e15}}'), "out of range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_refused_clearly(data, message):
    with pytest.raises(Failure, match=f"^b.tar.gz: .*{message}") as raised:
        explain_bundle(data, "b.tar.gz", as_json=False)
    assert raised.value.status == Exit.USAGE


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_huge_member_is_refused_unread(kind):
    header = tarfile.TarInfo("inhw-bundle/samples.json")
    header.size, header.type = archive.MAX_BYTES + 1, kind
    with pytest.raises(BundleError, match="more than 1024 MiB"):
        read(gzip.compress(header.tobuf(tarfile.USTAR_FORMAT)))


@given(
    st.sampled_from([DATA, gzip.decompress(DATA)]), st.integers(0, 1 << 20), st.binary(max_size=8), st.integers(0, 9)
)
def test_damaged_bytes_never_crash_the_reader(data, position, inserted, removed):
    position %= len(data)
    try:
        bundle = read(data[:position] + inserted + data[position + removed :])
    except BundleError as error:
        assert "bundle" in str(error)
    else:
        assert judge(bundle)[1].checks


def test_no_original_survives_redaction_and_the_verdicts_do(capsys):
    redacted = redact(BUNDLE, parse(CONFIG), KEY)
    before, after = (gzip.decompress(data).decode().lower() for data in (DATA, encode(redacted)))
    assert [original for original in ORIGINALS if original not in before] == []
    assert [original for original in ORIGINALS if original in after] == []
    assert ids(explained(encode(redacted), capsys)[1]) == ids(explained(DATA, capsys)[1])
    assert redacted.manifest.left_out == ("config.toml", "ovs/openflow.txt")
    kernel = BUNDLE.samples.after.host.kernel
    assert redacted.samples.after.host.kernel == replace(kernel, command_line="intel_iommu=on")
    assert "failed to offload flow: Invalid argument: anon" in redacted.texts["ovs/ovs-vswitchd.log"]


def test_a_stand_in_is_the_same_in_every_member():
    redacted = redact(BUNDLE, parse(CONFIG), KEY)
    sample = redacted.samples.after
    tap = sample.flows[2].actions
    assert re.fullmatch(r"tap-anon\d+", tap)
    assert tap in sample.host.inventory.link.keys() & sample.host.switch.interface.keys() & sample.host.qdiscs.keys()
    assert f"in_port({tap})" in redacted.texts["ovs/dump-flows.txt"]
    assert f"tc -s filter show dev {tap} ingress" in redacted.manifest.failures
    [address], [peer] = sample.host.inventory.link["p0"].addresses, sample.host.routes
    assert ip_address(peer) in ip_interface(address).network
    assert f"dst={peer}," in sample.flows[0].actions
    assert address in redacted.texts["config.json"]


def test_redaction_that_would_change_a_verdict_is_refused(monkeypatch):
    monkeypatch.setattr(redaction, "_VOCABULARY_FIELD", re.compile("nothing"))
    after = make.ports(BUNDLE.samples.after, make.port("switchdev"))
    bundle = replace(BUNDLE, samples=Samples(None, after))
    with pytest.raises(BundleError, match="would change the verdicts"):
        redact(bundle, None, KEY)
    monkeypatch.undo()
    assert redact(bundle, None, KEY).samples.after.host.inventory.nics[0].switchdev


@pytest.mark.parametrize(
    "text",
    [
        "eth(src=00:00:00:00:00:00/00:00:00:00:00:00,dst=01:00:00:00:00:00/01:00:00:00:00:00)",
        "ff:ff:ff:ff:ff:ff 01:80:c2:00:00:02 01:00:5e:00:00:12 33:33:00:00:00:01",
        "0.0.0.0/0.0.0.0 127.0.0.1/8 224.0.0.18 255.255.255.255 224.0.0.0/240.0.0.0",
        "::/:: ::1/128 ff02::1 fe80::/64 ff00::/8",
        "0000:03:00.1 12:34:56.789Z ufid:083e60e8-05d7 used:1.360s 3.5.0 parent ffff:fff1",
    ],
)
def test_what_diagnosis_needs_is_kept(text):
    assert ADDRESSES.replace(text) == text


@given(st.ip_addresses(), st.integers(0, 255), st.sampled_from(["{}", "dst={},", "peer:{}: lost", "[{}]:80", "to {}."]))
def test_addresses_keep_their_kind_and_their_subnet(address, last, frame):
    other = type(address)(int(address) & ~0xFF | last)
    left, right = frame.split("{}")
    one, two = (
        ip_address(ADDRESSES.replace(frame.format(each)).removeprefix(left).removesuffix(right))
        for each in (address, other)
    )
    assert (one.is_multicast, one.is_loopback) == (address.is_multicast, address.is_loopback)
    assert (one == two) == (address == other)
    assert two in ip_network((one, one.max_prefixlen - 8), strict=False)
    assert one != address or address.is_multicast or not address.is_global


def test_names_are_replaced_as_whole_words():
    names = Names(["acme", "acme-db", "br-int", "br", "drop", "café #1", "enp3s0f0np0.5"], {})
    text = "acme-db acme.mgmt acmes br-int drop (café #1) enp3s0f0np0.5"
    assert names.replace(text) == "anon1 anon0.mgmt acmes br-int drop (anon5) enp3s0f0np0.5"


def test_an_ipsec_key_is_in_no_bundle():
    after = make.ports(make.healthy(), make.port("vx9", "vxlan", remote_ip=make.PEER, psk='sword "fish'))
    texts = {"ovs/database.txt": r'options: {psk="sword \"fish", key=5} options: {psk=swordfish}'}
    bundle = without_secrets(Bundle(BUNDLE.manifest, Samples(after, after), texts))
    assert not re.search(b"sword|fish", gzip.decompress(encode(bundle)))
    assert bundle.texts["ovs/database.txt"] == "options: {psk=removed, key=5} options: {psk=removed}"


def test_a_tool_that_fails_or_hangs_hides_no_other():
    hang, skipped = Command("a", ("sleep", "600")), Command("a", ("sleep", "0"))
    assert commands.run_all([hang, skipped], timeout=0.05) == {
        hang: Output("", "did not finish in 0.05 s", timed_out=True),
        skipped: Output("", "not run, since `sleep 600` hung"),
    }
    lines = [("sh", "-c", "echo no >&2; exit 4"), ("sh", "-c", "echo yes"), ("/nowhere/tc",)]
    assert list(commands.run_all([Command("b", line) for line in lines], timeout=60).values()) == [
        Output("no\n", "exit status 4: no"),
        Output("yes\n"),
        Output("", "could not run /nowhere/tc: No such file or directory"),
    ]


def test_endless_output_is_cut(monkeypatch):
    monkeypatch.setattr(commands, "MAX_OUTPUT", 1 << 20)
    output = commands.run([sys.executable, "-Sc", "while True: print('y' * 9999)"], timeout=60)
    assert (len(output.text), output.failure) == (1 << 20, "cut off after 1 MiB")


@pytest.fixture
def on_a_host(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr(gather, "take_samples", lambda _, **options: (BUNDLE.samples.before, BUNDLE.samples.after))
    monkeypatch.setattr(gather, "commands_for", lambda _: [Command("ip.txt", ("echo", "dev", "br-acme"))])
    monkeypatch.setattr(gather, "firmware_queries", lambda _: {})
    monkeypatch.setattr("switchdev.devlink.read_health", dict)
    Path("inhw.toml").write_text("acme = 1")
    return ["bundle", "--config", "inhw.toml", "-o", "b.tar.gz"]


@pytest.mark.parametrize("redacted", [False, True])
def test_a_broken_config_is_listed_and_the_bundle_is_written(on_a_host, redacted, capsys):
    assert run(on_a_host + ["--redact"] * redacted) == Exit.FINE
    assert "could not collect config" in capsys.readouterr().err
    assert Path("b.tar.gz").stat().st_mode & 0o777 == 0o600
    assert (b"acme" in gzip.decompress(Path("b.tar.gz").read_bytes())) != redacted
    assert sorted(path.name for path in Path().iterdir()) == ["b.tar.gz", "inhw.toml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-o", "inhw.toml"], "it exists"), (["-o", "no/b"], "no such directory"), (["--config", "typo"], "no such file")],
)
def test_bad_usage_writes_nothing(on_a_host, arguments, message, capsys):
    assert run(on_a_host + arguments) == Exit.USAGE
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"inhw.toml": "acme = 1"}


def test_raw_text_is_kept_when_sampling_itself_fails(on_a_host, monkeypatch, capsys):
    monkeypatch.setattr(gather, "take_samples", lambda _, **options: msgspec.json.decode(b"?"))
    assert run(on_a_host) == Exit.BLIND
    assert "sampling the host failed" in capsys.readouterr().err
    with open("b.tar.gz", "rb") as file:
        assert b"dev br-acme" in archive.unpack(file.read())["ip.txt"]
    assert run(["explain", "b.tar.gz"]) == Exit.BLIND
