"""`inhw diff`, on bundles of a host built from values and on saved dumps."""

import gzip
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from msgspec import structs

from agent.cli import run
from offload_checks.bundle.contents import Bundle, Manifest, Samples, encode
from offload_checks.model.sample import Counters, PortCounters, Sample
from switchdev.model import Eswitch
from tests.unit import doctor_hosts as make

HERE = Path(__file__).parent
HOST = make.healthy()
for pci in (make.PF0, make.PF1):
    HOST = make.nic(HOST, pci, driver_version="6.12.0-1", firmware_version="16.35.4030 (MT_0000000080)")
ENCAP, DECAP = HOST.flows
LOST_DECAP = make.decap("software", flags="-df+csum+key")
SAMPLED = "sample(sample=0.1%,actions(userspace(pid=7,sFlow(vid=0,pcp=0,output=9),actions))),pf0vf1"
ARP = make.flow(9, "pf0vf0", "br-acme,pf0vf1", "software", "eth(dst=ff:ff:ff:ff:ff:ff),eth_type(0x0806)", 5000)
DUMP = (HERE / "dumps/datapath.txt").read_text()


def tracked(number, chain):
    later = make.flow(number + 1, "pf0vf1", "pf0vf0", chain=chain)
    later = structs.replace(later, match=f"recirc_id({chain:#x}),in_port(pf0vf1),ct_state(+est+trk),{make.IP}")
    return make.flow(number, "pf0vf1", f"ct(zone={chain}),recirc({chain:#x})"), later


def bundle(sample=HOST, *flows):
    """Each flow has counted all its packets within the second, and the ports have too."""
    sample = make.flows(sample, *flows) if flows else sample
    ports = {"vxlan_sys_4789": PortCounters("tunnel", 8)}
    for name, entry, role in (("pf0vf0", "pf0vf0", "representor"), ("p0", "vxlan_sys_4789", "uplink")):
        entering = [flow for flow in sample.flows if flow.in_port == entry]
        total, slow = sum(flow.packets for flow in entering), sum(flow.software_packets for flow in entering)
        ports[name] = PortCounters(role, 4, total, 64 * total, 0, slow, 64 * slow)
    idle = [structs.replace(flow, packets=0, hardware_packets=0, bytes=0) for flow in sample.flows]
    zero = {
        name: replace(port, rx_packets=0, rx_bytes=0, cpu_rx_packets=0, cpu_rx_bytes=0) for name, port in ports.items()
    }
    before = replace(make.earlier(sample), flows=idle, counters=Counters(1, zero))
    return encode(Bundle(Manifest(1, "0.1.0", "hv7"), Samples(before, replace(sample, counters=Counters(2, ports)))))


def renamed(sample, names):
    text = re.sub("|".join(map(re.escape, names)), lambda name: names[name[0]], msgspec.json.encode(sample).decode())
    return msgspec.json.decode(text, type=Sample)


