"""Every report at several widths, on a host with the longest names. INHW_REWRITE=1 stores the output anew."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from agent.cli import run
from agent.console.terminal import complain, show
from agent.reports import bench, check, doctor, selftest, status, top, vm
from agent.reports.bundle import bundle_lines, judge
from agent.vms.pairs import NicStatus, VmStatus
from agent.vms.waiting import NO_SERVICE
from offload_checks.bundle.contents import Bundle, Manifest, Samples
from offload_checks.model.flows import Cause
from offload_checks.model.sample import Counters, PortCounters, Sample
from offload_checks.selftest.judge import Row
from ovs_flows.model import Interface, Port
from ovs_flows.vm_names import vms_by_port
from store.config import parse
from tests.unit import doctor_hosts as make
from tests.unit.layered_host import LayeredHost
from tests.unit.simulated_host import PFS
from tests.unit.test_bench import benchmark, path

HERE = Path(__file__).parent
UUID = "6f1c2a9e-55d0-4b7a-9c3e-0d8f7b21a4c6"
LONG_NAMES = {"pf0vf0": "enp175s0f0r1260", "pf0vf1": "enp175s0f0r1271", "p0": "enp175s0f0np0ab"}
IPV6 = (
    "eth(src=52:54:00:aa:bb:01,dst=52:54:00:aa:bb:02),eth_type(0x86dd),ipv6(src=2001:db8:aaaa:bbbb:cccc:dddd:eeee:1110/"
    "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fff0,dst=2001:db8:aaaa:bbbb:cccc:dddd:eeee:2222,proto=6,frag=no),tcp(dst=443)"
)
SAMPLED = "sample(sample=0.1%,actions(userspace(pid=4294967295,sFlow(vid=0,pcp=0,output=2147483650),actions)))"


def sample(second):
    host = make.link(make.healthy(), "p0", mtu=1500)
    vms = (Port(name, (Interface(name, ofport=1, external_ids={"vm-id": UUID}),)) for name in ("pf0vf0", "pf0vf1"))
    fast, slow = 14_880_952 * second, 250_000 * second
    ports = {
        "pf0vf0": PortCounters("representor", 4, fast, fast * 64, slow, 0, 0, slow),
        "pf0vf1": PortCounters("representor", 5, slow, slow * 64, fast, slow, slow * 64, 0),
    }
    host = make.flows(
        make.ports(host, *vms),
        make.flow(1, "pf0vf0", make.encap("vxlan_sys_4789"), packets=fast),
        make.flow(3, "pf0vf1", f"{SAMPLED},pf0vf0", "software", IPV6, slow, layer="ovs", handle=None),
    )
    host = replace(host, counters=Counters(second, ports), clock=second)
    text = re.sub(r"\b(pf0vf[01]|p0)\b", lambda name: LONG_NAMES[name[0]], msgspec.json.encode(host).decode())
    return msgspec.json.decode(text, type=Sample)


BUNDLE = Bundle(Manifest(1, "0.1.0", "hv7.rack12.frankfurt.acme.example"), Samples(sample(1), sample(2)), {})
REPORT, EXAMINATION = judge(BUNDLE)
HOST = BUNDLE.samples.after.host
BENCHMARK = benchmark(path(10**9, generator=10**8, lose=lambda sent: sent // 250), path(1_000_000))
REFUSAL = Cause("nic-rewrite", "too many pedit actions, can't offload", "Drop this rewrite. " * 5, "likely")
FEATURES = [Row("l2", "pass", 100, 100, 100), Row("conntrack", "fail", 100, 100, 0, 100, REFUSAL)]
PAIRS = (
    NicStatus("52:54:00:aa:bb:01", "0000:03:00.2", "vf"),
    NicStatus("52:54:00:aa:bb:02", None, "virtio", "drained", "the host is drained. End that with: inhw vm undrain"),
)


def top_frame():
    width = int(os.environ.get("COLUMNS", "0")) or None
    show(re.sub(r"^[0-9:]{8}", "12:00:00", line) for line in top.screen(REPORT, 60, width))


REPORTS = {
    "check": lambda: show(check.report_lines(REPORT, show_all=True)),
    "top": top_frame,
    "explain": lambda: run(["explain", "--all", str(HERE / "dumps/datapath.txt")]),
    "doctor": lambda: show(doctor.examination_lines(EXAMINATION)),
    "bundle": lambda: show(bundle_lines(BUNDLE, REPORT, EXAMINATION)),
    "status": lambda: show(
        status.status_lines(status.status_json(HOST.inventory, HOST.switch, vms_by_port(HOST.switch), {}))
    ),
    "selftest": lambda: show(selftest.report_lines(BENCHMARK.subject, FEATURES)),
    "bench": lambda: show(bench.report_lines(BENCHMARK)),
    "vm": lambda: show(vm.status_lines([VmStatus(UUID, UUID, True, "transient", PAIRS, ())], [NO_SERVICE])),
    "install": lambda: run(["install", "--dry-run", "--root", ".", "--executable", "/opt/inhw/bin/inhw"]),
    "error": lambda: complain(f"{UUID} stays here: {NO_SERVICE}"),
    "usage": lambda: run(["selftest", "--peer", UUID]),
}
# A bundle repeats check and doctor, and install prints the scratch directory.
STORED = [name for name in REPORTS if name not in ("bundle", "install")]


@pytest.fixture
def printed(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def printed(name, width):
        monkeypatch.setenv("COLUMNS", str(width))
        REPORTS[name]()
        return "".join(capsys.readouterr())

    return printed


@pytest.mark.parametrize("width", [80, 100, 200])
@pytest.mark.parametrize("name", REPORTS)
def test_a_report_fits_and_loses_nothing(printed, tmp_path, name, width):
    whole, fitted = printed(name, 0), printed(name, width)
    # A path is never broken, and the scratch directory's may be long.
    assert max(len(line) for line in fitted.replace(str(tmp_path), "").splitlines()) <= width
    lost = Counter(re.findall(r"\w+", whole)) - Counter(re.findall(r"\w+", fitted))
    assert [word for word in lost if not word.isupper()] == []  # the header of an empty column may go


@pytest.mark.parametrize("name", STORED)
def test_the_whole_report_at_80_columns(printed, name):
    stored, text = HERE / "reports" / f"{name}.txt", printed(name, 80)
    if os.environ.get("INHW_REWRITE"):
        stored.write_text(text)
    assert text == stored.read_text()


def test_a_pipe_gets_each_row_and_each_flow_on_one_line(capsys):
    REPORTS["check"]()
    text = capsys.readouterr().out
    assert re.search(rf"^enp175s0f0r1260 .* {UUID} .* 14,880,952", text, re.M)
    assert re.search(r"^ +eth\(.*tcp\(dst=443\) -> sample.*,enp175s0f0r1260$", text, re.M)


@pytest.mark.parametrize("height", [5, 12, 16, 24])
def test_top_shows_whole_rows_within_a_small_terminal(height):
    lines = top.screen(REPORT, height, 80)
    assert len(lines) <= height
    assert max(map(len, lines)) <= 80
    assert sum("representor" in line for line in lines) == sum(line == f"  VM: {UUID}" for line in lines)


def test_the_starter_config_is_not_wrapped(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("agent.bringup.writer.Machine", LayeredHost)
    assert run(["init"]) == 0
    assert tuple(nic.device for nic in parse(capsys.readouterr().out, "init").nics) == PFS
