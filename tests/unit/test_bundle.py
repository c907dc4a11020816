"""Writing and reading support bundles."""

import gzip
import json
import re
import sys
import tarfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.cli import run
from agent.console.exits import Exit, Failure
from agent.reports import check, doctor
from agent.reports.bundle import explain_bundle, judge
from offload_checks.bundle import BundleError, archive, gather, is_bundle
from offload_checks.bundle.contents import Bundle, Manifest, Samples, encode, read
from offload_checks.bundle.redaction import without_secrets
from offload_checks.collect import commands
from offload_checks.collect.commands import Command, Output
from tests.unit import doctor_hosts as make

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
