"""What `inhw check` concludes from its samples, and the small parsers that fill them."""

import msgspec
import pytest

from agent.cli import run
from agent.console.exits import Exit
from agent.reports.check import exit_status, failure_messages, report_json, report_lines
from offload_checks.analysis.assessment import assess
from offload_checks.collect.extack import parse_refusals
from offload_checks.collect.sources.conntrack import count_connections, parse_entry
from offload_checks.collect.sources.kernel import parse_cpus
from offload_checks.collect.sources.vswitchd import parse_ports, parse_upcalls
from offload_checks.model.flows import Flow
from offload_checks.model.host import Connections, Cpu, DatapathPort, HostState, Upcalls
from offload_checks.model.sample import Counters, PortCounters, Sample, Source
from ovs_flows.model import Bridge, Interface, Port, Switch
from switchdev.model import Eswitch, Inventory, Nic, Vf

OFFLOADING = Switch("3.5.3", {"hw-offload": "true"})


def inventory(mode="switchdev"):
    vfs = tuple(Vf(index, f"0000:03:00.{index + 2}", representor=f"pf0vf{index}") for index in range(2))
    return Inventory((Nic("0000:03:00.0", uplink="p0", vfs=vfs, eswitch=mode and Eswitch(mode), tc_offload="on"),))


def sample(clock=0, hardware=0, software=0, lost=0, dropped=0, nics=None, switch=OFFLOADING, failures=None):
    sent = hardware + software + lost + dropped
    ports = {
        "pf0vf0": PortCounters("representor", 1, sent, sent * 64, 0, software, software * 64, 0, dropped),
        "pf0vf1": PortCounters("representor", 2, 0, 0, hardware + software, 0, 0, software),
    }
    flow = Flow("u", "pf0vf0", "hardware", "tc", hardware, hardware, hardware * 64, handle=1)
    failures = failures or {}
    sources = {"tc": Source()} | {name: Source(error=message) for name, message in failures.items()}
    host = HostState(nics or inventory(), switch, failures=failures)
    return Sample(host, [flow], Counters(clock, ports), sources, clock=clock)


def test_a_healthy_report():
    report = assess(sample(), sample(2, hardware=19_999, software=1))
    assert exit_status(report) == Exit.FINE
    lines = report_lines(report, show_all=False)
    assert lines[:5] == [
        "Offload ratio: 99.9% of 10,000 packets/s, over 2.0 s",
        "Flows: 1 in hardware, 0 in software",
        "",
        "PORT    ROLE         VF  VM  RATIO  HARDWARE/s  SOFTWARE/s  UNACCOUNTED/s",
        "pf0vf0  representor   0  -   99.9%      10,000         0.5              0",
    ]
    assert lines[-1] == "No finding."
    [flow] = report_json(report, show_all=False)["flows"]
    assert (flow["pf"], flow["vf"], flow["cause"]) == ("0000:03:00.0", 0, None)


@pytest.mark.parametrize(
    ("ids", "vm"),
    [({"vm-id": "1234", "vm-name": "web"}, "web"), ({"vm-id": "1234"}, "1234"), ({"vm-uuid": "5678"}, "5678")],
)
def test_the_report_names_the_vm_behind_a_port(ids, vm):
    bridge = Bridge("br0", (Port("pf0vf0", (Interface("pf0vf0", external_ids=ids),)),))
    switch = Switch("3.5.3", {"hw-offload": "true"}, bridges=(bridge,))
    report = assess(sample(switch=switch), sample(1, hardware=100, switch=switch))
    document = report_json(report, show_all=False)
    assert {port["name"]: port["vm"] for port in document["ports"]} == {"pf0vf0": vm, "pf0vf1": None}
    assert [flow["vm"] for flow in document["flows"]] == [vm]
    assert report_lines(report, show_all=False)[4].split()[:4] == ["pf0vf0", "representor", "0", vm]


