"""What is shipped, judged by tools that are too large for the unit tests. No guest is booted."""

import io
import json
import subprocess
import tarfile

import pytest

from tests.lab.labkit.cache import CHECKOUT

ELF, AARCH64, BPF = b"\x7fELF", 183, 247
AS_A_DASHBOARD = """
import type { Dashboard } from '@grafana/schema';
// JSON has no enums, so each stands for its values.
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
export const dashboard: Json<Dashboard> =
"""


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def test_the_dashboard_fits_grafanas_schema(tmp_path):
    output("npm", "install", "--silent", "--prefix", tmp_path, "@grafana/schema@13", "typescript@5")
    dashboard = (CHECKOUT / "monitoring/dashboard.json").read_text()
    (tmp_path / "ours.ts").write_text(AS_A_DASHBOARD + dashboard)
    (tmp_path / "misspelt.ts").write_text(AS_A_DASHBOARD + dashboard.replace('"gridPos"', '"gridPoss"', 1))
    tsc = ["node_modules/.bin/tsc", "--noEmit", "--strict", "--skipLibCheck", "--module", "nodenext"]
    said = subprocess.run([*tsc, "ours.ts", "misspelt.ts"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert {line.partition("(")[0] for line in said.stdout.splitlines() if ": error " in line} == {"misspelt.ts"}, said


def files_of_deb(path):
    assert output("dpkg-deb", "--field", path, "Architecture") == b"arm64\n"
    return output("dpkg-deb", "--fsys-tarfile", path)


def files_of_rpm(path):
    assert output("rpm", "-qp", "--queryformat=%{ARCH}", path) == b"aarch64"
    with open(path, "rb") as package:
        return output("rpm2archive", "-", stdin=package)


def files_of_image(path):
    with tarfile.open(path) as archive:

        def blob(descriptor):
            return archive.extractfile(f"blobs/{descriptor['digest'].replace(':', '/')}").read()

        manifest = json.loads(blob(json.load(archive.extractfile("index.json"))["manifests"][0]))
        assert json.loads(blob(manifest["config"]))["architecture"] == "arm64"
        return blob(manifest["layers"][0])


@pytest.mark.parametrize(("kind", "files"), [("deb", files_of_deb), ("rpm", files_of_rpm), ("image", files_of_image)])
def test_every_program_and_library_of_an_arm64_build_is_for_arm64(tmp_path, kind, files):
    built = output(CHECKOUT / f"packaging/build-{kind}", "--arch", "arm64", "--output", tmp_path, text=True).strip()
    with tarfile.open(fileobj=io.BytesIO(files(built))) as archive:
        heads = {each.name: archive.extractfile(each).read(20) for each in archive if each.isfile()}
    machines = {name: head[18] for name, head in heads.items() if head.startswith(ELF) and head[18] != BPF}
    assert "./usr/lib/inhw/offload_checks/tc/libnative.so" in machines
    assert set(machines.values()) == {AARCH64}