@pytest.fixture
def diff(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def diff(before, after, *options):
        for name, content in (("before", before), ("after", after)):
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        status = run(["diff", "before", "after", *options])
        text = "".join(capsys.readouterr())
        return status, json.loads(text) if "--json" in options else text

    return diff


def changes(report, part, name):
    return [(each["change"], each[name]) for each in report[part]]


def test_a_lost_decap_is_named_with_the_version(diff, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    good, bad = bundle(), bundle(make.switch(HOST, version="3.5.0"), ENCAP, LOST_DECAP)
    status, text = diff(good, bad)
    stored = HERE / "reports/diff.txt"
    if os.environ.get("INHW_REWRITE"):
        stored.write_text(text)
    assert (status, text) == (1, stored.read_text())
    assert text in (HERE.parents[1] / "docs/diff.md").read_text()
    report = diff(good, bad, "--json")[1]
    assert report["versions"] == [{"component": "ovs", "before": "3.5.3", "after": "3.5.0"}]
    assert changes(report, "causes", "id") == [("new", "tunnel-flags")]
    assert changes(report, "kinds", "kind") == [("left-hardware", "decap ipv4 from vxlan tunnel -> representor")]
    assert changes(report, "ports", "name") == [("worse", "p0"), (None, "pf0vf0")]

    status, report = diff(bad, good, "--json")
    assert (status, report["status"]) == (0, "changed")
    assert [report[part][0]["change"] for part in ("causes", "kinds", "ports")] == [
        "gone",
        "entered-hardware",
        "better",
    ]


def test_a_restart_with_new_ids_other_rates_and_passing_arp_is_no_difference(diff):
    restarted = [
        structs.replace(flow, ufid=f"f{flow.ufid[1:]}", packets=170, hardware_packets=170, bytes=10**5)
        for flow in HOST.flows
    ]
    idle = make.flow(8, "pf0vf0", "drop", packets=0)
    after = bundle(make.host(HOST, vswitchd_pid=77), *restarted, *tracked(30, 0x9C), ARP, idle)
    status, text = diff(bundle(HOST, ENCAP, DECAP, *tracked(10, 5)), after)
    assert (status, text.splitlines()[-1]) == (0, "No difference.")


def test_a_good_host_against_a_bad_one_with_other_names_and_slots(diff):
    names = {"0000:03:": "0000:81:", "pf0vf1": "eth11", "acme-root": "other-root", make.PEER: "198.51.100.9"}
    bad = make.nic(
        renamed(make.flows(HOST, ENCAP, DECAP, *tracked(10, 5)), names),
        "0000:81:00.0",
        params={"flow_steering_mode": "dmfs"},
    )
    status, report = diff(bundle(HOST, ENCAP, DECAP, *tracked(10, 5)), bundle(bad), "--json")
    assert (status, report["kinds"]) == (0, [])
    assert [list(each.values()) for each in report["settings"]] == [
        ["NIC 0000:03:00.0/0000:81:00.0", "flow_steering_mode", None, "dmfs"],
        ["port pf0vf1", None, "present", None],
        ["port eth11", None, None, "present"],
    ]


@pytest.mark.parametrize(
    ("sample", "setting", "status"),
    [
        (make.switch(HOST, other_config={}), ["ovs", "other_config:hw-offload", "true", None], 1),
        (
            make.nic(HOST, eswitch=Eswitch("switchdev", "none", "none")),
            [f"NIC {make.PF0}", "eswitch encap_mode", "basic", "none"],
            1,
        ),
        (make.link(HOST, "pf0vf0", mtu=1400), ["port pf0vf0", "mtu", "1500", "1400"], 0),
        (make.kernel(HOST, command_line="root=/dev/sda"), ["kernel", "argument intel_iommu", "on", None], 0),
        (
            make.kernel(HOST, options=make.OPTIONS | {"NET_ACT_CT": "m"}),
            ["kernel build", "CONFIG_NET_ACT_CT", None, "m"],
            0,
        ),
    ],
)
def test_a_setting_is_named_and_is_worse_only_with_a_finding(diff, sample, setting, status):
    found, report = diff(bundle(), bundle(sample), "--json")
    assert (found, [list(each.values()) for each in report["settings"]]) == (status, [setting])


@pytest.mark.parametrize(("packets", "status"), [(1, 0), (12, 0), (20, 1)])
def test_a_known_cause_is_worse_once_its_share_has_grown_by_five_points(diff, packets, status):
    def with_sampled(packets):
        return bundle(HOST, ENCAP, make.flow(5, "pf0vf0", SAMPLED, "software", packets=packets, layer="ovs"))

    assert diff(with_sampled(10), with_sampled(packets))[0] == status


def test_a_blind_or_idle_host_is_never_reported_unchanged(diff):
    blind = make.host(make.flows(HOST), switch=None, failures={"ovsdb": "ovsdb-server is not running"})
    status, report = diff(bundle(), bundle(blind), "--json")
    assert (status, report["settings"], report["notes"][0]) == (3, [], "AFTER: ovsdb-server is not running")
    status, text = diff(bundle(), bundle(make.flows(HOST)))
    assert status == 3 and "AFTER has no flow that carries traffic" in text


def test_flows_whose_text_was_not_read_are_not_taken_for_gone(diff):
    unread = [structs.replace(flow, match=None) for flow in HOST.flows]
    status, report = diff(bundle(), bundle(HOST, *unread), "--json")
    assert (status, report["kinds"]) == (0, [])
    assert report["notes"] == ["AFTER lacks the text of 2 flows, so not every kind of flow was compared."]


def test_a_bundle_of_the_first_release_has_no_firmware_to_differ_in(diff):
    old = (HERE / "data/bundle-v1.tar.gz").read_bytes()
    assert diff(old, old)[0] == 0
    report = diff(old, bundle(), "--json")[1]
    assert {each["component"] for each in report["versions"]} <= {"kernel", "ovs"}
    assert "BEFORE does not give the version of the driver or of the firmware." in report["notes"]


def test_dumps_are_matched_by_shape(diff):
    healthy = DUMP.splitlines()[0]
    moved = healthy.replace("ufid:0a", "ufid:9f").replace("52:54:00:00", "52:54:00:77").replace("10.1.0.0", "10.8.0.0")
    assert diff(healthy, gzip.compress(moved.replace("\n", "\r\n").encode("utf-16")), "--json")[1]["status"] == "same"

    status, report = diff(f"ovs-vswitchd (Open vSwitch) 3.3.0\n{healthy}", f"ovs_version: 3.5.3\n{DUMP}", "--json")
    assert (status, [each["after"] for each in report["versions"]]) == (1, ["3.5.3"])
    assert changes(report, "causes", "id") == [("new", "unsupported-action"), ("new", "gre-checksum")]
    assert changes(report, "kinds", "kind") == [
        ("new", "ipv4 from representor -> encap, gre tunnel"),
        ("new", "ipv4 tcp tcp-ports from representor -> sample, representor"),
    ]
    assert report["ports"][0]["after"]["offload_ratio"] == 90000 / 90700


def test_port_numbers_are_not_compared_since_a_restart_changes_them(diff):
    def numbered(first, second):
        return DUMP.replace("pf0vf0", first).replace("pf0vf1", second)

    status, report = diff(numbered("2", "3"), numbered("3", "2"), "--json")
    assert (status, report["status"], report["ports"]) == (0, "same", [])
    assert diff(DUMP, numbered("3", "2"), "--json")[1]["kinds"] == []


def test_a_dump_can_be_held_against_a_bundle(diff):
    line = f"ufid:{DECAP.ufid}, {LOST_DECAP.match}, packets:900, bytes:57600, used:0.010s, dp:tc, actions:pf0vf0"
    status, report = diff(bundle(), line, "--json")
    assert (status, changes(report, "kinds", "kind")[0]) == (1, ("left-hardware", "decap ipv4 -> port"))


def test_a_filtered_dump_shows_nothing_to_be_well(diff):
    healthy = DUMP.splitlines()[0]
    status, text = diff(healthy, f"# ovs-appctl dpctl/dump-flows -m type=offloaded\n{healthy}")
    assert status == 3 and "AFTER: The dump was filtered" in text


@pytest.mark.parametrize(
    ("content", "message"), [("", "after: found no datapath flow"), (bundle()[:-40], "after: the bundle is damaged")]
)
def test_a_file_that_cannot_be_read_is_named(diff, content, message):
    status, text = diff(DUMP, content)
    assert status == 2 and message in text


def test_standard_input_can_be_only_one_side(capsys):
    assert run(["diff", "-", "-"]) == 2
    assert "Only one of BEFORE and AFTER" in capsys.readouterr().err
