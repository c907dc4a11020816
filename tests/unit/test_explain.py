"""`inhw explain` from the command line: its output, its exit status and its refusals."""

import io
import json
from pathlib import Path

import pytest

from agent.cli import run

FOLDER = Path(__file__).parent / "dumps"
HEALTHY, GRE, SAMPLED, ARP = (FOLDER / "datapath.txt").read_text().splitlines(keepends=True)
UNMARKED = HEALTHY.replace(" offloaded:yes, dp:tc,", "")
FAILED = "2026-01-01T00:00:00.000Z|00004|dpif_netlink(handler1)|ERR|failed to offload flow: Invalid argument: p0\n"


@pytest.fixture
def explain(monkeypatch, capsys):
    def explain(text, *options):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        status = run(["explain", *options, "-"])
        return status, *capsys.readouterr()

    return explain


def test_the_whole_report(capsys):
    assert run(["explain", str(FOLDER / "datapath.txt"), str(FOLDER / "tc.txt")]) == 1
    assert capsys.readouterr().out == (FOLDER / "report.txt").read_text()


def test_the_json_contract(explain):
    report = json.loads(explain(HEALTHY + SAMPLED, "--json")[1])
    assert (report["schema"], report["summary"]["skipped_lines"]) == (1, 0)
    assert report["summary"]["flows"] == {"total": 2, "hardware": 1, "software": 1, "unknown": 0}
    software, hardware = report["flows"]
    assert [software[key] for key in ("in_port", "place", "layer", "packets")] == ["pf0vf1", "software", "ovs", 4000]
    assert software["cause"] | {"fix": ""} == {
        "id": "unsupported-action",
        "evidence": "sample(...) for sFlow",
        "fix": "",
        "confidence": "certain",
        "expected": False,
    }
    assert (hardware["ufid"], hardware["cause"]) == ("0a0b0c0d-1111-4222-8333-444455556666", None)


def test_json_lists_every_flow_of_a_long_dump(explain):
    text = "".join(HEALTHY.replace("0a0b0c0d", f"{number:08x}") for number in range(2001))
    assert len(json.loads(explain(text, "--json")[1])["flows"]) == 2001


@pytest.mark.parametrize(
    ("text", "exit_status", "status", "words"),
    [
        (HEALTHY + ARP, 0, "fine", "No finding."),
        (HEALTHY + GRE, 1, "finding", "gre-checksum"),
        (HEALTHY + FAILED, 1, "finding", "tc-add-failed"),
        (HEALTHY + ARP + FAILED, 1, "finding", "tc-add-failed"),
        (UNMARKED, 0, "inconclusive", "Nothing marks 1 flow"),
        (HEALTHY + GRE[:99], 0, "inconclusive", "Skipped 1 flow line"),
        ("# ovs-appctl dpctl/dump-flows type=offloaded\n" + UNMARKED, 0, "inconclusive", "filtered (type=offloaded)"),
        ("# ovs-appctl dpctl/dump-flows -m | grep yes\n" + HEALTHY, 0, "inconclusive", "filtered (grep)"),
        ("filter protocol ip pref 1 flower handle 0x1\n in_hw\n", 0, "inconclusive", "tc does not show"),
    ],
    ids=["expected", "finding", "logged", "logged beside arp", "unknown", "skipped", "filtered", "piped", "tc alone"],
)
def test_only_a_whole_dump_without_findings_is_called_fine(explain, text, exit_status, status, words):
    code, out, _ = explain(text)
    assert (code, words in out, "No finding" in out) == (exit_status, True, status == "fine")
    assert json.loads(explain(text, "--json")[1])["status"] == status


def test_the_version_comes_from_the_option_or_else_the_text(explain):
    text = 'ovs_version: "2.17.9"\n' + GRE.replace("dp:tc, actions:", "dp:ovs, actions:meter(1),").replace("csum|", "")
    assert "ovs-too-old" in explain(text)[1]
    assert "ovs-too-old" not in explain(text, "--ovs-version", "3.5")[1]
    nvidia = "2.9.2-0011-25.02-based-3.3.3"
    assert "ovs-too-old" not in explain(text, "--ovs-version", nvidia)[1]
    assert json.loads(explain(text.replace("2.17.9", nvidia), "--json")[1])["ovs_version"] == "3.3.3"
    assert explain(text, "--ovs-version", "latest")[0] == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "found no datapath flow"),
        (GRE[:99], "Skipped 1"),
        (" cookie=0x0, duration=1s, table=0, n_packets=4, n_bytes=9, priority=0 actions=NORMAL", "OpenFlow rules"),
        ("[ 9.1] mlx5_core 0000:03:00.0 p0: Link up", "no log line that names a cause"),
    ],
)
def test_without_flows_it_says_how_to_take_a_dump(explain, text, words):
    status, out, err = explain(text, "--json")
    assert (status, out) == (2, "")
    assert words in err
    assert "ovs-appctl dpctl/dump-flows -m" in err


@pytest.mark.parametrize("name", ["missing", "."])
def test_a_file_that_cannot_be_read(tmp_path, capsys, name):
    assert run(["explain", str(FOLDER / "tc.txt"), str(tmp_path / name)]) == 2
    out, err = capsys.readouterr()
    assert (out, str(tmp_path) in err) == ("", True)


@pytest.mark.parametrize("options", [["--all"], ["--json"]])
@pytest.mark.parametrize("control", ["\x1bc", "\x07", "\x9b", "\x7f", "\u202e"])
def test_no_control_code_reaches_the_terminal(explain, options, control):
    text = (HEALTHY + SAMPLED).replace("pf0vf1", f"[red]a{control}b") + f"mlx5_core: no{control} room\n"
    out = explain(text, *options)[1]
    assert "[red]a" in out
    assert out.replace("\n", "").isprintable()


TRACE = (FOLDER / "trace.txt").read_text()
PLAIN_TRACE = TRACE.replace("-dnat", "")


@pytest.mark.parametrize("prefix", ["", "> "])
def test_a_saved_trace_names_the_stage_that_would_fall_back(explain, prefix):
    status, out, _ = explain("".join(f"{prefix}{line}\r\n" for line in TRACE.splitlines()), "--json")
    report = json.loads(out)
    assert (status, report["summary"]["skipped_lines"]) == (1, 0)
    places = [(flow["chain"], flow["place"], flow["cause"] and flow["cause"]["id"]) for flow in report["flows"]]
    assert places == [(2, "software", "unsupported-match"), (0, "unknown", None)]


def test_a_trace_alone_proves_no_offload_and_blames_no_card(explain):
    status, out, _ = explain(PLAIN_TRACE, "--json")
    report = json.loads(out)
    # Its input is OpenFlow's port 12 and its output the datapath's, which is no hairpin.
    assert (status, report["status"], report["causes"]) == (0, "inconclusive", [])
    assert ["inhw predict" in note for note in report["notes"]] == [True]


def test_a_traces_outputs_are_judged_once_they_have_names(explain):
    status, out, _ = explain(f"  port 12: vnet3\n{PLAIN_TRACE}")
    assert (status, "vnet3 is a tap" in out) == (1, True)


def test_a_trace_that_was_cut_short_is_counted(explain):
    report = json.loads(explain(TRACE.rpartition("Datapath actions")[0], "--json")[1])
    assert (report["status"], report["summary"]["skipped_lines"]) == ("inconclusive", 1)
