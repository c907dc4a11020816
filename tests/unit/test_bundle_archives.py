"""Bundles that people unpacked and packed again, and bundles that would take all of memory."""

import bz2
import gzip
import io
import json
import lzma
import random
import resource
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.cli import run
from agent.console.exits import Exit
from offload_checks.bundle import BundleError, archive, contents, is_bundle, memory
from offload_checks.bundle.contents import read

ORIGINAL = (Path(__file__).parent / "data/bundle-v1.tar.gz").read_bytes()
MEMBERS = archive.unpack(ORIGINAL)
LONG = "Fall 4711 für Zürich/" + "attachments/" * 25


def under(folder, members=MEMBERS):
    """In reverse order, so that flows in text come before the manifest."""
    return {folder + name: members[name] for name in sorted(members, reverse=True)}


def tar(files, layout=tarfile.GNU_FORMAT, **options):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=layout, **options) as packed:
        for name, content in files.items():
            header = tarfile.TarInfo(name)
            header.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            header.size, header.mtime = len(content), 1.5
            packed.addfile(header, io.BytesIO(content))
    return stream.getvalue()


def zipped(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in files.items():
            packed.writestr(name, content)
    return stream.getvalue()


def edited(name):
    return b"\xef\xbb\xbf" + json.dumps(json.loads(MEMBERS[name]), indent=4).replace("\n", "\r\n").encode()


PLAIN = tar({"./": b"", "./inhw-bundle/": b""} | under("./inhw-bundle/"))
REPACKED = {
    "a plain tar with ./": PLAIN,
    "gzip": gzip.compress(PLAIN),
    "gzip twice": gzip.compress(ORIGINAL),
    "xz": lzma.compress(PLAIN, preset=0),
    "bzip2": bz2.compress(PLAIN),
    "from inside the folder": gzip.compress(tar(under("./"))),
    "without a folder": tar(under("")),
    "an absolute path": tar(under("/tmp/hv7/")),
    "pax": gzip.compress(tar(under("inhw-bundle/"), tarfile.PAX_FORMAT, pax_headers={"comment": "x"})),
    "long names in pax": tar(under(LONG), tarfile.PAX_FORMAT),
    "long names in GNU's format": tar(under(LONG)),
    "macOS": tar({"._inhw-bundle": b"\0\5", "inhw-bundle/._samples.json": b"\0\5"} | under("inhw-bundle/")),
    "beside other files": tar({"sos/manifest.json": b"{}", "notes.txt": b"hello"} | under("sos/inhw/")),
    "a member added again": tar({"./inhw-bundle/samples.json": b"old"} | under("inhw-bundle/")),
    "saved by an editor": tar(
        under("b/", MEMBERS | {name: edited(name) for name in ("manifest.json", "samples.json")})
    ),
    "zip": zipped({"inhw-bundle/": b""} | under("inhw-bundle/")),
    "zip from PowerShell": zipped(under("inhw-bundle\\")),
    "zipped as it was": zipped({"hv7.tar.gz": ORIGINAL, "__MACOSX/._hv7.tar.gz": b"\0\5"}),
    "in another tar": tar({"case/hv7.tgz": ORIGINAL}),
}


@pytest.fixture
def explain(tmp_path, capsys):
    def explained(data):
        (tmp_path / "file").write_bytes(data)
        return run(["explain", "--json", str(tmp_path / "file")]), *capsys.readouterr()

    return explained


@pytest.mark.parametrize("data", REPACKED.values(), ids=REPACKED)
def test_a_bundle_that_was_packed_again_gives_the_same_report(explain, data):
    assert explain(data) == explain(ORIGINAL)


@pytest.mark.parametrize(
    "options", ["--format=gnu", "--format=pax", "--format=ustar", "--format=v7", "--blocking-factor=200"]
)
def test_so_does_one_from_the_tar_program(explain, tmp_path, options):
    subprocess.run(["tar", "-xzf", "-", "-C", tmp_path], input=ORIGINAL, check=True)
    packed = subprocess.run(["tar", "-cz", options, "-C", tmp_path, "."], capture_output=True, check=True)
    assert explain(packed.stdout) == explain(ORIGINAL)


def with_password(data):
    at = data.index(b"PK\1\2") + 8
    return data[:at] + b"\1" + data[at + 1 :]


REFUSED = {
    "it holds 2 bundles": tar(under("hv7/") | under("hv8/")),
    "an archive without a bundle": gzip.compress(tar({"flows.txt": MEMBERS["ovs/dump-flows.txt"]})),
    "Unpack it, and give the bundle": zipped({"hv7.tar.gz": ORIGINAL, "hv8.tar.gz": ORIGINAL}),
    "packed with 7-Zip": b"7z\xbc\xaf\x27\x1c\0\4",
    "needs a password": with_password(zipped({"hv7.tar.gz": ORIGINAL})),
    "one member of a bundle": MEMBERS["samples.json"],
    "Give the whole archive": MEMBERS["manifest.json"],
    "damaged": REPACKED["zip"][:-30],
    "more than 10000 files": gzip.compress(tarfile.TarInfo("empty").tobuf() * 10_001, 1),
}


@pytest.mark.parametrize(("message", "data"), REFUSED.items(), ids=REFUSED)
def test_another_archive_is_named_and_never_read_as_text(explain, message, data):
    status, output, complaint = explain(data)
    assert (status, output) == (Exit.USAGE, "")
    assert message in complaint


@given(st.sampled_from(["zip", "xz", "long names in pax"]), st.integers(-3000, 3000), st.binary(min_size=1, max_size=4))
def test_damaged_headers_never_crash_the_reader(kind, position, junk):
    data = bytearray(REPACKED[kind])
    data[position : position + len(junk)] = junk
    is_bundle(bytes(data))
    try:
        assert archive.unpack(bytes(data)).keys() & MEMBERS.keys()
    except BundleError as error:
        assert "bundle" in str(error) or "zip" in str(error)


def with_samples(after, padding=0):
    members = {"manifest.json": MEMBERS["manifest.json"], "samples.json": b'{"before":null,"after":%s}' % after}
    return archive.pack(members | {"padding": random.Random(0).randbytes(padding)}, 0)


def test_a_file_that_explain_has_cut_off_is_not_called_damaged(monkeypatch):
    monkeypatch.setattr(contents, "MAX_BYTES", 1 << 20)
    with pytest.raises(BundleError, match="larger than 1 MiB"):
        read(PLAIN.ljust((1 << 20) + 1))


def test_only_flows_may_be_many(monkeypatch):
    monkeypatch.setattr(contents, "MAX_VALUES", 100)
    assert len(read(with_samples(b'{"flows":[%s{}]}' % (b'{"actions":"1,2"},' * 500))).samples.after.flows) == 501
    with pytest.raises(BundleError, match=r"samples\.json holds more than 100 values beside its flows"):
        read(with_samples(b'{"leaked_tables":[%s""]}' % (b'"ab",' * 500), padding=100_000))


def test_the_limit_on_memory_ends_with_the_reading():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    with pytest.raises(BundleError, match="more than 128 MiB of memory"), memory.bounded_for(b""):
        bytearray(1 << 30)
    assert resource.getrlimit(resource.RLIMIT_AS) == limits


# Prints how many KiB the peak grew by. The limit is lowered so that the test is quick.
MEASURE = """
import re, sys
from agent.cli import run
from agent.reports import bundle
from offload_checks.bundle import memory
memory.LEAST, memory.PER_BYTE = 16 << 20, 0
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before, status = peak(), run(["explain", "--json", "-"])
print(peak() - before)
sys.exit(status)
"""


@pytest.mark.parametrize(
    ("frame", "piece", "count"),
    [
        pytest.param(b'{"leaked_tables":[%s""]}', b'"ab",', 900_000, id="short strings"),
        pytest.param(b'{"flows":[%s{}]}', b"{},", 1_000_000, id="empty flows"),
        pytest.param(b'{"flows":[{"place":"software","actions":"%s"}]}', b"ab,", 1_000_000, id="a flow's actions"),
        pytest.param(b'{"time":1%s}', b" ", 30_000_000, id="spaces"),
    ],
)
def test_a_small_bundle_never_takes_much_memory(frame, piece, count):
    data = with_samples(frame % (piece * count))
    done = subprocess.run([sys.executable, "-c", MEASURE], input=data, capture_output=True, check=False)
    assert (done.returncode, b"MiB of memory" in done.stderr) == (Exit.USAGE, True), done.stderr
    assert int(done.stdout) << 10 < 24 << 20