def test_no_traffic_gives_no_ratio():
    assert report_json(assess(sample(), sample(1)), show_all=False)["summary"]["offload_ratio"] is None


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"nics": inventory(None)}, "no-eswitch"),
        ({"nics": inventory("legacy")}, "legacy-mode"),
        ({"nics": Inventory((Nic("0000:03:00.0", total_vfs=8, eswitch_needs_vfs=True),))}, "legacy-mode"),
        ({"switch": Switch()}, "offload-off"),
        ({"software": 10, "dropped": 900}, "slow-path-drops"),
        ({"software": 10, "lost": 900}, "unaccounted-traffic"),
        ({"software": 900}, "unattributed-software"),
    ],
)
def test_findings_that_no_flow_shows(changes, finding):
    report = assess(sample(), sample(1, **changes))
    assert [notice.id for notice in report.notices] == [finding]
    assert exit_status(report) == Exit.FINDING


def test_a_source_that_failed_in_either_sample_is_never_a_clean_report():
    failures = {"ovsdb": "ovsdb-server is not running", "datapath": "nor is ovs-vswitchd"}
    for before, after in ((failures, None), (None, failures)):
        report = assess(sample(failures=before), sample(1, hardware=500, failures=after))
        assert exit_status(report) == Exit.BLIND
        assert failure_messages(report) == ["ovsdb-server is not running"]
        lines = report_lines(report, show_all=True)
        assert lines[0].startswith("Offload ratio: 100.0%")
        assert lines[-1] == "Incomplete: could not read ovsdb, datapath."


def test_a_sample_survives_serialisation():
    original = sample(3, hardware=5, failures={"tc": "no"})
    assert msgspec.json.decode(msgspec.json.encode(original), type=Sample) == original


@pytest.mark.parametrize("option", ["--interval", "--trace"])
@pytest.mark.parametrize("value", ["-1", "nan", "inf", "1e9", "soon"])
def test_a_bad_duration_is_a_usage_error(option, value, capsys):
    assert run(["check", option, value]) == Exit.USAGE
    assert option in capsys.readouterr().err


def test_only_the_kernel_datapath_is_read():
    show = (
        "netdev@ovs-netdev:\n  port 0: ovs-netdev (tap)\n"
        "system@ovs-system:\n  lookups: hit:1 missed:2 lost:0\n  port 1: br0 (internal)\n  port 2: pf0vf0\n"
        "  port 3: gre_sys (gre: packet_type=ptap)\n"
    )
    assert parse_ports(show) == (
        DatapathPort(1, "br0", "internal"),
        DatapathPort(2, "pf0vf0"),
        DatapathPort(3, "gre_sys", "gre"),
    )
    upcalls = (
        "system@ovs-system:\n  flows         : (current 5) (avg 4) (max 9) (limit 200000)\n"
        "  offloaded flows : 3\n  dump duration : 7ms\n\n  4: (keys 5)\n"
    )
    assert parse_upcalls(upcalls) == Upcalls(5, 200_000, 9, 3, 7)
    assert (parse_ports(""), parse_upcalls("")) == ((), None)


def test_cpu_counters():
    stat = "cpu  9 9 9 9 9 9 9 9 9 9\ncpu2 10 0 20 300 4 1 50 0 7 0\nintr 5\n"
    assert parse_cpus(stat, "000000ff 00000002 00000003 00000000\n") == (Cpu(2, 385, 304, 50, 255, 2, 3),)


def test_connections_are_counted_by_protocol():
    lines = ["ipv4 2 tcp 6 src=a [HW_OFFLOAD]", "ipv4 2 tcp 6 9 SYN_SENT [UNREPLIED]", "ipv4 2 icmp 1 29 src=a"]
    assert count_connections(map(parse_entry, lines)) == {
        "tcp": Connections(2, 1, 1, 1),
        "icmp": Connections(1, 0, 0, 1),
    }


def test_only_refusals_given_to_ovs_are_kept():
    text = (
        "        handler3-812     [001] .....    91.5: netlink_extack: msg=mlx5_core: Unsupported key\n"
        "              ip-900     [000] .....    91.6: netlink_extack: msg=Unknown device type\n"
    )
    assert parse_refusals(text) == ["mlx5_core: Unsupported key"]
